"""`predict --output_format`: its files, the scans that it refuses, and the output directory's guarantees."""

import gzip
import json

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import dicoms
from datasets import read_array, read_csv, run_in_process, write_scan
from nnunetv2_msr import Predictor, UserError
from predictions import OPTIONS, SPACING, create_voxels, read_files, read_rows
from segmentation_files import read_rtstruct, read_seg
from shift_models import compute_expected_mask, create_shift_model

VOXELS = create_voxels(0, (8, 16, 16))
VOXELS[..., -1] = -1
EXPECTED = compute_expected_mask(VOXELS)
FORMATS = ["dicom_seg", "rtstruct", "seg_nrrd"]
FILES = ["dicom_seg/a.dcm", "rtstruct/a.dcm", "seg_nrrd/a.seg.nrrd"]
STUDY_UID = "1.2.3.Secret"  # invalid, so that pydicom would quote it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_shift_model(tmp_path_factory.mktemp("model"), "SimpleITKIO", ".nii.gz")


@pytest.fixture(scope="module")
def predictors(model):
    """The second has other settings."""
    return [Predictor(model, **OPTIONS, step_size=step_size) for step_size in (0.5, 1)]


@pytest.fixture
def images(tmp_path):
    with pydicom.config.disable_value_validation():
        tags = {"StudyInstanceUID": STUDY_UID, "AccessionNumber": "Secret" * 4, "FrameOfReferenceUID": "1.4"}
        return list(map(pydicom.dcmread, dicoms.write_series(VOXELS, tmp_path / "scans/a", **tags)))


def run_command(model, directory, *arguments, succeeds=True):
    paths = ("-m", model, "-i", directory / "scans", "-o", directory / "masks")
    options = ("--orientation", "LPS", "--precision", "float32", "-device", "cpu", "--verbose")
    return run_in_process("nnUNetv2_msr", "predict", *paths, *options, *arguments, succeeds=succeeds)


def assert_files_hold(expected, masks, images):
    with pydicom.config.disable_value_validation():
        assert np.array_equal(read_seg(masks / FILES[0], images)["object"], expected)
        assert np.array_equal(read_rtstruct(masks / FILES[1], images)["object"], expected)
    assert np.array_equal(read_array(masks / FILES[2]), expected)


def edit_mask(file, value):
    image = sitk.ReadImage(file)
    image[3:9, 3:9, 2:4] = value
    sitk.WriteImage(image, file)
    return sitk.GetArrayFromImage(image)


def test_patient_tags_reach_only_the_dicom_files(model, images, tmp_path, masks, recwarn, caplog):
    log = run_command(model, tmp_path, "--output_format", "nifti", *FORMATS, "--overlays")
    assert "Secret" not in log + caplog.text + str([str(warning.message) for warning in recwarn])
    contents = read_files(masks)
    contents[masks / "a.nii.gz"] = gzip.decompress(contents[masks / "a.nii.gz"])
    assert {file for file, content in contents.items() if b"Secret" in content} == {masks / name for name in FILES[:2]}
    for name in FILES[:2]:
        with pydicom.config.disable_value_validation():
            dataset = pydicom.dcmread(masks / name)
            assert (dataset.PatientName, dataset.StudyInstanceUID) == (dicoms.PATIENT, STUDY_UID)
    assert_files_hold(EXPECTED, masks, images)
    assert "1 object 31 119 180 255" in (masks / "colors_slicer.ctbl").read_text()
    assert '1 31 119 180 1 1 1 "object"' in (masks / "colors_itksnap.txt").read_text()


@pytest.mark.parametrize("predicted", [".", *FORMATS])
def test_evaluate_reads_the_masks_or_one_format(predict, images, tmp_path, masks, predicted):
    predict(output_format=FORMATS)
    write_scan(EXPECTED, tmp_path / "labels/a.nii.gz", SPACING)
    (tmp_path / "labels/dataset.json").write_bytes((masks / "dataset.json").read_bytes())
    run_in_process("nnUNetv2_msr", "evaluate", tmp_path / "labels", masks / predicted, "-o", tmp_path / "scores")
    assert [float(row["dice"]) for row in read_csv(tmp_path / "scores/metrics.csv")] == [1]


def test_unsuitable_scans_fail_before_their_prediction(model, images, tmp_path, masks):
    write_scan(VOXELS, tmp_path / "scans/b.nii.gz", SPACING)
    write_scan(VOXELS, tmp_path / "scans/c.gipl", SPACING)
    dicoms.write_mosaic(VOXELS, tmp_path / "scans/d/mosaic.dcm")
    run_command(model, tmp_path, "--output_format", "rtstruct", succeeds=False)
    rows = read_rows(masks)
    assert "--output_format rtstruct: b.nii.gz is not a DICOM series" in rows["b"]["message"]
    assert "mosaic" in rows["d"]["message"]
    assert [file.name for file in masks.glob("?.*")] == ["a.nii.gz"]
    run_command(model, tmp_path, "--output_format", "seg_nrrd", succeeds=False)
    assert "states no orientation" in read_rows(masks)["c"]["message"]
    assert sorted(file.name[0] for file in (masks / "seg_nrrd").iterdir()) == ["a", "b", "d"]


def test_nifti_replaces_the_format_of_the_mask(predict, tmp_path, masks):
    write_scan(VOXELS, tmp_path / "scans/a.nrrd", SPACING)
    write_scan(VOXELS, tmp_path / "scans/b.nii", SPACING)
    predict()
    assert not list(masks.glob("colors*"))
    assert predict(output_format="nifti", resume=True) == {"a": "done", "b": "kept"}
    assert sorted(file.name for file in masks.glob("?.*")) == ["a.nii.gz", "b.nii"]
    assert sitk.ReadImage(masks / "a.nii.gz").IsSameImageGeometryAs(sitk.ReadImage(tmp_path / "scans/a.nrrd"))
    assert np.array_equal(read_array(masks / "a.nii.gz"), EXPECTED)
    with pytest.raises(UserError, match=r"`output_format`.*seg_nrrd.*'png'"):
        predict(output_format=["nifti", "png"])


def test_kept_mask_is_converted_once_and_again_after_an_edit(predict, images, masks):
    predict()
    assert predict(output_format=FORMATS, resume=True) == {"a": "kept"}
    assert_files_hold(EXPECTED, masks, images)
    contents = [(masks / name).read_bytes() for name in FILES]
    assert predict(output_format=FORMATS, resume=True) == {"a": "kept"}
    assert predict() == {"a": "done"}  # the same mask
    assert [(masks / name).read_bytes() for name in FILES] == contents
    edited = edit_mask(masks / "a.nii.gz", 1)
    assert predict(output_format=FORMATS) == {"a": "kept"}
    assert_files_hold(edited, masks, images)
    assert pydicom.dcmread(masks / FILES[0]).SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
    edit_mask(masks / "a.nii.gz", 5)
    assert predict(output_format=FORMATS) == {"a": "failed"}
    assert "5 is not a label value" in read_rows(masks)["a"]["message"]


def test_edited_files_stay_and_outdated_ones_are_deleted(predict, images, masks):
    predict(output_format=FORMATS)
    edited = edit_mask(masks / FILES[2], 1)
    (masks / "colors_itksnap.txt").write_text("edited")
    assert predict(output_format=FORMATS) == {"a": "done"}
    assert predict(model=1, output_format=FORMATS) == {"a": "failed"}
    assert "Move it away" in read_rows(masks)["a"]["message"]
    assert predict(model=1) == {"a": "done"}
    assert f"kept: {FILES[2]}" in read_rows(masks)["a"]["message"]
    assert [(masks / name).exists() for name in FILES] == [False, False, True]
    assert np.array_equal(read_array(masks / FILES[2]), edited)
    assert (masks / "colors_itksnap.txt").read_text() == "edited"


def test_file_of_the_user_fails_its_case(predict, images, masks):
    (masks / "rtstruct").mkdir(parents=True)
    (masks / FILES[1]).write_text("own")
    assert predict(output_format=FORMATS) == {"a": "failed"}
    assert not (masks / "a.nii.gz").exists()
    assert predict() == {"a": "done"}
    assert (masks / FILES[1]).read_text() == "own"


def test_color_tables_follow_the_labels_and_their_source_values(images, tmp_path, masks):
    model = create_shift_model(tmp_path / "model", "SimpleITKIO", ".nii.gz")
    description = json.loads((model / "dataset.json").read_text()) | {"source_values": [0, 200]}
    (model / "dataset.json").write_text(json.dumps(description))
    Predictor(model, **OPTIONS).predict_folder(tmp_path / "scans", masks, output_format="seg_nrrd")
    assert np.array_equal(read_array(masks / FILES[2]), 200 * EXPECTED)
    (model / "dataset.json").write_text(json.dumps(description | {"labels": {"background": 0, "renamed": 1}}))
    Predictor(model, **OPTIONS).predict_folder(tmp_path / "scans", masks)
    assert "200 renamed" in (masks / "colors_slicer.ctbl").read_text()
    assert not (masks / FILES[2]).exists()
