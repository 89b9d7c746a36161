"""Creates a data set of scans that an ensemble of teacher models has labelled."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_msr.datasets.paths import get_new_dataset_directory, get_nnunet_directory
from nnunetv2_msr.datasets.patients import find_patients, find_shared_patients, merge_copies, read_patients
from nnunetv2_msr.datasets.splits import create_splits
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, find_raw_cases
from nnunetv2_msr.images.channels import group_images
from nnunetv2_msr.images.copies import find_copies, find_copies_within, find_equal_grids
from nnunetv2_msr.images.discovery_types import SkippedPath
from nnunetv2_msr.images.masks.numbering import NUMBERING_KEYS
from nnunetv2_msr.images.sources import find_masks_by_case, summarize_skipped
from nnunetv2_msr.importing.dataset import import_dataset
from nnunetv2_msr.importing.layouts import Layout, apply_dataset_json
from nnunetv2_msr.inference.directory.discovery import find_scans
from nnunetv2_msr.inference.directory.shared_files import SKIPPED_TABLE
from nnunetv2_msr.inference.directory.tasks import get_scan_path
from nnunetv2_msr.inference.ensembles import merge_probabilities
from nnunetv2_msr.inference.predictor import Predictor
from nnunetv2_msr.inference.spool import ROUNDED
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.preprocessing.formats import get_formats
from nnunetv2_msr.utils.files import create_scratch_directory
from nnunetv2_msr.utils.tables import write_csv
from nnunetv2_msr.weights.provenance import TEACHER_CASES_KEY, collect_training_cases, merge_cases

log = logging.getLogger(__name__)


def _check_compatibility(teachers: Sequence[TrainedModel]) -> None:
    first = teachers[0]
    for teacher in teachers:
        if teacher.context.configuration.previous_stage_name:
            raise UserError(f"{teacher.directory.path} is the second stage of a cascade, which cannot be a teacher.")
        if any(
            teacher.context.dataset.get(key) != first.context.dataset.get(key) for key in ("labels", "channel_names")
        ):
            raise UserError(f"{teacher.directory.path} and {first.directory.path} have other labels or channels.")


def _match_patients(
    cases: Sequence[Case], labelled_names: Sequence[str], dataset: str, pattern: str | None
) -> dict[str, str]:
    names = [case.name for case in cases]
    patients = find_patients(sorted({*labelled_names, *names}), pattern)
    return dict(
        find_shared_patients(labelled_names, names, patients)
        + find_shared_patients(labelled_names, names, patients | read_patients(dataset))
    )


def _find_labelled_in_raw(cases: Sequence[Case], raw: Path, pattern: str | None) -> dict[str, str]:
    """Map each case that is a copy of a labelled case in `raw`, or has the same patient, to that case."""
    test_masks = find_masks_by_case(raw / "labelsTs") if (raw / "labelsTs").is_dir() else {}
    labelled = find_raw_cases(raw, "Tr") + [case for case in find_raw_cases(raw, "Ts") if case.name in test_masks]
    names = [case.name for case in labelled]
    return _match_patients(cases, names, raw.name, pattern) | find_copies(cases, labelled)


def _find_labelled_without_raw(
    cases: Sequence[Case], dataset: str, trained: Sequence[str], pattern: str | None, assume_new: bool
) -> dict[str, str]:
    """Match labelled cases by name. Raise UserError if another case has a mask's grid, and so may be a copy."""
    directory = Path(os.environ.get("nnUNet_preprocessed", ""), dataset, "gt_segmentations")
    masks = find_masks_by_case(directory) if directory.is_dir() else {}
    matches = _match_patients(cases, sorted({*trained, *masks}), dataset, pattern)
    others = [case for case in cases if case.name not in matches]
    if assume_new or not others:
        return matches
    if not masks:
        cause = "nor in nnUNet_preprocessed"
    elif equal := find_equal_grids({case.name: case.sources[0] for case in others}, masks):
        cause = "and {} has the shape and spacing of its case {}".format(*min(equal.items()))
    else:
        return matches
    raise UserError(
        f"The teachers' data set {dataset} is not in nnUNet_raw, {cause}, so a labelled case may be among the scans. "
        "Copy the data set into nnUNet_raw or, if no scan is one of its cases, pass `assume_new=True`."
    )


def _select_unlabelled_cases(
    cases: list[Case], training_cases: Mapping[str, Sequence[str]], pattern: str | None, assume_new: bool
) -> list[Case]:
    for dataset, trained in training_cases.items():
        if find_raw_cases(raw := get_nnunet_directory("nnUNet_raw") / dataset, "Tr"):
            matches = _find_labelled_in_raw(cases, raw, pattern)
        else:
            matches = _find_labelled_without_raw(cases, dataset, trained, pattern, assume_new)
        if matches:
            text = "%d scans are left out as labelled cases of %s, or of their patients, such as %s (%s)."
            log.info(text, len(matches), dataset, *min(matches.items()))
            cases = [case for case in cases if case.name not in matches]
    if not cases:
        raise UserError("No unlabelled scans were found. docs/prediction.md lists the formats.")
    return cases


def _predict_masks(
    teachers: Sequence[TrainedModel],
    scans: Path,
    names: list[str],
    scratch_directory: Path,
    format_message: Callable[[str], str],
    **options: Any,
) -> tuple[Path, dict[str, str]]:
    """Return the directory of the masks, and the message of each case on which a teacher failed."""
    failures: dict[str, str] = {}
    outputs = [scratch_directory / f"teacher_{number}" for number in range(len(teachers))]
    for teacher, output in zip(teachers, outputs, strict=True):
        predictor = Predictor(teacher.directory.path, folds=teacher.folds, consecutive_labels=True, **options)
        results = predictor.predict_folder(
            scans,
            output,
            cases=names,
            save_probabilities=len(teachers) > 1 and ROUNDED,
            progress=True,
            format_message=format_message,
        )
        failures |= {result.case: result.message for result in results if result.status == "failed"}
        names = [name for name in names if name not in failures]
    if len(teachers) == 1:
        return outputs[0], failures
    (merged := scratch_directory / "masks").mkdir()
    members = [(output, ModelDirectory(output).read_plans()) for output in outputs]
    merge_probabilities(members, names, teachers[0].context.dataset, merged)
    return merged, failures


def _report_skipped(dataset: Path, skipped: Sequence[SkippedPath]) -> None:
    if skipped:
        write_csv(
            file := dataset / SKIPPED_TABLE, ("path", "reason"), [(str(entry.path), entry.reason) for entry in skipped]
        )
        log.info("\n- ".join([f"Paths that are not in the data set, listed in {file}:", *summarize_skipped(skipped)]))


def create_dataset(
    scans: Path,
    model_directories: Sequence[Path],
    number: int,
    *,
    folds: Sequence[str] | None,
    patient: str | None,
    device: str | None,
    orientation: str | None,
    assume_new: bool,
    format_message: Callable[[str], str] = str,
) -> Path:
    """Label the scans with the teachers' ensemble, import them into nnUNet_raw, and return the new directory.

    Args:
        scans: The directory of the scans. Labelled cases of the teachers' data sets are excluded.
        model_directories: The teachers' model directories.
        number: An unused data set number.
        folds: The folds of each teacher, or None for all that were trained.
        patient: A regular expression for the patient in a case's name.
        device: As for `Predictor`.
        orientation: As for `Predictor`.
        assume_new: Whether to assume that no scan is a renamed case of a data set that is not in nnUNet_raw.
        format_message: Applied to the message of a failed case before it is stored in skipped.csv.
    """
    teachers = [TrainedModel(ModelDirectory(directory), folds) for directory in model_directories]
    _check_compatibility(teachers)
    context, training_cases = teachers[0].context, merge_cases(*map(collect_training_cases, teachers))
    layout = Layout("", context.channel_names, patient=patient)
    apply_dataset_json(layout, teachers[0].directory.dataset_file)
    layout.name, layout.problems = f"{context.plans.dataset_name.partition('_')[2]}ModelLabelled", []
    root = get_new_dataset_directory("nnUNet_raw", number, layout.name).parent
    sources, skipped = find_scans(scans, get_formats(context))
    found_cases = group_images(sources, layout.channel_names)
    cases = _select_unlabelled_cases(found_cases, training_cases, patient, assume_new)
    names = [case.name for case in cases]
    # Fail before predicting if there are too few patients.
    create_splits(names, merge_copies(find_patients(names, patient), find_copies_within(cases)))
    root.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(root) as scratch_directory:
        masks, failures = _predict_masks(
            teachers, scans, names, scratch_directory, format_message, device=device, orientation=orientation
        )
        layout.labels = find_masks_by_case(masks)
        layout.cases = [case for case in cases if case.name in layout.labels]
        if not layout.cases:
            raise UserError("The teachers could label none of the scans.")
        if failed := len(cases) - len(layout.cases):
            log.warning("%d scans are left out because they could not be labelled.", failed)
        models = [f"{teacher.directory.path.resolve().name} (folds {' '.join(teacher.folds)})" for teacher in teachers]
        layout.credit = {
            "description": f"Model-labelled, by {' and '.join(models)}.",
            TEACHER_CASES_KEY: training_cases,
        }
        layout.credit |= {key: context.dataset[key] for key in NUMBERING_KEYS if key in context.dataset}
        layout.trust_arrays = len(layout.channel_names) == 1  # masks have their scan's voxel order
        dataset = import_dataset(layout, number, test=None, seed=0)
    reasons = {case.name: "labelled case of the teachers' data set, or scan of its patient" for case in found_cases}
    reasons |= dict.fromkeys(names, "") | failures
    skipped += [
        SkippedPath(Path(get_scan_path(case)), reasons[case.name]) for case in found_cases if reasons[case.name]
    ]
    _report_skipped(dataset, skipped)
    return dataset
