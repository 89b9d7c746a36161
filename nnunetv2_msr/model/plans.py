"""The types of nnU-Net's plans. They are JSON objects, so keys that are not listed here survive a round trip."""

from collections.abc import Sequence
from typing import Any, Final, TypedDict, cast

from nnunetv2_msr.errors import UserError

SETTINGS_KEY: Final = "msr"
STOCK_PREPROCESSOR, PLUGIN_PREPROCESSOR = STOCK_EQUIVALENT_PREPROCESSORS = ("DefaultPreprocessor", "MSRPreprocessor")


class Architecture(TypedDict):
    network_class_name: str
    arch_kwargs: dict[str, Any]
    _kw_requires_import: list[str]


class Configuration(TypedDict, total=False):
    """A configuration such as 3d_fullres. One that has `inherits_from` may lack any other key."""

    inherits_from: str
    data_identifier: str
    preprocessor_name: str
    normalization_schemes: list[str]
    spacing: Sequence[float]
    patch_size: Sequence[int]
    median_image_size_in_voxels: Sequence[float]
    batch_size: int
    batch_dice: bool
    architecture: Architecture
    previous_stage: str
    msr: dict[str, Any]  # the user's request in nnUNet_preprocessed, and `ModelSettings` in a model directory


class Plans(TypedDict):
    dataset_name: str
    plans_name: str
    original_median_spacing_after_transp: Sequence[float]
    original_median_shape_after_transp: Sequence[int]
    image_reader_writer: str
    transpose_forward: list[int]
    transpose_backward: list[int]
    configurations: dict[str, Configuration]
    label_manager: str
    foreground_intensity_properties_per_channel: dict[str, dict[str, float]]


def check_configuration(plans: Plans, configuration_name: str) -> None:
    if configuration_name not in (known_names := plans["configurations"]):
        raise UserError(
            f"{plans['plans_name']} has no configuration {configuration_name}, only {', '.join(known_names)}."
        )


def resolve_configuration(plans: Plans, configuration_name: str) -> Configuration:
    """Return a copy of the configuration that includes its inherited keys, and no `inherits_from`."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager  # imports torch

    configuration = PlansManager(plans).get_configuration(configuration_name).configuration
    return cast(Configuration, {key: value for key, value in configuration.items() if key != "inherits_from"})


def restore_stock_preprocessor(plans: Plans) -> Plans:
    """Return `plans` with nnU-Net's preprocessor for our equivalent one, so that no model depends on which one ran."""
    stock: Configuration = {"preprocessor_name": STOCK_PREPROCESSOR}
    configurations = {
        name: entry | stock if entry.get("preprocessor_name") == PLUGIN_PREPROCESSOR else entry
        for name, entry in plans["configurations"].items()
    }
    return plans | {"configurations": configurations}


def get_planned_family(configuration: Configuration) -> str | None:
    """Return the network family that `configuration` was planned for, or None for a stock planner's network."""
    return configuration["architecture"]["arch_kwargs"].get("family")
