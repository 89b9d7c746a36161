"""Compilation and activation checkpointing. Neither changes the weights' names or what the network computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.residual import BasicBlockD
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.layers import ResidualBlock, UpStage
from nnunetv2_msr.networks.msr_blocks import Block
from nnunetv2_msr.networks.stem import ConvBlock, FinalExpansion
from nnunetv2_msr.networks.unest import TransformerLayer
from nnunetv2_msr.training.fallback import report_fallback
from nnunetv2_msr.training.loss import as_list

RECOMPUTED_BLOCKS = (
    Block,
    ConvBlock,
    FinalExpansion,
    TransformerLayer,
    ResidualBlock,
    UpStage,
    StackedConvBlocks,
    BasicBlockD,
)


def _run_checkpointed(forward: Callable[..., Any], *inputs: Any) -> Any:
    return checkpoint(forward, *inputs, use_reentrant=False) if torch.is_grad_enabled() else forward(*inputs)


def recompute_activations(module: nn.Module) -> None:
    """Make each outermost block of `module` save only its input for the backward pass."""
    if isinstance(module, RECOMPUTED_BLOCKS):
        module.forward = partial(_run_checkpointed, module.forward)  # type: ignore[method-assign]
    else:
        for child in module.children():
            recompute_activations(child)


def compile_network(
    network: SegmentationNetwork, batch_size: int, options: dict[str, Any], log: Callable[..., None]
) -> Any:
    """Return the compiled `network`, or `network` itself with a FallbackWarning if compilation fails.

    Both passes are compiled here, so that the time does not count against the run's limit.

    Args:
        network: The network, on its device.
        batch_size: The batch size of this rank.
        options: The keyword arguments of the forward pass.
        log: The trainer's `print_to_log_file`.
    """
    compiled = torch.compile(network.train(), dynamic=False)
    image = torch.randn(batch_size, *network.input_shape, device=next(network.parameters()).device)
    network(image, **options)  # the compiler traces only kernels that have passed their first-use check
    try:
        torch.stack([output.mean() for output in as_list(compiled(image, **options))]).sum().backward()
    except Exception as error:  # a compiler can fail in any way
        report_fallback("torch.compile failed, so training continues without it.", error, log)
        return network
    finally:
        network.zero_grad()
    log("Using torch.compile.")
    return compiled
