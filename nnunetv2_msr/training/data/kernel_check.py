"""Compares the kernels with the reference transforms on a small synthetic batch."""

from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.kernel_inputs import upload_inputs
from nnunetv2_msr.training.data.kernel_transforms import KernelTransforms
from nnunetv2_msr.training.data.reference_transforms import read_crops, transform_crops
from nnunetv2_msr.training.data.sampler import BatchParameters, Choice, Intensity, create_affines, draw_intensity
from nnunetv2_msr.training.data.spec import Augmentation, BatchSpec

TOLERANCE = 2e-3
MAX_MISMATCH_FRACTION = 2e-3  # rounding may decide a tied vote either way, which also changes the mask


class _SyntheticDataset:
    def load_case(self, _case: str) -> tuple[np.ndarray, np.ndarray, None, dict[str, Any]]:
        rng = np.random.default_rng(0)
        return rng.normal(size=(1, 9, 14, 15)), rng.integers(-1, 3, (1, 9, 14, 15)), None, {}


def create_check_batch() -> tuple[CaseReader, BatchParameters, BatchSpec]:
    """One unwarped and one warped sample, with every transform. The noise has a standard deviation of 0."""
    spec = BatchSpec(
        batch_size=2,
        channel_count=1,
        patch_size=(7, 12, 13),
        crop_size=(10, 15, 18),
        label_manager=LabelManager({"background": 0, "first": 1, "second": 2}, None),
        target_sizes=[(7, 12, 13), (4, 6, 7)],
        augmentation=Augmentation((0, 0), False, (0, 1, 2), masked_channels=[0]),
    )
    drawn = draw_intensity(np.random.default_rng(0), sample_count=2, channel_count=1, ndim=3)
    chosen = np.ones(2, dtype=bool)
    intensity = Intensity(*(Choice(chosen, choice.values) for choice in drawn))
    parameters = BatchParameters(
        cases=["synthetic"] * 2,
        corners=np.array([[-1, 3, 1], [0, -2, -1]]),
        affines=create_affines(np.array([[0.3, -0.2, 0.4]]), np.array([1.1])),
        intensity=intensity._replace(noise=Choice(chosen, np.zeros(2))),
        flips=np.array([[True, False, True], [False, True, False]]),
        seed=0,
    )
    return CaseReader(_SyntheticDataset(), cache_bytes=0, cache_volumes=False), parameters, spec


def compare_batches(actual: dict[str, Any], expected: dict[str, Any]) -> None:
    """Raise RuntimeError unless the data and the targets of `actual` match those of `expected`, which is on the CPU."""

    def name_tensors(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
        return {"data": batch["data"]} | {f"target {level}": target for level, target in enumerate(targets)}

    for (name, tensor), reference in zip(name_tensors(actual).items(), name_tensors(expected).values(), strict=True):
        if (tensor.shape, tensor.dtype) != (reference.shape, reference.dtype):
            raise RuntimeError(f"{name} is {tensor.dtype} {tensor.shape}, expected {reference.dtype} {reference.shape}")
        matches = torch.isclose(tensor.cpu().float(), reference.float(), rtol=0, atol=TOLERANCE)
        if (share := (~matches).float().mean().item()) > MAX_MISMATCH_FRACTION:
            raise RuntimeError(f"{share:.1%} of the values of {name} differ from the reference transforms")


def check_kernels(device: torch.device) -> None:
    """Compile and run every data kernel, and raise if the result is wrong. Real batches compile nothing further."""
    reader, parameters, spec = create_check_batch()
    actual = KernelTransforms(spec, device)(upload_inputs(reader, parameters, spec, {}, device))
    compare_batches(actual, transform_crops(read_crops(reader, parameters, spec), spec, torch.device("cpu")))
