"""DICOM-SEG, as highdicom writes it, and RTSTRUCT, on the grid of a series or of a mask."""

import itertools
import os

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom import uid

import dicoms
from dicoms import OBLIQUE, SERIES_GEOMETRIES
from mask_files import open_only_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.formats.dicom import find_dicom_segmentations, match_dicom_segmentations
from nnunetv2_msr.images.formats.dicom.polygons import fill_polygons
from nnunetv2_msr.images.sources import find_sources

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:highdicom")

LABELS = np.zeros((10, 7, 9), np.uint8)  # 63 pixels, so that binary frames start within a byte
LABELS[1:4, 1:5, 2:5] = LABELS[6:9, 3:7, :2] = 1
LABELS[[2, 3, 4, 5, 6, 9], 4:6, 5:8] = 2
NAMES = ("liver", "tumor")
STUDY_TAGS = {"StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4", "SliceThickness": 8, "PixelSpacing": [6, 5]}
STUDY_TAGS |= dict.fromkeys(
    ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""
)
GEOMETRIES = SERIES_GEOMETRIES | {
    "uneven on one lattice": {
        "positions": [(0, 0, z) for z in (0, 8, 16, 24, 32, 36, 40, 44, 48, 52)],
        "get_tags": lambda z: {"SliceThickness": 8 if z < 5 else 4},
    },
}


def write_images(directory, **options):
    """The voxels are LABELS, so the scan shows where each label belongs on its grid."""
    return list(map(pydicom.dcmread, dicoms.write_series(LABELS.astype(int), directory, **STUDY_TAGS | options)))


def write_seg(images, pixels, file, segmentation_type="BINARY", **options):
    code = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(i, name, code, code, "MANUAL") for i, name in enumerate(NAMES, 1)]
    identity = ("1.6", 1, "1.7", 1, "manufacturer", "model", "1", "1")
    file.parent.mkdir(exist_ok=True)
    highdicom.seg.Segmentation(images, pixels, segmentation_type, segments, *identity, **options).save_as(file)
    return file


def create_rectangle(top, bottom, left, right):
    """The (column, row) vertices around the pixels [top:bottom, left:right]."""
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - 0.5


def write_rtstruct(images, rois, file):
    """`rois` maps a name to its contours, each a slice index, (column, row) vertices and a geometric type."""
    item, contour_items = dicoms.create_item, []
    for number, contours in enumerate(rois.values()):
        contour_items.append(item(ReferencedROINumber=number, ContourSequence=[]))
        for z, vertices, kind in contours:
            plane = np.reshape(images[z].ImageOrientationPatient, (2, 3)) * [[5], [6]]
            points = (np.array(images[z].ImagePositionPatient) + np.array(vertices) @ plane).round(2)
            contour = item(ContourGeometricType=kind, ContourData=points.ravel().tolist())
            contour_items[-1].ContourSequence.append(contour)
    references = [item(ReferencedSOPInstanceUID=image.SOPInstanceUID) for image in images]
    series = item(SeriesInstanceUID=images[0].SeriesInstanceUID, ContourImageSequence=references)
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.7",
        PatientID=images[0].PatientID,
        ReferencedFrameOfReferenceSequence=[
            item(RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])])
        ],
        StructureSetROISequence=[
            item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID="1.4")
            for number, name in enumerate(rois)
        ],
        ROIContourSequence=contour_items[::-1],
    )
    dataset.save_as(file, implicit_vr=True, enforce_file_format=True)
    return file


def write_labels(images, file, kind):
    if kind != "RTSTRUCT":
        return write_seg(images, LABELS, file, kind)
    rois = {name: [] for name in NAMES}
    for value, name in enumerate(NAMES, 1):
        for z in np.flatnonzero((value == LABELS).any(axis=(1, 2))):
            rows, columns = np.nonzero(LABELS[z] == value)
            vertices = create_rectangle(rows[0], rows[-1] + 1, columns[0], columns[-1] + 1)
            rois[name].append((z, vertices, "CLOSED_PLANAR"))
    return write_rtstruct(images, rois, file)


def read_segments(file, target):
    (source,) = find_dicom_segmentations([file], file.parent)
    return dict(source.open().read_segments(target))


def assert_labels(segments, expected):
    assert tuple(segments) == NAMES
    np.testing.assert_array_equal(segments["liver"] + 2 * segments["tumor"], expected)


def save_mask(voxels, affine, file):
    nibabel.Nifti1Image(voxels.T.astype(np.uint8), affine).to_filename(file)
    return open_only_scan(file)


@pytest.mark.parametrize(
    ("kind", "geometry"), [*itertools.product(["BINARY", "RTSTRUCT"], GEOMETRIES), ("LABELMAP", "tilted")]
)
def test_labels_follow_the_series_and_its_predicted_mask(tmp_path, kind, geometry):
    file = write_labels(write_images(tmp_path / "ct", **GEOMETRIES[geometry]), tmp_path / "labels.dcm", kind)
    scan = open_only_scan(tmp_path)
    expected = scan.read()[0].astype(np.uint8)
    assert_labels(read_segments(file, scan), expected)
    scan.write_mask(expected, tmp_path / "mask.nii")
    reoriented = nibabel.load(tmp_path / "mask.nii").as_reoriented([[2, -1], [0, 1], [1, -1]])
    reoriented.to_filename(tmp_path / "reoriented.nii")
    for mask in map(open_only_scan, (tmp_path / "mask.nii", tmp_path / "reoriented.nii")):
        assert_labels(read_segments(file, mask), mask.read()[0])


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_fractional_segments_overlap_and_are_cut_at_one_half(tmp_path, syntax):
    fractions = np.random.default_rng(0).choice([0, 0.4, 0.6, 1], (*LABELS.shape, 2))
    options = {"max_fractional_value": 100, "transfer_syntax_uid": syntax}
    file = write_seg(write_images(tmp_path / "ct"), fractions, tmp_path / "seg", "FRACTIONAL", **options)
    np.testing.assert_array_equal(
        np.stack(list(read_segments(file, open_only_scan(tmp_path)).values()), -1), fractions > 0.5
    )


@pytest.mark.parametrize("kind", ["BINARY", "RTSTRUCT"])
def test_a_finer_target_is_filled_between_the_planes(tmp_path, kind):
    file = write_labels(write_images(tmp_path / "ct"), tmp_path / "labels.dcm", kind)
    expected = np.kron(LABELS, np.ones((3, 3, 3)))
    affine = open_only_scan(tmp_path).grid.affine @ nibabel.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    assert_labels(read_segments(file, save_mask(expected, affine, tmp_path / "fine.nii")), expected)


def test_a_seg_on_its_own_grid(tmp_path):
    images = write_images(tmp_path / "ct")
    labels = np.random.default_rng(0).integers(3, size=(4, 5, 3)).astype(np.uint8)
    affine = nibabel.affines.from_matvec(OBLIQUE @ np.diag([3, 4, 5]), [20.1, 20.2, 40.3])
    volume = highdicom.Volume(labels, affine, "PATIENT", frame_of_reference_uid="1.4")
    scan = open_only_scan(tmp_path)
    to_seg = np.linalg.inv(affine) @ np.diag([-1, -1, 1, 1]) @ scan.grid.affine
    indices = nibabel.affines.apply_affine(to_seg, np.indices(LABELS.shape[::-1]).T).round().astype(int)
    expected = np.pad(labels, 1)[tuple(np.moveaxis((indices + 1).clip(0, np.add(labels.shape, 1)), -1, 0))]
    assert expected.any()
    assert_labels(read_segments(write_seg(images, volume, tmp_path / "seg"), scan), expected)


def test_holes_and_contours_without_a_volume(tmp_path):
    outer, hole, island = create_rectangle(1, 6, 1, 8), create_rectangle(2, 5, 2, 7), create_rectangle(3, 4, 4, 5)
    keyhole = [*outer, outer[0], hole[0], *hole[::-1], outer[0]]
    traced = [[(1, 1), (7, 1), (7, 5), (1, 5)], [(2, 1), (6, 1), (7, 2), (7, 4), (6, 5), (2, 5), (1, 4), (1, 2)]]
    rois = {
        "nested": [(2, vertices, "CLOSED_PLANAR") for vertices in (outer, hole, outer)],
        "keyhole": [(2, keyhole, "CLOSED_PLANAR")],
        "traced": [(2, vertices, "CLOSED_PLANAR") for vertices in traced],
        "xor": [(2, vertices, "CLOSEDPLANAR_XOR") for vertices in (outer, hole, island)],
        "couch": [(7, create_rectangle(6, 30, -20, 30), "CLOSED_PLANAR")],
        "empty": [],
        "isocenter": [(2, [(1, 1)], "POINT")],
        "wire": [(2, outer, "OPEN_PLANAR")],
    }
    images = write_images(tmp_path / "ct")
    expected = {name: np.zeros(LABELS.shape, bool) for name in list(rois)[:6]}
    for name in list(rois)[:4]:
        expected[name][2, 1:6, 1:8], expected[name][2, 2:5, 2:7] = True, False
    expected["xor"][2, 3, 4] = expected["couch"][7, 6] = True
    scan = open_only_scan(tmp_path)
    np.testing.assert_equal(read_segments(write_rtstruct(images, rois, tmp_path / "rs"), scan), expected)
    with pytest.raises(UserError, match="open and closed contours in the ROI gtv"):
        read_segments(write_rtstruct(images, {"gtv": rois["couch"] + rois["wire"]}, tmp_path / "rs"), scan)


@given(st.integers(0, 999))
def test_polygons_are_filled_as_matplotlib_does(seed):
    polygons = np.random.default_rng(seed).uniform(-3, 14, (2, 7, 2))
    centers = np.indices((12, 9)).T.reshape(-1, 2)
    expected = np.logical_xor(*(Polygon(vertices).contains_points(centers) for vertices in polygons))
    np.testing.assert_array_equal(fill_polygons(list(polygons), (9, 12)).ravel(), expected)


@pytest.mark.parametrize("kind", ["BINARY", "RTSTRUCT"])
def test_labels_of_another_scan_and_truncated_labels_fail(tmp_path, kind):
    file = write_labels(write_images(tmp_path / "ct"), tmp_path / "labels.dcm", kind)
    write_images(tmp_path / "other", positions=[(0, 0, 8 * z + 3) for z in range(10)], FrameOfReferenceUID="1.9")
    write_images(tmp_path / "distant", positions=[(0, 0, 8 * z + 800) for z in range(10)])
    write_images(tmp_path / "shorter", positions=[(0, 0, 8 * z - 16) for z in range(10)])
    for name in ("other", "distant", "shorter")[: 3 if kind == "BINARY" else 2]:
        with pytest.raises(UserError, match=f"labels.dcm is not on the grid of {name}"):
            read_segments(file, open_only_scan(tmp_path / name))
    scan = open_only_scan(tmp_path / "ct")
    for removed_byte_count in (20, 100, 300):
        os.truncate(file, file.stat().st_size - removed_byte_count)
        with pytest.raises(UserError, match=r"labels\.dcm is damaged"):
            read_segments(file, scan)


@pytest.mark.parametrize("kind", ["BINARY", "RTSTRUCT"])
def test_the_referenced_series_is_found_although_uids_repeat(tmp_path, kind):
    def write_patient(name, offset, series_uid="1.2", **tags):
        options = {"SeriesInstanceUID": series_uid, "get_tags": lambda z: {"SOPInstanceUID": f"{series_uid}.{z}"}}
        return write_images(tmp_path / name, positions=[(0, 0, 8 * z + offset) for z in range(10)], **options | tags)

    images = write_patient("a/ct", 0)
    write_patient("a/contrast", 0, series_uid="1.8")
    write_patient("b/ct", 0)
    files = [
        write_labels(images, tmp_path / "a/labels", kind),
        write_labels(images, tmp_path / "tie", kind),
        write_labels(write_patient("c/ct", 3), tmp_path / "by_geometry", kind),
        write_labels(write_patient("d/ct", 0, PatientID="d"), tmp_path / "by_patient", kind),
        write_labels(write_patient("e/ct", 5), tmp_path / "e/labels", kind),
        write_labels(write_patient(".hidden", 0, series_uid="1.9"), tmp_path / "a/orphan", kind),
    ]
    (tmp_path / "e/ct/IM7").unlink()
    matches = match_dicom_segmentations(find_dicom_segmentations(files, tmp_path), find_sources(tmp_path)[0])
    # The invalid series in e/ct has no geometry to exclude it by.
    assert ["".join(source.name[0] for source in match) for match in matches] == ["a", "abe", "ce", "d", "e", ""]
