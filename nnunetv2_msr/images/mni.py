"""Checks from its grid whether a scan may have been registered to the MNI305 template."""

from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.grid import format_shape, format_spacing
from nnunetv2_msr.images.orientation import Geometry, reorder

TEMPLATE_SHAPE = (156, 220, 172)  # z, y, x, at 1 mm
CENTER_MM = (0, -17, 9)  # RAS
# These admit the grids of the MNI152 templates, and no scanner's usual field of view.
SIZE_TOLERANCE_MM, CENTER_TOLERANCE_MM, SPACING_TOLERANCE_MM, TILT_TOLERANCE_DEGREES = 35, 25, 0.01, 1


def describe_mni_mismatch(shape: Sequence[int], spacing: Sequence[float], affine: np.ndarray | None) -> str | None:
    if np.abs(np.subtract(spacing, 1)).max() > SPACING_TOLERANCE_MM:
        return f"its voxels measure {format_spacing(spacing, 3)} mm, not 1 mm"
    if np.abs(np.subtract(shape, TEMPLATE_SHAPE)).max() > SIZE_TOLERANCE_MM:
        return f"it covers {format_shape(shape)} mm, and the template {format_shape(TEMPLATE_SHAPE)}"
    if affine is None:
        return None
    geometry = Geometry(affine[:3, :3])
    if geometry.tilt_degrees > TILT_TOLERANCE_DEGREES:
        return f"its axes are tilted by {geometry.tilt_degrees:.0f} degrees"
    center = apply_affine(affine, np.subtract(reorder(shape, "RAS", geometry.orientation)[::-1], 1) / 2)
    if (distance := np.linalg.norm(center - CENTER_MM)) > CENTER_TOLERANCE_MM:
        return f"its center lies {distance:.0f} mm from the template's"
    return None


def check_mni_space(shape: Sequence[int], spacing: Sequence[float], affine: np.ndarray | None) -> None:
    """Raise UserError unless the grid fits the template.

    `shape` and `spacing` are z, y, x in RAS orientation, and `affine` is the file's.
    """
    if mismatch := describe_mni_mismatch(shape, spacing, affine):
        raise UserError(
            f"This model needs a scan in MNI space, and this one is not: {mismatch}. Pass the MNI305 template "
            "to nnUNetv2_msr predict as `template=FILE`, or register and resample the scan to that template yourself."
        )
