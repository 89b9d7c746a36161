import os

# Tests run in parallel, so each takes one core. Set before torch and nnU-Net load.
os.environ.update(OMP_NUM_THREADS="1", nnUNet_def_n_proc="1")
# Stock trainers take all cores anyway. A thread that spins while another waits for a core wastes most of its time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["PYTHONFAULTHANDLER"] = "1"  # a command that crashes in a library shows its Python stack

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and nnU-Net imports Triton

import datasets
import stock_models
from nnunetv2_msr.benchmark.jobs.worker import run_job
from worker_cache import create_or_copy

settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("nnunet data é")
    for name in ("raw", "preprocessed"):
        (root / name).mkdir()
        os.environ[f"nnUNet_{name}"] = str(root / name)
    return root


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """An empty nnUNet_results for each test, and no run settings."""
    for name in [name for name in os.environ if name.startswith("nnUNet_msr_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    (tmp_path / "results").mkdir()
    return tmp_path / "results"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def forbid_fallbacks(capfd):
    """A kernel that fails its first-use check must fail a test."""
    yield
    output = "".join(capfd.readouterr())
    assert "reference implementation runs" not in output
    assert "kernels failed" not in output


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Run a benchmark's jobs in this process. test_benchmark.py tests their real processes."""

    def run_jobs(jobs):
        for job in jobs:
            job.prepare_command()
            with mock.patch.dict(os.environ, nnUNet_n_proc_DA="0"):
                run_job(job)
            yield job, job.describe_failure("No result")

    monkeypatch.setattr("nnunetv2_msr.benchmark.runner.open_local_executor", lambda _: nullcontext(run_jobs))


@pytest.fixture(scope="session")
def shared():
    if "MSR_SHARED" not in os.environ:
        pytest.skip("set MSR_SHARED to the directory of real scans and reference outputs")
    return Path(os.environ["MSR_SHARED"])


@pytest.fixture(scope="session")
def get_dataset(data_root, tmp_path_factory):
    def get(name, create):
        dataset = datasets.Dataset(data_root, name)
        create_or_copy(tmp_path_factory, name, [dataset.raw, dataset.preprocessed], lambda: create(dataset))
        return dataset

    return get


@pytest.fixture(scope="session")
def ct(get_dataset):
    return get_dataset("Dataset001_CT", datasets.create_ct)


@pytest.fixture(scope="session")
def regions(get_dataset):
    return get_dataset("Dataset002_Regions", datasets.create_regions)


@pytest.fixture(scope="session")
def rasters(get_dataset):
    return get_dataset("Dataset003_Rasters", datasets.create_rasters)


@pytest.fixture(scope="session")
def stock_model(ct, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / ct.name / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    create_or_copy(tmp_path_factory, "stock_model", [directory], lambda: stock_models.train_model(ct, directory))
    with mock.patch.dict(os.environ, nnUNet_results=str(tmp_path_factory.mktemp("results"))):
        ct.trainer("UNetControl", "3d_fullres").do_split()  # writes splits_final.json, as the training did
    return directory
