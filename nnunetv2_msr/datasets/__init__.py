"""nnU-Net datasets: their patients and cross-validation splits."""
