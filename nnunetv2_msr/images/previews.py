"""Small pictures of a mask's outlines on its scan. They take milliseconds, so that every case can have one."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from nnunetv2_msr.images.cases import has_rgb_names
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.images.slices import (
    VIEWING_ORIENTATION,
    get_label_colors,
    select_strides,
    select_views,
    select_window,
)

MAX_VOXELS, MAX_PIXELS = 2**22, 2**18  # of a volume and of a 2D image
VIEW_SIZE, FILL_OPACITY, JPEG_QUALITY = 256, 0.2, 80


def _draw_view(image: np.ndarray, mask: np.ndarray, spacing: Sequence[float], view_size: int) -> Image.Image:
    """`image` is y, x or 3, y, x."""
    extent = np.multiply(mask.shape, spacing)[::-1]
    size = tuple(np.maximum(np.round(extent * view_size / extent.max()), 1).astype(int).tolist())
    image = np.nan_to_num(image, posinf=0, neginf=0)
    low, high = select_window(image, mask)
    scaled = np.rint(((image - low) / (high - low or 1)).clip(0, 1) * 255).astype(np.uint8)
    picture = Image.fromarray(np.moveaxis(scaled, 0, -1) if image.ndim == 3 else scaled)
    pixels = np.array(picture.resize(size, Image.Resampling.BILINEAR).convert("RGB"))
    labels = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
    rows, columns = np.nonzero(labels)
    values, padded = labels[rows, columns], np.pad(labels, 2)
    neighbors = [padded[rows + down, columns + right] for down, right in ((0, 2), (4, 2), (2, 0), (2, 4))]
    opacity = np.where(np.not_equal(neighbors, values).any(0), 1, FILL_OPACITY)[:, None]
    pixels[rows, columns] = (1 - opacity) * pixels[rows, columns] + opacity * 255 * get_label_colors(values)[:, :3]
    return Image.fromarray(pixels)


@dataclass(frozen=True)
class PreviewImage:
    """A subsampled copy of a scan, which is kept until its mask is ready."""

    voxels: np.ndarray  # z, y, x, or 3, z, y, x for a color image
    strides: Sequence[int]

    @classmethod
    def from_voxels(cls, voxels: np.ndarray, channel_names: Sequence[str]) -> Self:
        strides = select_strides(voxels.shape[1:], MAX_PIXELS if voxels.shape[1] == 1 else MAX_VOXELS)
        image = voxels if has_rgb_names(channel_names) else voxels[0]
        planes, rows, columns = strides
        return cls(image[..., ::planes, ::rows, ::columns].copy(), strides)

    def draw_mask(self, mask: np.ndarray, spacing: Sequence[float], orientation: str | None) -> bytes:
        """Return a JPEG of the slice with the most labeled voxels along each axis. `mask` is on the scan's grid."""
        mask = mask[*(slice(None, None, stride) for stride in self.strides)]
        reorientation = (orientation, VIEWING_ORIENTATION)
        steps = reorder([math.prod(pair) for pair in zip(spacing, self.strides, strict=True)], *reorientation)
        slices = select_views(reorient(self.voxels, *reorientation), reorient(mask, *reorientation), steps)
        views = [_draw_view(*view, VIEW_SIZE if len(slices) > 1 else 3 * VIEW_SIZE // 2) for view in slices]
        width, height = sum(view.width + 4 for view in views) - 4, max(view.height for view in views)
        picture, left = Image.new("RGB", (width, height)), 0
        for view in views:
            picture.paste(view, (left, (height - view.height) // 2))
            left += view.width + 4
        picture.save(stream := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
        return stream.getvalue()
