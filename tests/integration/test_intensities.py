"""The intensity check accepts scans on the training images' scale, whatever it is, and rejects others."""

import itertools
import json
import shutil

import numpy as np
import pytest

import stock_models
from datasets import SHORT, TINY, read_array, write_scan
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.phantoms import SPACING_MM, phantom
from nnunetv2_msr.preprocessing.intensities import find_scale_mismatch
from nnunetv2_msr.preprocessing.training_intensities import compute_quantiles


def describe_foreground(values):
    low, median, high = np.percentile(values, (0.5, 50, 99.5))
    statistics = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
    statistics |= {"percentile_00_5": low, "median": median, "percentile_99_5": high}
    return {key: float(value) for key, value in statistics.items()}


def create_chest(rng):
    image = phantom(rng, (8, 32, 32))[0].astype(np.float32)
    image[:, 8:14, 8:24] = rng.normal(-800, 60, (8, 6, 16))
    return image.clip(-1024), image[:, 8:14, 8:24]


def create_pet(rng, lesion_suv=15):
    image = rng.uniform(0, 0.01, (8, 32, 32))
    image[:, 6:26, 6:26] = rng.uniform(0.3, 2, (8, 20, 20))
    image[3:6, 12:16, 12:16] = rng.lognormal(np.log(lesion_suv), 0.5, (3, 4, 4))
    return image, image[3:6, 12:16, 12:16]


@pytest.fixture
def predict_statuses(ct, tmp_path, monkeypatch):
    def predict(training, scans, *, has_raw=True):
        """`training` holds each image with its labelled voxels."""
        monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
        for index, (image, _) in enumerate(training if has_raw else ()):
            write_scan(image, tmp_path / f"raw/{ct.name}/imagesTr/c{index}_0000.nii.gz", SPACING_MM)
        statistics = {"0": describe_foreground(np.concatenate([values for _, values in training], axis=None))}
        model = stock_models.untrained(
            ct,
            "3d_fullres",
            tmp_path / "model",
            edit=lambda plans: plans.update(foreground_intensity_properties_per_channel=statistics),
        )
        for name, scan in scans.items():
            write_scan(scan, tmp_path / f"scans/{name}.nii.gz", SPACING_MM)
        results = Predictor(model, mirror=False).predict_folder(tmp_path / "scans", tmp_path / "masks")
        assert all("`check_intensities=False`" in result.message for result in results if result.status == "failed")
        return {result.case: result.status for result in results}

    return predict


@pytest.mark.parametrize("offsets", [(0,), (1024,), (32768,), (0, 1024)])
def test_a_lung_model_accepts_the_offsets_of_its_training_images(predict_statuses, offsets):
    rng = np.random.default_rng(0)
    training = [[part + offset for part in create_chest(rng)] for offset in offsets * 2]
    scans = {str(offset): create_chest(rng)[0] + offset for offset in (-1024, 0, 1024, 32768)}
    assert predict_statuses(training, scans) == {name: "done" if int(name) in offsets else "failed" for name in scans}


@pytest.mark.parametrize(("median", "deviation"), [(650, 400), (900, 400), (40, 200), (-800, 60)])
def test_a_model_in_hu_rejects_offsets_without_its_training_images(predict_statuses, median, deviation):
    rng = np.random.default_rng(0)
    image = create_chest(rng)[0]
    scans = {str(offset): image + offset for offset in (-1024, 0, 1000, 1024)} | {"z": image / image.std()}
    statuses = predict_statuses([(image, rng.normal(median, deviation, 5000))], scans, has_raw=False)
    assert statuses == {name: "done" if name == "0" else "failed" for name in scans}


def test_an_offset_lung_model_accepts_its_offset_without_its_training_images(predict_statuses):
    image, lungs = (part + 1024 for part in create_chest(np.random.default_rng(0)))
    assert predict_statuses([(image, lungs)], {"same": image}, has_raw=False) == {"same": "done"}


@pytest.mark.parametrize("has_raw", [True, False])
@pytest.mark.parametrize("unit", ["suv", "becquerel"])
def test_a_pet_model_accepts_its_own_unit(predict_statuses, unit, has_raw):
    rng, factors = np.random.default_rng(0), {"suv": 1, "becquerel": 3000}
    training = [[part * factors[unit] for part in create_pet(rng, lesion_suv)] for lesion_suv in (3, 5, 20)]
    scans = {f"{name}_{suv}": create_pet(rng, suv)[0] * factor for name, factor in factors.items() for suv in (1, 15)}
    expected = {name: "done" if name.startswith(unit) else "failed" for name in scans}
    assert predict_statuses(training, scans, has_raw=has_raw) == expected


def test_a_trained_model_keeps_its_training_intensities(ct, tmp_path, monkeypatch):
    trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY))
    trainer.run_training()
    trainer.perform_actual_validation()
    monkeypatch.delenv("nnUNet_raw")
    model = shutil.copytree(trainer.output_folder_base, tmp_path / "model")
    scan, options = read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), {"spacing": (8, 6, 6), "orientation": "LPS"}
    assert Predictor(model).predict_array(scan, **options).shape == scan.shape
    with pytest.raises(UserError, match="offset from the training images"):
        Predictor(model).predict_array(scan + 1024, **options)
    fingerprint = json.loads((model / "dataset_fingerprint.json").read_text())
    assert fingerprint.items() > json.loads((ct.preprocessed / "dataset_fingerprint.json").read_text()).items()


@pytest.mark.parametrize("name", ["acdc", "hippocampus", "openkbp"])
def test_real_scans_pass_a_model_of_their_data_set(shared, name):
    files = sorted((shared / "data" / name / "labelsTr").glob("[!.]*"))
    files = files[:: len(files) // 12]
    images = [read_array(file.parents[1] / "imagesTr" / file.name).astype(np.float32) for file in files]
    foreground = describe_foreground(
        np.concatenate([image[read_array(file) > 0] for image, file in zip(images, files, strict=True)])
    )
    training = [compute_quantiles(image) for image in images[::2]]
    for image in images[1::2]:
        assert [find_scale_mismatch(image, foreground, known) for known in (training, [])] == [None, None]
        for known, offset in itertools.product((training, []), (1000, 1024) if name == "openkbp" else ()):
            assert find_scale_mismatch(image + offset, foreground, known)
