"""The description of a model apart from its weights: plans, configuration and dataset.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager, determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_msr.images.masks.labels import get_channel_names
from nnunetv2_msr.model.plans import Plans


def get_foreground_labels(labels: LabelManager) -> list[Any]:
    """Return the foreground regions if the data set has regions, and otherwise the foreground label values."""
    return labels.foreground_regions if labels.has_regions else [int(label) for label in labels.foreground_labels]


def get_mask_dtype(labels: LabelManager) -> np.dtype:
    """Return the smallest unsigned integer dtype that holds every label value."""
    return np.min_scalar_type(max(labels.all_labels))


def is_stock_label_manager(labels: LabelManager) -> bool:
    """Return whether `labels` is known to label each voxel independently, as streaming and the GPU's argmax assume."""
    return type(labels) is LabelManager


@dataclass(frozen=True)
class ModelContext:
    """The inputs, outputs and geometry of a model.

    Args:
        plans: The model's plans.
        configuration: The configuration of `plans` that the model uses.
        dataset: The content of dataset.json.
    """

    plans: PlansManager
    configuration: ConfigurationManager
    dataset: dict[str, Any]

    @classmethod
    def from_plans(cls, plans: Plans, configuration_name: str, dataset_json: dict[str, Any]) -> Self:
        plans_manager = PlansManager(plans)
        return cls(plans_manager, plans_manager.get_configuration(configuration_name), dataset_json)

    @cached_property
    def labels(self) -> LabelManager:
        return self.plans.get_label_manager(self.dataset)

    @cached_property
    def foreground_labels(self) -> list[Any]:
        """The regions or label values that are sampled and scored."""
        return get_foreground_labels(self.labels)

    @property
    def channel_names(self) -> list[str]:
        return get_channel_names(self.dataset)

    @property
    def input_channels(self) -> int:
        """The number of image channels plus, in a cascade, that of the previous stage's labels."""
        return determine_num_input_channels(self.plans, self.configuration, self.dataset)

    @property
    def num_classes(self) -> int:
        """The number of the network's output channels."""
        return self.labels.num_segmentation_heads

    @property
    def mask_dtype(self) -> np.dtype:
        return get_mask_dtype(self.labels)

    @property
    def reader_name(self) -> str:
        return self.plans.plans["image_reader_writer"]

    def get_network_spacing(self, spacing: Sequence[float]) -> list[float]:
        """Return the spacing that a scan of the transposed `spacing` is resampled to. 2D keeps the slice spacing."""
        return [spacing[0], *self.configuration.spacing][-3:]

    def transpose_axes(self, values: Sequence[Any]) -> list[Any]:
        """Reorder one value per axis from the reader's axis order to the network's."""
        return [values[axis] for axis in self.plans.transpose_forward]
