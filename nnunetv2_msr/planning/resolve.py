"""Resolves a request into the complete settings of a new model. The result depends only on the arguments."""

import math
from collections.abc import Sequence
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.migrations import FORMAT_VERSION
from nnunetv2_msr.model.settings import ModelSettings
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.networks.presets import check_patch_size, get_default_size
from nnunetv2_msr.planning.budget import compute_budget, compute_default_budget, fit_to_budget
from nnunetv2_msr.planning.request import SettingsRequest
from nnunetv2_msr.planning.task import ModelScale, PlanningTask
from nnunetv2_msr.utils.settings import parse_value, read_presets

TIMED_RUN_EPOCHS = 10
MIN_ITERATIONS = 10
MAX_DICE_BATCHES = 16
FINE_TUNING_LR_FACTOR = 0.25  # the full learning rate would quickly overwrite the pretrained weights
# Muon's cost grows with a matrix and not with the batch, so a cheap step applies it only to the smaller matrices.
MUON_VALUES_PER_GIGAWORK, MIN_MUON_LIMIT = 4000, 2**19


def _get_planned_scale(task: PlanningTask, recipe_preset: dict[str, Any]) -> ModelScale:
    """Return the scale of the plans, limited to a paper's patch and batch size if `recipe_preset` has them."""
    patch_size, batch_size = tuple(task.configuration["patch_size"]), task.configuration["batch_size"]
    if len(recipe_preset.get("patch_size", ())) == len(patch_size):
        patch_size, batch_size = tuple(map(min, patch_size, recipe_preset["patch_size"])), recipe_preset["batch_size"]
    size = task.configuration["architecture"]["arch_kwargs"].get("size") or get_default_size(patch_size)
    return ModelScale(size, patch_size, batch_size)


def _get_requested_scale(task: PlanningTask, request: SettingsRequest) -> dict[str, Any]:
    """Return the fields of `ModelScale` that `request` sets."""
    if request.get("size") is not None and not task.has_sizes:
        raise UserError(f"{task.preset or 'This network'} has one size. Remove size={request['size']!r}.")
    fields = {name: request[name] for name in ("size", "batch_size") if request.get(name) is not None}
    return fields | ({"patch_size": tuple(request["patch_size"])} if "patch_size" in request else {})


def _check_patch_size(task: PlanningTask, patch_size: Sequence[int]) -> None:
    ndim = len(task.configuration["spacing"])
    if len(patch_size) != ndim:
        raise UserError(f"The patch_size {list(patch_size)} must have this configuration's {ndim} axes.")
    check_patch_size(patch_size)
    if FAMILIES[task.family].uses_planned_architecture:
        divisors = task.get_patch_divisors(tuple(patch_size))
        if any(size % divisor for size, divisor in zip(patch_size, divisors, strict=True)):
            raise UserError(f"For this U-Net the patch_size {list(patch_size)} must divide by {list(divisors)}.")


def _count_dice_batches(task: PlanningTask, scale: ModelScale) -> int:
    """Return how many batches of `scale` hold the voxels of a planned one, if it crops a 3D patch, and otherwise 1."""
    planned_scale = _get_planned_scale(task, {})
    if len(scale.patch_size) == 2 or scale.patch_size == planned_scale.patch_size:
        return 1
    return min(max(planned_scale.voxel_count // scale.voxel_count, 1), MAX_DICE_BATCHES)


def _divide_into_epochs(step_count: float, preset: dict[str, Any], minutes: float | None) -> dict[str, Any]:
    """Return the recipe's `epochs` and `iterations`, which never exceed those of `preset`."""
    if minutes is None:
        return {"epochs": min(math.ceil(step_count / preset["iterations"]), preset["epochs"])}
    iterations = max(round(step_count / TIMED_RUN_EPOCHS), MIN_ITERATIONS)
    return {"epochs": None, "iterations": min(iterations, preset["iterations"])}


def resolve_model_settings(
    task: PlanningTask,
    request: SettingsRequest,
    *,
    recipe_name: str,
    augmentation_limits: dict[str, Any],
    device_type: str,
    dataset_voxel_count: float,
    planned: dict[str, Any],
) -> ModelSettings:
    """Fill in every setting that `request` leaves open.

    Args:
        task: The network family and the configuration.
        request: The settings that the user and the trainer class give.
        recipe_name: The key in plans/recipes.json of the recipe to start from.
        augmentation_limits: The default `mirror_axes` and `max_rotation_degrees`.
        device_type: Selects the nominal compute rate of a timed run.
        dataset_voxel_count: Determines the budget of a run whose length is not requested.
        planned: The values of the original plans, which are stored with the settings.
    """
    recipe_presets = read_presets("recipes")
    recipe_preset = recipe_presets[recipe_name]
    recipe = recipe_presets["default"]["recipe"] | recipe_preset["recipe"]
    recipe |= augmentation_limits | {"minutes": None, "seed": None}
    overrides = request["network"]
    if not (recipe | request["recipe"])["deep_supervision"] and task.preset is not None:
        overrides = overrides | {"outputs": 1}
    requested_scale = _get_requested_scale(task, request)
    scale = _get_planned_scale(task, recipe_preset)._replace(**requested_scale)
    _check_patch_size(task, scale.patch_size)
    task.resolve_options(scale, overrides)  # validates the overrides

    gigawork, minutes, is_published = None, request["recipe"].get("minutes"), "patch_size" in recipe_preset
    if minutes is not None:
        gigawork = compute_budget(minutes, device_type)
    elif task.is_scalable and not (is_published or {"epochs", "iterations"} & request["recipe"].keys()):
        full_gigawork = recipe["epochs"] * recipe["iterations"] * task.compute_step_gigawork(scale, overrides)
        if (default_gigawork := compute_default_budget(dataset_voxel_count)) < full_gigawork:
            gigawork = default_gigawork
    if gigawork is not None:
        if not is_published:
            scale, overrides = fit_to_budget(task, gigawork, scale, requested_scale, overrides)
            recipe["dice_batches"] = _count_dice_batches(task, scale)
            recipe["learning_rate"] = scale.learning_rate or recipe["learning_rate"]
        recipe |= _divide_into_epochs(gigawork / task.compute_step_gigawork(scale, overrides), recipe, minutes)
    if request.get("pretrained") and recipe_name == "default":
        recipe["learning_rate"] *= FINE_TUNING_LR_FACTOR
    if (recipe | request["recipe"])["optimizer"] == "muon":
        step_gigawork = task.compute_step_gigawork(scale, overrides)
        recipe["muon_limit"] = max(round(MUON_VALUES_PER_GIGAWORK * step_gigawork), MIN_MUON_LIMIT)
    recipe |= request["recipe"]
    if any(axis >= len(scale.patch_size) for axis in recipe["mirror_axes"]):
        raise UserError(f"mirror_axes {recipe['mirror_axes']} must be axes of the patch, counted from 0.")
    settings = {
        "format_version": FORMAT_VERSION,
        "family": task.family,
        "preset": task.preset,
        "size": scale.size if task.has_sizes else None,
        "batch_size": scale.batch_size,
        "patch_size": scale.patch_size,
        "orientation": request.get("orientation", "from_headers"),
        "pretrained": request.get("pretrained") or None,
        "network": task.resolve_options(scale, overrides),
        "recipe": recipe,
        "gigawork": gigawork,
        "planned": planned,
    }
    return parse_value(settings, ModelSettings, "settings")
