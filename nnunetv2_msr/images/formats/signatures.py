"""Identifies a file's format from its first bytes, whatever its extension."""

import gzip
import re
from collections.abc import Iterable
from pathlib import Path

from nnunetv2_msr.errors import UserError, check_not_pointer

PREFIX_BYTES = 1024
GZIP_SIGNATURE = b"\x1f\x8b"
NIFTI_1_SIZE, NIFTI_2_SIZE = rb"\x5c\x01\0\0|\0\0\x01\x5c", rb"\x1c\x02\0\0|\0\0\x02\x1c"  # in either byte order
# The first match counts. A DICOM preamble may hold a TIFF header.
SIGNATURES = {
    "DICOM": rb".{128}DICM",
    "NIfTI": NIFTI_1_SIZE + b"|" + NIFTI_2_SIZE + rb"|.{344}n[+i]1\0",  # also Analyze
    "NRRD": rb"NRRD00",
    "MetaImage": rb"([^\0]*\n)?[ \t]*(ObjectType|NDims)[ \t]*[=:]",
    "GIPL": rb".{252}(\xef\xff\xe9\xb0|\x2a\xe3\x89\xb8)",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "HEIF or AVIF": rb"....ftyp",
    "MGH": rb"\0\0\0\x01\0\0..\0\0..\0\0",
    "HDF5": rb"\x89HDF",
    "NumPy": rb"\x93NUMPY",
    "ENVI": rb"ENVI\s",
    "Interfile": rb"(?i)!INTERFILE",
    "Radiance HDR": rb"#\?R",
    "PDF": rb"%PDF",
    "ZIP": rb"PK\x03\x04",
    "tar": rb".{257}ustar",
    "gzip": GZIP_SIGNATURE,
    "HTML or XML": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)",
}


def is_gzipped(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE


def read_prefix(file: Path, name: str) -> bytes:
    """Return the first bytes as stored. Raise UserError for an empty file, a special file or a pointer."""
    if file.exists() and not file.is_file():
        raise UserError(f"{name} is not a regular file.")
    with file.open("rb") as stream:
        prefix = stream.read(PREFIX_BYTES)
    if not prefix:
        raise UserError(f"{name} is empty (0 bytes).")
    check_not_pointer(prefix, name)
    return prefix


def check_data_files(files: Iterable[Path], name: str) -> tuple[Path, ...]:
    """Return the detached data `files` of the header `name`.

    Raise UserError with the cause, which ITK would not report, if one cannot be read.
    """
    checked = []
    for file in files:
        if not (file.exists() or file.is_symlink()):
            raise UserError(f"The data file {file} of {name} is missing.")
        read_prefix(file, f"The data file {file.name} of {name}")
        checked.append(file)
    return tuple(checked)


def _match_signature(prefix: bytes) -> str | None:
    return next((name for name, pattern in SIGNATURES.items() if re.match(pattern, prefix, re.DOTALL)), None)


def detect_format(file: Path, name: str) -> str | None:
    """Return a key of SIGNATURES, or None. " in gzip" is appended if a format other than NIfTI is compressed."""
    if (outer := _match_signature(read_prefix(file, name))) != "gzip":
        return outer
    with gzip.open(file) as stream:
        inner = _match_signature(stream.read(PREFIX_BYTES))
    return inner if inner in (None, "NIfTI") else f"{inner} in gzip"
