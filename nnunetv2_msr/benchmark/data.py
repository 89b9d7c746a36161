"""A benchmark's cases, patients, folds and test set, refused if any of them leaks into another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunetv2_msr.benchmark.references import check_training_files, match_test_labels
from nnunetv2_msr.benchmark.results import CaseSet
from nnunetv2_msr.datasets.paths import find_dataset_directory, get_nnunet_directory
from nnunetv2_msr.datasets.patients import find_patients, merge_copies, read_patients, write_patients
from nnunetv2_msr.datasets.splits import (
    SPLITS_FILE,
    Split,
    describe_fold_leak,
    describe_test_leak,
    format_split_advice,
    load_cross_validation,
    write_splits,
)
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, group_cases
from nnunetv2_msr.images.channels import group_images
from nnunetv2_msr.images.copies import find_copies, find_copies_within
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.discovery import PairedCases, find_mask_files, pair_cases, select_masks
from nnunetv2_msr.images.masks.labels import get_channel_names, read_dataset_json
from nnunetv2_msr.images.masks.problems import raise_problems
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.utils.files import compute_digest, compute_file_checksum, read_json, write_json

RECORD_FILE = "benchmark.json"  # holds the key in a model's directory, and the result in a fold's
DATA_FILES_RECORD = "benchmark_data_files.json"  # beside the model directories


@dataclass(frozen=True)
class BenchmarkData:
    name: str
    description: dict[str, Any]
    training: CaseSet
    test: CaseSet | None
    splits: list[Split]
    leak: str | None = None  # then only models that were started on these cases may continue

    @property
    def preprocessed(self) -> Path:
        return get_nnunet_directory("nnUNet_preprocessed") / self.name

    def read_stored_description(self) -> dict[str, Any]:
        """Return dataset.json as nnU-Net reads it. In `description`, its labels and channels are normalized."""
        return read_json(get_nnunet_directory("nnUNet_raw") / self.name / "dataset.json")


def _has_started_models(dataset_name: str) -> bool:
    return any((get_nnunet_directory("nnUNet_results") / dataset_name).glob(f"*/{RECORD_FILE}"))


def _compute_signature(sources: Sequence[Source], dataset_name: str) -> str:
    """Return the digest of the names and contents of `sources`, including their detached data files.

    Up to 0.6.0 the signature left out the data files. Models that were started then keep that signature for as long
    as the data files have the digest that `DATA_FILES_RECORD` stores for it.
    """
    signature = compute_digest([(source.name, list(map(compute_file_checksum, source.files))) for source in sources])
    if not (data_files := [file for source in sources for file in source.open().data_files]):
        return signature
    full_signature = compute_digest([signature, list(map(compute_file_checksum, data_files))])
    record_file = get_nnunet_directory("nnUNet_results") / dataset_name / DATA_FILES_RECORD
    record = read_json(record_file) if record_file.exists() else {}
    if signature not in record:
        record[signature] = full_signature if _has_started_models(dataset_name) else None
        record_file.parent.mkdir(parents=True, exist_ok=True)
        write_json(record_file, record)
    return signature if record[signature] == full_signature else full_signature


def _pair_files(cases: Sequence[Case], image_directory: Path, label_directory: Path) -> PairedCases:
    """Pair `cases` with their masks as `import` does. A case may lack a mask."""
    files = find_mask_files(label_directory)
    if image_directory == label_directory:
        files = select_masks(files)
    mask_files = {mask.files for mask in files.sources}
    return pair_cases([case for case in cases if case.sources[0].files not in mask_files], files)


def _create_case_set(
    dataset_name: str, found_cases: Sequence[Case], image_directory: Path, label_directory: Path, pattern: str | None
) -> CaseSet:
    paired = _pair_files(found_cases, image_directory, label_directory)
    raise_problems(f"The masks in {label_directory} do not pair with the images in {image_directory}", paired.problems)
    if not paired.masks:
        raise UserError(f"{label_directory} holds no masks.")
    cases = {case.name: case for case in paired.cases if case.name in paired.masks}
    sources = [source for name, case in cases.items() for source in (*case.sources, paired.masks[name])]
    patients, signature = find_patients(list(cases), pattern), _compute_signature(sources, dataset_name)
    return CaseSet(image_directory, label_directory, cases, paired.masks, patients, signature)


def _check_no_copies(training: CaseSet, test: CaseSet) -> None:
    if copies := find_copies(test.cases.values(), training.cases.values()):
        name = min(copies)
        raise UserError(f"The test case {name} is the training case {copies[name]}. A model is never scored on those.")


def _check_leak(leak: str, dataset_name: str) -> None:
    if not _has_started_models(dataset_name):
        raise UserError(leak)


def read_data(
    dataset: str,
    pattern: str | None,
    test_directories: Sequence[Path] | None,
    structures: Sequence[str] = (),
    *,
    is_dry_run: bool = False,
) -> BenchmarkData:
    """Find and check a benchmark's cases, and write the folds if the dataset has none.

    Args:
        dataset: The name or number of a dataset in nnUNet_raw.
        pattern: A regular expression for the patient in a case's name.
        test_directories: The test images and the test labels. The default is imagesTs and labelsTs, if they exist.
        structures: The structures of the test labels to score, as `evaluate --structures` takes them.
        is_dry_run: Whether to leave new folds unwritten.
    """
    raw = find_dataset_directory("nnUNet_raw", dataset)
    description = read_dataset_json(raw / "dataset.json")
    if missing := {"file_ending", "numTraining"} - description.keys():
        raise UserError(
            f"{raw / 'dataset.json'} lacks {min(missing)}. `nnUNetv2_msr import` writes one for nnU-Net v2."
        )
    channel_names, preprocessed = get_channel_names(description), get_nnunet_directory("nnUNet_preprocessed") / raw.name
    training_cases = group_cases(find_images(raw / "imagesTr"), len(channel_names))
    training, test = _create_case_set(raw.name, training_cases, raw / "imagesTr", raw / "labelsTr", pattern), None
    check_training_files(training, description["labels"])
    if test_directories or (raw / "labelsTs").is_dir():
        images, labels = (path.resolve() for path in test_directories or (raw / "imagesTs", raw / "labelsTs"))
        test_cases = group_images(find_images(images), channel_names)  # named as `predict` names them
        test = _create_case_set(raw.name, test_cases, images, labels, pattern)
        _check_no_copies(training, test)
        test = match_test_labels(test, description, structures)
    elif structures:
        raise UserError("--structures selects the labels of a test set, and there is none. Add --test IMAGES LABELS.")
    # Another site may well use the same names for other people, so there only a given pattern counts.
    test_names = list(test.cases) if test and (pattern or not test_directories) else []
    copies = find_copies_within(training.cases.values())
    patients = merge_copies(find_patients([*training.cases, *test_names], pattern, read_patients(raw.name)), copies)
    training = replace(training, patients={case: patients[case] for case in training.cases})
    if test:
        test_patients = test.patients | {case: patients[case] for case in test_names}
        test = replace(test, patients=merge_copies(test_patients, find_copies_within(test.cases.values())))

    if leak := describe_test_leak(list(training.cases), test_names, patients):
        _check_leak(leak, raw.name)
    splits = load_cross_validation([preprocessed, raw], training.patients)
    if fold_leak := describe_fold_leak(splits, training.patients, copies):
        leak = f"{fold_leak} {format_split_advice(raw.name)}"
        _check_leak(leak, raw.name)
    if not (is_dry_run or (preprocessed / SPLITS_FILE).exists()):  # nnUNetv2_train must use the same folds
        preprocessed.mkdir(parents=True, exist_ok=True)
        write_splits(preprocessed / SPLITS_FILE, splits)
        if pattern:
            write_patients(preprocessed, patients, is_declared=True)
    return BenchmarkData(raw.name, description, training, test, splits, leak)
