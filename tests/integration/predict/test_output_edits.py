"""`predict` replaces no file that a user wrote or edited."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from datasets import (
    read_json,
    write_scan,
)
from nnunetv2_msr import UserError
from predictions import (
    SHAPE,
    SPACING,
    VOXEL_ML,
    assert_volumes_match_masks,
    create_voxels,
    read_files,
    read_rows,
    write_mask,
    write_random_scan,
)


@pytest.mark.parametrize("extension", [".nii.gz", ".nii", ".nrrd", ".mhd", ".hdr"])
def test_an_edited_mask_is_kept_with_its_present_volumes(predict, tmp_path, masks, extension):
    write_random_scan(tmp_path / f"scans/a{extension}", 0)
    write_random_scan(tmp_path / "other/b.nii", 1)
    predict()
    write_mask(masks / f"a{extension}", 10)
    predict("other")
    assert float(read_rows(masks)["a"]["liver_ml"]) == pytest.approx(10 * VOXEL_ML)
    write_mask(masks / f"a{extension}", 20)
    edited = {file: file.read_bytes() for file in masks.glob("a.*")}
    for options in ({}, {"resume": True}, {"model": 1}, {"save_probabilities": True}):
        assert predict(**options) == {"a": "kept"}
        assert edited.items() <= read_files(masks).items()
        assert (read_rows(masks)["a"]["liver_ml"], "edited" in read_rows(masks)["a"]["message"]) == ("5.76", True)
    assert np.load(masks / "a.npz")["probabilities"].shape == (4, *SHAPE)
    for file in edited:
        file.unlink()
    assert predict() == {"a": "done"}


def test_a_reverted_edit_is_a_prediction_again(predict, tmp_path, masks):
    write_random_scan(tmp_path / "scans/a.nii", 0)
    predict()
    original = (masks / "a.nii").read_bytes()
    write_mask(masks / "a.nii", 10)
    predict(model=1, save_probabilities=True)
    (masks / "a.nii").write_bytes(original)
    assert predict(resume=True) == {"a": "kept"}
    assert_volumes_match_masks(masks, read_rows(masks).values())
    assert predict(resume=True, save_probabilities=True) == {"a": "done"}  # those were the other model's


def test_the_overlay_of_a_kept_mask_shows_its_edit(predict, tmp_path, masks):
    write_random_scan(tmp_path / "scans/a.nii", 0)
    predict()
    assert predict(resume=True, overlays=True) == {"a": "kept"}
    overlay = (masks / "overlays/a.png").read_bytes()
    write_mask(masks / "a.nii", 10)
    assert predict(overlays=True) == {"a": "kept"}
    assert (masks / "overlays/a.png").read_bytes() != overlay


def test_user_labels_stay_protected_after_a_failure_and_a_resume(predict, tmp_path, masks):
    write_mask(masks / "a.nii", 10)
    write_scan(np.ones(SHAPE, np.uint8), masks / "b.nii", (1, 1, 1))
    (masks / "c.nii").write_text("unreadable")
    before = read_files(masks)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/a.nii").write_text("incomplete download")
    assert predict() == {"a": "failed"}
    for seed, name in enumerate("abc"):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    with pytest.raises(UserError, match="Choose another `output`"):
        predict()
    for model in (0, 1):
        assert predict(model=model, resume=True) == {"a": "kept", "b": "failed", "c": "failed"}
    assert before.items() <= read_files(masks).items()
    assert "not written by this command" in read_rows(masks)["a"]["message"]


def test_edited_tables_and_descriptions_stay(predict, tmp_path, masks):
    for seed, name in enumerate(("scans/a.nii", "other/b.nii")):
        write_random_scan(tmp_path / name, seed)
    predict()
    (masks / "predictions.csv").write_text("case,reviewed\na,yes\n")
    (masks / "dataset.json").write_text(json.dumps(read_json(masks / "dataset.json") | {"note": "reviewed"}))
    edited = {file: file.read_bytes() for file in (masks / "predictions.csv", masks / "dataset.json")}
    predict("other")
    assert list(read_rows(masks, "predictions_2.csv")) == ["a", "b"]
    with pytest.raises(UserError, match=r"dataset\.json was edited"):
        predict(model=1)
    assert edited.items() <= read_files(masks).items()
    (masks / "predictions.csv").unlink()
    predict()
    assert [file.name for file in masks.glob("*.csv")] == ["predictions.csv"]


def test_masks_with_unknown_values_named_segments_or_no_file_have_no_volumes(predict, tmp_path, masks):
    for seed, name in enumerate(("scans/a.nii", "scans/b.nrrd", "scans/c.nii", "other/d.nii")):
        write_random_scan(tmp_path / name, seed)
    predict()
    write_scan(np.full(SHAPE, 255, np.uint8), masks / "a.nii", SPACING)
    segmentation = sitk.ReadImage(masks / "b.nrrd") * 0 + 1
    for key, value in {"Name": "tumor", "LabelValue": "1", "Layer": "0"}.items():
        segmentation.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(segmentation, masks / "b.nrrd")
    (masks / "c.nii").unlink()
    predict("other")
    for name, cause in {"a": "255 is not a label value", "b": "named segments", "c": "deleted"}.items():
        assert (read_rows(masks)[name]["liver_ml"], cause in read_rows(masks)[name]["message"]) == ("", True)


def test_a_tiff_mask_replaces_no_json_file(predict, tmp_path, masks):
    (tmp_path / "scans").mkdir()
    for seed, name in enumerate(("a", "b", "dataset")):
        tifffile.imwrite(tmp_path / f"scans/{name}.tif", create_voxels(seed), photometric="minisblack")
        (tmp_path / f"scans/{name}.json").write_text('{"spacing": [8, 6, 6]}')
    masks.mkdir()
    (masks / "b.json").write_text("notes")
    assert predict() == {"a": "done", "b": "failed", "dataset": "failed"}
    assert ((masks / "b.json").read_text(), "labels" in read_json(masks / "dataset.json")) == ("notes", True)
    (tmp_path / "scans/a.json").write_text('{"spacing": [8.001, 6, 6]}')
    assert predict("scans/a.tif", resume=True) == {"a": "done"}


def test_nothing_but_a_prediction_is_overwritten(stock_model, predictor, scans, scan, tmp_path):
    write_scan(scan, scans / "site/a.nii.gz", SPACING)
    write_scan(scan, tmp_path / "labels/a.nii.gz", SPACING)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.nii.gz").symlink_to(scans / "a.nii.gz")
    before = {file: file.read_bytes() for directory in (tmp_path, stock_model) for file in directory.rglob("*.*")}
    for source, output in [
        *((scans, output) for output in (scans, scans / "site", tmp_path / "labels", stock_model)),
        (tmp_path / "links", scans),
        (scans / "a.nii.gz", scans),
    ]:
        with pytest.raises(UserError, match="Choose another `output`"):
            predictor.predict_folder(source, output)
    assert before == {
        file: file.read_bytes() for directory in (tmp_path, stock_model) for file in directory.rglob("*.*")
    }


def test_backing_up_conflicts_gives_default_names_and_predicted_masks(predict, tmp_path, masks):
    for seed, name in enumerate(("scans/a.nii", "scans/b.nii", "other/a.nii")):
        write_random_scan(tmp_path / name, seed)
    predict()
    write_mask(masks / "b.nii", 10)
    contents = {file.read_bytes() for file in masks.glob("*.nii")}
    shutil.copy(tmp_path / "scans/b.nii", tmp_path / "other")
    assert predict("other", resume=True, back_up_conflicts=True) == {"a": "done", "b": "done"}
    assert contents <= set(read_files(masks).values())
    assert not contents & {file.read_bytes() for file in masks.glob("*.nii")}
