"""nnU-Net's own commands, and the demo. test_install.py also runs training and prediction as subprocesses."""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk

from datasets import (
    SHORT,
    TINY,
    Dataset,
    describe,
    read_array,
    read_as_lps,
    read_csv,
    read_json,
    run_in_process,
    store_as,
)
from nnunetv2_msr import Predictor, UserError

ON_CPU = ("-device", "cpu")
ONE_WORKER, NO_WORKERS = ("-npp", 1, "-nps", 1), ("-npp", 0, "-nps", 0)


def compute_dice(mask, reference, label):
    return 2 * np.sum((mask == label) & (reference == label)) / (np.sum(mask == label) + np.sum(reference == label))


def test_from_training_to_an_ensemble_and_a_shared_model(ct, results, tmp_path):
    plans = ct.plans(TINY, {"recipe": {"learning_rate": 0.008}})  # as a budget would set it for so few steps
    trainers = ("nnUNetTrainerMSRUNet", "nnUNetTrainerUNesT")
    run_variables = {"nnUNet_msr_epochs": "2", "nnUNet_msr_iterations": "60", "nnUNet_msr_seed": "0"}
    model = ("-d", ct.id, "-c", "3d_fullres", "-p", plans, "-f", 0)
    scans = tmp_path / "new scans"
    shutil.copytree(ct.raw / "imagesTs", scans)
    store_as(scans / "case_005_0000.nii.gz", "IRA", scans / "reoriented_0000.nii.gz")
    store_as(scans / "case_005_0000.nii.gz", "SPL", scans / "reversed_0000.nii.gz")
    store_as(scans / "case_005_0000.nii.gz", "RAS", scans / "flipped_0000.nii.gz")
    reference = read_array(ct.raw / "labelsTs/case_005.nii.gz")

    for trainer, workers in zip(trainers, (ONE_WORKER, NO_WORKERS), strict=True):
        run_in_process(
            "nnUNetv2_train", ct.id, "3d_fullres", 0, "-tr", trainer, "-p", plans, "--npz", *ON_CPU, **run_variables
        )
        output = tmp_path / trainer
        run_in_process(
            "nnUNetv2_predict",
            "-i",
            scans,
            "-o",
            output,
            "-tr",
            trainer,
            *model,
            "--save_probabilities",
            *workers,
            *ON_CPU,
        )
        mask = read_array(output / "case_005.nii.gz")
        assert compute_dice(mask, reference, 1) > 0.6
        reoriented = sitk.ReadImage(output / "reoriented.nii.gz")
        assert reoriented.GetDirection() == sitk.ReadImage(scans / "reoriented_0000.nii.gz").GetDirection()
        assert np.array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(reoriented, "LPS")), mask)
        for name in ("reversed", "flipped"):
            assert np.array_equal(read_as_lps(output / f"{name}.nii.gz"), mask)
        Predictor(ct.get_model_directory(trainer.removeprefix("nnUNetTrainer"), plans, "3d_fullres")).predict_folder(
            scans, tmp_path / f"ours_{trainer}", save_probabilities=True
        )
        assert np.mean(read_as_lps(tmp_path / f"ours_{trainer}/reoriented.nii.gz") == mask) > 0.998

    summary = ct.get_model_directory("UNesT", plans, "3d_fullres") / "fold_0/validation/summary.json"
    before = read_json(summary)["mean"]
    run_in_process("nnUNetv2_train", ct.id, "3d_fullres", 0, "-tr", trainers[1], "-p", plans, "--val", "--npz", *ON_CPU)
    assert read_json(summary)["mean"] == before

    run_in_process(
        "nnUNetv2_find_best_configuration", ct.id, "-c", "3d_fullres", "-p", plans, "-tr", *trainers, "-f", 0, "-np", 1
    )
    best = read_json(results / ct.name / "inference_information.json")
    assert len(best["all_results"]) == 3
    members = (tmp_path / f"ours_{trainers[0]}", tmp_path / trainers[1])
    run_in_process("nnUNetv2_ensemble", "-i", *members, "-o", tmp_path / "ensemble", "-np", 1)
    assert compute_dice(read_as_lps(tmp_path / "ensemble/reoriented.nii.gz"), reference, 1) > 0.6
    files = (
        "-pp_pkl_file",
        best["best_model_or_ensemble"]["postprocessing_file"],
        "-plans_json",
        output / "plans.json",
    )
    run_in_process(
        "nnUNetv2_apply_postprocessing", "-i", tmp_path / "ensemble", "-o", tmp_path / "final", *files, "-np", 1
    )
    assert compute_dice(read_array(tmp_path / "final/case_005.nii.gz"), reference, 1) > 0.6

    run_in_process("nnUNetv2_export_model_to_zip", "-o", tmp_path / "model.zip", "-tr", trainers[1], *model)
    (tmp_path / "recipient").mkdir()
    recipient_variables = {
        "nnUNet_results": str(tmp_path / "recipient"),
        "nnUNet_raw": "/none",
        "nnUNet_preprocessed": "/none",
    }
    run_in_process("nnUNetv2_install_pretrained_model_from_zip", tmp_path / "model.zip", **recipient_variables)
    run_in_process(
        "nnUNetv2_predict",
        "-i",
        scans,
        "-o",
        tmp_path / "recipient_masks",
        "-tr",
        trainers[1],
        *model,
        *NO_WORKERS,
        *ON_CPU,
        **recipient_variables,
    )
    assert np.array_equal(read_array(tmp_path / "recipient_masks/case_005.nii.gz"), mask)


def test_the_cascade(ct, tmp_path):
    def add_cascade(plans):
        configurations = plans["configurations"]
        configurations["3d_lowres"] = configurations["3d_fullres"] | {
            "data_identifier": "cascade_3d_lowres",
            "spacing": [12, 9, 9],
            "patch_size": [12, 16, 24],
            "next_stage": "3d_cascade_fullres",
        }
        configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    plans = ct.plans(SHORT, TINY, {"network": {"precision": "float32"}, "recipe": {"iterations": 6}}, edit=add_cascade)
    ct.preprocess(plans, ["3d_lowres"])
    options = ("-tr", "nnUNetTrainerUNesT", "-p", plans, *ON_CPU)
    with pytest.raises(UserError, match="Train all folds of 3d_lowres"):
        run_in_process("nnUNetv2_train", ct.id, "3d_cascade_fullres", 0, *options)
    run_in_process("nnUNetv2_train", ct.id, "3d_lowres", "all", *options)
    run_in_process("nnUNetv2_train", ct.id, "3d_cascade_fullres", "all", *options)
    predict = ("nnUNetv2_predict", "-i", ct.raw / "imagesTs", "-d", ct.id, "-f", "all", *NO_WORKERS, *options)
    run_in_process(*predict, "-c", "3d_lowres", "-o", tmp_path / "low")
    run_in_process(
        *predict, "-c", "3d_cascade_fullres", "-o", tmp_path / "full", "-prev_stage_predictions", tmp_path / "low"
    )
    model = ct.get_model_directory("UNesT", plans, "3d_cascade_fullres")
    with pytest.raises(UserError, match="`previous_stage`"):
        Predictor(model).predict_folder(ct.raw / "imagesTs", tmp_path / "ours")
    interior = (slice(2, -2),) * 3  # nnU-Net's float16 weights underflow near a tile's edges
    expected = read_array(tmp_path / "full/case_005.nii.gz")[interior]

    def measure_agreement(name):
        Predictor(model).predict_folder(ct.raw / "imagesTs", tmp_path / name, previous_stage=tmp_path / "low")
        return np.mean(read_array(tmp_path / name / "case_005.nii.gz")[interior] == expected)

    previous_file = tmp_path / "low/case_005.nii.gz"
    previous = sitk.ReadImage(previous_file)
    store_as(previous_file, "SAR")
    assert measure_agreement("ours") > 0.998
    sitk.WriteImage(previous * 0, previous_file)
    assert measure_agreement("without_previous_stage") < 0.95


def test_real_scans(shared, data_root):
    dataset = Dataset(data_root, "Dataset004_Hippocampus")
    for label in sorted((shared / "data/hippocampus/labelsTr").iterdir())[:15]:
        image = shared / "data/hippocampus/imagesTr" / label.name
        for source, target in ((label, f"labelsTr/{label.name}"), (image, f"imagesTr/{label.name[:-7]}_0000.nii.gz")):
            (dataset.raw / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, dataset.raw / target)
    describe(dataset, channel_names={"0": "MRI"}, labels={"background": 0, "a": 1, "p": 2}, file_ending=".nii.gz")
    recipe = {"epochs": 1, "iterations": 120, "learning_rate": 0.003}
    plans = dataset.prepare(["3d_fullres"]).plans(SHORT, TINY, {"patch_size": [32, 32, 32], "recipe": recipe})
    run_in_process("nnUNetv2_train", dataset.id, "3d_fullres", 0, "-tr", "nnUNetTrainerUNesT", "-p", plans, *ON_CPU)
    summary = read_json(dataset.get_model_directory("UNesT", plans, "3d_fullres") / "fold_0/validation/summary.json")
    assert summary["foreground_mean"]["Dice"] > 0.55


def test_the_demo(tmp_path, in_process_jobs):
    flags = ("-o", tmp_path / "demo", "--minutes", 0.02, *ON_CPU)
    with mock.patch.dict(os.environ, nnUNet_msr_preset="wrong"):  # the demo changes the environment
        output = run_in_process("nnUNetv2_msr", "demo", *flags)
    report = Path(output.split("Report: ")[1].splitlines()[0])
    ranked = {row["model"] for row in read_csv(report.with_name("tables") / "test_ranking.csv")}
    assert ranked == {"MSRUNet 2d", "UNesT 3d_fullres", "Ensemble of all"}
