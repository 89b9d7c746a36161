"""A network family on one configuration of the plans: its options, its cost and its candidate patch sizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.plans import Configuration
from nnunetv2_msr.networks.families import CONTROL_FAMILY, FAMILIES, build_network
from nnunetv2_msr.networks.geometry import Shape, compute_pyramid, multiply_strides
from nnunetv2_msr.networks.presets import SIZES, find_preset, resolve_options
from nnunetv2_msr.planning.cost import Cost, measure_cost
from nnunetv2_msr.utils.settings import read_presets

# Our networks take any patch, but coarse outputs align best with their targets when this many halvings are exact.
EXACT_HALVINGS = 4
# By the arguments of `build_network`. Searches and folds ask for the same networks many times.
_COSTS: dict[str, Cost] = {}


class ModelScale(NamedTuple):
    """The settings that determine the cost of a training step, and a learning rate for them if one is known."""

    size: str
    patch_size: Shape
    batch_size: int
    learning_rate: float | None = None

    @property
    def voxel_count(self) -> int:
        return self.batch_size * math.prod(self.patch_size)


def _iterate_patch_sizes(
    patch_size: Shape, spacing: Sequence[float], get_divisors: Callable[[Shape], Shape]
) -> Iterator[Shape]:
    """Yield `patch_size` and then smaller sizes, each time shrinking the axis that is longest in millimeters."""
    while True:
        yield patch_size
        divisors = get_divisors(patch_size)
        shrinkable_axes = [axis for axis, size in enumerate(patch_size) if size > 2 * divisors[axis]]
        if not shrinkable_axes:
            return
        axis = max(shrinkable_axes, key=lambda axis: patch_size[axis] * spacing[axis])
        reduced_size = (patch_size[axis] - 1) // divisors[axis] * divisors[axis]
        patch_size = (*patch_size[:axis], reduced_size, *patch_size[axis + 1 :])


def _resolve_or_suggest_sizes(resolve: Callable[[str], dict[str, Any]], size: str) -> dict[str, Any]:
    """Return `resolve(size)`, or raise its error extended by the sizes that would be valid.

    Sizes differ in their number of levels, and the plans or a budget may select another than the user expected.
    """
    try:
        return resolve(size)
    except UserError as error:
        valid_sizes = []
        for candidate in SIZES:
            with suppress(UserError):
                resolve(candidate)
                valid_sizes.append(candidate)
        if valid_sizes and size in SIZES:
            raise UserError(f'{error} That is for the size {size}. Set "size" to {" or ".join(valid_sizes)}.') from None
        raise


@dataclass(frozen=True)
class PlanningTask:
    """A network family on one configuration of the plans.

    Args:
        family: A key of `FAMILIES`.
        preset: The name of a network preset, or None for a family without presets.
        configuration: The configuration, with its inherited keys.
        input_channels: The number of the network's input channels.
        num_classes: The number of its output channels.
    """

    family: str
    preset: str | None
    configuration: Configuration
    input_channels: int
    num_classes: int

    @property
    def has_sizes(self) -> bool:
        return self.preset is not None and bool(find_preset(self.preset).sizes)

    @property
    def is_scalable(self) -> bool:
        """Whether a budget can select the network's capacity."""
        return self.has_sizes or self.family == CONTROL_FAMILY

    def resolve_options(self, scale: ModelScale, overrides: dict[str, Any]) -> dict[str, Any]:
        if self.preset is None:
            return {"precision": "auto"} | read_presets("baselines").get(self.family, {}) | overrides
        spacing = self.configuration["spacing"]
        resolve = partial(resolve_options, self.preset, scale.patch_size, spacing, overrides=overrides)
        return _resolve_or_suggest_sizes(resolve, scale.size) if self.has_sizes else resolve(None)

    def measure_cost(self, scale: ModelScale, overrides: dict[str, Any]) -> Cost:
        uses_architecture = FAMILIES[self.family].uses_planned_architecture
        build = partial(
            build_network,
            self.family,
            self.resolve_options(scale, overrides),
            input_channels=self.input_channels,
            num_classes=self.num_classes,
            patch_size=scale.patch_size,
            architecture=self.configuration["architecture"] if uses_architecture else None,
        )
        if (key := repr(build)) not in _COSTS:
            _COSTS[key] = measure_cost(build)
        return _COSTS[key]

    def compute_step_gigawork(self, scale: ModelScale, overrides: dict[str, Any]) -> float:
        return self.measure_cost(scale, overrides).compute_gigawork(scale.batch_size)

    def get_patch_divisors(self, patch_size: Shape) -> Shape:
        """Return, for each axis, the number that a patch size near `patch_size` should be a multiple of."""
        if FAMILIES[self.family].uses_planned_architecture:
            return multiply_strides(self.configuration["architecture"]["arch_kwargs"]["strides"])
        strides, _ = compute_pyramid(patch_size, self.configuration["spacing"], EXACT_HALVINGS + 1)
        return multiply_strides(strides)

    def list_patch_sizes(self, max_patch_size: Shape) -> list[Shape]:
        """Return the candidate patch sizes, largest first."""
        return list(_iterate_patch_sizes(max_patch_size, self.configuration["spacing"], self.get_patch_divisors))
