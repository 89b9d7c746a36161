"""Gives a new network a checkpoint's weights, writing each value only once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_INITIALIZERS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)


class SkipParameterInitialization(TorchFunctionMode):
    """Leaves the parameters that this thread creates uninitialized, so that their memory is never touched.

    Unlike the meta device, it computes the non-persistent buffers, and does not import torch._dynamo.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in RANDOM_INITIALIZERS and isinstance(tensor := kwargs["tensor"], nn.Parameter):
            return tensor
        return function(*args, **kwargs or {})


def match_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor of the state_dict with its weights. A mismatch raises RuntimeError, as in `load_state_dict`.

    A U-Net lists a tensor under up to four names, and `load_state_dict` would copy it as often.
    """
    tensors = network.state_dict(keep_vars=True)
    if tensors.keys() != weights.keys() or any(tensors[name].shape != weights[name].shape for name in tensors):
        raise RuntimeError("The names or the shapes differ.")
    return list({tensor: weights[name] for name, tensor in tensors.items()}.items())
