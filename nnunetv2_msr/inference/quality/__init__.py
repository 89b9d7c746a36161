"""Estimates a mask's Dice without labels, and gives the reasons to check it. docs/review.md describes the method."""
