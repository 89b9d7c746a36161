"""Exports a trained model for use without PyTorch. docs/export.md describes the files."""
