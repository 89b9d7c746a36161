"""Loads a model that any nnU-Net trainer has trained."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor, nn

from _nnunetv2_msr_hook import TRAINERS
from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.model.checkpoints import mmap_checkpoint
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, ModelDirectory
from nnunetv2_msr.model.settings import build_stored_network
from nnunetv2_msr.model.weights import SkipParameterInitialization, match_weights

# These trainers build the network that their plans name, so the class lookup, which takes seconds, is skipped.
PLAIN_TRAINERS = re.compile(r"nnUNetTrainer(DA5|_?NoMirroring|_onlyMirror01|_\d+epochs)*")
STOCK_UNET_MODULE = "dynamic_network_architectures.architectures.unet"


class TrainedModel:
    """The description and the checkpoint files of a model. Weights are read only by `load_networks`.

    Args:
        directory: The model's directory.
        folds: The folds to load. By default, those of `ModelDirectory.find_default_folds`.
        checkpoint: The file name of the checkpoint in each fold.
    """

    def __init__(
        self, directory: ModelDirectory, folds: Sequence[int | str] | None = None, checkpoint: str = FINAL_CHECKPOINT
    ) -> None:
        if not (directory.plans_file.is_file() and directory.dataset_file.is_file()):
            raise UserError(
                f"{directory.path} is not a model directory, which is named TRAINER__PLANS__CONFIGURATION and contains "
                "plans.json, dataset.json and fold_0."
            )
        self.directory = directory
        self._opened_folds: dict[Path, tuple[nn.Module, list[tuple[Tensor, Tensor]]]] = {}
        self.folds = list(dict.fromkeys(map(str, folds))) if folds else directory.find_default_folds()
        self.checkpoint_files = [directory.get_fold(fold).get_checkpoint_file(checkpoint) for fold in self.folds]
        if missing_files := [file for file in self.checkpoint_files if not file.is_file()]:
            advice = "Train that fold, or select another checkpoint."
            if available_folds := directory.find_folds(checkpoint):
                advice = f"Select among the folds that have {checkpoint}: {' '.join(available_folds)}."
            raise UserError(f"{missing_files[0]} does not exist. {advice}")
        first_checkpoint = mmap_checkpoint(self.checkpoint_files[0])
        with reading(f"The model {directory.path}"):
            self.trainer_name: str = first_checkpoint["trainer_name"]
            self.mirror_axes = tuple(first_checkpoint.get("inference_allowed_mirroring_axes") or ())
            self.context = ModelContext.from_plans(
                directory.read_plans(), first_checkpoint["init_args"]["configuration"], directory.read_dataset_json()
            )

    def _build_network(self) -> nn.Module:
        context, configuration = self.context, self.context.configuration
        channel_counts = (context.input_channels, context.num_classes)
        if self.trainer_name in TRAINERS:
            return build_stored_network(configuration.configuration, *channel_counts)
        architecture = (
            configuration.network_arch_class_name,
            configuration.network_arch_init_kwargs,
            configuration.network_arch_init_kwargs_req_import,
        )
        if PLAIN_TRAINERS.fullmatch(self.trainer_name):
            return get_network_from_plans(*architecture, *channel_counts, allow_init=False, deep_supervision=False)
        try:
            build = recursive_find_trainer_class_by_name(self.trainer_name).build_network_architecture
        except RuntimeError:
            raise UserError(
                f"This model needs the trainer {self.trainer_name}. Install it, or set nnUNet_extTrainer to its "
                "directory."
            ) from None
        takes_managers = "plans_manager" in inspect.signature(build).parameters  # nnU-Net accepts both signatures
        arguments = (context.plans, configuration) if takes_managers else architecture
        return build(*arguments, *channel_counts, enable_deep_supervision=False)

    def _has_known_network(self) -> bool:
        """Return whether the network is ours or a stock U-Net, whose state_dict and buffers are its whole state."""
        if self.trainer_name in TRAINERS:
            return True
        module_name = self.context.configuration.network_arch_class_name.rpartition(".")[0]
        return bool(PLAIN_TRAINERS.fullmatch(self.trainer_name)) and module_name == STOCK_UNET_MODULE

    def _open_fold(self, file: Path) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
        """Return a fold's network, and each of its tensors that still lacks its values, with those in the file."""
        is_known = self._has_known_network()
        with SkipParameterInitialization() if is_known else nullcontext():
            network = self._build_network()
        with reading(str(file)):
            weights = mmap_checkpoint(file)["network_weights"]
        try:
            if is_known:
                return network, match_weights(network, weights)
            network.load_state_dict(weights)
        except RuntimeError:
            raise UserError(f"The weights in {file} do not fit the network of its plans.json.") from None
        return network, []

    def check_weights(self) -> None:
        """Raise the UserError that `load_networks` would. Its next call continues from here, and only copies."""
        self._opened_folds = {file: self._open_fold(file) for file in self.checkpoint_files}

    def load_networks(self, device: torch.device | str = "cpu") -> Iterator[nn.Module]:
        """Yield a new network on `device` for each fold. It shares no memory with another, or with its checkpoint."""
        for file in self.checkpoint_files:
            network, pairs = self._opened_folds.pop(file) if file in self._opened_folds else self._open_fold(file)
            for tensor, values in pairs:
                tensor.data = torch.empty_like(tensor, device=device).copy_(values)
            yield network.to(device)
