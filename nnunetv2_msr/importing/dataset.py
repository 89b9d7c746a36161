"""Checks every case of a layout, and only then writes the data set."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nnunetv2_msr.datasets.paths import get_new_dataset_directory
from nnunetv2_msr.datasets.patients import (
    describe_patients,
    find_patients,
    merge_copies,
    sample_patients,
    write_patients,
)
from nnunetv2_msr.datasets.splits import SPLITS_FILE, Split, create_splits, describe_test_leak, write_splits
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case, find_raw_cases
from nnunetv2_msr.images.copies import cache_hashes, match_copies
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.masks.decoding import MaskDecoder, decode_values
from nnunetv2_msr.images.masks.labels import MAX_LABEL, WHITE
from nnunetv2_msr.images.masks.numbering import PRIORITY_KEY
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, raise_problems
from nnunetv2_msr.importing.checks import CaseCheck, check_case
from nnunetv2_msr.importing.layouts import Layout
from nnunetv2_msr.importing.overlaps import choose_priority
from nnunetv2_msr.importing.structures import assign_values
from nnunetv2_msr.importing.writing import CaseWriter, choose_reader
from nnunetv2_msr.runtime.threads import get_max_threads, map_in_threads
from nnunetv2_msr.utils.files import create_directory_atomically, write_json

log = logging.getLogger(__name__)
MAX_LABEL_COUNT = 1000
FAILURE_HEADING = "Nothing was written"


def _map_cases[Result](function: Callable[[Case], Result], cases: Sequence[Case], activity: str) -> dict[str, Result]:
    def get_file_size(case: Case) -> int:  # a proxy for the voxel count, which needs the header
        return sum(file.stat().st_size for source in case.sources for file in source.files if file.exists())

    results = tqdm(
        map_in_threads(function, cases, get_max_threads(), get_file_size),
        activity,
        len(cases),
        unit="case",
        leave=False,
        disable=None,
    )
    return {case.name: result for case, result in zip(cases, results, strict=True)}


def _read_segment_names(layout: Layout) -> dict[str, tuple[str, ...]]:
    """Return each case's segment names. Skip the masks that cannot be opened, which `check_case` reports."""

    def read_names(case: Case) -> tuple[str, ...] | None:
        try:
            return layout.labels[case.name].open().segment_names
        except UserError:
            return None

    names = _map_cases(read_names, [case for case in layout.cases if case.name in layout.labels], "Reading names")
    return {case: found for case, found in names.items() if found is not None}


def _resolve_labels(
    layout: Layout, checks: Mapping[str, CaseCheck], segment_values: Mapping[str, int], problems: list[Problem]
) -> tuple[dict[int, str], MaskDecoder]:
    """Return each stored value's name and how to read the masks, and add to `problems`."""
    stored = {case: check.stored_values for case, check in checks.items() if check.stored_values}
    declared_values = [] if layout.names is None else [*layout.names, *filter(None, layout.background)]
    values_by_case, binary_value, smoothing_problems = decode_values(stored, declared_values)
    problems += smoothing_problems
    values = {value for found in values_by_case.values() for value in found} - {0}
    names = {value: f"label_{value}" for value in sorted(values)} if layout.names is None else layout.names
    if declared_values == [1] and values == {WHITE} and not (segment_values or layout.regions):
        names = {WHITE: names[1]} if names else names
    for case, found in values_by_case.items() if not smoothing_problems else ():
        if unknown := sorted({*found} - {0, *names, *layout.background}):
            text = f"{stored[case].mask_name} holds values that have no name: {unknown[:10]}."
            problems.append(Problem(ProblemKind.UNKNOWN_LABEL, text, "Name or drop values with --label_names."))
    pair_counts = {case: check.pair_counts for case, check in checks.items()}
    priority, overlap_problems = choose_priority(pair_counts, names, layout.overlap_priority)
    problems += overlap_problems
    if not problems and not ((values or any(pair_counts.values())) and len(names) <= MAX_LABEL_COUNT):
        text = f"The masks hold {len(names) if len(names) > MAX_LABEL_COUNT else 0} labels."
        problems.append(Problem(ProblemKind.DATASET, f"{text} There must be 1 to {MAX_LABEL_COUNT}."))
    return names, MaskDecoder(segment_values, priority, binary_value)


def _check_grid_kinds(grids: Mapping[str, Grid]) -> list[Problem]:
    if len(cases := {grid.is_2d: case for case, grid in grids.items()}) > 1:
        return [
            Problem(ProblemKind.DATASET, f"2D images and volumes are mixed, as in {cases[True]} and {cases[False]}.")
        ]
    if len(cases := {grid.spacing is None: case for case, grid in grids.items()}) > 1:
        return [Problem(ProblemKind.DATASET, f"{cases[True]} states no voxel size, but {cases[False]} does.")]
    return []


def _split_cases(
    layout: Layout, copies: dict[str, str], test: float | None, seed: int
) -> tuple[dict[str, str], list[Split]]:
    """Move held-out patients into `layout.test`. Return each case's patient, and the folds."""
    patients = merge_copies(find_patients([case.name for case in layout.cases], layout.patient), copies)
    if test:
        layout.test |= set(
            sample_patients([case for case in patients if case not in layout.test], patients, test, seed)
        )
    training = [case for case in patients if case not in layout.test]
    if leak := describe_test_leak(training, sorted(layout.test & layout.labels.keys()), patients):
        raise UserError(leak)
    return patients, create_splits(training, patients)


def _create_description(
    layout: Layout, names: Mapping[int, str], decoder: MaskDecoder, checks: Mapping[str, CaseCheck]
) -> dict[str, Any]:
    grids = {case: check.grid for case, check in checks.items() if check.grid}
    is_raster = all(grid.spacing is None for grid in grids.values())
    raster_extension = ".png" if all(check.fits_png for check in checks.values()) else ".tif"
    description: dict[str, Any] = {
        "name": layout.name,
        "channel_names": dict(enumerate(map(str.strip, layout.channel_names))),
        "labels": {"background": 0} | {name: value for value, name in enumerate(names.values(), 1)},
        "numTraining": len(layout.cases) - len(layout.test),
        "file_ending": raster_extension if is_raster else ".nii.gz",
        "source_values": [0, *names],
        "dropped_values": sorted({*layout.background} - {0}),
    }
    description |= layout.regions | layout.credit
    if decoder.priority and not layout.regions:
        description[PRIORITY_KEY] = [names[value] for value in decoder.priority]
    if reader := choose_reader(grids, layout.test):
        description["overwrite_image_reader_writer"] = reader
    return description


def _log_summary(
    layout: Layout, names: Mapping[int, str], decoder: MaskDecoder, copies: Mapping[str, str], patients: dict[str, str]
) -> None:
    if decoder.binary_value:
        log.warning(
            "The masks are binary with smoothed edges. Values above %d are foreground.", decoder.binary_value // 2
        )
    if moved := [f"{old} to {new}" for new, old in enumerate(names, 1) if old != new]:
        log.info("Label values were changed: %s.", ", ".join(moved))
    if copies:
        log.info(
            "%d scans are copies, such as %s of %s. Each stays with its original.", len(copies), *min(copies.items())
        )
    summary = describe_patients([case for case in patients if case not in layout.test], patients)
    counts = (len(layout.test), len(layout.test & layout.labels.keys()))
    log.info("%s, in five folds by patient. %d test cases, %d with labels.", summary, *counts)


def import_dataset(layout: Layout, number: int, *, test: float | None, seed: int) -> Path:
    """Check every case, write the dataset to nnUNet_raw, and return its directory.

    Args:
        layout: The cases, their masks and the label names.
        number: An unused dataset number.
        test: The fraction of patients to hold out or, from 1 on, their count.
        seed: Seeds the choice of those patients.
    """
    target = get_new_dataset_directory("nnUNet_raw", number, layout.name)
    if not layout.cases:
        raise UserError(f"No images were found. docs/importing.md lists the layouts. {layout.pairing_advice}".strip())
    segment_values = assign_values(layout, _read_segment_names(layout))
    checks = _map_cases(partial(check_case, layout, segment_values), layout.cases, "Checking")
    problems = [*layout.problems, *(problem for check in checks.values() for problem in check.problems)]
    problems += _check_grid_kinds({case: check.grid for case, check in checks.items() if check.grid})
    names, decoder = _resolve_labels(layout, checks, segment_values, problems)
    hashes = {case: check.voxel_hash for case, check in checks.items()}
    copies = match_copies(hashes)
    try:
        patients, splits = _split_cases(layout, copies, test, seed)
    except UserError as error:
        problems.append(Problem(ProblemKind.DATASET, str(error)))
    raise_problems(FAILURE_HEADING, problems)

    new_values = np.zeros(MAX_LABEL + 1, np.min_scalar_type(len(names)))
    new_values[list(names)] = range(1, len(names) + 1)
    description = _create_description(layout, names, decoder, checks)
    with create_directory_atomically(target) as directory:
        writer = CaseWriter(layout, directory, description["file_ending"], decoder, new_values)
        _map_cases(writer.write_case, layout.cases, "Writing")
        write_json(directory / "dataset.json", description)
        write_splits(directory / SPLITS_FILE, splits)
        write_patients(directory, patients, is_declared=layout.patient is not None)
    cache_hashes({case: hashes.get(case.name) for case in find_raw_cases(target, "Tr") + find_raw_cases(target, "Ts")})
    _log_summary(layout, names, decoder, copies, patients)
    return target
