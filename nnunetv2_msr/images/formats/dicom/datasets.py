"""Access to DICOM files and their attributes, through pydicom."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from nnunetv2_msr.errors import UserError

DICOM_EXTENSIONS = (".dcm", ".ima", ".dicom")
MAX_COSINE_ERROR = 0.02
PER_FRAME_GROUPS, SHARED_GROUPS = Tag("PerFrameFunctionalGroupsSequence"), Tag("SharedFunctionalGroupsSequence")


def has_dicom_signature(file: Path) -> bool:
    """Return whether `file` has the PS3.10 preamble, or starts with group 0002 or 0008 and has a standard UID or a
    DICOM extension.
    """
    with file.open("rb") as stream:
        start = stream.read(512)
    has_second_sign = b"1.2.840.10008." in start or file.suffix.lower() in DICOM_EXTENSIONS
    return start[128:132] == b"DICM" or (start[:2] in (b"\x02\0", b"\x08\0", b"\0\x08") and has_second_sign)


def is_empty_file(file: Path) -> bool:
    """Return whether a failed transfer may have left nothing of a DICOM file but part of its preamble."""
    return file.stat().st_size < 132 and not any(file.read_bytes()[:128])


@contextmanager
def parse_dicom(name: str) -> Iterator[None]:
    """Keep pydicom from quoting a value in an error or warning: in a damaged file, it may span patient tags."""
    try:
        with pydicom.config.disable_value_validation():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{name} cannot be read: {error.strerror}.") from None
        raise UserError(f"{name} is damaged: it is truncated or holds invalid data.") from None


def read_until_pixels(file: Path) -> tuple[pydicom.Dataset, bool]:
    """Return the data set and whether pixel data follows it. In a truncated header, none does."""
    with file.open("rb") as stream:
        try:
            dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
        except (OSError, EOFError, struct.error):
            stream.seek(0)  # the groups up to 0020 may still identify the object and its series
            return read_partial(stream, lambda tag, *_: tag.group > 0x20, force=True), False
        is_deflated = dataset.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
        return dataset, len(stream.read(8)) == 8 or is_deflated  # the tag and length of the pixel data


def get_sop_class(dataset: pydicom.Dataset) -> UID:
    return UID(str(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or ""))


def get_image_type(dataset: pydicom.Dataset) -> tuple[str, ...]:
    values = dataset.get("ImageType") or ()
    return tuple(value.upper() for value in ([values] if isinstance(values, str) else values))


def get_frame_count(dataset: pydicom.Dataset) -> int:
    return max(int(get_number(dataset, "NumberOfFrames", 1)), 1)


def get_number(dataset: pydicom.Dataset, keyword: str, default: float = np.nan) -> float:
    """Return `default` for a value that is absent, empty or not numeric, as anonymizers leave them."""
    try:
        value: Any = dataset.get(keyword)
        return float(value[0] if isinstance(value, MultiValue) else value)
    except (TypeError, ValueError):
        return default


def get_decimals(dataset: pydicom.Dataset, keyword: str) -> np.ndarray:
    """Parse a decimal string from its raw bytes, which is several times as fast as pydicom's conversion."""
    value = element.value if (element := dataset.get_item(keyword)) is not None else None
    if isinstance(value, bytes):
        value = value.strip(b" \0").split(b"\\") if value.strip(b" \0") else None
    return np.array(value or [], float).ravel()


def hash_value(dataset: pydicom.Dataset, keyword: str) -> int:
    """Hash the raw bytes, so that no patient tag is decoded. An absent or empty value gives 0."""
    value = element.value if (element := dataset.get_item(keyword)) is not None else None
    return hash(value.strip(b" \0") if isinstance(value, bytes) else b"")


def get_functional_group(dataset: pydicom.Dataset, frame_index: int, keyword: str) -> pydicom.Dataset:
    """Return the per-frame item, else the shared item (PS3.3 C.7.6.16), else `dataset`, as for a classic file."""
    for tag, index in ((PER_FRAME_GROUPS, frame_index), (SHARED_GROUPS, 0)):
        if tag in dataset and index < len(groups := dataset[tag].value) and (items := groups[index].get(keyword)):
            return items[0]
    return dataset


class MissingGeometryError(UserError):
    """The message is a predicate, such as "has no valid PixelSpacing"."""


def read_plane(dataset: pydicom.Dataset, frame_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the 2x3 steps along a row and down a column, and the first pixel's position, in LPS mm (C.7.6.2.1.1)."""

    def read_vector(group: str, keyword: str, length: int) -> np.ndarray:
        with suppress(ValueError):
            vector = get_decimals(get_functional_group(dataset, frame_index, group), keyword)
            if len(vector) == length and np.isfinite(vector).all():
                return vector
        raise MissingGeometryError(f"has no valid {keyword}")

    position = read_vector("PlanePositionSequence", "ImagePositionPatient", 3)
    cosines = read_vector("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3)
    spacing = read_vector("PixelMeasuresSequence", "PixelSpacing", 2)
    if np.abs(cosines @ cosines.T - np.eye(2)).max() > MAX_COSINE_ERROR:
        raise MissingGeometryError("has no valid ImageOrientationPatient")
    if spacing.min() <= 0:
        raise MissingGeometryError("has no valid PixelSpacing")
    return cosines / np.linalg.norm(cosines, axis=1, keepdims=True) * spacing[::-1, None], position
