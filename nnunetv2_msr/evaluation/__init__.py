"""Segmentation metrics, their statistics and their summaries."""
