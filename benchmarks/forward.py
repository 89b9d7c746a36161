"""Forward time per sample: the papers' networks beside the U-Net that nnU-Net would plan for the same patch."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from torch import Tensor, nn

from common import describe_machine, format_shape, parser, print_header, print_row, synchronize
from nnunetv2_msr import create_network
from nnunetv2_msr.networks.unet import tune_unet

CLASS_COUNT = 9
# Preset, its batch, patch, spacing. The first of each preset is its paper's.
CASES = [
    ("msr-unet-paper", 8, (224, 224), (1, 1)),
    ("msr-unet-paper", 8, (256, 320), (1, 1)),
    ("msr-unet-paper", 8, (512, 448), (1, 1)),
    ("msr-unet-paper", 8, (56, 40), (1, 1)),
    ("unest-b", 1, (96, 96, 96), (1, 1, 1)),
    ("unest-b", 1, (128, 128, 128), (1, 1, 1)),
    ("unest-b", 1, (20, 256, 224), (5, 1.5, 1.5)),
    ("unest-b", 1, (40, 56, 40), (1, 1, 1)),
]


def create_stock_unet(patch_size: Sequence[int], spacing: Sequence[float]) -> nn.Module:
    _, strides, kernels, _, _ = get_pool_and_conv_props(spacing, patch_size, 4, 999)
    ndim = len(patch_size)
    return PlainConvUNet(
        input_channels=1,
        n_stages=len(strides),
        features_per_stage=[min(32 * 2**stage, 512 if ndim == 2 else 320) for stage in range(len(strides))],
        conv_op=getattr(nn, f"Conv{ndim}d"),
        kernel_sizes=kernels,
        strides=strides,
        n_conv_per_stage=2,
        num_classes=CLASS_COUNT,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=getattr(nn, f"InstanceNorm{ndim}d"),
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def measure_ms_per_sample(network: Callable[[Tensor], Tensor], batch: Tensor, min_seconds: float = 0.5) -> float:
    """Call `network` repeatedly for at least `min_seconds`, as a prediction does."""
    call_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < min_seconds:
        # nnUNetv2_predict runs in float32 on a CPU, and under float16 autocast on a GPU.
        with torch.autocast(batch.device.type, enabled=batch.is_cuda):
            network(batch)
        synchronize(batch.device)
        call_count += 1
    return 1000 * (time.perf_counter() - start) / (call_count * len(batch))


@torch.inference_mode()
def main() -> None:
    options = parser(__doc__, data=False)
    options.add_argument("--rounds", type=int, default=5)
    arguments = options.parse_args()
    torch.backends.cudnn.benchmark = True
    describe_machine(arguments.device)
    print_header(
        "Network", "Batch", "Patch", "Stock U-Net, ms", "U-Net on our path, ms", "Network, ms", "Against stock"
    )
    for preset, batch_size, patch_size, spacing in CASES:
        stock = create_stock_unet(patch_size, spacing)
        tuned = tune_unet(copy.deepcopy(stock), input_channels=1, patch_size=patch_size, precision="auto")
        ours = create_network(preset, input_channels=1, num_classes=CLASS_COUNT, patch_size=patch_size, spacing=spacing)
        batch = torch.randn(batch_size, 1, *patch_size, device=arguments.device)
        timers = [
            partial(measure_ms_per_sample, network.to(arguments.device).eval(), samples)
            for network, samples in ((stock, batch[:1]), (tuned, batch), (ours, batch))
        ]
        rounds = [[timer() for timer in timers] for _ in range(arguments.rounds + 1)][1:]
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        cells = (f"{milliseconds:.1f}" for milliseconds in times)
        print_row(f"`{preset}`", batch_size, format_shape(patch_size), *cells, f"**{times[0] / times[2]:.2f}x**")


if __name__ == "__main__":
    main()
