"""Network, recipe and budget presets, installed as `nnunetv2_msr.plans`."""
