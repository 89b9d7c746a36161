"""The device that a job ran on, and its peak memory."""

import platform
import re
import sys
from pathlib import Path

import torch

from nnunetv2_msr.runtime.threads import count_allocated_cores


def get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor()


def get_device_name(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{get_processor_name()}, {count_allocated_cores()} cores"
    )


def get_peak_memory_gb(device: torch.device) -> float | None:
    """Return the peak memory of the GPU, or else of this process. None on Windows without a GPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
