"""Bringing a data set into nnUNet_raw."""
