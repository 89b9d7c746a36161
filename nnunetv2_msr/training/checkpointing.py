"""Saves a trainer's state, and resumes from it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, read_checkpoint, read_newest_checkpoint, write_checkpoint
from nnunetv2_msr.model.directory import BEST_CHECKPOINT, FINAL_CHECKPOINT, LATEST_CHECKPOINT
from nnunetv2_msr.model.migrations import FORMAT_VERSION, check_format_version
from nnunetv2_msr.training import distributed
from nnunetv2_msr.training.loss import DiceCrossEntropy
from nnunetv2_msr.training.throttle import Throttle
from nnunetv2_msr.weights.provenance import get_earlier_cases

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer


class Checkpointer:
    """Manages the checkpoints of one fold. It writes through `trainer.save_checkpoint`, which a subclass may override.

    Args:
        trainer: The trainer whose state is saved and restored.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.throttle = Throttle()

    @property
    def is_writer(self) -> bool:
        return distributed.is_primary() and not self.trainer.disable_checkpointing

    def _save(self, name: str) -> None:
        self.trainer.save_checkpoint(self.trainer.fold_directory.get_checkpoint_file(name))

    def save_latest(self) -> None:
        self._save(LATEST_CHECKPOINT)

    def save_latest_if_due(self, epoch_seconds: float) -> None:
        self.throttle.run_if_due(self.save_latest, epoch_seconds)

    def save_if_best(self, ema_dice: float) -> None:
        trainer = self.trainer
        if trainer._best_ema is None or ema_dice > trainer._best_ema:
            trainer._best_ema = ema_dice
            trainer.print_to_log_file(f"New best EMA pseudo Dice: {ema_dice:.4f}")
            self._save(BEST_CHECKPOINT)

    def save_final(self) -> None:
        self._save(FINAL_CHECKPOINT)
        if self.is_writer:
            self.trainer.fold_directory.get_checkpoint_file(LATEST_CHECKPOINT).unlink(missing_ok=True)

    def write_state(self, path: Path) -> None:
        """Write nnU-Net's nine keys, and the progress of the run."""
        if not self.is_writer:
            return
        trainer = self.trainer
        log = trainer.logger.get_checkpoint()
        epoch_count = len(log["epoch_end_timestamps"])  # an interrupted epoch is logged once it is complete
        checkpoint = {
            "network_weights": trainer.network.state_dict(),
            "optimizer_state": trainer.optimizer.state_dict(),
            "grad_scaler_state": trainer.grad_scaler and trainer.grad_scaler.state_dict(),
            "logging": {key: values[:epoch_count] for key, values in log.items()},
            "_best_ema": trainer._best_ema,
            "current_epoch": epoch_count,
            "init_args": trainer.my_init_kwargs,
            "trainer_name": type(trainer).__name__,
            "inference_allowed_mirroring_axes": trainer.inference_allowed_mirroring_axes,
            PROGRESS_KEY: {
                "format_version": FORMAT_VERSION,
                "steps": trainer.clock.steps,
                "seconds": trainer.clock.seconds,
                "seed": trainer.seed,
                "loss_state": trainer.loss.state_dict() if isinstance(trainer.loss, DiceCrossEntropy) else {},
                "training_cases": trainer.do_split()[0],
                "earlier_cases": trainer.earlier_cases,
            },
        }
        write_checkpoint(checkpoint, path)

    def read_state(self, path: Path) -> dict[str, Any]:
        """Read `path`, or on --c the newest readable checkpoint: nnU-Net chooses `path` by its name alone."""
        trainer = self.trainer
        if trainer.is_resuming and trainer.clock.steps == 0 and path.parent == trainer.fold_directory.path:
            return read_newest_checkpoint(trainer.fold_directory, trainer.print_to_log_file)
        return read_checkpoint(path)

    def restore_state(self, checkpoint: dict[str, Any]) -> None:
        """Load `checkpoint` into the trainer. Raise UserError if it was trained on the fold's validation cases."""
        trainer, progress = self.trainer, checkpoint[PROGRESS_KEY]
        check_format_version(progress)
        trainer.earlier_cases = get_earlier_cases(progress)
        trained = {*progress["training_cases"], *trainer.earlier_cases.get(trainer.plans_manager.dataset_name, ())}
        if trainer.fold != "all" and (leaked := trained & set(trainer.do_split()[1])):
            raise UserError(
                f"This checkpoint was trained on {len(leaked)} of the validation cases of fold {trainer.fold}, such as "
                f"{min(leaked)}. Restore the splits_final.json that it was trained with."
            )
        trainer.network.load_state_dict(checkpoint["network_weights"])
        trainer.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if progress.get("loss_state"):
            trainer.loss.load_state_dict(progress["loss_state"])
        if trainer.grad_scaler and checkpoint["grad_scaler_state"]:
            trainer.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
        trainer.logger.load_checkpoint(checkpoint["logging"])
        trainer.current_epoch, trainer._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
        trainer.clock.steps, trainer.clock.seconds = progress["steps"], progress["seconds"]
        trainer.seed = progress["seed"]
