"""The batch stream for GPUs: threads draw and upload the inputs ahead of time, and Triton kernels transform them."""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from nnunetv2_msr.training.data.arena import CaseArena
from nnunetv2_msr.training.data.batch_stream import BatchStream
from nnunetv2_msr.training.data.kernel_inputs import KernelInputs, upload_inputs
from nnunetv2_msr.training.data.kernel_transforms import KernelTransforms
from nnunetv2_msr.training.data.sampler import Sampler
from nnunetv2_msr.training.data.transfer import SideStream, StreamEvent, record_current_stream

EXTRA_PREFETCHED_BATCHES = 2  # beyond one for each thread
# The host may be many steps ahead of the device, and each queued step holds its crops in device memory.
MAX_QUEUED_BYTES, MIN_QUEUED_BATCHES = 2**29, 4


class KernelStream(BatchStream):
    """Reads nothing before the first batch is requested, because a trainer may still unpack its cases until then."""

    def __init__(self, sampler: Sampler, arena: CaseArena, *, first_index: int, thread_count: int) -> None:
        self.sampler, self.arena, self.device = sampler, arena, arena.device
        self.transforms = KernelTransforms(sampler.spec, self.device)
        self.indices = itertools.count(first_index)
        self.pool = ThreadPoolExecutor(thread_count, "batch-prefetch", SideStream(self.device).bind_thread)
        self.prefetch_count = thread_count + EXTRA_PREFETCHED_BATCHES
        self.prefetched: deque[Future[tuple[KernelInputs, StreamEvent]]] = deque()
        self.queued: deque[tuple[StreamEvent, int]] = deque()  # each batch's last kernel and input bytes
        self.queued_bytes = 0
        self.is_finished = False
        arena.add_user()

    def _prefetch_batch(self, index: int) -> tuple[KernelInputs, StreamEvent]:
        sampler = self.sampler
        parameters = sampler.draw_batch(index)
        inputs = upload_inputs(sampler.reader, parameters, sampler.spec, self.arena.addresses, self.device)
        return inputs, StreamEvent(self.device)

    def _fill_prefetch_queue(self) -> None:
        while len(self.prefetched) < self.prefetch_count:
            self.prefetched.append(self.pool.submit(self._prefetch_batch, next(self.indices)))

    def _limit_queued_bytes(self) -> None:
        """Blocks only while the device has MIN_QUEUED_BATCHES steps to run, so it never leaves the device idle."""
        while len(self.queued) > MIN_QUEUED_BATCHES:
            event, byte_count = self.queued[0]
            if self.queued_bytes > MAX_QUEUED_BYTES:
                event.block_thread()
            elif not event.is_complete():
                return
            self.queued.popleft()
            self.queued_bytes -= byte_count

    def __next__(self) -> dict[str, Any]:
        if not self.prefetched:
            self._fill_prefetch_queue()
            self.arena.start_uploads()
        self._limit_queued_bytes()
        with self._measure_wait():
            inputs, uploaded = self.prefetched.popleft().result()
        uploaded.block_current_stream()
        for source in (inputs.table, self.arena.buffer):
            if source is not None:
                record_current_stream(source)
        batch = self.transforms(inputs)
        self.queued.append((StreamEvent(self.device), inputs.table.nbytes))
        self.queued_bytes += inputs.table.nbytes
        self._fill_prefetch_queue()
        return batch

    def _finish(self) -> None:
        if not self.is_finished:
            self.is_finished = True
            self.pool.shutdown(cancel_futures=True)
            self.prefetched.clear()
            self.arena.remove_user()
