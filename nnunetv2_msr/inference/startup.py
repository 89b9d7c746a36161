"""Starts a process that only predicts. Importing this module does not import torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from nnunetv2_msr.runtime.gpus import import_torch_and_initialize_cuda
from nnunetv2_msr.runtime.imports import defer_imports, hide_optional_modules, suspend_garbage_collection

# nnU-Net's plans import every reader's library, and NIfTI scans need none of these.
DEFERRED_MODULES = ("SimpleITK", "blosc2", "skimage.io", "tifffile")
# Each torch operator and file read releases the GIL. By default it then waits 5 ms for a thread that runs Python.
SWITCH_SECONDS = 2e-4


@contextmanager
def start_process(*, uses_cuda: bool) -> Iterator[None]:
    """Import `Predictor` while CUDA is initialized. Create it in the block, and predict after the block."""
    sys.setswitchinterval(SWITCH_SECONDS)
    with suspend_garbage_collection(), import_torch_and_initialize_cuda() if uses_cuda else nullcontext():
        import_module("torch")
        with hide_optional_modules("pydicom"):  # nibabel needs it only for header extensions, which are not read
            import_module("nibabel")
        with defer_imports(*DEFERRED_MODULES):
            import_module("nnunetv2_msr.inference.predictor")
        yield
