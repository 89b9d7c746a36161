"""Resolves a preset and a patch size into a complete set of network options."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import field

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.families import FAMILIES, build_network
from nnunetv2_msr.networks.geometry import Shape, compute_grid_sizes
from nnunetv2_msr.networks.options import Axes
from nnunetv2_msr.utils.settings import Positive, Settings, Size, parse_fields, parse_value, read_presets

Options = dict[str, Any]

SIZES = ("tiny", "small", "base", "large")
# By the number of axes: a patch of fewer voxels has too few tokens for the base size.
SMALL_PATCH_VOXELS = {2: 96**2, 3: 64**3}
# Up to this size, structures are a few voxels wide, so every size keeps its convolutions at full resolution.
TINY_PATCH_VOXELS = 64**2
MAX_PATCH_VOXELS = 512**3
STEM_DEPTH = 2
# Sampled points per axis of a window. The reduced number applies in 3D and to the two small sizes.
PAPER_SAMPLES, REDUCED_SAMPLES = 7, 4


class NetworkPreset(Settings, frozen=True):
    """An entry of plans/networks.json. A published network has no `sizes`, and keeps its widths on every patch."""

    family: str
    options: Options
    extends: str | None = None
    sizes: dict[str, Options] = field(default_factory=dict)


def find_preset(name: str) -> NetworkPreset:
    presets = read_presets("networks")
    if name not in presets:
        raise UserError(f"There is no preset {name!r}. Choose one of: {', '.join(presets)}.")
    return parse_value(presets[name], NetworkPreset, f"preset {name}")


def get_default_size(patch_size: Sequence[int]) -> str:
    if math.prod(patch_size) <= TINY_PATCH_VOXELS:
        return "tiny"
    return "small" if math.prod(patch_size) < SMALL_PATCH_VOXELS[len(patch_size)] else "base"


def check_patch_size(patch_size: Sequence[int]) -> None:
    if math.prod(patch_size) > MAX_PATCH_VOXELS:
        raise UserError(f"The patch_size {patch_size} is over the limit of 512x512x512 voxels. Use a smaller one.")


def resolve_options(
    preset_name: str, patch_size: Shape, spacing: Sequence[float], size: str | None, overrides: Options
) -> Options:
    """Return every option of the preset's network for `patch_size` and `spacing`, with `overrides` applied."""
    check_patch_size(patch_size)
    preset = find_preset(preset_name)
    family = FAMILIES[preset.family]
    if size is not None and size not in preset.sizes:
        advice = f"Choose one of: {', '.join(preset.sizes)}." if preset.sizes else "It has one size; leave size out."
        raise UserError(f"The preset {preset_name} has no size {size!r}. {advice}")
    values = (find_preset(preset.extends).options if preset.extends else {}) | preset.options
    size = size or get_default_size(patch_size)
    values |= preset.sizes.get(size, {})
    has_reduced_samples = len(patch_size) == 3 or (bool(preset.sizes) and size in ("tiny", "small"))
    values["samples"] = [REDUCED_SAMPLES if has_reduced_samples else PAPER_SAMPLES] * len(patch_size)
    if preset.sizes and math.prod(patch_size) <= TINY_PATCH_VOXELS:
        values["stem_depths"] = [STEM_DEPTH] * len(values["stem_widths"])
    overrides = parse_fields(overrides, family.options_type, "network options")
    if (stem_count := len((values | overrides)["stem_widths"])) != len(values["stem_widths"]):
        values["stem_depths"] = [STEM_DEPTH] * stem_count
    values |= overrides
    _check_axes(values, len(patch_size))
    geometry = family.compute_geometry(values, patch_size, spacing) if family.compute_geometry else {}
    options = parse_value(geometry | values, family.options_type, "network options")
    coarsest_grid = compute_grid_sizes(patch_size, options.strides)[-1]
    if any(coarsest_grid[axis] == 1 < length for axis, length in enumerate(patch_size)):
        raise UserError(f"The strides leave only one position on an axis of the patch {patch_size}. Use smaller ones.")
    return options.to_json()


def _check_axes(options: Options, ndim: int) -> None:
    for name in ("strides", "kernels", "samples", "reductions", "windows"):
        entries = [options[name]] if name == "samples" and name in options else options.get(name, [])
        if any(len(entry) != ndim for entry in entries):
            raise UserError(f"The network option {name} must give the patch's {ndim} axes, not {options[name]}.")


def create_network(
    preset: str,
    *,
    input_channels: int,
    num_classes: int,
    patch_size: Sequence[int],
    spacing: Sequence[float] | None = None,
    size: str | None = None,
    deep_supervision: bool = False,
    **options: Any,
) -> SegmentationNetwork:
    """Build a preset's network for one patch size.

    Args:
        preset: The name of a preset, such as "msr-unet" or "unest". docs/networks.md lists them.
        input_channels: The number of input channels.
        num_classes: The number of output channels.
        patch_size: The spatial shape of the input, with 2 or 3 axes.
        spacing: The voxel size along each axis of the patch, so that thick slices are downsampled later. By default,
            voxels are isotropic.
        size: "tiny", "small", "base" or "large", for a preset that has sizes. By default, it follows `patch_size`.
        deep_supervision: Whether the network returns a list of logits, finest first.
        **options: Values that replace single options of the preset. docs/networks.md lists them.
    """
    patch: Shape = parse_value(patch_size, Axes, "patch_size")
    spacing_mm = parse_value([1.0] * len(patch) if spacing is None else spacing, tuple[Positive, ...], "spacing")
    if len(spacing_mm) != len(patch):
        raise UserError(f"The spacing {spacing_mm} and the patch_size {patch} must have the same axes.")
    network = build_network(
        find_preset(preset).family,
        resolve_options(preset, patch, spacing_mm, size, options),
        input_channels=parse_value(input_channels, Size, "input_channels"),
        num_classes=parse_value(num_classes, Size, "num_classes"),
        patch_size=patch,
    )
    network.deep_supervision = deep_supervision
    return network
