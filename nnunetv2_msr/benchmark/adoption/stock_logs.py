"""Establishes the split of a stock trainer's fold from its logs, because its checkpoint names no cases."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_msr.benchmark.adoption.source import TrainedFold
from nnunetv2_msr.datasets.splits import Split

EPOCH = re.compile(r": Epoch (\d+) *$|: train_loss ([-+.\de]+|nan|-?inf) *$", re.MULTILINE)
SPLIT_SIZES = re.compile(r"split has (\d+) training and (\d+) validation cases")
PREDICTED_CASE = re.compile(r": predicting (.+?) *$", re.MULTILINE)
OVERLAP_WARNING = "Some validation cases are also in the training set"
LOSS_TOLERANCE = 1e-4  # the log has four decimals


@dataclass(frozen=True)
class _Log:
    """The log of one process."""

    name: str
    text: str
    epochs: set[int]  # those whose loss is the one in the checkpoint


def _read_log(file: Path, losses: list[float]) -> _Log:
    text, epochs, epoch = file.read_text("utf-8", "replace"), set(), len(losses)
    for number, loss in EPOCH.findall(text):
        if number:
            epoch = int(number)
        elif epoch < len(losses) and np.isclose(float(loss), losses[epoch], 0, LOSS_TOLERANCE, equal_nan=True):
            epochs.add(epoch)
    return _Log(file.name, text, epochs)


def _describe_log_mismatch(log: _Log, split: Split) -> str | None:
    sizes = {(int(training), int(validation)) for training, validation in SPLIT_SIZES.findall(log.text)}
    if not sizes:
        return f"{log.name} does not state its split"
    if other_sizes := sizes - {(len(split.train), len(split.val))}:
        training, validation = min(other_sizes)
        return (
            f"it had {training} training and {validation} validation cases, not {len(split.train)} and {len(split.val)}"
        )
    if OVERLAP_WARNING in log.text:
        return "it was trained on some of its validation cases"
    if other_cases := set(PREDICTED_CASE.findall(log.text)) - set(split.val):
        return f"it held out {min(other_cases)}, which this fold does not"
    return None


def _is_validated_on(split: Split, log: _Log, fold: TrainedFold) -> bool:
    """With several GPUs, the log names only the first rank's cases, and the masks show the others."""
    if set(PREDICTED_CASE.findall(log.text)) == set(split.val):
        return True
    extension = fold.dataset_json["file_ending"]
    masks = {file.name.removesuffix(extension) for file in fold.directory.validation_directory.glob(f"*{extension}")}
    return "Validation complete" in log.text and masks == set(split.val)


def describe_stock_split_mismatch(fold: TrainedFold, split: Split, splits_file: Path) -> str | None:
    """Return why `fold` is not known to have been trained on `split`, or None.

    The evidence is the process that finished the training, which then predicts the cases that it held out. A later
    `--val` is none, because it reads `splits_file` again. The times of that file can only refuse a fold.
    """
    history = fold.checkpoint["logging"]
    losses = history["train_losses"]
    files = sorted(fold.directory.path.glob("training_log_*.txt"))
    logs = [log for file in files if (log := _read_log(file, losses)).epochs]
    if not losses or len({epoch for log in logs for epoch in log.epochs}) < len(losses):
        return "its checkpoint names no cases, and the training_log files of its run are missing"
    if mismatch := next(filter(None, (_describe_log_mismatch(log, split) for log in logs)), None):
        return mismatch
    final_logs = [log for log in logs if len(losses) - 1 in log.epochs and PREDICTED_CASE.search(log.text)]
    if not final_logs:
        return "the process that finished its training predicted no validation case, so none is known"
    start, end = history["epoch_start_timestamps"][0], history["epoch_end_timestamps"][-1]
    change_times = [(status := splits_file.stat()).st_mtime, status.st_ctime] if splits_file.exists() else [np.inf]
    if any(start < time <= end for time in change_times):
        return f"{splits_file} was changed during its training"
    if max(change_times) > start and not any(_is_validated_on(split, log, fold) for log in final_logs):
        return f"its first validation was interrupted, and {splits_file} has been written since"
    return None
