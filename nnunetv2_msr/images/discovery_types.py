"""The results of searching a directory for scans."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_msr.errors import reading
from nnunetv2_msr.images.scans import Scan


@dataclass(frozen=True)
class Source:
    """A file or a DICOM series that has not been opened yet."""

    stem: str  # its directories and name, joined by underscores
    extension: str
    name: str  # its path below the searched directory, for messages
    files: tuple[Path, ...]
    _open: Callable[[], Scan]

    def open(self) -> Scan:
        with reading(self.name):
            return self._open()


@dataclass(frozen=True)
class SkippedPath:
    """A file or directory that is not a case."""

    path: Path
    reason: str  # a phrase without the path, such as "DICOM localizer"
