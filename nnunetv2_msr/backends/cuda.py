"""The CUDA backend."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from nnunetv2_msr.backends.base import Backend, Event
from nnunetv2_msr.backends.cuda_graphs import CudaGraphFunction, GraphContext, capture_lock
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.ops.precision import Precision
from nnunetv2_msr.utils.settings import get_bool_env

MAX_QUEUED_STEPS = 8
# Timing cuDNN's algorithms takes seconds, so a short job keeps those that its heuristics select.
MIN_VOXELS_FOR_TUNING = 2**32


def has_kernels_for(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether a build for `architectures`, such as sm_86 or compute_90, runs on a GPU of `capability`."""

    def is_compatible(architecture: str) -> bool:
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", architecture)):
            return True  # not an NVIDIA architecture
        target = (int(match[2]), int(match[3]))
        if match[4] == "a":
            return target == capability
        # Machine code runs within its major version. The driver compiles plain PTX for any later GPU.
        return target <= capability and (target[0] == capability[0] or (match[1] == "compute" and not match[4]))

    return any(map(is_compatible, architectures))


@cache
def _get_side_stream(device: torch.device, _purpose: str) -> torch.cuda.Stream:
    """All threads share it, because the allocator keeps a separate pool for each stream."""
    return torch.cuda.Stream(device, priority=-1)


class CudaBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.step_events: deque[torch.cuda.Event] = deque()

    def check_device(self) -> None:
        super().check_device()
        capability, architectures = torch.cuda.get_device_capability(self.device), torch.cuda.get_arch_list()
        if not has_kernels_for(capability, architectures):
            raise UserError(
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(self.device)} "
                f"(sm_{capability[0]}{capability[1]}): it is built for {', '.join(architectures)}. "
                "Install a build for this GPU from https://pytorch.org."
            )

    def select_dtype(self, precision: Precision) -> torch.dtype:
        dtype = super().select_dtype(precision)
        return torch.float16 if precision == "auto" and dtype == torch.float32 else dtype

    def select_stock_dtype(self, is_tuned: bool) -> torch.dtype:
        """nnU-Net trains in float16, so its networks are known to fit that dtype, which is the more precise one."""
        return torch.float16

    def get_total_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    @contextmanager
    def prepare_forward(self, voxel_count: int) -> Iterator[None]:
        was_tuning = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = was_tuning or voxel_count >= MIN_VOXELS_FOR_TUNING
        try:
            with torch.cuda.device(self.device):
                yield
        finally:
            torch.backends.cudnn.benchmark = was_tuning

    @contextmanager
    def use_side_stream(self, purpose: str) -> Iterator[None]:
        stream = _get_side_stream(self.device, purpose)
        with capture_lock.acquire_shared(), torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield
            stream.synchronize()

    def record_event(self) -> Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def uses_graphs(self) -> bool:
        return get_bool_env("nnUNet_cuda_graphs", default=True)

    def capture(self, *functions: Callable[..., Any], copy_outputs: bool = True) -> list[Callable[..., Any]]:
        context = GraphContext(torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        return [CudaGraphFunction(function, context, copy_outputs) for function in functions]

    def limit_queue(self) -> None:
        """Waits only for a step that has several queued behind it, so the GPU never runs dry."""
        self.step_events.append(torch.cuda.Event(blocking=True))
        self.step_events[-1].record()
        if len(self.step_events) > MAX_QUEUED_STEPS:
            self.step_events.popleft().synchronize()
