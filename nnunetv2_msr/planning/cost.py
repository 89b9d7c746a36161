"""Measures the arithmetic and the memory of a training step by running the network on the meta device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nnunetv2_msr.networks.base import SegmentationNetwork

GIB = 2**30
# A weight and two moments in float32, as AdamW has. Its gradient grows only while the activations are freed.
BYTES_PER_PARAMETER, BYTES_PER_GRADIENT = 3 * 4, 4
# A logit in float32, its probability and its gradient.
BYTES_PER_LOGIT = 3 * 4
# CUDA's context and convolution workspaces, and the allocator's overhead.
FIXED_BYTES = GIB // 2
ALLOCATOR_OVERHEAD = 1.1
# Writing, normalising and reading back one activation takes about as long as this many operations of a product.
WORK_PER_ACTIVATION = 300


@dataclass(frozen=True)
class Cost:
    """The parameter count of a network, and its operation and element counts for the forward pass of one sample."""

    parameters: int
    flops: int
    activations: int
    largest_activation: int
    logits: int

    def compute_gigawork(self, batch_size: int) -> float:
        """Return a step's work in billions of operations. The backward pass takes twice the forward's."""
        return 3 * batch_size * (self.flops + WORK_PER_ACTIVATION * self.activations) / 1e9

    def estimate_tensor_bytes(self, batch_size: int, activation_bytes: int = 2) -> int:
        """Return the peak size of all tensors in a step, with `activation_bytes` per activation."""
        activations = self.activations + self.largest_activation  # one gradient is live beside them
        sample_bytes = activation_bytes * activations + BYTES_PER_LOGIT * self.logits
        forward_bytes = (
            batch_size * sample_bytes + activation_bytes * self.parameters
        )  # with autocast's copy of the weights
        return BYTES_PER_PARAMETER * self.parameters + max(forward_bytes, BYTES_PER_GRADIENT * self.parameters)

    def estimate_gpu_gib(self, batch_size: int, activation_bytes: int = 2) -> float:
        """Return the peak GPU memory of a step, including the CUDA context and the allocator's overhead."""
        return (FIXED_BYTES + ALLOCATOR_OVERHEAD * self.estimate_tensor_bytes(batch_size, activation_bytes)) / GIB


class _FlopCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            queries, keys = args[:2]
            self.flops += 4 * queries.numel() * keys.shape[-2]
            # Like the fused kernels, and unlike the meta device's, this keeps its inputs and no scores.
            return (queries * keys[..., :1, :]).transpose(1, 2).contiguous().transpose(1, 2)
        result = func(*args, **(kwargs or {}))
        if func in (F.linear, F.conv2d, F.conv3d):
            self.flops += 2 * result.numel() * math.prod(args[1].shape[1:])
        elif func in (F.conv_transpose2d, F.conv_transpose3d):
            self.flops += 2 * args[0].numel() * math.prod(args[1].shape[1:])
        return result


def measure_cost(build: Callable[[], SegmentationNetwork]) -> Cost:
    """Return the cost of the network that `build` creates, with deep supervision."""
    with torch.device("meta"):
        network = build()
    network.deep_supervision, network.precision = True, "float32"
    parameter_storages = {parameter.untyped_storage() for parameter in network.parameters()}
    saved_sizes: dict[torch.UntypedStorage, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in parameter_storages:
            saved_sizes[storage] = storage.nbytes() // 4
        return tensor

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(record_size, lambda x: x),
        _FlopCounter() as counter,
    ):
        outputs = network(torch.empty(1, *network.input_shape, device="meta"))
    return Cost(
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        flops=counter.flops,
        activations=sum(saved_sizes.values()),
        largest_activation=max(saved_sizes.values()),
        logits=sum(output.numel() for output in outputs),
    )
