"""Reads the header of one DICOM file, and classifies its content."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import (
    DICOM_EXTENSIONS,
    MissingGeometryError,
    get_frame_count,
    get_functional_group,
    get_image_type,
    get_number,
    get_sop_class,
    has_dicom_signature,
    hash_value,
    is_empty_file,
    parse_dicom,
    read_plane,
    read_until_pixels,
)
from nnunetv2_msr.images.formats.dicom.mosaic import locate_tiles

VOLUME_CLASS_NAMES = ("CT Image", "MR Image", "Positron Emission", "PET Image", "Volume", "3D", "Tomosynthesis Image")
IDENTITY_KEYWORDS = ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber")
SEG_CLASSES = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # the second is Label Map Segmentation
SEG, RTSTRUCT = "DICOM segmentation (SEG)", "DICOM structure set (RTSTRUCT)"
NO_SIGNATURE = "is damaged or not DICOM: it has no DICOM header"


@dataclass(eq=False)
class Header:
    file: Path
    sop_class: str = ""
    series_uid: str = ""
    instance_uid: str = ""
    frame_of_reference_uid: str = ""
    series_number: int = 0
    identity: tuple[int, ...] = (0,) * len(IDENTITY_KEYWORDS)  # hashes, which only separate series with equal UIDs
    image_type: tuple[str, ...] = ()
    shape: tuple[int, int] | None = None
    slices: list["Slice"] = field(default_factory=list)
    skip_reason: str | None = None  # set if the file cannot be part of a scan
    error: str | None = None  # a predicate: why an image has no `slices`
    is_damaged: bool = False
    is_volume: bool = False  # the file alone holds a volume
    has_volume_class: bool = False  # the SOP class is that of a cross-sectional modality
    is_slice: bool = False  # the SOP class and ImageType are those of an acquired cross-section
    is_capture: bool = False  # a screenshot, or a slice that a converter saved as Secondary Capture

    @property
    def patient_hash(self) -> int:
        return self.identity[IDENTITY_KEYWORDS.index("PatientID")]


@dataclass(frozen=True, eq=False)
class Slice:
    header: Header
    frame_index: int
    number: float  # InstanceNumber or InStackPositionNumber; NaN if absent
    shape: tuple[int, int]
    plane: np.ndarray  # the steps along a row and down a column, in LPS mm
    position: np.ndarray
    thickness: float  # NaN if absent
    slope: float
    intercept: float
    tile_origin: tuple[int, int] = (0, 0)  # the first row and column within a mosaic


def _read_slice(dataset: pydicom.Dataset, header: Header, frame_index: int) -> Slice:
    plane, position = read_plane(dataset, frame_index)
    measures = get_functional_group(dataset, frame_index, "PixelMeasuresSequence")
    rescale = get_functional_group(dataset, frame_index, "PixelValueTransformationSequence")
    content = get_functional_group(dataset, frame_index, "FrameContentSequence")
    return Slice(
        header,
        frame_index,
        number=get_number(content, "InstanceNumber" if content is dataset else "InStackPositionNumber"),
        shape=(dataset.Rows, dataset.Columns),
        plane=plane,
        position=position,
        thickness=get_number(measures, "SliceThickness"),
        slope=float(rescale.get("RescaleSlope") or 1),
        intercept=float(rescale.get("RescaleIntercept") or 0),
    )


def _read_slices(dataset: pydicom.Dataset, header: Header) -> list[Slice]:
    frame_count = get_frame_count(dataset)
    if frame_count > max(len(dataset.get("PerFrameFunctionalGroupsSequence") or ()), 1):
        raise MissingGeometryError(f"has {frame_count} frames without an ImagePositionPatient for each")
    slices = [_read_slice(dataset, header, index) for index in range(frame_count)]
    if "MOSAIC" not in header.image_type:
        return slices
    shape, tiles = locate_tiles(dataset)
    return [
        replace(slices[0], number=number, shape=shape, tile_origin=origin, position=position)
        for number, (origin, position) in enumerate(tiles, 1)
    ]


def _find_skip_reason(dataset: pydicom.Dataset, sop_class: uid.UID, image_type: tuple[str, ...]) -> str | None:
    if sop_class in SEG_CLASSES or (dataset.get("Modality") == "SEG" and "Rows" in dataset):
        return SEG
    if sop_class == uid.RTStructureSetStorage:
        return RTSTRUCT
    if "LOCALIZER" in image_type:
        return "DICOM localizer"
    if sop_class == uid.RTDoseStorage or dataset.get("Modality") == "RTDOSE":
        return "DICOM dose distribution (RTDOSE)"
    if "Secondary Capture" in sop_class.name and dataset.get("SamplesPerPixel") == 3:
        return "DICOM color screenshot"
    if sop_class.keyword.endswith("Storage") and not any(name in sop_class.name for name in ("Image", "Map", "Volume")):
        return f"DICOM object that is not an image ({sop_class.name})"
    return None


def _fill_header(header: Header) -> None:
    dataset, has_pixels = read_until_pixels(header.file)
    header.identity = tuple(hash_value(dataset, keyword) for keyword in IDENTITY_KEYWORDS)
    header.sop_class = sop_class = get_sop_class(dataset)
    header.image_type = image_type = get_image_type(dataset)
    # A file that is truncated within a UID may show the class of another object, or no series at all.
    if len(dataset):
        header.skip_reason = _find_skip_reason(dataset, sop_class, image_type)
    if max(map(int, dataset.keys()), default=0) > pydicom.tag.Tag("SeriesInstanceUID"):
        header.series_uid = str(dataset.get("SeriesInstanceUID") or "")
    if header.skip_reason:
        return
    if not (has_pixels and dataset.get("Rows") and dataset.get("Columns")):
        if len(dataset) and sop_class.is_private:
            header.skip_reason = "DICOM object of a private class without an image"
        elif "Secondary Capture" in sop_class.name:
            header.skip_reason = "DICOM screenshot without pixel data"
        else:
            header.error, header.is_damaged = "is damaged: it ends before its pixel data", True
        return
    header.instance_uid = str(dataset.get("SOPInstanceUID") or "")
    header.frame_of_reference_uid = str(dataset.get("FrameOfReferenceUID") or "")
    header.series_number = int(get_number(dataset, "SeriesNumber", 0))
    header.shape = (dataset.Rows, dataset.Columns)
    header.has_volume_class = has_volume_class = any(name in sop_class.name for name in VOLUME_CLASS_NAMES)
    header.is_capture = "Secondary Capture" in sop_class.name or "SCREEN SAVE" in image_type
    header.is_slice = has_volume_class and not (header.is_capture or "SECONDARY" in image_type)
    is_tomographic = has_volume_class or "RECON TOMO" in image_type or "SpacingBetweenSlices" in dataset
    header.is_volume = "MOSAIC" in image_type or (is_tomographic and get_frame_count(dataset) > 1)
    try:
        slices = _read_slices(dataset, header)
    except MissingGeometryError as error:
        header.error = str(error)
        return
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        header.error = "is a color image, and only grayscale series are supported"
    else:
        header.slices = slices


def read_header(file: Path) -> Header | None:
    """Return None for a file that is not DICOM by content or by extension, and not empty."""
    header = Header(file)
    try:
        with parse_dicom("It"):
            if has_dicom_signature(file):
                _fill_header(header)
            elif file.suffix.lower() in DICOM_EXTENSIONS or is_empty_file(file):
                header.error, header.is_damaged = NO_SIGNATURE, True
            else:
                return None
    except UserError as error:
        header.error, header.is_damaged = str(error).removeprefix("It ").removesuffix("."), True
    return header
