"""Assigns output names, so that a scan gets the same name again and never the name of another scan's mask."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from nnunetv2_msr.images.cases import normalize_file_name
from nnunetv2_msr.inference.directory.mask_files import MaskFiles, MaskState
from nnunetv2_msr.inference.directory.records import Record, ScanIdentity
from nnunetv2_msr.inference.directory.tasks import CaseTask, is_dicom_case
from nnunetv2_msr.utils.files import compute_digest

MAX_NAME_BYTES = 190  # excludes an extension and the affixes of a temporary file


def _get_identity(record: Record) -> ScanIdentity:
    return record.scan or ScanIdentity(record.result.case, path="", checksum="")


def _has_same_content(task: CaseTask, record: Record) -> bool:
    return task.is_open and (task.scan.checksum == _get_identity(record).checksum or task.signature == record.signature)


def _is_new_version(task: CaseTask, record: Record, masks: MaskFiles) -> bool:
    """Return whether the scan of `task` is treated as a corrected or damaged version of the scan of `record`."""
    if not (record.scan.path == task.scan.path if record.scan else record.result.input == task.case.label):
        return False
    if not masks.has_mask(record):
        return not (record.is_pending and task.is_open)
    if record.scan and is_dicom_case(task.case):  # a mount point or an import directory holds one patient after another
        is_same_series = task.scan.series_digest and task.scan.series_digest == record.scan.series_digest
        if not (is_same_series and task.is_below_source):
            return False
    if not task.is_open:
        return True
    if record.scan and masks.get_state(record, record.mask_files[0]) is MaskState.EDITED:
        return False
    if record.scan and task.is_below_source:  # a corrected voxel size or crop changes the grid
        return True
    return masks.find_grid_difference(record.mask_files[0], task.inputs.grid) is None


def _create_unique_name(scan: ScanIdentity, other: ScanIdentity, used_names: set[str]) -> str:
    """Prefix the first directory in which the two paths differ or, if that is not unique, append a checksum."""
    parts = itertools.zip_longest(Path(scan.path).parent.parts, Path(other.path).parts)
    prefix = next((own for own, others in parts if own != others), None) if other.path else Path(scan.path).parent.name
    prefixed = [f"{prefix}_{scan.default_name}"] if prefix and prefix[0] not in "./" else []
    suffixed = (
        f"{scan.default_name}_{compute_digest([scan.checksum or scan.path, index])[:8]}" for index in itertools.count()
    )
    name = next(
        name
        for name in itertools.chain((name for name in prefixed if len(os.fsencode(name)) <= MAX_NAME_BYTES), suffixed)
        if normalize_file_name(name) not in used_names
    )
    used_names.add(normalize_file_name(name))
    return name


def _is_name_in_use(record: Record, masks: MaskFiles) -> bool:
    names = {*record.mask_files, *record.checksums}
    return record.is_pending or any(os.path.lexists(masks.directory / name) for name in names)


def assign_names(
    tasks: Sequence[CaseTask], records: Sequence[Record], default_names: Iterable[str], masks: MaskFiles
) -> tuple[dict[str, Record], list[Record]]:
    """Set each task's name. `default_names` are those of all parts' cases.

    Returns the existing records of the tasks by name, and the renamed records of other scans that have no files.
    """
    by_name = {normalize_file_name(record.result.case): record for record in records}
    by_default_name: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_default_name[normalize_file_name(_get_identity(record).default_name)].append(record)
    used_names = {*by_name, *map(normalize_file_name, default_names)}
    matches: dict[str, Record] = {}
    unmatched, renamed = [], []
    for task in tasks:
        key = normalize_file_name(task.case.name)
        candidates = [
            record
            for record in (by_name.get(key), *by_default_name[key])
            if record and record.result.case not in matches
        ]
        match = next((record for record in candidates if _has_same_content(task, record)), None)
        if match := match or next((record for record in candidates if _is_new_version(task, record, masks)), None):
            task.name, task.scan = match.result.case, replace(task.scan, default_name=_get_identity(match).default_name)
            matches[task.name] = match
        else:
            unmatched.append(task)
    for task in unmatched:
        task.name = task.case.name
        if (holder := by_name.get(normalize_file_name(task.name))) is None:
            continue
        if holder.result.case in matches or _is_name_in_use(holder, masks):
            task.name = _create_unique_name(task.scan, _get_identity(holder), used_names)
        elif holder.result.case == task.name:
            name = _create_unique_name(_get_identity(holder), task.scan, used_names)
            renamed.append(Record("", replace(holder.result, case=name, mask=None), holder.scan, is_legacy=False))
    return matches, renamed
