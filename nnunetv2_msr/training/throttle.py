"""Limits the time that periodic tasks, such as checkpointing, take from training."""

import time
from collections.abc import Callable

MAX_INTERVAL_SECONDS = 600


class Throttle:
    """Runs a task between epochs, as often as takes 2% of the time, and at least every ten minutes."""

    def __init__(self) -> None:
        self.due = 0.0

    def run_if_due(self, task: Callable[[], None], epoch_seconds: float) -> None:
        start = time.monotonic()
        if start + epoch_seconds >= self.due:
            task()
            self.due = start + min(50 * (time.monotonic() - start), MAX_INTERVAL_SECONDS)
