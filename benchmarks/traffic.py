"""A training step's GPU memory traffic and kernel count, from shapes alone. Needs no GPU.

Traffic is each kernel's distinct inputs plus outputs in the forward pass, the loss and the backward pass, in bfloat16.
It is a lower bound, and omits the optimizer and augmentation.
"""

from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from common import format_shape, print_header, print_row
from nnunetv2_msr import create_network, ops
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.unet import tune_unet
from nnunetv2_msr.ops.cuda.launch import observe_launches
from nnunetv2_msr.ops.layout import channels_last
from nnunetv2_msr.training.loss import DiceCrossEntropy


class Workload(NamedTuple):
    preset: str
    size: str | None
    batch_size: int
    patch_size: tuple[int, ...]
    class_count: int
    max_gb: float


WORKLOADS = [
    Workload("unet", None, 56, (256, 224), 4, 26),
    Workload("msr-unet", "base", 56, (256, 224), 4, 45),
    Workload("msr-unet", "small", 56, (256, 224), 4, 16),
    Workload("unet", None, 2, (128, 128, 128), 14, 23),
    Workload("unest", "base", 2, (128, 128, 128), 14, 26),
    Workload("unest", "small", 2, (128, 128, 128), 14, 15),
    Workload("unest", "base", 2, (128, 128, 128), 118, 26),
]


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=channels_last(x.ndim - 2)) if x.ndim > 3 else x


class TrafficCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()
        self.kernel_count = 0

    def record(self, name: str, values: Sequence[Any]) -> None:
        tensors = {id(value): value for value in values if isinstance(value, Tensor)}.values()
        self.bytes[name] += sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors)
        self.kernel_count += 1

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__.split(".")[0]
        if name.startswith("convolution"):  # as cuDNN's, whatever layout this host's CPU kernels would return
            result = tree_map_only(Tensor, _to_channels_last, result)
        if not (function.is_view or "empty" in name or name in ("_unsafe_view", "detach", "device")):
            # An in-place operator reads and writes its input.
            rewritten = [args[0].detach()] if name.endswith("_") and name != "copy_" else []
            inputs = () if name.startswith("new_") or name.endswith("_like") else args  # these read only a shape
            self.record(name, [*tree_leaves((inputs, result)), *rewritten])
        return result


def create_workload_network(workload: Workload) -> SegmentationNetwork:
    shape = {"input_channels": 1, "patch_size": workload.patch_size}
    if workload.preset != "unet":
        return create_network(workload.preset, size=workload.size, num_classes=workload.class_count, **shape)
    ndim = len(workload.patch_size)
    widths = [min(32 * 2**stage, 512 if ndim == 2 else 320) for stage in range(6)]
    conv, norm = getattr(nn, f"Conv{ndim}d"), getattr(nn, f"InstanceNorm{ndim}d")
    arguments = (1, 6, widths, conv, 3, [1] + [2] * 5, 2, workload.class_count, 2, True, norm, {"affine": True})
    return tune_unet(PlainConvUNet(*arguments, nonlin=nn.LeakyReLU, nonlin_kwargs={}), precision="auto", **shape)


def count_traffic(workload: Workload, dtype: torch.dtype = torch.bfloat16) -> TrafficCounter:
    network, counter = create_workload_network(workload), TrafficCounter()
    network.deep_supervision = True
    recipe = SimpleNamespace(dice="nnunet", dice_batches=1, dice_weight=1, cross_entropy_weight=1)
    labels = SimpleNamespace(has_regions=False, ignore_label=None)
    loss = DiceCrossEntropy(recipe, labels, True, len(network.output_sizes))
    with FakeTensorMode(allow_non_fake_inputs=True), ops.use_implementation("cuda"):
        data = torch.empty(workload.batch_size, 1, *workload.patch_size)
        targets = [torch.empty(workload.batch_size, 1, *size, dtype=torch.int16) for size in network.output_sizes]
        with counter, observe_launches(lambda launch: counter.record(launch.kernel.fn.__name__, launch.arguments)):
            heads = [(head.weight.flatten(1), head.bias) for head in network.decoder.get_heads()]
            loss.compute_from_features(network(data, dtype=dtype, return_features=True), heads, targets).backward()
    return counter


def main() -> None:
    print_header("Network", "Batch, patch, classes", "GB", "Limit", "Kernels", "Largest parts")
    for workload in WORKLOADS:
        counter = count_traffic(workload)
        largest = ", ".join(f"{name} {count / 1e9:.1f}" for name, count in counter.bytes.most_common(4))
        shape = f"{workload.batch_size}, {format_shape(workload.patch_size)}, {workload.class_count}"
        name, total = f"{workload.preset} {workload.size or ''}", f"{counter.bytes.total() / 1e9:.2f}"
        print_row(name, shape, total, workload.max_gb, counter.kernel_count, largest)


if __name__ == "__main__":
    main()
