"""What an output directory stores about each case: its scan, its files and its row of the table."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock

from nnunetv2_msr.images.sources import RECORD_DIRECTORY
from nnunetv2_msr.inference.directory.ownership import Checksums
from nnunetv2_msr.runtime.threads import MAX_THREADS, map_in_threads
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import parse_value

BACKUP_DIRECTORY = f"{RECORD_DIRECTORY}/backup"
STOCK_MARKER = "predict_from_raw_data_args.json"  # written by nnUNetv2_predict

Status = Literal["done", "kept", "failed"]  # kept: this run did not write the mask


class CaseResult(msgspec.Struct, frozen=True):
    case: str
    status: Status
    input: str
    mask: str | None = None
    seconds: float | None = None
    volumes_ml: dict[str, float] = {}
    message: str = ""
    input_directory: str = ""  # absolute; `input` is relative to it
    areas_mm2: dict[str, float] = {}  # of a 2D image that has a pixel size
    pixel_counts: dict[str, int] = {}  # of an image that has no volumes
    quality_score: float | None = None  # None unless the mask is as it was predicted and assessed
    structure_scores: dict[str, float] = {}
    flags: dict[str, str] = {}  # the reason for each
    is_calibrated: bool = False


NO_MASK_FIELDS: dict[str, Any] = {  # the defaults of the fields that describe a mask's content
    **{name: {} for name in ("volumes_ml", "areas_mm2", "pixel_counts", "structure_scores", "flags")},
    "mask": None,
    "quality_score": None,
    "is_calibrated": False,
}


class ScanIdentity(msgspec.Struct, frozen=True):
    default_name: str  # the case's name in an empty output directory
    path: str  # resolved: of the first file, or of a DICOM series' directory
    checksum: str  # of every file that the voxels come from; empty if the scan cannot be opened
    series_digest: str = ""  # of a DICOM series' UID, if it has one


class MaskVersion(msgspec.Struct, frozen=True):
    signature: str
    structures: dict[str, list[int]]  # the signature does not cover their names
    checksums: list[str | None]  # of the mask's files


class Record(msgspec.Struct):
    """Up to version 0.6, a record had only `signature` and `result`."""

    signature: str  # of the scan and the settings that the mask was predicted from
    result: CaseResult  # the row of the table
    scan: ScanIdentity | None = None
    prediction: CaseResult | None = None  # the row when the mask was written
    mask_files: list[str] = []  # the mask, then its data or spacing files
    checksums: Checksums = {}  # an empty list marks a file that `predict` did not write
    mask_stat_keys: list[list[int]] | None = None  # when `result` was computed; None if it reports a failure
    structures: dict[str, list[int]] = {}  # each structure's values in the mask
    probabilities_signature: str | None = None  # None if another program may have written them
    segmentations: dict[str, MaskVersion] = {}  # the mask that each file of `output_format` was made from
    is_pending: bool = False  # a run has reserved the name
    is_legacy: bool = True  # files of this case may have been written without a checksum


def is_stock_directory(directory: Path) -> bool:
    return (directory / STOCK_MARKER).is_file()


def is_prediction_directory(directory: Path) -> bool:
    return (directory / RECORD_DIRECTORY).is_dir() or is_stock_directory(directory)


def _read_record(file: Path) -> Record:
    content = read_json(file)
    record = parse_value(content, Record, f"record {file}")
    if "is_legacy" not in content and record.result.mask:
        record.prediction, record.mask_files, record.mask_stat_keys = record.result, [record.result.mask], []
        record.probabilities_signature = record.signature
    return record


class RecordStore:
    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / RECORD_DIRECTORY
        self._thread_lock = threading.Lock()  # FileLock would poll

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and runs. Every change to the output directory is made under this lock."""
        with self._thread_lock, FileLock(self.directory / "table.lock"):
            yield

    def get_preview_file(self, case_name: str) -> Path:
        """The file is complete and current if the case's row has a score."""
        return self.directory / f"{case_name}.jpg"

    def load(self, case_name: str) -> Record:
        return _read_record(self.directory / f"{case_name}.json")

    def load_all(self) -> list[Record]:
        files = (file for file in self.directory.glob("*.json") if not file.name.startswith("._"))
        return sorted(map(_read_record, files), key=lambda record: record.result.case)

    def save(self, record: Record) -> None:
        write_json(self.directory / f"{record.result.case}.json", msgspec.to_builtins(record))

    def save_all(self, records: Iterable[Record]) -> None:
        """Save in threads, so that the disk latencies overlap."""
        list(map_in_threads(self.save, records, MAX_THREADS, lambda record: 0))
