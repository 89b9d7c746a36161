"""The training loop. It calls nnU-Net's hooks in nnU-Net's order, and can stop after any step."""

import signal
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from tqdm import tqdm

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.training import distributed
from nnunetv2_msr.training.forecast import Forecast

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer

BAR_FORMAT = "{percentage:5.1f}%|{bar}| {desc}, {remaining} left"


def run_training_loop(trainer: "Trainer") -> None:
    """Train until the clock of `trainer` reaches its limit. On SIGTERM or SIGINT, save and raise SystemExit."""
    try:
        trainer.on_train_start()
        forecast = _create_forecast(trainer)
        forecast.announce_limits()
        with trainer.clock.measure_run():
            while not trainer.clock.is_finished:
                _run_epoch(trainer, forecast)
            trainer.on_train_end()
            trainer.clock.synchronize()
            if trainer.clock.stop_signal:
                _exit_on_signal(trainer)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU is out of memory at batch_size={trainer.model_settings.batch_size}. Stop other programs on it "
            f"and resume with --c, or move {trainer.output_folder_base} away and restart with a smaller "
            "nnUNet_msr_batch_size."
        ) from error
    finally:
        for loader in (trainer.dataloader_train, trainer.dataloader_val):
            if hasattr(loader, "_finish"):
                loader._finish()


def _create_forecast(trainer: "Trainer") -> Forecast:
    def log(message: str) -> None:
        with tqdm.external_write_mode():
            trainer.print_to_log_file(message)

    validation_ratio = trainer.num_val_iterations_per_epoch / trainer.num_iterations_per_epoch
    return Forecast(trainer.clock, log, validation_ratio, trainer.device.type)


def _run_epoch(trainer: "Trainer", forecast: Forecast) -> None:
    trainer.on_epoch_start()
    trainer.on_train_epoch_start()
    trainer.on_train_epoch_end(_run_training_steps(trainer, forecast))
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        batches = (next(trainer.dataloader_val) for _ in range(trainer.num_val_iterations_per_epoch))
        with np.errstate(invalid="ignore"):  # a class that is absent from these batches has no Dice
            trainer.on_validation_epoch_end([trainer.validation_step(batch) for batch in batches])
    trainer.on_epoch_end()


def _run_training_steps(trainer: "Trainer", forecast: Forecast) -> list[dict[str, Any]]:
    """Run the remaining steps of the current epoch, and return their outputs."""
    clock, step_count = trainer.clock, trainer.num_iterations_per_epoch
    outputs: list[dict[str, Any]] = []
    disable = None if distributed.is_primary() else True  # None: shown on a terminal only
    # The bar covers the whole run. It is erased between epochs, where the log is printed.
    options = {"total": 1, "initial": clock.progress, "bar_format": BAR_FORMAT, "leave": False, "disable": disable}
    with tqdm(desc=f"step {clock.steps:,}", **options) as bar:
        for _ in range(clock.steps % step_count, step_count):
            if clock.stop_signal:
                _exit_on_signal(trainer)
            outputs.append(trainer.train_step(next(trainer.dataloader_train)))
            if clock.is_finished:
                break
            forecast.record_step()
            bar.set_description_str(f"step {clock.steps:,}", refresh=False)
            bar.update(clock.progress - bar.n)
    return outputs


def _exit_on_signal(trainer: "Trainer") -> NoReturn:
    clock = trainer.clock
    if not clock.is_finished:
        trainer.checkpointer.save_latest()
    name = signal.Signals(clock.stop_signal).name
    trainer.print_to_log_file(f"Stopped by {name} after {clock.steps} steps. Resume with --c.")
    distributed.wait_for_ranks()  # a launcher kills the other ranks once one has exited
    raise SystemExit(128 + clock.stop_signal)
