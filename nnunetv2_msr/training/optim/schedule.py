"""The learning rate schedule: a linear warm-up, then polynomial or cosine decay."""

import math

from nnunetv2_msr.model.settings import Recipe

POLY_EXPONENT = 0.9


def compute_learning_rate_factor(recipe: Recipe, progress: float) -> float:
    """Return the fraction of the peak learning rate at `progress`, which runs from 0 to 1."""
    if progress < recipe.warmup:
        return progress / recipe.warmup
    decay_progress = (progress - recipe.warmup) / (1 - recipe.warmup)
    if recipe.schedule == "poly":
        return (1 - decay_progress) ** POLY_EXPONENT
    return (1 + math.cos(math.pi * decay_progress)) / 2
