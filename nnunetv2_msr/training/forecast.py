"""Announces the length of a run and its expected finish. It reads only the host's clock, and never waits for a GPU."""

import math
import statistics
from collections.abc import Callable
from datetime import datetime, timedelta

from nnunetv2_msr.training.clock import Clock

MEASURED_SECONDS = 20
# The first steps on a GPU compile kernels, and the next ones return before the device has run them.
MIN_GPU_STEPS = 24
VALIDATION_STEP_COST = 1 / 3  # relative to a training step, which adds a backward pass


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} seconds"


def format_finish(remaining_seconds: float) -> str:
    finish = datetime.now() + timedelta(seconds=remaining_seconds)
    return f"{finish:%Y-%m-%d %H:%M}, in {format_duration(remaining_seconds)}"


class Forecast:
    """Times the first steps of a process, and logs the expected finish once.

    Args:
        clock: The run's clock, at the step that this process starts from.
        log: Receives the messages.
        validation_ratio: The validation steps per training step.
        device_type: That of the training device.
    """

    def __init__(self, clock: Clock, log: Callable[[str], None], validation_ratio: float, device_type: str) -> None:
        self.clock, self.log, self.validation_ratio = clock, log, validation_ratio
        self.min_steps = 1 if device_type == "cpu" else MIN_GPU_STEPS
        self.start_seconds = self.previous_seconds = clock.seconds
        self.step_seconds: list[float] = []
        self.is_announced = False

    def announce_limits(self) -> None:
        clock = self.clock
        limits = [f"{clock.total_steps:,.0f} steps"] if math.isfinite(clock.total_steps) else []
        limits += [f"{clock.total_seconds / 60:g} minutes"] if math.isfinite(clock.total_seconds) else []
        done = f" {clock.steps:,} steps are done." if clock.steps else ""
        self.log(f"The run ends after {' or '.join(limits)}.{done}")

    def record_step(self) -> None:
        if self.is_announced:
            return
        clock = self.clock
        self.step_seconds.append(clock.seconds - self.previous_seconds)
        self.previous_seconds = clock.seconds
        if len(self.step_seconds) >= self.min_steps and clock.seconds - self.start_seconds >= MEASURED_SECONDS:
            self.is_announced = True
            self._announce_finish(statistics.median(self.step_seconds[len(self.step_seconds) // 2 :]))

    def _announce_finish(self, step_seconds: float) -> None:
        clock, seconds = self.clock, step_seconds * (1 + VALIDATION_STEP_COST * self.validation_ratio)
        remaining = max(min((clock.total_steps - clock.steps) * seconds, clock.total_seconds - clock.seconds), 0)
        self.log(
            f"Expected finish: {format_finish(remaining)}, after {clock.steps + remaining / seconds:,.0f} steps of "
            f"{step_seconds:.3g} s. The final validation follows."
        )
