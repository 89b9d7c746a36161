"""Draws every random choice of a batch, with nnU-Net's distributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.spec import BatchSpec, expand_to_3d

ROTATION_PROBABILITY = SCALING_PROBABILITY = 0.2
SCALING = (0.7, 1.4)


class Choice(NamedTuple):
    """One intensity transform's flag and parameters for each row. A row is one channel of one sample."""

    chosen: np.ndarray
    values: np.ndarray


class Intensity(NamedTuple):
    """In the order of application."""

    noise: Choice
    blur: Choice
    brightness: Choice
    contrast: Choice
    low_resolution: Choice
    inverted_gamma: Choice
    gamma: Choice


@dataclass(frozen=True)
class BatchParameters:
    """The last `len(affines)` samples are warped from a box of `crop_size`. The others are boxes of `patch_size`."""

    cases: list[str]
    corners: np.ndarray  # (B, 3), the first voxel of each box in its case
    affines: np.ndarray  # (warped, n, n), from centered patch coordinates to centered crop coordinates
    intensity: Intensity | None
    flips: np.ndarray  # (B, mirror axes)
    seed: int  # for noise and the cascade's corruptions

    @property
    def unwarped_count(self) -> int:
        return len(self.cases) - len(self.affines)


def create_affines(angles: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """nnU-Net's matrices for `angles` (count, n) and isotropic `factors` (count,). 2D uses the first angle."""
    count, ndim = angles.shape
    affines = np.eye(ndim) * factors[:, None, None]
    planes = [(1, 2), (2, 0), (0, 1)] if ndim == 3 else [(0, 1)]
    for (first, second), angle in zip(planes, angles.T, strict=False):
        rotation = np.tile(np.eye(ndim), (count, 1, 1))
        rotation[:, first, first] = rotation[:, second, second] = np.cos(angle)
        rotation[:, first, second], rotation[:, second, first] = -np.sin(angle), np.sin(angle)
        affines = rotation @ affines
    return affines.astype(np.float32)


def draw_affines(
    rng: np.random.Generator, sample_count: int, ndim: int, rotation: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a flag for each sample that says whether it is warped, and the matrices of those that are."""
    rotated, scaled = rng.random(sample_count) < ROTATION_PROBABILITY, rng.random(sample_count) < SCALING_PROBABILITY
    angles = rng.uniform(rotation[0], rotation[1], (sample_count, ndim)) * rotated[:, None]
    factors = np.where(scaled, rng.uniform(*SCALING, sample_count), 1)
    warped = rotated | scaled
    return warped, create_affines(angles[warped], factors[warped])


def draw_intensity(rng: np.random.Generator, sample_count: int, channel_count: int, ndim: int) -> Intensity:
    row_count = sample_count * channel_count

    def choose_rows(sample_probability: float, channel_probability: float = 1) -> np.ndarray:
        samples = rng.random(sample_count) < sample_probability
        return samples.repeat(channel_count) & (rng.random(row_count) < channel_probability)

    def draw_around_one(low: float, high: float) -> np.ndarray:
        return 1 + np.where(rng.random(row_count) < 0.5, low - 1, high - 1) * rng.random(row_count)

    return Intensity(
        noise=Choice(choose_rows(0.1), rng.uniform(0, 0.1, sample_count).repeat(channel_count)),
        blur=Choice(choose_rows(0.2, 0.5), rng.uniform(0.5, 1, (row_count, ndim))),
        brightness=Choice(choose_rows(0.15), draw_around_one(0.75, 1.25)),
        contrast=Choice(choose_rows(0.15), draw_around_one(0.75, 1.25)),
        low_resolution=Choice(choose_rows(0.25, 0.5), rng.uniform(0.5, 1, row_count)),
        inverted_gamma=Choice(choose_rows(0.1), draw_around_one(0.7, 1.5)),
        gamma=Choice(choose_rows(0.3), draw_around_one(0.7, 1.5)),
    )


@dataclass(frozen=True)
class Sampler:
    """The parameters of a batch depend on `seed` and the batch's index alone."""

    spec: BatchSpec
    reader: CaseReader
    cases: Sequence[str]
    seed: Sequence[int]

    def draw_batch(self, index: int) -> BatchParameters:
        spec, augmentation, count = self.spec, self.spec.augmentation, self.spec.batch_size
        rng = np.random.default_rng([*self.seed, index])
        cases = [self.cases[case_index] for case_index in rng.integers(len(self.cases), size=count).tolist()]
        corners = self._draw_crop_corners(rng, cases)
        ndim = len(spec.patch_size)
        if augmentation is None:
            warped, affines, intensity = np.zeros(count, dtype=bool), np.zeros((0, ndim, ndim), np.float32), None
        else:
            warped, affines = draw_affines(rng, count, 2 if augmentation.in_plane else ndim, augmentation.rotation)
            intensity = draw_intensity(rng, count, spec.channel_count, ndim)
        corners[~warped] += np.array(expand_to_3d(spec.crop_size)) // 2 - np.array(expand_to_3d(spec.patch_size)) // 2
        order = np.argsort(warped, kind="stable")
        return BatchParameters(
            cases=[cases[sample] for sample in order.tolist()],
            corners=corners[order],
            affines=affines,
            intensity=intensity,
            flips=rng.random((count, len(augmentation.mirror_axes) if augmentation else 0)) < 0.5,
            seed=int(rng.integers(2**63)),
        )

    def _draw_crop_corners(self, rng: np.random.Generator, cases: list[str]) -> np.ndarray:
        """`nnUNetDataLoader.get_bbox` for a whole batch."""
        spec, manager, count = self.spec, self.spec.label_manager, len(cases)
        shapes = np.array([self.reader.get_shape(case) for case in cases])
        crop_size = np.array(expand_to_3d(spec.crop_size))
        padding = np.maximum(crop_size - expand_to_3d(spec.patch_size), crop_size - shapes)
        min_corners = -padding // 2
        corners = rng.integers(min_corners, shapes - min_corners - crop_size, endpoint=True)
        if spec.probabilistic_oversampling:
            oversampled = rng.random(count) < spec.foreground_fraction
        else:
            oversampled = np.arange(count) >= round(count * (1 - spec.foreground_fraction))
        annotated_key = (-1, *manager.all_labels)
        samples = np.flatnonzero(oversampled | manager.has_ignore_label).tolist()
        centers = {}
        for sample, (class_draw, voxel_draw) in zip(samples, rng.random((len(samples), 2)).tolist(), strict=True):
            locations = self.reader.get_locations(cases[sample], annotated_key)
            if classes := locations.foreground if oversampled[sample] else locations.annotated:
                voxels = classes[int(class_draw * len(classes))]
                centers[sample] = voxels[int(voxel_draw * len(voxels))].tolist()
        if centered := list(centers):
            corners[centered] = np.maximum(min_corners[centered], np.array(list(centers.values())) - crop_size // 2)
        return corners
