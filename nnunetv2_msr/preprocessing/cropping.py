"""The region of a scan in which any channel is non-zero."""

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.preprocessing.resampling import upload_array


def compute_nonzero_mask(image: Tensor) -> Tensor:
    mask = image[0].bool()
    for channel in image[1:]:
        mask |= channel.bool()
    return mask


def find_bounding_box(mask: Tensor) -> list[list[int]]:
    """Return the start and stop of `mask` along each axis, with one download. An empty mask gives the whole extent."""
    values = mask.view(torch.uint8)
    plane = values.amax(0)
    projections = torch.cat([values.amax((1, 2)), plane.amax(1), plane.amax(0)]).cpu().split(list(mask.shape))
    return [[int(line.argmax()), len(line) - int(line.flip(0).argmax())] for line in projections]


def find_exterior(mask: Tensor) -> Tensor:
    """Return the complement of `mask` with its holes filled. The connected components are labelled on the host."""
    import cc3d

    is_zero = (~mask).contiguous().cpu().numpy()
    components, count = cc3d.connected_components(is_zero, connectivity=6, return_N=True, binary_image=True)
    is_exterior = np.zeros(count + 1, bool)
    for axis in range(3):
        is_exterior[components.take([0, -1], axis)] = True
    for plane, plane_components in zip(is_zero, components, strict=True):
        plane[plane] = is_exterior[plane_components[plane]]
    return upload_array(is_zero, mask.device)
