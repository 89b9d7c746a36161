"""A directory that is divided among several devices. Here each is the CPU, with a real worker process."""

import os
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import stock_models
from datasets import read_array
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.inference.directory import devices
from nnunetv2_msr.runtime.gpus import get_gpu_environment
from predictions import OPTIONS, assert_volumes_match_masks, get_statuses, read_rows, shrink_network, write_random_scan


@pytest.fixture(scope="module")
def model(ct, tmp_path_factory):
    return stock_models.untrained(ct, "3d_fullres", tmp_path_factory.mktemp("model"), edit=shrink_network)


@pytest.fixture
def workers(monkeypatch):
    """Make any job large enough for all devices, and collect the workers."""
    created, initialize = [], devices.Worker.__init__
    monkeypatch.setattr(devices, "VOXEL_PASSES_PER_DEVICE", 1)
    monkeypatch.setattr(devices.Worker, "__init__", lambda self, *rest: created.append(self) or initialize(self, *rest))
    return created


@pytest.fixture
def wait_for_workers(monkeypatch):
    finish = devices.Worker.finish

    def finish_when_ready(worker):
        while not worker.is_ready and worker._thread.is_alive():
            time.sleep(0.02)
        return finish(worker)

    monkeypatch.setattr(devices.Worker, "finish", finish_when_ready)


def test_workers_give_the_masks_of_one_device(model, workers, wait_for_workers, tmp_path, masks, caplog):
    single = Predictor(model, **OPTIONS)
    write_random_scan(tmp_path / "earlier/b.nii.gz", 99)
    single.predict_folder(tmp_path / "earlier", masks)
    for seed, name in enumerate("abcdefgh"):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    os.truncate(file := tmp_path / "scans/e.nii", file.stat().st_size - 20)
    single.predict_folder(tmp_path / "scans", tmp_path / "expected")

    several = Predictor(model, **OPTIONS | {"device": ["cpu", "cpu", "xpu"]})
    results = several.predict_folder(tmp_path / "scans", masks, format_message=lambda text: f"Formatted: {text}")
    assert [{result.case for result in worker.results} for worker in workers] == [{"scans_b", "h"}, set()]
    assert "xpu has failed, so the first device predicts its remaining cases. PyTorch sees no XPU" in caplog.text
    assert get_statuses(results) == dict.fromkeys([*"acdfgh", "scans_b"], "done") | {"e": "failed"}
    rows = read_rows(masks)
    assert {name: row["status"] for name, row in rows.items()} == get_statuses(results) | {"b": "done"}
    assert rows["e"]["message"].startswith("Formatted: ")
    assert_volumes_match_masks(masks, rows.values())
    for result in filter(lambda result: result.mask, results):
        assert np.array_equal(read_array(masks / result.mask), read_array(tmp_path / "expected" / result.input))

    results = several.predict_folder(tmp_path / "scans", masks, resume=True)
    assert ({result.status for result in results}, len(workers)) == ({"kept", "failed"}, 2)


def test_a_worker_that_is_not_ready_in_time_is_stopped(model, workers, tmp_path, masks, caplog, monkeypatch):
    (tmp_path / "slow_worker.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(devices, "WORKER_MODULE", "slow_worker")
    for seed, name in enumerate("ab"):
        write_random_scan(tmp_path / f"scans/{name}.nii", seed)
    results = Predictor(model, **OPTIONS | {"device": ["cpu"] * 4}).predict_folder(tmp_path / "scans", masks)
    assert (get_statuses(results), len(workers)) == ({"a": "done", "b": "done"}, 1)
    assert not psutil.pid_exists(workers[0]._process.pid)
    assert "has failed" not in caplog.text


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([], [0]), ([1, 2], [3]), ([9], [9]), ([1, 1, 3, 1], [3, 3]), ([4, 5, 4, 9, 5], [9, 9, 9])],
)
def test_cases_are_balanced_over_no_more_devices_than_they_need(sizes, expected):
    tasks = [SimpleNamespace(inputs=SimpleNamespace(network_voxels=size)) for size in sizes]
    further = devices.FurtherDevices(["cuda:1", "cuda:2"], None, pass_count=devices.VOXEL_PASSES_PER_DEVICE // 4)
    groups = devices.divide_tasks(tasks, further)
    assert [sum(task.inputs.network_voxels for task in group) for group in groups] == expected


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("3, 5", "5"), ("GPU-a,GPU-b", "GPU-b"), ("3", "")])
def test_a_gpu_index_counts_among_the_visible_gpus(monkeypatch, visible, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert get_gpu_environment(1) == {"CUDA_VISIBLE_DEVICES": expected}


@pytest.mark.parametrize("device", ["gpu", [], ["cpu", None], ["cpu", "cuda:99"]])
def test_an_invalid_device_is_named(model, device):
    with pytest.raises(UserError, match="`device="):
        Predictor(model, device=device)
