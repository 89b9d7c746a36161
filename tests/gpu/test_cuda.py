"""What only a GPU can show. benchmarks/gpu.sh runs these."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from datasets import SHORT, TINY, read_json, run
from nnunetv2_msr import create_network, ops
from nnunetv2_msr.training.data.spatial import warp
from nnunetv2_msr.training.trainers import nnUNetTrainerMSRUNet

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("forbid_fallbacks"),
]
CUDA = torch.device("cuda")
WARMUP_STEP_COUNT = 2  # an eager step, and the capture


@pytest.mark.parametrize("preset", ["msr-unet", "msr-unet-paper", "missformer", "unest", "unest-s"])
@pytest.mark.parametrize("patch_size", [(56, 40), (40, 56, 40)])
def test_agrees_with_the_cpu_under_the_predictors_autocast(preset, patch_size):
    network = create_network(preset, input_channels=1, num_classes=3, patch_size=patch_size, precision="float32").eval()
    x = torch.randn(2, 1, *patch_size)
    with torch.inference_mode():
        expected = network(x)
    network.to(CUDA).precision = "auto"
    with torch.inference_mode(), torch.autocast("cuda"):
        logits = network(x.to(CUDA)).cpu()
    assert logits.dtype == torch.float32
    assert (logits - expected).norm() / expected.norm() < 0.1


def test_warping_agrees_with_the_cpu():
    inputs = (torch.randn(2, 1, 20, 20, 20), torch.randint(-1, 9, (2, 1, 20, 20, 20)).short(), torch.randn(2, 3, 3))
    images, labels = warp(*inputs, (12, 12, 12))
    on_gpu = warp(*(tensor.to(CUDA) for tensor in inputs), (12, 12, 12))
    torch.testing.assert_close(on_gpu[0].cpu(), images, atol=1e-3, rtol=0)
    assert (on_gpu[1].cpu() != labels).float().mean() < 0.001


@pytest.mark.parametrize("name", ["MSRUNet", "UNesT", "UNesTBridge", "UNetControl", "MSRUNet_paper"])
@pytest.mark.parametrize("data", ["ct", "regions"])
def test_a_step_never_waits_for_the_gpu(request, name, data):
    dataset = request.getfixturevalue(data)
    trainer = dataset.trainer(name, "3d_fullres", dataset.plans(SHORT, {"recipe": {"iterations": 30}}), device=CUDA)
    trainer.on_train_start()
    try:
        for _ in range(WARMUP_STEP_COUNT):
            trainer.train_step(next(trainer.dataloader_train))
        trainer.validation_step(next(trainer.dataloader_val))
        torch.cuda.set_sync_debug_mode("error")
        losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(20)]
        losses += [trainer.validation_step(next(trainer.dataloader_val))["loss"] for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        trainer.dataloader_train._finish()
        trainer.dataloader_val._finish()
    assert torch.stack(losses).isfinite().all()


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [("MSRUNet", "muon"), ("UNesT", "adamw"), ("UNetControl", "sgd")]
    + [(name, "muon") for name in ("MISSFormer", "UNETR", "SegResNet")]
    # SwinUNETR normalizes two positions here, so its deepest gradients are rounding errors, which Muon would amplify.
    + [("SwinUNETR", "sgd")],
)
def test_replayed_steps_move_the_weights_as_plain_ones_do(ct, monkeypatch, name, optimizer):
    block = {"network": {"precision": "float32"}, "recipe": {"iterations": 10, "optimizer": optimizer}}
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    moves = []
    for replayed in (False, True):
        monkeypatch.setenv("nnUNet_cuda_graphs", str(replayed))
        trainer = ct.trainer(name, "2d", ct.plans(SHORT, block), device=CUDA)
        trainer.initialize()
        start = weights(trainer)
        trainer.run_training()
        assert ("CUDA graph" in Path(trainer.log_file).read_text()) == replayed
        moves.append(weights(trainer) - start)
    assert (moves[1] - moves[0]).norm() < 0.1 * moves[0].norm()


def train_and_get_losses(trainer):
    trainer.run_training()
    return np.array([trainer.logger.get_value(key, step=None) for key in ("train_losses", "val_losses")])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("data", "name", "configuration"),
    [("ct", "MSRUNet", "2d"), ("ct", "UNetControl", "3d_fullres"), ("regions", "UNesT", "3d_fullres")],
)
def test_the_loss_follows_the_reference_operators(request, monkeypatch, data, name, configuration, dtype):
    monkeypatch.setattr("nnunetv2_msr.backends.cuda.CudaBackend.select_dtype", lambda *_: dtype)
    dataset, block = request.getfixturevalue(data), {"batch_size": 4, "recipe": {"epochs": 3, "iterations": 30}}
    trainers = [dataset.trainer(name, configuration, dataset.plans(SHORT, block), device=CUDA) for _ in range(2)]
    losses = train_and_get_losses(trainers[0])
    with ops.use_implementation("reference"):
        np.testing.assert_allclose(losses, train_and_get_losses(trainers[1]), atol=0.05)
    assert losses[0, -1] < losses[0, 0] - 0.1
    assert (trainers[0].grad_scaler is not None) == (dtype == torch.float16)


def test_a_replayed_step_skips_a_broken_batch_and_resumes_on_a_cpu(ct):
    plans = ct.plans(SHORT, TINY, {"recipe": {"iterations": 10, "dice_batches": 4}})
    trainer = ct.trainer("MSRUNet", "2d", plans, device=CUDA)
    trainer.on_train_start()
    for _ in range(WARMUP_STEP_COUNT + 1):
        trainer.train_step(batch := next(trainer.dataloader_train))
    before = weights(trainer)
    assert trainer.train_step(batch | {"data": batch["data"] * torch.nan})["loss"].isnan()
    assert torch.equal(weights(trainer), before)
    assert trainer.train_step(batch)["loss"].isfinite()
    trainer.checkpointer.save_latest()
    log = run("nnUNetv2_train", ct.id, "2d", 0, "-tr", "nnUNetTrainerMSRUNet", "-p", plans, "--c", "-device", "cpu")
    assert "Training done after 10 steps" in log


def test_a_subclass_that_changes_its_step_is_obeyed(ct):
    class nnUNetTrainerFreezing(nnUNetTrainerMSRUNet):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.network.encoder.requires_grad_(self.current_epoch == 0)
            self.encoder_at_start = copy.deepcopy(self.network.encoder.state_dict())

    plans = read_json(ct.preprocessed / f"{ct.plans(SHORT, TINY, {'recipe': {'epochs': 2, 'iterations': 6}})}.json")
    trainer = nnUNetTrainerFreezing(plans, "2d", 0, read_json(ct.raw / "dataset.json"), CUDA)
    trainer.run_training()
    torch.testing.assert_close(trainer.network.encoder.state_dict(), trainer.encoder_at_start, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "configuration"), [("MSRUNet", "2d"), ("UNesT", "3d_fullres")])
def test_a_compiled_run_learns_and_predicts(ct, name, configuration):
    plans = ct.plans(TINY, {"batch_size": 8, "recipe": {"epochs": 2, "iterations": 150}})
    log = run("nnUNetv2_train", ct.id, configuration, 0, "-tr", f"nnUNetTrainer{name}", "-p", plans, nnUNet_compile="1")
    assert "Using torch.compile" in log
    model = ct.get_model_directory(name, plans, configuration)
    assert read_json(model / "fold_0/validation/summary.json")["foreground_mean"]["Dice"] > 0.6
    predictor = nnUNetPredictor(device=CUDA)
    predictor.initialize_from_trained_model_folder(str(model), [0])
    assert predictor.predict_logits_from_preprocessed_data(torch.randn(1, 16, 30, 40)).isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_num_gpus(ct):
    plans = ct.plans(SHORT, TINY)
    assert "Mean Validation Dice" in run(
        "nnUNetv2_train", ct.id, "2d", 0, "-tr", "nnUNetTrainerUNesT", "-p", plans, "-num_gpus", 2
    )
