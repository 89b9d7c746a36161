"""The output directory of a run: checks it, reserves the cases' names, and keeps their rows."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.numbering import Numbering, read_recorded_values
from nnunetv2_msr.images.sources import create_file_source
from nnunetv2_msr.inference.directory.mask_files import MaskFiles
from nnunetv2_msr.inference.directory.naming import assign_names
from nnunetv2_msr.inference.directory.records import (
    CaseResult,
    Record,
    RecordStore,
    is_prediction_directory,
    is_stock_directory,
)
from nnunetv2_msr.inference.directory.review import render_review
from nnunetv2_msr.inference.directory.shared_files import DESCRIPTION_FILES, REVIEW_PAGE, SharedFiles
from nnunetv2_msr.inference.directory.tasks import CaseTask
from nnunetv2_msr.model.directory import ModelDirectory

UNFINISHED_MESSAGE = "The prediction was interrupted, or is still running."
EARLIER_MASK_MESSAGE = " The mask of this name is from an earlier run."
CHANGED_SCAN_MESSAGE = "The scan at this path has changed since. This mask is of the earlier one."


class OutputDirectory:
    def __init__(
        self, masks: MaskFiles, source_values: Numbering | None, *, resume: bool, back_up_conflicts: bool
    ) -> None:
        self.masks, self.path, self.records = masks, masks.directory, RecordStore(masks.directory)
        self.source_values, self.resume, self.back_up_conflicts = source_values, resume, back_up_conflicts

    def start(
        self,
        tasks: Sequence[CaseTask],
        default_names: Collection[str],
        input_files: Iterable[Path],
        dataset: Mapping[str, Any],
        plans: Mapping[str, Any],
    ) -> None:
        """Name the tasks and give each a record. A rejected directory is not modified."""
        contents = {
            name: json.dumps(value, indent=4).encode()
            for name, value in zip(DESCRIPTION_FILES, (dataset, plans), strict=True)
        }
        resolved_inputs = {file.resolve() for file in input_files}
        if not self.records.directory.is_dir():
            try:
                self._check_directory(tasks, {}, resolved_inputs, contents)
            except UserError:
                if not self.records.directory.is_dir():  # otherwise the files may be those of a concurrent run
                    raise
            self.records.directory.mkdir(parents=True, exist_ok=True)
        with self.records.lock():
            records = self.records.load_all()
            if self.back_up_conflicts:
                matches, renamed = {record.result.case: record for record in records}, list[Record]()
            else:
                matches, renamed = assign_names(tasks, records, default_names, self.masks)
            self._check_directory(tasks, matches, resolved_inputs, contents)
            other_parts = {*default_names} - {task.case.name for task in tasks}
            self._check_structures(records, other_parts | {task.name for task in tasks})
            shared_files = SharedFiles(self.path)
            shared_files.verify_legacy_table([record.result for record in records], list(self.masks.structures))
            shared_files.write_descriptions(contents)
            self.records.save_all(self._mark_changed_scans(tasks, records, matches))
            self.records.save_all(renamed)
            self.records.save_all(filter(None, (self._reserve_name(task, matches.get(task.name)) for task in tasks)))

    def _mark_changed_scans(
        self, tasks: Sequence[CaseTask], records: Sequence[Record], matches: Mapping[str, Record]
    ) -> Iterator[Record]:
        """Yield, with a message, the records whose scan's path now contains a scan that has another name."""
        locations = {(task.scan.path, task.scan.default_name) for task in tasks if task.is_open}
        for record in records:
            result, scan = record.result, record.scan
            is_changed = scan and (scan.path, scan.default_name) in locations and result.case not in matches
            if is_changed and self.masks.has_mask(record) and CHANGED_SCAN_MESSAGE not in result.message:
                message = f"{result.message} {CHANGED_SCAN_MESSAGE}".strip()
                yield replace(record, result=replace(result, message=message))

    def _reserve_name(self, task: CaseTask, record: Record | None) -> Record | None:
        """Return the record that marks the case as unfinished, or None if its mask is current."""
        if record and self.masks.has_mask(record):
            if record.signature == task.signature:
                return None
            result = task.create_result("failed", message=UNFINISHED_MESSAGE + EARLIER_MASK_MESSAGE)
            return replace(record, result=result, mask_stat_keys=None)
        result = task.create_result("failed", message=UNFINISHED_MESSAGE)
        record = record or Record("", result, is_legacy=False)
        return replace(record, result=result, scan=task.scan, mask_stat_keys=None, is_pending=True)

    def _check_directory(
        self,
        tasks: Sequence[CaseTask],
        records: Mapping[str, Record],
        input_files: Collection[Path],
        descriptions: Mapping[str, bytes],
    ) -> None:
        for task in tasks:
            if not (task.is_open and (file := self.path / task.mask_name).exists()):
                continue
            is_recorded = task.name in records and task.mask_name in records[task.name].mask_files
            if file.resolve() in input_files:
                raise UserError(f"{file} would be overwritten, and is an input. Choose another `output`.")
            if not (is_recorded or self.resume or self.back_up_conflicts):
                raise UserError(
                    f"{file} would be overwritten, and this command did not write it. Choose another `output`, or keep "
                    "such masks with `resume=True`."
                )
        self._check_numbering()
        SharedFiles(self.path).check_descriptions(descriptions)

    def _check_numbering(self) -> None:
        """Raise UserError if existing masks, which this run may not replace, have another label numbering."""
        if not (self.path.is_dir() and (self.resume or is_prediction_directory(self.path))):
            return
        if not ModelDirectory(self.path).plans_file.exists():  # then only the records give the numbering
            known = [record.structures for record in self.records.load_all() if self.masks.has_mask(record)]
            may_have_others = not known and (self.resume or is_stock_directory(self.path))
            if not may_have_others and all(structures == self.masks.structures for structures in known):
                return
        has_masks = any(create_file_source(file, self.path, self.masks.formats) for file in self.path.glob("[!.]*"))
        if has_masks and (recorded := read_recorded_values(self.path)) != self.source_values:
            earlier, current = (
                f"the label values {list(values)}" if values else "consecutive label values"
                for values in (recorded, self.source_values)
            )
            advice = "" if recorded else ", or pass `consecutive_labels=True`"
            raise UserError(
                f"The masks in {self.path} hold {earlier}, and this run writes {current}. "
                f"Choose another `output`{advice}."
            )

    def _check_structures(self, records: Sequence[Record], case_names: Collection[str]) -> None:
        """Raise UserError if a mask that this run does not replace has other labels than the new dataset.json."""
        for record in records:
            is_compatible = not record.structures or record.structures == self.masks.structures
            if not (is_compatible or record.result.case in case_names) and self.masks.has_mask(record):
                raise UserError(
                    f"{self.path / record.mask_files[0]} is from a model with other labels. Choose another `output`."
                )

    def save_kept(self, task: CaseTask, result: CaseResult, stat_keys: list[list[int]]) -> CaseResult:
        with self.records.lock():
            record = self.records.load(task.name)
            if task.mask_name not in record.mask_files:
                record.signature, record.mask_files, record.prediction = task.signature, [task.mask_name], None
                record.checksums, record.structures = record.checksums | {task.mask_name: []}, self.masks.structures
            if record.signature == task.signature or (record.scan and record.scan.checksum == task.scan.checksum):
                record.scan = task.scan
            self.records.save(replace(record, result=result, mask_stat_keys=stat_keys, is_pending=False))
        return result

    def save_failure(self, task: CaseTask, message: str) -> CaseResult:
        with self.records.lock():
            record = self.records.load(task.name)
            if self.masks.has_mask(record) and not (task.is_open and record.signature == task.signature):
                message += EARLIER_MASK_MESSAGE
            result = task.create_result("failed", message=message)
            self.records.save(replace(record, result=result, mask_stat_keys=None, is_pending=False))
        return result

    def finish(self, tasks: Sequence[CaseTask], labels: Mapping[str, Any], *, is_assessed: bool) -> None:
        """Write the table and the page from all records, with the present volumes of every mask that has changed.

        Unless the run `is_assessed`, only an earlier run's page is updated. `labels` is that of dataset.json.
        """
        case_names = {task.name for task in tasks}
        with self.records.lock():
            records, changed = self.records.load_all(), []
            for record in records:
                stat_keys = self.masks.get_stat_keys(record.mask_files)
                if record.is_pending and record.result.case in case_names:
                    changed.append(replace(record, is_pending=False))
                elif record.mask_stat_keys not in (None, stat_keys):
                    state = self.masks.get_state(record, record.mask_files[0])
                    record.result = self.masks.describe_mask(record, record.mask_files[0], state)
                    changed.append(replace(record, mask_stat_keys=stat_keys))
            self.records.save_all(changed)
            shared_files, results = SharedFiles(self.path), [record.result for record in records]
            shared_files.write_results(results, list(self.masks.structures))
            if is_assessed or any(name.endswith(Path(REVIEW_PAGE).suffix) for name in shared_files.checksums):
                shared_files.write_current(REVIEW_PAGE, render_review(results, self.records, labels))
