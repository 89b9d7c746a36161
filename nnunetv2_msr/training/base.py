"""The adapter between nnU-Net's trainer interface and the modules of this package."""

import math
import secrets
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nnunetv2_msr import ops
from nnunetv2_msr.backends import create_backend
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.checkpoints import check_no_checkpoints, remove_partial_files
from nnunetv2_msr.model.directory import FoldDirectory, ModelDirectory
from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.model.settings import build_stored_network, parse_model_settings
from nnunetv2_msr.networks.base import SegmentationNetwork, has_standard_forward
from nnunetv2_msr.planning.model_plans import TrainerDefaults, resolve_run_plans, save_model_plans
from nnunetv2_msr.runtime.threads import count_allocated_cores
from nnunetv2_msr.training import distributed
from nnunetv2_msr.training.checkpointing import Checkpointer
from nnunetv2_msr.training.clock import Clock
from nnunetv2_msr.training.data.cascade import check_previous_stage
from nnunetv2_msr.training.data.streams import create_batch_streams
from nnunetv2_msr.training.loop import run_training_loop
from nnunetv2_msr.training.loss import DiceCrossEntropy
from nnunetv2_msr.training.memory import MemoryPlan, plan_memory
from nnunetv2_msr.training.monitor import EpochMonitor
from nnunetv2_msr.training.optim.factory import create_optimizer
from nnunetv2_msr.training.optim.schedule import compute_learning_rate_factor
from nnunetv2_msr.training.pretrained import load_pretrained
from nnunetv2_msr.training.splits import read_fold
from nnunetv2_msr.training.steps import Steps, move_batch
from nnunetv2_msr.training.validation import run_final_validation
from nnunetv2_msr.utils.settings import get_bool_env
from nnunetv2_msr.weights import transfer

STEPS_PER_VALIDATION_STEP = 10


class RandomStream(IntEnum):
    """The independent random streams of a run. Seeded results depend on these values."""

    INITIAL_WEIGHTS = 0
    TRAINING_BATCHES = 1
    VALIDATION_BATCHES = 2
    STEPS = 3


def count_validation_steps(training_step_count: int) -> int:
    return max(training_step_count // STEPS_PER_VALIDATION_STEP, 1)


class Trainer(nnUNetTrainer):
    """The base class of our trainers. A subclass sets the attributes below, and may override nnU-Net's hooks.

    Args:
        plans: The content of the plans file, with nnU-Net's "continue_training" entry.
        configuration: The name of a configuration in `plans`.
        fold: The index of a fold, or "all".
        dataset_json: The content of dataset.json.
        device: The training device. In a distributed run, each rank selects its own GPU.

    Attributes:
        family: The network family.
        preset: The network preset, or None if the family has none.
        recipe_preset: The recipe preset.
        settings: Overrides of both presets, in the format of the plans' "msr" block.
    """

    family: ClassVar[str]
    preset: ClassVar[str | None]
    recipe_preset: ClassVar[str] = "default"
    settings: ClassVar[dict[str, Any]] = {}

    network: SegmentationNetwork  # never wrapped: `steps` holds the compiled and DDP wrappers
    current_epoch: int
    _best_ema: float | None

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net's signature)
    ) -> None:
        create_backend(device).check_device()
        device = distributed.init_distributed_device(device)
        self.is_resuming = plans.get("continue_training", False)
        requested = cast(Plans, {key: value for key, value in plans.items() if key != "continue_training"})
        plans = dict(self._resolve_plans(requested, configuration, fold, dataset_json, device))
        super().__init__(plans | {"continue_training": self.is_resuming}, configuration, fold, dataset_json, device)
        self.device, self.backend = device, create_backend(device)
        self.grad_scaler: torch.GradScaler | None = None
        self.dataset_class = infer_dataset_class(self.preprocessed_dataset_folder)
        self.model_settings = parse_model_settings(self.configuration_manager.configuration)
        self.recipe = recipe = self.model_settings.recipe
        # From here on the run reads nnU-Net's attributes, so that a subclass can set them in its __init__.
        self.initial_lr, self.weight_decay = recipe.learning_rate, recipe.weight_decay
        self.num_epochs = recipe.epochs or math.inf
        self.num_iterations_per_epoch = recipe.iterations
        self.num_val_iterations_per_epoch = count_validation_steps(recipe.iterations)
        self.enable_deep_supervision = recipe.deep_supervision
        self.oversample_foreground_percent = recipe.foreground_share
        # A fixed fraction of a batch of one would round to zero samples.
        self.probabilistic_oversampling = self.model_settings.batch_size == 1
        self.inference_allowed_mirroring_axes = recipe.mirror_axes or None
        self.seed = secrets.randbits(32) if recipe.seed is None else recipe.seed
        self.core_count = max(count_allocated_cores() // distributed.get_local_world_size(), 1)
        self.checkpointer, self.monitor = Checkpointer(self), EpochMonitor(self)

    def _resolve_plans(
        self, plans: Plans, configuration: str, fold: int | str, dataset_json: dict[str, Any], device: torch.device
    ) -> Plans:
        """Return the plans with this trainer's network and recipe. nnU-Net saves only what its __init__ receives."""
        read_settings = partial(transfer.read_pretrained_settings, fold=fold)
        defaults = TrainerDefaults(self.family, self.preset, self.recipe_preset, self.settings, read_settings)
        dataset_directory = get_nnunet_directory("nnUNet_results") / plans["dataset_name"]
        directory = ModelDirectory.from_names(
            dataset_directory, type(self).__name__, plans["plans_name"], configuration
        )
        plans = resolve_run_plans(plans, configuration, dataset_json, defaults, directory, device.type)
        batch_size, world_size = plans["configurations"][configuration]["batch_size"], distributed.get_world_size()
        if batch_size < world_size:
            raise UserError(f"{batch_size=} is smaller than {world_size=}. Raise nnUNet_msr_batch_size.")
        return plans

    @property
    def model_directory(self) -> ModelDirectory:
        return ModelDirectory(Path(self.output_folder_base))

    @property
    def fold_directory(self) -> FoldDirectory:
        return FoldDirectory(Path(self.output_folder))

    def initialize(self) -> None:
        self.worker_count = self.backend.configure_training(self.core_count)
        self._set_batch_size_and_oversample()
        self.num_input_channels = determine_num_input_channels(
            self.plans_manager, self.configuration_manager, self.dataset_json
        )
        torch.manual_seed(self._derive_seed(RandomStream.INITIAL_WEIGHTS).generate_state(1)[0])
        self.network = self._build_network()
        self.earlier_cases = load_pretrained(self)
        self.network.to(self.device)
        self.dtype = self.backend.select_dtype(self.network.precision)
        if self.dtype == torch.float16:
            is_standard = has_standard_forward(self.network)  # a subclass's own forward chooses its own dtype
            self.grad_scaler = torch.GradScaler(self.device.type) if is_standard else None
            self.dtype = self.dtype if is_standard else torch.float32
        self.optimizer, self.lr_scheduler = self.configure_optimizers()
        self.loss = self._build_loss()
        self.clock = Clock(self.num_epochs * self.num_iterations_per_epoch, 60 * (self.recipe.minutes or math.inf))
        self.logger.update_config({"hparas": self.model_settings.to_json()})
        self.was_initialized = True

    def _derive_seed(self, *stream: int) -> np.random.SeedSequence:
        return np.random.SeedSequence([self.seed, 0 if self.fold == "all" else self.fold + 1, *stream])

    # Network, loss and optimizer

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> SegmentationNetwork:
        network = build_stored_network(configuration_manager.configuration, num_input_channels, num_output_channels)
        network.deep_supervision = enable_deep_supervision
        return network

    def _build_network(self) -> SegmentationNetwork:
        channel_counts = (self.num_input_channels, self.label_manager.num_segmentation_heads)
        return self.build_network_architecture(
            self.plans_manager, self.configuration_manager, *channel_counts, self.enable_deep_supervision
        )

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.network.deep_supervision = enabled

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        sizes = np.array(self.network.output_sizes)
        return (sizes / sizes[0]).tolist() if self.enable_deep_supervision else None

    def _build_loss(self) -> nn.Module:
        output_count = len(self.network.output_sizes) if self.enable_deep_supervision else 1
        batch_dice = self.configuration_manager.batch_dice
        return DiceCrossEntropy(self.recipe, self.label_manager, batch_dice, output_count).to(self.device)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        return create_optimizer(self.network, self.recipe, self.initial_lr, self.weight_decay), None

    def _update_learning_rate(self) -> None:
        if self.lr_scheduler is None:  # a subclass's own scheduler steps once per epoch, as in nnU-Net
            factor = compute_learning_rate_factor(self.recipe, self.clock.next_step_progress)
            for group in self.optimizer.param_groups:
                group["lr"] = self.initial_lr * factor

    # Data

    @cached_property
    def _split(self) -> tuple[list[str], list[str]]:
        cases = sorted(self.dataset_class.get_identifiers(self.preprocessed_dataset_folder))
        if self.fold == "all":
            return cases, cases
        data_directory = Path(self.preprocessed_dataset_folder)
        return read_fold(data_directory, cases, int(self.fold), self.model_directory, self.print_to_log_file)

    def do_split(self) -> tuple[list[str], list[str]]:
        return self._split

    def get_tr_and_val_datasets(self) -> tuple[Any, Any]:
        datasets = super().get_tr_and_val_datasets()
        if self.is_cascaded:
            cases = [case for dataset in datasets for case in dataset.identifiers]
            directory = Path(self.folder_with_segs_from_previous_stage)
            check_previous_stage(directory, cases, self.configuration_manager.previous_stage_name)
        return datasets

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        rotation, in_plane, crop_size, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        max_angle = min(rotation[1], math.radians(self.recipe.max_rotation_degrees))
        self.inference_allowed_mirroring_axes = self.recipe.mirror_axes or None
        return (-max_angle, max_angle), in_plane, crop_size, self.inference_allowed_mirroring_axes

    def get_dataloaders(self) -> tuple[Any, Any]:
        if type(self).get_training_transforms is not nnUNetTrainer.get_training_transforms:
            return super().get_dataloaders()  # a subclass's own transforms need nnU-Net's workers
        streams = (RandomStream.TRAINING_BATCHES, RandomStream.VALIDATION_BATCHES)
        return create_batch_streams(
            self,
            seeds=[[*self._derive_seed(stream).generate_state(2), distributed.get_rank()] for stream in streams],
            first_indices=[self.clock.steps, self.current_epoch * self.num_val_iterations_per_epoch],
            target_sizes=self.network.output_sizes if self.enable_deep_supervision else None,
            worker_count=self.worker_count,
            device_bytes=self.memory_plan.get_case_bytes(self.backend),
            use_kernels=ops.uses_kernels(self.device),
        )

    # Steps. Both properties are lazy, because --val needs neither.

    @cached_property
    def memory_plan(self) -> MemoryPlan:
        return plan_memory(self)

    @cached_property
    def steps(self) -> Steps:
        return Steps(self, use_graphs=self._can_use_graphs())

    def _can_use_graphs(self) -> bool:
        """Return whether all steps run the same kernels. A subclass's methods could change them during the run."""
        classes = type(self).__mro__
        methods = {
            name for cls in classes[: classes.index(Trainer)] for name in vars(cls) if callable(getattr(cls, name))
        }
        is_static = not (self.is_ddp or self.memory_plan.recomputes_activations or methods - {"__init__", "do_split"})
        return is_static and self.backend.uses_graphs()

    def _do_i_compile(self) -> bool:
        return get_bool_env("nnUNet_compile", default=False)

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Update the weights on `batch`. The returned loss stays on the device until the epoch ends."""
        self._update_learning_rate()
        # Seeding by the step's index makes a resumed run repeat stochastic depth.
        seed = self._derive_seed(RandomStream.STEPS, self.clock.steps, distributed.get_rank())
        torch.manual_seed(seed.generate_state(1)[0])
        loss = self.steps.train(*move_batch(batch, self.device))
        self.backend.limit_queue()
        self.clock.count_step()
        return {"loss": loss}

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the loss and the confusion counts of `batch`, which stay on the device until the epoch ends."""
        loss, counts = self.steps.validate(*move_batch(batch, self.device))
        return {"loss": loss, "tp_hard": counts[0], "fp_hard": counts[1], "fn_hard": counts[2]}

    # The run and its hooks

    def run_training(self) -> None:
        run_training_loop(self)

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        self.monitor.log_resources()
        if self.clock.steps == 0:
            check_no_checkpoints(self.fold_directory)
        distributed.wait_for_ranks()
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        if distributed.is_primary():
            remove_partial_files(self.fold_directory)
            self.dataset_class.unpack_dataset(self.preprocessed_dataset_folder, num_processes=self.core_count)
            save_model_plans(self.plans_manager.plans, self.dataset_json, self.model_directory)
        self.print_plans()
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
        if ops.uses_kernels(self.device):
            self.print_to_log_file("Operators run as fused kernels.")
        if self.steps.graphs:
            self.print_to_log_file("Steps are replayed as a CUDA graph.")
        self._save_debug_information()

    def on_train_epoch_start(self) -> None:
        self.network.train()
        if self.lr_scheduler is not None:
            self.lr_scheduler.step(self.current_epoch)
        self._update_learning_rate()
        self.monitor.log_epoch_start(self.optimizer.param_groups[0]["lr"])

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        # Every rank holds the loss of the global batch, so no gather is needed.
        self.monitor.log_training_losses(torch.stack([output["loss"] for output in train_outputs]).cpu().numpy())

    def on_validation_epoch_end(self, val_outputs: list[dict[str, Any]]) -> None:
        super().on_validation_epoch_end(tree_map_only(Tensor, lambda x: x.cpu().numpy(), val_outputs))

    def on_epoch_end(self) -> None:
        epoch_seconds = self.monitor.log_epoch_end()
        self.checkpointer.save_if_best(self.monitor.get_latest("ema_fg_dice"))
        if not self.clock.is_finished:
            self.checkpointer.save_latest_if_due(epoch_seconds)
            self.monitor.plot_progress_if_due(epoch_seconds)
        self.current_epoch += 1

    def on_train_end(self) -> None:
        self.steps.graphs.clear()  # frees their memory for the final validation
        self.optimizer.zero_grad()
        self.checkpointer.save_final()
        self.monitor.plot_progress()
        self.print_to_log_file(f"Training done after {self.clock.steps} steps.")
        distributed.wait_for_ranks()

    def save_checkpoint(self, filename: str | Path) -> None:
        self.checkpointer.write_state(Path(filename))

    def load_checkpoint(self, filename_or_checkpoint: str | Path | dict[str, Any]) -> None:
        if not self.was_initialized:
            self.initialize()
        if not isinstance(filename_or_checkpoint, dict):
            filename_or_checkpoint = self.checkpointer.read_state(Path(filename_or_checkpoint))
        self.checkpointer.restore_state(filename_or_checkpoint)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        self.set_deep_supervision_enabled(False)
        self.network.eval()
        run_final_validation(self, self.core_count, save_probabilities)
        self.set_deep_supervision_enabled(self.enable_deep_supervision)
