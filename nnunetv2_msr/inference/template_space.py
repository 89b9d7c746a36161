"""Predicts a scan in a template's space, and exports the logits to the scan's own grid."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec
from torch import Tensor

from nnunetv2_msr import ops
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.mni import describe_mni_mismatch
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.images.registration import Template
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import VOLUMES, create_file_source
from nnunetv2_msr.inference.affine_sink import AffineSink
from nnunetv2_msr.inference.export import CaseExport, compute_uncertainty
from nnunetv2_msr.inference.pipeline import RawCase
from nnunetv2_msr.inference.sliding_window import Sink
from nnunetv2_msr.model.context import ModelContext, is_stock_label_manager
from nnunetv2_msr.preprocessing.formats import has_2d_images, has_orientable_reader
from nnunetv2_msr.preprocessing.orientation_policy import OrientationPolicy
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from nnunetv2_msr.preprocessing.published import MNIPreprocessor
from nnunetv2_msr.preprocessing.resampling import is_stock_resampling
from nnunetv2_msr.preprocessing.spacing import count_network_voxels

log = logging.getLogger(__name__)


class RegisteredExport(CaseExport):
    """Exports logits from the template's space with one interpolation. It supports no probabilities.

    Args:
        scan_shape: That of the scan before registration.
        scan_spacing: Likewise.
        scan_to_template: The 4x4 map between the two z, y, x indices.
        arguments: Those of `CaseExport`, for the registered scan.
    """

    def __init__(
        self, scan_shape: Sequence[int], scan_spacing: Sequence[float], scan_to_template: np.ndarray, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.shape, self.mask.shape, self.mask_spacing = list(scan_shape), tuple(scan_shape), scan_spacing
        starts, stops = np.transpose(self.properties["bbox_used_for_cropping"])
        scales = self.logit_shape / (stops - starts)
        template_to_logits = from_matvec(np.diag(scales), (0.5 - starts) * scales - 0.5)
        self._scan_to_logits = template_to_logits @ scan_to_template[[*self.context.plans.transpose_forward, 3]]

    def _compute_labels(self, logits: Tensor) -> Tensor:
        labels = self.context.labels
        if self.is_uncertainty:
            return compute_uncertainty(logits, has_regions=labels.has_regions)
        return labels.convert_logits_to_segmentation(logits.T) if labels.has_regions else ops.argmax(logits)

    def _create_sink(self, axis: int, device: torch.device) -> Sink:
        mask = self.mask.allocate(device)
        return AffineSink(mask, self._scan_to_logits, self.logit_shape, axis, self._compute_labels)


def _find_unsupported_properties(context: ModelContext) -> Iterator[str]:
    configuration = context.configuration
    if len(context.channel_names) > 1:
        yield f"has {len(context.channel_names)} channels"
    if "CTNormalization" in configuration.normalization_schemes:
        yield "has CT normalization, whose scale N4 would change"
    if has_2d_images(context):
        yield "was trained on 2D images"
    if configuration.previous_stage_name:
        yield "is the second stage of a cascade"
    is_linear = is_stock_resampling(configuration.configuration, "probabilities", order=1)
    if not (is_linear and has_orientable_reader(context) and is_stock_label_manager(context.labels)):
        yield "has a custom reader, label manager or resampling of its logits"


def _open_template(file: Path, name: str) -> Scan:
    if not (file.is_file() and (source := create_file_source(file, file.parent, VOLUMES))):
        raise UserError(f"{name} is not the file of a volume, such as a NIfTI.")
    scan = source.open()
    if scan.channels > 1 or not (scan.grid.orientation and scan.grid.spacing) or scan.orientation_conflict:
        raise UserError(f"{name} must be one volume whose header states its voxel size and one orientation.")
    return scan


class TemplateSpace:
    """The template in `file`, checked against a model. Raises UserError if they do not suit each other."""

    def __init__(self, file: Path, context: ModelContext, policy: OrientationPolicy) -> None:
        name = f"`template={str(file)!r}`"
        if properties := list(_find_unsupported_properties(context)):
            raise UserError(f"{name} needs a model of one MR volume, and this one {' and '.join(properties)}.")
        if (orientation := policy.single_target) is None:
            raise UserError(f"{name} needs the one orientation of the training set, as in `orientation='RAS'`.")
        scan = _open_template(file, name)
        reorientation, self._affine = (scan.grid.orientation, orientation), scan.grid.affine_mm
        voxels = np.ascontiguousarray(reorient(scan.read()[0], *reorientation), np.float32)
        if not np.isfinite(voxels).all():
            raise UserError(f"{name} has NaN or infinite voxels. Replace them with 0.")
        spacing = reorder(scan.grid.spacing_mm or (), *reorientation)
        count_network_voxels(voxels.shape, spacing, context, name)  # enforces the limits
        needs_mni = context.configuration.preprocessor_name == MNIPreprocessor.__name__
        if needs_mni and (mismatch := describe_mni_mismatch(voxels.shape, spacing, self._affine)):
            raise UserError(f"This model needs the MNI305 template, and {name} is not on its grid: {mismatch}.")
        self._template = Template(voxels, spacing, orientation, name)
        self.checksum = [hashlib.sha256(voxels.data).hexdigest(), voxels.shape, list(map(float, spacing))]

    def register_case(self, case: RawCase) -> RawCase:
        """Return `case` on the template's grid, with an export that leads back to its own."""
        template, voxels = self._template, case.voxels[0]
        registration = template.register(voxels, case.header["spacing"])
        log.debug("The registered scan correlates with the template by %.2f.", registration.correlation)
        return replace(
            case,
            voxels=registration.voxels[None],
            header={"spacing": template.spacing, "nibabel_stuff": {"original_affine": self._affine}},
            origin=CaseOrigin((), template.orientation),
            create_export=partial(
                RegisteredExport, voxels.shape, case.header["spacing"], registration.scan_to_template
            ),
        )
