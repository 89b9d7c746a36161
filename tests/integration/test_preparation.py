"""A benchmark reuses plans and preprocessed data by their content."""

import json
import os
import shutil

import blosc2
import numpy as np
import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

from benchmark_models import claim_model
from datasets import Dataset, read_array, read_json, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.jobs import preparation
from nnunetv2_msr.benchmark.jobs.definitions import PreparationJob
from nnunetv2_msr.benchmark.plans import PreparationRecords
from nnunetv2_msr.benchmark.variants import read_variants
from nnunetv2_msr.phantoms import SPACING_MM


@pytest.fixture
def dataset(ct, tmp_path, monkeypatch):
    """A copy of the preprocessed CT dataset. For speed, the fingerprint samples fewer voxels."""
    for name in ("raw", "preprocessed"):
        shutil.copytree(getattr(ct, name), tmp_path / name / ct.name, ignore=shutil.ignore_patterns(".provenance"))
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    sample_count = property(lambda _: 10**5, lambda *_: None)
    monkeypatch.setattr(DatasetFingerprintExtractor, "num_foreground_voxels_for_intensitystats", sample_count, False)
    return Dataset(tmp_path, ct.name)


def prepare_dataset(dataset, plans="nnUNetPlans"):
    preparation.run_preparation(PreparationJob("", "", "", "", "cpu", dataset.name, plans, ["2d"]))
    assert is_prepared(dataset, plans)


def is_prepared(dataset, plans="nnUNetPlans"):
    return PreparationRecords(dataset.name).is_prepared(plans, "2d")


def rewrite_scans(dataset, pattern, change=np.copy, spacing=SPACING_MM):
    """Rewrite the raw files with an old mtime, as after `cp -p` or unzip."""
    for file in dataset.raw.glob(pattern):
        write_scan(change(read_array(file)), file, spacing)
        os.utime(file, (0, 0))


def read_preprocessed(dataset, name):
    return blosc2.open(str(dataset.preprocessed / f"{name}.b2nd"), mode="r")[0]


def claim_directory(dataset):
    (variant,) = read_variants(["nnUNetTrainerUNesT:2d"], None, {"epochs": 1}, ())
    return claim_model(variant, read_data(dataset.name, None, None), [0], "cpu").directory


def test_valid_data_and_models_are_kept_whatever_the_mtimes(dataset):
    model_directory = claim_directory(dataset)
    mtimes = {file: file.stat().st_mtime_ns for file in dataset.preprocessed.glob("nnUNetPlans_2d/*")}
    for _ in range(2):
        for file in dataset.raw.glob("*Tr/*"):
            file.touch()
        prepare_dataset(dataset)
    assert {file: file.stat().st_mtime_ns for file in mtimes} == mtimes
    assert claim_directory(dataset) == model_directory
    (dataset.preprocessed / "nnUNetPlans_2d/case_004.b2nd").write_bytes(b"")
    assert not is_prepared(dataset)
    prepare_dataset(dataset)
    assert read_preprocessed(dataset, "nnUNetPlans_2d/case_004").shape == (16, 24, 32)


def test_corrected_labels_reach_the_data_and_replace_a_model_of_the_old_ones(dataset):
    rewrite_scans(dataset, "labelsTr/case_003*", lambda labels: np.roll(labels, 1, 2))
    stale_directory = claim_directory(dataset)
    prepare_dataset(dataset)
    expected = read_array(dataset.raw / "labelsTr/case_003.nii.gz")
    assert np.array_equal(read_preprocessed(dataset, "nnUNetPlans_2d/case_003_seg").clip(0), expected)
    assert np.array_equal(read_array(dataset.preprocessed / "gt_segmentations/case_003.nii.gz"), expected)
    assert claim_directory(dataset) != stale_directory


def test_a_corrected_scan_is_preprocessed_again_under_edited_plans(dataset):
    plans_name = dataset.plans({"batch_size": 3}, name="nnUNetPlans")
    prepare_dataset(dataset)
    before = read_preprocessed(dataset, "nnUNetPlans_2d/case_001")
    rewrite_scans(dataset, "imagesTr/case_001*", lambda image: np.roll(image, 1, 0))
    assert not is_prepared(dataset)
    prepare_dataset(dataset)
    assert np.array_equal(read_preprocessed(dataset, "nnUNetPlans_2d/case_001"), np.roll(before, 1, 0))
    assert read_json(dataset.preprocessed / f"{plans_name}.json")["configurations"]["2d"]["msr"]["batch_size"] == 3


def test_generated_plans_follow_corrected_scans(dataset):
    def read_mean():
        plans = read_json(dataset.preprocessed / "nnUNetPlans.json")
        return plans["foreground_intensity_properties_per_channel"]["0"]["mean"]

    (dataset.preprocessed / "nnUNetPlans.json").unlink()
    prepare_dataset(dataset)
    mean = read_mean()
    rewrite_scans(dataset, "imagesTr/*", lambda image: image + 2048)
    prepare_dataset(dataset)
    assert read_mean() == pytest.approx(mean + 2048)
    assert PreparationRecords(dataset.name).is_data_current("nnUNetPlans", "3d_fullres")


@pytest.mark.parametrize("change", ["foreground mean", "median spacing", "channel_names"])
def test_the_users_plans_for_other_scans_are_rejected_and_kept(dataset, change):
    if change == "foreground mean":
        rewrite_scans(dataset, "imagesTr/*", lambda image: image + 1024)
    elif change == "median spacing":
        rewrite_scans(dataset, "*Tr/*", spacing=(3, 3, 8))
    else:
        description = read_json(dataset.raw / "dataset.json") | {"channel_names": {"0": "T1"}}
        (dataset.raw / "dataset.json").write_text(json.dumps(description))
    plans = read_json(dataset.preprocessed / "nnUNetPlans.json")
    with pytest.raises(UserError, match=f"{change}.*nnUNetv2_plan_and_preprocess -d 1 --clean"):
        prepare_dataset(dataset)
    assert read_json(dataset.preprocessed / "nnUNetPlans.json") == plans


def test_custom_named_plans_are_checked_once_the_scans_change(dataset):
    def set_foreign_spacing(plans):
        plans["original_median_spacing_after_transp"] = [1, 1, 1]

    prepare_dataset(dataset, plans_name := dataset.plans(edit=set_foreign_spacing))
    rewrite_scans(dataset, "imagesTr/*", lambda image: image + 1024)
    with pytest.raises(UserError, match="was created for other scans"):
        prepare_dataset(dataset, plans_name)
