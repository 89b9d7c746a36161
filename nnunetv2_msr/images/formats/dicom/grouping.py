"""Groups slices into stacks. An export may spread a series over directories, and anonymizers repeat its UIDs."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pydicom

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.dicom.datasets import parse_dicom
from nnunetv2_msr.images.formats.dicom.geometry import (
    SAME_POSITION_MM,
    compute_normal,
    is_collinear,
)
from nnunetv2_msr.images.formats.dicom.headers import IDENTITY_KEYWORDS, Slice
from nnunetv2_msr.images.formats.dicom.spacing import POSITION_TOLERANCE, find_runs

# Ten times the tolerance within a stack: a slice between the two fails its series instead of leaving it.
DISTINCT_PLANE_DIFFERENCE = 0.02
MAX_GAP_STEPS = 4

type Stack = list[Slice]
type HashPixels = Callable[[Path], Hashable]


def group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def _compute_steps(stack: Stack) -> np.ndarray:
    return np.diff(np.sort(np.array([image.position for image in stack]) @ compute_normal(stack[0].plane)))


def has_volume(stack: Stack) -> bool:
    """Return whether `stack` has several positions. Those of screenshots must also be evenly spaced."""
    steps = _compute_steps(stack)
    steps = steps[steps >= SAME_POSITION_MM]
    return bool(steps.size and (not stack[0].header.is_capture or find_runs(steps)))


def _sort_by_depth(stack: Stack) -> Stack:
    normal = compute_normal(stack[0].plane)
    return sorted(stack, key=lambda image: image.position @ normal)


def _merge_by_plane(groups: list[Stack]) -> list[Stack]:
    stacks: list[Stack] = []
    planes = np.empty((len(groups), 2, 3))
    for group in groups:
        differences = np.abs(planes[: len(stacks)] - group[0].plane).max(axis=(1, 2))
        if stacks and differences.min() < DISTINCT_PLANE_DIFFERENCE * np.linalg.norm(group[0].plane[0]):
            stacks[differences.argmin()] += group
        else:
            planes[len(stacks)] = group[0].plane
            stacks.append(group)
    return stacks


def _split_by_plane(slices: Stack) -> list[Stack]:
    """Group by plane, within each directory first, so that no part of a stack joins another series' similar plane."""
    directories = group_by(slices, lambda image: image.header.file.parent)
    stacks = [_merge_by_plane(group_by(part, lambda image: image.plane.tobytes())) for part in directories]
    return _merge_by_plane(list(chain.from_iterable(stacks)))


def _split_by_identity(slices: Stack, index: int = 0) -> list[Stack]:
    """Group by IDENTITY_KEYWORDS. A tag that differs in each file, as with some writers, is ignored."""
    if index == len(IDENTITY_KEYWORDS):
        return [slices]
    parts = group_by(slices, lambda image: image.header.identity[index])
    if sum(len({image.position.tobytes() for image in part}) > 1 for part in parts) < 2:
        parts = [slices]
    return [stack for part in parts for stack in _split_by_identity(part, index + 1)]


def _hash_pixels(file: Path) -> Hashable:
    try:
        with parse_dicom(file.name):
            return hashlib.sha256(pydicom.dcmread(file, force=True, specific_tags=["PixelData"]).PixelData).digest()
    except UserError:
        return file


def _get_copy_key(image: Slice) -> Hashable:
    return image.header.instance_uid, image.frame_index, image.position.tobytes()


def _drop_copies(slices: Stack, hash_pixels: HashPixels) -> Stack:
    """Remove the slices whose UID, position and pixel data equal those of another."""
    unique = []
    for group in group_by(slices, _get_copy_key):
        copies = group_by(group, lambda image: hash_pixels(image.header.file)) if len(group) > 1 else [group]
        unique += [first for first, *_ in copies]
    return unique


def _has_repeats(slices: Stack, get_key: Callable[[Slice], Hashable]) -> bool:
    return len(set(map(get_key, slices))) < len(slices)


def _is_one_series(parts: list[Stack], hash_pixels: HashPixels) -> bool:
    """Return whether `parts`, which are directories or multi-frame files, complement each other."""
    slices = [image for part in parts for image in part]
    if len(set(map(_get_copy_key, slices))) == max(len(set(map(_get_copy_key, part))) for part in parts):
        return False  # one part alone has every slice
    slices = _sort_by_depth(_drop_copies(slices, hash_pixels))
    retained = set(slices)
    largest = max(([image for image in part if image in retained] for part in parts), key=len)
    keys: list[Callable[[Slice], Hashable]] = [
        lambda image: image if np.isnan(image.number) else image.number,
        lambda image: (image.header.instance_uid, image.frame_index, image.tile_origin),
    ]
    # Two series both count from 1. A key that repeats within one part identifies nothing.
    if any(_has_repeats(slices, get_key) and not _has_repeats(largest, get_key) for get_key in keys):
        return False
    steps = _compute_steps(slices)
    if steps.min() < SAME_POSITION_MM or not is_collinear(slices):
        return False
    if len({image.number for image in slices if not np.isnan(image.number)}) == len(slices):
        return True
    # Without numbers, only a common spacing joins the parts. A short gap is an error of that one series.
    multiples = steps / np.quantile(steps, 0.5, method="lower")
    return bool(np.abs(multiples - multiples.round().clip(1, MAX_GAP_STEPS)).max() < POSITION_TOLERANCE)


def _split_by_path(slices: Stack, hash_pixels: HashPixels) -> list[Stack]:
    """Descend the directory tree until the slices below a path form one series."""
    paths = {
        header: header.file if len(header.slices) > 1 and has_volume(header.slices) else header.file.parent
        for header in {image.header for image in slices}
    }
    if len(distinct_paths := set(paths.values())) == 1:
        return [slices]
    depth = len(Path(os.path.commonpath(distinct_paths)).parts)
    parts = group_by(slices, lambda image: paths[image.header].parts[: depth + 1])
    if not any(map(has_volume, parts)) or _is_one_series(parts, hash_pixels):
        return [slices]
    return [stack for part in parts for stack in _split_by_path(part, hash_pixels)]


def _get_series_key(image: Slice) -> Hashable:
    return image.header.series_uid, image.header.sop_class, image.header.is_capture, image.shape


def iterate_stacks(slices: Iterable[Slice]) -> Iterator[Stack]:
    """Yield the slices of each series that share a shape and a plane, sorted by depth and without copies."""
    hash_pixels = cache(_hash_pixels)
    for series in group_by(slices, _get_series_key):
        for same_identity in _split_by_identity(series):
            for same_plane in _split_by_plane(same_identity):
                for stack in _split_by_path(same_plane, hash_pixels):
                    yield _sort_by_depth(_drop_copies(stack, hash_pixels))
