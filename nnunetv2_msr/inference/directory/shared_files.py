"""The files of an output directory that belong to no single case: the model's description, tables and page."""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import SkippedPath
from nnunetv2_msr.images.sources import RECORD_DIRECTORY
from nnunetv2_msr.inference.directory.ownership import (
    Checksums,
    FileGuard,
    add_checksums,
    back_up_files,
    compute_checksum,
    sync_and_checksum_files,
)
from nnunetv2_msr.inference.directory.records import (
    BACKUP_DIRECTORY,
    CaseResult,
    is_prediction_directory,
)
from nnunetv2_msr.model.directory import DATASET_FILE, PLANS_FILE
from nnunetv2_msr.utils.files import create_scratch_directory, read_json, write_json
from nnunetv2_msr.utils.tables import format_csv

log = logging.getLogger(__name__)
# In the order of writing: the plans may refer to the source values.
DESCRIPTION_FILES = (DATASET_FILE, PLANS_FILE)
RESULTS_TABLE = "predictions.csv"
SKIPPED_TABLE = "skipped.csv"
REVIEW_PAGE = "review.html"
SIZE_FIELDS = {"ml": "volumes_ml", "mm2": "areas_mm2", "px": "pixel_counts"}  # by the suffix of their columns


def _create_columns(results: Sequence[CaseResult], structure_names: Sequence[str]) -> dict[str, list[Any]]:
    """Return the table by column. Columns are added at the end, for programs that read them by position."""

    def get_fields(*fields: str) -> dict[str, list[Any]]:
        return {field: [getattr(result, field) for result in results] for field in fields}

    def get_sizes(unit: str, names: Sequence[str] = ()) -> dict[str, list[Any]]:
        rows = [getattr(result, SIZE_FIELDS[unit]) for result in results]
        return {
            f"{name}_{unit}": [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain(names, *rows))
        }

    return {
        **get_fields("case", "status", "seconds", "input", "mask"),
        **get_sizes("ml", structure_names),
        **get_fields("message", "input_directory", "quality_score"),
        "flags": [" ".join(result.flags) for result in results],
        **get_sizes("mm2"),
        **get_sizes("px"),
    }


class SharedFiles:
    """Writes the shared files. Create an instance only while the directory is locked."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._checksum_file = directory, directory / RECORD_DIRECTORY / "shared_files.checksums"
        self.checksums: Checksums = read_json(self._checksum_file) if self._checksum_file.exists() else {}

    def _save_checksums(self, checksums: Checksums) -> None:
        write_json(self._checksum_file, checksums)
        self.checksums = checksums

    def _write_file(self, name: str, content: bytes) -> None:
        guard = FileGuard(self.directory, self.checksums)
        if guard.get_checksum(name) != (checksum := compute_checksum(content)):
            with create_scratch_directory(self.directory) as scratch_directory:
                (scratch_directory / name).write_bytes(content)
                self._save_checksums(add_checksums(self.checksums, sync_and_checksum_files(scratch_directory)))
                guard.replace_file(name, scratch_directory)
        if self.checksums.get(name) != [checksum]:
            self._save_checksums(self.checksums | {name: [checksum]})

    def write_unless_edited(self, name: str, content: bytes) -> None:
        if FileGuard(self.directory, self.checksums).is_replaceable(name):
            self._write_file(name, content)
        elif compute_checksum(content) not in self.checksums.get(name, ()):
            log.warning("%s is not as this command wrote it, and is kept. It may name other labels.", name)

    def _is_usable(self, name: str, content: bytes) -> bool:
        """Return whether the user's file `name` has the JSON value of `content`, or is an edited copy of it."""
        with suppress(UserError, OSError):
            if read_json(self.directory / name) == json.loads(content):
                return True
        return compute_checksum(content) in self.checksums.get(name, ())

    def check_descriptions(self, descriptions: Mapping[str, bytes]) -> None:
        guard = FileGuard(self.directory, self.checksums)
        for name in () if is_prediction_directory(self.directory) else (*descriptions, RESULTS_TABLE):
            if guard.is_present(name):
                raise UserError(
                    f"{self.directory / name} would be overwritten, and is not an earlier prediction. "
                    "Choose another `output`."
                )
        for name, content in descriptions.items():
            if name in self.checksums and not (guard.is_replaceable(name) or self._is_usable(name, content)):
                raise UserError(
                    f"{self.directory / name} was edited, and this run needs other content. Choose another `output`, "
                    "or move the file away."
                )

    def write_descriptions(self, descriptions: Mapping[str, bytes]) -> None:
        for name, content in descriptions.items():
            guard = FileGuard(self.directory, self.checksums)
            if not guard.is_replaceable(name) and guard.get_checksum(name) != compute_checksum(content):
                if self._is_usable(name, content):
                    continue
                backup_directory = back_up_files(self.directory, [name], self.directory / BACKUP_DIRECTORY)
                log.warning("The earlier %s has been moved to %s.", name, backup_directory)
            self._write_file(name, content)

    def verify_legacy_table(self, results: Sequence[CaseResult], structure_names: Sequence[str]) -> None:
        """Record the checksum of a table that has none, if the records reproduce each of its lines."""
        if RESULTS_TABLE in self.checksums or not (results and (self.directory / RESULTS_TABLE).is_file()):
            return
        columns = _create_columns(results, structure_names)
        header = list(columns)[: list(columns).index("input_directory")]
        rows = zip(*(columns[name] for name in header), strict=True)
        content = (self.directory / RESULTS_TABLE).read_bytes()
        if set(content.splitlines()) <= set(format_csv(header, rows).splitlines()):
            self._save_checksums(self.checksums | {RESULTS_TABLE: [compute_checksum(content)]})

    def find_file(self, name: str) -> Path:
        """Return the file that holds `name`: the first of NAME, NAME_2 and so on that is not the user's."""
        guard = FileGuard(self.directory, self.checksums)
        numbered = (f"{Path(name).stem}_{number}{Path(name).suffix}" for number in itertools.count(2))
        return self.directory / next(filter(guard.is_replaceable, itertools.chain([name], numbered)))

    def write_current(self, name: str, content: bytes) -> Path:
        """Write the file that `find_file` names, and delete our earlier ones."""
        if (file := self.find_file(name)).name != name:
            log.warning("%s was edited, and is kept. The current one is %s.", self.directory / name, file)
        self._write_file(file.name, content)
        guard = FileGuard(self.directory, self.checksums)
        for other in self.checksums:
            if other != file.name and other.startswith(Path(name).stem) and guard.is_replaceable(other):
                guard.delete_file(other)  # outdated
        return file

    def write_results(self, results: Sequence[CaseResult], structure_names: Sequence[str]) -> None:
        columns = _create_columns(results, structure_names)
        self.write_current(RESULTS_TABLE, format_csv(list(columns), zip(*columns.values(), strict=True)))

    def write_skipped(self, source: Path, skipped: Sequence[SkippedPath]) -> Path | None:
        """Replace the entries at and below `source`, and return the table's path unless nothing was ever skipped."""
        file, source = self.directory / RECORD_DIRECTORY / "skipped.paths", source.absolute()
        if not (skipped or file.exists()):
            return None
        earlier: dict[str, str] = read_json(file) if file.exists() else {}
        reasons = {path: reason for path, reason in earlier.items() if not Path(path).is_relative_to(source)}
        reasons |= {str(entry.path.absolute()): entry.reason for entry in skipped}
        write_json(file, reasons)
        return self.write_current(SKIPPED_TABLE, format_csv(("path", "reason"), sorted(reasons.items())))
