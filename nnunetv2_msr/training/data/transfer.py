"""Copies from the host to the device that do not wait for the device."""

import time

import numpy as np
import torch
from torch import Tensor

POLL_SECONDS = 0.001


def allocate_host_bytes(byte_count: int, device: torch.device) -> Tensor:
    """Pinned for a GPU. torch's allocator reuses the memory only after the copies from it have finished."""
    return torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queue. Doubles become float32."""
    tensor = torch.as_tensor(values)
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type == "cuda")


class SideStream:
    """A CUDA stream for the allocations and copies of background threads. It does nothing on a CPU."""

    def __init__(self, device: torch.device) -> None:
        # torch hands out streams from one pool per priority, so this is never the stream that a graph is captured on.
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def bind_thread(self) -> None:
        """Make this the current stream, and its device the current device, of the calling thread."""
        if self.stream is not None:
            torch.cuda.set_device(self.stream.device)
            torch.cuda.set_stream(self.stream)


class StreamEvent:
    """Marks the work queued so far on the calling thread's current stream. It is always complete on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_complete(self) -> bool:
        return self.event is None or self.event.query()

    def block_thread(self) -> None:
        """Sleeps between queries, because `Event.synchronize` would occupy a core."""
        while not self.is_complete():
            time.sleep(POLL_SECONDS)

    def block_current_stream(self) -> None:
        if self.event is not None:
            torch.cuda.current_stream(self.device).wait_event(self.event)


def record_current_stream(tensor: Tensor) -> None:
    """Keep the memory of `tensor`, once freed, from reuse until the current stream has finished with it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
