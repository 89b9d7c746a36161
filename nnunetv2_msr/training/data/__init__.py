"""Training and validation batches, with nnU-Net's sampling and augmentation.

`sampler` draws every random choice on the host. The `kernel_*` modules apply them with Triton, to cases in device
memory or to uploaded crops. The `reference_*` modules apply the same choices with torch operators.
"""
