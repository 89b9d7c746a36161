"""Turns a scan in memory into a network's input, as the model's plans specify."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.plans import STOCK_EQUIVALENT_PREPROCESSORS
from nnunetv2_msr.ops.memory import convert_memory_errors
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from nnunetv2_msr.preprocessing.stock_steps import has_stock_steps, run_stock_steps

CPU = torch.device("cpu")


def create_network_input(
    context: ModelContext, data: np.ndarray | Tensor, previous_mask: np.ndarray | Tensor | None
) -> Tensor:
    """Return the preprocessed channels `data`, followed in a cascade by the one-hot `previous_mask`."""
    image = torch.as_tensor(data, dtype=torch.float32)
    if previous_mask is None:
        return image
    labels, mask = context.labels.foreground_labels, torch.as_tensor(previous_mask, dtype=torch.float32)
    result = image.new_zeros(len(image) + len(labels), *image.shape[1:])
    result[: len(image)] = image
    for channel, label in zip(result[len(image) :], labels, strict=True):
        torch.eq(mask, int(label), out=channel)
    return result


def preprocess_case(
    context: ModelContext,
    voxels: np.ndarray,
    header: dict[str, Any],
    previous_mask: np.ndarray | None,
    origin: CaseOrigin,
    device: torch.device,
) -> tuple[Tensor, dict[str, Any]]:
    """Return the network's input, and `header` (as from nnU-Net's readers) extended by the cropping properties.

    The input is on `device`, or on the CPU after custom steps or if `device` runs out of memory. `voxels` may be
    overwritten.
    """
    configuration = context.configuration
    if configuration.preprocessor_name not in STOCK_EQUIVALENT_PREPROCESSORS or not has_stock_steps(
        configuration.configuration, has_labels=previous_mask is not None
    ):
        from nnunetv2_msr.preprocessing.custom_steps import run_custom_steps  # imports SciPy, scikit-image and pandas

        data, labels, properties = run_custom_steps(context, voxels, header, previous_mask, origin)
        return create_network_input(context, data, labels), properties

    def run_on_device(device: torch.device) -> tuple[Tensor, dict[str, Any]]:
        image, labels, properties = run_stock_steps(context, voxels, previous_mask, header["spacing"], device)
        return create_network_input(context, image, labels), header | properties

    if device.type == "cuda":
        with suppress(torch.OutOfMemoryError), convert_memory_errors():
            return run_on_device(device)
    return run_on_device(CPU)
