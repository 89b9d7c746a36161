"""Generated plans and scans that cover every variant of nnU-Net's default preprocessing."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.normalization import NORMALIZERS
from nnunetv2_msr.preprocessing.resampling import create_stock_resampling_config

TOLERANCE = 1e-5  # of the largest magnitude in a preprocessed channel
FOREGROUND = {"mean": 101.5, "std": 43.25, "percentile_00_5": 20.0, "percentile_99_5": 230.0}


@dataclass
class Case:
    context: ModelContext
    voxels: np.ndarray
    labels: np.ndarray
    spacing: list[float]

    def run_stock(self, *, has_labels):
        labels = self.labels[None].astype(np.float32) if has_labels else None
        arguments = (self.context.plans, self.context.configuration, self.context.dataset)
        return DefaultPreprocessor(False).run_case_npy(self.voxels, labels, {"spacing": self.spacing}, *arguments)


def create_context(spacing, schemes=("CTNormalization",), masked=(False,), order=(0, 1, 2), labels=None, **dataset):
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "spacing": list(spacing),
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": list(masked),
        "architecture": {},
        **create_stock_resampling_config("data", 3),
        **create_stock_resampling_config("seg", 1),
    }
    plans = {
        "transpose_forward": list(order),
        "foreground_intensity_properties_per_channel": {str(index): FOREGROUND for index in range(len(schemes))},
        "configurations": {"test": configuration},
    }
    return ModelContext.from_plans(plans, "test", {"labels": labels or {"background": 0, "organ": 1}, **dataset})


@st.composite
def generate_cases(draw):
    """Equal, halved and thick spacings give unchanged axes, tied labels and each nearest-neighbor axis."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = random.permutation([random.choice(sizes) for sizes in ([1, 6, 9], [8, 14, 21], [12, 37, 90])])
    order, channel_count = random.permutation(3).tolist(), random.integers(1, 4)
    spacing, new_spacing = random.choice([0.7, 1.0, 1.0, 1.3, 2.0, 3.5], (2, 3))
    new_spacing = np.minimum(new_spacing, spacing[order] * np.maximum(shape[order] - 4, 1))  # no empty result
    voxels = random.uniform(0, 255, (channel_count, *shape)).astype(np.float32)
    voxels[:, random.random(shape) < random.choice([0, 0.05, 0.3])] = 0  # holes, some of them open
    voxels[0, random.random(shape) < 0.1] = 0
    for axis in np.flatnonzero(shape > 1):
        margins = voxels.swapaxes(1, axis + 1)
        margins[:, : random.integers(3)] = margins[:, shape[axis] - random.integers(2) :] = 0
    values = [0, 0, *random.integers(1, label_count := random.choice([2, 5, 140]), 4)]
    cells = random.choice(values, shape).astype(np.uint8)
    labels = cells[np.ix_(*(np.arange(size) // random.integers(1, 5) for size in shape))]
    context = create_context(
        new_spacing[random.integers(2) :].tolist(),
        random.choice([*NORMALIZERS, "ZScoreNormalization"], channel_count).tolist(),
        (random.random(channel_count) < 0.5).tolist(),
        order,
        {"background": 0} | {f"organ {label}": label for label in range(1, label_count)},
    )
    return Case(context, voxels, labels, spacing.tolist())


def assert_images_close(image, expected):
    assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
    for channel, expected_channel in zip(image, expected, strict=True):
        np.testing.assert_allclose(channel, expected_channel, rtol=0, atol=TOLERANCE * np.abs(expected_channel).max())
