"""Creates the optimizer that a recipe specifies."""

import math

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from nnunetv2_msr.model.settings import Recipe
from nnunetv2_msr.training.optim.muon import Muon, find_hidden_weights


def create_optimizer(network: nn.Module, recipe: Recipe, learning_rate: float, weight_decay: float) -> Optimizer:
    """Return a fused optimizer. Checkpoints store its groups by index: decay, no decay and, for Muon, hidden weights.

    Args:
        network: Supplies the parameters.
        recipe: Selects the optimizer, its momentum and the parameters that decay.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of the groups that have one.
    """
    hidden_weights = (
        find_hidden_weights(network, recipe.muon_limit or math.inf) if recipe.optimizer == "muon" else set()
    )
    decay: list[nn.Parameter] = []
    no_decay: list[nn.Parameter] = []
    hidden: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        has_decay = recipe.decay_all_parameters or (parameter.ndim > 1 and not name.endswith("positions"))
        (hidden if parameter in hidden_weights else decay if has_decay else no_decay).append(parameter)
    groups = [{"params": decay, "weight_decay": weight_decay}, {"params": no_decay, "weight_decay": 0.0}]
    if recipe.optimizer == "muon":
        groups.append({"params": hidden, "weight_decay": weight_decay})
        return Muon(groups, learning_rate, betas=(recipe.momentum, recipe.beta2), fused=True)
    if recipe.optimizer == "adamw":
        return AdamW(groups, learning_rate, betas=(recipe.momentum, recipe.beta2), fused=True)
    optimizer = SGD(groups, learning_rate, momentum=recipe.momentum, fused=True)
    for parameter in network.parameters():
        # The fused kernel would leave these uninitialized if the first step were skipped.
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
