"""Planners that choose patch, batch and size for our networks and a GPU memory target."""

import math
from bisect import bisect_left
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.paths import nnUNet_preprocessed

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.orientation import read_header_geometry, reorder
from nnunetv2_msr.images.readers.orienting import ORIENTABLE_READERS, format_reader_name
from nnunetv2_msr.images.target_orientations import analyze_orientations, select_case_orientation
from nnunetv2_msr.model.migrations import FORMAT_VERSION
from nnunetv2_msr.model.plans import PLUGIN_PREPROCESSOR, SETTINGS_KEY, STOCK_PREPROCESSOR
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.presets import SIZES, get_default_size
from nnunetv2_msr.planning.budget import MIN_BATCH_SIZE
from nnunetv2_msr.planning.orientations import check_label_geometries
from nnunetv2_msr.planning.stored import create_placeholder_architecture
from nnunetv2_msr.planning.task import ModelScale, PlanningTask
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.utils.settings import Positive, parse_value, read_presets

# Larger 2D patches add little context, and leave too few slices in a batch.
MIN_BATCH_SIZE_BY_NDIM = {2: 8, 3: MIN_BATCH_SIZE}


class Planner(ExperimentPlanner):
    """Plans for one network family, which a subclass sets.

    Args:
        dataset_name_or_id: The data set to plan for.
        gpu_memory_target_in_gb: The GPU memory that a training step may use.
        plans_name: The name of the plans. By default, the family's.
        **options: The other arguments of nnU-Net's `ExperimentPlanner`.
    """

    family: ClassVar[str]
    preprocessor_name: str

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = 8,
        plans_name: str | None = None,
        **options: Any,
    ) -> None:
        target_gib = parse_value(gpu_memory_target_in_gb, Positive, "-gpu_memory_target")
        plans_name = plans_name or FAMILIES[self.family].plans_name
        super().__init__(dataset_name_or_id, target_gib, plans_name=plans_name, **options)
        if self.preprocessor_name == STOCK_PREPROCESSOR:
            self.preprocessor_name = PLUGIN_PREPROCESSOR
        self._check_plans_name()
        self.reader = self._unify_orientations()

    def _check_plans_name(self) -> None:
        """Reject the name of another planner's plans, because preprocessing would delete their data."""
        name = self.plans_identifier
        file = Path(nnUNet_preprocessed, self.dataset_name, f"{name}.json")
        is_foreign = file.exists() and read_json(file).get("experiment_planner_used") != type(self).__name__
        if is_foreign or name == "nnUNetPlans":
            raise UserError(
                f"{name} belongs to another planner. Choose another -overwrite_plans_name, or leave it out."
            )

    def _unify_orientations(self) -> str:
        """Return the name of a reader that gives all cases their target orientation, and adapt the fingerprint."""
        reader = super().determine_reader_writer().__name__
        if reader not in ORIENTABLE_READERS:
            return reader
        orientation = analyze_orientations(
            {case: read_header_geometry(files["images"][0], reader) for case, files in self.dataset.items()}
        )
        if not orientation.reoriented_cases:
            return reader
        check_label_geometries(orientation, {case: files["label"] for case, files in self.dataset.items()}, reader)
        geometries, targets = orientation.geometries, orientation.targets
        # The fingerprint lists the cases in the same order, each as it is stored.
        for key in ("spacings", "shapes_after_crop"):
            if len(self.dataset_fingerprint[key]) != len(geometries):
                raise UserError("The fingerprint is of other cases than the data set has now. Plan again with --clean.")
            self.dataset_fingerprint[key] = [
                reorder(values, geometry.orientation, select_case_orientation(targets, geometry))
                for values, geometry in zip(self.dataset_fingerprint[key], geometries.values(), strict=True)
            ]
        print(f"The cases are stored in different orientations. These plans reorient them to {' or '.join(targets)}.")
        return format_reader_name(reader, *targets)

    def determine_reader_writer(self) -> type:
        return recursive_find_reader_writer_by_name(self.reader)

    @staticmethod
    def static_estimate_VRAM_usage(*_: Any) -> int:
        """Disable the U-Net's memory limit, so that stock planning returns the largest useful patch and batch."""
        return 1

    def get_plans_for_configuration(
        self,
        spacing: np.ndarray,
        median_shape: np.ndarray,
        data_identifier: str,
        approximate_n_voxels_dataset: float,
        _cache: dict[Any, Any],
    ) -> dict[str, Any]:
        configuration = super().get_plans_for_configuration(
            spacing, median_shape, data_identifier, approximate_n_voxels_dataset, {}
        )
        channels = len(configuration["normalization_schemes"])
        task = PlanningTask(self.family, self.family, configuration, channels, len(self.dataset_json["labels"]))
        max_patch_size = tuple(int(length) for length in configuration["patch_size"])
        size, target_gib = self._select_size(max_patch_size), self.UNet_vram_target_GB
        min_batch_size = MIN_BATCH_SIZE_BY_NDIM[len(spacing)]

        def estimate_gib(patch_size: Shape, batch_size: int = min_batch_size) -> float:
            return task.measure_cost(ModelScale(size, patch_size, batch_size), {}).estimate_gpu_gib(batch_size)

        patch_sizes = task.list_patch_sizes(max_patch_size)
        index = bisect_left(patch_sizes, True, key=lambda patch_size: estimate_gib(patch_size) <= target_gib)
        if index == len(patch_sizes):
            required_gib = math.ceil(10 * estimate_gib(patch_sizes[-1])) / 10
            raise UserError(f"No patch fits into {target_gib:g} GB. Give -gpu_memory_target {required_gib:g} or more.")
        patch_size = patch_sizes[index]
        max_batch_size = round(approximate_n_voxels_dataset * self.max_dataset_covered / math.prod(patch_size))
        batch_sizes = range(1, max(max_batch_size, MIN_BATCH_SIZE) + 1)
        batch_size = bisect_left(batch_sizes, True, key=lambda count: estimate_gib(patch_size, count) > target_gib)
        return configuration | {
            "patch_size": patch_size,
            "batch_size": batch_size,
            "architecture": create_placeholder_architecture(self.family, size),
            SETTINGS_KEY: {"format_version": FORMAT_VERSION},
        }

    def _select_size(self, max_patch_size: Shape) -> str:
        thresholds = read_presets("budgets")["size_from_memory_gb"]
        size = [name for name in SIZES if thresholds[name] <= self.UNet_vram_target_GB][-1]
        patch_default = get_default_size(max_patch_size)
        return size if patch_default == "base" else min(size, patch_default, key=SIZES.index)


class nnUNetPlannerMSRUNet(Planner):
    family = "msr-unet"


class nnUNetPlannerUNesT(Planner):
    family = "unest"
