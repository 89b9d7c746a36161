"""Writes and reads a case's .npz and .pkl files, in the format of nnUNetv2_ensemble."""

import math
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from nnunetv2_msr.errors import reading
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.inference.spool import ROUNDED, ProbabilityMode, Spool

PROBABILITY_EXTENSIONS = (".npz", ".pkl")
MEMBER_NAME = "probabilities.npy"
CHUNK_VALUES = 2**18


def save_probabilities(
    spool: Spool,
    properties: dict[str, Any],
    directory: Path,
    case: str,
    reorientation: tuple[str | None, ...] = (None, None),
) -> None:
    """Write both files to `directory`. `reorientation` is the spool's orientation, followed by the file's."""
    shape = (spool.shape[0], *reorder(spool.shape[1:], *reorientation))
    with (
        zipfile.ZipFile(directory / f"{case}.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(MEMBER_NAME, "w", force_zip64=True) as stream,
    ):
        archive.comment = ROUNDED.encode() if spool.is_rounded else b""
        # ISA-L is ten times as fast as zlib here. zipfile has no public way to select it, and without it uses zlib.
        vars(stream)["_compressor"] = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS)
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for volume in spool.iterate_classes():
            reoriented = reorient(volume, *reorientation)
            for chunk in np.nditer(reoriented, ["external_loop", "buffered"], order="C", buffersize=CHUNK_VALUES):
                stream.write(np.asarray(chunk).tobytes())
    (directory / f"{case}.pkl").write_bytes(pickle.dumps(properties))


def has_probabilities(directory: Path, case: str, mode: ProbabilityMode) -> bool:
    """Return whether both files exist, with at least the precision of `mode`."""
    array_file, properties_file = (directory / (case + extension) for extension in PROBABILITY_EXTENSIONS)
    try:
        with zipfile.ZipFile(array_file) as archive:
            return properties_file.exists() and (mode == ROUNDED or archive.comment != ROUNDED.encode())
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def iterate_class_probabilities(directory: Path, case: str) -> Iterator[np.ndarray]:
    """Yield one class's volume at a time, because all classes of a whole-body scan may exceed the memory."""
    file = directory / f"{case}.npz"
    with reading(str(file)), zipfile.ZipFile(file) as archive, archive.open(MEMBER_NAME) as stream:
        np.lib.format.read_magic(stream)
        (class_count, *shape), is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        for _ in range(class_count):
            values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
            yield values.reshape(
                shape, order="F" if is_fortran_order else "C"
            )  # nnU-Net uses F order for a single class
