"""What differs between kinds of device, above the level of a single operator."""

import torch

from nnunetv2_msr.backends.base import Backend
from nnunetv2_msr.backends.cpu import CpuBackend
from nnunetv2_msr.backends.cuda import CudaBackend

__all__ = ["Backend", "create_backend", "select_device"]

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def create_backend(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, Backend)(device)


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, by default CUDA if it is available. Raises UserError if torch cannot run on it."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    create_backend(device).check_device()
    return device
