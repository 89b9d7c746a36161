"""The orientation of a scan's axes, and conversions between orientations.

An orientation is nibabel's code, such as "RAS": where the file's x, y and z axes point. nnU-Net's arrays hold those
axes in reverse, as z, y, x.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from nibabel.eulerangles import euler2mat
from nibabel.orientations import aff2axcodes, apply_orientation, axcodes2ornt, ornt_transform

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])
# At exactly 45 degrees nibabel decides by storage order. This rotation of under 0.01 degrees decides by direction.
TIE_BREAKER = euler2mat(1e-4, 3.7e-5, 1.3e-5)


@lru_cache(maxsize=256)
def _compute_orientation(steps: tuple[float, ...]) -> str:
    """Return the orientation code. It is cached, because computing it takes longer than reading a small scan."""
    return "".join(aff2axcodes(nibabel.affines.from_matvec(TIE_BREAKER @ np.reshape(steps, (3, 3)))))


@dataclass(frozen=True)
class Geometry:
    """`steps` has a column for each of x, y and z: one voxel's step in RAS millimeters."""

    steps: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.steps, axis=0)

    @property
    def orientation(self) -> str:
        return _compute_orientation(tuple(self.steps.flat))

    @property
    def tilt_degrees(self) -> float:
        """The largest angle between an axis and the nearest anatomical axis."""
        return float(np.degrees(np.arccos(np.abs(self.steps / self.spacing).max(axis=0).min().clip(max=1))))


def _create_itk_geometry(direction: Sequence[float], spacing: Sequence[float]) -> Geometry | None:
    return Geometry(LPS_TO_RAS @ np.reshape(direction, (3, 3)) * spacing) if len(spacing) == 3 else None


def _create_nibabel_geometry(affine: np.ndarray, spacing: Sequence[float]) -> Geometry:
    """Scale the axes of `affine` to `spacing`, because an sform may hold only the directions."""
    steps = np.asarray(affine)[:3, :3]
    return Geometry(steps / np.linalg.norm(steps, axis=0) * spacing[:3])


def get_reader_geometry(properties: dict[str, Any]) -> Geometry | None:
    """Return the geometry in the `properties` from SimpleITKIO or NibabelIO, or None unless the scan is 3D."""
    if "sitk_stuff" in properties:
        return _create_itk_geometry(properties["sitk_stuff"]["direction"], properties["sitk_stuff"]["spacing"])
    return _create_nibabel_geometry(properties["nibabel_stuff"]["original_affine"], properties["spacing"][::-1])


def read_header_geometry(file: str, reader: str) -> Geometry | None:
    """Return the geometry that nnU-Net's `reader` would find in `file`, without reading the voxels."""
    if reader == "NibabelIO":
        image: Any = nibabel.load(file)
        return _create_nibabel_geometry(image.affine, (*image.header.get_zooms(), 1))
    header = sitk.ImageFileReader()
    header.SetFileName(file)
    header.ReadImageInformation()
    return _create_itk_geometry(header.GetDirection(), header.GetSpacing())


@cache
def _get_axis_transform(source: str, target: str) -> np.ndarray:
    return ornt_transform(axcodes2ornt(tuple(source)), axcodes2ornt(tuple(target)))


def reorient(array: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Return a view in the orientation `target` of an array whose last axes are z, y, x.

    If either orientation is None, return `array`.
    """
    return apply_orientation(array.T, _get_axis_transform(source, target)).T if source and target else array


def reorder(per_axis: Sequence[Any], source: str | None, target: str | None) -> list[Any]:
    """Permute a z, y, x spacing or shape from the orientation `source` to `target`."""
    axes = np.argsort(_get_axis_transform(source, target)[:, 0]) if source and target else range(3)
    return [per_axis[2 - axis] for axis in axes[::-1]]


def get_left_right_axis(orientation: str) -> int:
    """Return the index of the left-right axis in a z, y, x array."""
    return next(axis for axis, letter in enumerate(reversed(orientation)) if letter in "LR")
