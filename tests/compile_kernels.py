"""Compiles the kernels for the GPU architectures given as arguments, without a GPU. Prints each kernel's name."""

import sys
import time
from types import SimpleNamespace

import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from data_launches import run_data_kernels
from nnunetv2_msr import ops
from nnunetv2_msr.ops.cuda import checks, operators
from nnunetv2_msr.ops.cuda.launch import observe_launches

# The least that a GPU of each architecture gives a program.
MAX_SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
# Before Ampere, cuBLAS and cuDNN replace these.
TENSOR_CORE_KERNELS = ("upsample", "parameter_gradients", "window")


def list_calls(dtype):
    x = checks.RandomInputs(dtype)
    calls = [(name, example(x)) for name, example in checks.EXAMPLES.items()]
    regions = (torch.zeros(2, 4, 9, 7, dtype=torch.bool), ops.TargetFormat(True, 4))
    labels = (torch.zeros(2, 1, 9, 7, dtype=torch.int16), ops.TargetFormat(False, None))
    for class_count, target in ((3, regions), (118, labels)):
        head = (x.draw_map(2, 9, 7, 64), x.draw_weight(class_count, 64), x.draw_weight(class_count), *target)
        calls.append(("sum_head_loss", (*head, class_count == 3)))
    calls.append(("accumulate_tile", (*(tile := x.draw_tile())[:3], None, *tile[4:])))
    calls.append(("instance_norm", (x.draw_map(2, 9, 7, 32), None, None, 1e-5, 0.01, x.draw_map(2, 9, 7, 32))))
    calls.append(("upsample", (x.draw_map(1, 3, 3, 128), x.draw_weight(256, 128), None, (2, 2))))
    if dtype == torch.bfloat16:  # the largest tiles
        calls.append(("upsample", (x.draw_map(1, 3, 3, 3, 64), x.draw_weight(256, 64), None, (2, 2, 2))))
    return calls


def record_launches(dtype):
    launches, calls = [], list_calls(dtype)
    with FakeTensorMode() as mode, observe_launches(launches.append):
        for name, arguments in calls:
            arguments = tree_map_only(
                torch.Tensor, lambda x: mode.from_tensor(x).detach().requires_grad_(x.requires_grad), arguments
            )
            result = getattr(operators, name)(*arguments)
            result = result[-1] if isinstance(result, tuple) else result
            if result is not None and result.requires_grad:
                result.sum().backward()
    with observe_launches(launches.append):
        run_data_kernels()
    return launches


def compile_launches(launches, architecture):
    """Yield each distinct kernel, specialized by Triton's own rules, and its compile time."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    seen = set()
    for kernel, arguments, options in launches:
        arguments = [torch.empty(1, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments]
        start = time.perf_counter()
        compiled = kernel.warmup(*arguments, grid=(1,), **options)
        if architecture >= 80 or not compiled.name.startswith(TENSOR_CORE_KERNELS):
            assert compiled.metadata.shared <= MAX_SHARED_BYTES[architecture], (compiled.name, options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            yield compiled, options, time.perf_counter() - start


if __name__ == "__main__":
    for architecture in map(int, sys.argv[1:]):
        launches = record_launches(torch.float16 if architecture < 80 else torch.bfloat16)
        for compiled, _, seconds in compile_launches(launches, architecture):
            print(f"sm_{architecture} {compiled.name} {seconds:.1f} s", flush=True)
