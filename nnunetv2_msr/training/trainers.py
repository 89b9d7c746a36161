"""The trainers that users name with -tr. Checkpoints store these names, so they never change."""

from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.training.base import Trainer


class nnUNetTrainerMSRUNet(Trainer):
    family = "msr-unet"
    preset = "msr-unet"


class nnUNetTrainerMSRUNet_paper(Trainer):
    family = "msr-unet"
    preset = "msr-unet-paper"
    recipe_preset = "msr-unet-paper"


class nnUNetTrainerMISSFormer(Trainer):
    family = "msr-unet"
    preset = "missformer"


class nnUNetTrainerUNesT(Trainer):
    family = "unest"
    preset = "unest"


class nnUNetTrainerUNesT_paper(Trainer):
    family = "unest"
    preset = "unest-b"
    recipe_preset = "unest-paper"


class nnUNetTrainerUNesTBridge(Trainer):
    """UNesT with MSR-UNet's context bridge on its skips."""

    family = "unest"
    preset = "unest"
    settings = {"network": {"bridge_depth": 1}}  # noqa: RUF012


class nnUNetTrainerUNetControl(Trainer):
    """The plans' own U-Net with our recipe: isolates the effect of the architecture."""

    family = CONTROL_FAMILY
    preset = None


class nnUNetTrainerUNETR(Trainer):
    family = "unetr"
    preset = None


class nnUNetTrainerSwinUNETR(Trainer):
    family = "swin-unetr"
    preset = None


class nnUNetTrainerSegResNet(Trainer):
    family = "segresnet"
    preset = None
