"""Training under signals, repeated commands, a full disk and non-finite input."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from datasets import SHORT, TINY, assert_terminated, get_program_path, run, run_in_process
from nnunetv2_msr import UserError
from nnunetv2_msr.model.checkpoints import read_checkpoint
from nnunetv2_msr.runtime.threads import count_allocated_cores

THREE_EPOCHS = {"recipe": {"epochs": 3, "iterations": 4, "dice_batches": 4}}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)


def add_step_callback(trainer, callback):
    train_step = trainer.train_step

    def step(batch):
        output = train_step(batch)
        callback(trainer.clock.steps)
        return output

    trainer.train_step = step


def stop_after(trainer, step_count):
    """Send SIGTERM as the last of `step_count` steps begins."""
    add_step_callback(trainer, lambda steps_done: steps_done == step_count - 1 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer.run_training()


def resume_trainer(dataset, plans):
    trainer = dataset.trainer("UNesT", "2d", plans, resume=True)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    return trainer


def test_a_seed_repeats_a_run_with_any_number_of_workers(ct, monkeypatch):
    def train(seed, workers):
        monkeypatch.setenv("nnUNet_n_proc_DA", workers)
        trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY, {"recipe": {"seed": seed, "iterations": 5}}))
        trainer.run_training()
        return trainer

    first = train(1, "0")
    assert_same_weights(first, train(1, str(count_allocated_cores() + 1)))
    with pytest.raises(AssertionError):
        assert_same_weights(first, train(2, "0"))


def test_a_stopped_run_resumes_to_identical_weights(ct):
    blocks = (SHORT, TINY, THREE_EPOCHS, {"network": {"drop_path": 0.3}})
    uninterrupted = ct.trainer("UNesT", "2d", ct.plans(*blocks))
    uninterrupted.run_training()
    plans = ct.plans(*blocks)
    trainer = ct.trainer("UNesT", "2d", plans)
    for step_count in (4, 6, 12):  # at the end of an epoch, within one, and at the end of the run
        stop_after(trainer, step_count)
        trainer = resume_trainer(ct, plans)
        assert trainer.clock.steps == step_count
    trainer.run_training()
    assert_same_weights(trainer, uninterrupted)
    assert {len(values) for values in trainer.logger.get_checkpoint().values()} == {3}


def test_a_timed_run_counts_the_time_before_a_stop(ct):
    plans = ct.plans(TINY, {"recipe": {"minutes": 0.05, "iterations": 1000}})
    first = ct.trainer("UNesT", "2d", plans)
    stop_after(first, 2)
    trainer = resume_trainer(ct, plans)
    assert trainer.clock.seconds == first.clock.seconds > 0
    seconds = [trainer.clock.seconds]
    add_step_callback(trainer, lambda _: seconds.append(trainer.clock.seconds))
    trainer.run_training()
    assert seconds == sorted(seconds)
    assert seconds[-2] < 3 <= seconds[-1]


def test_a_damaged_checkpoint_is_skipped(ct):
    plans = ct.plans(SHORT, TINY, THREE_EPOCHS)
    first = ct.trainer("UNesT", "2d", plans)
    stop_after(first, 6)
    os.truncate(Path(first.output_folder, "checkpoint_latest.pth"), 1000)
    trainer = resume_trainer(ct, plans)
    assert trainer.clock.steps == 4
    assert "checkpoint_latest.pth cannot be read" in Path(trainer.log_file).read_text()
    os.truncate(Path(first.output_folder, "checkpoint_best.pth"), 0)
    with pytest.raises(UserError, match="No checkpoint"):
        resume_trainer(ct, plans)


def test_a_finished_run_is_neither_overwritten_nor_scored_on_its_training_cases(ct):
    plans = ct.plans(SHORT, TINY)
    first = ct.trainer("UNesT", "2d", plans)
    first.run_training()
    with pytest.raises(UserError, match="trained on 1 of the validation cases of fold 1"):
        ct.trainer("UNesT", "2d", plans, fold=1).load_checkpoint(f"{first.output_folder}/checkpoint_final.pth")
    before = {path: path.read_bytes() for path in Path(first.output_folder).glob("*.pth")}
    with pytest.raises(UserError, match="--c"):
        ct.trainer("UNesT", "2d", plans).run_training()
    assert {path: path.read_bytes() for path in Path(first.output_folder).glob("*.pth")} == before


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(ct):
    resource = pytest.importorskip("resource")
    plans = ct.plans(SHORT, TINY, THREE_EPOCHS)
    trainer = ct.trainer("UNesT", "2d", plans)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    add_step_callback(
        trainer, lambda steps_done: steps_done == 5 and resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    )
    try:
        with pytest.raises(UserError, match="disk full"):
            trainer.run_training()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path(trainer.output_folder).glob(".*"))
    assert resume_trainer(ct, plans).clock.steps >= 4


def test_out_of_memory_names_the_batch_size_setting(ct):
    def raise_out_of_memory(_steps):
        raise torch.OutOfMemoryError

    trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY))
    add_step_callback(trainer, raise_out_of_memory)
    with pytest.raises(UserError, match="smaller nnUNet_msr_batch_size"):
        trainer.run_training()


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
@pytest.mark.parametrize(("nan_steps", "completes"), [({0}, True), ({1, 6}, True), ({5, 6, 7}, False)])
def test_a_single_nan_step_is_skipped_and_repeated_ones_stop_the_run(ct, optimizer, nan_steps, completes):
    plans = ct.plans(SHORT, TINY, THREE_EPOCHS, {"recipe": {"optimizer": optimizer}})
    trainer = ct.trainer("UNesT", "2d", plans)
    train_step = trainer.train_step
    trainer.train_step = lambda batch: train_step(
        batch | {"data": batch["data"] * torch.nan} if trainer.clock.steps in nan_steps else batch
    )
    if completes:
        trainer.run_training()
    else:
        with pytest.raises(UserError, match="not finite"):
            trainer.run_training()
    resumed = resume_trainer(ct, plans)
    assert resumed.clock.steps == (12 if completes else 4)
    assert all(parameter.isfinite().all() for parameter in resumed.network.parameters())


@pytest.mark.parametrize(
    ("send_signal", "number"),
    [(os.killpg, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["scheduler", "out of memory"],
)
def test_the_command_resumes_after_a_signal_and_leaves_no_worker(ct, send_signal, number):
    plans = ct.plans(SHORT, TINY, {"recipe": {"epochs": 12, "iterations": 5}})
    arguments = [str(ct.id), "2d", "0", "-tr", "nnUNetTrainerUNesT", "-p", plans, "-device", "cpu"]
    directory = ct.get_model_directory("UNesT", plans, "2d") / "fold_0"
    environment = os.environ | {"nnUNet_n_proc_DA": "1"}
    with psutil.Popen(
        [get_program_path("nnUNetv2_train"), *arguments], env=environment, start_new_session=True
    ) as process:
        while process.poll() is None and not (directory / "checkpoint_latest.pth").exists():
            time.sleep(0.01)
        workers = process.children(recursive=True)
        send_signal(process.pid, number)
        assert process.wait(60) == (143 if number == signal.SIGTERM else -number)
    assert "Resuming from" in run_in_process("nnUNetv2_train", *arguments, "--c")
    assert workers
    assert_terminated(workers)
    final = read_checkpoint(directory / "checkpoint_final.pth")
    assert {len(values) for values in final["logging"].values()} == {12}
    assert final["msr_progress"]["steps"] == 60


def test_a_missing_compiler_falls_back_with_one_warning(ct, tmp_path):
    arguments = (ct.id, "2d", 0, "-tr", "nnUNetTrainerUNetControl", "-p", ct.plans(SHORT), "-device", "cpu")
    output = run("nnUNetv2_train", *arguments, nnUNet_compile="1", CXX="/none", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert output.count("torch.compile failed") == 1
    assert "Traceback" not in output
    assert "Mean Validation Dice" in output


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_and_workers_follow_the_allocation(ct, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    allowed = os.sched_getaffinity(0)
    torch.set_num_threads(128)  # as nnUNetv2_train does on a large node
    os.sched_setaffinity(0, {min(allowed)})
    try:
        trainer = ct.trainer("UNetControl", "2d")
        trainer.initialize()
        assert (torch.get_num_threads(), trainer.worker_count) == (1, 0)
    finally:
        os.sched_setaffinity(0, allowed)
        torch.set_num_threads(1)
