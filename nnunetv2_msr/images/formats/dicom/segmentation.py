"""The base class of DICOM-SEG and RTSTRUCT: named segments in patient space, without a grid of their own."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import parse_dicom
from nnunetv2_msr.images.formats.dicom.geometry import compute_normal, compute_slab_edges
from nnunetv2_msr.images.formats.dicom.series import DicomScan
from nnunetv2_msr.images.formats.dicom.slabs import (
    SAME_PLANE_MM,
    Patch,
    Slabs,
    find_nearest,
    get_lps_affine,
    is_within_grid,
    merge_depths,
    sample_patches,
)
from nnunetv2_msr.images.formats.dicom.spacing import STEP_TOLERANCE, is_evenly_spaced
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.scans import Scan

PARALLEL_COSINE = 1 - 1e-4
SLICE_TOLERANCE = 0.1  # in slice steps
MAX_END_SLAB = 4  # in target steps: how far a resampled grid extends beyond the centers of its end slices


def collect_uids(items: list[pydicom.Dataset], keyword: str) -> frozenset[str]:
    return frozenset(str(value) for item in items if (value := item.get(keyword)))


def list_items(dataset: pydicom.Dataset, *keywords: str) -> list[pydicom.Dataset]:
    """Return the items at the end of a path of nested sequences."""
    items = [dataset]
    for keyword in keywords:
        items = [child for item in items for child in item.get(keyword) or ()]
    return items


def _find_slice_depths(target: Scan, normal: np.ndarray) -> np.ndarray | None:
    """Return the sorted depths of the stored slices of `target` that are perpendicular to `normal`."""
    if isinstance(target, DicomScan) and abs(compute_normal(target.slices[0].plane) @ normal) > PARALLEL_COSINE:
        return np.sort(target.slice_centers @ normal)
    affine, shape = get_lps_affine(target.grid), np.array(target.grid.shape[::-1])
    for axis in range(3):
        if abs(compute_normal(np.delete(affine[:, :3].T, axis, axis=0)) @ normal) > PARALLEL_COSINE:
            center = affine @ [*np.where(np.arange(3) == axis, 0, shape / 2), 1]
            return np.sort(center @ normal + np.arange(max(shape[axis], 2)) * (affine[:, axis] @ normal))
    return None


def _is_subset(depths: np.ndarray, slice_depths: np.ndarray) -> bool:
    """Return whether there are `depths` within the range of `slice_depths`, and all of those coincide with one."""
    edges = compute_slab_edges(slice_depths)
    depths = depths[(edges[0] < depths) & (depths < edges[-1])]
    errors = np.abs(slice_depths[find_nearest(slice_depths, depths)] - depths)
    return bool(depths.size and errors.max() <= max(SLICE_TOLERANCE * np.diff(slice_depths).min(), SAME_PLANE_MM))


class DicomSegmentation(Scan):
    """`grid` is a placeholder: only `read_segments` gives voxels."""

    mask_extension = ".nii.gz"
    patient_hash: int
    series_uids: frozenset[str]
    instance_uids: frozenset[str]
    frame_of_reference_uids: frozenset[str]
    normal: np.ndarray
    points: np.ndarray  # one in each frame or contour, in LPS mm
    stated_step: float = np.nan  # between planes
    may_exceed_target = False

    def __init__(self, file: Path, name: str) -> None:
        super().__init__(name, Grid((1, 1, 1), None), channels=1)
        self.file = file
        with parse_dicom(name):
            self._read_header()

    @abstractmethod
    def _read_header(self) -> None: ...

    @abstractmethod
    def _read_patches(self, grid: Grid) -> tuple[np.ndarray, Iterator[list[Patch]]]:
        """Return the 2x3 pixel steps of all patches, and the patches of each of `segment_names`, one for a plane."""

    def is_on_slices(self, target: Scan) -> bool:
        """Return whether the frames or contours lie in the slice planes of `target`."""
        slice_depths = _find_slice_depths(target, self.normal)
        return slice_depths is not None and _is_subset(self.points @ self.normal, slice_depths)

    def has_overlap(self, target: Scan) -> bool:
        """Return whether most `points` lie within the grid of `target`."""
        return bool(2 * is_within_grid(self.points, target.grid).sum() >= len(self.points))

    def _compute_slabs(self, target: Scan) -> Slabs:
        """Infer the depth interval of each plane. Neither format states it reliably, and both omit empty planes."""
        depths = merge_depths(self.points @ self.normal)
        slice_depths = _find_slice_depths(target, self.normal)
        axis_steps: np.ndarray = self.normal @ get_lps_affine(target.grid)[:, :3]
        target_step = np.abs(axis_steps).max()
        is_on_slices = self.is_on_slices(target)
        multiples = np.diff(depths) / self.stated_step
        has_own_step = (
            abs(self.stated_step - target_step) > STEP_TOLERANCE * target_step
            and (np.abs(multiples - multiples.round()) < SLICE_TOLERANCE).all()
            and (not is_on_slices or 1 in multiples.round())
        )
        if is_on_slices and slice_depths is not None:
            if isinstance(target, DicomScan):
                uses_slices = not (has_own_step and is_evenly_spaced(slice_depths))
            else:
                # A mask of an unevenly spaced series has more slices than the images that this file references.
                is_complete = len(depths) > 1 and np.ptp(depths) > np.ptp(slice_depths) - MAX_END_SLAB * target_step
                is_finer = len(depths) + (not is_complete) <= len(self.instance_uids) < len(slice_depths)
                uses_slices = not (has_own_step or is_finer)
            if uses_slices:
                edges = compute_slab_edges(slice_depths)
                indices, is_inside = find_nearest(slice_depths, depths), (edges[0] < depths) & (depths < edges[-1])
                starts = np.where(is_inside, edges[indices], depths)
                return Slabs(depths, starts, np.where(is_inside, edges[indices + 1], depths))
        if has_own_step:
            return Slabs.create_uniform(depths, self.stated_step)
        return Slabs.infer_from_steps(depths, float(np.nan_to_num(self.stated_step, nan=target_step)))

    def _check_target(self, target: Scan, trust_headers: bool) -> None:
        if target.grid.affine is None:
            raise UserError(f"{self.name} cannot be placed on {target.name}, which has no grid in patient space.")
        if not (trust_headers and isinstance(target, DicomScan) and self.points.size and self.frame_of_reference_uids):
            return
        frame_uids = {image.header.frame_of_reference_uid for image in target.slices} - {""}
        # Anonymizers may give the two files different UIDs, and then the planes still coincide.
        if frame_uids and frame_uids.isdisjoint(self.frame_of_reference_uids) and not self.is_on_slices(target):
            raise UserError(f"{self.name} is not on the grid of {target.name}: their FrameOfReferenceUID differs.")

    def read_segments(self, target: Scan, *, trust_headers: bool = True) -> Iterator[tuple[str, np.ndarray]]:
        self._check_target(target, trust_headers)
        has_patches = has_voxels = False
        with parse_dicom(self.name):
            plane, segments = self._read_patches(target.grid)
            slabs = self._compute_slabs(target)
        for name, patches in zip(self.segment_names, segments, strict=True):
            row_ends = (patch.locate_row_ends(plane) for patch in patches)
            if not (self.may_exceed_target or all(is_within_grid(ends, target.grid).all() for ends in row_ends)):
                raise UserError(f"{self.name} is not on the grid of {target.name}: segment {name} extends beyond it.")
            mask = sample_patches(patches, plane, slabs, target.grid)
            has_patches, has_voxels = has_patches or bool(patches), has_voxels or bool(mask.any())
            yield name, mask
        if has_patches and not has_voxels:
            raise UserError(f"{self.name} is not on the grid of {target.name}: no segment lies within it.")

    def _read(self) -> np.ndarray:
        raise UserError(f"{self.name} is a DICOM segmentation, which needs the grid of a scan or of another mask.")

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        raise UserError(f"{self.name} is a DICOM segmentation, which has no grid to write a mask on.")
