"""Selects GPUs, and initializes CUDA in threads. Importing this module does not import torch."""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def get_gpu_environment(index: int) -> dict[str, str]:
    """Return the variables that make the visible GPU `index` a process's only one, or leave it none if it is absent."""
    if VISIBLE_DEVICES not in os.environ:
        return {VISIBLE_DEVICES: str(index)}
    return {VISIBLE_DEVICES: "".join(os.environ[VISIBLE_DEVICES].split(",")[index : index + 1]).strip()}


def list_equal_gpus() -> list[str]:
    """Return the visible GPUs of the first one's model. With an equal share, a slower one would delay the job."""
    import torch

    names = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) if torch.cuda.is_available() else []
    return [f"cuda:{index}" for index, name in enumerate(names) if name == names[0]]


def _create_context() -> bool:
    """Create the first GPU's primary context, which torch then uses. Return whether that succeeded."""
    driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    return not (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )


def _load_cudnn() -> None:
    import torch

    ones = torch.ones(1, 8, 8, 8, dtype=torch.float16, device="cuda")
    torch.nn.functional.conv2d(ones, ones)


def _hash_triton() -> None:
    """Triton hashes its whole library before it looks up its first kernel, and caches the result."""
    from triton.runtime.cache import triton_key

    triton_key()


@contextmanager
def import_torch_and_initialize_cuda() -> Iterator[None]:
    """Create the CUDA context while torch is imported, and prepare cuDNN and Triton while the block runs.

    These steps release the GIL. Their errors are not raised here, because the first real use repeats the step.
    """
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # as torch does before it initializes the driver
    with ThreadPoolExecutor(2) as pool:
        has_context = pool.submit(_create_context)
        import_module("torch")

        def run_after_context(step: Callable[[], None]) -> None:
            if has_context.result():
                step()

        for step in (_load_cudnn, _hash_triton):
            pool.submit(run_after_context, step)
        yield
