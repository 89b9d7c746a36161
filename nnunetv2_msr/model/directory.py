"""The paths in a model directory, as nnU-Net lays it out. Importing this module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunetv2.utilities.file_path_utilities import (
    convert_identifier_to_trainer_plans_config,
    convert_trainer_plans_config_to_identifier,
)

from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.utils.files import read_json

FINAL_CHECKPOINT = "checkpoint_final.pth"
LATEST_CHECKPOINT = "checkpoint_latest.pth"
BEST_CHECKPOINT = "checkpoint_best.pth"
PLANS_FILE = "plans.json"
DATASET_FILE = "dataset.json"
FOLD_PREFIX = "fold_"


@dataclass(frozen=True)
class FoldDirectory:
    """The directory of one fold. It need not exist.

    Args:
        path: `fold_0`, `fold_all` or the like, in a model directory.
    """

    path: Path

    @property
    def has_fold_name(self) -> bool:
        return self.path.name.startswith(FOLD_PREFIX)

    @property
    def fold(self) -> str:
        """The fold's number, or "all"."""
        return self.path.name.removeprefix(FOLD_PREFIX)

    @property
    def model_directory(self) -> "ModelDirectory":
        return ModelDirectory(self.path.parent)

    @property
    def validation_directory(self) -> Path:
        return self.path / "validation"

    @property
    def summary_file(self) -> Path:
        return self.validation_directory / "summary.json"

    @property
    def progress_plot_file(self) -> Path:
        return self.path / "progress.png"

    def get_checkpoint_file(self, name: str = FINAL_CHECKPOINT) -> Path:
        return self.path / name

    def list_checkpoints(self) -> list[Path]:
        """Return those of the final, the latest and the best checkpoint that exist, in that order."""
        files = map(self.get_checkpoint_file, (FINAL_CHECKPOINT, LATEST_CHECKPOINT, BEST_CHECKPOINT))
        return [file for file in files if file.exists()]


@dataclass(frozen=True)
class ModelDirectory:
    """The directory that all folds of a model share. It need not exist.

    Args:
        path: Usually `nnUNet_results/DATASET/TRAINER__PLANS__CONFIGURATION`.
    """

    path: Path

    @classmethod
    def from_names(cls, dataset_directory: Path, trainer_name: str, plans_name: str, configuration_name: str) -> Self:
        """Return the directory that nnU-Net uses for these names, below `dataset_directory` in nnUNet_results."""
        name = convert_trainer_plans_config_to_identifier(trainer_name, plans_name, configuration_name)
        return cls(dataset_directory / name)

    @classmethod
    def find_all(cls, dataset_directory: Path) -> list[Self]:
        """Return the directories in `dataset_directory` that contain plans, sorted by name."""
        candidates = map(cls, sorted(dataset_directory.glob("*/")))
        return [candidate for candidate in candidates if candidate.plans_file.exists()]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def plans_file(self) -> Path:
        return self.path / PLANS_FILE

    @property
    def dataset_file(self) -> Path:
        return self.path / DATASET_FILE

    @property
    def fingerprint_file(self) -> Path:
        return self.path / "dataset_fingerprint.json"

    def split_name(self) -> list[str]:
        """Return the names of the trainer, the plans and the configuration."""
        return convert_identifier_to_trainer_plans_config(self.name)

    def read_plans(self) -> Plans:
        return read_json(self.plans_file)

    def read_dataset_json(self) -> dict[str, Any]:
        return read_json(self.dataset_file)

    def get_fold(self, fold: int | str) -> FoldDirectory:
        return FoldDirectory(self.path / f"{FOLD_PREFIX}{fold}")

    def get_next_stage_directory(self, configuration_name: str) -> Path:
        """Return the directory of the out-of-fold masks that a cascade's next stage trains on."""
        return self.path / "predicted_next_stage" / configuration_name

    def find_folds(self, checkpoint_pattern: str = "*.pth") -> list[str]:
        """Return the sorted folds that contain a checkpoint matching the glob `checkpoint_pattern`."""
        files = self.path.glob(f"{FOLD_PREFIX}*/{checkpoint_pattern}")
        return sorted({FoldDirectory(file.parent).fold for file in files})

    def find_default_folds(self) -> list[str]:
        """Return the numbered folds that have any checkpoint, or else "all" if it has one, or else "0".

        Unfinished folds are included, so that loading fails instead of silently omitting them.
        """
        folds = self.find_folds()
        return sorted(filter(str.isdecimal, folds), key=int) or ["all" if "all" in folds else "0"]
