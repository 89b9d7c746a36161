"""Reports that a run continues on a slower implementation."""

import warnings
from collections.abc import Callable
from textwrap import shorten


class FallbackWarning(RuntimeWarning):
    """The tests turn this warning into an error, so that a fallback cannot hide a broken kernel."""


def report_fallback(message: str, error: Exception, log: Callable[..., None]) -> None:
    """Write `message` and its cause to the log file through a trainer's `print_to_log_file`, and warn."""
    line = f"{message} {shorten(f'{type(error).__name__}: {error}', 300)}"
    log(line, also_print_to_console=False)
    warnings.warn_explicit(line, FallbackWarning, "nnunetv2_msr", 0)  # `warn` would also print a line of source
