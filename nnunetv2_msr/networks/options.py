"""The options of the networks, and their validation. docs/networks.md documents each field."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from nnunetv2_msr.ops.precision import Precision
from nnunetv2_msr.utils.settings import Count, Fraction, Settings, Size

Axes = Annotated[tuple[Size, ...], Meta(min_length=2, max_length=3)]
Sizes = Annotated[tuple[Size, ...], Meta(min_length=1)]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


class NetworkOptions(Settings, frozen=True):
    precision: Precision


class UNetOptions(NetworkOptions, frozen=True):
    width_factor: Annotated[float, Meta(gt=0, le=4)]  # multiplies the plans' features per stage


class PyramidOptions(NetworkOptions, frozen=True):
    """The options of both MSR-UNet and UNesT.

    `strides` and `kernels` have one entry per resolution, full resolution first. A level is a resolution at which the
    transformer runs.
    """

    strides: tuple[Axes, ...]
    kernels: tuple[Axes, ...]
    stem_widths: tuple[Size, ...]
    stem_depths: tuple[Count, ...]
    widths: Sizes
    depths: Sizes
    heads: Sizes
    mlp_ratio: Size
    drop_path: Fraction
    outputs: Size
    samples: Axes
    fusion: Literal["max", "mean"]
    bridge_depth: Count
    bridge_dilations: tuple[Sizes, ...]

    @property
    def first_level(self) -> int:
        """The index of the resolution at which the transformer starts."""
        return max(len(self.stem_widths), 1)

    def __post_init__(self) -> None:
        levels = len(self.widths)
        self._check_entries(len(self.strides), "resolution", "kernels")
        self._check_entries(levels, "level", "depths", "heads")
        self._check_entries(len(self.stem_widths), "stem width", "stem_depths")
        _require(all(self.stem_depths[1:]), f"only the first of stem_depths can be 0, not {self.stem_depths}")
        _require(len(self.strides) > levels, "strides needs an entry for full resolution and for each level")
        _require(max(self.strides[0]) == 1, f"the first stride must be all ones, not {self.strides[0]}")
        _require(
            all(size % 2 for kernel in self.kernels for size in kernel), f"kernels must be odd, not {self.kernels}"
        )
        _require(
            self.outputs < len(self.strides), f"outputs can be {len(self.strides) - 1} at most, not {self.outputs}"
        )
        if self.bridge_depth:
            self._check_entries(levels, "level", "bridge_dilations")
            groups = len(self.bridge_dilations[0])
            _require(all(len(x) == groups for x in self.bridge_dilations), "bridge_dilations must be of one length")
            self._check_divisible([groups] * levels, "the number of bridge dilations")
            self._check_divisible([self.widths[0]] * levels, "the first width, for the bridge")

    def _check_entries(self, count: int, unit: str, *names: str) -> None:
        for name in names:
            value: Sequence[Any] = getattr(self, name)
            _require(len(value) == count, f"{name} needs {count} entries, one per {unit}, not {value}")

    def _check_resolutions(self) -> None:
        resolutions = self.first_level + len(self.widths)
        self._check_entries(resolutions, "resolution (the stem's, or the image's, then the levels')", "strides")

    def _check_divisible(self, divisors: Sequence[int], divisor_name: str) -> None:
        for width, divisor in zip(self.widths, divisors, strict=True):
            _require(width % divisor == 0, f"the width {width} must divide by {divisor_name} ({divisor})")


class MSRUNetOptions(PyramidOptions, frozen=True):
    skips: Literal["add", "concatenate"]
    attention: Literal["msr", "missformer", "none"]
    dilations: tuple[Sizes, ...]
    reductions: tuple[Axes, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_entries(len(self.widths), "level", "dilations", "reductions")
        self._check_resolutions()
        if self.attention == "msr":
            self._check_divisible([len(group) for group in self.dilations], "its number of dilations")
        if self.attention == "missformer":
            self._check_divisible(self.heads, "its heads")


class UNesTOptions(PyramidOptions, frozen=True):
    """With a stem, the decoder has the encoder's widths. Without one, it is the paper's, of `decoder_widths`."""

    windows: tuple[Axes, ...]
    aggregation: bool
    decoder_widths: tuple[Size, ...]

    @property
    def first_level(self) -> int:
        return len(self.stem_widths) or len(self.strides) - len(self.widths) - 1

    def __post_init__(self) -> None:
        has_one_decoder = bool(self.stem_widths) != bool(self.decoder_widths)
        _require(
            has_one_decoder, "give either stem_widths or, for the paper's decoder, decoder_widths; [] for the other"
        )
        super().__post_init__()
        self._check_entries(len(self.widths), "level", "windows")
        self._check_divisible(self.heads, "its heads")
        if self.stem_widths:
            self._check_resolutions()
        else:
            self._check_entries(len(self.strides), "resolution", "decoder_widths")
            _require(self.first_level > 0, "strides needs a last entry for the bottleneck")
