"""Turns user errors into messages with the cause and the next step. Any other exception keeps its traceback."""

import errno
import json
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from nnunetv2_msr.errors import UserError

ADVICE_BY_ERRNO = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free disk space, and try again."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Change its permissions, or use another directory."),
    **dict.fromkeys((errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR), "Check the path."),
}
# The exceptions that these modules raise themselves describe a wrong argument or environment variable.
STOCK_ARGUMENT_MODULES = (
    "nnunetv2.paths",
    "nnunetv2.utilities.dataset_name_id_conversion",
    "nnunetv2.run.run_training",
)
STOCK_JSON_PATTERNS = {"nnUNet_preprocessed": "*/*.json", "nnUNet_raw": "*/*.json", "nnUNet_results": "*/*/*.json"}


def _find_unparsable_file(error: json.JSONDecodeError | UnicodeDecodeError) -> Path | None:
    """Return the JSON file in nnU-Net's directories that has the content in `error`, which names no file."""
    content = error.doc.encode() if isinstance(error, json.JSONDecodeError) else error.object
    for variable, pattern in STOCK_JSON_PATTERNS.items():
        for file in Path(root).glob(pattern) if (root := os.environ.get(variable)) else ():
            # Text mode has translated the line endings of `doc`.
            if os.access(file, os.R_OK) and file.is_file() and file.read_bytes().split() == content.split():
                return file
    return None


def describe_user_error(error: BaseException) -> str | None:
    """Return the message for a user error, or None for any other exception."""
    if isinstance(error, UserError | FloatingPointError):
        return str(error)
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError) and (file := _find_unparsable_file(error)):
        return f"nnU-Net cannot read {file}: {error}. Correct it, and save it as UTF-8 without a byte order mark."
    if isinstance(error, FileNotFoundError) and str(error.filename).endswith("Plans.json"):
        return f"There are no plans {error.filename}. Check -p, or run nnUNetv2_plan_and_preprocess first."
    if isinstance(error, OSError):
        return f"{error}. {ADVICE_BY_ERRNO[error.errno]}" if error.errno in ADVICE_BY_ERRNO else str(error)
    if isinstance(error, MemoryError):
        return f"The memory ran out. {error}".strip()
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_argument_error = modules and modules[-1] in STOCK_ARGUMENT_MODULES
    return str(error) if is_argument_error and type(error) in (RuntimeError, ValueError, AssertionError) else None


def describe_failure(error: Exception) -> str:
    """Return a message for any exception, for a case or job whose failure is recorded while the others continue."""
    return describe_user_error(error) or f"{type(error).__name__}: {error}"


def exit_on_signal(signal_number: int, _frame: object) -> NoReturn:
    """Handle a signal by raising SystemExit, so that temporary files are removed and child processes terminated."""
    sys.exit(128 + signal_number)
