"""Writes a binary DICOM-SEG (PS3.3 A.51), with a frame for each segment on each slice that contains it."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds
from skimage.color import rgb2xyz, xyz2lab

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.geometry import compute_slab_edges
from nnunetv2_msr.images.formats.dicom.spacing import is_evenly_spaced
from nnunetv2_msr.images.writers.dicom_series import (
    SOFTWARE_NAME,
    SourceSeries,
    create_item,
    describe_segments,
    save_dataset,
)
from nnunetv2_msr.images.writers.segments import Color, Segment

MAX_PIXEL_DATA_BYTES = 2**32 - 2
TISSUE_CODE = ("85756007", "SCT", "Tissue")  # a label's name implies no more specific code
SOURCE_IMAGE_CODE = ("121322", "DCM", "Source image for image processing operation")
SEGMENTATION_CODE = ("113076", "DCM", "Segmentation")
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
BRADFORD_D65_TO_D50 = ((1.04781, 0.02289, -0.05013), (0.02954, 0.99048, -0.01705), (-0.00923, 0.01504, 0.75213))


def _create_code_sequence(code: tuple[str, str, str]) -> list[Dataset]:
    return [create_item(CodeValue=code[0], CodingSchemeDesignator=code[1], CodeMeaning=code[2])]


def _format_decimals(values: np.ndarray) -> list[str]:
    return [format_number_as_ds(value) for value in (np.round(values, 10) + 0.0).ravel().tolist()]


def _convert_to_cielab(color: Color) -> list[int]:
    """Encode as in PS3.3 C.10.7.1.1, which uses the ICC's white point D50. That of sRGB is D65."""
    lab = xyz2lab(np.dot(BRADFORD_D65_TO_D50, rgb2xyz(np.array(color) / 255)), illuminant="D50")
    return np.rint(np.add(lab, (0, 128, 128)) / (100, 255, 255) * 0xFFFF).astype(int).tolist()


def _create_segment_items(segments: Sequence[Segment], algorithm_type: str) -> list[Dataset]:
    return [
        create_item(
            SegmentNumber=index + 1,
            SegmentLabel=label,
            SegmentDescription=description,
            SegmentAlgorithmType=algorithm_type,
            SegmentAlgorithmName=SOFTWARE_NAME,
            RecommendedDisplayCIELabValue=_convert_to_cielab(segments[index].color),
            SegmentedPropertyCategoryCodeSequence=_create_code_sequence(TISSUE_CODE),
            SegmentedPropertyTypeCodeSequence=_create_code_sequence(TISSUE_CODE),
        )
        for index, (label, description) in enumerate(describe_segments(segments))
    ]


def _write_frames(series: SourceSeries, segments: Sequence[Segment], stream: BinaryIO) -> list[tuple[int, int]]:
    """Write the bits of all frames without padding between them. Return each frame's segment number and slice index."""
    frames, shape, remainder = [], series.slices[0].shape, np.zeros(0, bool)
    for number, segment in enumerate(segments, 1):
        for index, box, mask in series.iterate_masks(segment):
            frames.append((number, index))
            if len(frames) * math.prod(shape) > 8 * MAX_PIXEL_DATA_BYTES:
                raise UserError("The DICOM-SEG would exceed the format's 4 GiB. Pass `output_format='seg_nrrd'`.")
            bits = np.concatenate([remainder, np.zeros(math.prod(shape), bool)])
            bits[len(remainder) :].reshape(shape)[box] = mask
            whole_bytes, remainder = np.split(bits, [len(bits) // 8 * 8])
            stream.write(np.packbits(whole_bytes, bitorder="little").tobytes())
    if not frames:  # the format requires one
        frames, remainder = [(1, 0)], np.zeros(math.prod(shape), bool)
    stream.write(np.packbits(remainder, bitorder="little").tobytes())
    stream.write(bytes(stream.tell() % 2))
    return frames


def _create_measures(series: SourceSeries, thickness: float, *, is_even: bool) -> list[Dataset]:
    spacing = _format_decimals(np.linalg.norm(series.plane, axis=1)[::-1])
    (step,) = _format_decimals(np.array([thickness]))
    return [create_item(PixelSpacing=spacing, SliceThickness=step, SpacingBetweenSlices=step if is_even else None)]


def _create_slice_groups(series: SourceSeries, index: int) -> Dataset:
    position = create_item(ImagePositionPatient=_format_decimals(series.slices[index].position))
    groups = create_item(PlanePositionSequence=[position])
    if series.has_references:
        source = series.create_reference(index)
        source.PurposeOfReferenceCodeSequence = _create_code_sequence(SOURCE_IMAGE_CODE)
        source.SpatialLocationsPreserved = "YES"
        groups.DerivationImageSequence = [
            create_item(SourceImageSequence=[source], DerivationCodeSequence=_create_code_sequence(SEGMENTATION_CODE))
        ]
    return groups


def _create_functional_groups(series: SourceSeries, frames: Sequence[tuple[int, int]]) -> Dataset:
    cosines = _format_decimals(series.plane / np.linalg.norm(series.plane, axis=1, keepdims=True))
    shared = create_item(PlaneOrientationSequence=[create_item(ImageOrientationPatient=cosines)])
    slice_groups = {index: _create_slice_groups(series, index) for index in sorted({index for _, index in frames})}
    thicknesses = np.diff(compute_slab_edges(series.depths))
    if is_evenly_spaced(series.depths):
        shared.PixelMeasuresSequence = _create_measures(series, np.diff(series.depths).mean(), is_even=True)
    else:
        for index, groups in slice_groups.items():
            groups.PixelMeasuresSequence = _create_measures(series, thicknesses[index], is_even=False)
    # A dimension's index values are consecutive from 1, so absent segments and empty slices are not counted.
    segment_ranks, slice_ranks = (np.unique(column, return_inverse=True)[1] + 1 for column in np.array(frames).T)
    per_frame = []
    for (number, index), *ranks in zip(frames, segment_ranks.tolist(), slice_ranks.tolist(), strict=True):
        groups = create_item(
            FrameContentSequence=[create_item(DimensionIndexValues=ranks)],
            SegmentIdentificationSequence=[create_item(ReferencedSegmentNumber=number)],
        )
        groups.update(slice_groups[index])
        per_frame.append(groups)
    organization = {"DimensionOrganizationUID": uid.generate_uid(prefix=None)}
    return create_item(
        NumberOfFrames=len(frames),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=per_frame,
        DimensionOrganizationSequence=[create_item(**organization)],
        DimensionIndexSequence=[
            create_item(DimensionIndexPointer=Tag(attribute), FunctionalGroupPointer=Tag(group), **organization)
            for attribute, group in DIMENSIONS.items()
        ],
    )


def _describe_compression(series: SourceSeries) -> dict[str, str | None]:
    """An image that is derived from lossy ones must say so (PS3.3 C.8.20.2.2)."""
    keywords = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
    if series.get_text(keywords[0]) != "01":
        return {keywords[0]: "00"}
    return {keyword: series.get_text(keyword) or None for keyword in keywords}


def write_dicom_seg(series: SourceSeries, segments: Sequence[Segment], algorithm_type: str, file: Path) -> None:
    dataset = series.create_dataset(uid.SegmentationStorage, "SEG", segments)
    values = [value for segment in segments for value in set(segment.values)]
    dataset.update(
        create_item(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel="SEGMENTATION",
            ContentDescription="",
            ContentCreatorName="",
            SegmentationType="BINARY",
            SegmentsOverlap="NO" if len(set(values)) == len(values) else "UNDEFINED",
            SegmentSequence=_create_segment_items(segments, algorithm_type),
            **_describe_compression(series),
            PhotometricInterpretation="MONOCHROME2",
            SamplesPerPixel=1,
            Rows=series.slices[0].shape[0],
            Columns=series.slices[0].shape[1],
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            PixelRepresentation=0,
        )
    )
    with tempfile.TemporaryFile(dir=file.parent) as stream:  # the frames of many segments are larger than the scan
        dataset.update(_create_functional_groups(series, _write_frames(series, segments, stream)))
        if series.has_references:
            instances = series.create_instance_references()
            dataset.ReferencedSeriesSequence = [
                create_item(SeriesInstanceUID=series.series_uid, ReferencedInstanceSequence=instances)
            ]
        stream.seek(0)
        dataset.add_new("PixelData", "OB", stream)
        save_dataset(dataset, uid.ExplicitVRLittleEndian, file)
