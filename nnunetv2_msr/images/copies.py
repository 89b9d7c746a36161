"""Finds copies of a scan that have another name, format or orientation."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.sources import Source
from nnunetv2_msr.runtime.threads import get_max_threads, map_in_threads
from nnunetv2_msr.utils.files import compute_digest, compute_file_checksum, read_json, write_json

TYPICAL_VOXEL_COUNT = 2**25
CACHE_FILE = ".voxel_checksums.json"  # in nnUNet_preprocessed, by the checksums of a case's files


def _hash_channel(channel: np.ndarray) -> str:
    """Hash the sums of the planes along each axis. Integer sums are exact in any order."""
    profiles = [np.zeros(size, np.uint64) for size in channel.shape]
    for index, plane in enumerate(channel):
        bits = (plane.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)  # adding 0 converts -0 to 0
        bits += bits * bits
        profiles[0][index] = bits.sum()
        profiles[1] += bits.sum(1)
        profiles[2] += bits.sum(0)
    return compute_digest(sorted(min(profile.tolist(), profile[::-1].tolist()) for profile in profiles))


def hash_voxels(channels: Iterable[np.ndarray]) -> str | None:
    """Hash the first non-constant channel, independently of its orientation. Return None if all are constant."""
    return next((_hash_channel(channel) for channel in channels if channel.min() != channel.max()), None)


def _map_cases[Key](function: Callable[[Case], Key], cases: Sequence[Case]) -> dict[Case, Key | None]:
    def apply(case: Case) -> Key | None:
        with suppress(UserError):  # an unreadable scan is reported where it is used
            return function(case)
        return None

    return dict(zip(cases, map_in_threads(apply, cases, get_max_threads(), lambda _: TYPICAL_VOXEL_COUNT), strict=True))


def _read_shape(case: Case) -> tuple[int, ...]:
    return tuple(sorted(case.sources[0].open().grid.shape))


def _get_cache_key(case: Case) -> str | None:
    """Return None unless all files are gzip files, which are slow to decode and have a stored checksum."""
    files = [file for source in case.sources for file in source.files]
    return (
        compute_digest([compute_file_checksum(file) for file in files])
        if all(file.suffix == ".gz" for file in files)
        else None
    )


def _read_cache() -> dict[str, str | None]:
    with suppress(OSError, UserError):
        return read_json(get_nnunet_directory("nnUNet_preprocessed") / CACHE_FILE)
    return {}


def cache_hashes(hashes: Mapping[Case, str | None]) -> None:
    cache = _read_cache()
    entries = {key: value for case, value in hashes.items() if value and (key := _get_cache_key(case))}
    if entries.keys() - cache.keys():
        with suppress(OSError, UserError):  # the directory may be read-only, or not set
            (root := get_nnunet_directory("nnUNet_preprocessed")).mkdir(parents=True, exist_ok=True)
            write_json(root / CACHE_FILE, cache | entries)


def _hash_cases(cases: Sequence[Case]) -> dict[Case, str | None]:
    cache = _read_cache()

    def hash_case(case: Case) -> str | None:
        channels = (channel for source in case.sources for channel in source.open().read())
        return cache.get(_get_cache_key(case) or "") or hash_voxels(channels)

    cache_hashes(hashes := _map_cases(hash_case, cases))
    return hashes


def _select_repeated[Item](keys: Mapping[Item, Hashable]) -> list[Item]:
    counts = Counter(keys.values())
    return [item for item, key in keys.items() if key is not None and counts[key] > 1]


def match_copies(hashes: Mapping[str, Hashable]) -> dict[str, str]:
    """Map each case to the first case with an equal hash, unless that is the case itself."""
    first: dict[Hashable, str] = {}
    originals = {case: first.setdefault(hashes[case], case) for case in sorted(_select_repeated(hashes))}
    return {case: original for case, original in originals.items() if case != original}


def find_copies(cases: Iterable[Case], others: Iterable[Case]) -> dict[str, str]:
    """Map the name of each of `cases` that has the voxels of one of `others` to the name of that one."""
    shapes, other_shapes = _map_cases(_read_shape, list(cases)), _map_cases(_read_shape, list(others))
    shared = set(shapes.values()) & set(other_shapes.values())
    hashes, other_hashes = (
        _hash_cases([case for case, shape in group.items() if shape in shared]) for group in (shapes, other_shapes)
    )
    names = {key: case.name for case, key in other_hashes.items() if key}
    return {case.name: names[key] for case, key in hashes.items() if key in names}


def find_copies_within(cases: Iterable[Case]) -> dict[str, str]:
    hashes = _hash_cases(_select_repeated(_map_cases(_read_shape, list(cases))))
    return match_copies({case.name: key for case, key in hashes.items()})


def find_equal_grids(scans: Mapping[str, Source], others: Mapping[str, Source]) -> dict[str, str]:
    """Map each of `scans` that has the shape and spacing of one of `others`, in any axis order, to that one."""

    def read_grids(sources: Mapping[str, Source]) -> Iterator[tuple[str, tuple[int, ...], list[float]]]:
        for name, source in sources.items():
            with suppress(UserError):  # an unreadable scan is reported where it is used
                grid = source.open().grid
                spacing = () if grid.is_2d else grid.spacing_mm or ()  # 2D images need not store one
                yield name, tuple(sorted(grid.shape)), sorted(spacing)

    by_shape = defaultdict(list)
    for name, shape, spacing in read_grids(others):
        by_shape[shape].append((name, spacing))
    return {
        name: other
        for name, shape, spacing in read_grids(scans)
        for other, other_spacing in by_shape[shape]
        if all(map(partial(math.isclose, rel_tol=0.01), spacing, other_spacing))
    }


def find_preprocessed_copies(directory: Path) -> dict[str, str]:
    """Map each copy to its original, comparing the compressed size and the central slice."""
    import blosc2  # type: ignore[import-untyped]  # slow to import

    files = {file.stem: file for extension in (".npz", ".b2nd") for file in directory.glob(f"*{extension}")}
    cases = (file.stem for file in directory.glob("*.pkl"))
    sizes = {case: files[case].stat().st_size for case in cases if case in files}

    def hash_case(case: str) -> Hashable:
        file = files[case]  # nnU-Net's load_case would also read the .pkl, which may be far larger
        voxels = np.load(file)["data"] if file.suffix == ".npz" else blosc2.open(str(file), mode="r")
        central = np.ascontiguousarray(voxels[:, voxels.shape[1] // 2])
        return (sizes[case], tuple(voxels.shape), zlib.crc32(central.data)) if np.ptp(central, (1, 2)).any() else None

    return match_copies({case: hash_case(case) for case in _select_repeated(sizes)})
