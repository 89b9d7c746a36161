"""Selects an operator's implementation on each call, because nnU-Net's predictor moves networks between devices."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from textwrap import shorten
from typing import Any, Literal, cast

import torch
from torch import Tensor

from nnunetv2_msr.ops import cpu
from nnunetv2_msr.ops.memory import convert_memory_errors
from nnunetv2_msr.ops.precision import get_compute_dtype
from nnunetv2_msr.utils.settings import get_bool_env

Implementation = Literal["reference", "cuda"]
KERNELS_VARIABLE = "nnUNet_fused_kernels"

_override: Implementation | None = None
# By operator name, device, dtype and gradient mode. None stands for an implementation that cannot be used.
_cuda_functions: dict[tuple[str, torch.device, torch.dtype, bool], Callable[..., Any] | None] = {}


@contextmanager
def use_implementation(implementation: Implementation) -> Iterator[None]:
    """Override the selection on every device but meta, without the first-use check."""
    global _override
    previous, _override = _override, implementation
    try:
        yield
    finally:
        _override = previous


def _report_fallback(subject: str, error: Exception) -> None:
    cause = shorten(f"{type(error).__name__}: {error}", 300)
    print(f"nnunetv2_msr: {subject} ({cause}). The slower reference implementation runs instead.", file=sys.stderr)


@cache
def _import_kernels() -> bool:
    """Return whether the Triton kernels are enabled and can be imported."""
    if not get_bool_env(KERNELS_VARIABLE, default=True):
        return False
    try:
        import_module("nnunetv2_msr.ops.cuda.operators")
    except ImportError as error:
        _report_fallback("Triton cannot be imported", error)
        return False
    return True


def uses_kernels(device: torch.device) -> bool:
    """Return whether operators on `device` select their CUDA implementation."""
    return _override == "cuda" or (_override is None and device.type == "cuda" and _import_kernels())


def _load_cuda_function(name: str, device: torch.device, dtype: torch.dtype, with_gradients: bool) -> Any:
    if dtype == torch.float64 or not _import_kernels():
        return None
    from nnunetv2_msr.ops.cuda import checks, operators

    if name in checks.EXAMPLES:
        try:
            # A new thread has none of the caller's autocast, inference mode or saved-tensor hooks.
            with convert_memory_errors(), ThreadPoolExecutor(1) as pool:
                pool.submit(checks.check_operator, name, device, dtype, with_gradients).result()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or driver can fail in any way
            _report_fallback(f"the kernel for {name} failed its check on {device}", error)
            return None
    return getattr(operators, name, None)


def _select(name: str, x: Tensor) -> Callable[..., Any] | None:
    if _override == "reference" or x.is_meta:
        return None
    if _override == "cuda":
        from nnunetv2_msr.ops.cuda import operators

        return getattr(operators, name, None)
    is_compiling = torch.compiler.is_compiling()
    if not x.is_cuda:
        return cpu.OPERATORS.get(name) if x.is_cpu and not is_compiling else None
    key = (name, x.device, get_compute_dtype(x), torch.is_grad_enabled())
    if key not in _cuda_functions and not is_compiling:
        _cuda_functions[key] = _load_cuda_function(*key)
    return _cuda_functions.get(key)


def dispatch[Reference: Callable[..., Any]](reference: Reference) -> Reference:
    """Define an operator, whose first argument selects the device.

    An implementation has the reference's name and signature, and returns NotImplemented for unsupported arguments.
    """
    name = reference.__name__

    @wraps(reference)
    def operator(x: Tensor, *arguments: Any, **options: Any) -> Any:
        function = _select(name, x)
        result = NotImplemented if function is None else function(x, *arguments, **options)
        return reference(x, *arguments, **options) if result is NotImplemented else result

    return cast(Reference, operator)
