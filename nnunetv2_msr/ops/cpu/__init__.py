"""Implementations for eager mode on a CPU, where new memory and cache misses cost more than arithmetic."""

from collections.abc import Callable
from typing import Any

from nnunetv2_msr.ops.cpu.attention import attend
from nnunetv2_msr.ops.cpu.layers import argmax, conv, linear, map_samples
from nnunetv2_msr.ops.cpu.norms import instance_norm

OPERATORS: dict[str, Callable[..., Any]] = {
    "argmax": argmax,
    "attend": attend,
    "conv": conv,
    "instance_norm": instance_norm,
    "linear": linear,
    "map_samples": map_samples,
}
