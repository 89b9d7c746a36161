"""The selection of fast implementations, their fallbacks, and loss scaling."""

import pytest
import torch

from nnunetv2_msr import create_network
from nnunetv2_msr.backends.cuda import has_kernels_for
from nnunetv2_msr.ops import dispatch
from nnunetv2_msr.ops.cuda import operators
from nnunetv2_msr.planning.cost import Cost, measure_cost
from nnunetv2_msr.training.acceleration import compile_network
from nnunetv2_msr.training.fallback import FallbackWarning
from nnunetv2_msr.training.optim.update import step_if_finite

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("preset", "patch_size", "expected"),
    [
        ("msr-unet", (256, 224), (19772716, 15159201792, 72085906, 1835008, 301056)),
        ("unest", (128, 128, 128), (21066316, 704164921344, 936048978, 67108864, 9568256)),
    ],
)
def test_the_planned_cost_is_that_of_the_reference_operators(preset, patch_size, expected):
    """Planned batches and budgets follow from it, so a faster implementation must not change it."""
    arguments = {"input_channels": 1, "num_classes": 4, "patch_size": patch_size, "size": "base"}
    assert measure_cost(lambda: create_network(preset, **arguments)) == Cost(*expected)


def test_a_wrong_kernel_is_reported_and_not_used(monkeypatch, capsys):
    key, correct = ("layer_norm", DEVICE, torch.float32, True), operators.layer_norm
    with torch.inference_mode():
        assert dispatch._load_cuda_function(*key) is correct
    monkeypatch.setattr(operators, "layer_norm", lambda *arguments: 1.01 * correct(*arguments))
    assert dispatch._load_cuda_function(*key) is None
    assert "the kernel for layer_norm failed its check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((8, 9), ["sm_75", "sm_86"], True),
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100a", "compute_90a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_build_of_torch_without_kernels_for_the_gpu_is_recognized(capability, architectures, expected):
    assert has_kernels_for(capability, architectures) == expected


def test_an_overflow_at_the_loss_scale_skips_the_step_and_is_no_error():
    weight, scaler = torch.nn.Parameter(torch.ones(2)), torch.GradScaler("cpu", init_scale=4)
    optimizer, losses = torch.optim.AdamW([weight], fused=True), []
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(loss := weight.sum()).backward()
        weight.grad[0] = torch.inf
        losses.append(step_if_finite(optimizer, loss.detach(), 1, scaler))
    torch.testing.assert_close(torch.stack(losses), torch.tensor([2, 2, torch.nan]), equal_nan=True)  # at scale 1
    assert weight.tolist() == [1, 1]


class UntraceableNetwork(torch.nn.Linear):
    """Stands for a network with a kernel that runs eagerly, and fails in the compiler."""

    input_shape = (2,)

    def forward(self, x):
        if torch.compiler.is_compiling():
            x = x.view(5)
        return super().forward(x)


def test_a_compile_error_fails_a_test_and_only_warns_a_user():
    network, lines = UntraceableNetwork(2, 2), []
    arguments = (network, 1, {}, lambda line, **_: lines.append(line))
    with pytest.raises(FallbackWarning):  # by `filterwarnings` in pyproject.toml
        compile_network(*arguments)
    with pytest.warns(FallbackWarning, match="torch.compile failed"):
        assert compile_network(*arguments) is network
    assert len(lines) == 2
