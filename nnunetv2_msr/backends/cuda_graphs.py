"""Replays a function as one CUDA graph. Launching a step's kernels from Python takes longer than running them."""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class _CaptureLock:
    """Keeps captures apart from other threads' work, in which a library may synchronize the whole device."""

    def __init__(self) -> None:
        self.condition, self.user_count = threading.Condition(), 0

    @contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with self.condition:
            self.user_count += 1
        try:
            yield
        finally:
            with self.condition:
                self.user_count -= 1
                self.condition.notify_all()

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self.condition:
            self.condition.wait_for(lambda: self.user_count == 0)
            yield


capture_lock = _CaptureLock()


class GraphContext(NamedTuple):
    """Graphs that share a context share their memory, so they must not run at the same time."""

    stream: torch.cuda.Stream
    pool: Any


def _group_by_dtype(arguments: tuple[Any, ...]) -> list[list[Tensor]]:
    """One kernel copies any number of tensors of one dtype."""
    groups = defaultdict(list)
    for tensor in tree_leaves(arguments):
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


class CudaGraphFunction:
    """The first call runs eagerly, to compile kernels and create state. The second captures, and all later ones replay.

    Only the values of the argument tensors and the random state may change between calls: a replay runs no Python.
    """

    def __init__(self, function: Callable[..., Any], context: GraphContext, copy_outputs: bool) -> None:
        self.function, self.context, self.copy_outputs = function, context, copy_outputs
        self.is_warm = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_warm:
            outputs = self._run_eagerly(arguments)
            self.is_warm = True
            return outputs
        graph = self.graph or self._capture(tree_map(Tensor.clone, arguments))
        for inputs, values in zip(self.inputs, _group_by_dtype(arguments), strict=True):
            torch._foreach_copy_(inputs, values)
        graph.replay()
        return tree_map(Tensor.clone, self.outputs) if self.copy_outputs else self.outputs

    def _run_eagerly(self, arguments: tuple[Any, ...]) -> Any:
        stream = self.context.stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self.function(*arguments)
        torch.cuda.current_stream().wait_stream(stream)
        return tree_map(Tensor.clone, outputs)

    def _capture(self, arguments: tuple[Any, ...]) -> torch.cuda.CUDAGraph:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying an unreachable graph during the capture would invalidate it
        try:
            # Training's loader threads go on pinning and uploading meanwhile.
            with (
                capture_lock.acquire_exclusive(),
                torch.cuda.graph(graph, self.context.pool, self.context.stream, capture_error_mode="thread_local"),
            ):
                self.outputs = self.function(*arguments)
        finally:
            if was_collecting:
                gc.enable()
        self.graph, self.inputs = graph, _group_by_dtype(arguments)
        return graph
