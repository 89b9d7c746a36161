"""nnU-Net's commands with our fingerprint extractor and preprocessor."""

import json
import shutil

import numpy as np
import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from benchmark_models import claim_model
from datasets import Dataset, read_array, read_json, run_in_process, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.plans import get_preprocessing_settings
from nnunetv2_msr.benchmark.variants import read_variants
from nnunetv2_msr.model.plans import restore_stock_preprocessor
from nnunetv2_msr.phantoms import SPACING_MM
from nnunetv2_msr.preprocessing.fingerprint import MSRFingerprintExtractor
from nnunetv2_msr.utils.files import write_json
from preprocessing_cases import assert_images_close

PLANS, CONFIGURATION = "nnUNetUNesTPlans", "3d_fullres"


@pytest.fixture
def copy_dataset(tmp_path, monkeypatch):
    """Copies a raw data set to new directories. The fingerprint samples as many voxels as the fixtures' does."""

    def copy(source):
        shutil.copytree(source.raw, tmp_path / "raw" / source.name)
        for name in ("raw", "preprocessed"):
            (tmp_path / name).mkdir(exist_ok=True)
            monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
        sample_count = property(lambda _: 10**6, lambda *_: None)
        monkeypatch.setattr(
            DatasetFingerprintExtractor, "num_foreground_voxels_for_intensitystats", sample_count, False
        )
        return Dataset(tmp_path, source.name)

    return copy


@pytest.mark.parametrize("name", ["ct", "regions", "rasters"])
def test_the_fingerprint_is_identical_to_stock(name, request, copy_dataset):
    source = request.getfixturevalue(name)
    dataset = copy_dataset(source)
    run_in_process("nnUNetv2_extract_fingerprint", "-d", dataset.id, "-fpe", "MSRFingerprintExtractor", "-np", 2)
    fingerprint, expected = (read_json(one.preprocessed / "dataset_fingerprint.json") for one in (dataset, source))
    assert json.dumps(fingerprint) == json.dumps(expected)  # the order and the types reach the plans and their digests


def test_our_plans_give_stock_data_and_models_that_name_the_stock_preprocessor(ct, copy_dataset):
    dataset = copy_dataset(ct)
    options = ("-pl", "nnUNetPlannerUNesT", "-fpe", "MSRFingerprintExtractor", "-overwrite_target_spacing", 7, 5, 4)
    run_in_process("nnUNetv2_plan_and_preprocess", "-d", dataset.id, *options, "-c", CONFIGURATION, "-np", 2)
    plans = read_json(plans_file := dataset.preprocessed / f"{PLANS}.json")
    assert plans["configurations"][CONFIGURATION]["preprocessor_name"] == "MSRPreprocessor"
    (variant,) = read_variants([f"nnUNetTrainerUNesT:{CONFIGURATION}:{PLANS}"], None, {"epochs": 1}, ())
    key = claim_model(variant, read_data(dataset.name, None, None), [0], "cpu").key
    trainer = dataset.trainer("UNesT", CONFIGURATION, PLANS)
    assert trainer.configuration_manager.preprocessor_name == "DefaultPreprocessor"
    saved, planned = (get_preprocessing_settings(one, CONFIGURATION)[0] for one in (trainer.plans_manager.plans, plans))
    assert saved == planned

    directory = dataset.preprocessed / f"{PLANS}_{CONFIGURATION}"
    cases = nnUNetDatasetBlosc2(str(directory.rename(dataset.preprocessed / "ours")))
    write_json(plans_file, restore_stock_preprocessor(plans))  # as earlier releases planned
    dataset.preprocess(PLANS, [CONFIGURATION])
    assert claim_model(variant, read_data(dataset.name, None, None), [0], "cpu").key == key
    expected_cases = nnUNetDatasetBlosc2(str(directory))
    assert cases.identifiers == expected_cases.identifiers != []
    for case in cases.identifiers:
        image, labels, _, properties = cases[case]
        expected_image, expected_labels, _, expected_properties = expected_cases[case]
        assert_images_close(image[:], expected_image[:])
        np.testing.assert_array_equal(labels[:], expected_labels[:], strict=True)
        np.testing.assert_equal(properties, expected_properties)
        assert (image.blocks, labels.blocks) == (expected_image.blocks, expected_labels.blocks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels[1:], r"case_002.nii.gz has the shape \(15, 24, 32\)"),
        (None, "case_002.nii.gz is damaged"),
    ],
)
def test_an_invalid_case_is_named(ct, copy_dataset, change, message):
    file = copy_dataset(ct).raw / "labelsTr/case_002.nii.gz"
    if change:
        write_scan(change(read_array(file)), file, SPACING_MM)
    else:
        file.write_bytes(b"not a scan")
    with pytest.raises(UserError, match=message):
        MSRFingerprintExtractor(ct.id, 2).run()
