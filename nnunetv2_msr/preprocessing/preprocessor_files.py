"""Input files for a custom preprocessor whose `run_case` reads a case itself."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.formats.raster import RASTER_EXTENSIONS, TIFF_EXTENSIONS
from nnunetv2_msr.utils.files import write_json

if TYPE_CHECKING:
    from nnunetv2.imageio.base_reader_writer import BaseReaderWriter


@dataclass(frozen=True)
class CaseOrigin:
    files: Sequence[Path]  # empty for an array
    orientation: str | None  # of the voxels, after reorientation for the model


def _write_channel(channel: np.ndarray, spacing: Sequence[float], orientation: str | None, file: Path) -> None:
    import SimpleITK as sitk

    is_raster = file.suffix in RASTER_EXTENSIONS
    if is_raster and np.array_equal(integers := channel.astype(np.min_scalar_type(int(channel.max()))), channel):
        channel = integers
    image = sitk.GetImageFromArray(channel[0] if len(channel) == 1 and orientation is None else channel)
    image.SetSpacing([float(step) for step in spacing[::-1]][: image.GetDimension()])
    if orientation:
        image.SetDirection(sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(orientation))
    sitk.WriteImage(image, str(file))


def _read_properties(
    reader: "BaseReaderWriter", files: list[str], voxels: np.ndarray, spacing: Sequence[float]
) -> dict[str, Any] | None:
    """Return the reader's properties if it returns `voxels` and `spacing` for `files`, and otherwise None."""
    with suppress(UserError), reading(files[0]):
        read_voxels, properties = reader.read_images(files)
        is_raster = files[0].lower().endswith(RASTER_EXTENSIONS) and voxels.shape[1] == 1
        if np.array_equal(read_voxels, voxels) and (
            is_raster or np.allclose(properties["spacing"], spacing, rtol=1e-4)
        ):
            return properties
    return None


@contextmanager
def provide_case_files(
    reader: "BaseReaderWriter",
    extension: str,
    origin: CaseOrigin,
    voxels: np.ndarray,
    spacing: Sequence[float],
    previous_mask: np.ndarray | None,
) -> Iterator[tuple[list[str], str | None]]:
    """Yield the files for `run_case`: the originals if `reader` returns `voxels` for them, and otherwise copies."""
    with tempfile.TemporaryDirectory() as directory:
        files = [str(file) for file in origin.files]
        properties = _read_properties(reader, files, voxels, spacing) if files else None
        if properties is None:
            files = [str(Path(directory, f"case_{index:04}{extension}")) for index in range(len(voxels))]
            with suppress(RuntimeError):  # ITK cannot write the format, which the check below reports
                for channel, file in zip(voxels, files, strict=True):
                    _write_channel(channel, spacing, origin.orientation, Path(file))
            if extension in TIFF_EXTENSIONS:
                write_json(Path(directory, "case.json"), {"spacing": list(map(float, spacing))})
            properties = _read_properties(reader, files, voxels, spacing)
        if properties is None:
            raise UserError(
                f"This model's preprocessor reads files with {type(reader).__name__}, and the scan could not be "
                f"converted for it in {Path(directory).parent}. Supply it in the training format, {extension}."
            )
        previous_file = None
        if previous_mask is not None:
            reader.write_seg(previous_mask, previous_file := str(Path(directory, f"case{extension}")), properties)
        yield files, previous_file
