"""The JSON description of the steps before and after an exported network."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from nnunetv2.configuration import ANISO_THRESHOLD

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.images.masks.numbering import get_source_values, to_stored_values
from nnunetv2_msr.images.target_orientations import MIN_SLICE_RATIO
from nnunetv2_msr.inference.engine import DEFAULT_STEP_SIZE
from nnunetv2_msr.model.context import ModelContext, is_stock_label_manager
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.model.plans import STOCK_EQUIVALENT_PREPROCESSORS
from nnunetv2_msr.preprocessing.formats import RASTER_READER, TIFF_READER, has_2d_images, has_orientable_reader
from nnunetv2_msr.preprocessing.normalization import MASKED_SCHEME, MAX_RGB_VALUE, MIN_DIVISOR
from nnunetv2_msr.preprocessing.orientation_policy import AS_STORED, resolve_orientation_policy
from nnunetv2_msr.preprocessing.resampling import is_stock_resampling

DESCRIPTION_VERSION = 1
RESAMPLING_ORDERS = {"data": 3, "probabilities": 1}


def _describe_normalization(context: ModelContext, channel: int) -> dict[str, Any] | None:
    """Return None for a custom scheme."""
    scheme = context.configuration.normalization_schemes[channel]
    if scheme == "CTNormalization":
        foreground = context.plans.foreground_intensity_properties_per_channel[str(channel)]
        limits = [foreground["percentile_00_5"], foreground["percentile_99_5"]]
        divisor = max(foreground["std"], MIN_DIVISOR)
        return {"method": "fixed", "clip": limits, "offset": foreground["mean"], "divisor": divisor}
    methods: Mapping[str, dict[str, Any]] = {
        MASKED_SCHEME: {"method": "z_score", "masked": bool(context.configuration.use_mask_for_norm[channel])},
        "RescaleTo01Normalization": {"method": "min_max"},
        "RGBTo01Normalization": {"method": "fixed", "clip": None, "offset": 0, "divisor": MAX_RGB_VALUE},
        "NoNormalization": {"method": "fixed", "clip": None, "offset": 0, "divisor": 1},
    }
    return methods.get(scheme)


def _find_custom_steps(context: ModelContext) -> Iterator[str]:
    """Yield the name of each step that the description cannot state."""
    configuration = context.configuration
    if not (has_orientable_reader(context) or context.reader_name in (RASTER_READER, TIFF_READER)):
        yield f"the reader {context.reader_name}"
    if configuration.preprocessor_name not in STOCK_EQUIVALENT_PREPROCESSORS:
        yield f"the preprocessor {configuration.preprocessor_name}"
    for channel in range(len(context.channel_names)):
        if _describe_normalization(context, channel) is None:
            yield f"the normalization {configuration.normalization_schemes[channel]}"
    for kind, order in RESAMPLING_ORDERS.items():
        if not is_stock_resampling(configuration.configuration, kind, order):
            yield f"a resampling_fn_{kind} other than nnU-Net's default"
    if not is_stock_label_manager(context.labels):
        yield f"the label manager {type(context.labels).__name__}"
    if configuration.previous_stage_name:
        yield f"the input masks from {configuration.previous_stage_name}"


def _describe_preprocessing(model: TrainedModel, orientation: str | None) -> dict[str, Any]:
    context = model.context
    policy = resolve_orientation_policy(context, orientation, model.mirror_axes)
    if not (policy.is_known or has_2d_images(context)):
        raise UserError(
            "This model does not record its orientation. Pass that of its training set, as in `orientation='RAS'`, or "
            "set nnUNet_raw to the directory that contains that set. If scans will be stored as its training scans "
            f"were, pass `orientation={AS_STORED!r}`."
        )
    is_raster = context.reader_name == RASTER_READER
    return {
        "orientations": [] if has_2d_images(context) else list(policy.targets),
        "slice_ratio": MIN_SLICE_RATIO,
        "assumed_spacing": context.plans.original_median_spacing_after_transp if is_raster else None,
        "transpose": context.plans.transpose_forward,
        "normalization": [_describe_normalization(context, index) for index in range(len(context.channel_names))],
        "spacing": [None, *context.configuration.spacing][-3:],
        "anisotropy_threshold": ANISO_THRESHOLD,
    }


def _describe_labels(context: ModelContext) -> dict[str, Any]:
    labels, source_values = context.labels, get_source_values(context.dataset)

    def convert_values(values: Sequence[int]) -> list[int]:
        return to_stored_values(np.array(values), source_values).tolist()

    values = labels.regions_class_order if labels.has_regions else range(context.num_classes)
    structures = get_structures(context.dataset["labels"])
    return {
        "activation": "sigmoid" if labels.has_regions else "softmax",
        "values": convert_values(values),
        "structures": {name: convert_values(parts) for name, parts in structures.items()},
    }


def describe_model(model: TrainedModel, network_files: Sequence[str], orientation: str | None) -> dict[str, Any]:
    """Return the content of model.json. Its "preprocessing" is None if it has any "custom_steps"."""
    context, custom_steps = model.context, list(dict.fromkeys(_find_custom_steps(model.context)))
    return {
        "version": DESCRIPTION_VERSION,
        "networks": list(network_files),
        "channels": context.channel_names,
        "custom_steps": custom_steps,
        "preprocessing": None if custom_steps else _describe_preprocessing(model, orientation),
        "tiling": {
            "patch_size": list(context.configuration.patch_size),
            "step_size": DEFAULT_STEP_SIZE,
            "mirror_axes": list(map(int, model.mirror_axes)),
        },
        "labels": _describe_labels(context) if is_stock_label_manager(context.labels) else None,
    }
