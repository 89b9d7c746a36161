"""MSR-UNet and UNesT for an unmodified nnU-Net v2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from _nnunetv2_msr_hook import install_exception_hook, register
from nnunetv2_msr.errors import UserError

if TYPE_CHECKING:
    from nnunetv2_msr.evaluation.metrics import compute_metrics
    from nnunetv2_msr.inference.predictor import Predictor
    from nnunetv2_msr.networks.presets import create_network
    from nnunetv2_msr.weights.unest import load_unest

__all__ = ["Predictor", "UserError", "compute_metrics", "create_network", "load_unest", "register"]

# Imported on first use, so that the command line starts without torch.
_LAZY = {
    "compute_metrics": "evaluation.metrics",
    "Predictor": "inference.predictor",
    "create_network": "networks.presets",
    "load_unest": "weights.unest",
}

install_exception_hook()  # for an install whose start-up files did not run


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
