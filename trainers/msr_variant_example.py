"""A variant of your own. Copy this file into a folder, and point nnUNet_extTrainer at that folder."""

from nnunetv2_msr.training.trainers import nnUNetTrainerMSRUNet


class nnUNetTrainerMSRUNet_meanFusion(nnUNetTrainerMSRUNet):
    settings = {"network": {"fusion": "mean"}, "recipe": {"weight_decay": 0.01}}  # noqa: RUF012
