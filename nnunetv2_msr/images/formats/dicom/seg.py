"""DICOM-SEG: binary, fractional and label map segmentations (PS3.3 C.8.20)."""

from collections.abc import Iterator

import numpy as np
import pydicom

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import (
    MissingGeometryError,
    get_frame_count,
    get_functional_group,
    get_number,
    hash_value,
    read_plane,
    read_until_pixels,
)
from nnunetv2_msr.images.formats.dicom.geometry import PLANE_TOLERANCE, compute_normal, compute_plane_difference
from nnunetv2_msr.images.formats.dicom.pixels import iterate_frames
from nnunetv2_msr.images.formats.dicom.segmentation import DicomSegmentation, collect_uids, list_items
from nnunetv2_msr.images.formats.dicom.slabs import Patch, crop_patch, merge_depths
from nnunetv2_msr.images.grid import Grid


def _get_segment_name(segment: pydicom.Dataset) -> str:
    meanings = [code.get("CodeMeaning") for code in list_items(segment, "SegmentedPropertyTypeCodeSequence")]
    return str(next(filter(None, [segment.get("SegmentLabel"), *meanings]), f"Segment {segment.SegmentNumber}")).strip()


class SegScan(DicomSegmentation):
    def _read_header(self) -> None:
        dataset, has_pixels = read_until_pixels(self.file)
        if not has_pixels:
            raise EOFError
        frame_indices = range(get_frame_count(dataset))
        self._is_label_map = dataset.SegmentationType == "LABELMAP"
        background = get_number(dataset, "PixelPaddingValue", 0) if self._is_label_map else None
        segments = [segment for segment in dataset.SegmentSequence if segment.SegmentNumber != background]
        self._segment_numbers = [segment.SegmentNumber for segment in segments]
        self._background = background
        self.segment_names = tuple(map(_get_segment_name, segments))
        self._frame_segments = [
            get_functional_group(dataset, index, "SegmentIdentificationSequence").get("ReferencedSegmentNumber")
            for index in frame_indices
        ]
        try:
            planes, self._positions = map(np.array, zip(*(read_plane(dataset, i) for i in frame_indices), strict=True))
        except MissingGeometryError as error:
            raise UserError(f"{self.name} {error}.") from None
        self._plane = planes[0]
        if compute_plane_difference(planes, self._plane) > PLANE_TOLERANCE:
            raise UserError(f"{self.name} has frames that differ in ImageOrientationPatient or PixelSpacing.")
        self.normal = compute_normal(self._plane)
        self.points = self._positions + np.array([dataset.Columns - 1, dataset.Rows - 1]) / 2 @ self._plane
        measures = get_functional_group(dataset, 0, "PixelMeasuresSequence")
        step = abs(get_number(measures, "SpacingBetweenSlices", 0)) or get_number(measures, "SliceThickness", 0)
        self.stated_step = step if step > 0 else np.nan
        series = list_items(dataset, "ReferencedSeriesSequence")
        instances = list_items(dataset, "ReferencedSeriesSequence", "ReferencedInstanceSequence")
        instances += list_items(
            dataset, "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"
        )
        self.patient_hash = hash_value(dataset, "PatientID")
        self.series_uids = collect_uids(series, "SeriesInstanceUID")
        self.instance_uids = collect_uids(instances, "ReferencedSOPInstanceUID")
        self.frame_of_reference_uids = collect_uids([dataset], "FrameOfReferenceUID")

    def _iterate_frame_masks(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield the frame index, the segment number and the mask."""
        dataset = pydicom.dcmread(self.file, force=True)
        is_fractional = dataset.SegmentationType == "FRACTIONAL"
        threshold = get_number(dataset, "MaximumFractionalValue", 255) / 2 if is_fractional else 0
        for index, pixels in enumerate(iterate_frames(dataset, self.name)):
            if self._is_label_map:
                for number in np.unique(pixels[pixels != self._background]).tolist():
                    yield index, number, pixels == number
            else:
                yield index, self._frame_segments[index], pixels > threshold

    def _read_patches(self, grid: Grid) -> tuple[np.ndarray, Iterator[list[Patch]]]:
        segments: dict[int, list[Patch]] = {number: [] for number in self._segment_numbers}
        for index, number, mask in self._iterate_frame_masks():
            if number not in segments:
                raise UserError(f"{self.name} has pixels of segment {number}, which its SegmentSequence lacks.")
            if patch := crop_patch(mask, self._positions[index], self._plane):
                segments[number].append(patch)
        for number, patches in segments.items():
            if len(merge_depths(np.array([patch.position @ self.normal for patch in patches]))) < len(patches):
                raise UserError(f"{self.name} has several frames of segment {number} in one plane, such as phases.")
        return self._plane, (segments[number] for number in self._segment_numbers)
