"""The backend interface. Its defaults suit any accelerator that PyTorch supports."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol, Self

import torch
from torch import nn

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.unet import FusedUNetDecoder
from nnunetv2_msr.ops.logits import Head
from nnunetv2_msr.ops.precision import Precision, uses_bfloat16
from nnunetv2_msr.runtime.threads import MAX_LOADER_WORKERS, get_count_env

MAX_BATCH_VOXELS = 2**23


class Event(Protocol):
    """A point in a device's queue, with the interface of `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Any) -> float: ...


class _HostEvent:
    def __init__(self) -> None:
        self.seconds = time.monotonic()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """The host has no queue."""

    def elapsed_time(self, end_event: Self) -> float:
        return 1000 * (end_event.seconds - self.seconds)


def _detach_head(decoder: nn.Module, is_required: bool) -> Head | None:
    """With more classes than features, the head is cheaper after the mirrors are summed. It is linear, so it can be."""
    if (heads := getattr(decoder, "seg_layers", None)) is None:
        return None
    head = Head(heads.get_parameter("0.weight").flatten(1).contiguous(), heads.get_parameter("0.bias"))
    if len(head.weight) <= head.weight.shape[1] and not is_required:
        return None
    heads.set_submodule("0", nn.Identity())
    return head


class Backend:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def check_device(self) -> None:
        """Raise UserError if the installed torch cannot run on the device."""
        if not torch.get_device_module(self.device).is_available():
            raise UserError(f"PyTorch sees no {self.device.type.upper()} device here. Add -device cpu to use the CPU.")

    def select_dtype(self, precision: Precision) -> torch.dtype:
        """Return the dtype for one of our networks. With float16, the caller must detect overflow."""
        return torch.bfloat16 if uses_bfloat16(precision, self.device) else torch.float32

    def select_stock_dtype(self, is_tuned: bool) -> torch.dtype:
        """Return the reduced dtype for a network that nnU-Net trained, which `is_tuned` if it runs our operators."""
        return torch.float32

    def get_total_bytes(self) -> int | None:
        """Return the size of the device's own memory, or None if it shares the host's."""
        return None

    def get_free_bytes(self) -> int:
        """Return how much of the device's own memory this process can still allocate."""
        return 0

    def configure_training(self, core_count: int) -> int:
        """Set this process's threads and allocator, and return the number of loader workers."""
        torch.set_num_threads(min(torch.get_num_threads(), core_count))
        return get_count_env("nnUNet_n_proc_DA", min(core_count - 1, MAX_LOADER_WORKERS))

    def keep_freed_memory(self, enabled: bool = True) -> None:
        """Make the allocator reuse large blocks, if it does not by default."""

    def get_batch_voxels(self) -> int:
        """Return the number of voxels in a forward pass of prediction, above which it is not faster."""
        return MAX_BATCH_VOXELS

    def prepare_forward(self, voxel_count: int) -> AbstractContextManager[Any]:
        """Select the device and its algorithms, for a batch of a case that has `voxel_count` voxels in all passes."""
        return nullcontext()

    def use_side_stream(self, purpose: Literal["upload", "download"]) -> AbstractContextManager[Any]:
        """Run the block's work beside the network's, instead of behind it. It is complete when the block exits."""
        return nullcontext()

    def record_event(self) -> Event:
        return _HostEvent()

    def uses_graphs(self) -> bool:
        return False

    def capture(self, *functions: Callable[..., Any], copy_outputs: bool = True) -> list[Callable[..., Any]]:
        """Replay functions of tensors as graphs, if the backend `uses_graphs`. They must not run concurrently.

        Without `copy_outputs`, a call overwrites the outputs of the previous one.
        """
        return list(functions)

    def limit_queue(self) -> None:
        """Called after each step, so that the host's clock stays close to the device's."""

    @torch.no_grad()
    def optimize_for_inference(
        self, network: SegmentationNetwork, dtype: torch.dtype, detach_head: bool = False
    ) -> Head | None:
        """Rewrite `network` to only `compute` without gradients, in `dtype`. Returns a head to apply after it."""
        network.to(self.device).eval().requires_grad_(False)
        network.deep_supervision = False
        if isinstance(network.decoder, FusedUNetDecoder):
            network.decoder.seg_layers = network.decoder.seg_layers[-1:]
        head = _detach_head(network.decoder, detach_head)
        self._rewrite_modules(network)
        for module in network.modules():
            if isinstance(module, nn.modules.conv._ConvNd):
                module.weight.data = module.weight.to(dtype, memory_format=network.layout)
            elif isinstance(module, nn.Linear):
                module.weight.data = module.weight.to(dtype)
        return head

    def _rewrite_modules(self, network: SegmentationNetwork) -> None:
        """Replace modules of a network whose weights no longer change with faster equivalents."""
