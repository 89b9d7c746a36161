"""The settings of a batch stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager


def expand_to_3d(size: Sequence[int]) -> tuple[int, ...]:
    """A 2D size is one slice of a volume."""
    return (1,) * (3 - len(size)) + tuple(map(int, size))


@dataclass(frozen=True)
class Augmentation:
    rotation: Sequence[float]  # the range of angles, in radians
    in_plane: bool  # rotate and downsample each slice on its own
    mirror_axes: Sequence[int]
    masked_channels: Sequence[int] = ()  # set to 0 outside the non-zero mask


@dataclass(frozen=True)
class BatchSpec:
    batch_size: int
    channel_count: int  # image channels, without those of the previous stage
    patch_size: Sequence[int]
    crop_size: Sequence[int]  # the patch with the margin that warping needs
    label_manager: LabelManager
    target_sizes: Sequence[Sequence[int]] | None = None  # None for a single target instead of a list
    augmentation: Augmentation | None = None  # None for validation
    is_cascaded: bool = False
    foreground_fraction: float = 0
    probabilistic_oversampling: bool = False

    @property
    def label_channel_count(self) -> int:
        return 2 if self.is_cascaded else 1

    @property
    def regions(self) -> list[list[int]]:
        """The labels of each target channel. Empty if the targets are label maps."""
        manager = self.label_manager
        if not manager.has_regions:
            return []
        regions = [*manager.foreground_regions, *([manager.ignore_label] if manager.has_ignore_label else [])]
        return [np.atleast_1d(region).tolist() for region in regions]
