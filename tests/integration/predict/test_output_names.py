"""Results accumulate in the output directory under distinct names, and no case disappears."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dicoms
import stock_models
from datasets import (
    read_array,
    read_csv,
    read_json,
)
from nnunetv2_msr import Predictor, UserError
from predictions import (
    OPTIONS,
    assert_volumes_match_masks,
    create_voxels,
    read_files,
    read_rows,
    shrink_network,
    write_mask,
    write_random_scan,
)


def test_masks_of_a_model_with_other_labels_are_not_mixed_in(create_predictor, predict, tmp_path, masks):
    for seed, name in enumerate(("scans/a.nii", "other/b.nii")):
        write_random_scan(tmp_path / name, seed)
    predict()
    other = create_predictor(0, labels={"background": 0, "spleen": 1})
    with pytest.raises(UserError, match="other labels"):
        other.predict_folder(tmp_path / "other", masks)
    assert [list(result.volumes_ml) for result in other.predict_folder(tmp_path / "scans", masks)] == [["spleen"]]


def test_one_call_for_each_patient_accumulates(predict, tmp_path, masks):
    for seed in range(3):
        dicoms.write_series(create_voxels(seed), tmp_path / f"p{seed}/study/DICOM")
    expected = ["DICOM", "p1_DICOM", "p2_DICOM"]
    assert [predict(f"p{seed}/study/DICOM") for seed in range(3)] == [{name: "done"} for name in expected]
    assert predict("p2/study/DICOM") == {"p2_DICOM": "done"}
    (tmp_path / "p1").rename(tmp_path / "moved")
    assert predict("moved/study/DICOM", resume=True) == {"p1_DICOM": "kept"}
    rows = read_rows(masks)
    assert [Path(rows[name]["input_directory"]).parts[-3] for name in rows] == ["p0", "moved", "p2"]
    assert len({(masks / row["mask"]).read_bytes() for row in rows.values()}) == 3
    assert_volumes_match_masks(masks, rows.values())


def test_another_scan_at_the_same_path_deletes_no_mask(predict, tmp_path, masks):
    contents = set()
    for seed in range(2):
        shutil.rmtree(tmp_path / "disc", ignore_errors=True)
        dicoms.write_series(create_voxels(seed), tmp_path / "disc")
        write_random_scan(tmp_path / "reshaped.nii", seed, (4 + seed, 8, 8))
        write_random_scan(tmp_path / "corrected.nii", seed)
        for source in ("disc", "reshaped.nii", "corrected.nii"):
            assert list(predict(source).values()) == ["done"]
        contents |= {file.read_bytes() for file in masks.glob("*.nii*")}
    assert [name.split("_")[0] for name in read_rows(masks)] == ["corrected", "disc", "disc", "reshaped", "reshaped"]
    assert contents <= set(read_files(masks).values())


def test_a_corrected_scan_in_the_input_directory_keeps_its_name(predict, tmp_path, masks):
    write_random_scan(tmp_path / "scans/cropped.nii", 0)
    last_slice = dicoms.write_series(create_voxels(1, (5, 8, 8)), tmp_path / "scans/completed")[-1]
    last_slice.rename(tmp_path / "last_slice")
    dicoms.write_series(create_voxels(2), tmp_path / "scans/drive")
    predict()
    contents = {file.read_bytes() for file in masks.glob("*.nii*")}
    write_random_scan(tmp_path / "scans/cropped.nii", 0, (5, 8, 8))
    (tmp_path / "last_slice").rename(last_slice)
    dicoms.write_series(create_voxels(3), tmp_path / "scans/drive")  # another series
    assert list(predict(resume=True).values()) == ["done"] * 3
    assert [len(read_array(masks / name)) for name in ("cropped.nii", "completed.nii.gz")] == [5, 5]
    rows = read_rows(masks)
    assert (len(rows), [name for name in rows if "has changed since" in rows[name]["message"]]) == (4, ["drive"])
    assert contents <= set(read_files(masks).values())


def test_a_failed_case_releases_its_name_and_keeps_its_row(predict, tmp_path, masks):
    write_random_scan(tmp_path / "fixed/a.nii", 0)
    (tmp_path / "download").mkdir()
    (tmp_path / "download/a.nii").write_text("incomplete")
    assert [predict(source) for source in ("download", "fixed")] == [{"a": "failed"}, {"a": "done"}]
    assert {name: row["status"] for name, row in read_rows(masks).items()} == {"a": "done", "download_a": "failed"}


def test_concurrent_calls_and_parts_get_distinct_names(create_predictor, predict, tmp_path, masks):
    for seed in range(4):
        write_random_scan(tmp_path / f"p{seed}/ct.nii", seed)
    with ThreadPoolExecutor(4) as pool:
        predictors = [create_predictor(0) for _ in range(4)]
        list(pool.map(lambda seed: predictors[seed].predict_folder(tmp_path / f"p{seed}", masks), range(4)))
    assert [row["status"] for row in read_rows(masks).values()] == ["done"] * 4
    assert len({file.read_bytes() for file in masks.glob("*.nii")}) == 4
    for seed, name in enumerate(("ct", "site_ct"), 10):
        write_random_scan(tmp_path / f"site/{name}.nii", seed)
    (first,), (second,) = (predict("site", parts=2, part=part) for part in (0, 1))
    assert (first[:3], second) == ("ct_", "site_ct")


def test_a_cascade_refines_each_patients_own_mask(ct, predict, tmp_path, masks):
    plans, description = read_json(ct.preprocessed / "nnUNetPlans.json"), read_json(ct.raw / "dataset.json")
    stock_models.narrow(plans)
    shrink_network(plans)
    (configuration := plans["configurations"]["3d_fullres"])["previous_stage"] = "3d_lowres"
    weights = [stock_models.random_unet(configuration["architecture"], 4, 4).state_dict()]
    cascade = Predictor(stock_models.save(tmp_path / "cascade", plans, description, "3d_fullres", weights), **OPTIONS)
    for seed in range(3):
        write_random_scan(tmp_path / f"p{seed}/ct.nii", seed)
    assert [predict(f"p{seed}") for seed in range(2)] == [{"ct": "done"}, {"p1_ct": "done"}]
    (masks / "ct.nii").write_text("not the mask of p1")
    results = cascade.predict_folder(tmp_path / "p1", tmp_path / "refined", previous_stage=masks)
    write_mask(masks / "ct.nii", 10)
    results += cascade.predict_folder(tmp_path / "p2", tmp_path / "refined", previous_stage=masks)
    assert [(result.status, "another scan" in result.message) for result in results] == [
        ("done", False),
        ("failed", True),
    ]


def test_every_volume_has_a_row_and_every_other_path_a_reason(predictors, predict, tmp_path, masks, caplog):
    scans = tmp_path / "scans"
    for seed, name in enumerate(("ours/x_0000.nii", "ours/y.nii", "stock/z.nii", "a.nii", ".trash/b.nii")):
        write_random_scan(scans / name, seed)
    predictors[0].predict_folder(scans / "ours/x_0000.nii", scans / "ours")
    write_mask(scans / "stock/w.nii", 10)
    shutil.copy(scans / "ours/dataset.json", scans / "stock")
    (scans / "stock/predict_from_raw_data_args.json").write_text("{}")
    for name in ("a.mgz", "export.zip", *(f"note{index}.txt" for index in range(50))):
        (scans / name).write_text("{}")
    with caplog.at_level(logging.INFO, "nnunetv2_msr"):
        assert predict() == dict.fromkeys(("a", "ours_x", "ours_y", "stock_z"), "done") | {"a_mgz": "failed"}
    assert caplog.text.count("note") == 3
    predict("scans/a.nii")
    reasons = {os.path.relpath(row["path"], scans): row["reason"] for row in read_csv(masks / "skipped.csv")}
    assert (reasons["ours/x.nii"], reasons["stock/w.nii"]) == ("earlier prediction",) * 2
    assert ("hidden" in reasons[".trash"], "archive" in reasons["export.zip"], len(reasons)) == (True, True, 61)
