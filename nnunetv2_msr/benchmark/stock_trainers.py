"""Applies a benchmark's recipe to a trainer that is not ours, through mixins and nnU-Net's attributes."""

import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunetv2_msr.runtime.threads import MAX_LOADER_WORKERS, count_allocated_cores
from nnunetv2_msr.training.base import count_validation_steps
from nnunetv2_msr.utils.files import stage_files

MIN_TIMED_EPOCHS = 10
# nnU-Net plots and saves after each epoch, which would dominate shorter epochs.
TIMED_EPOCH_SECONDS = 30
STEP_COUNTS_KEY = "step_counts"  # in nnU-Net's log of each epoch, which is saved in the checkpoint


class _TimeLimitReached(Exception):
    pass


def get_epoch_seconds(trainer: nnUNetTrainer) -> np.ndarray:
    """Return the duration of each completed epoch."""
    log = trainer.logger.get_checkpoint()
    end_times = log["epoch_end_timestamps"]
    return np.subtract(end_times, log["epoch_start_timestamps"][: len(end_times)])


def set_stock_thread_count(device: torch.device, core_count: int) -> None:
    """Set torch's threads as nnUNetv2_train does, but for `core_count` cores instead of the whole machine."""
    torch.set_num_threads(core_count if device.type == "cpu" else 1)


def count_stock_workers(core_count: int) -> int:
    """Return nnU-Net's default for nnUNet_n_proc_DA on a machine with `core_count` cores."""
    return min(core_count, MAX_LOADER_WORKERS)


def _set_epochs(trainer: nnUNetTrainer, epoch_count: int) -> None:
    if warmup := getattr(trainer, "warmup_duration_whole_net", 0):  # nnUNetTrainer_warmup and Primus have it
        trainer.warmup_duration_whole_net = max(round(warmup * epoch_count / trainer.num_epochs), 1)
    trainer.num_epochs = epoch_count


def _set_iterations(trainer: nnUNetTrainer, step_count: int) -> None:
    trainer.num_iterations_per_epoch = step_count
    trainer.num_val_iterations_per_epoch = count_validation_steps(step_count)


class RecipeMixin(nnUNetTrainer):
    """Limits the augmentation to `benchmark_recipe`, counts the steps, and writes checkpoints atomically."""

    benchmark_recipe: dict[str, Any]
    _position = (0, 0)  # the epoch of the latest step, and the steps taken in it

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        output = super().train_step(batch)
        self._position = (self.current_epoch, self._count_epoch_steps() + 1)
        return output

    def _count_epoch_steps(self) -> int:
        epoch, step_count = self._position
        return step_count if epoch == self.current_epoch else 0

    def get_progress(self) -> float:
        return (self.current_epoch + self._count_epoch_steps() / self.num_iterations_per_epoch) / self.num_epochs

    def count_steps(self) -> int | None:
        """Return the steps of all finished epochs, or None if they were not recorded."""
        return len(get_epoch_seconds(self)) * self.num_iterations_per_epoch

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        """Only remove mirror axes, so that a trainer such as nnUNetTrainerNoMirroring keeps its meaning."""
        rotation, in_plane, crop_size, axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        recipe = self.benchmark_recipe
        if "mirror_axes" in recipe:
            axes = self._filter_mirror_axes(axes)
            self.inference_allowed_mirroring_axes: Any = self._filter_mirror_axes(self.inference_allowed_mirroring_axes)
        if "max_rotation_degrees" in recipe:
            max_angle = math.radians(recipe["max_rotation_degrees"])
            rotation = tuple(np.clip(rotation, -max_angle, max_angle).tolist())
        return rotation, in_plane, crop_size, axes

    def _filter_mirror_axes(self, axes: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return tuple(axis for axis in axes or () if axis in self.benchmark_recipe["mirror_axes"]) or None

    def save_checkpoint(self, filename: str) -> None:
        path = Path(filename)
        with stage_files(path.parent, last=path.name) as staging_directory:
            super().save_checkpoint(str(staging_directory / path.name))


class TimeLimitMixin(RecipeMixin):
    """Fits each epoch's step count to its fraction of the recipe's minutes, so that the whole schedule runs.

    The first epoch is a single step and does not count, like start-up and compilation in our trainers.
    """

    def run_training(self) -> None:
        self._elapsed_seconds, self._step_seconds = float(get_epoch_seconds(self)[1:].sum()), math.inf
        try:
            super().run_training()
        except _TimeLimitReached:
            self.on_train_end()

    def count_steps(self) -> int | None:
        counts = self.logger.get_checkpoint().get(STEP_COUNTS_KEY, [])
        return sum(counts) if len(counts) == len(get_epoch_seconds(self)) else None

    def on_epoch_start(self) -> None:
        total_seconds = 60 * self.benchmark_recipe["minutes"]
        if self._elapsed_seconds >= total_seconds:
            raise _TimeLimitReached
        deadline = total_seconds * self.current_epoch / max(self.num_epochs - 1, 1)
        _set_iterations(self, max(round((deadline - self._elapsed_seconds) / self._step_seconds), 1))
        self._epoch_start_time = time.monotonic()
        super().on_epoch_start()

    def on_epoch_end(self) -> None:
        is_first = self.current_epoch == 0
        self.logger.get_checkpoint().setdefault(STEP_COUNTS_KEY, []).append(self.num_iterations_per_epoch)
        super().on_epoch_end()
        seconds = time.monotonic() - self._epoch_start_time
        self._step_seconds = seconds / self.num_iterations_per_epoch
        self._elapsed_seconds += 0 if is_first else seconds


def create_stock_trainer(trainer_class: type[nnUNetTrainer], recipe: dict[str, Any], **arguments: Any) -> nnUNetTrainer:
    """Return a trainer that follows `recipe`. Its class keeps the name that nnU-Net stores in paths and checkpoints.

    Args:
        trainer_class: A trainer that is not ours.
        recipe: Any of epochs, iterations, minutes, seed, learning_rate, weight_decay, mirror_axes and
            max_rotation_degrees.
        **arguments: The arguments of the trainer's constructor.
    """
    mixin = TimeLimitMixin if recipe.get("minutes") else RecipeMixin
    trainer = type(trainer_class.__name__, (mixin, trainer_class), {"benchmark_recipe": recipe})(**arguments)
    if recipe.get("seed") is not None:
        seed = np.random.SeedSequence([recipe["seed"], trainer.fold]).generate_state(1)[0]
        torch.manual_seed(seed)
        np.random.seed(seed)
    trainer.initial_lr = recipe.get("learning_rate", trainer.initial_lr)
    trainer.weight_decay = recipe.get("weight_decay", trainer.weight_decay)
    trainer.save_every = 1  # a job can be preempted at any time
    _set_iterations(trainer, recipe.get("iterations", trainer.num_iterations_per_epoch))
    if recipe.get("epochs"):
        _set_epochs(trainer, recipe["epochs"])
    elif recipe.get("minutes"):
        epoch_count = max(math.floor(60 * recipe["minutes"] / TIMED_EPOCH_SECONDS), MIN_TIMED_EPOCHS)
        _set_epochs(trainer, min(epoch_count, trainer.num_epochs))
    core_count = count_allocated_cores()
    os.environ.setdefault("nnUNet_n_proc_DA", str(count_stock_workers(core_count)))
    set_stock_thread_count(trainer.device, core_count)
    return trainer
