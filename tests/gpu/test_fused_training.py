"""Whole steps on the fused kernels, their compilation, and their budget of memory traffic."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dynamic_network_architectures.architectures import unet as architectures

import traffic
from datasets import CPU, SHORT, TINY
from nnunetv2_msr import create_network, ops
from nnunetv2_msr.backends import Backend
from nnunetv2_msr.networks.unet import tune_unet
from nnunetv2_msr.ops.cuda.launch import observe_launches

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PACKAGE = Path(ops.__file__).parent.parent
NARROW = {"stem_widths": [16, 16], "stem_depths": [1, 1], "widths": [16, 32], "depths": [1, 1], "heads": [1, 2]}
NARROW |= {"bridge_dilations": [[1, 2]] * 2, "drop_path": 0.2}


def draw_batches(trainer, step_count):
    """Return the batches of `step_count` training steps, and a validation batch."""
    trainer.on_train_start()
    batches = [*(next(trainer.dataloader_train) for _ in range(step_count)), next(trainer.dataloader_val)]
    trainer.dataloader_train._finish()
    trainer.dataloader_val._finish()
    return batches


def run_steps(trainer, batches):
    if not trainer.was_initialized:
        trainer.initialize()
    losses = [trainer.train_step(batch)["loss"] for batch in batches[:-1]]
    validation = trainer.validation_step(batches[-1])
    return torch.stack([*losses, validation["loss"]]), validation["tp_hard"] + validation["fn_hard"]


@pytest.mark.parametrize(
    ("data", "name", "configuration", "block"),
    [
        ("ct", "MSRUNet", "2d", TINY | {"network": NARROW | {"dilations": [[1, 2]] * 2}, "patch_size": [8, 16]}),
        ("regions", "UNesT", "3d_fullres", TINY | {"network": NARROW, "patch_size": [2, 16, 16]}),
        ("ct", "UNetControl", "2d", {"patch_size": [16, 16]}),
    ],
)
def test_the_loss_follows_the_reference_operators(request, monkeypatch, data, name, configuration, block):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dataset, launches = request.getfixturevalue(data), []
    # SGD at this rate moves the loss by many times the tolerance, and does not amplify rounding errors.
    recipe = {"optimizer": "sgd", "learning_rate": 0.1, "iterations": 10}
    plans = dataset.plans(SHORT, block, {"network": {"precision": "float32"}, "recipe": recipe})
    with ops.use_implementation("cuda"), observe_launches(launches.append):
        trainer = dataset.trainer(name, configuration, plans, device=DEVICE)
        actual = run_steps(trainer, batches := draw_batches(trainer, 2))
    with ops.use_implementation("reference"):
        expected = run_steps(dataset.trainer(name, configuration, plans, device=DEVICE), batches)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert {"gather_kernel", "instance_norm_backward", "head_backward"} <= {x.kernel.fn.__name__ for x in launches}


@pytest.mark.parametrize("workload", traffic.WORKLOADS, ids=lambda workload: "-".join(map(str, workload[:5])))
def test_a_step_stays_within_its_memory_traffic(workload):
    assert 0.8 * workload.max_gb < traffic.count_traffic(workload).bytes.total() / 1e9 <= workload.max_gb


def test_every_kernel_compiles_for_turing_ampere_and_hopper():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # the machine code is never run
    command = [sys.executable, Path(__file__).parents[1] / "compile_kernels.py", "75", "80", "90"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    sources = "".join(file.read_text() for file in PACKAGE.rglob("*kernels.py"))
    launchers = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    names = set(re.findall(r"^def (\w+)", sources, re.MULTILINE)) & set(re.findall(r"\bkernels\.(\w+)", launchers))
    assert len(names) > 20
    for architecture in (75, 80, 90):
        assert set(re.findall(rf"sm_{architecture} (\w+)", result.stdout)) == names


def test_kernels_trace_as_custom_operators():
    options = {"input_channels": 1, "num_classes": 3, "patch_size": (8, 8), "size": "tiny", "precision": "float32"}
    network, x = create_network("unest", **options | NARROW).to(DEVICE).eval(), torch.randn(1, 1, 8, 8, device=DEVICE)
    torch.compiler.reset()
    with ops.use_implementation("cuda"):
        outputs = [function(x) for function in (network, torch.compile(network, fullgraph=True, backend="aot_eager"))]
        gradients = [torch.autograd.grad(y.square().sum(), network.encoder.stem[0][0].weight) for y in outputs]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("planned_class", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_a_stock_unet_predicts_the_same_on_the_kernels(monkeypatch, planned_class):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = (torch.nn.Conv2d, 3, [1, 2], 1, 3, 1, True, torch.nn.InstanceNorm2d, {"affine": True})
    unet = getattr(architectures, planned_class)(2, 2, [16, 24], *layers, nonlin=torch.nn.LeakyReLU, nonlin_kwargs={})
    x, network = (
        torch.randn(2, 2, 10, 6),
        tune_unet(copy.deepcopy(unet), input_channels=2, patch_size=(10, 6), precision="auto"),
    )
    Backend(DEVICE).optimize_for_inference(network, torch.float32)
    with torch.inference_mode(), ops.use_implementation("cuda"):
        torch.testing.assert_close(network.compute(x.to(DEVICE), torch.float32).cpu(), unet(x), atol=1e-4, rtol=1e-4)


def test_a_missing_triton_is_reported():
    code = "import sys, torch; sys.modules['triton'] = None; from nnunetv2_msr import ops; "
    code += "print(ops.uses_kernels(torch.device('cuda')))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "False"
    assert "Triton cannot be imported" in result.stderr


def test_float16_follows_float32_and_its_loss_scale_is_saved(ct, monkeypatch):
    def create_trainer(plans, dtype):
        monkeypatch.setattr("nnunetv2_msr.backends.Backend.select_dtype", lambda *_: dtype)
        return ct.trainer("UNetControl", "2d", plans, device=CPU)

    block = {"network": {"precision": "float32"}, "recipe": {"iterations": 6, "optimizer": "sgd", "learning_rate": 0.1}}
    plans = ct.plans(SHORT, block, {"patch_size": [16, 16]})
    trainer = create_trainer(plans, torch.float32)
    expected = run_steps(trainer, batches := draw_batches(trainer, 4))[0]
    trainer = create_trainer(plans, torch.float16)
    trainer.initialize()
    trainer.grad_scaler.load_state_dict(trainer.grad_scaler.state_dict() | {"scale": 512.0})
    assert 0 < (run_steps(trainer, batches)[0] - expected).abs().max() < 0.01
    trainer.checkpointer.save_latest()
    resumed = create_trainer(plans, torch.float16)
    resumed.load_checkpoint(Path(trainer.output_folder, "checkpoint_latest.pth"))
    assert resumed.grad_scaler.get_scale() == 512
