"""The pipeline's input and output for a scan in memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.masks.numbering import to_consecutive_values, to_stored_values
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.inference.configured_model import ConfiguredModel
from nnunetv2_msr.inference.export import Prediction
from nnunetv2_msr.inference.pipeline import CaseHandler, RawCase
from nnunetv2_msr.preprocessing.formats import has_2d_images
from nnunetv2_msr.preprocessing.orientation_policy import AS_STORED, parse_orientation
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from nnunetv2_msr.preprocessing.spacing import convert_spacing, count_network_voxels
from nnunetv2_msr.utils.settings import Positive, parse_value

log = logging.getLogger(__name__)

ArrayResult = np.ndarray | tuple[np.ndarray, np.ndarray]  # the mask, or the mask and the probabilities


@dataclass(frozen=True)
class ArrayCase:
    voxels: np.ndarray  # channels, z, y, x, in `stored_orientation`
    previous_mask: np.ndarray | None  # in `stored_orientation`, with the label values of the output
    stored_orientation: str | None
    model_orientation: str | None
    spacing: Sequence[float]  # in `model_orientation`, and in the unit of the plans


def create_array_case(
    model: ConfiguredModel,
    image: np.ndarray,
    spacing: Sequence[float],
    orientation: str,
    previous_stage: np.ndarray | None,
) -> ArrayCase:
    """Validate the arguments of `Predictor.predict_array`."""
    context, source_values = model.context, model.source_values
    voxels = np.asarray(image)[None] if np.ndim(image) == 3 else np.asarray(image)
    if voxels.ndim != 4 or len(voxels) != len(context.channel_names):
        raise UserError(f"`image` has the shape {np.shape(image)}, not ({len(context.channel_names)}, z, y, x).")
    shape = voxels.shape[1:]
    expected_shape = shape if context.configuration.previous_stage_name else None
    if (previous_shape := None if previous_stage is None else previous_stage.shape) != expected_shape:
        expected, actual = (f"an array of shape {x}" if x else "None" for x in (expected_shape, previous_shape))
        raise UserError(f"For this model, `previous_stage` must be {expected}, not {actual}.")
    if previous_stage is not None and source_values and not np.isin(previous_stage, source_values).all():
        raise UserError(
            f"`previous_stage` must contain only the values {list(source_values)}, as the output does. "
            "For nnU-Net's values, pass `consecutive_labels=True`."
        )
    stored = parse_orientation(orientation or AS_STORED)
    if stored and not has_2d_images(context):
        model.orientation_policy.check_orientations({"the image": stored})
    stored_spacing = parse_value(spacing, tuple[Positive, Positive, Positive], "`spacing`")
    target = model.orientation_policy.select_target(stored, stored_spacing)
    model_spacing = reorder(convert_spacing(Grid(shape, stored_spacing), context), stored, target)
    count_network_voxels(reorder(shape, stored, target), model_spacing, context, "The image")  # enforces the limits
    return ArrayCase(voxels, previous_stage, stored, target, model_spacing)


class ArrayHandler(CaseHandler[ArrayCase, ArrayResult]):
    def __init__(self, model: ConfiguredModel, *, return_probabilities: bool) -> None:
        self.model = model
        self.allocate_probabilities = partial(np.zeros, dtype=np.float32) if return_probabilities else None

    def load(self, case: ArrayCase) -> RawCase:
        reorientation, previous_mask = (case.stored_orientation, case.model_orientation), case.previous_mask
        if previous_mask is not None:
            previous_mask = reorient(to_consecutive_values(previous_mask, self.model.source_values), *reorientation)
        voxels = np.array(reorient(case.voxels, *reorientation), np.float32, order="C")  # always a copy
        origin = CaseOrigin((), case.model_orientation or self.model.orientation_policy.single_target)
        return RawCase(voxels, {"spacing": case.spacing}, previous_mask, origin)

    def save(self, case: ArrayCase, prediction: Prediction) -> ArrayResult:
        for note in (*prediction.notes, *(prediction.assessment.flags.values() if prediction.assessment else ())):
            log.warning(note)
        reorientation, probabilities = (case.model_orientation, case.stored_orientation), prediction.probabilities
        mask = np.ascontiguousarray(reorient(prediction.mask, *reorientation))
        mask = to_stored_values(mask, self.model.source_values)
        return (mask, reorient(probabilities, *reorientation)) if isinstance(probabilities, np.ndarray) else mask
