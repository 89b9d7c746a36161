"""Each Triton kernel against its reference in float64: on a GPU, or else in Triton's interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from nnunetv2_msr import ops
from nnunetv2_msr.networks.msr_attention import WindowKeys
from nnunetv2_msr.ops.cuda import checks, matmul, operators
from nnunetv2_msr.ops.layout import to_map
from nnunetv2_msr.ops.logits import Head

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


@pytest.fixture
def inputs():
    return checks.RandomInputs(DTYPE)


def assert_matches_reference(name, *arguments, dtype=DTYPE):
    assert checks.measure_error(name, arguments, DEVICE, dtype) <= checks.TOLERANCES[dtype]


@pytest.mark.parametrize("name", checks.EXAMPLES)
def test_the_first_use_check_runs_the_kernel_in_float16(name):
    assert_matches_reference(name, *checks.EXAMPLES[name](checks.RandomInputs(torch.float16)), dtype=torch.float16)


def test_every_kernel_has_a_first_use_check():
    assert set(operators.__all__) - checks.EXAMPLES.keys() == {"run_independent"}


@pytest.mark.parametrize(
    ("shape", "affine", "slope", "residual"),
    [
        ((2, 37, 31, 48), True, 0.01, False),
        ((3, 2, 2, 64), False, 1.0, False),
        ((1, 11, 9, 13, 5), True, 0.01, True),
        ((2, 5, 7, 32), False, 0.01, True),
    ],
)
def test_instance_norm(inputs, shape, affine, slope, residual):
    parameters = inputs.draw_affine(shape[-1]) if affine else (None, None, 1e-5)
    x, residual = inputs.draw_map(*shape) + 20, inputs.draw_map(*shape) if residual else None
    assert_matches_reference("instance_norm", x, *parameters, slope, residual)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride", "width"),
    [((2, 9, 11, 13, 1), (3, 3, 3), (1, 1, 1), 32), ((1, 5, 15, 9, 4), (1, 3, 3), (1, 2, 2), 20)],
)
def test_conv_norm(inputs, shape, kernel_size, stride, width):
    x, kernel = inputs.draw_map(*shape).detach() + 3, inputs.draw_weight(width, shape[-1], *kernel_size)
    padding = [side // 2 for side in kernel_size]
    assert_matches_reference("conv_norm", x, kernel, stride, padding, *inputs.draw_affine(width), 0.01)


@pytest.mark.parametrize(("shape", "gelu"), [((3, 5, 7, 96), False), ((2, 9, 1280), True), ((1, 3, 5), True)])
def test_layer_norm(inputs, shape, gelu):
    assert_matches_reference("layer_norm", inputs.draw_tokens(*shape) + 20, *inputs.draw_affine(shape[-1]), gelu)


@pytest.mark.parametrize("is_stream_float32", [False, True])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_residual_streams(is_stream_float32, is_scaled):
    inputs = checks.RandomInputs(torch.float16)
    stream, branch = inputs.draw_tokens(3, 5, 7, 96), inputs.draw_tokens(3, 5, 7, 96)
    stream = stream.float() if is_stream_float32 else stream
    scales = torch.tensor([2, 0, 2], dtype=torch.float16) if is_scaled else None
    assert_matches_reference("add_branch", stream, branch, scales, dtype=torch.float16)
    for branch_arguments in ((branch, scales), (None, None)):
        arguments = (stream, *branch_arguments, *inputs.draw_affine(96))
        assert_matches_reference("add_layer_norm", *arguments, dtype=torch.float16)


@pytest.mark.parametrize(
    ("class_count", "width", "has_regions", "has_ignore_label", "squared"),
    [
        (2, 16, False, False, True),
        (14, 80, False, True, False),
        (118, 32, False, False, False),
        (133, 48, False, True, True),
        (3, 32, True, False, False),
        (3, 40, True, True, True),
    ],
)
def test_head_with_loss(inputs, class_count, width, has_regions, has_ignore_label, squared):
    size = (3, 11, 9)
    if has_regions:
        target = torch.rand(2, class_count + has_ignore_label, *size) < 0.4
    else:
        target = torch.randint(class_count + has_ignore_label, (2, 1, *size), dtype=torch.int16)
    head = (inputs.draw_weight(class_count, width), inputs.draw_weight(class_count))
    target_format = ops.TargetFormat(has_regions, class_count if has_ignore_label else None)
    arguments = (inputs.draw_map(2, *size, width) + 1, *head, target, target_format)
    assert_matches_reference("sum_head_loss", *arguments, squared)
    assert checks.measure_error("count_confusion", arguments, DEVICE, DTYPE) == 0


@pytest.mark.parametrize(
    ("shape", "stride", "width", "join"),
    [
        ((2, 3, 5, 7, 80), (2, 2, 2), 24, "add"),
        ((2, 3, 5, 7, 16), (1, 2, 2), 72, "concatenate"),
        ((3, 13, 9, 64), (4, 2), 32, None),
    ],
)
def test_upsample(inputs, shape, stride, width, join):
    size = [length * step for length, step in zip(shape[1:], stride, strict=False)]
    skip = join and inputs.draw_map(shape[0], *size, width)
    parameters = (inputs.draw_weight(math.prod(stride) * width, shape[-1]), None)
    if join == "concatenate":
        parameters = (inputs.draw_weight(shape[-1], width, *stride), inputs.draw_weight(width))
    assert_matches_reference("upsample", inputs.draw_map(*shape), *parameters, stride, skip, join == "add")


@pytest.mark.parametrize(("input_count", "output_count"), [(96, 288), (72, 20)])
def test_linear(inputs, monkeypatch, input_count, output_count):
    monkeypatch.setattr(matmul, "MIN_LINEAR_ROWS", 1)
    parameters = (inputs.draw_weight(output_count, input_count), inputs.draw_weight(output_count))
    assert_matches_reference("linear", inputs.draw_tokens(3, 101, input_count), *parameters)


@pytest.mark.parametrize(
    ("shape", "kernel_size"), [((2, 17, 11, 80), (3, 3)), ((2, 3, 1, 5, 16), (3, 3, 3)), ((1, 3, 4, 5, 16), (1, 3, 3))]
)
def test_depthwise_conv(inputs, shape, kernel_size):
    parameters = (inputs.draw_weight(shape[-1], 1, *kernel_size), inputs.draw_weight(shape[-1]))
    assert_matches_reference("depthwise_conv", inputs.draw_map(*shape), *parameters)


@settings(max_examples=8)
@given(axes=st.lists(st.tuples(st.integers(2, 5), st.integers(1, 2)), min_size=2, max_size=3), overlap=st.booleans())
def test_max_pool(axes, overlap):
    size, stride = zip(*axes, strict=True)
    x = checks.RandomInputs(DTYPE).draw_map(2, *size, 16).round()  # with ties
    assert_matches_reference("max_pool", x, stride, overlap)


@pytest.mark.parametrize(("grid", "samples", "width"), [((15, 9), (7, 7), 32), ((5, 6, 7), (5, 5, 3), 80)])
def test_window_keys(inputs, grid, samples, width):
    shapes = [(width, grid), (2 * width, [side // 2 for side in grid])]
    levels = [
        WindowKeys(channels, width, grid=size, samples=samples, dilations=(1, 2), fusion="max")
        for channels, size in shapes
    ]
    sequence = inputs.draw_tokens(2, sum(level.token_count for level in levels), width)
    weights = [inputs.draw_weight(*level.weight.shape) for level in levels]
    assert_matches_reference("pool_window_keys", sequence, weights, [level.get_windows() for level in levels], True)


def test_a_nonfinite_step_changes_no_momentum(inputs):
    buffers, gradients = inputs.draw_state(16, 9), [torch.full((16, 9), math.nan)]
    arguments = (torch.zeros(()), gradients, buffers, torch.tensor(math.nan))
    arguments = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), arguments)
    assert operators.update_momentum(*arguments, 0.9, DTYPE).isfinite().all()
    assert torch.equal(arguments[2][0].cpu(), buffers[0])


def test_slices_of_larger_tensors_are_read_in_place(inputs):
    """A gradient that is half of a concatenation's, and a branch that is part of the bridge's sequence."""
    x, stream, sequence = inputs.draw_map(2, 37, 31, 32), inputs.draw_tokens(2, 9, 32), inputs.draw_tokens(2, 20, 32)
    results = []
    for implementation in ("cuda", "reference"):
        leaves = [tensor.detach().to(DEVICE).requires_grad_() for tensor in (x, stream, sequence)]
        upstream = to_map(checks.RandomInputs(DTYPE).draw_tokens(2, 37, 31, 64).to(DEVICE))[:, 32:]
        with ops.use_implementation(implementation):
            (dx,) = torch.autograd.grad(ops.instance_norm(leaves[0], None, None, 1e-5), leaves[0], upstream)
            results.append([dx, ops.add_branch(leaves[1], leaves[2][:, 3:12], None)])
    torch.testing.assert_close(*results, atol=checks.TOLERANCES[DTYPE], rtol=checks.TOLERANCES[DTYPE])


@pytest.mark.parametrize(("class_count", "channel_count"), [(3, None), (40, None), (3, 20), (40, 48)])
def test_accumulate_tile(inputs, class_count, channel_count):
    outputs = inputs.draw_tokens(4, 5, 4, 7, channel_count or class_count).detach().transpose(1, 3)
    head = channel_count and Head(*inputs.draw_state(class_count, channel_count), *inputs.draw_state(class_count))
    weights, (sums,) = [inputs.draw_state(size)[0] for size in (5, 3, 5)], inputs.draw_state(5, 3, 5, class_count)
    flips = [(), (0,), (1, 2), (0, 1, 2)]
    assert_matches_reference("accumulate_tile", outputs, flips, (2, 1, 0), head, weights, 0.25, sums)


@pytest.mark.parametrize("class_count", [2, 7, 118])
def test_interpolate_argmax(inputs, class_count):
    logits, samplings = inputs.draw_logits(class_count)
    logits[0] = -5  # equal logits
    assert checks.measure_error("interpolate_argmax", (logits, samplings), DEVICE, DTYPE) == 0
