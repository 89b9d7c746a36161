"""Masks whose structures are named and may overlap: .seg.nrrd, DICOM-SEG, RTSTRUCT, or one file for each structure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.formats.raster import RasterScan
from nnunetv2_msr.images.masks.labels import MAX_LABEL, WHITE, count_labels, read_mask
from nnunetv2_msr.images.masks.smoothing import binarize_mask, choose_binary_value, measure_gray_levels
from nnunetv2_msr.images.scans import Scan

MAX_PROBED_FILES = 3
MAX_BORDER_FRACTION = 0.1  # of the smaller structure: up to it, two structures only share a border
PairCounts = Counter[tuple[int, int]]  # voxels by two values in ascending order; (v, v) is the size of v


def _read_binary_mask(scan: Scan, target: Scan, trust_headers: bool) -> np.ndarray:
    mask = read_mask(scan, target, trust_headers=trust_headers)
    if isinstance(scan, RasterScan):
        value, problems = choose_binary_value({scan.name: measure_gray_levels(mask, is_lossy=scan.is_lossy)}, [WHITE])
        mask = mask if problems else binarize_mask(mask, value)
    is_inside = mask > 0
    if (max_value := mask.max()) > 1 and not np.array_equal(is_inside, mask == max_value):
        raise UserError(f"{scan.name} holds several foreground values, but as one structure's mask it must be binary.")
    return is_inside


def holds_one_structure(sources: Sequence[Source]) -> bool:
    """Return whether the first few `sources` are binary masks on one grid."""
    try:
        scans = [source.open() for source in sources[:MAX_PROBED_FILES]]
        for scan in scans:
            _read_binary_mask(scan, scans[0], trust_headers=True)
    except UserError:
        return False
    return True


class StructureFilesScan(Scan):
    """Several files of one case. A file is one structure's binary mask, unless it names its own segments."""

    def __init__(self, name: str, parts: Sequence[tuple[str, Source]]) -> None:
        scans = [(structure, source.open()) for structure, source in parts]
        self.parts = [(scan.segment_names or (structure,), scan) for structure, scan in scans]
        owners: dict[str, Scan] = {}
        for names, scan in self.parts:
            for structure in names:
                if owners.setdefault(structure, scan) is not scan:
                    raise UserError(f"{owners[structure].name} and {scan.name} both hold {structure}. Keep one.")
        self.segment_names = tuple(owners)
        self.data_files = tuple(file for _, scan in scans for file in scan.data_files)
        self.orientation_conflict = next(
            (scan.orientation_conflict for _, scan in scans if scan.orientation_conflict), None
        )
        super().__init__(name, scans[0][1].grid, channels=1)

    def read_segments(
        self, target: Scan, *, trust_headers: bool = True, names: Collection[str] | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each structure with its mask. Files that hold none of `names` are not read."""
        for own_names, scan in self.parts:
            if names is None or any(name in names for name in own_names):
                if scan.segment_names:
                    yield from scan.read_segments(target, trust_headers=trust_headers)
                else:
                    yield own_names[0], _read_binary_mask(scan, target, trust_headers)

    def _read(self) -> np.ndarray:
        raise UserError(f"{self.name} holds one mask for each structure, not one array.")

    def write_mask(self, mask: np.ndarray, file: Path) -> None:
        raise NotImplementedError


def list_parts(scan: Scan) -> list[Scan]:
    """Return the scan of each file that makes up a case's mask."""
    return [part for _, part in scan.parts] if isinstance(scan, StructureFilesScan) else [scan]


def combine_sources(stem: str, parts: Sequence[tuple[str, Source]]) -> Source:
    """Combine `parts`, each a structure's name and its file, into one source."""
    name = parts[0][1].name + (f" (with {len(parts) - 1} more)" if len(parts) > 1 else "")
    files = tuple(file for _, source in parts for file in source.files)
    return Source(stem, parts[0][1].extension, name, files, partial(StructureFilesScan, name, parts))


@dataclass(frozen=True)
class SegmentMap:
    """Overlapping structures in one array: each code stands for the set of values that cover its voxels."""

    codes: np.ndarray
    value_sets: list[frozenset[int]]
    voxel_counts: list[int]

    def get_codes(self, values: Collection[int]) -> tuple[int, ...]:
        return tuple(code for code, own in enumerate(self.value_sets) if not own.isdisjoint(values))

    def count_pairs(self) -> PairCounts:
        counts = PairCounts()
        for values, count in zip(self.value_sets, self.voxel_counts, strict=True):
            for pair in (*((value, value) for value in values), *combinations(sorted(values), 2)) if count else ():
                counts[pair] += count
        return counts

    def resolve_overlaps(self, priority: Sequence[int]) -> "SegmentMap":
        """Of the values in `priority` that cover a voxel, keep only the first."""
        covered = [[value for value in priority if value in values][1:] for values in self.value_sets]
        return replace(self, value_sets=[own - {*lost} for own, lost in zip(self.value_sets, covered, strict=True)])

    def to_label_map(self) -> np.ndarray:
        """Return one value for each voxel. Where structures still overlap, that of the smallest is used."""
        counts = self.count_pairs()
        table = [min(values, key=lambda value: counts[value, value], default=0) for values in self.value_sets]
        return np.array(table, np.min_scalar_type(max(table)))[self.codes]


def _find_box(mask: np.ndarray) -> tuple[slice, ...] | None:
    filled_rows = mask.any(axis=2)
    spans = [np.flatnonzero(filled_rows.any(axis=1 - axis)) for axis in (0, 1)]
    return tuple(slice(span[0], span[-1] + 1) for span in spans) if spans[0].size else None


def read_segment_map(
    scan: Scan, target: Scan, values_by_name: Mapping[str, int], *, trust_headers: bool = True
) -> SegmentMap:
    """Read the segments in `values_by_name` on the grid of `target`, with one segment in memory at a time."""
    if isinstance(scan, StructureFilesScan):
        segments = scan.read_segments(target, trust_headers=trust_headers, names=values_by_name)
    else:
        segments = scan.read_segments(target, trust_headers=trust_headers)
    codes = np.zeros(target.grid.shape, np.uint16)
    codes_by_set, voxel_counts = {frozenset[int](): 0}, Counter[int]()
    for name, mask in segments:
        if name not in values_by_name or (box := _find_box(mask)) is None:
            continue
        value_sets = list(codes_by_set)
        for plane, is_inside in zip(codes[box], mask[box], strict=True):
            old_codes = plane[is_inside]
            table = np.zeros(len(value_sets), np.uint16)
            counts = count_labels(old_codes[None], len(value_sets))
            for old in np.flatnonzero(counts).tolist():
                new = codes_by_set.setdefault(value_sets[old] | {values_by_name[name]}, len(codes_by_set))
                if new > MAX_LABEL:
                    raise UserError(f"{scan.name} has over {MAX_LABEL} overlap regions. Use --structures.")
                table[old] = new
                voxel_counts.update({old: -int(counts[old])})
                voxel_counts.update({new: int(counts[old])})
            plane[is_inside] = table[old_codes]
    return SegmentMap(codes, list(codes_by_set), [max(voxel_counts[code], 0) for code in codes_by_set.values()])
