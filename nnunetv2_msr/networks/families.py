"""The table of network families. A new family needs one entry here, and a trainer that names it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnunetv2_msr.networks import baselines
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.geometry import Shape, compute_msr_unet_geometry, compute_unest_geometry
from nnunetv2_msr.networks.msr_unet import MSRUNet
from nnunetv2_msr.networks.options import MSRUNetOptions, NetworkOptions, UNesTOptions, UNetOptions
from nnunetv2_msr.networks.unest import UNesT
from nnunetv2_msr.networks.unet import build_unet
from nnunetv2_msr.utils.settings import parse_value

CONTROL_FAMILY = "unet"  # the U-Net that the plans describe


@dataclass(frozen=True)
class NetworkFamily:
    """Networks that share a constructor and a set of options.

    Args:
        name: The family's part of the names of its trainer, planner and plans.
        options_type: The schema of the network options.
        constructor: Takes parsed options, and the keywords `input_channels`, `num_classes` and `patch_size`.
        compute_geometry: Derives the options that depend on the patch size and the spacing from the other options.
            Families with presets have one.
        has_planner: Whether `planning/planners.py` defines a planner for the family.
        uses_planned_architecture: Whether the network is the one that a stock planner has configured. The constructor
            then also takes the keyword `architecture`.
    """

    name: str
    options_type: type[NetworkOptions]
    constructor: Callable[..., SegmentationNetwork]
    compute_geometry: Callable[[dict[str, Any], Shape, Sequence[float]], dict[str, Any]] | None = None
    has_planner: bool = False
    uses_planned_architecture: bool = False

    @property
    def trainer_name(self) -> str:
        return f"nnUNetTrainer{self.name}"

    @property
    def planner_name(self) -> str:
        return f"nnUNetPlanner{self.name}"

    @property
    def plans_name(self) -> str:
        return f"nnUNet{self.name}Plans"


# Plans store the keys.
FAMILIES = {
    "msr-unet": NetworkFamily("MSRUNet", MSRUNetOptions, MSRUNet, compute_msr_unet_geometry, has_planner=True),
    "unest": NetworkFamily("UNesT", UNesTOptions, UNesT, compute_unest_geometry, has_planner=True),
    CONTROL_FAMILY: NetworkFamily("UNetControl", UNetOptions, build_unet, uses_planned_architecture=True),
    "unetr": NetworkFamily("UNETR", baselines.UNETROptions, baselines.build_unetr),
    "swin-unetr": NetworkFamily("SwinUNETR", baselines.SwinUNETROptions, baselines.build_swin_unetr),
    "segresnet": NetworkFamily("SegResNet", baselines.SegResNetOptions, baselines.build_segresnet),
}


def build_network(
    family: str,
    options: dict[str, Any],
    *,
    input_channels: int,
    num_classes: int,
    patch_size: Sequence[int],
    architecture: Mapping[str, Any] | None = None,
) -> SegmentationNetwork:
    """Build a network from complete options. No preset or default is read, so a stored model never changes.

    Args:
        family: A key of `FAMILIES`.
        options: A value for every field of the family's `options_type`.
        input_channels: The number of input channels.
        num_classes: The number of output channels.
        patch_size: The spatial shape of the input.
        architecture: The plans' "architecture" entry. Only a family with `uses_planned_architecture` reads it.
    """
    entry = FAMILIES[family]
    return entry.constructor(
        parse_value(options, entry.options_type, "network options"),
        input_channels=input_channels,
        num_classes=num_classes,
        patch_size=tuple(patch_size),
        **({"architecture": architecture} if entry.uses_planned_architecture else {}),
    )
