"""Writes an RT Structure Set (PS3.3 A.19), with an ROI for each segment."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from nnunetv2_msr.images.writers.contours import trace_contours
from nnunetv2_msr.images.writers.dicom_series import SourceSeries, create_item, describe_segments, save_dataset
from nnunetv2_msr.images.writers.segments import Segment

STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which structure sets reference a study


def _create_contour(points: np.ndarray, references: list[Dataset] | None) -> Dataset:
    contour = create_item(
        ContourImageSequence=references, ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    # Implicit VR stores only the bytes. As a decimal string, pydicom would hold an object for each coordinate.
    text = "\\".join([f"{value:.8g}" for value in points.ravel().tolist()])
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _create_contours(series: SourceSeries, segment: Segment) -> list[Dataset]:
    contours = []
    for index, (rows, columns), mask in series.iterate_masks(segment):
        references = [series.create_reference(index)] if series.has_references else None
        origin = series.slices[index].position + (columns.start, rows.start) @ series.plane
        contours += [_create_contour(origin + polygon @ series.plane, references) for polygon in trace_contours(mask)]
    return contours


def _create_frame_reference(series: SourceSeries) -> Dataset:
    item = create_item(FrameOfReferenceUID=series.frame_of_reference_uid)
    if series.has_references:
        images = create_item(
            SeriesInstanceUID=series.series_uid, ContourImageSequence=series.create_instance_references()
        )
        item.RTReferencedStudySequence = [
            create_item(
                ReferencedSOPClassUID=STUDY_CLASS,
                ReferencedSOPInstanceUID=series.study_uid,
                RTReferencedSeriesSequence=[images],
            )
        ]
    return item


def write_rtstruct(series: SourceSeries, segments: Sequence[Segment], algorithm_type: str, file: Path) -> None:
    dataset = series.create_dataset(uid.RTStructureSetStorage, "RTSTRUCT", segments)
    rois = [
        create_item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=series.frame_of_reference_uid,
            ROIName=label,
            ROIDescription=description,
            ROIGenerationAlgorithm=algorithm_type,
        )
        for number, (label, description) in enumerate(describe_segments(segments), 1)
    ]
    roi_contours = [
        create_item(
            ReferencedROINumber=number,
            ROIDisplayColor=list(segment.color),
            ContourSequence=_create_contours(series, segment) or None,
        )
        for number, segment in enumerate(segments, 1)
    ]
    observations = [
        create_item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        for number in range(1, len(segments) + 1)
    ]
    dataset.update(
        create_item(
            OperatorsName="",
            StructureSetLabel="nnU-Net",
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_create_frame_reference(series)],
            StructureSetROISequence=rois,
            ROIContourSequence=roi_contours,
            RTROIObservationsSequence=observations,
        )
    )
    save_dataset(dataset, uid.ImplicitVRLittleEndian, file)  # explicit VR would limit a contour to 64 KiB
