"""Writes checkpoints atomically, reads them, and selects the one to resume from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, FoldDirectory
from nnunetv2_msr.utils.files import PARTIAL_SUFFIX, replace_atomically

PROGRESS_KEY = "msr_progress"  # the only key that the plugin adds to nnU-Net's checkpoints


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        with replace_atomically(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise UserError(
            f"Could not write {path}: {error.__context__ or error}. Is the disk full? Earlier checkpoints are intact. "
            "Free disk space, and resume with --c."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    # nnU-Net's checkpoints contain NumPy values and a device, which weights_only rejects.
    return torch.load(path, map_location="cpu", weights_only=False)


def mmap_checkpoint(path: Path) -> dict[str, Any]:
    """Open a checkpoint with memory-mapped tensors, so that unused ones, such as the optimizer's, are never read."""
    with reading(str(path)):
        return torch.load(path, map_location="cpu", weights_only=False, mmap=True)


def read_newest_checkpoint(directory: FoldDirectory, log: Callable[[str], None]) -> dict[str, Any]:
    """Return the readable checkpoint in `directory` that has the most training steps."""
    readable = {}
    for path in directory.list_checkpoints():
        try:
            readable[path.name] = read_checkpoint(path)
        except Exception as error:  # a damaged archive can raise any exception
            log(f"{path.name} cannot be read, and is skipped ({type(error).__name__}).")
        if FINAL_CHECKPOINT in readable:
            break
    if not readable:
        raise UserError(
            f"No checkpoint in {directory.path} can be read. Restore one, or move them away to start again."
        )
    name = max(readable, key=lambda name: readable[name][PROGRESS_KEY]["steps"])
    log(f"Resuming from {name}, after {readable[name][PROGRESS_KEY]['steps']} steps.")
    return readable[name]


def check_no_checkpoints(directory: FoldDirectory) -> None:
    """Raise a UserError if a new training run would overwrite checkpoints in `directory`."""
    if directory.list_checkpoints():
        raise UserError(
            f"{directory.path} already holds checkpoints. Add --c to resume from them, or --val to validate. "
            "To start again, move that directory away."
        )


def remove_partial_files(directory: FoldDirectory) -> None:
    """Delete the temporary files of a process that was killed while writing."""
    for path in directory.path.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink()
