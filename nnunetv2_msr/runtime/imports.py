"""Shortens a command's start and exit: imports without garbage collection, deferred imports, and no teardown."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any


@atexit.register
def _unfreeze_for_triton() -> None:
    """Let the final collection free Triton's objects, which it would otherwise report as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector in the block, and exclude the objects created there from later collections."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _DeferredModule(ModuleType):
    """Imports the module of its name when an attribute is first read.

    A module of importlib's LazyLoader is loaded by the next `import` statement, which reads its `__spec__`.
    """

    def __getattr__(self, name: str) -> Any:
        if name == "__file__" and sys.modules.get(self.__name__) is self:  # `inspect` reads it from every module
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


@contextmanager
def _provide_modules(modules: Mapping[str, Any]) -> Iterator[None]:
    added = {name: module for name, module in modules.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name, module in added.items():
            if sys.modules.get(name, sys) is module:
                del sys.modules[name]


def defer_imports(*names: str) -> AbstractContextManager[None]:
    """In the block, `import NAME` is lazy, also in other packages. Later imports are ordinary ones."""
    return _provide_modules({name: _DeferredModule(name) for name in names})


def hide_optional_modules(*names: str) -> AbstractContextManager[None]:
    """In the block, `import NAME` raises ImportError unless the module is loaded already."""
    return _provide_modules(dict.fromkeys(names))


def run_without_teardown(command: Callable[[], int]) -> int:
    """Return the status of `command`, and make the interpreter exit with it once threads and exit handlers have ended.

    That skips the destruction of modules and native libraries, which frees only what the system frees anyway.
    """
    status = None

    @atexit.register  # before those of the command, so that it runs after them
    def exit_process() -> None:
        if status is not None:
            with suppress(OSError):  # then the ordinary exit reports the error
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    status = command()
    return status
