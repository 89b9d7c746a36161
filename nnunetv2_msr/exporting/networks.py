"""Writes a network as ONNX, and compares the file's logits in ONNX Runtime with PyTorch's."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nnunetv2_msr.errors import UserError, describe_cause
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.runtime.threads import count_allocated_cores

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # otherwise ONNX Runtime sends usage data from its import on
try:
    import onnxruntime
    import onnxscript.optimizer  # noqa: F401  # torch.onnx needs it
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
except ModuleNotFoundError as error:
    raise UserError(f'export needs {error.name}. In the clone, run: pip install ".[onnx]"') from None

INPUT_NAME, OUTPUT_NAME = "image", "logits"
OPSET_VERSION = 18
TRACED_BATCH_SIZE, CHECKED_BATCH_SIZES = 3, (1, 2)  # they differ, so that the check detects a constant batch size
MAX_RELATIVE_ERROR = 1e-3  # of the largest logit's magnitude


def _write_network(network: nn.Module, input_shape: Sequence[int], file: Path) -> None:
    try:
        program = torch.onnx.export(
            network,
            (torch.zeros(TRACED_BATCH_SIZE, *input_shape),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot convert the network {type(network).__name__} to ONNX: {cause}") from None
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the nodes' stack traces contain local paths
    program.save(file)


def _measure_error(file: Path, images: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference between the logits of `file` and `expected`, relative to the largest logit."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = count_allocated_cores(), False
    errors = []
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        for batch_size in CHECKED_BATCH_SIZES:
            (logits,) = session.run([OUTPUT_NAME], {INPUT_NAME: images[:batch_size]})
            errors.append(np.abs(logits.reshape(expected[:batch_size].shape) - expected[:batch_size]).max())
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise UserError(f"ONNX Runtime cannot run {file.name}: {describe_cause(error)}") from None
    return float(np.max(errors) / (np.abs(expected).max() or 1))


@torch.no_grad()
def export_network(network: nn.Module, input_shape: Sequence[int], file: Path) -> float:
    """Write `network` in float32 for batches of `input_shape`, and return its relative error in ONNX Runtime.

    Raises:
        UserError: If the network cannot be converted, or the error exceeds `MAX_RELATIVE_ERROR`.
    """
    if isinstance(network, SegmentationNetwork):
        network.precision = "float32"
    network.eval()
    images = torch.randn(max(CHECKED_BATCH_SIZES), *input_shape, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([network(image.clone()) for image in images.split(1)]).numpy()
    if not np.isfinite(expected).all():
        raise UserError(f"The network for {file.name} returns logits that are not finite. Its weights may be damaged.")
    _write_network(network, input_shape, file)
    if not (error := _measure_error(file, images.numpy(), expected)) <= MAX_RELATIVE_ERROR:
        raise UserError(
            f"The logits of {file.name} differ from PyTorch's by {error:.2g} of the largest logit, and the limit is "
            f"{MAX_RELATIVE_ERROR:g}. Nothing was exported."
        )
    return error
