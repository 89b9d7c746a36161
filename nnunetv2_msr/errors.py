"""The exception that users see, and the conversion of libraries' exceptions to it."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# These stand in for a file that was not downloaded. Each has the command that fetches it.
POINTERS = {
    b"version https://git-lfs": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


class UserError(ValueError):
    """A ValueError for an input or a setting that the user has to change. Its message names the cause and the fix."""


def describe_cause(error: Exception) -> str:
    """Return the line of `error` that states its cause. ITK's messages span many lines."""
    lines = (line for line in reversed(str(error).splitlines()) if line.strip() and "Reason:" not in line)
    return re.sub(r"ITK ERROR: \w+\(0x\w+\): ", "", next(lines, "")) or type(error).__name__


def check_not_pointer(prefix: bytes, name: str) -> None:
    """Raise UserError if the file `name`, which starts with `prefix`, is a pointer to data that was not downloaded."""
    for signature, (system, command) in POINTERS.items():
        if prefix.startswith(signature):
            raise UserError(f"{name} is a {system} pointer, not the data. Run `{command}`.")


def _describe_os_error(error: OSError) -> str:
    if not isinstance(error.filename, str | Path):
        return str(error.strerror)
    if error.errno == errno.ENOENT and (file := Path(error.filename)).is_symlink():
        return f"{file} is a symbolic link to {file.readlink()}, which does not exist"
    return f"{error.strerror}: {error.filename}"


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Convert a library's exception into a UserError about `name`. Only a parsing error is reported as damage."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (NotImplementedError, ImportError) as error:
        raise UserError(f"{name} needs a feature that is not available: {describe_cause(error)}") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a bad offset
            raise UserError(f"{name} cannot be read: {_describe_os_error(error)}.") from None
        if re.search("Failed to allocate memory|bad_alloc", str(error)):  # from ITK
            raise MemoryError(f"{name} could not be read.") from None
        with suppress(OSError), Path(name).open("rb") as stream:  # for a checkpoint, `name` is its path
            check_not_pointer(stream.read(max(map(len, POINTERS))), name)
        cause = f"{error} is missing." if isinstance(error, KeyError) else describe_cause(error)
        raise UserError(f"{name} is damaged or unreadable: {cause}") from None


@contextmanager
def writing(name: str) -> Iterator[None]:
    """Convert an error in writing `name` into a UserError.

    ITK may not report a full disk, so read the file back in this block.
    """
    try:
        yield
    except (RuntimeError, UserError) as error:
        raise UserError(
            f"{name} could not be written completely ({describe_cause(error)}). Free disk space if it is full."
        ) from None
