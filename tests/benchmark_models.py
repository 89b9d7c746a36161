"""Assigns a variant its model directory, as a benchmark does before its first training job."""

from nnunetv2_msr.benchmark.models import reserve_directory, resolve_model


def claim_model(variant, data, folds, device):
    reserve_directory(model := resolve_model(variant, data, folds, device), data)
    return model
