"""The base of the formats that SimpleITK reads, and GIPL."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec

from nnunetv2_msr.errors import UserError, describe_cause, writing
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.images.orientation import LPS_TO_RAS
from nnunetv2_msr.images.scans import Scan

GIPL_HEADER_BYTES = 256
MAX_HEADER_BYTES = 2**24
UNSUPPORTED_FEATURE = re.compile("not supported|unsupported|not available|ScalarWithSpace", re.IGNORECASE)
FILE_PATTERN = re.compile(r"(.*%\d*[di].*?)((?:\s+-?\d+){1,4})")


def read_header_lines(file: Path, is_last: re.Pattern[bytes]) -> list[str]:
    """Return the lines up to and including the first that `is_last` matches, or to the end of the file."""
    lines = []
    with file.open("rb") as stream:
        while line := stream.readline(MAX_HEADER_BYTES):
            if stream.tell() > MAX_HEADER_BYTES:
                raise ValueError(f"its header does not end within {MAX_HEADER_BYTES:,} bytes")
            try:
                lines.append(line.decode().strip())
            except UnicodeDecodeError:
                lines.append(line.decode("latin-1").strip())
            if is_last.match(line):
                break
    return lines


def replace_header_fields(file: Path, is_last: re.Pattern[bytes], removed: str, added: Sequence[str]) -> None:
    """In a header that ITK wrote, replace the lines that start with the pattern `removed` by the lines `added`."""
    lines = read_header_lines(file, is_last)
    data = file.read_bytes()[sum(len(line.encode()) + 1 for line in lines) :]
    index = next(index for index, line in enumerate(lines) if re.match(removed, line))
    lines[index:] = [*added, *(line for line in lines[index:] if not re.match(removed, line))]
    file.write_bytes("".join(f"{line}\n" for line in lines).encode() + data)


def expand_file_pattern(value: str, slice_count: int) -> Iterable[str]:
    """Expand "slice%03d.raw FIRST LAST STEP" to file names. Any other `value` is one name."""
    if not (match := FILE_PATTERN.fullmatch(value)):
        return [value]
    first, *rest = map(int, match[2].split())
    last = rest[0] if rest else first + slice_count - 1
    step = rest[1] if len(rest) > 1 else max((last - first) // slice_count, 1)
    return (match[1] % number for number in range(first, last + (1 if step > 0 else -1), step))


@contextmanager
def _report_unsupported(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if UNSUPPORTED_FEATURE.search(cause := describe_cause(error)):
            raise UserError(f"{name} uses a variant of its format that ITK does not support: {cause}") from None
        raise


class ItkScan(Scan):
    itk_affine: np.ndarray
    image_io: str  # named, because ITK would otherwise select it by the extension

    def __init__(self, file: Path, name: str, extension: str) -> None:
        self.file, self.name, self.mask_extension = file, name, extension
        self.reader = reader = sitk.ImageFileReader()
        reader.SetImageIO(self.image_io)
        reader.SetFileName(str(file))
        with _report_unsupported(name):
            reader.ReadImageInformation()
        size, self.axis_count = reader.GetSize(), min(reader.GetDimension(), 3)
        if len(size) < 2:
            raise UserError(f"{name} has the shape {size}, which is not an image.")
        axes, self.direction = slice(self.axis_count), np.eye(3)
        self.direction[axes, axes] = np.reshape(reader.GetDirection(), (len(size), -1))[axes, axes]
        spacing, origin = (*reader.GetSpacing(), 1.0)[:3], (*reader.GetOrigin(), 0.0)[:3]
        self.itk_affine = from_matvec(LPS_TO_RAS @ self.direction * spacing, LPS_TO_RAS @ origin)
        grid = Grid((*size, 1)[2::-1], tuple(map(abs, spacing[::-1])), is_2d=self.axis_count == 2)
        super().__init__(name, self._apply_header(grid), math.prod(size[3:]) * reader.GetNumberOfComponents())

    def _apply_header(self, grid: Grid) -> Grid:
        """Add the orientation and unit that the header states. ITK reports LPS whether or not it states one."""
        return grid

    def _read(self) -> np.ndarray:
        with _report_unsupported(self.name):
            image = self.reader.Execute()
        voxels = sitk.GetArrayFromImage(image)
        if voxels.ndim > image.GetDimension():
            voxels = np.moveaxis(voxels, -1, 0)
        return voxels.reshape(-1, *(*image.GetSize(), 1)[2::-1])

    def _edit_mask_header(self, file: Path) -> None:
        """Make the header that ITK wrote state what the scan's does, and no more."""

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        image, axes = sitk.GetImageFromArray(mask[0] if self.grid.is_2d else mask), slice(self.axis_count)
        spacing = np.array(self.reader.GetSpacing()[axes])
        image.SetSpacing(np.abs(spacing).tolist())
        image.SetOrigin(self.reader.GetOrigin()[axes])
        image.SetDirection((self.direction[axes, axes] * np.sign(spacing)).ravel().tolist())
        with writing(file.name):
            sitk.WriteImage(image, str(file), useCompression=True)
            type(self)(file, file.name, self.mask_extension).read()
        self._edit_mask_header(file)


class GiplScan(ItkScan):
    """A GIPL file, from which ITK reads no orientation."""

    image_io = "GiplImageIO"

    def _read(self) -> np.ndarray:
        voxels = super()._read()
        if self.file.stat().st_size < GIPL_HEADER_BYTES + voxels.nbytes:
            raise UserError(f"{self.name} is truncated.")  # ITK would pad it
        return voxels
