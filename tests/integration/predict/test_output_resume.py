"""Resuming predicts the cases whose scan, model or options changed, also in a directory of an earlier version."""

import json
import os
import shutil

import numpy as np
import pytest

from datasets import (
    read_array,
    read_csv,
    read_json,
    write_scan,
)
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.utils.tables import write_csv
from predictions import (
    SPACING,
    assert_volumes_match_masks,
    create_voxels,
    get_statuses,
    read_files,
    read_rows,
    write_mask,
    write_random_scan,
)


def convert_to_version_0_6(directory):
    """Rewrite the records and the table as versions 0.5 and 0.6 stored them."""
    for file in (directory / ".nnunetv2_msr").iterdir():
        if file.suffix == ".json":
            record = read_json(file)
            fields = ("case", "status", "input", "mask", "seconds", "volumes_ml", "message")
            record["result"] = {field: record["result"][field] for field in fields}
            file.write_text(json.dumps({key: record[key] for key in ("signature", "result")}))
        else:
            file.unlink()
    rows = read_csv(directory / "predictions.csv")
    count = list(rows[0]).index("input_directory")
    write_csv(directory / "predictions.csv", list(rows[0])[:count], [list(row.values())[:count] for row in rows])


def test_parts_share_a_table_and_resuming_predicts_changed_cases(stock_model, predictor, scans, scan, tmp_path):
    for name in "bc":
        shutil.copy(scans / "a.nii.gz", scans / f"{name}.nii.gz")
    out = tmp_path / "out"
    assert [list(get_statuses(predictor.predict_folder(scans, out, parts=2, part=part))) for part in (0, 1)] == [
        ["a", "c"],
        ["b"],
    ]
    assert [row["case"] for row in read_csv(out / "predictions.csv")] == ["a", "b", "c"]
    write_scan(scan + 1, scans / "b.nii.gz", SPACING)
    (out / "c.nii.gz").unlink()
    assert get_statuses(predictor.predict_folder(scans, out, resume=True)) == {"a": "kept", "b": "done", "c": "done"}
    for mode, status in (("rounded", "done"), ("rounded", "kept"), (True, "done"), ("rounded", "kept")):
        results = predictor.predict_folder(scans, out, resume=True, save_probabilities=mode)
        assert {result.status for result in results} == {status}
    with pytest.raises(UserError, match="save_probabilities"):
        predictor.predict_folder(scans, out, save_probabilities="round")
    assert set(get_statuses(Predictor(stock_model, mirror=[1]).predict_folder(scans, out, resume=True)).values()) == {
        "done"
    }
    os.truncate(scans / "a.nii.gz", 100)
    assert "earlier run" in predictor.predict_folder(scans, out, resume=True)[0].message


def test_an_interrupted_run_marks_the_masks_of_the_earlier_model(predict, tmp_path, masks, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_random_scan(tmp_path / "scans/a.nii", 0)
    predict()
    monkeypatch.setattr("nnunetv2_msr.inference.pipeline.preprocess_case", interrupt)
    with pytest.raises(KeyboardInterrupt):
        predict(model=1)
    assert (read_rows(masks)["a"]["status"], "earlier run" in read_rows(masks)["a"]["message"]) == ("failed", True)
    assert predict(resume=True) == {"a": "kept"}
    assert_volumes_match_masks(masks, read_rows(masks).values())


@pytest.mark.parametrize(("extension", "data_extension"), [(".mhd", ".raw"), (".nhdr", ".raw"), (".hdr", ".img")])
def test_a_changed_data_file_is_predicted_again(predict, tmp_path, masks, extension, data_extension):
    write_random_scan(tmp_path / f"scans/a{extension}", 0)
    predict()
    assert predict(resume=True) == {"a": "kept"}
    create_voxels(1).tofile(tmp_path / f"scans/a{data_extension}")
    assert predict(resume=True) == {"a": "done"}
    assert not (masks / "skipped.csv").exists()


def test_a_directory_without_checksums_continues_and_loses_nothing(predict, tmp_path, masks):
    for seed, name in enumerate("abc"):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    predict(save_probabilities=True)
    convert_to_version_0_6(masks)
    write_mask(masks / "b.nii", 10)
    write_scan(np.flip(read_array(masks / "c.nii")), masks / "c.nii", SPACING)  # an edit that keeps the volumes
    contents = {file.read_bytes() for file in masks.glob("?.*")}
    assert predict(resume=True, save_probabilities=True) == dict.fromkeys("abc", "kept")
    assert [bool(row["message"]) for row in read_rows(masks).values()] == [False, True, False]
    assert predict(model=1, resume=True) == {"a": "done", "b": "kept", "c": "done"}
    assert contents <= set(read_files(masks).values())
    assert sorted(file.name for file in masks.glob("*.[nc][ps][zv]")) == ["b.npz", "predictions.csv"]
    assert_volumes_match_masks(masks, read_rows(masks).values())


def test_a_data_file_without_a_checksum_becomes_replaceable(predict, tmp_path, masks):
    write_random_scan(tmp_path / "scans/a.mhd", 0)
    predict(model=1)
    convert_to_version_0_6(masks)
    record = masks / ".nnunetv2_msr/a.json"
    record.write_text(json.dumps(read_json(record) | {"signature": "without the data file"}))
    assert [predict(model=model, resume=True) for model in (1, 0)] == [{"a": "done"}] * 2
