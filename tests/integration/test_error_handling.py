"""Failures on users' machines report their cause and the fix, and leave no partial file or orphan process."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from cluster import wait_until
from datasets import SHORT, TINY, assert_terminated, get_program_path, read_json, run, run_in_process, write_scan
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.cli import main
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.runtime.error_reporting import describe_user_error

TRAINER_FLAGS = ("-tr", "nnUNetTrainerUNesT", "-device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("1 2d 0", {"nnUNet_msr_minutes": "3,5"}, "Change or unset nnUNet_msr_minutes"),
        ("1 2d 0 -p OtherPlans", {}, "run nnUNetv2_plan_and_preprocess first"),
        ("1 2d 0 -p Notepad", {}, "Notepad.json: Unexpected UTF-8 BOM"),
        ("987 2d 0", {}, "Could not find a dataset with the ID 987"),
    ],
)
def test_a_user_error_in_the_stock_command_has_a_message(ct, arguments, variables, message):
    (ct.preprocessed / "Notepad.json").write_text((ct.preprocessed / "nnUNetPlans.json").read_text(), "utf-8-sig")
    with pytest.raises((ValueError, OSError, RuntimeError)) as caught:
        run_in_process("nnUNetv2_train", *arguments.split(), *TRAINER_FLAGS, **variables)
    assert message in describe_user_error(caught.value)


def test_the_stock_command_shows_no_traceback(ct):
    output = run("nnUNetv2_train", ct.id, "2d", 0, "-p", "OtherPlans", *TRAINER_FLAGS, succeeds=False)
    assert "run nnUNetv2_plan_and_preprocess first" in output
    assert "Traceback" not in output


def test_a_bug_and_other_programs_keep_their_tracebacks():
    for name, error in (("nnUNetv2_train", "KeyError"), ("script.py", "UserError")):
        code = f"import sys; sys.argv[0] = {name!r}; from nnunetv2_msr import UserError; raise {error}('x')"
        assert "Traceback" in run("python", "-c", code, succeeds=False)


def test_a_name_given_twice_in_a_json_file_is_rejected(ct, tmp_path, capsys):
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "kidney": 2, "liver": 1, "kidney": 3}}')
    masks = str(ct.raw / "labelsTs")
    assert main(["evaluate", masks, masks, "--labels", str(tmp_path / "dataset.json"), "-o", str(tmp_path)]) == 1
    assert "has kidney twice" in capsys.readouterr().err


def test_a_model_with_foreign_plans_is_named(stock_model, tmp_path):
    (shutil.copytree(stock_model, tmp_path / "model") / "plans.json").write_text("{}")
    with pytest.raises(UserError, match="'configurations' is missing"):
        Predictor(tmp_path / "model")


@contextmanager
def limit_file_size(size=100):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["import", "predict", "evaluate"])
def test_a_full_disk_leaves_no_partial_file(ct, stock_model, tmp_path, monkeypatch, capsys, command):
    monkeypatch.setenv("nnUNet_raw", str(output := tmp_path / "out"))
    arguments = {
        "import": [ct.raw, "-d", 900],
        "predict": ["-i", ct.raw / "imagesTs", "-m", stock_model, "-o", output],
        "evaluate": [ct.raw / "labelsTs", ct.raw / "labelsTs", "-o", output],
    }[command]
    with limit_file_size():
        assert main([command, *map(str, arguments)]) == 1
    assert "Free disk space" in capsys.readouterr().err
    assert [file for file in output.rglob("*") if file.is_file() and file.suffix != ".lock"] == []


def test_probabilities_that_fill_the_disk_fail_their_cases_alone(ct, stock_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunetv2_msr.inference.spool.MAX_BYTES_IN_MEMORY", 1)
    predictor, scans = Predictor(stock_model), ct.raw / "imagesTs"
    with limit_file_size(2**16):
        results = predictor.predict_folder(scans, tmp_path, save_probabilities=True)
    assert {(result.status, "Free disk space" in result.message) for result in results} == {("failed", True)}
    predictor.predict_folder(scans, tmp_path, save_probabilities=True)
    for result in results:
        probabilities = np.load(tmp_path / f"{result.case}.npz")["probabilities"]
        np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)


@pytest.mark.parametrize("extension", [".nii.gz", ".nii", ".hdr", ".nrrd", ".mha", ".gipl"])
def test_a_mask_that_was_truncated_is_an_error(tmp_path, extension):
    mask = np.random.default_rng(0).integers(0, 4, (20, 30, 40), np.uint8)
    write_scan(mask, file := tmp_path / f"scan{extension}", (1, 1, 1))
    scan = find_images(file)[0].open()
    with limit_file_size(1000), pytest.raises((OSError, UserError)) as caught:
        scan.write_mask(mask, tmp_path / f"mask{extension}")
    assert "Free disk space" in describe_user_error(caught.value)


def test_a_validation_mask_that_was_truncated_is_not_scored(ct):
    trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY))
    trainer.run_training()
    trainer.print_to_log_file = lambda *_: None
    with limit_file_size(), pytest.raises(UserError, match="could not be written completely"):
        trainer.perform_actual_validation()
    assert not any(Path(trainer.output_folder, "validation").iterdir())


def test_two_folds_start_at_once_and_one_spawns_its_workers(ct):
    plans = ct.plans(SHORT, TINY)
    script = (
        "import multiprocessing, sys; from nnunetv2.run.run_training import run_training_entry\n"
        "multiprocessing.set_start_method(sys.argv.pop(1)); run_training_entry()"
    )
    folds = [
        subprocess.Popen(
            [sys.executable, "-c", script, method, "1", "2d", str(fold), "-p", plans, *TRAINER_FLAGS],
            env=os.environ | {"nnUNet_n_proc_DA": "1"},
        )
        for fold, method in enumerate(("spawn", "fork"))
    ]
    assert [fold.wait(300) for fold in folds] == [0, 0]
    summaries = ct.get_model_directory("UNesT", plans, "2d").glob("fold_*/validation/summary.json")
    assert len({read_json(file)["metric_per_case"][0]["reference_file"] for file in summaries}) == 2


@pytest.mark.parametrize(
    ("model", "send_signal"),
    [
        ("nnUNetTrainer", lambda pid: os.killpg(pid, signal.SIGINT)),
        ("nnUNetTrainerUNesT", lambda pid: os.kill(pid, 15)),
    ],
    ids=["stock, Ctrl-C", "ours, kill"],
)
def test_an_interrupted_benchmark_leaves_no_process(ct, results, tmp_path, model, send_signal):
    command = [get_program_path("nnUNetv2_msr"), "benchmark", "-d", "1", "--models", f"{model}:2d", "--iterations", "1"]
    with psutil.Popen(
        [*command, "-o", tmp_path / "out", "-device", "cpu"],
        env=os.environ | {"nnUNet_n_proc_DA": "1"},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: any(results.glob("*/*/fold_0/checkpoint_best.pth")))
            descendants = process.children(recursive=True)
        finally:
            send_signal(process.pid)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode in (130, 143)
    assert len(descendants) > 1
    assert_terminated(descendants)


def test_a_data_set_of_an_older_nnunet_is_named(ct, tmp_path, monkeypatch, capsys):
    raw = shutil.copytree(ct.raw, tmp_path / "raw" / ct.name)
    (raw / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "a"}, "modality": {"0": "CT"}}))
    monkeypatch.setenv("nnUNet_raw", str(raw.parent))
    assert main(["benchmark", "-d", "1", "--models", "nnUNetTrainer:2d", "-o", str(tmp_path / "out")]) == 1
    assert "lacks file_ending" in capsys.readouterr().err
