"""Runs a trained model on whole scans. Start at `pipeline.py`, which `predictor.py` and the final validation use."""
