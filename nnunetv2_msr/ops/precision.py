"""The floating-point type in which a network computes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

Precision = Literal["auto", "bfloat16", "float32"]
CPU_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    return device.type == "cpu" and CPU_HAS_BFLOAT16


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    return precision == "bfloat16" or (precision == "auto" and has_native_bfloat16(device))


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Compute in `dtype`, whatever autocast the caller has set."""
    if device.type == "meta":
        return nullcontext()
    reduced = dtype.itemsize == 2
    return torch.autocast(device.type, dtype if reduced else torch.bfloat16, enabled=reduced)


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `x`, under the current autocast."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
