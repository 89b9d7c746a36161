"""Moves a case's finished files from a scratch directory into the output directory, which must be locked."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.sources import UNCERTAINTY
from nnunetv2_msr.inference.directory.mask_files import MaskState, get_mask_state
from nnunetv2_msr.inference.directory.outputs import UNFINISHED_MESSAGE, OutputDirectory
from nnunetv2_msr.inference.directory.ownership import FileGuard, add_checksums, back_up_files
from nnunetv2_msr.inference.directory.records import BACKUP_DIRECTORY, CaseResult, MaskVersion, is_stock_directory
from nnunetv2_msr.inference.directory.shared_files import DESCRIPTION_FILES
from nnunetv2_msr.inference.directory.tasks import CaseTask, get_data_files

log = logging.getLogger(__name__)


def _select_uncertainty_files(names: Iterable[str]) -> list[str]:
    """Return the uncertainty map, with its data or spacing files."""
    return [name for name in names if name.startswith(f"{UNCERTAINTY}/")]


class CaseCommit:
    """`checksums` in each method are those of the files in `scratch_directory`."""

    def __init__(self, output: OutputDirectory, task: CaseTask) -> None:
        self.output, self.task, self.record = output, task, output.records.load(task.name)
        self.guard = FileGuard(output.path, self.record.checksums)

    def check_writable(self, names: Iterable[str]) -> None:
        for name in names:
            if not (self.guard.is_replaceable(name) or self._may_back_up(name)):
                raise UserError(f"{self.output.path / name} is not as this command wrote it. Move it away.")

    def commit_prediction(
        self, scratch_directory: Path, checksums: Mapping[str, str], result: CaseResult, preview: bytes | None
    ) -> CaseResult | None:
        """Move the files in and return the row. If the user's mask exists, move only probabilities and return None."""
        task, record, guard = self.task, self.record, self.guard
        probabilities = {name: checksums[name] for name in task.probability_names if name in checksums}
        self.check_writable(probabilities)
        state = get_mask_state(record, task.mask_name, guard)
        if state not in (MaskState.ABSENT, MaskState.UNCHANGED) and not task.may_back_up_mask:
            self._commit_probabilities(scratch_directory, probabilities)
            return None
        mask_files = self._select_mask_files(checksums)
        maps = _select_uncertainty_files(checksums)
        self.check_writable(maps)
        has_other_scan = record.scan is not None and record.scan.checksum != task.scan.checksum
        to_back_up = [name for name in mask_files if has_other_scan or not guard.is_replaceable(name)]
        unused = [name for name in record.mask_files if name not in checksums]
        version = self.create_version(task.signature, map(checksums.get, mask_files))
        unused += [name for name, source in record.segmentations.items() if source != version]
        # A resumed run that only adds a map or the probabilities keeps the other one.
        is_resumed = self.output.resume and record.signature == task.signature
        has_probabilities = is_resumed and bool(maps) and record.probabilities_signature == task.signature
        outdated = [*(probabilities if has_probabilities else task.probability_names), task.overlay_name, *unused]
        outdated += maps if is_resumed else _select_uncertainty_files({**record.checksums, **checksums})
        note = self._remove_files(outdated, to_back_up)

        record.signature, record.probabilities_signature, record.prediction = "", "", None
        record.result, record.mask_stat_keys = task.create_result("failed", message=UNFINISHED_MESSAGE), None
        record.scan, record.mask_files, record.structures = task.scan, mask_files, self.output.masks.structures
        names = (*probabilities, *maps, *reversed(mask_files))
        self._move_files(scratch_directory, {name: checksums[name] for name in names})
        if preview:
            self.output.records.get_preview_file(task.name).write_bytes(preview)

        record.signature = task.signature
        record.probabilities_signature = task.signature if probabilities or has_probabilities else ""
        record.prediction, record.result = result, replace(result, message=f"{result.message} {note}".strip())
        record.mask_stat_keys = self.output.masks.get_stat_keys(mask_files)
        self.output.records.save(replace(record, is_pending=False, is_legacy=False))
        return record.result

    def commit_overlay(self, scratch_directory: Path, checksums: Mapping[str, str]) -> None:
        """Move the overlay in, unless the existing file was edited or written by the user."""
        if self.guard.is_replaceable(self.task.overlay_name):
            self._move_files(scratch_directory, checksums)
            self.output.records.save(self.record)

    def create_version(self, signature: str, checksums: Iterable[str | None] = ()) -> MaskVersion:
        return MaskVersion(signature, self.output.masks.structures, list(checksums))

    def select_segmentations(self, version: MaskVersion) -> list[str]:
        """Return the files of `output_format` that are absent, or were not made from the mask `version`.

        An edited file of the same prediction stays. Any other file of the user's raises UserError.
        """
        names = []
        for name in self.task.segmentation_names:
            earlier = self.record.segmentations.get(name)
            if self.guard.is_replaceable(name):
                if not (earlier == version and self.guard.is_present(name)):
                    names.append(name)
            elif not (earlier and earlier.signature == version.signature):
                self.check_writable([name])
                names.append(name)
        return names

    def commit_segmentations(self, scratch_directory: Path, checksums: Mapping[str, str], version: MaskVersion) -> None:
        if self.record.signature != version.signature:
            raise UserError(f"Another run has replaced {self.task.mask_name}. Run this one again.")
        checksums = {name: checksums[name] for name in self.select_segmentations(version) if name in checksums}
        if note := self._remove_files(checksums, ()):
            log.warning("%s: %s", self.task.name, note)
        self.record.segmentations = self.record.segmentations | dict.fromkeys(checksums, version)
        self._move_files(scratch_directory, checksums)
        self.output.records.save(self.record)

    def _commit_probabilities(self, scratch_directory: Path, checksums: Mapping[str, str]) -> None:
        if checksums:
            if note := self._remove_files(checksums, ()):
                log.warning("%s: %s", self.task.name, note)
            self.record.probabilities_signature = ""
            self._move_files(scratch_directory, checksums)
            self.output.records.save(replace(self.record, probabilities_signature=self.task.signature))

    def _select_mask_files(self, checksums: Mapping[str, str]) -> list[str]:
        """Return the mask and its data or spacing files, except a spacing file that it shares with its scan."""
        task, data_files = self.task, {file.resolve() for file in get_data_files(self.task.inputs)}
        companions = []
        for name in sorted(
            checksums.keys() - {task.mask_name, *task.probability_names, *_select_uncertainty_files(checksums)}
        ):
            if (self.output.path / name).resolve() not in data_files:
                companions.append(name)
            elif self.guard.get_checksum(name) != checksums[name]:
                raise UserError(
                    f"{self.output.path / name} would be overwritten, and is an input. Choose another `output`."
                )
        if reserved := set(companions).intersection(DESCRIPTION_FILES):
            raise UserError(f"The spacing file of {task.mask_name} would replace {min(reserved)}. Rename the scan.")
        if not task.may_back_up_mask:
            self.check_writable(companions)
        return [task.mask_name, *companions]

    def _may_back_up(self, name: str) -> bool:
        """Return whether stock nnU-Net or a version without checksums may have written the file."""
        is_from_stock = is_stock_directory(self.output.path) and "/" not in name
        is_unverified = name not in self.record.checksums and (self.record.is_legacy or is_from_stock)
        return is_unverified or self.output.back_up_conflicts

    def _remove_files(self, outdated: Iterable[str], to_back_up: Sequence[str]) -> str:
        """Delete outdated files with a recorded checksum, back up unverified ones, and describe those not deleted."""
        moved, kept = [name for name in to_back_up if self.guard.is_present(name)], []
        for name in outdated:
            if self.guard.is_replaceable(name):
                self.guard.delete_file(name)
            elif self._may_back_up(name):
                moved.append(name)
            else:
                kept.append(name)
        notes = [f"Not from this prediction, and kept: {', '.join(kept)}."] if kept else []
        if moved:
            backup_directory = back_up_files(self.output.path, moved, self.output.path / BACKUP_DIRECTORY)
            notes.append(f"Moved to {BACKUP_DIRECTORY}/{backup_directory.name}: the earlier {', '.join(moved)}.")
        return " ".join(notes)

    def _move_files(self, scratch_directory: Path, checksums: Mapping[str, str]) -> None:
        """Record the checksums and then move the files, so that they are recognized after a kill at any point."""
        self.output.records.save(replace(self.record, checksums=add_checksums(self.record.checksums, checksums)))
        for name in checksums:
            self.guard.replace_file(name, scratch_directory)
        self.record.checksums = self.record.checksums | {name: [checksum] for name, checksum in checksums.items()}
