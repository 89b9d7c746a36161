"""Compares a CUDA implementation with its reference in float64, on a small input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nnunetv2_msr import ops
from nnunetv2_msr.ops.cuda import operators
from nnunetv2_msr.ops.layout import to_map
from nnunetv2_msr.ops.logits import Head, Sampling
from nnunetv2_msr.ops.precision import autocast

# The largest relative error of an output or a gradient.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 2e-4}


class RandomInputs:
    """Draws tensors without touching a global generator. All values are exact in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)

    def draw_tokens(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).requires_grad_()

    def draw_map(self, *token_shape: int) -> Tensor:
        return to_map(self.draw_tokens(*token_shape))

    def draw_weight(self, *shape: int) -> Tensor:
        return (self.draw_tokens(*shape) / 4).float()

    def draw_affine(self, width: int) -> tuple[Tensor, Tensor, float]:
        return self.draw_weight(width), self.draw_weight(width), 1e-5

    def draw_state(self, *shape: int) -> list[Tensor]:
        return [self.draw_weight(*shape).detach()]

    def draw_head(self) -> tuple[Any, ...]:
        labels = torch.randint(4, (2, 1, 19, 17), generator=self.generator, dtype=torch.int16)
        head = (self.draw_weight(4, 32), self.draw_weight(4))
        return self.draw_map(2, 19, 17, 32), *head, labels, ops.TargetFormat(False, None)

    def draw_tile(self) -> tuple[Any, ...]:
        head = Head(*self.draw_state(14, 32), *self.draw_state(14))
        weights, sums = [self.draw_state(size)[0] for size in (2, 5, 7)], self.draw_state(2, 5, 7, 14)[0]
        return self.draw_tokens(2, 3, 6, 8, 32).detach(), [(1,), (0, 2)], (1, 0, 1), head, weights, 0.5, sums

    def draw_sampling(self, size: int, new_size: int) -> Sampling:
        """The positions are multiples of 1/4, so that rounding cannot change an argmax."""
        return Sampling(torch.randint(4 * size - 3, (new_size,), generator=self.generator) / 4, "linear")

    def draw_logits(self, class_count: int) -> tuple[Tensor, list[Sampling]]:
        logits = torch.randint(999, (3, 4, 5, class_count), generator=self.generator).float()
        return logits, [self.draw_sampling(size, size + 2) for size in logits.shape[:3]]

    def draw_branch(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.draw_tokens(2, 37, 64), self.draw_tokens(2, 37, 64), torch.tensor([0, 2], dtype=self.dtype)


def _create_windows() -> ops.Windows:
    return ops.Windows(12, torch.arange(0, 12).view(3, 4), torch.ones(3, 4, 1), [3], torch.tensor([0, 3]).int())


# Each operator's arguments. The sizes are those of usual networks where that saves a compilation.
EXAMPLES: dict[str, Callable[[RandomInputs], tuple[Any, ...]]] = {
    "accumulate_tile": lambda x: x.draw_tile(),
    "add_branch": lambda x: x.draw_branch(),
    "add_layer_norm": lambda x: (*x.draw_branch(), *x.draw_affine(64)),
    "apply_update": lambda x: (torch.tensor(0.5), x.draw_state(16, 9), x.draw_tokens(1, 16, 9).detach(), 0.7, 0.3),
    "conv_norm": lambda x: (
        x.draw_map(2, 37, 31, 1).detach(),
        x.draw_weight(32, 1, 3, 3),
        (1, 1),
        (1, 1),
        *x.draw_affine(32),
        0.01,
    ),
    "count_confusion": lambda x: x.draw_head(),
    "depthwise_conv": lambda x: (x.draw_map(2, 9, 7, 64), x.draw_weight(64, 1, 3, 3), x.draw_weight(64)),
    "instance_norm": lambda x: (x.draw_map(2, 37, 31, 32), *x.draw_affine(32), 0.01),
    "interpolate_argmax": lambda x: x.draw_logits(19),
    "layer_norm": lambda x: (x.draw_tokens(2, 37, 64), *x.draw_affine(64), True),
    "linear": lambda x: (x.draw_tokens(2, 4099, 16), x.draw_weight(16, 16), x.draw_weight(16)),
    "max_pool": lambda x: (x.draw_map(2, 9, 7, 16), (2, 2), True),
    "pool_window_keys": lambda x: (x.draw_tokens(2, 12, 16), [x.draw_weight(1, 32, 16)], [_create_windows()], True),
    "sum_head_loss": lambda x: (*x.draw_head(), False),
    "update_momentum": lambda x: (
        torch.ones(()),
        x.draw_state(16, 9),
        x.draw_state(16, 9),
        torch.tensor(2.0),
        0.9,
        x.dtype,
    ),
    "upsample": lambda x: (x.draw_map(2, 9, 7, 64), x.draw_weight(128, 64), None, (2, 2), x.draw_map(2, 18, 14, 32)),
}


def _copy_tensors(arguments: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return tree_map_only(Tensor, lambda x: convert(x.detach().clone()).requires_grad_(x.requires_grad), arguments)


def _collect_results(result: Any, arguments: Any, with_gradients: bool) -> list[Tensor]:
    """Return the outputs, the arguments (which an optimizer's operator changes) and their gradients."""
    outputs, inputs = ([x for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in (result, arguments))
    gradients: tuple[Tensor, ...] = ()
    if with_gradients and any(output.requires_grad for output in outputs):
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
    return [x.detach().cpu().double() for x in (*outputs, *inputs, *gradients)]


def measure_error(
    name: str, arguments: tuple[Any, ...], device: torch.device, dtype: torch.dtype, with_gradients: bool = True
) -> float | None:
    """Return the largest relative error of the operator `name`, or None if it leaves `arguments` to the reference."""
    inputs = _copy_tensors(arguments, lambda x: x.to(device))
    with autocast(device, dtype):
        result = getattr(operators, name)(*inputs)
    if result is NotImplemented:
        return None
    actual = _collect_results(result, inputs, with_gradients)
    inputs = _copy_tensors(arguments, lambda x: x.double() if x.is_floating_point() else x)
    with ops.use_implementation("reference"):
        expected = _collect_results(getattr(ops, name)(*inputs), inputs, with_gradients)
    errors = [(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def check_operator(name: str, device: torch.device, dtype: torch.dtype, with_gradients: bool) -> None:
    error = measure_error(name, EXAMPLES[name](RandomInputs(dtype)), device, dtype, with_gradients)
    if error is not None and not error <= TOLERANCES[dtype]:
        raise ArithmeticError(f"the relative error {error:.2g} exceeds {TOLERANCES[dtype]} in {dtype}")
