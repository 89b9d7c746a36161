"""Weights are adapted to other axes, channels and patch sizes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnunetv2_msr import create_network
from nnunetv2_msr.weights.adapting import InputOutputSpec, adapt_weights, get_weight_views


def copy_weights(target, probe, source, source_spec, target_spec):
    weights = get_weight_views(target)
    for name, values in adapt_weights(
        get_weight_views(source), weights, get_weight_views(probe), source_spec, target_spec
    ).items():
        weights[name].values.copy_(values)


@pytest.mark.parametrize("preset", ["msr-unet", "unest"])
@settings(max_examples=4)
@given(order=st.permutations(range(3)))
def test_transposed_axes_and_a_new_channel_preserve_the_output(preset, order):
    def build(channels, classes, axes):
        patch, spacing = ([values[axis] for axis in axes] for values in ((12, 20, 28), (3, 1, 1)))
        shape = {"input_channels": channels, "num_classes": classes, "patch_size": patch, "spacing": spacing}
        return create_network(preset, **shape, size="tiny", precision="float32").eval()

    source, target = build(2, 3, range(3)), build(3, 3, order)
    source_spec, target_spec = (
        InputOutputSpec(["T1", "T2"], stored_axes=[0, 1, 2]),
        InputOutputSpec(["t2", "FLAIR", "t1"], stored_axes=order),
    )
    copy_weights(target, build(4, 4, order), source, source_spec, target_spec)
    image, permutation = torch.randn(1, 3, 12, 20, 28), (0, 1, *(axis + 2 for axis in order))
    expected = source(image[:, [2, 0]]).permute(permutation)
    torch.testing.assert_close(target(image.permute(permutation)), expected, atol=1e-3, rtol=1e-3)


def test_positions_are_interpolated_and_kernels_keep_their_sum():
    def build(patch_size, channels=1, classes=2):
        return create_network("unest", input_channels=channels, num_classes=classes, patch_size=patch_size, size="tiny")

    source, target = build((32, 32, 32)), build((128, 128))
    source.encoder.levels[0].positions.data[:] = torch.arange(8.0)[:, None]
    copy_weights(target, build((128, 128), 2, 3), source, InputOutputSpec(["CT"]), InputOutputSpec(["CT"]))
    torch.testing.assert_close(target.encoder.levels[0].positions[5, 2:-2, 0], torch.arange(2, 30) / 4 - 0.375)
    torch.testing.assert_close(target.encoder.embedding.weight, source.encoder.embedding.weight.sum(2))
