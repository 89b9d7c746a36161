"""What DICOM-SEG and RTSTRUCT take from their source series: its slices, its UIDs, and its patient and study tags.

No value is validated, because pydicom would quote an invalid one in a warning.
"""

import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config, uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import PN_DELIMS, TEXT_VR_DELIMS
from scipy import ndimage

from nnunetv2_msr.images.formats.dicom.datasets import parse_dicom, read_until_pixels
from nnunetv2_msr.images.formats.dicom.geometry import compute_normal
from nnunetv2_msr.images.formats.dicom.series import DicomScan
from nnunetv2_msr.images.formats.dicom.slabs import get_lps_affine
from nnunetv2_msr.images.writers.segments import Segment, create_unique_names

SOFTWARE_NAME = "nnunetv2_msr"
MAX_LONG_STRING_BYTES, MAX_SHORT_TEXT_BYTES = 64, 1024
# Type 2 attributes are written empty if the source lacks them. The others are then omitted.
REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "PatientAge", "StudyDescription", "DeidentificationMethod")
SERIES_NUMBER_OFFSET = 1000  # viewers sort by the number, and show this series after the acquired ones
Box = tuple[slice, slice]


def create_item(**values: Any) -> Dataset:
    """Return a data set of the `values` that are not None."""
    item = Dataset()
    for keyword, value in values.items():
        if value is not None:
            item.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return item


def describe_segments(segments: Sequence[Segment]) -> list[tuple[str, str | None]]:
    """Return each segment's name as a Long String and, if that had to change it, the name as a Short Text."""
    labels = create_unique_names([segment.name.replace("\\", "/") for segment in segments], MAX_LONG_STRING_BYTES)
    return [
        (label, None if label == one.name else one.name.encode()[:MAX_SHORT_TEXT_BYTES].decode(errors="ignore"))
        for label, one in zip(labels, segments, strict=True)
    ]


def _get_bytes(dataset: Dataset, keyword: str) -> bytes:
    value = element.value if (element := dataset.get_item(keyword)) is not None else None
    return value.rstrip(b" \0") if isinstance(value, bytes) else b""


class SourceSeries:
    """A series with a mask on its stored slices. `scan_checksum` determines the UIDs that an anonymizer removed."""

    def __init__(self, scan: DicomScan, scan_checksum: str, mask: np.ndarray) -> None:
        self.slices, self._planes = scan.slices, scan.extract_stored_slices(mask)
        self._boxes = [ndimage.find_objects(plane) for plane in self._planes]  # by slice, then by label value - 1
        self.plane = get_lps_affine(scan.grid)[:, :2].T
        self.depths = np.array([image.position for image in self.slices]) @ compute_normal(self.plane)
        first, self._name = self.slices[0].header, f"The DICOM file {self.slices[0].header.file.name} in {scan.name}"
        with parse_dicom(self._name):
            self._dataset = read_until_pixels(first.file)[0]

        def derive_uid(keyword: str) -> str:
            return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, keyword + scan_checksum).int}"

        self.series_uid = first.series_uid
        self.study_uid = self.get_text("StudyInstanceUID") or derive_uid("StudyInstanceUID")
        self.frame_of_reference_uid = first.frame_of_reference_uid or derive_uid("FrameOfReferenceUID")
        headers = {image.header for image in self.slices}
        instance_uids = {header.instance_uid for header in headers if header.instance_uid and header.sop_class}
        # A viewer would put the frames on the wrong images if their UIDs were equal.
        self.has_references = bool(self.series_uid) and len(instance_uids) == len(headers)

    def get_text(self, keyword: str) -> str:
        """Return an attribute of the first slice whose value representation allows only ASCII."""
        return _get_bytes(self._dataset, keyword).decode("latin-1")

    def iterate_masks(self, segment: Segment) -> Iterator[tuple[int, Box, np.ndarray]]:
        """Yield the index of each slice that contains `segment`, its bounding box there, and its mask in that box."""
        for index, (plane, boxes) in enumerate(zip(self._planes, self._boxes, strict=True)):
            if found := [box for value in segment.values if 0 < value <= len(boxes) and (box := boxes[value - 1])]:
                rows, columns = (
                    slice(min(span.start for span in spans), max(span.stop for span in spans))
                    for spans in zip(*found, strict=True)
                )
                pixels = plane[rows, columns]
                yield index, (rows, columns), np.logical_or.reduce([pixels == value for value in segment.values])

    def create_reference(self, index: int, *, with_frame: bool = True) -> Dataset:
        """Return the item that references the slice at `index`. It requires `has_references`."""
        image = self.slices[index]
        return create_item(
            ReferencedSOPClassUID=image.header.sop_class,
            ReferencedSOPInstanceUID=image.header.instance_uid,
            ReferencedFrameNumber=image.frame_index + 1 if with_frame and len(image.header.slices) > 1 else None,
        )

    def create_instance_references(self) -> list[Dataset]:
        indices = {image.header: index for index, image in enumerate(self.slices)}
        return [self.create_reference(index, with_frame=False) for index in indices.values()]

    def _copy_patient_and_study(self, needs_utf8: bool) -> Dataset:
        """Copy the bytes with their character set or, if `needs_utf8`, convert them."""
        values: dict[str, Any] = {key: _get_bytes(self._dataset, key) for key in REQUIRED_KEYWORDS + OPTIONAL_KEYWORDS}
        values = {keyword: value for keyword, value in values.items() if value or keyword in REQUIRED_KEYWORDS}
        with parse_dicom(self._name):
            character_set = self._dataset.get("SpecificCharacterSet") or None
            for keyword, value in values.items():
                if dictionary_VR(keyword) not in ("PN", "LO", "SH"):
                    values[keyword] = self.get_text(keyword)
                elif needs_utf8:
                    delimiters = PN_DELIMS if dictionary_VR(keyword) == "PN" else TEXT_VR_DELIMS
                    values[keyword] = decode_bytes(value, convert_encodings(character_set), delimiters).encode()
        if "DeidentificationMethod" in values:  # without it, the flag is invalid
            values["PatientIdentityRemoved"] = self.get_text("PatientIdentityRemoved") or None
        return create_item(SpecificCharacterSet="ISO_IR 192" if needs_utf8 else character_set, **values)

    def create_dataset(self, sop_class: str, modality: str, segments: Sequence[Segment]) -> Dataset:
        """Return the modules that both objects share, for a new series in the source's study."""
        dataset, now = self._copy_patient_and_study(not all(one.name.isascii() for one in segments)), datetime.now()
        dataset.update(
            create_item(
                SOPClassUID=sop_class,
                SOPInstanceUID=uid.generate_uid(prefix=None),
                InstanceCreationDate=now.strftime("%Y%m%d"),
                InstanceCreationTime=now.strftime("%H%M%S"),
                InstanceNumber=1,
                StudyInstanceUID=self.study_uid,
                FrameOfReferenceUID=self.frame_of_reference_uid,
                Modality=modality,
                SeriesInstanceUID=uid.generate_uid(prefix=None),
                SeriesNumber=SERIES_NUMBER_OFFSET + self.slices[0].header.series_number % 10**9,
                SeriesDescription="nnU-Net segmentation",
                Manufacturer=SOFTWARE_NAME,
                ManufacturerModelName=SOFTWARE_NAME,
                DeviceSerialNumber="0",
                SoftwareVersions=version(SOFTWARE_NAME),
            )
        )
        return dataset


def save_dataset(dataset: Dataset, transfer_syntax: uid.UID, file: Path) -> None:
    dataset.file_meta = FileMetaDataset(create_item(TransferSyntaxUID=transfer_syntax))
    dataset.save_as(file, enforce_file_format=True)
