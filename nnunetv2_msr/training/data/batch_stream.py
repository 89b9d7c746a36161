"""The interface between a trainer and its batches."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class BatchStream(Iterator[dict[str, Any]]):
    """An endless iterator of {"data", "target", "keys"}. Each batch owns its tensors."""

    waited_seconds = 0.0

    @contextmanager
    def _measure_wait(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited_seconds += time.perf_counter() - start

    def take_waited_seconds(self) -> float:
        """Return the time spent waiting for the loader, and reset it."""
        waited, self.waited_seconds = self.waited_seconds, 0.0
        return waited

    @abstractmethod
    def _finish(self) -> None:
        """Stop the workers. Named as on nnU-Net's loaders."""
