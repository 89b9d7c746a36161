"""Optimizers, the learning rate schedule, and the weight update."""
