"""Shares the files of a session fixture among the workers of one pytest run."""

import os
import shutil

from filelock import FileLock


def create_or_copy(tmp_path_factory, name, directories, create):
    """Fill `directories` by calling `create` in the first worker, and with private copies in the others."""
    base_directory = tmp_path_factory.getbasetemp()
    cache = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / f"cached_{name}"
    with FileLock(cache.with_suffix(".lock")):
        is_cached = cache.exists()
        if not is_cached:
            create()
        for index, directory in enumerate(directories):
            copy = cache / str(index)
            shutil.copytree(*((copy, directory) if is_cached else (directory, copy)), dirs_exist_ok=True)
