"""What a fold's result records about its training: the budget, the steps, the hardware and the network's FLOPs."""

import copy
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnunetv2_msr.benchmark.adoption.source import TrainedFold
from nnunetv2_msr.benchmark.jobs import usage
from nnunetv2_msr.benchmark.stock_trainers import get_epoch_seconds
from nnunetv2_msr.training.base import Trainer

PACKAGES = ("nnunetv2_msr", "nnunetv2", "torch")
MAX_CURVE_POINTS = 250


def describe_budget(trainer: Any, recipe: dict[str, Any]) -> tuple[str, Literal["minutes", "epochs"]]:
    """Return the budget as text, and its unit."""
    if minutes := trainer.recipe.minutes if isinstance(trainer, Trainer) else recipe.get("minutes"):
        return f"{minutes:g} minutes", "minutes"
    return f"{trainer.num_epochs} epochs of {trainer.num_iterations_per_epoch} steps", "epochs"


def describe_environment(device: torch.device, adopted: TrainedFold | None) -> dict[str, Any]:
    """Return the device and the versions of the training. Of an `adopted` fold's, nnU-Net records only some."""
    if adopted is None:
        versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
        return {"device": usage.get_device_name(device), "versions": versions}
    attributes = adopted.read_attributes()
    return {
        "device": attributes.get("gpu_name") or attributes.get("device", "").upper(),
        "versions": f"torch {attributes['torch_version']}" if "torch_version" in attributes else "",
    }


def describe_history(trainer: Any) -> dict[str, Any]:
    """Return the training's steps, minutes and learning curves."""
    history, elapsed_seconds = trainer.logger.get_checkpoint(), np.cumsum(get_epoch_seconds(trainer))
    curve_epochs = slice(0, len(elapsed_seconds), len(elapsed_seconds) // MAX_CURVE_POINTS + 1)
    is_plugin_trainer = isinstance(trainer, Trainer)
    return {
        "steps": trainer.clock.steps if is_plugin_trainer else trainer.count_steps(),
        "training_minutes": (trainer.clock.seconds if is_plugin_trainer else float(elapsed_seconds[-1])) / 60,
        "curve_minutes": (elapsed_seconds[curve_epochs] / 60).tolist(),
        "curve_loss": [float(value) for value in history["train_losses"][curve_epochs]],
        "curve_dice": [float(value) for value in history["mean_fg_dice"][curve_epochs]],
    }


@torch.no_grad()
def count_forward_gflops(trainer: Any) -> float | None:
    """Count one patch's forward pass on the meta device. None for a network whose operations depend on its input."""
    network = trainer.network
    # A copy is made with these in place of the weights, so that none is duplicated.
    memo = {id(tensor): torch.empty_like(tensor, device="meta") for tensor in network.buffers()}
    memo |= {id(weight): nn.Parameter(torch.empty_like(weight, device="meta")) for weight in network.parameters()}
    patch = torch.empty(1, trainer.num_input_channels, *trainer.configuration_manager.patch_size, device="meta")
    try:
        with FlopCounterMode(display=False) as counter:
            copy.deepcopy(network, memo)(patch)
    except Exception as error:  # any network may be benchmarked, and a trained fold must not fail here
        trainer.print_to_log_file(f"The network's FLOPs are not counted: {error}")
        return None
    return counter.get_total_flops() / 1e9
