"""A run announces its length and its expected finish."""

import io
import math
import re

import pytest

from datasets import SHORT, TINY
from nnunetv2_msr.training.clock import Clock
from nnunetv2_msr.training.forecast import Forecast


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("device_type", "limits", "step_seconds", "expected"),
    [
        ("cpu", (250_000, math.inf), [9, 3, 3, 3, 3], "in 9.0 days, after 250,000 steps of 3 s"),
        ("cpu", (1000, math.inf), [60], "in 17.2 hours"),
        # Compiling takes long, and the host then queues several steps at once.
        ("cuda", (250_000, math.inf), [40, 5, *[0.001] * 8, *[0.1] * 14], "in 7.2 hours"),
        ("cpu", (math.inf, 1830), [3] * 7, "in 30.1 minutes, after 591 steps"),
    ],
)
def test_the_finish_is_announced_once_from_the_steady_steps(device_type, limits, step_seconds, expected):
    lines, clock = [], Clock(*limits)
    forecast = Forecast(clock, lines.append, 0.1, device_type)
    for index, seconds in enumerate([*step_seconds, 1]):
        assert len(lines) == (index == len(step_seconds))
        clock.steps, clock.seconds = clock.steps + 1, clock.seconds + seconds
        forecast.record_step()
    (line,) = lines
    assert expected in line


def test_a_run_announces_its_steps_and_its_bar_covers_all_epochs(ct, monkeypatch, capsys):
    monkeypatch.setattr("nnunetv2_msr.training.forecast.MEASURED_SECONDS", 0)
    trainer = ct.trainer("UNesT", "2d", ct.plans(SHORT, TINY, {"recipe": {"epochs": 2}}))
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal := Terminal())
        trainer.run_training()
    assert re.search(r"ends after 4 steps.*Expected finish.*after 4 steps.*train_loss", capsys.readouterr().out, re.S)
    assert re.search(r" 50.0%.*step 2,", terminal.getvalue())
