"""Reads shapes, class locations and boxes from preprocessed cases, in bounded host memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import blosc2  # type: ignore[import-untyped]
import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

MAX_OPEN_CASES = 128  # each holds up to three file descriptors


class Locations(NamedTuple):
    """Voxel coordinates as (n, 3) arrays, none of them empty. A sampler chooses an array, then a row."""

    foreground: list[np.ndarray]
    annotated: list[np.ndarray]  # only with an ignore label


def _copy_overlap(source: Any, corner: Sequence[int], target: np.ndarray) -> None:
    source_slices, target_slices = [], []
    for start, box_size, size in zip(corner, target.shape[-3:], source.shape[-3:], strict=True):
        low, high = max(start, 0), min(start + box_size, size)
        if low >= high:
            return
        source_slices.append(slice(low, high))
        target_slices.append(slice(low - start, high - start))
    target[(slice(None), *target_slices)] = source[(..., *source_slices)]


class CaseReader:
    """Reads any case in the directory of `dataset`, from any thread.

    Cases are sampled uniformly, so the caches keep their first entries and evict nothing.

    Args:
        dataset: One of nnU-Net's data sets.
        cache_bytes: The host memory for class locations and decompressed volumes.
        cache_volumes: Whether to cache decompressed volumes. Otherwise it keeps some blosc2 files open.
    """

    def __init__(self, dataset: Any, *, cache_bytes: int, cache_volumes: bool) -> None:
        self.dataset, self.free_bytes, self.cache_volumes = dataset, cache_bytes, cache_volumes
        self.is_blosc2 = type(dataset) is nnUNetDatasetBlosc2
        self.max_open_cases = MAX_OPEN_CASES if self.is_blosc2 and not cache_volumes else 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.locations: dict[str, Locations] = {}
        self.volumes: dict[str, list[np.ndarray]] = {}
        self.open_cases: dict[str, list[Any]] = {}

    def _reserve_bytes(self, byte_count: int) -> bool:
        if byte_count > self.free_bytes:
            return False
        self.free_bytes -= byte_count
        return True

    def _open_arrays(self, case: str) -> list[Any]:
        """Return the image, the labels and, in a cascade, the labels of the previous stage."""
        dataset = self.dataset
        if not self.is_blosc2:
            return [array for array in dataset.load_case(case)[:3] if array is not None]
        # load_case would also unpickle the class locations, which take tens of megabytes with many classes.
        paths = [Path(dataset.source_folder, f"{case}{suffix}.b2nd") for suffix in ("", "_seg")]
        if dataset.folder_with_segs_from_previous_stage is not None:
            paths.append(Path(dataset.folder_with_segs_from_previous_stage, f"{case}.b2nd"))
        return [blosc2.open(str(path), mode="r", dparams={"nthreads": 1}, **dataset.mmap_kwargs) for path in paths]

    @contextmanager
    def _acquire_arrays(self, case: str) -> Iterator[list[Any]]:
        # A blosc2 array is not thread-safe, so it leaves the cache while it is in use.
        arrays = self.open_cases.pop(case, None) or self._open_arrays(case)
        yield arrays
        if len(self.open_cases) < self.max_open_cases:
            self.open_cases[case] = arrays

    def get_shape(self, case: str) -> tuple[int, ...]:
        if case not in self.shapes:
            with self._acquire_arrays(case) as arrays:
                self.shapes[case] = tuple(arrays[0].shape[1:])
        return self.shapes[case]

    def get_locations(self, case: str, annotated_key: tuple[int, ...]) -> Locations:
        """`annotated_key` is nnU-Net's key for the locations of all annotated voxels."""
        if case in self.locations:
            return self.locations[case]
        stored = self.dataset.load_case(case)[3]["class_locations"]
        classes = {key: np.asarray(voxels)[:, 1:] for key, voxels in stored.items() if len(voxels)}
        dtype = np.min_scalar_type(max(self.get_shape(case)))
        is_cached = self._reserve_bytes(sum(voxels.size for voxels in classes.values()) * dtype.itemsize)
        if is_cached:
            classes = {key: voxels.astype(dtype) for key, voxels in classes.items()}
        annotated = [classes.pop(annotated_key)] if annotated_key in classes else []
        locations = Locations(list(classes.values()) or annotated, annotated)
        if is_cached:
            self.locations[case] = locations
        return locations

    def copy_box(self, case: str, corner: Sequence[int], image: np.ndarray, labels: np.ndarray) -> None:
        """Fill `image` and `labels`, both (channels, *box), from `corner` on. Voxels outside the case stay as is."""
        targets = [image, *labels[:, None]]

        def copy_arrays(arrays: list[Any]) -> None:
            for array, target in zip(arrays, targets, strict=True):
                _copy_overlap(array, corner, target)

        if case in self.volumes:
            copy_arrays(self.volumes[case])
            return
        with self._acquire_arrays(case) as arrays:
            if self.cache_volumes and self._reserve_bytes(sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)):
                self.volumes[case] = [np.array(array[:]) for array in arrays]
            copy_arrays(self.volumes.get(case, arrays))
