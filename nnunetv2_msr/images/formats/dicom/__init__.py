"""DICOM series, DICOM-SEG and RTSTRUCT. Tag values that may identify a patient reach no name, message or output."""

from nnunetv2_msr.images.formats.dicom.discovery import find_dicom_segmentations, find_dicom_sources
from nnunetv2_msr.images.formats.dicom.references import match_dicom_segmentations
from nnunetv2_msr.images.formats.dicom.segmentation import DicomSegmentation

__all__ = ["DicomSegmentation", "find_dicom_segmentations", "find_dicom_sources", "match_dicom_segmentations"]
