"""Assigns each variant a model directory that holds nothing trained with other settings, data or splits."""

import copy
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_msr.benchmark.data import RECORD_FILE, BenchmarkData
from nnunetv2_msr.benchmark.mirroring import choose_mirroring_limits
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.datasets.patients import sample_patients
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.class_lookup import find_trainer_class
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, FoldDirectory, ModelDirectory
from nnunetv2_msr.model.plans import SETTINGS_KEY, Plans, restore_stock_preprocessor
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.planning.request import FOLD_PLACEHOLDER, SettingsRequest, merge_requests, parse_request
from nnunetv2_msr.training.base import Trainer
from nnunetv2_msr.utils.files import (
    compute_archive_checksum,
    compute_digest,
    compute_file_checksum,
    read_json,
    write_json,
)
from nnunetv2_msr.weights.provenance import find_seen_cases, merge_cases
from nnunetv2_msr.weights.transfer import read_pretrained_cases

STARTED_MARKER = ".benchmark"  # marks a fold that a benchmark started
STOCK_SETTINGS = {
    "batch_size",
    "patch_size",
    "epochs",
    "iterations",
    "minutes",
    "seed",
    "learning_rate",
    "weight_decay",
    "mirror_axes",
    "max_rotation_degrees",
}


@dataclass(frozen=True)
class BenchmarkModel:
    """A variant with its model directory, and the inputs of its training jobs."""

    variant: Variant
    directory: ModelDirectory
    plans: Plans
    recipe: dict[str, Any]
    key: str  # the digest of everything that determines the trained weights
    training_cases: list[list[str]]  # per fold
    record: dict[str, Any]  # the content of the directory's `RECORD_FILE`
    data_plans_name: str  # the plans under which its cases are preprocessed
    previous_stage: "BenchmarkModel | None" = None
    source: ModelDirectory | None = None  # the model that it adopts, which is only read
    adopted_folds: list[int] = field(default_factory=list)


def parse_variant_request(variant: Variant) -> tuple[SettingsRequest, bool]:
    """Return the variant's validated settings, and whether its trainer is one of the plugin's."""
    trainer_class = find_trainer_class(variant.trainer)
    family = trainer_class.family if issubclass(trainer_class, Trainer) else None
    try:
        request = parse_request(variant.settings, family or CONTROL_FAMILY)
    except UserError as error:
        raise UserError(f"{variant.name}: {error}") from None
    names = {*request, *request["recipe"], *request["network"]} - {"recipe", "network"}
    if not family and (unsupported := names - STOCK_SETTINGS):
        raise UserError(
            f"{variant.trainer} does not support the setting {min(unsupported)}, only: "
            f"{', '.join(sorted(STOCK_SETTINGS))}."
        )
    return request, family is not None


def is_trained_manually(fold: FoldDirectory) -> bool:
    """Return whether a checkpoint was written, or a finished one replaced, outside a benchmark."""
    if any(fold.path.glob("*.pth")) and not (fold.path / STARTED_MARKER).exists():
        return True
    record_file, checkpoint_file = fold.path / RECORD_FILE, fold.get_checkpoint_file()
    is_finished = record_file.exists() and checkpoint_file.exists()
    return is_finished and read_json(record_file)["result"]["checkpoint"] != compute_archive_checksum(checkpoint_file)


def _is_available(directory: ModelDirectory, key: str, folds: list[int]) -> bool:
    """Return whether `directory` is unused, or holds only what a benchmark trained under `key`."""
    if not (record_file := directory.path / RECORD_FILE).exists():
        return not (directory.plans_file.exists() or directory.find_folds())
    is_modified = any(is_trained_manually(directory.get_fold(fold)) for fold in folds)
    return not is_modified and read_json(record_file)["key"] == key


def _choose_directory(variant: Variant, data: BenchmarkData, key: str, folds: list[int]) -> tuple[str, ModelDirectory]:
    """Return an available directory and its plans name, preferring one that a benchmark has already claimed."""
    dataset_directory = get_nnunet_directory("nnUNet_results") / data.name
    # The key includes the trainer and the configuration, so no other model derives the same names.
    names = [variant.plans_name, *(f"{variant.plans_name}_{key[start : start + 6]}" for start in range(8))]
    directories = {
        name: ModelDirectory.from_names(dataset_directory, variant.trainer, name, variant.configuration)
        for name in names
    }

    def is_usable(name: str) -> bool:
        file = data.preprocessed / f"{name}.json"
        is_user_file = name != variant.plans and file.exists() and read_json(file).get("benchmark_of") != variant.plans
        return not is_user_file and _is_available(directories[name], key, folds)

    claimed = (name for name in names if (directories[name].path / RECORD_FILE).exists())
    name = next(filter(is_usable, itertools.chain(claimed, names)))
    if data.leak and not directories[name].find_folds():
        raise UserError(data.leak)
    return name, directories[name]


def _compute_pretrained_checksums(pretrained: str, fold_count: int) -> list[tuple[int, int]]:
    """The pretrained weights may be replaced under the same path, so their content is part of the key."""
    paths = [Path(pretrained.replace(FOLD_PLACEHOLDER, str(fold))) for fold in range(fold_count)]
    files = {file for path in paths for file in (path, *path.rglob(FINAL_CHECKPOINT))}
    return [compute_file_checksum(file) for file in sorted(files) if file.is_file()]


def check_test_cases_unseen(pretrained: str, data: BenchmarkData, folds: list[int]) -> None:
    seen = merge_cases(*(read_pretrained_cases(pretrained, fold) for fold in folds))
    if data.test and (leaks := find_seen_cases(list(data.test.cases.values()), seen)):
        raise UserError(f"pretrained={pretrained} was trained on the test case {min(leaks)}, which biases its score.")


def describe_training_data(data: BenchmarkData, training_cases: list[list[str]]) -> list[Any]:
    """Return the part of a model's key that identifies its scans, labels and splits."""
    description = {name: data.description.get(name) for name in ("labels", "channel_names", "regions_class_order")}
    splits = [[sorted(cases), sorted(split.val)] for cases, split in zip(training_cases, data.splits, strict=True)]
    return [data.training.signature, description, splits]


def resolve_model(
    variant: Variant, data: BenchmarkData, folds: list[int], device: str, previous_stage: BenchmarkModel | None = None
) -> BenchmarkModel:
    """Compute the variant's key, and choose a model directory for it. Nothing is written.

    Any change to the key's inputs, or to their order, makes existing benchmarks train again.
    """
    request, is_plugin_trainer = parse_variant_request(variant)
    base_plans: Any = restore_stock_preprocessor(read_json(data.preprocessed / f"{variant.plans}.json"))
    configuration = PlansManager(copy.deepcopy(base_plans)).get_configuration(variant.configuration).configuration
    if is_plugin_trainer:
        overrides = {SETTINGS_KEY: merge_requests(configuration.get(SETTINGS_KEY, {}), request)}
    else:
        overrides = {name: request[name] for name in ("batch_size", "patch_size") if name in request}
    plans = copy.deepcopy(base_plans)
    plans["configurations"][variant.configuration] |= overrides
    training_cases = [split.train for split in data.splits]
    if variant.fraction < 1:
        patients = data.training.patients
        training_cases = [sample_patients(cases, patients, variant.fraction, seed=0) for cases in training_cases]

    key_inputs = [
        variant.trainer,
        {name: value for name, value in plans.items() if name != "configurations"},
        configuration | overrides,
        request,
        describe_training_data(data, training_cases),
        "minutes" in request["recipe"] and device,  # a time budget gives other weights on another device
    ]
    if pretrained := overrides.get(SETTINGS_KEY, {}).get("pretrained"):
        check_test_cases_unseen(pretrained, data, folds)
        key_inputs += _compute_pretrained_checksums(pretrained, len(data.splits))
    if limits := choose_mirroring_limits(plans, variant.configuration, data.description):
        key_inputs.append(limits)
    if previous_stage:
        key_inputs.append(previous_stage.key)
    key = compute_digest(key_inputs)

    plans_name, directory = _choose_directory(variant, data, key, folds)
    plans["plans_name"] = plans_name
    record = {"key": key, "settings": request, "fraction": variant.fraction}
    recipe = limits | request["recipe"]
    return BenchmarkModel(variant, directory, plans, recipe, key, training_cases, record, variant.plans, previous_stage)


def reserve_directory(model: BenchmarkModel, data: BenchmarkData) -> None:
    """Write the record that assigns the model's directory to its key."""
    variant, plans_name = model.variant, model.plans["plans_name"]
    if plans_name != variant.plans:  # nnU-Net's own commands need a plans file of this name
        # Without a label, several models may share the name.
        content = model.plans if variant.label else read_json(data.preprocessed / f"{variant.plans}.json")
        content = content | {"plans_name": plans_name, "benchmark_of": variant.plans}
        write_json(data.preprocessed / f"{plans_name}.json", content)
    model.directory.path.mkdir(parents=True, exist_ok=True)
    write_json(model.directory.path / RECORD_FILE, model.record)
