"""Logs each epoch's results, and stops a run that has diverged."""

import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import torch

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.planning.cost import GIB
from nnunetv2_msr.training import distributed
from nnunetv2_msr.training.throttle import Throttle

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer

MIN_PLOT_RUN_SECONDS = 60  # a shorter run plots only at its end
PLOT_DPI = 40  # nnU-Net's figure measures 30 x 54 inches, and takes twice as long at the default 100
# A single non-finite step is skipped. This many within a window of this many steps end the run.
DIVERGENCE_STEP_COUNT, DIVERGENCE_WINDOW = 3, 50
DIVERGENCE_ADVICE = (
    "Training stops, and the last checkpoint is kept. Check the cases for NaN or infinite voxels, or train a new model "
    "with a lower learning_rate."
)


def has_diverged(skipped_steps: Sequence[int], step_count: int) -> bool:
    """Return whether `skipped_steps`, the ascending indices among `step_count` steps, are too frequent."""
    spans = zip(skipped_steps, skipped_steps[DIVERGENCE_STEP_COUNT - 1 :], strict=False)
    return len(skipped_steps) == step_count or any(last - first < DIVERGENCE_WINDOW for first, last in spans)


class EpochMonitor:
    """Writes to nnU-Net's logger, the text log and progress.png.

    Args:
        trainer: Supplies the logger, the clock and the current epoch.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.skipped_steps: list[int] = []
        self.plot_throttle = Throttle()

    def get_latest(self, key: str) -> Any:
        return self.trainer.logger.get_value(key, step=-1)

    def _log_value(self, key: str, value: float) -> None:
        self.trainer.logger.log(key, value, self.trainer.current_epoch)

    def log_resources(self) -> None:
        trainer, settings, memory = self.trainer, self.trainer.model_settings, self.trainer.memory_plan
        trainer.print_to_log_file(
            f"{memory.parameter_count / 1e6:.1f} M parameters, patch {list(settings.patch_size)}, batch "
            f"{settings.batch_size}, {str(trainer.dtype).removeprefix('torch.')}, "
            f"about {memory.estimated_bytes / GIB:.1f} GiB on a GPU. {torch.get_num_threads()} threads, "
            f"{trainer.worker_count} loader workers. "
            f"Mirroring along axes {list(trainer.inference_allowed_mirroring_axes or ())}."
        )
        planned = (list(settings.planned["patch_size"]), settings.planned["batch_size"]) if settings.gigawork else None
        if planned and planned != (list(settings.patch_size), settings.batch_size):
            trainer.print_to_log_file(
                f"The plans have patch {planned[0]} and batch {planned[1]}. A new model keeps those if its length is "
                "given in epochs, such as nnU-Net's nnUNet_msr_epochs=1000."
            )
        if memory.recomputes_activations:
            trainer.print_to_log_file("Activations are recomputed, to save memory.")

    def log_epoch_start(self, learning_rate: float) -> None:
        self._log_value("lrs", learning_rate)
        for line in ("", f"Epoch {self.trainer.current_epoch}", f"Current learning rate: {learning_rate:.3g}"):
            self.trainer.print_to_log_file(line)

    def log_training_losses(self, losses: np.ndarray) -> None:
        """Log the mean of `losses`, in which NaN marks a skipped step, and the throughput. Raise on divergence."""
        trainer, clock = self.trainer, self.trainer.clock
        if skipped := (clock.steps - len(losses) + np.flatnonzero(np.isnan(losses))).tolist():
            self.skipped_steps += skipped
            if has_diverged(self.skipped_steps, clock.steps):
                raise UserError(f"The loss was not finite in {len(self.skipped_steps)} steps. {DIVERGENCE_ADVICE}")
            trainer.print_to_log_file(f"Skipped steps {skipped}, whose loss or gradients were not finite.")
        self._log_value("train_losses", np.ma.masked_invalid(losses).mean().item())
        seconds = time.time() - self.get_latest("epoch_start_timestamps")
        throughput = f"{len(losses) * trainer.model_settings.batch_size / seconds:.1f} samples/s"
        if hasattr(trainer.dataloader_train, "take_waited_seconds"):
            throughput += f", {trainer.dataloader_train.take_waited_seconds():.1f} s waiting for data"
        trainer.print_to_log_file(f"{throughput}, {timedelta(seconds=round(clock.remaining_seconds))} left")

    def log_epoch_end(self) -> float:
        """Log the epoch's results, and return its seconds. Raise if the validation loss is not finite."""
        log, get_latest = self.trainer.print_to_log_file, self.get_latest
        if not math.isfinite(get_latest("val_losses")):
            raise UserError(f"The validation loss is not finite. {DIVERGENCE_ADVICE}")
        self._log_value("epoch_end_timestamps", time.time())
        seconds = get_latest("epoch_end_timestamps") - get_latest("epoch_start_timestamps")
        log(f"train_loss {get_latest('train_losses'):.4f}")
        log(f"val_loss {get_latest('val_losses'):.4f}")
        log("Pseudo dice", [round(float(dice), 4) for dice in get_latest("dice_per_class_or_region")])
        log(f"Epoch time: {seconds:.2f} s")
        return seconds

    def plot_progress(self) -> None:
        if distributed.is_primary():
            with matplotlib.rc_context({"figure.dpi": PLOT_DPI}):
                self.trainer.logger.plot_progress_png(self.trainer.output_folder)

    def plot_progress_if_due(self, epoch_seconds: float) -> None:
        if self.trainer.clock.seconds > MIN_PLOT_RUN_SECONDS:
            self.plot_throttle.run_if_due(self.plot_progress, epoch_seconds)
