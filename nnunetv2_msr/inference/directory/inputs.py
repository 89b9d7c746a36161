"""Opens a case's headers, and checks them against the model before any voxel is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, open_case
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.orientation import LPS_TO_RAS, Geometry, reorder
from nnunetv2_msr.images.readers.orienting import TARGET_KEY
from nnunetv2_msr.images.readers.scans import ReaderScan
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import Source
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.formats import has_2d_images
from nnunetv2_msr.preprocessing.orientation_policy import AS_STORED, OrientationPolicy
from nnunetv2_msr.preprocessing.spacing import convert_spacing, count_network_voxels


@dataclass(frozen=True)
class OpenCase:
    case: Case
    files: Sequence[Path]
    scans: Sequence[Scan]
    previous: Scan | None  # the mask of a cascade's previous stage
    orientation: str | None  # in which the model receives it
    spacing: Sequence[float]  # z, y, x in that orientation, and in the unit of the plans
    network_voxels: int

    @property
    def grid(self) -> Grid:
        return self.scans[0].grid


def open_case_for_model(
    case: Case, previous: Source | None, context: ModelContext, policy: OrientationPolicy
) -> OpenCase:
    scans = open_case(case, context.channel_names)
    grid, name = scans[0].grid, scans[0].name
    if has_2d_images(context) and grid.shape[0] > 1:
        raise UserError(f"{name} is a volume, and this model was trained on 2D images.")
    if grid.is_2d and not has_2d_images(context):
        raise UserError(f"{name} is a 2D image, and this model was trained on volumes.")
    for scan in scans:
        if scan.orientation_conflict and policy.targets:
            raise UserError(
                f"The orientation of {scan.name} is unclear: {scan.orientation_conflict}. Correct the header or, if "
                f"the voxels are ordered as in the training set, pass `orientation={AS_STORED!r}`."
            )
    if context.configuration.previous_stage_name and previous is None:
        raise UserError(f"`previous_stage` contains no mask named {case.name}.")
    reorientation = (grid.orientation, policy.select_target(grid.orientation, grid.spacing))
    spacing = reorder(convert_spacing(grid, context, name), *reorientation)
    voxels = count_network_voxels(reorder(grid.shape, *reorientation), spacing, context, name)
    files = [file for source in (*case.sources, previous) if source for file in source.files]
    return OpenCase(case, files, scans, previous.open() if previous else None, reorientation[1], spacing, voxels)


def get_writer_properties(scan: Scan) -> dict[str, Any]:
    """Return the properties that nnU-Net's writers need to write a mask on the scan's grid."""
    if isinstance(scan, ReaderScan):
        return scan.properties
    grid, properties = scan.grid, dict[str, Any]()
    spacing = np.array((grid.spacing_mm or (1.0, 1.0, 1.0))[::-1])
    if (affine := grid.affine_mm) is None:
        # These writers always state an orientation. ITK's default keeps the mask on the scan, if it is not reoriented.
        affine = np.diag([*np.diag(LPS_TO_RAS), 1]) if scan.itk_affine is None else scan.itk_affine
        affine = affine * [*spacing / Geometry(affine[:3, :3]).spacing, 1]
        affine[:3, 3] *= grid.mm_per_unit
        properties[TARGET_KEY] = Geometry(affine[:3, :3]).orientation
    lps_affine, ndim = LPS_TO_RAS @ affine[:3], 2 if grid.is_2d else 3
    direction = lps_affine[:, :3] / np.linalg.norm(lps_affine[:, :3], axis=0)
    itk = {"spacing": spacing[:ndim], "origin": lps_affine[:ndim, 3], "direction": direction[:ndim, :ndim].ravel()}
    return properties | {
        "sitk_stuff": {key: tuple(values.tolist()) for key, values in itk.items()},
        "nibabel_stuff": {"original_affine": affine},
    }
