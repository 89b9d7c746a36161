"""Reads a reference and a prediction on one grid."""

import math
from typing import NamedTuple

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mask_labels import MaskContent, Values, read_content
from nnunetv2_msr.evaluation.matching import Matching
from nnunetv2_msr.evaluation.pairing import SourcePair
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.grid import describe_grid_difference
from nnunetv2_msr.images.masks.segments import MAX_BORDER_FRACTION, SegmentMap
from nnunetv2_msr.images.scans import Scan


class PairArrays(NamedTuple):
    masks: tuple[np.ndarray, np.ndarray]
    codes: list[tuple[Values, Values]]  # for each structure, the entries that make it up in each of `masks`
    overlaps: set[str]  # pairs of structures that overlap on one side, while the other has one label for each voxel


def _describe_overlaps(segments: SegmentMap, matching: Matching, index: int) -> set[str]:
    """Name the overlapping structures in `segments`, whose side is `index`, that are disjoint on the other side."""
    structures = {value: one for one in matching.structures for value in (one.reference, one.predicted)[index]}
    counts, texts = segments.count_pairs(), set()
    for (first, second), count in counts.items():
        if structures.keys() >= {first, second} and count > MAX_BORDER_FRACTION * min(
            counts[first, first], counts[second, second]
        ):
            pair = structures[first], structures[second]
            values, other_values = ({*(one.reference, one.predicted)[1 - index]} for one in pair)
            texts |= {f"{pair[0].name} and {pair[1].name}"} if values.isdisjoint(other_values) else set()
    return texts


class MaskPair(NamedTuple):
    case: str
    scans: tuple[Scan, Scan]  # the reference and the prediction
    target: Scan  # whose grid both are read on
    any_origin: bool
    is_missing: bool = False  # the prediction counts as empty, and the reference stands in for its scan
    image: Source | None = None  # the scan, if it lies beside the masks

    @property
    def has_grid_mismatch(self) -> bool:
        return any(
            describe_grid_difference(scan.grid, self.target.grid) for scan in self.scans if not scan.segment_names
        )

    def _trusts_headers(self, scan: Scan) -> bool:
        grid, target = scan.grid, self.target.grid
        return not (self.any_origin and grid.orientation == target.orientation and grid.shape == target.shape)

    def read_content(self, index: int) -> MaskContent:
        return read_content(self.scans[index], self.target, trust_headers=self._trusts_headers(self.scans[index]))

    def read_arrays(self, matching: Matching) -> PairArrays:
        masks: list[np.ndarray] = []
        codes, overlaps, ignored_codes = [], set(), [] if matching.ignored is None else [matching.ignored]
        for index, (scan, decoder) in enumerate(zip(self.scans, matching.decoders, strict=True)):
            values = [(one.reference, one.predicted)[index] for one in matching.structures]
            if index and self.is_missing:
                masks.append(np.zeros_like(masks[0]))
                codes.append(values)
            elif scan.segment_names:
                segments = decoder.read_segments(scan, self.target, trust_headers=self._trusts_headers(scan))
                masks.append(segments.codes)
                codes.append([segments.get_codes(own) for own in values])
                ignored_codes = ignored_codes if index else list(segments.get_codes(ignored_codes))
                if not self.scans[1 - index].segment_names:
                    overlaps = _describe_overlaps(segments, matching, index)
            else:
                masks.append(decoder.read_label_map(scan, self.target, trust_headers=self._trusts_headers(scan)))
                codes.append(values)
        if ignored_codes:
            is_ignored = np.isin(masks[0], ignored_codes)
            masks = [np.where(is_ignored, 0, mask) for mask in masks]
        return PairArrays((masks[0], masks[1]), list(zip(*codes, strict=True)), overlaps)


def open_pair(case: str, sources: SourcePair, *, any_origin: bool) -> MaskPair:
    """Open both masks and choose their grid.

    A mask with names may be cropped or have no grid, so the other mask's or the image's is used.
    """
    scans = sources.reference.open(), (sources.predicted or sources.reference).open()
    if unnamed := [scan for scan in scans if not scan.segment_names]:
        target = min(unnamed, key=lambda scan: scan.grid.spacing is None)
    else:
        target = sources.image.open() if sources.image else max(scans, key=lambda scan: math.prod(scan.grid.shape))
        if target.grid.shape == (1, 1, 1):
            raise UserError("neither mask has a grid. Put the scans in the references' directory, as for `import`.")
    return MaskPair(case, scans, target, any_origin, sources.predicted is None, sources.image)
