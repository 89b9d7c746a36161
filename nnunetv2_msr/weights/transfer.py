"""Initializes a network with the weights that the setting `pretrained` names."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.readers.orienting import get_main_orientation
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import FoldDirectory, ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.model.plans import SETTINGS_KEY
from nnunetv2_msr.model.settings import parse_model_settings
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.planning.request import FOLD_PLACEHOLDER, TIMM_PREFIX
from nnunetv2_msr.weights.adapting import InputOutputSpec, Weight, adapt_weights, get_weight_views
from nnunetv2_msr.weights.hub import download_file
from nnunetv2_msr.weights.provenance import CasesByDataset, collect_training_cases
from nnunetv2_msr.weights.pvt import read_pvt

MIN_LOADED_FRACTION = 0.25  # of the smaller network's weights


class PretrainedWeights(NamedTuple):
    name: str
    weights: dict[str, Weight]
    spec: InputOutputSpec
    cases: CasesByDataset


def _is_timm_model(pretrained: str) -> bool:
    return pretrained.startswith(TIMM_PREFIX) or pretrained.endswith(".safetensors")


def _open_model(pretrained: str, fold: int | str) -> TrainedModel:
    """Open a checkpoint or a fold. Of a model directory, open `fold`, or else fold "all", or else its only fold."""
    path = Path(pretrained.replace(FOLD_PLACEHOLDER, str(fold)))
    if not path.exists():
        raise UserError(f"pretrained={path} does not exist. Give a model directory or one of its checkpoints.")
    if path.is_file():
        if not (fold_directory := FoldDirectory(path.parent)).has_fold_name:
            raise UserError(
                f"pretrained={path} is not in a model directory. Run `nnUNetv2_msr convert` on a published UNesT file."
            )
        return TrainedModel(fold_directory.model_directory, [fold_directory.fold], path.name)
    if (fold_directory := FoldDirectory(path)).has_fold_name:
        return TrainedModel(fold_directory.model_directory, [fold_directory.fold])
    model_directory = ModelDirectory(path)
    folds = model_directory.find_default_folds()
    for candidate in (fold, "all", *(folds if len(folds) == 1 else [])):
        if model_directory.get_fold(candidate).path.is_dir():
            return TrainedModel(model_directory, [candidate])
    raise UserError(f"pretrained={path} has no fold_{fold}. Train that fold, or give the path of one checkpoint.")


def read_pretrained_settings(pretrained: str, fold: int | str) -> dict[str, Any]:
    """Return the family, preset, size and network options of the model that `pretrained` names for `fold`."""
    if _is_timm_model(pretrained):
        return {"family": "msr-unet", "preset": "msr-unet", "size": "large", "network": {}}
    configuration = _open_model(pretrained, fold).context.configuration.configuration
    if "family" not in configuration.get(SETTINGS_KEY, {}):  # a stock trainer's model
        return {"family": CONTROL_FAMILY, "preset": None, "size": None, "network": {"width_factor": 1}}
    return parse_model_settings(configuration).to_json()


def read_pretrained_cases(pretrained: str, fold: int | str) -> CasesByDataset:
    """Return the training cases of the model that `pretrained` names for `fold`."""
    return {} if _is_timm_model(pretrained) else collect_training_cases(_open_model(pretrained, fold))


def _create_spec(context: ModelContext) -> InputOutputSpec:
    mask_channels = [f"mask {index}" for index in range(context.input_channels - len(context.channel_names))]
    body_axes = None
    if orientation := get_main_orientation(context.reader_name):
        body_axes = context.transpose_axes(["RLAPSI".index(letter) // 2 for letter in reversed(orientation)])
    return InputOutputSpec(
        channels=[*context.channel_names, *mask_channels],
        labels=[context.dataset["labels"], context.labels.all_regions],
        stored_axes=context.plans.transpose_forward,
        body_axes=body_axes,
        is_2d=len(context.configuration.patch_size) == 2,
    )


def read_pretrained_weights(pretrained: str, fold: int | str) -> PretrainedWeights:
    """Return the weights of the model that `pretrained` names for `fold`, downloading a timm model if necessary."""
    if _is_timm_model(pretrained):
        is_hub_id = pretrained.startswith(TIMM_PREFIX)
        file = download_file(pretrained, "model.safetensors") if is_hub_id else Path(pretrained)
        return PretrainedWeights(pretrained, read_pvt(file), InputOutputSpec(["R", "G", "B"]), {})
    model = _open_model(pretrained, fold)
    weights, spec = get_weight_views(next(model.load_networks())), _create_spec(model.context)
    return PretrainedWeights(str(model.checkpoint_files[0]), weights, spec, collect_training_cases(model))


def _format_layer_names(weight_names: Iterable[str]) -> str:
    """List the layers of these weights, with `*` in place of indices."""
    layer_names = (re.sub(r"\b\d+\b", "*", name.rpartition(".")[0]) for name in weight_names)
    return ", ".join(dict.fromkeys(layer_names)) or "none"


def _count_values(weights: dict[str, Weight]) -> int:
    return sum(weight.values.numel() for weight in weights.values())


def load_pretrained_weights(
    network: nn.Module, context: ModelContext, source: PretrainedWeights, build_network: Callable[[int, int], nn.Module]
) -> list[str]:
    """Copy the compatible weights of `source` into `network`, and return log lines that list them.

    Args:
        network: The network to initialize.
        context: The description of its model.
        source: The pretrained weights.
        build_network: Builds the same architecture for a number of input channels and a number of classes.
    """
    with torch.device("meta"):
        probe = build_network(context.input_channels + 1, context.num_classes + 1)
    target = get_weight_views(network)
    adapted = adapt_weights(source.weights, target, get_weight_views(probe), source.spec, _create_spec(context))
    loaded_count, target_count = sum(values.numel() for values in adapted.values()), _count_values(target)
    if loaded_count < MIN_LOADED_FRACTION * min(target_count, _count_values(source.weights)):
        raise UserError(
            f"{source.name} fills only {loaded_count / target_count:.1%} of this network. To keep its architecture, "
            "give no preset, size or widths, and use a default trainer."
        )
    for name, values in adapted.items():
        target[name].values.copy_(values)
    reshaped = [name for name, values in adapted.items() if values.shape != source.weights[name].values.shape]
    return [
        f"Loaded {loaded_count / target_count:.1%} of the weights from {source.name}.",
        f"Layers copied: {_format_layer_names(name for name in adapted if name not in reshaped)}.",
        f"Layers adapted: {_format_layer_names(reshaped)}.",
        f"Layers initialized randomly: {_format_layer_names(name for name in target if name not in adapted)}.",
    ]
