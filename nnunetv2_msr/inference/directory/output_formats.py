"""The values of `output_format`, and which scans each of them suits."""

from collections.abc import Collection
from typing import Literal, get_args

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.readers.scans import ReaderScan
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.utils.settings import parse_value

OutputFormat = Literal["nifti", "dicom_seg", "rtstruct", "seg_nrrd"]
DICOM_FORMATS = ("dicom_seg", "rtstruct")
NIFTI_EXTENSIONS = (".nii.gz", ".nii")
SLICER_TABLE, ITKSNAP_TABLE = COLOR_TABLES = ("colors_slicer.ctbl", "colors_itksnap.txt")


def parse_output_formats(value: str | Collection[str] | None) -> tuple[OutputFormat, ...]:
    values = () if value is None else value if isinstance(value, list | tuple | set | frozenset) else [value]
    description = f"`output_format` (one or more of {', '.join(get_args(OutputFormat))})"
    return tuple(sorted({parse_value(one, OutputFormat, description) for one in values}))


def get_mask_extension(scan: Scan, output_formats: Collection[str]) -> str:
    is_converted = "nifti" in output_formats and scan.mask_extension not in NIFTI_EXTENSIONS
    return NIFTI_EXTENSIONS[0] if is_converted else scan.mask_extension


def check_output_format(output_format: str, scan: Scan) -> None:
    """Raise UserError if a mask of `scan` cannot be written in `output_format`."""
    problem = None
    if output_format in DICOM_FORMATS:
        from nnunetv2_msr.images.formats.dicom.series import DicomScan  # pydicom is slow to import

        if not isinstance(scan, DicomScan):
            problem = "is not a DICOM series"
        elif "MOSAIC" in scan.slices[0].header.image_type:
            problem = "is a Siemens mosaic, whose slices have no DICOM images to reference"
    elif output_format == "nifti" and scan.mask_extension in NIFTI_EXTENSIONS:
        return
    elif scan.grid.is_2d:
        problem = "is a 2D image"
    elif isinstance(scan, ReaderScan):
        problem = "is read by the model's custom reader, which gives no position in patient space"
    elif output_format == "seg_nrrd" and scan.grid.affine is None:
        problem = "states no orientation, which a segmentation needs to lie on its scan"
    if problem:
        raise UserError(f"The case cannot be written with `output_format={output_format!r}`: {scan.name} {problem}.")
