"""What a benchmark checks and decides without running a job."""

import json
import shutil
import time

import pytest

from benchmark_models import claim_model
from datasets import Dataset, read_json, store_as
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.jobs import local
from nnunetv2_msr.benchmark.jobs import progress as job_progress
from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob
from nnunetv2_msr.benchmark.models import STARTED_MARKER
from nnunetv2_msr.benchmark.progress import ProgressDisplay
from nnunetv2_msr.benchmark.variants import read_variants
from nnunetv2_msr.cli import main


@pytest.fixture
def dataset(ct, tmp_path, monkeypatch):
    """A modifiable copy of the preprocessed CT dataset."""
    for name in ("raw", "preprocessed"):
        shutil.copytree(
            getattr(ct, name), tmp_path / name / ct.name, ignore=shutil.ignore_patterns("splits_final.json")
        )
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    return Dataset(tmp_path, ct.name)


def test_other_settings_data_or_splits_never_share_a_directory(dataset):
    def claim_variant(budget, fractions=()):
        variant = read_variants(["nnUNetTrainerUNesT:2d"], None, budget, fractions)[-1]
        return claim_model(variant, read_data(dataset.name, None, None), [0], "cpu")

    first = claim_variant({"epochs": 1}).directory.path
    assert first.name == "nnUNetTrainerUNesT__nnUNetPlans__2d"
    directories = [first, claim_variant({"epochs": 2}).directory.path, claim_variant({"minutes": 1}).directory.path]
    half, quarter = claim_variant({"epochs": 1}, [0.5]), claim_variant({"epochs": 1}, [0.25])
    assert set(quarter.training_cases[0]) < set(half.training_cases[0]) and len(half.training_cases[0]) == 2
    assert (claim_variant({"epochs": 1}).directory.path, claim_variant({"epochs": 2}).directory.path) == tuple(
        directories[:2]
    )
    (first / "fold_0").mkdir()
    (first / "fold_0/checkpoint_final.pth").write_text("trained outside a benchmark")
    directories += [half.directory.path, claim_variant({"epochs": 1}).directory.path]
    file = dataset.preprocessed / "splits_final.json"
    file.write_text(json.dumps(read_json(file)[::-1]))
    directories.append(claim_variant({"epochs": 1}).directory.path)
    shutil.copy(dataset.raw / "labelsTr/case_001.nii.gz", dataset.raw / "labelsTr/case_000.nii.gz")
    directories.append(claim_variant({"epochs": 1}).directory.path)
    assert len(set(directories)) == len(directories)


def test_leaks_are_rejected(dataset, tmp_path):
    read_data(dataset.name, None, None)
    with pytest.raises(UserError, match="of one patient"):
        read_data(dataset.name, "case", None)
    for part, suffix in (("images", "_0000"), ("labels", "")):
        (tmp_path / part).mkdir()
        store_as(dataset.raw / f"{part}Tr/case_002{suffix}.nii.gz", "SAR", tmp_path / part / "renamed.nrrd")
    with pytest.raises(UserError, match="renamed is the training case case_002"):
        read_data(dataset.name, None, [tmp_path / "images", tmp_path / "labels"])
    (dataset.raw / "patients.json").write_text(json.dumps({"case_000": "one", "case_001": "one"}))
    with pytest.raises(UserError, match=r"Fold \d validates on case_00[01] and trains on case_00[01]"):
        read_data(dataset.name, None, None)


def test_only_a_started_model_continues_on_folds_that_leak(dataset):
    def claim_variant(epochs):
        (variant,) = read_variants(["nnUNetTrainerUNesT:2d"], None, {"epochs": epochs}, ())
        return claim_model(variant, read_data(dataset.name, None, None), [0], "cpu").directory.path

    (fold := claim_variant(1) / "fold_0").mkdir()
    for name in (STARTED_MARKER, "checkpoint_latest.pth"):
        (fold / name).touch()
    (dataset.raw / "patients.json").write_text(json.dumps({"case_000": "one", "case_001": "one"}))
    assert claim_variant(1) == fold.parent
    with pytest.raises(UserError, match="nnUNetv2_msr split"):
        claim_variant(2)


def test_copies_are_never_split(dataset):
    for part, suffix in (("images", "_0000"), ("labels", "")):
        store_as(
            dataset.raw / f"{part}Tr/case_002{suffix}.nii.gz", "SAR", dataset.raw / f"{part}Tr/other{suffix}.nii.gz"
        )
    assert ["case_002", "other"] in [split.val for split in read_data(dataset.name, None, None).splits]
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps([{"train": ["other"], "val": ["case_002"]}]))
    with pytest.raises(UserError, match="copies of one scan"):
        read_data(dataset.name, ".+", None)


@pytest.mark.parametrize(
    ("flags", "variants", "message"),
    [
        ("--models nnUNetTrainerUNesT", "{}", "TRAINER:CONFIGURATION"),
        ("--models Unknown:2d", "{}", "no trainer Unknown"),
        ("--models nnUNetTrainer:2d:Mine", "{}", "no plans Mine"),
        ("--models nnUNetTrainer:2d -f 5", "{}", "folds 0 to 4"),
        ("--models nnUNetTrainer:2d --minutes 0", "{}", "minutes"),
        ("", '{"a": {"model": "nnUNetTrainer:2d", "size": "tiny"}}', "does not support the setting size"),
        ("", '{"a": {"model": "nnUNetTrainerUNesT:2d", "recipe": {"lr": 1}}}', "no 'lr'"),
        ("", '{"a": {"model": "nnUNetTrainerUNesT:2d"}, "a": {}}', "a twice"),
        ("", '{"../a": {"model": "nnUNetTrainerUNesT:2d"}}', "a name of letters"),
        ("", '{"a": {},}', "not valid JSON"),
    ],
)
def test_invalid_arguments_fail_before_any_job(dataset, results, tmp_path, capsys, flags, variants, message):
    (tmp_path / "variants.json").write_text(variants)
    common = ["benchmark", "-d", "1", "-o", str(tmp_path / "out"), "--variants", str(tmp_path / "variants.json")]
    assert main([*common, *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not any(results.iterdir())


def test_each_gpu_gets_one_job_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in local.create_slots("cuda")] == ["3", "GPU-5"]


def test_a_dry_run_of_an_unplanned_dataset_writes_nothing(dataset, results, tmp_path, capsys):
    shutil.rmtree(dataset.preprocessed)
    flags = [
        "--models",
        "nnUNetTrainer:2d",
        "nnUNetTrainerUNesT:2d",
        "--minutes",
        "30",
        "-f",
        "0",
        "1",
        "2",
        "--dry_run",
    ]
    assert main(["benchmark", "-d", "1", "-o", str(tmp_path / "out"), *flags]) == 0
    assert "9 jobs. Training takes about 3.0 hours" in capsys.readouterr().out
    assert not (dataset.preprocessed.exists() or (tmp_path / "out").exists() or any(results.iterdir()))


def test_the_time_left_follows_the_running_jobs(tmp_path, monkeypatch):
    jobs = [BenchmarkJob(f"fold {fold}", str(tmp_path / str(fold)), "", "model", "cpu") for fold in range(4)]
    display, start = ProgressDisplay(jobs), time.monotonic()
    assert display.read_status() == (0, "Waiting for: fold 0")
    display.mark_finished(jobs[0])
    monkeypatch.setattr(job_progress, "SAMPLE_SECONDS", 0.2)
    with job_progress.report_progress(jobs[1], "training", lambda: 0.5 + (time.monotonic() - start) / 86400):
        while not job_progress.read_progress(jobs[1]).stage_seconds:
            time.sleep(0.05)
    assert job_progress.read_progress(jobs[1]).stage_seconds == pytest.approx(86400, rel=0.2)
    jobs[1].get_file(".progress").write_text(json.dumps({"stage": "training", "fraction": 0.5, "stage_seconds": 86400}))
    fraction, text = display.read_status()
    assert fraction == 1.5 / 4 and text.endswith("in 2.5 days; fold 1: training 50%")
