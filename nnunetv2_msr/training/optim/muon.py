"""Muon (Jordan et al., 2024) for the hidden weights, with AdamW for all other parameters.

torch's own Muon takes no convolutions, cannot skip a step without host synchronization, and handles one matrix at a
time, which would cost a small network more than its backward pass.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from nnunetv2_msr import ops
from nnunetv2_msr.ops.layout import to_tokens
from nnunetv2_msr.ops.precision import has_native_bfloat16

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
# Updates get AdamW's usual RMS (Liu et al., arXiv:2502.16982), so both share a learning rate and a weight decay.
UPDATE_RMS = 0.2
MIN_CHANNEL_COUNT = 16


def find_hidden_weights(network: nn.Module, max_numel: float) -> set[nn.Parameter]:
    """Return the linear and convolution weights of at most `max_numel` elements, except heads and narrow ones."""
    weights = {
        module.get_parameter("weight")
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and "seg_layers" not in name
    }
    return {weight for weight in weights if min(weight.shape[:2]) >= MIN_CHANNEL_COUNT and weight.numel() <= max_numel}


def _select_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float32


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return a batch of `matrices` with their singular values moved close to 1, by Newton-Schulz iteration."""
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(
        _select_dtype(matrices.device)
    )
    is_tall = x.shape[1] > x.shape[2]
    linear, cubic, quintic = NEWTON_SCHULZ_POLYNOMIAL
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=linear)
    return x


class Muon(AdamW):
    """Applies Muon to the last parameter group and AdamW to the others. Both obey `grad_scale` and `found_inf`."""

    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = groups[:-1]
        try:
            super().step()
        finally:
            self.param_groups = groups
        weights_by_shape = defaultdict(list)
        for weight in groups[-1]["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    # AdamW loads no state that lacks a step.
                    self.state[weight].update(momentum_buffer=torch.zeros_like(weight), step=weight.new_zeros(()))
        if not weights_by_shape:
            return
        one = groups[-1]["params"][0].new_ones(())
        is_finite, divisor = one - getattr(self, "found_inf", 0), getattr(self, "grad_scale", None)
        scalars = (
            is_finite,
            one if divisor is None else divisor,
            groups[-1]["lr"] * is_finite,
            groups[-1]["weight_decay"],
        )
        # The largest first, so that concurrent tasks end at about the same time.
        batches = sorted(weights_by_shape.values(), key=lambda weights: -len(weights) * weights[0].numel())
        ops.run_independent(one, [partial(self._step_batch, weights, *scalars) for weights in batches])

    @torch.no_grad()
    def _step_batch(self, weights: list[Any], is_finite: Tensor, divisor: Tensor, rate: Tensor, decay: float) -> None:
        # Kernels are channels-last, so as tokens they flatten to matrices without a copy.
        gradients = [to_tokens(weight.grad) for weight in weights]
        buffers = [to_tokens(self.state[weight]["momentum_buffer"]) for weight in weights]
        directions = ops.update_momentum(is_finite, gradients, buffers, divisor, MOMENTUM, _select_dtype(rate.device))
        matrices = orthogonalize(directions.flatten(2))
        scale = UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
        ops.apply_update(rate, [to_tokens(weight) for weight in weights], matrices.view(directions.shape), scale, decay)
