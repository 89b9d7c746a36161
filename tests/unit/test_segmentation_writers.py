"""DICOM-SEG, RTSTRUCT and .seg.nrrd, as independent readers and our own read them back."""

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage.draw import polygon2mask

import dicoms
from dicoms import SERIES_GEOMETRIES
from mask_files import open_only_scan
from nnunetv2_msr.images.formats.dicom import find_dicom_segmentations
from nnunetv2_msr.images.formats.registry import open_volume
from nnunetv2_msr.images.writers.color_tables import format_itksnap_table, format_slicer_table
from nnunetv2_msr.images.writers.contours import trace_contours
from nnunetv2_msr.images.writers.dicom_seg import write_dicom_seg
from nnunetv2_msr.images.writers.dicom_series import SourceSeries
from nnunetv2_msr.images.writers.rtstruct import write_rtstruct
from nnunetv2_msr.images.writers.seg_nrrd import write_seg_nrrd
from nnunetv2_msr.images.writers.segments import create_segments
from segmentation_files import find_conformance_errors, read_rtstruct, read_seg

LABELS = np.random.default_rng(0).choice(3, (10, 7, 9), p=(0.25, 0.65, 0.1)).astype(np.uint8)  # frames of 63 bits
LABELS[4] = 0
NAMES = {"background": 0, "liver": 1, "absent": 3, "tumor": 2}
REGIONS = {"background": 0, "whole": [1, 2], "rim": [1], "core": [2], "ignore": 3}
TAGS = {"StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4", "PixelSpacing": [6, 5]}
TAGS |= {"PatientID": "7", "SeriesDescription": "scan"}


def write_series(directory, **options):
    """The voxels are LABELS, so the scan is its own mask."""
    return list(map(pydicom.dcmread, dicoms.write_series(LABELS.astype(int), directory / "scan", **TAGS | options)))


def write_files(directory, labels=NAMES, mask=None):
    scan, segments = open_only_scan(directory / "scan"), create_segments(labels, None)
    mask = scan.read()[0].astype(np.uint8) if mask is None else mask
    files = directory / "seg.dcm", directory / "rtstruct.dcm"
    for write, file in zip((write_dicom_seg, write_rtstruct), files, strict=True):
        write(SourceSeries(scan, "checksum", mask), segments, "AUTOMATIC", file)
    return files


def assert_segments_equal(masks, expected, labels=NAMES):
    assert list(masks) == [name for name in labels if name not in ("background", "ignore")]
    for name, mask in masks.items():
        assert np.array_equal(mask, np.isin(expected, labels[name])), name


def assert_own_reader_agrees(files, directory, labels=NAMES):
    scan = open_only_scan(directory / "scan")
    for source in find_dicom_segmentations(files, directory):
        assert_segments_equal(dict(source.open().read_segments(scan)), scan.read()[0], labels)


def assert_conformance(files):
    assert list(map(find_conformance_errors, files)) == [[], []]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(array_shapes(min_dims=2, max_dims=2, max_side=14), st.floats(0.3, 0.95), st.integers(0, 2**32))
def test_contours_have_the_pixels_and_the_area_of_the_mask(shape, density, seed):
    mask = np.random.default_rng(seed).random(shape) < density
    contours = trace_contours(mask)
    assert len(contours) == ndimage.label(mask)[1]
    assert np.array_equal(sum((polygon2mask(shape, one[:, ::-1]) for one in contours), np.zeros(shape)), mask)
    assert sum(x @ np.roll(y, -1) - y @ np.roll(x, -1) for x, y in map(np.transpose, contours)) == 2 * mask.sum()


@pytest.mark.parametrize(("geometry", "labels"), [*((name, NAMES) for name in SERIES_GEOMETRIES), ("axial", REGIONS)])
def test_dicom_files_lie_on_the_stored_slices(tmp_path, geometry, labels):
    images = write_series(tmp_path, **SERIES_GEOMETRIES[geometry])
    files = write_files(tmp_path, labels)
    assert_segments_equal(read_seg(files[0], images), LABELS, labels)
    assert_segments_equal(read_rtstruct(files[1], images), LABELS, labels)
    assert_own_reader_agrees(files, tmp_path, labels)
    assert_conformance(files)


def test_frames_of_a_multi_frame_series_are_referenced_by_number(tmp_path):
    source = pydicom.dcmread(dicoms.write_enhanced(LABELS.astype(int), tmp_path / "scan/a.dcm", PatientID="7"))
    files = write_files(tmp_path)
    pixels = highdicom.seg.segread(files[0]).get_pixels_by_source_frame(
        source.SOPInstanceUID, list(range(1, 11)), assert_missing_frames_are_empty=True
    )
    assert np.array_equal(pixels @ [1, 3, 2], LABELS[::-1])
    for contour in pydicom.dcmread(files[1]).ROIContourSequence[0].ContourSequence:
        assert contour.ContourData[2] == 8 * (10 - contour.ContourImageSequence[0].ReferencedFrameNumber)
    assert_own_reader_agrees(files, tmp_path)
    assert_conformance(files)


def test_empty_mask_lists_its_segments(tmp_path):
    images = write_series(tmp_path)
    files = write_files(tmp_path, mask=0 * LABELS)
    assert_segments_equal(read_seg(files[0], images), 0 * LABELS)
    assert_segments_equal(read_rtstruct(files[1], images), 0 * LABELS)
    assert_conformance(files)


@pytest.mark.parametrize("instance_uid", ["", "1.5"])
def test_series_without_usable_uids_is_placed_by_position(tmp_path, instance_uid):
    for image in write_series(tmp_path, StudyInstanceUID=None, FrameOfReferenceUID=None):
        del image.PatientName, image.PatientID
        image.SOPInstanceUID = instance_uid
        image.save_as(image.filename)
    files = write_files(tmp_path)
    seg, rtstruct = map(pydicom.dcmread, files)
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == (rtstruct.StudyInstanceUID, rtstruct.FrameOfReferenceUID)
    assert not any(one.keyword == "ReferencedSOPInstanceUID" for one in (*seg.iterall(), *rtstruct.iterall()))
    assert_own_reader_agrees(files, tmp_path)
    assert_conformance(files)


def test_lossy_compression_and_deidentification_are_recorded(tmp_path):
    tags = {"LossyImageCompression": "01", "LossyImageCompressionRatio": "9.5"}
    tags |= {"LossyImageCompressionMethod": "ISO_10918_1", "PatientIdentityRemoved": "YES"}
    write_series(tmp_path, **tags, DeidentificationMethod=["first", "second"])
    files = write_files(tmp_path)
    seg = pydicom.dcmread(files[0])
    assert {keyword: str(seg[keyword].value) for keyword in tags} == tags
    assert seg.DeidentificationMethod == ["first", "second"]
    assert_conformance(files)


@pytest.mark.parametrize("label", ["liver", "肝臓"])
@pytest.mark.parametrize(
    ("character_set", "name"),
    [("ISO_IR 100", "Müller^Zoë"), ("ISO_IR 144", "Иванов^Иван"), (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎")],
)
def test_patient_name_and_label_keep_their_characters(tmp_path, character_set, name, label):
    write_series(tmp_path, SpecificCharacterSet=character_set, PatientName=name, StudyDate="20240229")
    seg, rtstruct = map(pydicom.dcmread, write_files(tmp_path, {"background": 0, label: 1}))
    assert seg.PatientName == rtstruct.PatientName == name
    assert seg.StudyDate == rtstruct.StudyDate == "20240229"
    assert seg.SegmentSequence[0].SegmentLabel == rtstruct.StructureSetROISequence[0].ROIName == label


def test_names_that_dicom_cannot_hold_are_shortened_and_stay_distinct(tmp_path):
    names = ["a\\b", "a/b", "x\ny", "x y", "é" * 40 + "1", "é" * 40 + "2", " "]
    expected = ["a/b", "a/b_2", "x y", "x y_2", "é" * 32, "é" * 31 + "_2", "_2"]
    write_series(tmp_path)
    files = write_files(tmp_path, {name: value for value, name in enumerate(names, 1)})
    seg, rtstruct = map(pydicom.dcmread, files)
    assert [item.SegmentLabel for item in seg.SegmentSequence] == expected
    assert [item.ROIName for item in rtstruct.StructureSetROISequence] == expected
    assert [seg.SegmentSequence[index].SegmentDescription for index in (0, 4)] == [names[0], names[4]]
    assert_conformance(files)


def test_every_format_has_the_same_colors(tmp_path):
    write_series(tmp_path)
    seg, rtstruct = map(pydicom.dcmread, write_files(tmp_path))
    colors = [tuple(item.ROIDisplayColor) for item in rtstruct.ROIContourSequence]
    assert colors == [(31, 119, 180), (44, 160, 44), (255, 127, 14)]
    labs = [
        highdicom.color.CIELabColor.from_dicom_value(one.RecommendedDisplayCIELabValue) for one in seg.SegmentSequence
    ]
    assert np.allclose([lab.to_rgb() for lab in labs], colors, atol=1)
    labels = {"background": 0, 'left "lobe"\n1': 1, "tumor": 2}
    assert format_slicer_table(labels, (0, 200, 9)).decode().splitlines()[2:] == [
        "9 tumor 255 127 14 255",
        '200 left_"lobe"_1 31 119 180 255',
    ]
    assert format_itksnap_table(labels, (0, 200, 9)).decode().splitlines()[3:] == [
        '9 255 127 14 1 1 1 "tumor"',
        "200 31 119 180 1 1 1 \"left 'lobe' 1\"",
    ]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    mask=arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=5), elements=st.integers(0, 2)),
    seed=st.integers(0, 100),
    labels=st.sampled_from([NAMES, REGIONS, {"a\\n: é:=b": 1, "#": 2}]),
    source_values=st.sampled_from([None, (0, 300, 7, 9)]),
)
def test_seg_nrrd_lies_on_its_scan(tmp_path_factory, mask, seed, labels, source_values):
    directory = tmp_path_factory.mktemp("slicer")
    steps = Rotation.random(rng=seed).as_matrix() * [2, (-1) ** seed * 3, 4]
    nibabel.Nifti1Image(mask.T, nibabel.affines.from_matvec(steps, [5, -6, 7])).to_filename(directory / "a.nii")
    scan, file = open_volume(directory / "a.nii", "a", ".nii"), directory / "a.seg.nrrd"
    write_seg_nrrd(mask, scan.grid, create_segments(labels, source_values), file)
    assert_segments_equal(dict(open_volume(file, "a", ".nrrd").read_segments(scan)), mask, labels)
    image, reference = sitk.ReadImage(file), sitk.ReadImage(directory / "a.nii")
    assert image.IsSameImageGeometryAs(reference, 1e-4, 1e-4)
    assert image.GetNumberOfComponentsPerPixel() == (2 if labels is REGIONS else 1)
    if labels is not REGIONS:
        assert np.array_equal(sitk.GetArrayFromImage(image), np.take(source_values or range(3), mask))


def test_real_series_reads_back_in_patient_space(shared, tmp_path):
    examples = shared / "data/ct_examples"
    (tmp_path / "scan").symlink_to(examples / "example_ct_dicom")
    reference = sitk.ReadImage(examples / "example_seg_dicom.nii.gz")
    values, mask = np.unique(sitk.GetArrayFromImage(sitk.DICOMOrient(reference, "LPS")), return_inverse=True)
    mask = np.where(mask < 5, mask, 0).astype(np.uint8)  # highdicom returns an array for each segment
    mask[10, 300:303, 20:23], mask[10, 301, 21], mask[0, 0, 0] = 1, 0, 2  # a hole and a single voxel
    labels = {f"structure {value}": index for index, value in enumerate(values[1:5], 1)}
    files = write_files(tmp_path, labels, mask)
    images = sorted(map(pydicom.dcmread, (tmp_path / "scan").iterdir()), key=lambda one: one.ImagePositionPatient[2])
    assert np.allclose(sitk.DICOMOrient(reference, "LPS").GetOrigin(), images[0].ImagePositionPatient, atol=1e-3)
    assert_segments_equal(read_seg(files[0], images), mask, labels)
    assert_segments_equal(read_rtstruct(files[1], images), mask, labels)
    assert_conformance(files)
