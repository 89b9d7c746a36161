"""Refuses a model that was not trained on a benchmark's data and splits, or that has seen a case it is scored on."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from batchgenerators.utilities.file_and_folder_operations import load_pickle

from nnunetv2_msr.benchmark.adoption.source import TrainedFold
from nnunetv2_msr.benchmark.adoption.stock_logs import describe_stock_split_mismatch
from nnunetv2_msr.benchmark.data import BenchmarkData
from nnunetv2_msr.datasets.patients import find_shared_patients
from nnunetv2_msr.datasets.splits import SPLITS_FILE
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.plans import SETTINGS_KEY
from nnunetv2_msr.planning.model_plans import IGNORED_CONFIGURATION_KEYS, SHARED_DATASET_KEYS, SHARED_PLANS_KEYS
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.weights import provenance

SPACING_DECIMALS = 3


def _describe_split_mismatch(number: int, fold: TrainedFold, data: BenchmarkData) -> str | None:
    split, trained_fold = data.splits[number], fold.checkpoint["init_args"]["fold"]
    if fold.progress:
        cases = set(fold.progress["training_cases"])
        if other_cases := (cases & set(split.val)) or (cases - set(split.train)):
            return f"it was trained on {min(other_cases)}, which this fold does not train on"
        missing_cases = set(split.train) - cases
        return f"it was not trained on {min(missing_cases)}" if missing_cases else None
    if str(trained_fold) != str(number):
        return f"it was trained as fold {trained_fold}"
    # The logs count the training cases without naming them, so any case that was not held out may be one.
    other_cases = data.training.cases.keys() - set(split.val)
    if pairs := find_shared_patients(sorted(other_cases), split.val, data.training.patients):
        return f"it may have been trained on {pairs[0][1]}, which is of the same patient as {pairs[0][0]}"
    return describe_stock_split_mismatch(fold, split, data.preprocessed / SPLITS_FILE)


def _check_earlier_cases(number: int, fold: TrainedFold, data: BenchmarkData) -> None:
    """Check the cases that the fold has seen through pretrained weights or through the teachers of pseudo-labels."""
    split, earlier_cases = data.splits[number], provenance.get_earlier_cases(fold.progress)
    provenance.check_no_leakage(earlier_cases, data.name, split.val, f"Its fold {number}", split.train)
    seen_cases = provenance.merge_cases(earlier_cases, fold.dataset_json.get(provenance.TEACHER_CASES_KEY, {}))
    if data.test and (leaks := provenance.find_seen_cases(list(data.test.cases.values()), seen_cases)):
        raise UserError(f"Its fold {number} has seen the test case {min(leaks)}, in {leaks[min(leaks)]}.")


def describe_settings(fold: TrainedFold) -> dict[str, object]:
    """Return what all folds of a model must share, because prediction reads it from one plans.json."""
    plans = {key: value for key, value in fold.plans.items() if key in SHARED_PLANS_KEYS}
    configuration = {key: value for key, value in fold.configuration.items() if key not in IGNORED_CONFIGURATION_KEYS}
    settings = fold.configuration.get(SETTINGS_KEY) if fold.progress else None
    return plans | configuration | {"trainer": fold.trainer_name, "settings": settings}


def check_folds(folds: Mapping[int, TrainedFold], data: BenchmarkData) -> None:
    """Raise a UserError unless `folds` are of one model, and each was trained on exactly its split of `data`."""
    if data.leak:
        raise UserError(data.leak)
    first_settings, description = describe_settings(folds[min(folds)]), data.read_stored_description()
    for number, fold in folds.items():
        if (dataset_name := fold.plans["dataset_name"]) != data.name:
            raise UserError(f"It was trained on {dataset_name}, not on {data.name}.")
        if keys := [key for key in SHARED_DATASET_KEYS if fold.dataset_json.get(key) != description.get(key)]:
            raise UserError(f"Its fold {number} was trained with other {keys[0]} than those in dataset.json.")
        if keys := [key for key, value in describe_settings(fold).items() if first_settings.get(key) != value]:
            raise UserError(f"Its folds {min(folds)} and {number} differ in {keys[0]}.")
        if mismatch := _describe_split_mismatch(number, fold, data):
            raise UserError(f"Its fold {number} is not known to have the split of this comparison: {mismatch}.")
        _check_earlier_cases(number, fold, data)


def _count_geometries(cases: Iterable[tuple[Sequence[float], Sequence[int]]]) -> Counter[tuple[float, ...]]:
    """Axes are sorted, because readers and plans order them differently."""
    return Counter(
        (*sorted(round(float(value), SPACING_DECIMALS) for value in spacing), *sorted(shape))
        for spacing, shape in cases
    )


def check_scans(source: ModelDirectory, data_directory: Path) -> None:
    """Raise a UserError if scans were exchanged since the training, which neither names nor counts would show.

    A fingerprint with another number of cases is outdated: nnU-Net does not extract it again without `--clean`.
    """
    fingerprint = read_json(source.fingerprint_file)
    trained = _count_geometries(zip(fingerprint["spacings"], fingerprint["shapes_after_crop"], strict=True))
    records = (load_pickle(str(file)) for file in data_directory.glob("*.pkl"))
    current = _count_geometries(
        (record["spacing"], record["shape_after_cropping_and_before_resampling"]) for record in records
    )
    if trained.total() == current.total() and (count := (trained - current).total()):
        raise UserError(
            f"{source.path} is not adopted. {count} of the scans in its {source.fingerprint_file.name} are no longer "
            "in imagesTr, by their spacing and size, so it may have been trained on scans that it would be scored on."
        )
