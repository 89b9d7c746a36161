"""The folds' networks, optimized for inference on a device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.backends import Backend, create_backend
from nnunetv2_msr.networks.base import SegmentationNetwork, has_standard_forward
from nnunetv2_msr.networks.unet import has_plain_heads, tune_unet
from nnunetv2_msr.ops.logits import Head
from nnunetv2_msr.ops.precision import autocast

# Modules of other packages may wait for the device or keep state in Python, which a graph cannot replay.
STATIC_PACKAGES = ("nnunetv2_msr.", "dynamic_network_architectures.", "monai.", "torch.nn.")


@dataclass(frozen=True)
class InferenceNetwork:
    forward: Callable[[Tensor], Any]  # a tensor, which the next call of any fold may overwrite
    head: Head | None  # maps the output of `forward` to logits; None if it already is logits
    dtype: torch.dtype
    is_static: bool = False  # whether each new batch size captures a graph
    release_graph: Callable[[], None] = lambda: None  # frees the memory that all folds' graph holds


class _OptimizedNetwork(nn.Module):
    """Returns features if the head is detached, and otherwise logits."""

    def __init__(self, network: SegmentationNetwork, dtype: torch.dtype, backend: Backend) -> None:
        super().__init__()
        self.network, self.compute_dtype = network, dtype
        self.fuses_head = ops.uses_kernels(backend.device) and has_plain_heads(network)
        self.head = backend.optimize_for_inference(network, dtype, detach_head=self.fuses_head)

    def forward(self, samples: Tensor) -> Any:
        output = self.network.compute(samples, self.compute_dtype, return_features=self.fuses_head)
        return output[0] if self.fuses_head else output


class _SharedGraph:
    """Replays one graph for all folds, with the weights as arguments. A graph for each would keep its own output."""

    def __init__(self, network: nn.Module, backend: Backend) -> None:
        self.function, self.backend = partial(torch.func.functional_call, network), backend
        self.graphs: dict[torch.Size, Callable[..., Tensor]] = {}  # at most one

    def __call__(self, weights: dict[str, Tensor], samples: Tensor) -> Tensor:
        if samples.shape not in self.graphs:
            self.graphs.clear()
            (self.graphs[samples.shape],) = self.backend.capture(self.function, copy_outputs=False)
        return self.graphs[samples.shape](weights, samples)


def _run_with_autocast(network: nn.Module, dtype: torch.dtype, tiles: Tensor) -> Tensor:
    with autocast(tiles.device, dtype):
        return network(tiles)


def _is_static(network: nn.Module) -> bool:
    return all(type(module).__module__.startswith(STATIC_PACKAGES) for module in network.modules())


def _create_network(
    network: nn.Module, input_channels: int, patch_size: Sequence[int], backend: Backend, reduced_precision: bool
) -> InferenceNetwork:
    network = network.to(backend.device).eval()
    if has_standard_forward(network):
        dtype = backend.select_dtype(network.precision) if reduced_precision else torch.float32
    elif type(network) in (PlainConvUNet, ResidualEncoderUNet):  # a subclass may override forward
        network = tune_unet(network, input_channels=input_channels, patch_size=patch_size, precision="auto")
        dtype = backend.select_stock_dtype(is_tuned=True) if reduced_precision else torch.float32
    else:
        dtype = backend.select_stock_dtype(is_tuned=False) if reduced_precision else torch.float32
        return InferenceNetwork(partial(_run_with_autocast, network, dtype), None, dtype)
    optimized = _OptimizedNetwork(network, dtype, backend)
    return InferenceNetwork(optimized, optimized.head, dtype)


def create_inference_networks(
    networks: Iterable[nn.Module],
    *,
    input_channels: int,
    patch_size: Sequence[int],
    device: torch.device,
    reduced_precision: bool,
) -> list[InferenceNetwork]:
    """Optimize each fold's network in place. One of an unknown architecture is only moved to `device`."""
    backend = create_backend(device)
    folds = [_create_network(network, input_channels, patch_size, backend, reduced_precision) for network in networks]
    modules = [fold.forward for fold in folds if isinstance(fold.forward, _OptimizedNetwork)]
    if not (backend.uses_graphs() and modules and _is_static(modules[0])):
        return folds
    graph = _SharedGraph(modules[0], backend)
    weights = [dict([*module.named_parameters(), *module.named_buffers()]) for module in modules]
    return [
        InferenceNetwork(
            partial(graph, fold_weights), fold.head, fold.dtype, is_static=True, release_graph=graph.graphs.clear
        )
        for fold, fold_weights in zip(folds, weights, strict=True)
    ]
