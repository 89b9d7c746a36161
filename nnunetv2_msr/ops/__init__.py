"""Operators. Each is defined by its reference in plain PyTorch; `cpu` and `cuda` hold faster implementations.

Shapes: B batch, C channels, K classes, S the two or three spatial axes, G groups or heads.
A *map* is (B, C, *S) and *tokens* are (B, *S, C). Both are channels-last in memory, so each is a view of the other.
"""

from nnunetv2_msr.ops.attention import Windows, attend, pool_window_keys
from nnunetv2_msr.ops.dispatch import use_implementation, uses_kernels
from nnunetv2_msr.ops.layers import conv, depthwise_conv, linear, map_samples, max_pool, upsample
from nnunetv2_msr.ops.logits import accumulate_tile, argmax, interpolate, interpolate_argmax
from nnunetv2_msr.ops.loss import TargetFormat, count_confusion, count_logit_confusion, sum_head_loss, sum_loss
from nnunetv2_msr.ops.norms import add_branch, add_layer_norm, conv_norm, instance_norm, layer_norm
from nnunetv2_msr.ops.optimizer import apply_update, run_independent, update_momentum

__all__ = [
    "TargetFormat",
    "Windows",
    "accumulate_tile",
    "add_branch",
    "add_layer_norm",
    "apply_update",
    "argmax",
    "attend",
    "conv",
    "conv_norm",
    "count_confusion",
    "count_logit_confusion",
    "depthwise_conv",
    "instance_norm",
    "interpolate",
    "interpolate_argmax",
    "layer_norm",
    "linear",
    "map_samples",
    "max_pool",
    "pool_window_keys",
    "run_independent",
    "sum_head_loss",
    "sum_loss",
    "update_momentum",
    "upsample",
    "use_implementation",
    "uses_kernels",
]
