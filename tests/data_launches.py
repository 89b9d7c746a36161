"""Launches every data kernel on meta tensors, for ahead-of-time compilation."""

import torch

from nnunetv2_msr.training.data.kernel_check import create_check_batch
from nnunetv2_msr.training.data.kernel_inputs import upload_inputs
from nnunetv2_msr.training.data.kernel_transforms import KernelTransforms


def run_data_kernels():
    device = torch.device("meta")
    reader, parameters, spec = create_check_batch()
    KernelTransforms(spec, device)(upload_inputs(reader, parameters, spec, {}, device))
