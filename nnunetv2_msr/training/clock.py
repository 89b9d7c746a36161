"""The progress of a run in steps and seconds, and its stop signals."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from nnunetv2_msr.training.distributed import all_reduce_max

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Clock:
    """Counts steps and seconds, identically on all ranks. A run ends at the first limit that it reaches.

    Args:
        total_steps: The step limit, or infinity.
        total_seconds: The time limit, or infinity.

    Attributes:
        stop_signal: The number of the signal that any rank has received, or 0.
    """

    def __init__(self, total_steps: float, total_seconds: float) -> None:
        self.total_steps, self.total_seconds = total_steps, total_seconds
        self.steps = 0
        self.seconds = 0.0
        self.stop_signal = self._local_signal = 0
        self._start_time = time.monotonic()

    @property
    def progress(self) -> float:
        return max(self.steps / self.total_steps, self.seconds / self.total_seconds)

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1

    @property
    def next_step_progress(self) -> float:
        """The progress at the next step's midpoint, so that no step has a learning rate of zero."""
        return min(max((self.steps + 0.5) / self.total_steps, self.seconds / self.total_seconds), 1)

    @property
    def remaining_seconds(self) -> float:
        return self.seconds * max(1 / self.progress - 1, 0)

    def count_step(self) -> None:
        self.steps += 1
        self.synchronize()

    def synchronize(self) -> None:
        """Update `seconds` and `stop_signal` to their maxima over all ranks."""
        self.seconds, number = all_reduce_max(time.monotonic() - self._start_time, self._local_signal)
        self.stop_signal = int(number)

    @contextmanager
    def measure_run(self) -> Iterator[None]:
        """Count time, and record SIGTERM and SIGINT in `stop_signal`. A second SIGINT raises KeyboardInterrupt."""

        def record_signal(number: int, _frame: FrameType | None) -> None:
            if number == self._local_signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._local_signal = number

        self._start_time = time.monotonic() - self.seconds
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
