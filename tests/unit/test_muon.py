import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunetv2_msr import create_network
from nnunetv2_msr.training.optim.muon import Muon, find_hidden_weights, orthogonalize
from nnunetv2_msr.training.optim.update import step_if_finite


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str, scope="class")
def dtype(request):
    """Forces the dtype of the orthogonalization, which otherwise depends on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnunetv2_msr.training.optim.muon.has_native_bfloat16", lambda _: request.param == torch.bfloat16)
        yield request.param


def create_muon(network, **options):
    hidden = find_hidden_weights(network, math.inf)
    groups = [[p for p in network.parameters() if (p in hidden) == is_hidden] for is_hidden in (False, True)]
    return Muon([{"params": group} for group in groups], fused=True, **options)


def set_gradients(network, seed, scale=1):
    torch.manual_seed(seed)
    for parameter in network.parameters():
        parameter.grad = torch.empty_like(parameter).copy_(scale * torch.randn(parameter.shape))


@given(
    row_count=st.integers(16, 60), ratio=st.integers(2, 9), is_tall=st.booleans(), scale=st.sampled_from([1e-8, 1, 1e6])
)
def test_singular_vectors_stay_and_singular_values_approach_one(dtype, row_count, ratio, is_tall, scale):
    matrices = torch.randn(3, row_count, row_count * ratio, generator=torch.Generator().manual_seed(row_count))
    matrices = matrices.mT if is_tall else matrices
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    result = orthogonalize(scale * matrices)
    assert result.dtype == dtype
    core = left.mT @ result.float() @ right.mT
    assert (core - torch.eye(row_count)).abs().max() < 0.35


def test_steps_agree_with_torchs_muon_on_flattened_kernels_and_with_adamw_on_the_rest(dtype):
    network = nn.Sequential(nn.Conv2d(16, 24, 3), nn.Conv2d(16, 24, 3), nn.Linear(20, 64))
    network.to(memory_format=torch.channels_last)
    before = [parameter.detach().clone() for parameter in network.parameters()]
    references = [nn.Parameter(start.flatten(1).clone() if start.ndim > 1 else start.clone()) for start in before]
    options = {"lr": 0.01, "weight_decay": 5}
    optimizer_under_test = create_muon(network, **options)
    reference_optimizers = [
        torch.optim.Muon(references[::2], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(references[1::2], **options),
    ]
    for step in range(4):
        set_gradients(network, step)
        for reference, parameter in zip(references, network.parameters(), strict=True):
            reference.grad = parameter.grad.reshape(reference.shape).clone()
        for optimizer in (optimizer_under_test, *reference_optimizers):
            optimizer.step()
    for start, parameter, reference in zip(before, network.parameters(), references, strict=True):
        expected = reference.view(start.shape) - start
        assert (parameter - start - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("clip_norm", [None, 1])
@pytest.mark.parametrize(("loss", "scale"), [(math.nan, 1), (0, math.nan), (0, math.inf), (0, 1e30)])
def test_a_nonfinite_step_changes_no_state(loss, scale, clip_norm, dtype):
    networks = [nn.Linear(16, 32)]
    networks.append(copy.deepcopy(networks[0]))
    for network, steps in zip(networks, [(0, 2), (0, 1, 2)], strict=True):
        optimizer = create_muon(network)
        for step in steps:
            set_gradients(network, step, scale if step == 1 else 1)
            step_if_finite(optimizer, torch.tensor(float(loss if step == 1 else 0)), clip_norm)
    torch.testing.assert_close(*(network.state_dict() for network in networks), atol=0, rtol=0)


def test_heads_depthwise_kernels_and_weights_over_the_limit_are_left_to_adamw():
    network = create_network("msr-unet", input_channels=1, num_classes=40, patch_size=(96, 96), size="tiny")
    hidden = find_hidden_weights(network, 100_000)
    names = {name for name, parameter in network.named_parameters() if parameter in hidden}
    assert {"encoder.levels.0.0.weight", "decoder.stages.1.upsample.weight"} <= names
    assert not {"encoder.stem.1.0.weight", "encoder.levels.1.0.weight"} & names
    assert not [name for name in names if "seg_layers" in name or "depthwise" in name]
