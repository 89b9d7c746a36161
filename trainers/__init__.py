"""The folder for nnUNet_extTrainer, installed as `nnunetv2_msr.trainers`. See docs/install.md."""
