"""Reads what the checkpoints of a model record about its training."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, mmap_checkpoint
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, FoldDirectory, ModelDirectory
from nnunetv2_msr.model.plans import Configuration, Plans, resolve_configuration
from nnunetv2_msr.model.settings import parse_model_settings
from nnunetv2_msr.utils.files import compute_archive_checksum, read_json
from nnunetv2_msr.utils.settings import as_json

DEBUG_FILE = "debug.json"  # nnU-Net's record of a trainer's attributes, each as a string


@dataclass(frozen=True)
class TrainedFold:
    """A fold with a final checkpoint. Its names and plans are those in the checkpoint: files can be renamed."""

    directory: FoldDirectory

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        checkpoint = mmap_checkpoint(file := self.directory.get_checkpoint_file())
        if not {"plans", "configuration", "fold", "dataset_json"} <= checkpoint.get("init_args", {}).keys():
            raise UserError(f"{file} was not written by nnUNetv2_train.")
        # Without the tensors, so that the file does not stay mapped.
        return {key: value for key, value in checkpoint.items() if key not in ("network_weights", "optimizer_state")}

    @property
    def checksum(self) -> str:
        return compute_archive_checksum(self.directory.get_checkpoint_file())

    @property
    def trainer_name(self) -> str:
        return self.checkpoint["trainer_name"]

    @property
    def configuration_name(self) -> str:
        return self.checkpoint["init_args"]["configuration"]

    @property
    def plans(self) -> Plans:
        return as_json(self.checkpoint["init_args"]["plans"])

    @property
    def configuration(self) -> Configuration:
        return resolve_configuration(self.plans, self.configuration_name)

    @property
    def dataset_json(self) -> dict[str, Any]:
        return as_json(self.checkpoint["init_args"]["dataset_json"])

    @property
    def progress(self) -> dict[str, Any]:
        """The record that only the plugin's trainers write. Empty for any other trainer."""
        return self.checkpoint.get(PROGRESS_KEY, {})

    def read_attributes(self) -> dict[str, str]:
        return read_json(file) if (file := self.directory.path / DEBUG_FILE).exists() else {}

    def read_recipe(self) -> dict[str, Any]:
        """Return the budget. For a stock trainer, add the attributes that users often edit in its source."""
        if self.progress:
            recipe = parse_model_settings(self.configuration).recipe
            return {"epochs": recipe.epochs, "iterations": recipe.iterations, "minutes": recipe.minutes}
        attributes = self.read_attributes()
        with reading(str(self.directory.path / DEBUG_FILE)):
            return {
                "epochs": self.checkpoint["current_epoch"],
                "iterations": int(attributes["num_iterations_per_epoch"]),
                "learning_rate": float(attributes["initial_lr"]),
                "weight_decay": float(attributes["weight_decay"]),
                "mirror_axes": list(self.checkpoint.get("inference_allowed_mirroring_axes") or ()),
            }


def find_trained_folds(path: Path) -> dict[int, TrainedFold]:
    """Return the numbered folds of the model directory `path` that have a final checkpoint."""
    directory = ModelDirectory(path)
    numbers = sorted(map(int, filter(str.isdecimal, directory.find_folds(FINAL_CHECKPOINT))))
    return {number: TrainedFold(directory.get_fold(number)) for number in numbers}
