"""Recognizes that a device has run out of memory, whichever library reports it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# CUDA, Triton and MPS; cuBLAS and cuDNN; and torch, if no convolution algorithm's workspace fits.
MESSAGES = re.compile("out of memory|ALLOC_FAILED|unable to find an engine")


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raise torch.OutOfMemoryError, which only torch's own allocator raises, for every such error."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not MESSAGES.search(str(error)):
            raise
        message = str(error)
    else:
        return
    raise torch.OutOfMemoryError(message)  # without a context, whose traceback would keep the tensors alive
