"""Replaces or deletes a file only while its content is what `predict` wrote."""

import hashlib
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.utils.files import sync_files

# By relative path. While a file is being replaced, it has two checksums: the old content's and the new one's.
Checksums = dict[str, list[str]]


def compute_checksum(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_stat_key(file: Path) -> list[int]:
    """Return values that change when `file` is written, or an empty list if it is absent."""
    try:
        status = file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def sync_and_checksum_files(scratch_directory: Path) -> dict[str, str]:
    """Flush the files below `scratch_directory` to the disk, and return their checksums by relative path."""
    files = sync_files(scratch_directory)
    return {file.relative_to(scratch_directory).as_posix(): compute_checksum(file) for file in files}


def add_checksums(checksums: Checksums, new_checksums: Mapping[str, str]) -> Checksums:
    return checksums | {name: [*checksums.get(name, ()), checksum] for name, checksum in new_checksums.items()}


def back_up_files(directory: Path, names: list[str], backup_root: Path) -> Path:
    """Move the files to a new subdirectory of `backup_root`, and return it."""
    backup_directory = backup_root / f"{time.strftime('%Y%m%d_%H%M%S')}_{uuid.uuid4().hex[:8]}"
    for name in names:
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).rename(backup_directory / name)
    return backup_directory


class FileGuard:
    """Reads each file once. A file that changes after that is neither replaced nor deleted."""

    def __init__(self, directory: Path, checksums: Checksums) -> None:
        self.directory, self.checksums = directory, checksums
        self._observations: dict[str, tuple[list[int], str | None]] = {}

    def get_checksum(self, name: str) -> str | None:
        if name not in self._observations:
            stat_key = get_stat_key(file := self.directory / name)
            is_readable = file.is_file() and os.access(file, os.R_OK)
            self._observations[name] = stat_key, compute_checksum(file) if is_readable else None
        return self._observations[name][1]

    def is_present(self, name: str) -> bool:
        return os.path.lexists(self.directory / name)

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file is absent, or has a recorded checksum."""
        if not self.is_present(name):
            return True
        return bool(self.checksums.get(name)) and self.get_checksum(name) in self.checksums[name]

    def _check_replaceable(self, name: str) -> None:
        is_replaceable, stat_key = self.is_replaceable(name), get_stat_key(self.directory / name)
        if not is_replaceable or (stat_key and stat_key != self._observations.get(name, ([], None))[0]):
            raise UserError(f"{self.directory / name} was changed during the prediction, and is kept. Run it again.")

    def replace_file(self, name: str, scratch_directory: Path) -> None:
        (self.directory / name).parent.mkdir(exist_ok=True)
        self._check_replaceable(name)
        (scratch_directory / name).replace(self.directory / name)

    def delete_file(self, name: str) -> None:
        if self.is_present(name):
            self._check_replaceable(name)
            (self.directory / name).unlink()
