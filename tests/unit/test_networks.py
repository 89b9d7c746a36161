import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from datasets import HAS_BFLOAT16_KERNELS
from nnunetv2_msr import UserError, create_network, ops
from nnunetv2_msr.networks import layers
from nnunetv2_msr.networks.geometry import compute_attention_window, compute_grid_sizes, compute_pyramid
from nnunetv2_msr.networks.norms import InstanceNorm
from nnunetv2_msr.networks.presets import SIZES
from nnunetv2_msr.networks.unest import blockify, unblockify
from nnunetv2_msr.ops import layout

PRESETS = ["msr-unet", "msr-unet-paper", "missformer", "unest", "unest-s", "unest-b", "unest-l"]
STRUCTURES = PRESETS[:5]  # the others differ only in size
shapes = st.lists(st.integers(5, 45), min_size=2, max_size=2) | st.lists(st.integers(2, 21), min_size=3, max_size=3)


def create_small_network(preset, patch_size, **options):
    """Return a network of the preset's structure with few weights."""
    widths = {"widths": [8, 16, 16], "depths": [1, 1, 2], "heads": [1, 2, 2]}
    if preset.startswith("unest-"):
        widths["decoder_widths"] = [4, 4, 8, 8, 8, 8]
    elif preset != "unest":
        widths |= {"bridge_depth": 1, "dilations": [[1, 2]] * 3, "bridge_dilations": [[1, 2]] * 3}
    torch.manual_seed(0)
    return create_network(preset, input_channels=2, num_classes=3, patch_size=patch_size, **widths | options)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("patch_size", [(56, 40), (512, 448), (40, 56, 40), (20, 256, 224)])
def test_every_preset_takes_nnunets_patches(preset, patch_size):
    with torch.device("meta"):
        network = create_network(preset, input_channels=4, num_classes=5, patch_size=patch_size, deep_supervision=True)
        outputs = network(torch.empty(2, 4, *patch_size))
    assert [output.shape for output in outputs] == [(2, 5, *size) for size in network.output_sizes]
    assert outputs[0].shape[2:] == patch_size


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("preset", "options"), [("msr-unet", {}), ("unest", {}), ("unest", {"bridge_depth": 1})])
@pytest.mark.parametrize("patch_size", [(56, 40), (256, 224), (20, 96, 80)])
def test_every_size_takes_small_and_large_patches(preset, options, size, patch_size):
    with torch.device("meta"):
        network = create_network(preset, input_channels=1, num_classes=5, patch_size=patch_size, size=size, **options)
        assert network(torch.empty(2, 1, *patch_size)).shape == (2, 5, *patch_size)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        *((preset, {}) for preset in STRUCTURES),
        ("msr-unet", {"stem_widths": [4, 8], "stem_depths": [0, 1], "attention": "none"}),
        ("msr-unet", {"skips": "concatenate"}),
        ("unest", {"aggregation": False, "bridge_depth": 1}),
        ("unest-s", {"aggregation": False, "bridge_depth": 1}),
    ],
)
@settings(max_examples=8)
@given(patch_size=shapes)
def test_any_patch_gives_finite_logits_and_gradients(preset, options, patch_size):
    network = create_small_network(preset, patch_size, deep_supervision=True, **options)
    outputs = network(torch.randn(2, 2, *patch_size))
    assert outputs[0].shape == (2, 3, *patch_size)
    sum(output.square().mean() for output in outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("preset", "count"), [("unest-s", 22_400_239), ("unest-b", 87_201_231), ("unest-l", 279_457_455)]
)
def test_unest_has_the_published_parameter_count(preset, count):
    with torch.device("meta"):
        network = create_network(preset, input_channels=1, num_classes=14, patch_size=(96, 96, 96))
    extra_heads = sum(parameter.numel() for parameter in network.decoder.seg_layers[1:].parameters())
    assert sum(parameter.numel() for parameter in network.parameters()) - extra_heads == count


def test_msr_unet_has_about_27_million_parameters():
    with torch.device("meta"):
        network = create_network("msr-unet-paper", input_channels=1, num_classes=9, patch_size=(224, 224))
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 27


@pytest.mark.parametrize("preset", STRUCTURES)
@pytest.mark.parametrize("patch_size", [(72, 52), (12, 36, 28)])
class TestTunedPath:
    def test_inference_equals_the_plain_path_and_keeps_its_input(self, preset, patch_size, monkeypatch):
        monkeypatch.setattr("nnunetv2_msr.ops.cpu.layers.CACHED_VALUES", 500)  # forces many chunks
        network = create_small_network(preset, patch_size, precision="float32").eval()
        x = torch.randn(3, 2, *patch_size).contiguous(memory_format=network.layout)
        before, expected = x.clone(), network(x).detach()
        with torch.inference_mode():
            assert compute_relative_error(network(x), expected) < 1e-4
            assert compute_relative_error(network(x[1:2]), expected[1:2]) < 1e-4
        assert torch.equal(x, before)

    def test_bfloat16_stays_channels_last_and_close(self, preset, patch_size):
        network = create_small_network(preset, patch_size, precision="bfloat16").eval()
        maps = []
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d | InstanceNorm | layers.UpStage):
                module.register_forward_hook(lambda _module, _inputs, output: maps.append(output))
        x = torch.randn(2, 2, *patch_size)
        logits = network(x)
        assert {output.dtype for output in maps} == {torch.bfloat16}
        bfloat16_strides = {output.stride(1) for output in maps}
        maps.clear()
        assert logits.dtype == torch.float32
        network.precision = "float32"
        with torch.autocast("cpu", torch.float16):  # as nnU-Net's predictor does on a GPU
            exact = network(x)
        assert torch.equal(exact, network(x))
        assert {output.stride(1) for output in maps} == {1}
        assert 0 < compute_relative_error(logits, exact) < 0.1
        if bfloat16_strides != {1} and not HAS_BFLOAT16_KERNELS:
            pytest.skip("the layout in bfloat16 needs a CPU with bfloat16 kernels")
        assert bfloat16_strides == {1}

    def test_compiles_without_a_graph_break(self, preset, patch_size):
        network = create_small_network(preset, patch_size, deep_supervision=True, drop_path=0.1)
        torch.compiler.reset()
        outputs = torch.compile(network, fullgraph=True, backend="eager")(torch.randn(2, 2, *patch_size))
        assert outputs[0].shape == (2, 3, *patch_size)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(1, 4, 128, 128, 128), (3, 8, 30, 20), (3, 8, 4, 5), (1, 8, 4, 5)])
def test_instance_norm_is_accurate_on_a_mostly_constant_map(shape, affine):
    x = torch.full(shape, 3.3).contiguous(memory_format=layout.channels_last(len(shape) - 2))
    x[:, :, :2] = torch.randn_like(x[:, :, :2])
    norm, output_gradient = InstanceNorm(shape[1], affine=affine), torch.randn(shape)
    for parameter in norm.parameters():
        parameter.data.normal_()
    weight, bias = (parameter.double() for parameter in norm.parameters()) if affine else (None, None)
    outputs = norm(x.requires_grad_()), F.instance_norm(x.double(), weight=weight, bias=bias)
    assert compute_relative_error(*outputs) < 2e-3  # half of a bfloat16 step
    gradients = [torch.autograd.grad((output * output_gradient).sum(), [x, *norm.parameters()]) for output in outputs]
    assert max(map(compute_relative_error, *gradients)) < 2e-3


@pytest.mark.parametrize(("size", "stride"), [((2, 5, 5), 1), ((2, 2, 2), 1), ((4, 1), 2)])
def test_bfloat16_gradients_are_right_on_thin_maps(size, stride):
    reduced = layers.create_conv(48, 96, [3] * len(size), stride=stride).to(
        memory_format=layout.channels_last(len(size))
    )
    exact, x = copy.deepcopy(reduced), torch.randn(2, 48, *size)
    exact(x).square().sum().backward()
    for _ in range(5):
        reduced.zero_grad()
        torch.full((2**18,), math.nan)  # what an uninitialised read would find
        with torch.autocast("cpu"):
            reduced(x.bfloat16()).float().square().sum().backward()
        assert compute_relative_error(reduced.weight.grad, exact.weight.grad) < 0.02


@given(grid=shapes, window_size=st.integers(1, 7))
def test_unblockify_inverts_blockify(grid, window_size):
    x, window = torch.randn(2, 3, *grid), (window_size,) * len(grid)
    assert torch.equal(unblockify(blockify(x, window), window, grid), x)


@pytest.mark.parametrize("batch_size", [2, 140])  # scores kept, and recomputed in chunks
def test_attention_by_products_equals_the_fused_kernel(batch_size):
    inputs = [torch.randn(batch_size, 2, 256, 4, requires_grad=True) for _ in range(3)]
    key_mask = torch.rand(batch_size, 1, 1, 256) < 0.8
    outputs = ops.attend(*inputs, key_mask), F.scaled_dot_product_attention(*inputs, key_mask).transpose(1, 2)
    assert compute_relative_error(*outputs) < 1e-5
    assert (
        max(map(compute_relative_error, *(torch.autograd.grad(output.square().sum(), inputs) for output in outputs)))
        < 1e-4
    )


@pytest.mark.parametrize("aggregation", [True, False])
def test_only_aggregation_crosses_a_block_border(aggregation):
    encoder = create_small_network("unest-s", (64, 64), aggregation=aggregation, precision="float32").eval().encoder
    x = torch.randn(1, 8, 16, 16, requires_grad=True)
    pooled = encoder.aggregations[0](encoder.levels[0](x))
    (input_gradient,) = torch.autograd.grad(pooled[0, 0, :2, :2].sum(), x)  # the first block's part
    assert input_gradient[..., :4, :4].any()
    assert bool(input_gradient[..., 4:, :].any()) == aggregation


def test_unest_never_attends_to_padding():
    level = create_small_network("unest-s", (20, 20), windows=[[4, 4]] * 3).encoder.levels[0].eval()
    x = torch.randn(1, 8, 5, 5)
    expected = level.layers[0]((layout.to_tokens(x) + level.positions)[:, None, 4:, 4], None)
    torch.testing.assert_close(level(x)[0, :, 4, 4], expected.flatten())


def test_the_axis_of_thick_slices_is_downsampled_later():
    strides, kernels = compute_pyramid((20, 256, 224), (5, 1.5, 1.5), 6)
    assert strides[:3] == [(1, 1, 1), (1, 2, 2), (2, 2, 2)]
    assert kernels[:2] == [(1, 3, 3), (3, 3, 3)]


@given(
    patch_size=shapes, spacing=st.lists(st.floats(0.3, 10), min_size=3, max_size=3), blocks=st.sampled_from([1, 2, 4])
)
def test_no_map_shrinks_to_a_point_and_no_block_is_too_large(patch_size, spacing, blocks):
    grids = compute_grid_sizes(patch_size, compute_pyramid(patch_size, spacing[: len(patch_size)], 7)[0])
    assert min(grids[-1]) >= 2
    assert math.prod(compute_attention_window(grids[0], blocks, 100)) <= 100


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("msrunet", {}, "Choose one of: msr-unet"),
        ("msr-unet", {"dilation": 2}, "no 'dilation' among the network options.*dilations"),
        ("msr-unet", {"fusion": "sum"}, "fusion 'sum'"),
        ("msr-unet", {"size": "huge"}, "tiny, small, base, large"),
        ("msr-unet", {"stem_depths": [1, 0, 1]}, "only the first of stem_depths"),
        ("unest", {"decoder_widths": [8] * 5}, "either stem_widths or"),
        ("unest-b", {"size": "tiny"}, "one size"),
        ("unest-b", {"heads": [3, 8, 16]}, "128 must divide by its heads"),
        ("unest-b", {"depths": [2, 2]}, "depths needs 3 entries"),
        ("unest-b", {"windows": [[4, 4, 4]] * 3}, "2 axes"),
        ("msr-unet-paper", {"strides": [[1, 1], [8, 8], [2, 2], [2, 2], [2, 2]]}, "one position"),
        ("msr-unet", {"patch_size": (64,)}, "patch_size"),
        ("msr-unet", {"spacing": (1, 1, 1)}, "same axes"),
        ("msr-unet", {"num_classes": 0}, "num_classes 0"),
    ],
)
def test_invalid_options_are_reported(preset, options, message):
    with pytest.raises(UserError, match=message):
        create_network(preset, **{"input_channels": 1, "num_classes": 2, "patch_size": (64, 64)} | options)


def test_another_input_size_is_rejected():
    with pytest.raises(UserError, match=r"\(2, 32, 32\).*not \(2, 32, 40\)"):
        create_small_network("msr-unet", (32, 32))(torch.zeros(1, 2, 32, 40))
