"""`nnUNetv2_msr benchmark`, from raw scans to the report in a browser."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.postprocessing.remove_connected_components import determine_postprocessing
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from playwright.sync_api import sync_playwright

from datasets import Dataset, read_csv, read_json, run, run_in_process, write_scan
from nnunetv2_msr import Predictor
from nnunetv2_msr.benchmark.postprocessing import choose_postprocessing
from nnunetv2_msr.benchmark.results import ENSEMBLE_KEY
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, mmap_checkpoint
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.phantoms import write_dataset

LABELS_TO_ESCAPE = {"background": 0, "=SUM(A1)": 1, "<b>x $\\y$": 2, "kidney_left & 50%": 3}
BUDGET = ("--epochs", 1, "--iterations", 2, "-device", "cpu")
VARIANTS = {
    "longer": {
        "model": "nnUNetTrainerUNesT:3d_fullres",
        "size": "tiny",
        "recipe": {"epochs": 3, "iterations": 12, "learning_rate": 0.01},
    },
    "diverging": {
        "model": "nnUNetTrainerUNesT:3d_fullres",
        "size": "tiny",
        "recipe": {"iterations": 12, "learning_rate": 1e9, "clip_norm": None},
    },
}


@dataclass
class Benchmark:
    """A benchmark of a stock model and two variants, of which one fails."""

    dataset: Dataset
    directory: Path
    output: str = ""  # of the first run

    def run(self, run_command):
        flags = ["-d", self.dataset.id, "--models", "nnUNetTrainer:3d_fullres", "-f", 0, 3, *BUDGET]
        flags += ["--variants", self.directory / "variants.json", "-o", self.directory / "out"]
        variables = {"nnUNet_results": str(self.directory / "results"), "nnUNet_n_proc_DA": "0"}
        variables["MATPLOTLIBRC"] = str(self.directory)
        return run_command("nnUNetv2_msr", "benchmark", *flags, succeeds=False, **variables)

    def get_model(self, pattern):
        (path,) = self.directory.glob(f"results/*/{pattern}")
        return ModelDirectory(path)

    def read_table(self, key, model=None):
        rows = read_csv(self.directory / f"out/tables/{key}.csv")
        return [row for row in rows if model is None or row["model"] == model]


@pytest.fixture(scope="module")
def benchmark(data_root, tmp_path_factory):
    """The finished benchmark. All its users are in this file, so that it runs once with `--dist loadfile`."""
    dataset = Dataset(data_root, "Dataset030_Benchmark")
    write_dataset(dataset.raw, training=10, test=3, shape=(16, 24, 32))
    description_file = dataset.raw / "dataset.json"
    description_file.write_text(json.dumps(read_json(description_file) | {"labels": LABELS_TO_ESCAPE}))
    description_file.chmod(0o444)
    for file in (dataset.raw / "labelsTr").iterdir():  # as in ACDC, the labels have another origin than the images
        labels = sitk.ReadImage(file)
        labels.SetOrigin((40, 0, 0))
        sitk.WriteImage(labels, file)
    benchmark = Benchmark(dataset, tmp_path_factory.mktemp("benchmark é"))
    (benchmark.directory / "variants.json").write_text(json.dumps(VARIANTS))
    (benchmark.directory / "matplotlibrc").write_text("savefig.dpi: 10")  # for nnU-Net's progress.png of 16 megapixels
    benchmark.output = benchmark.run(run)
    return benchmark


@pytest.fixture
def thread_pools(monkeypatch):
    """nnU-Net's own scoring starts a pool for each label, whose processes would each import torch."""
    monkeypatch.setattr("multiprocessing.get_context", lambda _: SimpleNamespace(Pool=ThreadPool))


def evaluate_test_masks(benchmark, mask_directory):
    run_in_process("nnUNetv2_msr", "evaluate", benchmark.dataset.raw / "labelsTs", mask_directory, "-o", mask_directory)
    return [row["dice"] for row in read_csv(mask_directory / "metrics.csv")]


def test_a_failed_model_is_reported_and_the_others_are_compared(benchmark):
    assert "diverging, fold 3: The loss was not finite" in benchmark.output
    for key in ("cv", "test"):
        ranked = {row["model"] for row in benchmark.read_table(f"{key}_ranking")}
        assert ranked == {"nnU-Net 3d_fullres", "longer", "Ensemble of all"}
        assert sorted(bool(row["p_holm"]) for row in benchmark.read_table(f"{key}_tests")) == [False, False, True]
    axes = {row["model"]: row["mirror_axes"] for row in benchmark.read_table("models")}
    assert axes["nnU-Net 3d_fullres"] == axes["longer"] == "[0, 1]"


def test_label_names_are_escaped_in_the_tables(benchmark):
    assert benchmark.read_table("cv_cases")[0]["name"] == "'=SUM(A1)"
    assert r"kidney\_left \& 50\%" in (benchmark.directory / "out/tables/cv_structures.tex").read_text()


def test_the_job_logs_report_no_leaks(benchmark):
    logs = {file.stem: file.read_text("utf-8") for file in benchmark.directory.glob("out/jobs/*.log")}
    assert len(logs) == 1 + 6 + 2  # preparation, training and prediction
    assert [name for name, text in logs.items() if "leaked" in text] == []


def test_each_job_reports_its_progress(benchmark):
    stages = {
        file.stem[-6:]: read_json(file)["stage"] for file in benchmark.directory.glob("out/jobs/*longer*.progress")
    }
    assert stages == {"fold_0": "validating", "fold_3": "validating", "__test": "predicting"}


def test_each_fold_trains_and_validates_on_its_split(benchmark):
    model, splits = benchmark.get_model("*_longer__*"), read_json(benchmark.dataset.preprocessed / "splits_final.json")
    for fold in (0, 3):
        checkpoint = mmap_checkpoint(model.get_fold(fold).get_checkpoint_file())
        assert sorted(checkpoint[PROGRESS_KEY]["training_cases"]) == splits[fold]["train"]
        for directory in (model, benchmark.get_model("nnUNetTrainer__*")):
            assert sorted(find_masks_by_case(directory.get_fold(fold).validation_directory)) == splits[fold]["val"]


def test_saved_probabilities_are_rounded(benchmark):
    model = benchmark.get_model("*_longer__*")
    test_directory = benchmark.directory / "out/predictions" / model.name / "ensemble"
    for directory in (model.get_fold(3).validation_directory, test_directory):
        assert not (np.load(next(directory.glob("*.npz")))["probabilities"] * 1024 % 1).any()


def test_the_results_agree_with_nnunet_and_serve_its_commands(benchmark, results, thread_pools):
    dataset, model = benchmark.dataset, benchmark.get_model("*_longer__*")
    assert (dataset.preprocessed / "dataset.json").stat().st_mode & 0o200  # the next planner overwrites it
    (row,) = benchmark.read_table("cv_folds", "longer")
    assert (
        0 < float(row["fold 3"]) == pytest.approx(read_json(model.get_fold(3).summary_file)["foreground_mean"]["Dice"])
    )
    shutil.copytree(model.path, results / dataset.name / model.name)
    flags = ("-c", "3d_fullres", "-f", 0, 3, "-np", 1, "-tr", "nnUNetTrainerUNesT", "-p", "nnUNetPlans_longer")
    run_in_process("nnUNetv2_find_best_configuration", dataset.id, *flags)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1400, 375])
def test_the_report_opens_offline(benchmark, tmp_path, width):
    report, requests = shutil.copy(benchmark.directory / "out/report.html", tmp_path / "alone.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert requests == [report.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 20 and min(widths) > 0
        assert page.locator("b").count() == 0
        assert "<b>x" in page.inner_text("#cv_structures")
        assert "diverging, fold 0" in page.inner_text("#missing")
        assert "budgets differed" in page.inner_text("#budget")
        assert "variance between training seeds" in page.inner_text("#test")


def test_the_printed_command_and_the_predictor_reproduce_the_test_scores(benchmark, tmp_path):
    expected = [row["dice"] for row in benchmark.read_table("test_cases", "longer")]
    assert benchmark.output.count("nnUNetv2_msr predict") == 2
    command = shlex.split(benchmark.output.split("To predict with longer:\n")[1].splitlines()[0])
    images, results_directory = benchmark.dataset.raw / "imagesTs", benchmark.directory / "results"
    run_in_process(*command, "-i", images, "-o", tmp_path / "command", nnUNet_results=str(results_directory))
    assert evaluate_test_masks(benchmark, tmp_path / "command") == expected
    Predictor(benchmark.get_model("*_longer__*").path, postprocess=True).predict_folder(images, tmp_path / "predictor")
    assert evaluate_test_masks(benchmark, tmp_path / "predictor") == expected


def test_a_rerun_does_only_what_is_missing(benchmark):
    checkpoints = benchmark.directory.glob("results/*/*/*/checkpoint_final.pth")
    mtimes, expected = {file: file.stat().st_mtime_ns for file in checkpoints}, benchmark.read_table("cv_cases")
    next(benchmark.get_model("nnUNetTrainer__*").get_fold(0).validation_directory.glob("*.npz")).unlink()
    output = benchmark.run(run_in_process)
    assert "3 of 6 jobs to do" in output
    assert output.count("jobs to do") == 1
    assert len(mtimes) == 4 and {file: file.stat().st_mtime_ns for file in mtimes} == mtimes
    assert benchmark.read_table("cv_cases") == expected


@pytest.fixture(scope="module")
def single_fold(benchmark, tmp_path_factory):
    """The output of a rerun with one model and one fold, beside the references themselves under other values."""
    directory = tmp_path_factory.mktemp("single_fold")
    # The copy includes the ensemble of two folds, which must not be reused.
    shutil.copytree(benchmark.directory, directory, dirs_exist_ok=True)
    for mask_directory in directory.glob("out/predictions/*/fold_*"):
        shutil.rmtree(mask_directory)
    (directory / "variants.json").write_text(json.dumps({"longer": VARIANTS["longer"]}))
    (directory / "tool").mkdir()
    for file in benchmark.dataset.raw.glob("labelsT?/*"):
        sitk.WriteImage(sitk.ReadImage(file) * 10, directory / "tool" / file.name)
    rows = [f"{name},{10 * value}" for name, value in LABELS_TO_ESCAPE.items()]
    (directory / "mapping.csv").write_text("\n".join(["structure,tool", *rows]))
    flags = ["-d", benchmark.dataset.id, "--variants", directory / "variants.json", "-f", 3, *BUDGET]
    flags += ["--masks", f"tool={directory / 'tool'}", "--mapping", directory / "mapping.csv", "--baseline", "tool"]
    variables = {"nnUNet_results": str(directory / "results")}
    run_in_process("nnUNetv2_msr", "benchmark", *flags, "--paper_scoring", "-o", directory / "out", **variables)
    return directory / "out"


def test_a_single_fold_is_its_own_ensemble(benchmark, single_fold):
    (two_folds,) = benchmark.read_table("test_folds", "longer")
    (one_fold,) = read_csv(single_fold / "tables/test_folds.csv")
    assert one_fold[ENSEMBLE_KEY] == one_fold["fold 3"] == two_folds["fold 3"] != two_folds[ENSEMBLE_KEY]
    assert not any(single_fold.glob("predictions/*/fold_*"))


@pytest.mark.parametrize("key", ["cv", "test"])
def test_outside_masks_stand_beside_the_models(single_fold, key):
    tool, model = read_csv(single_fold / f"tables/{key}_ranking.csv")
    assert [tool[column] for column in ("model", "dice", "training_steps")] == ["tool", "1", ""]
    assert model["training_steps"] == "36" and float(model["forward_gflops"]) > 0
    assert {row["second"] for row in read_csv(single_fold / f"tables/{key}_structure_tests.csv")} == {"tool"}
    perfect, trained = (float(row["DSC, %"]) for row in read_csv(single_fold / f"tables/{key}_paper.csv"))
    assert perfect == 100 > trained
    methods = (single_fold / "methods.txt").read_text("utf-8")
    assert "of which we used 1" in methods and "3 epochs of 12 steps" in methods and "ensemble" not in methods


@pytest.mark.parametrize(
    "regions", [{}, {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}]
)
def test_postprocessing_is_chosen_as_nnunet_would(ct, tmp_path, thread_pools, regions):
    reference = np.zeros((6, 20, 20), np.uint8)
    reference[1:5, 2:9, 2:9], reference[2:4, 2:4, 2:4], reference[2, 7, 7] = 1, 2, 2
    predicted = reference.copy()
    predicted[5, 18, 18] = 1  # a distant false positive
    predicted[2, 7, 7], predicted[4, 8, 2] = 1, 2  # errors inside the organ
    for name, mask in (("ref", reference), ("pred", predicted)):
        write_scan(mask, tmp_path / name / "a.nii.gz", (1, 1, 1))
    description = {"labels": {"background": 0, "a": 1, "b": 2}, "file_ending": ".nii.gz"} | regions
    plans = read_json(ct.preprocessed / "nnUNetPlans.json")
    pair = tuple(find_masks_by_case(tmp_path / name)["a"].open() for name in ("ref", "pred"))
    assert choose_postprocessing([pair], PlansManager(plans).get_label_manager(description), tmp_path) == ["1+2", "2"]
    expected = determine_postprocessing(str(tmp_path / "pred"), str(tmp_path / "ref"), plans, description, 1)
    assert load_pickle(tmp_path / "postprocessing.pkl") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_jobs_forks_never_miss_sigterm():
    script = """
import os, signal, time
from nnunetv2_msr.benchmark.jobs.worker import install_signal_handlers
install_signal_handlers()
for _ in range(20):
    if (child := os.fork()) == 0:
        time.sleep(0.5)
        os._exit(0)
    os.kill(child, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
