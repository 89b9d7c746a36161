"""Small CT-like scans of an abdomen, with their labels."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

LABELS = {"background": 0, "liver": 1, "kidney_right": 2, "kidney_left": 3}
SPACING_MM = (6.0, 6.0, 8.0)
# Center and radii as z, y, x in a body from -1 to 1, Hounsfield units, and label. Later shapes cover earlier ones.
SHAPES = (
    ((0, 0, 0), (9, 0.8, 0.95), -90, 0),  # fat
    ((0, 0, 0), (9, 0.7, 0.85), 20, 0),  # soft tissue
    ((0.3, -0.2, -0.35), (0.6, 0.35, 0.4), 110, 1),
    ((-0.3, 0.35, -0.45), (0.45, 0.2, 0.18), 190, 2),
    ((-0.2, 0.35, 0.45), (0.45, 0.2, 0.18), 190, 3),
    ((0, 0.45, 0), (9, 0.14, 0.14), 600, 0),  # spine
)


def phantom(rng: np.random.Generator, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return a CT volume in Hounsfield units and its label map, both of the z, y, x `shape`."""
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), axis=-1)
    image, labels = np.full(shape, -1000.0), np.zeros(shape, dtype=np.uint8)
    for center, radii, hounsfield, label in SHAPES:
        offsets = (grid - center - rng.uniform(-0.06, 0.06, 3)) / (rng.uniform(0.85, 1.15, 3) * radii)
        inside = np.linalg.norm(offsets, axis=-1) < 1
        image[inside], labels[inside] = hounsfield + rng.normal(0, 8), label
    return (image + rng.normal(0, 20, shape)).astype(np.int16), labels


def write_dataset(directory: Path, *, training: int, test: int, shape: Sequence[int]) -> None:
    """Write a dataset of `training` and `test` cases in nnU-Net's raw layout, with the test labels in labelsTs."""
    rng = np.random.default_rng(0)
    for index in range(training + test):
        part, case = "Tr" if index < training else "Ts", f"case_{index:03}"
        files = (directory / f"images{part}" / f"{case}_0000.nii.gz", directory / f"labels{part}" / f"{case}.nii.gz")
        for array, file in zip(phantom(rng, shape), files, strict=True):
            scan = sitk.GetImageFromArray(array)
            scan.SetSpacing(SPACING_MM)
            file.parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(scan, file)
    description = {"channel_names": {"0": "CT"}, "labels": LABELS, "numTraining": training, "file_ending": ".nii.gz"}
    (directory / "dataset.json").write_text(json.dumps(description, indent=4))
