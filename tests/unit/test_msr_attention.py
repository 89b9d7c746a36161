import itertools
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from nnunetv2_msr.networks.msr_attention import MultiScaleAttention, WindowKeys


def compute_reference_keys_and_values(x, weight, samples, dilation, fusion):
    """Equations 3-9 for one group, point by point. `x` is (*grid, channels)."""
    grid = x.shape[:-1]
    counts, steps = [], []
    for size, count in zip(grid, samples, strict=True):
        step = dilation
        while step > 1 and step * (count - 1) + 1 > size:
            step -= 1
        counts.append(min(count, size))
        steps.append(step)
    window_sizes = [step * (count - 1) + 1 for step, count in zip(steps, counts, strict=True)]
    corners = list(
        itertools.product(*(range(0, size, length) for size, length in zip(grid, window_sizes, strict=True)))
    )
    fused = []
    for point in itertools.product(*map(range, counts)):
        mapped = []
        for corner in corners:
            position = tuple(start + index * step for start, index, step in zip(corner, point, steps, strict=True))
            if all(index < size for index, size in zip(position, grid, strict=True)):
                mapped.append(weight @ x[position])
        fused.append(torch.stack(mapped).amax(0) if fusion == "max" else torch.stack(mapped).mean(0))
    return torch.stack(fused)


def compute_reference_attention(attention, levels, samples, dilations, fusion):
    """Equations 1-11 for one sample."""
    width, groups = attention.output.in_features, len(dilations)
    tokens = torch.cat([x.reshape(-1, width) for x in levels])
    results = []
    for group, dilation in enumerate(dilations):
        fused = [
            compute_reference_keys_and_values(x.chunk(groups, -1)[group], keys.weight[group], samples, dilation, fusion)
            for x, keys in zip(levels, attention.keys, strict=True)
        ]
        keys, values = torch.cat(fused).chunk(2, -1)
        queries = tokens.chunk(groups, -1)[group] @ attention.query[group].T
        results.append(torch.softmax(queries @ keys.T / math.sqrt(width // groups), -1) @ values)
    return attention.output(torch.cat(results, -1))


def create_attention(grids, samples, dilations, fusion="max"):
    width = 4 * len(dilations)
    keys = [
        WindowKeys(width * (level + 1), width, grid=grid, samples=samples, dilations=dilations, fusion=fusion)
        for level, grid in enumerate(grids)
    ]
    # All below zero for some channels, so that a padding of zeros would win the maximum.
    levels = [torch.randn(2, *grid, width * (level + 1)).double() - 3 for level, grid in enumerate(grids)]
    sequence = torch.cat([x.reshape(2, -1, width) for x in levels], dim=1)
    return MultiScaleAttention(width, len(dilations), keys).double(), sequence, levels


@given(
    grid=st.lists(st.integers(1, 30), min_size=2, max_size=2) | st.lists(st.integers(1, 9), min_size=3, max_size=3),
    count=st.integers(1, 7),
    dilations=st.lists(st.integers(1, 8), min_size=1, max_size=4),
    fusion=st.sampled_from(["max", "mean"]),
)
@example(grid=[56, 56], count=7, dilations=[1, 2, 4, 8], fusion="max")
@example(grid=[14, 10], count=7, dilations=[1, 2, 3, 4], fusion="max")
def test_equals_the_papers_equations(grid, count, dilations, fusion):
    torch.manual_seed(0)
    samples = (count,) * len(grid)
    attention, sequence, levels = create_attention([tuple(grid)], samples, dilations, fusion)
    expected = compute_reference_attention(attention, [levels[0][1]], samples, dilations, fusion)
    torch.testing.assert_close(attention(sequence, levels)[1], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("training", [True, False])
def test_in_the_bridge_every_level_attends_to_every_level(training):
    attention, sequence, levels = create_attention([(90, 75), (15, 9), (4, 3)], (7, 7), [1, 3])
    expected = compute_reference_attention(attention, [x[0] for x in levels], (7, 7), [1, 3], "max")
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(attention(sequence, levels)[0], expected)


def test_gradients_equal_the_reference():
    attention, _, levels = create_attention([(11, 16)], (3, 3), [1, 2])
    x = levels[0].requires_grad_()
    inputs = [x, *attention.parameters()]
    actual = torch.autograd.grad(attention(x.flatten(1, 2), [x])[0].square().sum(), inputs)
    expected = torch.autograd.grad(
        compute_reference_attention(attention, [x[0]], (3, 3), [1, 2], "max").square().sum(), inputs
    )
    torch.testing.assert_close(actual, expected)


def test_cost_grows_linearly_with_positions():
    def count_flops_per_position(length):
        attention, sequence, levels = create_attention([(length, length)], (7, 7), [1, 2, 4, 8])
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            attention(sequence, levels)
        return counter.get_total_flops() / length**2

    assert count_flops_per_position(56) > 4 * 49 * 16  # the scores and the weighted sum were counted
    assert count_flops_per_position(448) == pytest.approx(count_flops_per_position(56), rel=0.05)
