"""JSON files, checksums and atomic writes."""

import hashlib
import json
import os
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nnunetv2_msr.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that is flushed and renamed to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)  # a full disk's error names no file, and any other the partial one
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory in `parent`, from which a rename into `parent` is atomic."""
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", parent) as name:
        yield Path(name)


def sync_files(directory: Path) -> list[Path]:
    """Flush the files below `directory` to the disk, and return them."""
    files = [file for file in sorted(directory.rglob("*")) if file.is_file()]
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    return files


@contextmanager
def stage_files(directory: Path, last: str) -> Iterator[Path]:
    """Yield a temporary directory whose files move into `directory` if the block succeeds, the file `last` last."""
    with create_scratch_directory(directory) as scratch_directory:
        yield scratch_directory
        for file in sorted(sync_files(scratch_directory), key=lambda file: file.name == last):
            file.replace(directory / file.name)


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `target` if the block succeeds."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Choose a new directory.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(target.parent) as scratch_directory:
        (directory := scratch_directory / "new").mkdir()
        yield directory
        if target.exists():
            target.rmdir()
        directory.rename(target)


def read_json(path: Path) -> Any:
    def check_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        for name, value in pairs if len(content) < len(pairs) else ():
            if content[name] != value:
                raise UserError(f"{path} has {name} twice in one object. Remove or rename one.")
        return content

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=check_duplicate_keys)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def write_json(path: Path, content: Any) -> None:
    with replace_atomically(path) as file:
        file.write(json.dumps(content, indent=4).encode())


def compute_file_checksum(file: Path) -> tuple[int, int]:
    """Return the size and a CRC. A gzip file ends in the CRC of its content, so only its last 64 KiB are read."""
    size, total = file.stat().st_size, 0
    with file.open("rb") as stream:
        stream.seek(max(size - 2**16, 0) if file.suffix.lower() == ".gz" else 0)
        while block := stream.read(2**22):
            total = zlib.crc32(block, total)
    return size, total


def compute_archive_checksum(file: Path) -> str:
    """Return a digest of the CRCs in a zip archive, such as a checkpoint, without reading its members."""
    try:
        with zipfile.ZipFile(file) as archive:
            return compute_digest([entry.CRC for entry in archive.infolist()])
    except zipfile.BadZipFile:
        raise UserError(f"{file} is damaged.") from None


def compute_digest(content: Any) -> str:
    """Return the SHA-256 of the JSON encoding of `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
