"""A benchmark's recipe, applied to nnU-Net's own trainers."""

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from datasets import CPU, read_json
from nnunetv2_msr.benchmark.stock_trainers import create_stock_trainer, get_epoch_seconds


@pytest.mark.parametrize(("recipe", "epoch_count"), [({"epochs": 1, "iterations": 1}, 1), ({"minutes": 1e-6}, 2)])
def test_a_stock_trainer_follows_the_recipe_under_its_own_name(ct, results, monkeypatch, recipe, epoch_count):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    monkeypatch.setattr("nnunetv2_msr.benchmark.stock_trainers.count_allocated_cores", torch.get_num_threads)
    plans = read_json(ct.preprocessed / "nnUNetPlans.json") | {"continue_training": False}
    plans["configurations"]["2d"]["batch_size"] = 2
    arguments = {"configuration": "2d", "fold": 0, "dataset_json": read_json(ct.raw / "dataset.json"), "device": CPU}
    trainer = create_stock_trainer(nnUNetTrainer, recipe, plans=plans, **arguments)
    trainer.run_training()
    assert len(get_epoch_seconds(trainer)) == epoch_count  # the first epoch of a timed run does not count
    file = results / ct.name / "nnUNetTrainer__nnUNetPlans__2d/fold_0/checkpoint_final.pth"
    assert torch.load(file, weights_only=False)["trainer_name"] == "nnUNetTrainer"
    assert [name for name in vars(trainer) if hasattr(nnUNetTrainer, name)] == []
