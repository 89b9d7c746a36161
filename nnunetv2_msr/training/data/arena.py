"""Keeps cases in device memory."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.spec import BatchSpec
from nnunetv2_msr.training.data.transfer import SideStream, StreamEvent, allocate_host_bytes

IMAGE_ITEM_BYTES, LABEL_ITEM_BYTES = 4, 2
ALIGNMENT_BYTES = 16
SLAB_BYTES = 2**26  # the pinned memory that a thread fills at a time


def count_volume_bytes(shape: Sequence[int], spec: BatchSpec) -> int:
    voxel_bytes = IMAGE_ITEM_BYTES * spec.channel_count + LABEL_ITEM_BYTES * spec.label_channel_count
    return math.ceil(math.prod(shape) * voxel_bytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def view_volume(buffer: Tensor, offset: int, shape: Sequence[int], spec: BatchSpec) -> tuple[Tensor, Tensor]:
    """A volume in a byte buffer is its float32 image (C, *shape), followed by its int16 labels (L, *shape)."""
    label_offset = offset + IMAGE_ITEM_BYTES * spec.channel_count * math.prod(shape)
    end = label_offset + LABEL_ITEM_BYTES * spec.label_channel_count * math.prod(shape)
    return (
        buffer[offset:label_offset].view(torch.float32).view(spec.channel_count, *shape),
        buffer[label_offset:end].view(torch.int16).view(spec.label_channel_count, *shape),
    )


class CaseArena:
    """One device allocation that background threads fill with as many of `cases` as fit in `capacity_bytes`.

    Attributes:
        addresses: The device address of each case whose upload has completed. Any stream may read these.
    """

    def __init__(
        self,
        reader: CaseReader,
        cases: Sequence[str],
        spec: BatchSpec,
        device: torch.device,
        *,
        capacity_bytes: int,
        thread_count: int,
        log: Callable[[str], None],
    ) -> None:
        self.reader, self.cases, self.spec, self.device = reader, list(dict.fromkeys(cases)), spec, device
        self.capacity_bytes, self.thread_count, self.log = capacity_bytes, thread_count, log
        self.addresses: dict[str, int] = {}
        self.buffer: Tensor | None = None
        self.side_stream = SideStream(device)
        self.thread = threading.Thread(target=self._fill_buffer, name="case-arena")
        self.user_count = 0
        self.is_closed = False

    def start_uploads(self) -> None:
        if self.thread.ident is None:
            self.thread.start()

    def add_user(self) -> None:
        self.user_count += 1

    def remove_user(self) -> None:
        """After the last user, stop the uploads and return the memory to the device."""
        self.user_count -= 1
        if self.user_count:
            return
        self.is_closed = True
        if self.thread.is_alive():
            self.thread.join()
        self.addresses.clear()
        self.buffer = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # other streams cannot reuse blocks that are cached for a side stream

    def _should_stop(self) -> bool:
        return self.is_closed or not threading.main_thread().is_alive()

    def _fill_buffer(self) -> None:
        self.side_stream.bind_thread()
        pending: deque[tuple[str, int]] = deque()
        total_bytes = 0
        for case in self.cases:
            if self._should_stop() or self.capacity_bytes <= 0:
                return
            case_bytes = count_volume_bytes(self.reader.get_shape(case), self.spec)
            if total_bytes + case_bytes <= self.capacity_bytes:
                pending.append((case, total_bytes))
                total_bytes += case_bytes
        try:
            self.buffer = torch.empty(total_bytes, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            self.log(f"Cannot allocate {total_bytes / 2**30:.1f} GiB of device memory for cases. All are streamed.")
            return
        _run_on_threads(lambda: self._upload_pending(pending), self.thread_count)

    def _upload_pending(self, pending: deque[tuple[str, int]]) -> None:
        self.side_stream.bind_thread()
        while not self._should_stop():
            try:
                case, offset = pending.popleft()
            except IndexError:
                return
            self._upload_case(case, offset)

    def _upload_case(self, case: str, offset: int) -> None:
        assert self.buffer is not None
        depth, *slice_shape = shape = self.reader.get_shape(case)
        destinations = view_volume(self.buffer, offset, shape, self.spec)
        slab_depth = max(SLAB_BYTES // count_volume_bytes(slice_shape, self.spec), 1)
        for start in range(0, depth, slab_depth):
            slab_shape = (min(slab_depth, depth - start), *slice_shape)
            staging = allocate_host_bytes(count_volume_bytes(slab_shape, self.spec), self.device)
            image, labels = view_volume(staging, 0, slab_shape, self.spec)
            self.reader.copy_box(case, (start, 0, 0), image.numpy(), labels.numpy())
            for destination, source in zip(destinations, (image, labels), strict=True):
                for channel in range(len(source)):  # a slab is contiguous only within a channel
                    destination[channel, start : start + slab_depth].copy_(source[channel], non_blocking=True)
            StreamEvent(self.device).block_thread()
        self.addresses[case] = self.buffer.data_ptr() + offset


def _run_on_threads(function: Callable[[], None], thread_count: int) -> None:
    # Not an executor: Python joins those before it marks the main thread as ended, so uploads would delay an exit.
    threads = [threading.Thread(target=function, name="case-upload") for _ in range(thread_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
