"""quality_score, flags, review.html, uncertainty maps and the rejection of scans of another kind."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import stock_models
from datasets import SHORT, read_array, read_json, run_in_process, write_scan
from nnunetv2_msr import Predictor
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.inference.quality.calibration import SUMMARY_KEY
from nnunetv2_msr.phantoms import phantom
from predictions import OPTIONS, SPACING, get_statuses, read_rows, shrink_network, write_mask, write_random_scan
from shift_models import create_shift_model

SHAPE = (16, 24, 32)


def compute_dice(mask, labels):
    return np.mean(
        [2 * np.sum((mask == x) & (labels == x)) / (np.sum(mask == x) + np.sum(labels == x)) for x in (1, 2, 3)]
    )


@pytest.fixture(scope="module")
def calibrated_model(ct, stock_model, tmp_path_factory):
    """The stock model's weights, after our final validation of ten new cases, and a trip through nnU-Net's zip."""
    root = tmp_path_factory.mktemp("calibrated")
    dataset = type(ct)(root, ct.name)
    shutil.copytree(ct.raw, dataset.raw)
    rng, names = np.random.default_rng(1), [f"new_{index}" for index in range(10)]
    for name in names:
        image, labels = phantom(rng, SHAPE)
        write_scan(image, dataset.raw / f"imagesTr/{name}_0000.nii.gz", SPACING)
        write_scan(labels, dataset.raw / f"labelsTr/{name}.nii.gz", SPACING)
    dataset.preprocessed.mkdir(parents=True)
    for name in ("dataset.json", "nnUNetPlans.json"):
        shutil.copy(ct.preprocessed / name, dataset.preprocessed)
    fingerprint = {"spacings": [SPACING[::-1]] * 15, "shapes_after_crop": [SHAPE] * 15}
    (dataset.preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps([{"train": ["case_000"], "val": names}]))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(root / name))
        dataset.preprocess("nnUNetPlans", ["3d_fullres"])
        plans = dataset.plans(SHORT, edit=stock_models.narrow)
        trainer = dataset.trainer("UNetControl", "3d_fullres", plans)
        trainer.run_training()
        trainer.network.load_state_dict(torch.load(stock_model / "fold_0/checkpoint_final.pth")["network_weights"])
        trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
        trainer.perform_actual_validation()
        flags = ("-d", ct.name, "-c", "3d_fullres", "-tr", "nnUNetTrainerUNetControl", "-p", plans, "-f", 0)
        run_in_process("nnUNetv2_export_model_to_zip", *flags, "-o", root / "model.zip")
    with zipfile.ZipFile(root / "model.zip") as archive:
        archive.extractall(root / "installed")
    (directory,) = root.glob("installed/*/nnUNetTrainer*")
    return directory


@pytest.mark.parametrize("mirror", [True, False])
def test_a_calibrated_score_follows_dice_and_flags_the_faults(calibrated_model, tmp_path, masks, mirror):
    rng = np.random.default_rng(2)
    image, labels = phantom(rng, SHAPE)
    scans = {"clean": image, "noisy": image + rng.normal(0, 150, SHAPE), "no_liver": np.where(labels == 1, 20, image)}
    for name, scan in scans.items():
        write_scan(scan.astype(np.int16), tmp_path / f"scans/{name}.nii.gz", SPACING)
    predictor = Predictor(calibrated_model, device="cpu", mirror=mirror)
    clean, no_liver, noisy = results = predictor.predict_folder(tmp_path / "scans", masks)
    assert all(result.status == "done" and result.is_calibrated for result in results)
    assert clean.quality_score == pytest.approx(compute_dice(read_array(masks / clean.mask), labels), abs=0.08)
    assert max(noisy.quality_score, no_liver.quality_score) < clean.quality_score - 0.1
    assert not clean.flags and {"low_score", "noisy"} <= noisy.flags.keys()
    assert "liver" in no_liver.flags.get("missing_structure", "") + no_liver.flags.get("volume", "")
    row = read_rows(masks)["noisy"]
    assert (float(row["quality_score"]), row["flags"].split()) == (noisy.quality_score, list(noisy.flags))


def test_another_kind_of_scan_fails_and_another_field_of_view_does_not(calibrated_model, scan, tmp_path, masks):
    noise = np.random.default_rng(0).normal(50, 400, SHAPE).clip(-1000)
    scans = {"mr": np.abs(scan + 1000) // 3, "noise": noise, "upper": scan[11:], "wall": scan[:, :5]}
    for name, voxels in scans.items():
        write_scan(
            voxels.astype(np.int16), tmp_path / f"scans/{name}.nii.gz", (2.5, 2.5, 3) if name == "noise" else SPACING
        )
    command = (
        "nnUNetv2_msr",
        "predict",
        "-i",
        tmp_path / "scans",
        "-o",
        masks,
        "-m",
        calibrated_model,
        "-device",
        "cpu",
    )
    assert "These cases failed: mr, noise" in run_in_process(*command, succeeds=False)
    rows = read_rows(masks)
    assert "seems to be MR" in rows["mr"]["message"] and rows["noise"]["message"].endswith("--accept_unfamiliar.")
    assert sorted(find_masks_by_case(masks)) == ["upper", "wall"]
    assert "field_of_view" in rows["wall"]["flags"]
    assert "4 flagged" in run_in_process(*command, "--c", "--accept_unfamiliar", "--skip_intensity_check")
    resumed = read_rows(masks)
    assert "intensities" in resumed["mr"]["flags"] and "unfamiliar_scan" in resumed["noise"]["flags"]
    assert resumed["upper"] == rows["upper"] | {"status": "kept"}


def test_a_damaged_summary_only_disables_the_calibration(calibrated_model, scans, tmp_path, masks, caplog):
    file = shutil.copytree(calibrated_model, tmp_path / "model") / "fold_0/validation/summary.json"
    file.write_text(json.dumps(read_json(file) | {SUMMARY_KEY: 1}))
    (result,) = Predictor(tmp_path / "model", device="cpu", mirror=False).predict_folder(scans, masks)
    assert (result.status, result.is_calibrated) == ("done", False) and 0 < result.quality_score < 1
    assert f"does not use {file}" in caplog.text


@pytest.mark.parametrize(("name", "is_rejected"), [("T1", True), ("zscore", False)])
def test_an_mr_model_rejects_ct(tmp_path, scan, name, is_rejected):
    model = create_shift_model(tmp_path / "model", "SimpleITKIO", ".nii.gz", channel_names=[name])
    statistics = {"min": 0, "percentile_00_5": 20, "median": 200, "percentile_99_5": 600}
    plans = read_json(model / "plans.json") | {"foreground_intensity_properties_per_channel": {"0": statistics}}
    (model / "plans.json").write_text(json.dumps(plans))
    for case, voxels in {"ct": scan, "mr": np.abs(scan + 1000), "z": (scan - scan.mean()) / scan.std()}.items():
        write_scan(voxels, tmp_path / f"scans/{case}.nii.gz", SPACING)
    results = Predictor(model, device="cpu", orientation="LPS").predict_folder(tmp_path / "scans", tmp_path / "masks")
    assert get_statuses(results) == {"ct": "failed" if is_rejected else "done", "mr": "done", "z": "done"}


def test_folds_that_disagree_lower_the_score(ct, tmp_path):
    torch.manual_seed(0)
    model = stock_models.untrained(ct, "3d_fullres", tmp_path / "model", folds=2, edit=shrink_network)
    first, second = (torch.load(model / f"fold_{fold}/checkpoint_final.pth") for fold in range(2))
    mean = {name: value.clone() for name, value in first["network_weights"].items()}
    write_random_scan(tmp_path / "scans/a.nii", 0, (6, 12, 12))
    scores = []
    for offset in (0, 1):  # the mean of the folds' logits stays the same
        for fold, sign in enumerate((1, -1)):
            bias = {
                name: x + sign * offset * torch.tensor([0, 1, -1, 0])
                for name, x in mean.items()
                if "seg_layers.0.bias" in name
            }
            torch.save(second | {"network_weights": mean | bias}, model / f"fold_{fold}/checkpoint_final.pth")
        (result,) = Predictor(model, **OPTIONS).predict_folder(tmp_path / "scans", tmp_path / f"masks_{offset}")
        scores.append(result.quality_score)
    assert np.array_equal(*(read_array(tmp_path / f"masks_{offset}/a.nii") for offset in (0, 1)))
    assert scores[1] < 0.8 * scores[0]


@pytest.mark.parametrize("has_regions", [False, True])
def test_the_uncertainty_map_follows_the_probabilities(create_predictor, tmp_path, masks, has_regions):
    regions = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    predictor = create_predictor(0, **regions if has_regions else {})
    write_scan(np.random.default_rng(0).normal(100, 90, (5, 9, 11)), tmp_path / "scans/a.mhd", (5, 7, 8))
    predictor.predict_folder(tmp_path / "scans", masks, save_probabilities=True)
    (result,) = predictor.predict_folder(tmp_path / "scans", masks, save_uncertainty=True, resume=True)
    assert result.structure_scores and result.structure_scores.keys() <= result.volumes_ml.keys()
    probabilities = np.load(masks / "a.npz")["probabilities"]
    confidence = np.maximum(probabilities, 1 - probabilities).min(0) if has_regions else probabilities.max(0)
    np.testing.assert_allclose(read_array(masks / "uncertainty/a.mhd"), 100 * (1 - confidence), atol=0.51)
    assert list(find_masks_by_case(masks)) == ["a"]
    results = predictor.predict_folder(tmp_path, masks, save_uncertainty=True, save_probabilities=True, resume=True)
    assert len(results) == 1  # the map is not a scan
    predictor.predict_folder(tmp_path / "scans", masks)
    assert not list(masks.glob("uncertainty/a.*"))


def test_an_edited_map_or_page_is_kept_and_an_edited_mask_loses_its_score(predict, tmp_path, masks):
    for seed, name in enumerate("ab"):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    predict(save_uncertainty=True)
    write_mask(masks / "a.nii", 5)
    for name in ("uncertainty/b.nii", "review.html"):
        (masks / name).write_text("edited")
    assert predict(model=1, save_uncertainty=True) == {"a": "kept", "b": "failed"}
    assert [(masks / name).read_text() for name in ("uncertainty/b.nii", "review.html")] == ["edited"] * 2
    assert [(row["quality_score"], row["flags"]) for row in read_rows(masks).values()] == [("", "")] * 2
    assert "a.nii was edited" in (masks / "review_2.html").read_text()


def test_an_image_without_a_spacing_has_areas_in_pixels(tmp_path, masks):
    model = create_shift_model(tmp_path / "model", "NaturalImage2DIO", ".png", spacing=(1, 1))
    image = np.pad(np.full((3, 4), 200, np.uint8), 6, constant_values=1)
    write_scan(image, tmp_path / "scans/b.nii", (0.5, 3))
    Image.fromarray(image).save(tmp_path / "scans/a.png")
    Predictor(model, device="cpu").predict_folder(tmp_path / "scans", masks, save_uncertainty=True)
    rows = read_rows(masks)
    assert [(row["object_px"], row["object_mm2"]) for row in rows.values()] == [("12", ""), ("12", "18")]
    assert float(rows["a"]["quality_score"]) > 0.99 and "12 px" in (masks / "review.html").read_text()
    assert not read_array(masks / "uncertainty/a.png").any()


def test_the_assessment_can_be_disabled(stock_model, scans, masks):
    run_in_process(
        "nnUNetv2_msr", "predict", "-i", scans, "-o", masks, "-m", stock_model, "--disable_quality", "-device", "cpu"
    )
    assert read_rows(masks)["a"]["quality_score"] == "" and not (masks / "review.html").exists()


def test_the_page_opens_offline_with_the_worst_case_first(create_predictor, tmp_path, masks):
    predictor = create_predictor(0, labels={"background": 0, "<b>x": 1, "=y": 2, '"><i>z': 3})
    for seed, name in enumerate(("<b>a", '"><i>b', "c & d")):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    (tmp_path / "scans/<b>damaged.nii").write_bytes(b"0" * 400)
    results = [result for result in predictor.predict_folder(tmp_path / "scans", masks) if result.status == "done"]
    file, requests = shutil.copy(masks / "review.html", tmp_path / "alone.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.set_viewport_size({"width": 360, "height": 2000})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert requests == [file.as_uri()] and page.locator("b, i").count() == 0
        assert page.locator("h3").all_inner_texts() == [x.case for x in sorted(results, key=lambda x: x.quality_score)]
        page.wait_for_function("[...document.images].filter(image => image.naturalWidth).length == 3")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert "<b>damaged" in page.inner_text("#failed") and "3 of the scores" in page.inner_text("#uncalibrated")
