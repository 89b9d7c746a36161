"""Describes an adopted model as a benchmark's own, in a directory that receives a copy of each adopted fold."""

import itertools
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunetv2_msr.benchmark.adoption.checks import check_folds, describe_settings
from nnunetv2_msr.benchmark.adoption.source import TrainedFold, find_trained_folds
from nnunetv2_msr.benchmark.data import RECORD_FILE, BenchmarkData
from nnunetv2_msr.benchmark.models import (
    STARTED_MARKER,
    BenchmarkModel,
    check_test_cases_unseen,
    describe_training_data,
    is_trained_manually,
)
from nnunetv2_msr.benchmark.plans import get_preprocessing_settings
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.plans import SETTINGS_KEY, Plans, resolve_configuration
from nnunetv2_msr.model.settings import parse_model_settings
from nnunetv2_msr.utils.files import compute_digest, read_json, write_json
from nnunetv2_msr.weights.provenance import get_earlier_cases

log = logging.getLogger(__name__)


def has_current_plans(fold: TrainedFold, data: BenchmarkData) -> bool:
    """Return whether the plans of that name in nnUNet_preprocessed still preprocess as they did for `fold`."""
    trained: Any = fold.plans
    file, name = data.preprocessed / f"{trained['plans_name']}.json", fold.configuration_name
    if not file.exists() or name not in (current := read_json(file))["configurations"]:
        return False
    if fold.progress:  # the plugin's trainers record the training set's orientation as another reader
        trained["image_reader_writer"] = parse_model_settings(fold.configuration).planned.get("image_reader_writer")
    is_same_directory = resolve_configuration(current, name)["data_identifier"] == fold.configuration["data_identifier"]
    return is_same_directory and get_preprocessing_settings(trained, name) == get_preprocessing_settings(current, name)


def _holds_copies(directory: ModelDirectory, key: str, checksums: Mapping[str, str]) -> bool:
    """Return whether `directory` holds only copies of these folds, and folds that a benchmark trained beside them."""
    record = read_json(file) if (file := directory.path / RECORD_FILE).exists() else {}
    recorded = record.get("adopted", {})
    common_folds = recorded.keys() & checksums.keys()
    if record.get("key") != key or not common_folds or any(recorded[n] != checksums[n] for n in common_folds):
        return False
    copies = {str(n) for n, fold in find_trained_folds(directory.path).items() if fold.checksum == recorded.get(str(n))}
    return not any(is_trained_manually(directory.get_fold(fold)) for fold in set(directory.find_folds()) - copies)


def _choose_directory(fold: TrainedFold, data: BenchmarkData, key: str, checksums: Mapping[str, str]) -> ModelDirectory:
    root = get_nnunet_directory("nnUNet_results") / data.name
    if existing := [one for one in ModelDirectory.find_all(root) if _holds_copies(one, key, checksums)]:
        return existing[0]
    suffixes = (compute_digest([key, checksums, attempt])[:6] for attempt in itertools.count())
    names = (f"{fold.plans['plans_name']}_adopted_{suffix}" for suffix in suffixes)
    directories = (ModelDirectory.from_names(root, fold.trainer_name, name, fold.configuration_name) for name in names)
    return next(directory for directory in directories if not directory.find_folds())


def _check_reproducible(first: TrainedFold, missing_folds: list[int], data: BenchmarkData) -> None:
    """Check that the missing folds can start from the same weights as the adopted ones."""
    pretrained = first.configuration.get(SETTINGS_KEY, {}).get("pretrained") if first.progress else None
    if pretrained:
        check_test_cases_unseen(pretrained, data, missing_folds)
    elif get_earlier_cases(first.progress):
        raise UserError(
            f"It was started with -pretrained_weights, so fold {missing_folds[0]} cannot be trained alike. Train that "
            "fold with nnUNetv2_train, or leave it out with -f."
        )


def _create_plans(fold: TrainedFold, plans_name: str, *, shares_data: bool) -> Plans:
    plans, name = fold.plans, fold.configuration_name
    plans["plans_name"] = plans_name
    if not shares_data:  # preprocessing would replace the data of the current plans
        for other_name, configuration in plans["configurations"].items():
            if other_name == name or "data_identifier" in configuration:
                configuration["data_identifier"] = f"{plans_name}_{other_name}"
    return plans


def resolve_adopted_model(variant: Variant, source: Path, data: BenchmarkData, folds: list[int]) -> BenchmarkModel:
    """Return the model in the directory `source`, or raise a UserError if it cannot be adopted. Nothing is written."""
    trained = find_trained_folds(source)
    if not (selected := {number: trained[number] for number in folds if number in trained}):
        raise UserError(f"It has no final checkpoint in any of the folds {' '.join(map(str, folds))}.")
    check_folds(selected, data)
    first = selected[min(selected)]
    if missing_folds := [number for number in folds if number not in selected]:
        _check_reproducible(first, missing_folds, data)
    for number in missing_folds:
        if ModelDirectory(source).get_fold(number).list_checkpoints():
            log.warning(
                "Fold %d of %s is unfinished, and is not adopted. nnUNetv2_train --c finishes it.", number, source
            )
    training_cases = [split.train for split in data.splits]
    key = compute_digest([describe_settings(first), describe_training_data(data, training_cases)])
    checksums = {str(number): fold.checksum for number, fold in trained.items()}
    directory = _choose_directory(first, data, key, checksums)
    plans_name, shares_data = directory.split_name()[1], has_current_plans(first, data)
    record_file = directory.path / RECORD_FILE
    recorded = read_json(record_file).get("adopted", {}) if directory.find_folds() else {}
    return BenchmarkModel(
        variant,
        directory,
        _create_plans(first, plans_name, shares_data=shares_data),
        first.read_recipe(),
        key,
        training_cases,
        record={"key": key, "source": str(source), "adopted": recorded | checksums},
        data_plans_name=first.plans["plans_name"] if shares_data else plans_name,
        source=ModelDirectory(source),
        # A fold that a benchmark has started is kept, even if it was trained by hand since.
        adopted_folds=[
            number for number in selected if not (directory.get_fold(number).path / STARTED_MARKER).exists()
        ],
    )


def write_adopted_files(model: BenchmarkModel, data: BenchmarkData) -> None:
    """Write the files that a trainer writes when it starts, and the plans that nnU-Net's own commands need."""
    directory = model.directory
    assert model.source
    directory.path.mkdir(parents=True, exist_ok=True)
    write_json(data.preprocessed / f"{model.plans['plans_name']}.json", model.plans)
    for file in (directory.fingerprint_file, data.preprocessed / directory.fingerprint_file.name):
        if not file.exists():
            shutil.copyfile(model.source.fingerprint_file, file)
    write_json(directory.dataset_file, data.read_stored_description())
    write_json(directory.plans_file, model.plans)
    write_json(directory.path / RECORD_FILE, model.record)
