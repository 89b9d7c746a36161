"""RTSTRUCT: regions of interest as planar contours (PS3.3 C.8.8.6)."""

import itertools
from collections.abc import Iterator

import numpy as np
import pydicom

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import get_decimals, hash_value
from nnunetv2_msr.images.formats.dicom.geometry import compute_normal
from nnunetv2_msr.images.formats.dicom.grouping import group_by
from nnunetv2_msr.images.formats.dicom.polygons import fill_polygons
from nnunetv2_msr.images.formats.dicom.segmentation import PARALLEL_COSINE, DicomSegmentation, collect_uids, list_items
from nnunetv2_msr.images.formats.dicom.slabs import Patch, find_nearest, get_lps_affine, merge_depths
from nnunetv2_msr.images.grid import Grid

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
MAX_PLANE_DEVIATION_MM = 0.25


def _fit_normal(contours: list[np.ndarray]) -> np.ndarray:
    """Return the direction in which the vertices vary least within their contours."""
    centered = [vertices - vertices.mean(axis=0) for vertices in contours]
    variances, directions = np.linalg.eigh(sum((vertices.T @ vertices for vertices in centered), np.zeros((3, 3))))
    return directions[:, 0] if variances[1] > 1e-6 else np.array([0.0, 0, 1])


class StructureSetScan(DicomSegmentation):
    may_exceed_target = True  # as the contours of a couch or a margin do

    def _read_closed_contours(self, items: list[pydicom.Dataset], roi_name: str) -> list[np.ndarray] | None:
        """Return None for an ROI of points or open lines, such as an isocenter or a wire: it has no volume."""
        closed, has_open_line = {}, False
        for item in items:
            if not len(vertices := get_decimals(item, "ContourData").reshape(-1, 3)):
                continue
            if item.ContourGeometricType in CLOSED_TYPES or (len(vertices) > 3 and (vertices[0] == vertices[-1]).all()):
                closed[vertices.tobytes()] = vertices  # a repeated contour must not cancel itself
            else:
                has_open_line |= len(vertices) > 2
        if closed and has_open_line:
            raise UserError(f"{self.name} has open and closed contours in the ROI {roi_name}. Close or delete them.")
        return list(closed.values()) if closed or not items else None

    def _read_rois(self, dataset: pydicom.Dataset) -> list[tuple[str, list[np.ndarray]]]:
        rois = []
        for roi in dataset.StructureSetROISequence:
            name = str(roi.get("ROIName") or f"ROI {roi.ROINumber}").strip()
            matches = [item for item in dataset.ROIContourSequence if item.ReferencedROINumber == roi.ROINumber]
            items = [item for match in matches for item in list_items(match, "ContourSequence")]
            if (contours := self._read_closed_contours(items, name)) is not None:
                rois.append((name, contours))
        return rois

    def _read_header(self) -> None:
        dataset = pydicom.dcmread(self.file, force=True)
        # pydicom reads a truncated sequence without an error.
        sequence = dataset.get_item("ROIContourSequence")
        if isinstance(sequence, pydicom.dataelem.RawDataElement) and len(sequence.value or b"") < sequence.length:
            raise EOFError
        rois = self._read_rois(dataset)
        self.segment_names = tuple(name for name, _ in rois)
        contours = [vertices for _, roi_contours in rois for vertices in roi_contours]
        self.normal = _fit_normal(contours)
        if any(np.ptp(vertices @ self.normal) > 2 * MAX_PLANE_DEVIATION_MM for vertices in contours):
            raise UserError(f"{self.name} has contours that do not lie in parallel planes.")
        self.points = np.array([vertices.mean(axis=0) for vertices in contours]).reshape(-1, 3)
        path = ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence")
        images = list_items(dataset, *path, "ContourImageSequence")
        images = images or list_items(dataset, "ROIContourSequence", "ContourSequence", "ContourImageSequence")
        self.patient_hash = hash_value(dataset, "PatientID")
        self.series_uids = collect_uids(list_items(dataset, *path), "SeriesInstanceUID")
        self.instance_uids = collect_uids(images, "ReferencedSOPInstanceUID")
        self.frame_of_reference_uids = collect_uids(dataset.StructureSetROISequence, "ReferencedFrameOfReferenceUID")

    def _choose_plane(self, steps: np.ndarray) -> np.ndarray:
        """Return the two of the target's `steps` that span the contour planes, or else a lattice twice as fine."""
        for pair in itertools.combinations(steps, 2):
            plane = np.array(pair)
            if abs(cosine := compute_normal(plane) @ self.normal) > PARALLEL_COSINE:
                plane -= np.outer(plane @ self.normal, self.normal)
                return plane if cosine > 0 else plane[::-1]
        first = np.linalg.svd(self.normal[None])[2][1]
        return np.array([first, np.cross(self.normal, first)]) * np.linalg.norm(steps, axis=1).min() / 2

    def _read_patches(self, grid: Grid) -> tuple[np.ndarray, Iterator[list[Patch]]]:
        affine = get_lps_affine(grid)
        plane, origin = self._choose_plane(affine[:, :3].T), affine[:, 3]
        to_pixels, depths = np.linalg.pinv(plane), merge_depths(self.points @ self.normal)
        corners = np.array(list(itertools.product(*[(-1, size) for size in grid.shape[::-1]]))) @ affine[:, :3].T
        limits = (corners @ to_pixels).min(axis=0), (corners @ to_pixels).max(axis=0)

        def fill_plane(contours: list[np.ndarray]) -> Patch:
            polygons = [(vertices - origin) @ to_pixels for vertices in contours]
            vertices = np.concatenate(polygons).clip(*limits)
            first, last = np.floor(vertices.min(axis=0)), np.ceil(vertices.max(axis=0))
            column_count, row_count = (last - first + 1).astype(int)
            mask = fill_polygons([polygon - first for polygon in polygons], (row_count, column_count))
            depth = (contours[0].mean(axis=0) - origin) @ self.normal
            return Patch(origin + first @ plane + depth * self.normal, mask)

        def fill_roi(contours: list[np.ndarray]) -> list[Patch]:
            planes = group_by(contours, lambda points: int(find_nearest(depths, points.mean(axis=0) @ self.normal)))
            return list(map(fill_plane, planes))

        # Parsed again, so that the open segmentations of a large data set do not hold their contours.
        return plane, (fill_roi(contours) for _, contours in self._read_rois(pydicom.dcmread(self.file, force=True)))
