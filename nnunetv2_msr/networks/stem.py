"""The convolutional stem between the image and the transformer, and the decoder stages that mirror it."""

from torch import Tensor, nn

from nnunetv2_msr.networks.geometry import Shape
from nnunetv2_msr.networks.layers import Expand, UpStage, apply_conv_norm, create_conv
from nnunetv2_msr.networks.norms import LEAKY_SLOPE, InstanceNorm
from nnunetv2_msr.networks.options import PyramidOptions
from nnunetv2_msr.ops.layout import crop


def compute_overlapping_kernel(stride: Shape, kernel: Shape) -> Shape:
    """Return a kernel size that overlaps the neighboring strides: 7 for a stride of 4, 3 for a stride of 2."""
    return tuple(max(2 * step - 1, size) for step, size in zip(stride, kernel, strict=True))


class ConvBlock(nn.Sequential):
    """Convolutions with instance norm and LeakyReLU, as in nnU-Net's U-Net. The first one takes the stride."""

    def __init__(self, in_width: int, width: int, kernel: Shape, depth: int, stride: Shape | None = None) -> None:
        super().__init__()
        for _ in range(depth):
            stride = stride or (1,) * len(kernel)
            convolution = create_conv(
                in_width, width, compute_overlapping_kernel(stride, kernel), stride=stride, bias=False
            )
            norm = InstanceNorm(width, affine=True, negative_slope=LEAKY_SLOPE, inplace=True)
            self.extend([convolution, norm, nn.Identity()])  # stored weight names count three modules per layer
            in_width, stride = width, None

    def forward(self, x: Tensor) -> Tensor:
        for index in range(0, len(self), 3):
            x = apply_conv_norm(self[index], self[index + 1], x)  # type: ignore[arg-type]
        return x


class Stem(nn.ModuleList):
    """Returns a map for each of its resolutions. A block of depth 0 returns its input."""

    def __init__(self, options: PyramidOptions, input_channels: int) -> None:
        super().__init__()
        self.out_width = input_channels
        for index, (width, depth) in enumerate(zip(options.stem_widths, options.stem_depths, strict=True)):
            self.append(ConvBlock(self.out_width, width, options.kernels[index], depth, options.strides[index]))
            self.out_width = width if depth else self.out_width

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for block in self:
            x = block(x)
            maps.append(x)
        return maps


class FinalExpansion(nn.Module):
    """The last decoder stage without a skip connection. It reads only the size of the image."""

    def __init__(self, upsample: nn.Module) -> None:
        super().__init__()
        self.upsample = upsample

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        return crop(self.upsample(x), image.shape[2:])


def create_conv_stage(options: PyramidOptions, index: int, depth: int, *, add: bool = True) -> nn.Module:
    """Return the decoder stage that upsamples to resolution `index`, in a network with a stem."""
    width, coarser_width = [*options.stem_widths, *options.widths][index : index + 2]
    upsample = Expand(coarser_width, width, options.strides[index + 1])
    if depth == 0:
        return FinalExpansion(upsample)
    body = ConvBlock(width if add else 2 * width, width, options.kernels[index], depth)
    return UpStage(upsample, body, add=add)
