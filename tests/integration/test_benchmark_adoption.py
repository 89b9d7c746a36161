"""A benchmark adopts models that were trained by hand, but only on its own splits. Its jobs run in this process."""

import json
import os
import shlex
import shutil
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.training.logging.nnunet_logger import LocalLogger

import stock_models
from datasets import SHORT, Dataset, read_array, read_csv, read_json, run_in_process, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.runner import create_schedule, run_benchmark
from nnunetv2_msr.benchmark.selection import select_model
from nnunetv2_msr.benchmark.variants import read_variants
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, mmap_checkpoint, read_checkpoint, write_checkpoint
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.phantoms import SPACING_MM, write_dataset
from nnunetv2_msr.utils.files import compute_file_checksum

STOCK, OURS = "nnUNetTrainer__Hand__2d", "nnUNetTrainerUNetControl__Hand__2d"
NAMES = {STOCK: "nnUNetTrainer:2d:Hand", OURS: "nnUNetTrainerUNetControl:2d:Hand"}
CASES = [f"case_00{index}" for index in range(6)]
SPLITS = [{"train": CASES[3:], "val": CASES[:3]}, {"train": CASES[:3], "val": CASES[3:]}]
# The same numbers of cases, and the same first case.
OTHER_SPLITS = [{"train": CASES[1::2], "val": CASES[::2]}, {"train": CASES[::2], "val": CASES[1::2]}]


def edit_plans(plans):
    stock_models.narrow(plans)
    configurations = plans["configurations"]
    configurations["2d"]["batch_size"] = 2
    configurations["first"] = {"inherits_from": "3d_fullres", "next_stage": "second"}
    configurations["second"] = {"inherits_from": "3d_fullres", "previous_stage": "first"}


def configure_process(patch, root):
    """For speed, nnU-Net's workers are threads, and it draws no progress.png."""
    for name in ("raw", "preprocessed", "results"):
        patch.setenv(f"nnUNet_{name}", str(root / name))
    patch.setenv("nnUNet_n_proc_DA", "0")
    patch.setattr("multiprocessing.get_context", lambda _: SimpleNamespace(Pool=ThreadPool))
    patch.setattr(LocalLogger, "plot_progress_png", lambda *_: None)


def write_splits(dataset, splits):
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps(splits))


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    """nnU-Net's directories, with fold 0 of a stock model and of one of ours."""
    dataset = Dataset(tmp_path_factory.mktemp("trained"), "Dataset031_Adoption")
    with pytest.MonkeyPatch.context() as patch:
        configure_process(patch, dataset.root)
        patch.setenv("nnUNet_n_proc_DA", "1")  # planning takes no 0
        write_dataset(dataset.raw, training=len(CASES), test=1, shape=(8, 24, 32))
        dataset.prepare(["2d", "3d_fullres"]).plans(SHORT, name="Hand", edit=edit_plans)
        write_splits(dataset, SPLITS)
        patch.setenv("nnUNet_n_proc_DA", "0")
        # Some barely trained networks have so many ties that stock's float16 sums give another mask than ours.
        torch.manual_seed(0)
        np.random.seed(0)
        stock = dataset.trainer("", "2d", "Hand")
        stock.num_epochs, stock.num_iterations_per_epoch, stock.num_val_iterations_per_epoch = 2, 3, 1
        stock.initial_lr = 0.002
        stock.run_training()
        stock.perform_actual_validation(save_probabilities=True)
        run_in_process("nnUNetv2_train", 31, "2d", 0, "-tr", "nnUNetTrainerUNetControl", "-p", "Hand", "-device", "cpu")
    return dataset.root


@pytest.fixture
def dataset(trained_root, tmp_path, monkeypatch, in_process_jobs):
    """A modifiable copy of `trained_root`."""
    shutil.copytree(trained_root, tmp_path, dirs_exist_ok=True)
    configure_process(monkeypatch, tmp_path)
    return Dataset(tmp_path, "Dataset031_Adoption")


def get_source(dataset, name):
    return dataset.root / "results" / dataset.name / name


def read_checksums(*directories):
    return {file: compute_file_checksum(file) for path in directories for file in path.rglob("*") if file.is_file()}


def select(dataset, model, budget=None, folds=(0,)):
    (variant,) = read_variants([str(model)], None, budget or {}, ())
    return select_model(variant, read_data(dataset.name, None, None), list(folds), "cpu")


def compare_models(dataset, *models, folds=(0,), mirror=True):
    """Run a benchmark without its report."""
    variants, data = read_variants(list(map(str, models)), None, {}, ()), read_data(dataset.name, None, None)
    schedule = create_schedule(data, variants, dataset.root / "out", folds=folds, device="cpu", mirror=mirror)
    return run_benchmark(schedule, tolerances={}, slurm_options=None)


def find_copy(dataset, name):
    (directory,) = get_source(dataset, "").glob(name.replace("Hand", "Hand_adopted_*"))
    return directory


def test_models_are_adopted_unchanged_and_only_missing_folds_are_trained(dataset):
    moved = shutil.move(get_source(dataset, OURS), dataset.root / "my model")
    sources = {STOCK: get_source(dataset, STOCK), OURS: moved}
    directories = (dataset.preprocessed, dataset.root / "results", dataset.root / "out")
    checksums, everything = read_checksums(*sources.values()), read_checksums(*directories)
    command = ["nnUNetv2_msr", "benchmark", "-d", 31, "--models", NAMES[STOCK], moved, "-device", "cpu"]
    command += ["-o", dataset.root / "out"]
    plan = run_in_process(*command, "--dry_run")
    assert read_checksums(*directories) == everything
    assert plan.count(" adopt ") == 2, plan  # or the stock model would train for 1000 epochs
    assert "train 6 steps" in plan and "train 2 steps" in plan and "7 jobs" in plan

    run_in_process(*command)
    assert read_checksums(*sources.values()) == checksums
    assert "No job is left" in run_in_process(*command, "--dry_run")
    for name, budget, steps in ((STOCK, "2 epochs of 3 steps", 6), (OURS, "1 epochs of 2 steps", 2)):
        copy = find_copy(dataset, name)
        results = [read_json(copy / f"fold_{fold}/benchmark.json")["result"] for fold in (0, 1)]
        assert [(one["is_adopted"], one["budget"], one["steps"]) for one in results] == [
            (True, budget, steps),
            (False, budget, steps),
        ]
        file = "fold_0/checkpoint_final.pth"
        assert compute_file_checksum(copy / file) == checksums[sources[name] / file]
    assert mmap_checkpoint(copy / "fold_1/checkpoint_final.pth")[PROGRESS_KEY]["training_cases"] == SPLITS[1]["train"]
    stock = find_copy(dataset, STOCK)
    assert mmap_checkpoint(stock / "fold_1/checkpoint_final.pth")["logging"]["lrs"][0] == 0.002
    for file in (sources[STOCK] / "fold_0/validation").iterdir():
        assert compute_file_checksum(stock / "fold_0/validation" / file.name) == checksums[file]
    # The control's network is the stock one, with other operators.
    gflops = [read_json(path / "fold_0/benchmark.json")["result"]["forward_gflops"] for path in (stock, copy)]
    assert gflops[0] == pytest.approx(gflops[1], rel=0.02) and gflops[0] > 0
    for key in ("cv", "test"):
        assert len(read_csv(dataset.root / f"out/tables/{key}_ranking.csv")) == 3


def test_masks_of_other_weights_are_predicted_again_and_disable_tta_changes_the_scores(dataset):
    shutil.rmtree(dataset.raw / "labelsTs")
    masks = get_source(dataset, STOCK) / "fold_0/validation"
    expected = read_array(masks / "case_001.nii.gz")
    for case in CASES[1:3]:
        shutil.copy(dataset.raw / f"labelsTr/{case}.nii.gz", masks)
    (mirrored,) = compare_models(dataset, get_source(dataset, STOCK)).models
    assert (read_array(find_copy(dataset, STOCK) / "fold_0/validation/case_001.nii.gz") == expected).mean() > 0.99
    (plain,) = compare_models(dataset, get_source(dataset, STOCK), mirror=False).models
    assert (mirrored.folds[0].mirror_axes, plain.folds[0].mirror_axes) == ([0, 1], [])
    assert list(plain.cv_scores["predicted_ml"]) != list(mirrored.cv_scores["predicted_ml"])


@pytest.mark.parametrize(("name", "reason"), [(STOCK, "held out case_001"), (OURS, "was trained on case_004")])
def test_a_model_of_other_splits_is_never_adopted(dataset, caplog, name, reason):
    assert select(dataset, NAMES[name]).adopted_folds == [0]
    write_splits(dataset, OTHER_SPLITS)
    if name == STOCK:  # its masks and its newest log now name the new split
        shutil.rmtree(get_source(dataset, name) / "fold_0/validation")
        run_in_process("nnUNetv2_train", 31, "2d", 0, "-p", "Hand", "-device", "cpu", "--val")
    with pytest.raises(UserError, match=reason):
        select(dataset, get_source(dataset, name))
    assert select(dataset, NAMES[name]).source is None
    assert reason in caplog.text


def edit_log(fold, change):
    (file,) = fold.glob("training_log*")
    file.write_text(change(file.read_text()))


def edit_checkpoint(fold, change):
    change(checkpoint := read_checkpoint(fold / "checkpoint_final.pth"))
    write_checkpoint(checkpoint, fold / "checkpoint_final.pth")


def change_splits_during_training(dataset, fold):
    time = mmap_checkpoint(fold / "checkpoint_final.pth")["logging"]["epoch_end_timestamps"][0]
    os.utime(dataset.preprocessed / "splits_final.json", (time, time))


def interrupt_validation(dataset, fold):
    edit_log(fold, lambda text: text.split("predicting case_001")[0])
    write_splits(dataset, OTHER_SPLITS)


def rename_label(dataset, _fold):
    (file := dataset.raw / "dataset.json").write_text(file.read_text().replace("liver", "spleen"))


def add_pretraining(cases):
    return lambda dataset, fold: edit_checkpoint(
        fold, lambda checkpoint: checkpoint[PROGRESS_KEY].update(earlier_cases={dataset.name: cases})
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (STOCK, lambda _, fold: next(fold.glob("training_log*")).unlink(), "training_log files of its run are missing"),
        (STOCK, lambda _, fold: edit_log(fold, lambda text: text.replace("_loss ", "_loss 1")), "files of its run"),
        (STOCK, lambda _, fold: edit_log(fold, lambda text: text.replace("has 3 train", "has 4 train")), "4 training"),
        (STOCK, lambda _, fold: edit_log(fold, lambda text: text.split("predicting")[0]), "no validation case"),
        (STOCK, interrupt_validation, "first validation was interrupted"),
        (STOCK, change_splits_during_training, "changed during its training"),
        (STOCK, lambda _, fold: fold.rename(fold.with_name("fold_1")), "trained as fold 0"),
        (OURS, lambda _, fold: fold.rename(fold.with_name("fold_1")), "trained on case_003"),
        (OURS, rename_label, "other labels"),
        (OURS, add_pretraining(["case_001"]), "trained on 1 of this fold's validation cases"),
        (OURS, add_pretraining(["case_004"]), "fold 1 cannot be trained alike"),
    ],
)
def test_a_model_whose_training_cases_are_in_doubt_is_rejected(dataset, name, change, message):
    change(dataset, get_source(dataset, name) / "fold_0")
    with pytest.raises(UserError, match=message):
        select(dataset, get_source(dataset, name), folds=(0, 1))


def test_a_name_adopts_only_under_the_budget_that_was_asked_for(dataset):
    source = get_source(dataset, STOCK)
    assert select(dataset, NAMES[STOCK], {"epochs": 2}).source.path == source
    assert select(dataset, NAMES[STOCK], {"epochs": 3}).source is None
    assert select(dataset, NAMES[STOCK], {"minutes": 2}).source is None
    assert select(dataset, source, {"epochs": 3}).recipe["epochs"] == 2


def test_a_model_keeps_its_own_preprocessing_and_is_rejected_once_scans_are_exchanged(dataset):
    def double_spacing(plans):
        plans["configurations"]["2d"]["spacing"] = [2 * value for value in plans["configurations"]["2d"]["spacing"]]

    shutil.rmtree(dataset.raw / "labelsTs")
    dataset.plans(name="Hand", source="Hand", edit=double_spacing)
    checksums, source = read_checksums(dataset.preprocessed / "nnUNetPlans_2d"), get_source(dataset, OURS)
    assert compare_models(dataset, source).failures == []
    assert "are adopted" in next(find_copy(dataset, OURS).glob("fold_0/training_log*")).read_text()
    assert read_checksums(dataset.preprocessed / "nnUNetPlans_2d") == checksums
    for file in dataset.raw.glob("*Tr/case_004*"):
        write_scan(read_array(file)[1:], file, SPACING_MM)
    (failure,) = compare_models(dataset, source).failures
    assert "1 of the scans" in failure


def test_a_cascade_trains_all_folds_of_its_first_stage(dataset, tmp_path):
    flags = ["-d", 31, "--models", "nnUNetTrainerUNetControl:second:Hand", "-f", 1, "--disable_tta", "-device", "cpu"]
    output = run_in_process("nnUNetv2_msr", "benchmark", *flags, "-o", tmp_path / "out")
    stages = (ModelDirectory(get_source(dataset, OURS.replace("2d", name))) for name in ("first", "second"))
    assert [stage.find_folds() for stage in stages] == [["0", "1"], ["1"]]
    assert "1 epochs of 2 steps, then 1 epochs of 2 steps" in output
    commands = [shlex.split(line) for line in output.splitlines() if "nnUNetv2_msr predict" in line]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for command in commands:
            run_in_process(*command, "-i", dataset.raw / "imagesTs")
    (mask,) = tmp_path.glob("masks/*.nii.gz")
    scored = max(tmp_path.glob(f"out/predictions/*/ensemble*/{mask.name}"), key=lambda file: file.parent.name)
    assert len(commands) == 2 and np.array_equal(read_array(mask), read_array(scored))
