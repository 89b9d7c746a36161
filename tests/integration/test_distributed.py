"""Two gloo ranks on the CPU, started by torchrun."""

import re
import socket
import subprocess

import pytest
import torch

import distributed_step
from datasets import CPU, SHORT, TINY, get_trainer_from_args, read_json, run
from doc_examples import read_examples, split_command


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture
def rendezvous():
    return ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]


def test_the_gradients_equal_those_of_one_process_on_the_whole_batch(ct, regions, tmp_path, rendezvous):
    # An odd batch, with the batch's Dice (2d), with each sample's, with an ignore label, and pooled over batches.
    block = {"batch_size": 3, "network": {"precision": "float32"}}
    cases, expected = [], []
    for dataset, name, configuration, dice_batches in (
        (ct, "MSRUNet", "2d", 1),
        (ct, "UNesT", "3d_fullres", 1),
        (regions, "UNesT", "3d_fullres", 1),
        (regions, "UNesT", "3d_fullres", 4),
    ):
        plans = dataset.plans(SHORT, TINY, block, {"recipe": {"dice_batches": dice_batches}})
        arguments = (dataset.name, configuration, 0, f"nnUNetTrainer{name}", plans)
        trainer = get_trainer_from_args(*arguments, device=CPU)
        trainer.on_train_start()
        batch = next(trainer.dataloader_train)
        cases.append((arguments, batch))
        expected.append(distributed_step.compute_gradients(trainer, batch, slice(None)))
    torch.save(cases, tmp_path / "cases.pt")
    run("torchrun", *rendezvous, "--nproc-per-node", 2, distributed_step.__file__, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "gradients.pt"), expected, atol=1e-5, rtol=1e-3)


def test_two_nodes_of_a_timed_run_stop_together_and_split_the_validation(ct, rendezvous):
    plans = ct.plans(TINY, {"batch_size": 4, "recipe": {"minutes": 0.05, "iterations": 7}})
    example = split_command(read_examples("clusters.md")[1])
    split = example.index("--no-python")
    command, train = [*example[:split], *rendezvous, "--nproc-per-node", "1"], [*example[split:], "-p", plans]
    nodes = [
        subprocess.Popen(
            [*command, "--node-rank", str(rank), *train, "-device", "cpu"], stdout=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    first, second = (re.findall(r"train_loss \S+|Training done after \d+ steps", output) for output in outputs)
    assert first == second
    assert "Training done" in first[-1]
    assert [output.count("predicting") for output in outputs] == [3, 2]
    summary = read_json(ct.get_model_directory("UNesT", plans, "3d_fullres") / "fold_all/validation/summary.json")
    assert len(summary["metric_per_case"]) == 5
