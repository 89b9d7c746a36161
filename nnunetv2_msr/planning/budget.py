"""Derives a run's compute budget, and selects the network size, patch size and batch size for it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nnunetv2_msr.model.plans import Configuration, Plans
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.presets import SIZES
from nnunetv2_msr.planning.task import ModelScale, PlanningTask
from nnunetv2_msr.utils.settings import read_presets

MIN_BATCH_SIZE = 2
# By the number of axes: the network whose patch, batch and cost the control gets.
REFERENCE_FAMILIES = {2: "msr-unet", 3: "unest"}
CONTROL_WIDTH_FACTORS = (0.25, 0.375, 0.5, 0.75, 1)


def compute_budget(minutes: float, device_type: str) -> float:
    """Return the gigawork of a run. The rates are nominal, so that a command gives the same model on every machine."""
    return 60 * minutes * read_presets("budgets")["gigawork_per_second"]["cpu" if device_type == "cpu" else "gpu"]


def count_dataset_voxels(plans: Plans, configuration: Configuration, case_count: int) -> float:
    """Estimate the voxels of all preprocessed cases from their median shape. A 2D shape omits the slices."""
    shape = configuration["median_image_size_in_voxels"]
    return case_count * math.prod(shape) * (plans["original_median_shape_after_transp"][0] if len(shape) == 2 else 1)


def compute_default_budget(dataset_voxel_count: float) -> float:
    """Return the gigawork of a run whose length is not given. It does not depend on the device."""
    rule = read_presets("budgets")["default_run"]
    return max(rule["gigawork_per_voxel"] * dataset_voxel_count, rule["min_gigawork"])


def _select_scale(
    gigawork: float,
    patch_sizes: Sequence[Shape],
    planned_scale: ModelScale,
    compute_step_gigawork: Callable[[ModelScale], float],
) -> ModelScale:
    """Return the largest tier of plans/budgets.json that leaves enough steps. `planned_scale` is the top tier.

    The required step count grows with the square root of `gigawork`, so a longer run gets more and larger steps.
    """
    budgets = read_presets("budgets")
    ndim = len(planned_scale.patch_size)
    max_step_gigawork = math.sqrt(gigawork) / budgets["steps_per_root_gigawork"][str(ndim)]
    scales: list[ModelScale] = []
    for tier in budgets["tiers"][str(ndim)]:
        voxel_count = tier["patch_edge"] ** ndim
        patch_size = next((shape for shape in patch_sizes if math.prod(shape) <= voxel_count), patch_sizes[-1])
        # A patch that is smaller than the tier's gets a proportionally larger batch.
        batch_size = max(tier["batch_size"] * voxel_count // math.prod(patch_size), MIN_BATCH_SIZE)
        size = min(tier["size"], planned_scale.size, key=SIZES.index)
        # A tier's rate is for its own size, so a smaller network keeps the previous tier's.
        learning_rate = tier["learning_rate"] if size == tier["size"] else scales[-1].learning_rate
        scales.append(ModelScale(size, patch_size, min(batch_size, planned_scale.batch_size), learning_rate))
    scales.append(planned_scale._replace(learning_rate=scales[-1].learning_rate))
    return scales[bisect_right(scales, max_step_gigawork, lo=1, key=compute_step_gigawork) - 1]


def _limit_learning_rate(scale: ModelScale) -> ModelScale:
    """Limit the rate to the highest one of the size's own tiers. A size without tiers gets the recipe's."""
    tiers = read_presets("budgets")["tiers"][str(len(scale.patch_size))]
    limit = max((tier["learning_rate"] for tier in tiers if tier["size"] == scale.size), default=None)
    return scale._replace(learning_rate=limit and min(limit, scale.learning_rate or limit))


def fit_to_budget(
    task: PlanningTask,
    gigawork: float,
    planned_scale: ModelScale,
    requested_scale: dict[str, Any],
    overrides: dict[str, Any],
) -> tuple[ModelScale, dict[str, Any]]:
    """Return the scale for a run of `gigawork`, and `overrides` extended by the network options that it implies.

    The control gets the scale of our own network, and is narrowed to the closest cost.

    Args:
        task: The network family and the configuration.
        gigawork: The budget.
        planned_scale: The upper limit.
        requested_scale: The fields of `ModelScale` that the user has fixed.
        overrides: The network options that the user has fixed.
    """
    can_narrow = task.family == CONTROL_FAMILY and "width_factor" not in overrides
    reference_family = REFERENCE_FAMILIES[len(planned_scale.patch_size)]
    reference = replace(task, family=reference_family, preset=reference_family) if can_narrow else task

    def compute_reference_gigawork(scale: ModelScale) -> float:
        return reference.compute_step_gigawork(scale._replace(**requested_scale), {} if can_narrow else overrides)

    patch_sizes = task.list_patch_sizes(planned_scale.patch_size)
    scale = _select_scale(gigawork, patch_sizes, planned_scale, compute_reference_gigawork)._replace(**requested_scale)
    scale = _limit_learning_rate(scale)
    if not can_narrow:
        return scale, overrides

    def compute_cost_mismatch(options: dict[str, Any]) -> float:
        return abs(math.log(task.compute_step_gigawork(scale, options) / compute_reference_gigawork(scale)))

    candidates = (overrides | {"width_factor": factor} for factor in CONTROL_WIDTH_FACTORS)
    return scale, min(candidates, key=compute_cost_mismatch)
