"""The CUDA implementations, by operator name. Importing this module imports Triton."""

from nnunetv2_msr.ops.cuda.depthwise import depthwise_conv
from nnunetv2_msr.ops.cuda.head import count_confusion, sum_head_loss
from nnunetv2_msr.ops.cuda.instance_norm import conv_norm, instance_norm
from nnunetv2_msr.ops.cuda.layer_norm import add_branch, add_layer_norm, layer_norm
from nnunetv2_msr.ops.cuda.logits import accumulate_tile, interpolate_argmax
from nnunetv2_msr.ops.cuda.matmul import linear, upsample
from nnunetv2_msr.ops.cuda.optimizer import apply_update, run_independent, update_momentum
from nnunetv2_msr.ops.cuda.pool import max_pool
from nnunetv2_msr.ops.cuda.window import pool_window_keys

__all__ = [
    "accumulate_tile",
    "add_branch",
    "add_layer_norm",
    "apply_update",
    "conv_norm",
    "count_confusion",
    "depthwise_conv",
    "instance_norm",
    "interpolate_argmax",
    "layer_norm",
    "linear",
    "max_pool",
    "pool_window_keys",
    "run_independent",
    "sum_head_loss",
    "update_momentum",
    "upsample",
]
