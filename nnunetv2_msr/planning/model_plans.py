"""Resolves the plans of a training run: those that the model's first fold saved, or else new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.paths import nnUNet_preprocessed

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.plans import (
    SETTINGS_KEY,
    Configuration,
    Plans,
    check_configuration,
    get_planned_family,
    resolve_configuration,
    restore_stock_preprocessor,
)
from nnunetv2_msr.model.settings import parse_model_settings
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.networks.presets import find_preset
from nnunetv2_msr.planning.budget import count_dataset_voxels
from nnunetv2_msr.planning.inheritance import inherit_architecture
from nnunetv2_msr.planning.laterality import compute_augmentation_limits, find_lateralized_axes, sample_case_files
from nnunetv2_msr.planning.orientations import select_model_reader
from nnunetv2_msr.planning.request import (
    SettingsRequest,
    find_conflicts,
    merge_requests,
    parse_request,
    read_environment_request,
)
from nnunetv2_msr.planning.resolve import resolve_model_settings
from nnunetv2_msr.planning.stored import create_placeholder_architecture
from nnunetv2_msr.planning.task import PlanningTask
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import as_json

# All folds of a model must agree in these keys of the plans and of dataset.json, and in the configuration.
SHARED_PLANS_KEYS = (
    "transpose_forward",
    "foreground_intensity_properties_per_channel",
    "label_manager",
    "image_reader_writer",
)
SHARED_DATASET_KEYS = ("labels", "channel_names", "regions_class_order")
# The settings are compared separately. The median size changes with every added case, and only planning reads it.
IGNORED_CONFIGURATION_KEYS = {SETTINGS_KEY, "median_image_size_in_voxels", "next_stage"}


@dataclass(frozen=True)
class TrainerDefaults:
    """The defaults of a trainer class. The user's settings take precedence.

    Args:
        family: A key of `FAMILIES`.
        preset: The name of a network preset, or None for a family without presets.
        recipe: A key of plans/recipes.json.
        settings: Further settings, in the form of the plans' "msr" block.
        read_pretrained_settings: Returns the settings of the model that a value of `pretrained` names.
    """

    family: str
    preset: str | None
    recipe: str
    settings: SettingsRequest
    read_pretrained_settings: Callable[[str], dict[str, Any]]


def _check_family(family: str, configuration: Configuration) -> None:
    if (planned_family := get_planned_family(configuration) or family) != family:
        planned, requested = FAMILIES[planned_family], FAMILIES[family]
        alternative = f" or -p {requested.plans_name}" if requested.has_planner else ""
        raise UserError(
            f"These plans were made for {planned.name}. Train them with -tr {planned.trainer_name}, or give this "
            f"trainer -p nnUNetPlans{alternative}."
        )


def _select_preset(defaults: TrainerDefaults, request: SettingsRequest) -> str | None:
    preset = request.get("preset") or defaults.preset
    if preset is not None and (family := find_preset(preset).family) != defaults.family:
        raise UserError(
            f"The preset {preset} is for -tr {FAMILIES[family].trainer_name}. Use that trainer, or remove the preset "
            "from nnUNet_msr_preset and the plans."
        )
    return preset


def find_data_directory(plans: Plans, configuration_name: str) -> Path:
    """Return the directory of the configuration's preprocessed cases, or raise a UserError if it has none."""
    identifier = resolve_configuration(plans, configuration_name)["data_identifier"]
    directory = Path(nnUNet_preprocessed, plans["dataset_name"], identifier)
    if not any(directory.glob("*.pkl")):
        raise UserError(
            f"There are no preprocessed cases in {directory}. Run `nnUNetv2_preprocess -d ID "
            f"-plans_name {plans['plans_name']} -c {identifier.removeprefix(plans['plans_name'] + '_')}`."
        )
    return directory


def choose_augmentation_limits(plans: Plans, configuration_name: str, dataset_json: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's `mirror_axes` and `max_rotation_degrees`, from the preprocessed masks and the label names."""
    context = ModelContext.from_plans(plans, configuration_name, dataset_json)
    spacing = context.configuration.spacing
    files = sample_case_files(find_data_directory(plans, configuration_name), len(dataset_json["labels"]))
    lateralized_axes = find_lateralized_axes(files, context.foreground_labels, plans, spacing)
    return compute_augmentation_limits(dataset_json["labels"], plans, len(spacing), lateralized_axes)


def _create_model_plans(
    plans: Plans,
    configuration_name: str,
    dataset_json: dict[str, Any],
    defaults: TrainerDefaults,
    request: SettingsRequest,
    device_type: str,
) -> Plans:
    family, configuration = defaults.family, resolve_configuration(plans, configuration_name)
    request = merge_requests(parse_request(defaults.settings, family), request)
    if request.get("pretrained"):
        pretrained_settings = defaults.read_pretrained_settings(request["pretrained"])
        ndim = len(configuration["spacing"])
        inherited = inherit_architecture(pretrained_settings, request, family, defaults.preset, ndim)
        request = merge_requests(inherited, request)
    context = ModelContext.from_plans(plans, configuration_name, dataset_json)
    preset = _select_preset(defaults, request)
    planned = {
        "batch_size": configuration["batch_size"],
        "patch_size": configuration["patch_size"],
        "architecture": configuration["architecture"],
        "image_reader_writer": plans["image_reader_writer"],
    }
    files = sorted(find_data_directory(plans, configuration_name).glob("*.pkl"))
    if request.get("orientation") != "as_stored":
        plans = plans | {"image_reader_writer": select_model_reader(plans, files, dataset_json["file_ending"], family)}
    settings = resolve_model_settings(
        PlanningTask(family, preset, configuration, context.input_channels, context.num_classes),
        request,
        recipe_name=defaults.recipe,
        augmentation_limits=choose_augmentation_limits(plans, configuration_name, dataset_json),
        device_type=device_type,
        dataset_voxel_count=count_dataset_voxels(plans, configuration, len(files)),
        planned=planned,
    )
    configuration["batch_size"], configuration["patch_size"] = settings.batch_size, settings.patch_size
    configuration[SETTINGS_KEY] = settings.to_json()
    if not FAMILIES[family].uses_planned_architecture:
        configuration["architecture"] = create_placeholder_architecture(family, settings.size)
    return as_json(plans | {"configurations": plans["configurations"] | {configuration_name: configuration}})


def _get_shared_values(plans: Plans, configuration_name: str) -> dict[str, Any]:
    return {key: plans.get(key) for key in SHARED_PLANS_KEYS} | dict(resolve_configuration(plans, configuration_name))


def _find_changed_keys(saved_plans: Plans, plans: Plans, configuration_name: str, planned: dict[str, Any]) -> list[str]:
    """Return the keys whose value in `plans` equals neither the saved one nor the original one in `planned`."""
    saved, current = _get_shared_values(saved_plans, configuration_name), _get_shared_values(plans, configuration_name)
    original = saved | planned
    keys = sorted(current.keys() - IGNORED_CONFIGURATION_KEYS)
    return [key for key in keys if current[key] not in (saved.get(key), original.get(key))]


def _create_mismatch_error(differences: list[str], model_directory: ModelDirectory) -> UserError:
    return UserError(
        f"The model in {model_directory.path} was started with other settings: {'; '.join(differences)}. "
        "All its folds must agree. Restore its settings, or move that directory away to start a new model."
    )


def resolve_run_plans(
    plans: Plans,
    configuration_name: str,
    dataset_json: dict[str, Any],
    defaults: TrainerDefaults,
    model_directory: ModelDirectory,
    device_type: str,
) -> Plans:
    """Return the plans to train with, whose configuration holds the complete `ModelSettings`.

    Args:
        plans: The plans in nnUNet_preprocessed.
        configuration_name: The configuration to train.
        dataset_json: The content of dataset.json.
        defaults: The defaults of the trainer class.
        model_directory: If it has saved plans, they are checked against the other arguments and returned.
        device_type: Selects the nominal compute rate of a timed run.
    """
    check_configuration(plans, configuration_name)
    plans = restore_stock_preprocessor(plans)
    configuration = resolve_configuration(plans, configuration_name)
    if SETTINGS_KEY in plans:
        raise UserError(
            f'Move the "{SETTINGS_KEY}" block of the plans into the configuration that it is for, such as '
            f"{configuration_name}."
        )
    _check_family(defaults.family, configuration)
    request = merge_requests(
        parse_request(configuration.get(SETTINGS_KEY, {}), defaults.family), read_environment_request(defaults.family)
    )
    find_data_directory(plans, configuration_name)  # fails if the data is not preprocessed
    if not model_directory.plans_file.exists():
        return _create_model_plans(plans, configuration_name, dataset_json, defaults, request, device_type)

    saved_plans, saved_dataset = model_directory.read_plans(), model_directory.read_dataset_json()
    saved_settings = parse_model_settings(resolve_configuration(saved_plans, configuration_name))
    plans_keys = _find_changed_keys(saved_plans, plans, configuration_name, saved_settings.planned)
    dataset_keys = [key for key in SHARED_DATASET_KEYS if saved_dataset.get(key) != dataset_json.get(key)]
    differences = find_conflicts(request, saved_settings)
    differences += [f"the plans' {key} has changed" for key in plans_keys]
    differences += [f"{key} in dataset.json has changed" for key in dataset_keys]
    if differences:
        raise _create_mismatch_error(differences, model_directory)
    return saved_plans


def save_model_plans(plans: Plans, dataset_json: dict[str, Any], model_directory: ModelDirectory) -> None:
    """Write the plans, dataset.json and the fingerprint, unless another fold has written the same plans."""
    if not model_directory.plans_file.exists():
        fingerprint_file = Path(nnUNet_preprocessed, plans["dataset_name"], model_directory.fingerprint_file.name)
        write_json(model_directory.fingerprint_file, read_json(fingerprint_file))
        write_json(model_directory.dataset_file, dataset_json)
        write_json(model_directory.plans_file, plans)  # last, because its existence marks the model as started
    if model_directory.read_plans() != plans:
        raise _create_mismatch_error(["a fold that started at the same time saved its own"], model_directory)
