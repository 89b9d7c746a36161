"""The settings that are stored in a model's plans, and the network that they define."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.migrations import migrate_settings
from nnunetv2_msr.model.plans import SETTINGS_KEY, Configuration
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.families import build_network
from nnunetv2_msr.networks.options import Axes
from nnunetv2_msr.utils.settings import Count, Fraction, NonNegative, Positive, Settings, Size, parse_value

MAX_BATCH_SIZE = 2**16


class Recipe(Settings, frozen=True):
    """The training hyperparameters. docs/settings.md documents each field."""

    optimizer: Literal["muon", "adamw", "sgd"]
    muon_limit: Size | None
    learning_rate: Positive
    momentum: Annotated[float, Meta(gt=0, lt=1)]
    beta2: Fraction
    weight_decay: NonNegative
    decay_all_parameters: bool
    warmup: Fraction
    schedule: Literal["poly", "cosine"]
    clip_norm: Positive | None
    epochs: Size | None
    iterations: Size
    minutes: Positive | None
    dice: Literal["nnunet", "squared"]
    dice_batches: Size
    dice_weight: NonNegative
    cross_entropy_weight: NonNegative
    deep_supervision: bool
    foreground_share: Annotated[float, Meta(ge=0, le=1)]
    mirror_axes: tuple[Count, ...]
    max_rotation_degrees: NonNegative
    seed: Count | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.minutes is None:
            raise ValueError("a run needs epochs or minutes")
        if self.dice_weight == self.cross_entropy_weight == 0:
            raise ValueError("dice_weight and cross_entropy_weight cannot both be 0")


class ModelSettings(Settings, frozen=True):
    """Everything that defines a model and its training. docs/settings.md documents each field."""

    format_version: int
    family: str
    preset: str | None
    size: str | None
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
    patch_size: Axes
    orientation: Literal["from_headers", "as_stored"]
    pretrained: str | None
    network: dict[str, Any]
    recipe: Recipe
    gigawork: float | None  # the compute budget; None if the run's length was given in steps
    planned: dict[str, Any]  # the values of the original plans that these settings replace


def parse_model_settings(configuration: Configuration) -> ModelSettings:
    """Return the validated settings of a model's `configuration`, migrated to the current format version."""
    if SETTINGS_KEY not in configuration:
        raise UserError("These plans hold no nnunetv2_msr model. Use the plans.json from the model's own directory.")
    return parse_value(migrate_settings(configuration[SETTINGS_KEY]), ModelSettings, "saved model settings")


def build_stored_network(configuration: Configuration, input_channels: int, num_classes: int) -> SegmentationNetwork:
    """Build the network that the settings in a model's `configuration` define, with newly initialized weights."""
    settings = parse_model_settings(configuration)
    return build_network(
        settings.family,
        settings.network,
        input_channels=input_channels,
        num_classes=num_classes,
        patch_size=configuration["patch_size"],
        architecture=configuration["architecture"],
    )
