"""Launches Triton kernels, and registers their launchers with `torch.library`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


_observers: list[Callable[[Launch], None]] = []


@contextmanager
def observe_launches(observer: Callable[[Launch], None]) -> Iterator[None]:
    """Call `observer` for each launch, including those on the meta device."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. Meta and fake tensors have no data, so nothing runs."""
    options["enable_fp_fusion"] = True  # Triton 3.10 turns it off by default
    for observer in _observers:
        observer(Launch(kernel, arguments, options))
    first: Tensor = arguments[0]
    if first.untyped_storage().device.type != "meta":
        with torch.cuda.device_of(first):
            kernel[grid](*arguments, **options)


def register_operator[Launcher: Callable[..., Any]](launcher: Launcher) -> Launcher:
    """Make `launcher` a custom operator for `torch.compile` and `torch.export`. Eager mode calls it directly.

    It is also its own shape function, because `launch` skips fake tensors.
    """
    operator = torch.library.custom_op(f"nnunetv2_msr::{launcher.__name__}", launcher, mutates_args=())
    operator.register_fake(launcher)

    def call(*arguments: Any) -> Any:
        return operator(*arguments) if torch.compiler.is_compiling() else launcher(*arguments)

    return cast(Launcher, call)
