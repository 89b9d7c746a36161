"""Buffers a case's probabilities, which are produced slab by slab and saved class by class."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Final, Literal, NamedTuple

import numpy as np
from isal import isal_zlib

from nnunetv2_msr.errors import UserError

MAX_BYTES_IN_MEMORY = 2**28
# Most probabilities are close to 0 or 1, and compress well once their low-order bits are rounded away.
ROUNDED: Final = "rounded"
QUANTIZATION_STEPS = 1024

ProbabilityMode = bool | Literal["rounded"]


class _Chunk(NamedTuple):
    box: tuple[slice, ...]
    shape: tuple[int, ...]
    offset: int
    size: int


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing would repeat a write that failed on a full disk
        file.close()


class Spool:
    """A zero-initialized array that is assigned by slices. A large one spills to an unnamed file in `directory`."""

    def __init__(self, shape: tuple[int, ...], directory: Path, mode: ProbabilityMode) -> None:
        self.shape, self.is_rounded = shape, mode == ROUNDED
        size = 4 * math.prod(shape)
        if not self.is_rounded and size > MAX_BYTES_IN_MEMORY and shutil.disk_usage(directory).free < 2 * size:
            raise UserError(f"Saving the probabilities needs {2 * size / 1e9:.1f} GB of free space in {directory}.")
        self._chunks: list[list[_Chunk]] = [[] for _ in range(shape[0])]
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, dir=str(directory))  # noqa: SIM115
        weakref.finalize(self, _close_file, self._file)

    def __setitem__(self, box: tuple[slice, ...], values: np.ndarray) -> None:
        if self.is_rounded:
            values = np.rint(values * QUANTIZATION_STEPS).astype(np.int16)
        for chunks, value in zip(self._chunks[box[0]], values, strict=True):
            data = isal_zlib.compress(value.tobytes(), 1) if self.is_rounded else value.tobytes()
            chunks.append(_Chunk(box[1:], value.shape, self._file.tell(), self._file.write(data)))

    def _read_chunk(self, chunk: _Chunk) -> np.ndarray:
        self._file.seek(chunk.offset)
        data = self._file.read(chunk.size)
        if self.is_rounded:
            return np.frombuffer(isal_zlib.decompress(data), np.int16) / np.float32(QUANTIZATION_STEPS)
        return np.frombuffer(data, np.float32)

    def iterate_classes(self) -> Iterator[np.ndarray]:
        """Yield each class's volume. All share one buffer, which the next iteration overwrites."""
        volume = np.empty(self.shape[1:], np.float32)
        for chunks in self._chunks:
            volume.fill(0)
            for chunk in chunks:
                volume[chunk.box] = self._read_chunk(chunk).reshape(chunk.shape)
            yield volume
