"""The limits on mirroring and rotation that a benchmark applies to all its models."""

from contextlib import suppress
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.planning.laterality import FULL_ROTATION_DEGREES, sample_case_files
from nnunetv2_msr.planning.model_plans import choose_augmentation_limits, find_data_directory
from nnunetv2_msr.planning.orientations import select_model_reader


def choose_mirroring_limits(plans: Plans, configuration: str, dataset_json: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe settings that the plugin's trainers choose on `plans`. Empty if no label is lateralized."""
    files = sample_case_files(find_data_directory(plans, configuration), len(dataset_json["labels"]))
    with suppress(UserError):  # a stock trainer accepts mixed orientations, which count as unknown
        reader_name = select_model_reader(plans, files, dataset_json["file_ending"], CONTROL_FAMILY)
        plans = plans | {"image_reader_writer": reader_name}
    settings = choose_augmentation_limits(plans, configuration, dataset_json)
    return settings if settings["max_rotation_degrees"] < FULL_ROTATION_DEGREES else {}
