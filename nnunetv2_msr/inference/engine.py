"""Runs tiles and their mirrored copies through every fold's network, in batches that may span several cases.

Nothing here waits for the device until a case is finished and the next batch is queued behind it.
"""

import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

import torch
from torch import Tensor, nn

from nnunetv2_msr import ops
from nnunetv2_msr.backends import create_backend
from nnunetv2_msr.backends.base import Event
from nnunetv2_msr.inference.network import InferenceNetwork, create_inference_networks
from nnunetv2_msr.inference.sliding_window import NOT_FINITE_MESSAGE, Sink, SinkFactory, SlidingWindowAccumulator, Tile
from nnunetv2_msr.inference.votes import BatchVotes, add_tile_sums, select_lattice
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.ops.logits import Flip
from nnunetv2_msr.ops.memory import convert_memory_errors

log = logging.getLogger(__name__)
DEFAULT_STEP_SIZE = 0.5
MAX_BATCH_SIZE = 512
HOST = torch.device("cpu")


@dataclass(eq=False, kw_only=True)
class Job:
    """An image, and the consumers of its logits. The engine sets or adds to the fields from `error` on."""

    image: Tensor  # preprocessed: channels, z, y, x
    sink_factories: list[SinkFactory]  # called once per attempt
    fold_sink_factories: Sequence[SinkFactory] = ()  # if given, one for each fold's own logits
    counts_votes: bool = False
    report_progress: Callable[[float], None] = lambda fraction: None
    error: Exception | None = None
    vote_sums: Tensor | None = None  # of `BatchVotes.sum_votes`; None for a single fold without mirrors
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Batch:
    tile_count: int
    start: Event
    end: Event


@dataclass(eq=False)
class _Attempt[AnyJob: Job]:
    job: AnyJob
    accumulator: SlidingWindowAccumulator | None = None  # None after an error, which frees its memory
    sinks: Sequence[Sink] = ()
    folds: Sequence[tuple[SlidingWindowAccumulator, Sink]] = ()
    batches: list[_Batch] = field(default_factory=list)  # the batch of each tile
    sample_count: int = 1  # in the latest forward pass

    @property
    def is_finished(self) -> bool:
        return self.accumulator is None or self.accumulator.finished_tile_count == self.accumulator.tile_count

    def set_error(self, error: Exception) -> None:
        self.job.error = error.with_traceback(None)  # the traceback would keep the attempt's tensors alive
        for accumulator in filter(None, (self.accumulator, *(fold for fold, _ in self.folds))):
            accumulator.slabs.clear()
        self.accumulator, self.sinks, self.folds = None, (), ()

    def finish_tile(self) -> None:
        try:
            with convert_memory_errors():
                for slab in self.accumulator.finish_tile() if self.accumulator else ():
                    for sink in self.sinks:
                        sink(slab)
                for accumulator, sink in self.folds:
                    for slab in accumulator.finish_tile():
                        sink(slab)
        except Exception as error:  # a sink may run a custom resampler or label manager
            self.set_error(error)


class Engine:
    """Computes the logits of preprocessed images, averaged over overlapping tiles, mirrors and folds.

    Args:
        load_networks: Returns a new network for each fold. It is called again only for a retry in float32.
        context: The model's plans and dataset.json.
        mirror_axes: The spatial axes of the patch along which tiles are mirrored.
        device: Where the networks run.
        step_size: The distance between tiles as a fraction of the patch size.
        reduced_precision: Whether the networks may run in 16 bits.
        sums_on_device: Whether to accumulate logits on `device`, rather than in host memory.
    """

    def __init__(
        self,
        load_networks: Callable[[], Iterable[nn.Module]],
        context: ModelContext,
        *,
        mirror_axes: Sequence[int],
        device: torch.device,
        step_size: float = DEFAULT_STEP_SIZE,
        reduced_precision: bool = True,
        sums_on_device: bool = True,
    ) -> None:
        patch_size = tuple(context.configuration.patch_size)

        def create_networks(reduced_precision: bool) -> list[InferenceNetwork]:
            return create_inference_networks(
                load_networks(),
                input_channels=context.input_channels,
                patch_size=patch_size,
                device=device,
                reduced_precision=reduced_precision,
            )

        self._log_once = cache(log.info)
        self._create_networks, self._loading_lock = cache(create_networks), threading.Lock()
        self.patch_size, self.num_classes, self.step_size = patch_size, context.num_classes, step_size
        self.device, self.sum_device = device, device if sums_on_device else HOST
        self.backend, self.reduced_precision = create_backend(device), reduced_precision
        self.lattice = select_lattice((1, *patch_size)[-3:], context.num_classes)
        self.has_regions = context.labels.has_regions
        counts = range(len(mirror_axes) + 1)
        self.flips = [flip for count in counts for flip in itertools.combinations(mirror_axes, count)]
        self.batch_size = min(max(self.backend.get_batch_voxels() // math.prod(patch_size), 1), MAX_BATCH_SIZE)

    def get_networks(self, reduced_precision: bool) -> list[InferenceNetwork]:
        """Load the networks unless that is done, or wait for the thread that is loading them."""
        with self._loading_lock:
            return self._create_networks(reduced_precision)

    @property
    def tiles_per_batch(self) -> int:
        return max(self.batch_size // len(self.flips), 1)

    @property
    def flips_per_pass(self) -> int:
        """A power of two, so that all passes of a batch have one shape."""
        return min(len(self.flips), 1 << self.batch_size.bit_length() - 1)

    def run[AnyJob: Job](self, jobs: Iterable[AnyJob]) -> Iterator[AnyJob]:
        """Yield each job, in order, once the device has finished its sinks' work or it has an error.

        A job is retried in float32 if its logits overflow. If the device runs out of memory, it is retried with smaller
        batches, and at last with its image and sums on the host.
        """
        jobs = iter(jobs)
        jobs = itertools.chain(iter([*itertools.islice(jobs, 1)]), jobs)  # read one before waiting for the networks
        for attempt in self._run_attempts(jobs, self.reduced_precision, self.sum_device):
            self._retry_job(attempt)
            yield attempt.job

    def _retry_job(self, attempt: _Attempt) -> None:
        job, reduced_precision, sum_device = attempt.job, self.reduced_precision, self.sum_device
        batch_size, networks = self.batch_size, self.get_networks(self.reduced_precision)
        while job.error:
            is_out_of_memory = isinstance(job.error, torch.OutOfMemoryError)
            if isinstance(job.error, FloatingPointError) and networks[0].dtype != torch.float32:
                networks[0].release_graph()
                try:
                    networks = self.get_networks(reduced_precision := False)
                except torch.OutOfMemoryError:
                    return
                job.notes.append("The logits overflowed, so the case was repeated in float32.")
            elif is_out_of_memory and attempt.sample_count > 1:
                self.batch_size = min(self.batch_size, attempt.sample_count // 2)
            elif is_out_of_memory and sum_device != HOST:
                job.image, sum_device, self.batch_size = job.image.cpu(), HOST, batch_size
            else:
                break
            job.error = None
            (attempt,) = self._run_attempts([job], reduced_precision, sum_device)
        if reduced_precision != self.reduced_precision:
            networks[0].release_graph()
            self.batch_size = batch_size

    def _run_attempts[AnyJob: Job](
        self, jobs: Iterable[AnyJob], reduced_precision: bool, sum_device: torch.device
    ) -> Iterator[_Attempt[AnyJob]]:
        attempts: deque[_Attempt[AnyJob]] = deque()
        networks = self.get_networks(reduced_precision)
        self._log_once("The networks run in %s.", str(networks[0].dtype).removeprefix("torch."))

        def iterate_tiles() -> Iterator[tuple[_Attempt, Tile]]:
            for job in jobs:
                attempts.append(attempt := self._start_attempt(job, networks, sum_device))
                for tile in attempt.accumulator.iterate_tiles() if attempt.accumulator else ():
                    if attempt.accumulator is None:
                        break
                    yield attempt, tile

        queue = iterate_tiles()
        while tiles := list(itertools.islice(queue, self.tiles_per_batch)):
            batch = self._run_batch(tiles, networks)
            del tiles
            while attempts and attempts[0].is_finished:
                if attempts[0].accumulator and attempts[0].batches[-1] is batch and not batch.end.query():
                    break
                yield self._wait_for_attempt(attempts.popleft())
        while attempts:
            yield self._wait_for_attempt(attempts.popleft())

    def _start_attempt[AnyJob: Job](
        self, job: AnyJob, networks: Sequence[InferenceNetwork], sum_device: torch.device
    ) -> _Attempt[AnyJob]:
        def create_accumulator(folds: Sequence[InferenceNetwork]) -> SlidingWindowAccumulator:
            # The head is linear and a voxel's weights sum to 1, so a lone fold can sum its features if they are fewer.
            head = folds[0].head
            final_head = head if head and len(folds) == 1 and self.num_classes > head.weight.shape[1] else None
            return SlidingWindowAccumulator(
                job.image, self.patch_size, self.step_size, self.num_classes, sum_device, final_head
            )

        attempt = _Attempt(job)
        try:
            if job.counts_votes and len(networks) * len(self.flips) > 1:
                job.vote_sums = torch.zeros(2, self.num_classes, device=self.device)
            attempt.accumulator = create_accumulator(networks)
            attempt.sinks = [create_sink(attempt.accumulator.axis, sum_device) for create_sink in job.sink_factories]
            attempt.folds = [
                (create_accumulator([network]), create_sink(attempt.accumulator.axis, sum_device))
                for network, create_sink in zip(networks, job.fold_sink_factories, strict=False)
            ]
        except torch.OutOfMemoryError:
            if sum_device == HOST:
                raise
            job.image = job.image.cpu()  # no batch size would make room for the mask
            return self._start_attempt(job, networks, HOST)
        return attempt

    def _wait_for_attempt[AnyJob: Job](self, attempt: _Attempt[AnyJob]) -> _Attempt[AnyJob]:
        """Wait for the device to finish `attempt`, and check its logits."""
        attempt.batches[-1].end.synchronize()
        attempt.job.seconds += sum(
            batch.start.elapsed_time(batch.end) / 1000 / batch.tile_count for batch in attempt.batches
        )
        with self.backend.use_side_stream("download"):
            if attempt.accumulator and not math.isfinite(attempt.accumulator.logit_sum):
                attempt.set_error(FloatingPointError(NOT_FINITE_MESSAGE))
        return attempt

    @torch.no_grad()
    def _run_batch(self, tiles: Sequence[tuple[_Attempt, Tile]], networks: Sequence[InferenceNetwork]) -> _Batch:
        slot_count = self.tiles_per_batch if networks[0].is_static else len(tiles)
        tile_count = max(attempt.accumulator.tile_count if attempt.accumulator else 0 for attempt, _ in tiles)
        with self.backend.prepare_forward(tile_count * len(self.flips) * len(networks) * math.prod(self.patch_size)):
            start = self.backend.record_event()
            try:
                with convert_memory_errors():
                    self._add_tiles(tiles, slot_count, networks)
            except torch.OutOfMemoryError as error:
                for attempt, _ in tiles:
                    attempt.set_error(error)
            for attempt, _ in tiles:
                attempt.finish_tile()
            batch = _Batch(len(tiles), start, self.backend.record_event())
        for attempt, _ in tiles:
            attempt.batches.append(batch)
            attempt.sample_count = slot_count * self.flips_per_pass
        for attempt in dict(tiles):
            if attempt.accumulator:
                attempt.job.report_progress(attempt.accumulator.finished_tile_count / attempt.accumulator.tile_count)
        return batch

    def _add_tiles(
        self, tiles: Sequence[tuple[_Attempt, Tile]], slot_count: int, networks: Sequence[InferenceNetwork]
    ) -> None:
        targets = [(attempt.accumulator, attempt.folds, tile) for attempt, tile in tiles if attempt.accumulator]
        patch_shape = (1, *self.patch_size)[-3:]
        patches = torch.zeros(slot_count, len(tiles[0][0].job.image), *patch_shape, device=self.device)
        for (accumulator, _, tile), patch in zip(targets, patches, strict=False):
            accumulator.copy_patch(tile, patch)
        patches = patches.view(slot_count, -1, *self.patch_size)

        @lru_cache(1)  # if all mirrors fit into one pass, the folds share them
        def create_samples(flips: tuple[Flip, ...]) -> Tensor:
            return torch.cat([_mirror_samples(patches, flip) for flip in flips])

        vote_sums = [attempt.job.vote_sums for attempt, _ in tiles if attempt.accumulator]
        counts_votes = any(sums is not None for sums in vote_sums)
        votes = BatchVotes(self.lattice, has_regions=self.has_regions)

        def run_network(network: InferenceNetwork, flips: tuple[Flip, ...]) -> Tensor:
            outputs = network.forward(create_samples(flips))
            if counts_votes:
                votes.add_outputs(outputs, flips, network.head)
            return outputs

        def add_outputs(fold: int, outputs: Tensor, flips: tuple[Flip, ...], scale: float) -> None:
            outputs = outputs.view(len(flips), slot_count, -1, *patch_shape)
            for (accumulator, folds, tile), output in zip(targets, outputs.unbind(1), strict=False):
                accumulator.add_outputs(tile, output, flips, networks[fold].head, scale / len(networks))
                if folds:
                    folds[fold][0].add_outputs(tile, output, flips, networks[fold].head, scale)

        # No variable holds a network's output, so that it is freed before the next forward pass.
        passes = list(itertools.batched(self.flips, self.flips_per_pass))
        for fold, network in enumerate(networks):
            if ops.uses_kernels(self.device) or len(self.flips) == 1:
                for flips in passes:
                    add_outputs(fold, run_network(network, flips), flips, 1 / len(passes))
            else:  # without the fused kernel, it is cheaper to sum the mirrors first
                total = None
                for flips in passes:
                    total = _add_mirrors(total, run_network(network, flips), flips)
                assert total is not None
                add_outputs(fold, total.div_(len(self.flips)), ((),), 1)
        if counts_votes:
            weights = [accumulator.get_patch_weights(tile) for accumulator, _, tile in targets]
            add_tile_sums(vote_sums, votes.sum_votes(weights))


def _mirror_samples(samples: Tensor, flip: Flip) -> Tensor:
    return samples.flip([axis + 2 for axis in flip]) if flip else samples


def _add_mirrors(total: Tensor | None, outputs: Tensor, flips: Sequence[Flip]) -> Tensor | None:
    for output, flip in zip(outputs.chunk(len(flips)), flips, strict=True):
        # The first output is not mirrored. It is copied, because a network may reuse its output's memory.
        total = output.to(torch.float32, copy=True) if total is None else total.add_(_mirror_samples(output, flip))
    return total
