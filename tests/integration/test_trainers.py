"""Trainers on generated data sets: networks, recipes, subclasses and memory."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch.profiler import profile

import datasets
from datasets import CPU, HAS_BFLOAT16_KERNELS, SHORT, TINY, read_array, read_json
from nnunetv2_msr.backends import Backend
from nnunetv2_msr.planning.cost import measure_cost
from nnunetv2_msr.training.acceleration import recompute_activations
from nnunetv2_msr.training.trainers import nnUNetTrainerMSRUNet

TRAINERS = ["MSRUNet", "MSRUNet_paper", "MISSFormer", "UNesT", "UNesT_paper", "UNesTBridge", "UNetControl"]
FULL_LENGTH = {"recipe": {"epochs": 1000}}  # no budget, so the plans' own scale
FLOAT32 = {"network": {"precision": "float32"}}
requires_bfloat16_kernels = pytest.mark.skipif(not HAS_BFLOAT16_KERNELS, reason="needs a CPU with bfloat16 kernels")


def compute_gradients(trainer, batch):
    torch.manual_seed(0)
    trainer.network.zero_grad()
    trainer.loss(trainer.network(batch["data"]), batch["target"]).backward()
    return {name: parameter.grad for name, parameter in trainer.network.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
@pytest.mark.parametrize("name", TRAINERS)
def test_every_parameter_has_a_gradient_and_weights_load_with_deep_supervision_on_and_off(ct, name, configuration):
    # Large enough for every level to have several keys, and without stochastic depth, which drops whole layers.
    patch_size = [64, 64] if configuration == "2d" else [32, 32, 64]
    options = {} if name == "UNetControl" else {"drop_path": 0}
    trainer = ct.trainer(name, configuration, ct.plans(SHORT, {"patch_size": patch_size, "network": options}))
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    assert [key for key, grad in compute_gradients(trainer, batch).items() if grad is None or not grad.any()] == []
    parameters = dict(trainer.network.named_parameters())
    frozen = {key for key, parameter in parameters.items() if not parameter.requires_grad}
    # In the control, an instance norm follows each of these convolutions and cancels its bias.
    assert frozen == {key for key in parameters if name == "UNetControl" and key.endswith(".conv.bias")}
    assert bool(frozen) == (name == "UNetControl")
    expected = trainer.network.eval()(batch["data"])
    for enabled in (True, False):
        network = trainer.build_network_architecture(
            trainer.plans_manager, trainer.configuration_manager, 1, 4, enabled
        )
        network.load_state_dict(trainer.network.state_dict())
        output = network.eval()(batch["data"])
        assert isinstance(output, list) == enabled
        assert torch.equal(output[0] if enabled else output, expected[0] if isinstance(expected, list) else expected)


@pytest.mark.parametrize("planner", ["ExperimentPlanner", "nnUNetPlannerResEncM"])
def test_without_a_budget_the_control_is_the_plans_own_unet(ct, planner):
    source = datasets.plan_experiments([ct.id], planner)
    trainer = ct.trainer("UNetControl", "3d_fullres", ct.plans(FLOAT32, FULL_LENGTH, source=source))
    trainer.initialize()
    architecture = read_json(ct.preprocessed / f"{source}.json")["configurations"]["3d_fullres"]["architecture"]
    stock = get_network_from_plans(*architecture.values(), 1, 4, deep_supervision=True)
    for parameter in trainer.network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    stock.load_state_dict(trainer.network.state_dict())
    x = torch.randn(2, *trainer.network.input_shape)
    with torch.no_grad():
        torch.testing.assert_close(trainer.network(x), stock(x), atol=1e-3, rtol=1e-3)


def test_the_paper_trainers_keep_the_papers_settings(ct):
    def enlarge_plans(plans):
        plans["configurations"]["2d"]["patch_size"] = [512, 448]
        plans["configurations"]["3d_fullres"]["patch_size"] = [128, 128, 128]

    msr = ct.trainer("MSRUNet_paper", "2d", ct.plans(edit=enlarge_plans))
    msr.initialize()
    assert (msr.configuration_manager.patch_size, msr.batch_size, msr.clock.total_steps) == ([224, 224], 24, 37_200)
    group = msr.optimizer.param_groups[0]
    assert (type(msr.optimizer), group["lr"], group["momentum"], group["weight_decay"]) == (
        torch.optim.SGD,
        0.05,
        0.9,
        1e-4,
    )
    unest = ct.trainer("UNesT_paper", "3d_fullres", ct.plans(edit=enlarge_plans))
    steps = unest.num_epochs * unest.num_iterations_per_epoch
    assert (unest.configuration_manager.patch_size, steps, unest.recipe.warmup * steps) == ([96, 96, 96], 50_000, 500)
    assert (unest.initial_lr, unest.recipe.schedule, unest.model_settings.preset) == (1e-4, "cosine", "unest-b")
    assert unest.recipe.optimizer == "adamw"


@pytest.mark.parametrize("name", ["MSRUNet", "UNesT"])
def test_regions_ignore_label_channels_and_thick_slices(regions, name):
    trainer = regions.trainer(name, "3d_fullres", regions.plans(SHORT, TINY))
    assert all(trainer.configuration_manager.use_mask_for_norm)
    assert trainer.model_settings.network["strides"][1] == [1, 2, 2]
    trainer.run_training()
    trainer.perform_actual_validation(save_probabilities=True)
    (mask,) = (
        regions.get_model_directory(name, trainer.plans_manager.plans_name, "3d_fullres") / "fold_0/validation"
    ).glob("*.nrrd")
    assert read_array(mask).shape == (6, 56, 56)
    assert np.load(mask.with_suffix(".npz"))["probabilities"].shape == (3, 6, 56, 56)
    assert list(read_json(mask.parent / "summary.json")["mean"]) == ["(1, 2, 3)", "(2, 3)", "3"]


def test_a_second_validation_rewrites_its_files_keeps_the_users_and_plans_no_memory(ct):
    plans = ct.plans(SHORT)
    ct.trainer("UNetControl", "2d", plans).run_training()
    trainer = ct.trainer("UNetControl", "2d", plans)
    maybe_load_checkpoint(trainer, continue_training=False, validation_only=True)
    directory, (training, (case,)) = Path(trainer.output_folder, "validation"), trainer.do_split()
    directory.mkdir()
    for name in ("notes.txt", f"{case}.npz", f"{training[0]}.nii.gz"):
        (directory / name).write_text("earlier")
    trainer.perform_actual_validation()
    assert {path.name for path in directory.iterdir() if path.name[:8] != case} == {"notes.txt", "summary.json"}
    assert np.load(directory / f"{case}.npz")["probabilities"].shape == (4, 16, 24, 32)
    assert not {"memory_plan", "steps"} & vars(trainer).keys()


def test_rgb_png_images(rasters):
    trainer = rasters.trainer("UNesT", "2d", rasters.plans(SHORT, TINY))
    assert trainer.inference_allowed_mirroring_axes is None  # the labels have sides, and a PNG has no orientation
    trainer.run_training()
    trainer.perform_actual_validation()
    (mask,) = (rasters.get_model_directory("UNesT", trainer.plans_manager.plans_name, "2d") / "fold_0/validation").glob(
        "*.png"
    )
    assert read_array(mask).shape == (37, 45)


def test_the_learning_rate_warms_up_and_decays(ct):
    recipe = {"epochs": 2, "iterations": 5, "warmup": 0.2, "learning_rate": 0.01}
    trainer = ct.trainer("UNetControl", "2d", ct.plans(SHORT, {"recipe": recipe}))
    trainer.on_train_start()
    rates = []
    for _ in range(10):
        trainer.train_step(next(trainer.dataloader_train))
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert rates[:2] == pytest.approx([0.0025, 0.0075])
    assert rates[2:] == pytest.approx([0.01 * (1 - (step + 0.5) / 8) ** 0.9 for step in range(8)])


def test_gradients_are_clipped(ct):
    recipe = {"optimizer": "sgd", "clip_norm": 0.01, "weight_decay": 0, "warmup": 0, "learning_rate": 1}
    trainer = ct.trainer("UNetControl", "2d", ct.plans(SHORT, {"recipe": recipe}))
    trainer.on_train_start()
    before = [parameter.detach().clone() for parameter in trainer.network.parameters()]
    trainer.train_step(next(trainer.dataloader_train))
    update_norm = torch.nn.utils.get_total_norm(
        [a - b for a, b in zip(before, trainer.network.parameters(), strict=True)]
    )
    assert update_norm.item() == pytest.approx(0.01 * trainer.optimizer.param_groups[0]["lr"], rel=1e-2)


def test_a_subclass_overrides_attributes_optimizer_and_transforms(ct):
    transforms_built = []

    class nnUNetTrainerMine(nnUNetTrainerMSRUNet):
        def __init__(self, plans, configuration, fold, dataset_json, device):
            super().__init__(plans, configuration, fold, dataset_json, device)
            self.num_epochs, self.initial_lr = 2, 0.5

        configure_optimizers = nnUNetTrainer.configure_optimizers

        @staticmethod
        def get_training_transforms(*arguments, **options):
            transforms_built.append(arguments[3])
            return nnUNetTrainer.get_training_transforms(*arguments, **options)

    plans = read_json(ct.preprocessed / f"{ct.plans(SHORT, TINY)}.json")
    trainer = nnUNetTrainerMine(plans, "2d", 0, read_json(ct.raw / "dataset.json"), CPU)
    trainer.run_training()
    assert trainer.logger.get_value("lrs", step=None) == pytest.approx([0.5, 0.5 * 0.5**0.9])
    assert transforms_built == [(0,)]
    assert math.isfinite(trainer.logger.get_value("train_losses", step=-1))


def test_only_a_subclass_without_methods_uses_graphs(ct, monkeypatch):
    monkeypatch.setattr(Backend, "uses_graphs", lambda _: True)
    plans, dataset_json = (
        read_json(ct.preprocessed / f"{ct.plans(SHORT, TINY)}.json"),
        read_json(ct.raw / "dataset.json"),
    )
    for methods, expected in (({}, 2), ({"on_epoch_start": lambda _: None}, 0)):
        trainer = type("nnUNetTrainerCustom", (nnUNetTrainerMSRUNet,), methods)(plans, "2d", 0, dataset_json, CPU)
        trainer.initialize()
        assert len(trainer.steps.graphs) == expected


def test_bfloat16_losses_follow_float32(ct):
    losses = []
    for precision in ("float32", "bfloat16"):
        block = {"patch_size": [16, 16], "network": {"precision": precision}}
        trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY, block, {"recipe": {"iterations": 3}}))
        trainer.on_train_start()
        losses.append(torch.stack([trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(3)]))
    assert 0 < (losses[0] - losses[1]).abs().max() < 0.05


def test_stock_pretrained_weights_load_all_but_the_heads(ct):
    source, target = (ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY, {"recipe": {"seed": seed}})) for seed in (1, 2))
    source.run_training()
    target.initialize()
    load_pretrained_weights(target.network, f"{source.output_folder}/checkpoint_final.pth")
    for key, value in target.network.state_dict().items():
        assert torch.equal(value, source.network.state_dict()[key]) == ("seg_layers" not in key)


@pytest.mark.parametrize(("batch_size", "recomputed"), [(2, False), (48, True)])
def test_a_cpu_run_recomputes_only_where_it_would_take_more_memory_than_stock(ct, batch_size, recomputed):
    def enlarge_plans(plans):
        plans["configurations"]["2d"] |= {"patch_size": [256, 256], "batch_size": 48}

    trainer = ct.trainer("UNesT", "2d", ct.plans({"batch_size": batch_size}, FULL_LENGTH, edit=enlarge_plans))
    trainer.on_train_start()
    assert ("recomputed" in Path(trainer.log_file).read_text()) == recomputed
    assert any("forward" in vars(module) for module in trainer.network.modules()) == recomputed


def measure_peak_bytes(function):
    with profile(profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


@pytest.mark.parametrize(
    ("name", "configuration", "patch_size"),
    [("MSRUNet", "2d", [192, 192]), ("UNesT", "3d_fullres", [48, 64, 64]), ("UNetControl", "3d_fullres", [32, 48, 48])],
)
class TestMemory:
    @pytest.fixture
    def trainer(self, ct, name, configuration, patch_size, precision, monkeypatch):
        monkeypatch.setattr("nnunetv2_msr.ops.cpu.layers.CACHED_VALUES", 0)  # fused attention, as on a GPU
        block = {"patch_size": patch_size, "network": {"precision": precision}}
        trainer = ct.trainer(name, configuration, ct.plans(SHORT, block, {} if name == "UNetControl" else TINY))
        trainer.on_train_start()
        assert trainer.dtype == getattr(torch, precision)
        return trainer

    @pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=requires_bfloat16_kernels)])
    def test_the_estimate_matches_a_real_step(self, trainer):
        batches = [next(trainer.dataloader_train) for _ in range(2)]
        weight_bytes = sum(parameter.nbytes for parameter in trainer.network.parameters())
        measured = weight_bytes + measure_peak_bytes(lambda: [trainer.train_step(batch) for batch in batches])
        estimate = measure_cost(trainer._build_network).estimate_tensor_bytes(2, trainer.dtype.itemsize)
        assert estimate == pytest.approx(measured, rel=0.15)

    @pytest.mark.parametrize("precision", ["bfloat16" if HAS_BFLOAT16_KERNELS else "float32"])
    def test_recomputing_saves_memory_and_keeps_the_gradients(self, trainer):
        batch, results = next(trainer.dataloader_train), []
        keys = list(trainer.network.state_dict())
        plain_bytes = measure_peak_bytes(lambda: results.append(compute_gradients(trainer, batch)))
        recompute_activations(trainer.network)
        assert measure_peak_bytes(lambda: results.append(compute_gradients(trainer, batch))) < 0.85 * plain_bytes
        torch.testing.assert_close(*results)
        assert list(trainer.network.state_dict()) == keys
