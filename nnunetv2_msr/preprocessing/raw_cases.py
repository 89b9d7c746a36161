"""Reads the labelled cases of a raw data set, and maps a function over them in threads."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from tqdm import tqdm

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.runtime.threads import limit_worker_threads


def compact_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` in the smallest unsigned dtype, or unchanged unless they are all non-negative integers."""
    if not 0 <= labels.min() <= (maximum := labels.max()) <= np.iinfo(np.int16).max:
        return labels
    integers = labels.astype(np.min_scalar_type(int(maximum)), copy=False)
    return integers if np.array_equal(integers, labels) else labels


def read_labelled_case(
    reader: BaseReaderWriter, image_files: Sequence[str], label_file: str
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return the voxels, the compacted labels and the reader's properties."""
    with reading(label_file):
        labels = compact_labels(reader.read_seg(label_file)[0])  # first, so that one float32 array exists at a time
    with reading(", ".join(image_files)):
        voxels, properties = reader.read_images(image_files)
    if voxels.shape[1:] != labels.shape[1:]:
        raise UserError(
            f"{label_file} has the shape {labels.shape[1:]}, but its image has {voxels.shape[1:]}. Correct one of them."
        )
    return voxels, labels, properties


def map_cases[Result](
    function: Callable[[str], Result], cases: Collection[str], thread_count: int, description: str, show_progress: bool
) -> list[Result]:
    """Return `function(case)` for each case. Each thread uses one core, and unlike a process imports nothing."""
    if thread_count < 1:
        raise UserError(f"The number of processes (-np, -npfp) must be at least 1, not {thread_count}.")
    with limit_worker_threads() as initializer, ThreadPoolExecutor(thread_count, initializer=initializer) as pool:
        return list(tqdm(pool.map(function, cases), description, len(cases), disable=not show_progress))
