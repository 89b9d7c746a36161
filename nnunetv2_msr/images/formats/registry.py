"""Selects the reader for a file by its content. The extension only decides which files are opened."""

from pathlib import Path

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.formats.itk import GiplScan
from nnunetv2_msr.images.formats.metaimage import MetaImageScan
from nnunetv2_msr.images.formats.nifti import NiftiScan
from nnunetv2_msr.images.formats.raster import PILLOW_CLASSES, TIFF_EXTENSIONS, PillowScan
from nnunetv2_msr.images.formats.signatures import detect_format
from nnunetv2_msr.images.formats.slicer import SlicerScan
from nnunetv2_msr.images.formats.tiff import TiffScan
from nnunetv2_msr.images.scans import Scan

# The first extension is that of the mask if the scan has another format's.
VOLUME_FORMATS = {
    "NIfTI": (NiftiScan, (".nii.gz", ".nii", ".hdr")),
    "NRRD": (SlicerScan, (".nrrd", ".nhdr")),
    "MetaImage": (MetaImageScan, (".mha", ".mhd")),
    "GIPL": (GiplScan, (".gipl",)),
}
FORMAT_BY_EXTENSION = {extension: name for name, (_, extensions) in VOLUME_FORMATS.items() for extension in extensions}
VOLUME_EXTENSIONS = (*FORMAT_BY_EXTENSION, *TIFF_EXTENSIONS)


def _open_scan(file: Path, name: str, extension: str, *, is_mask: bool, expects_volume: bool) -> Scan:
    format_name = detect_format(file, name)
    if format_name is None and FORMAT_BY_EXTENSION.get(extension) in ("MetaImage", "GIPL"):
        format_name = FORMAT_BY_EXTENSION[extension]  # their signatures may be absent from the first bytes
    if format_name in VOLUME_FORMATS:
        scan_class, extensions = VOLUME_FORMATS[format_name]
        return scan_class(file, name, extension if extension in extensions else extensions[0])
    if format_name == "TIFF":
        return TiffScan(file, name, extension, is_mask=is_mask, expects_volume=expects_volume)
    if format_name in PILLOW_CLASSES:
        return PillowScan(file, name, extension, format_name, is_mask=is_mask)
    if format_name is None:
        raise UserError(f"{name} does not start with the header of a supported image format.")
    advice = "Rename it to .dcm" if format_name == "DICOM" else "Extract or convert it, or download it again"
    raise UserError(f"{name} has the extension {extension}, but its content is {format_name}. {advice}.")


def open_volume(file: Path, name: str, extension: str) -> Scan:
    return _open_scan(file, name, extension, is_mask=False, expects_volume=True)


def open_raster(file: Path, name: str, extension: str, *, is_mask: bool = False) -> Scan:
    return _open_scan(file, name, extension, is_mask=is_mask, expects_volume=False)


def is_volume(file: Path) -> bool | None:
    """Return whether `file`, which has one of VOLUME_EXTENSIONS, is 3D.

    Return None for an unreadable or ambiguous TIFF.
    """
    if not file.name.lower().endswith(TIFF_EXTENSIONS):
        return True
    try:
        with reading(file.name):
            if open_volume(file, file.name, ".tif").grid.is_2d:
                return False
            return None if open_raster(file, file.name, ".tif").grid.is_2d else True
    except UserError:
        return None
