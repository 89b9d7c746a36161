"""Groups scans into named cases, and reads the channels of a case."""

import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.raster import TIFF_EXTENSIONS, RasterScan, convert_color_channels
from nnunetv2_msr.images.grid import format_shape
from nnunetv2_msr.images.masks.labels import read_dataset_json
from nnunetv2_msr.images.orientation import reorder, reorient
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.images.sources import RASTERS, Source, find_images

CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})", re.DOTALL)
MAX_NAME_BYTES = 180


@dataclass(frozen=True)
class Case:
    name: str
    sources: tuple[Source, ...]  # in the order of their channels

    @property
    def label(self) -> str:
        return "; ".join(source.name for source in self.sources)


def split_channel_suffix(source: Source) -> tuple[str, int | None]:
    """Split the stem NAME_0001 into NAME and 1. The index is None if there is no such suffix."""
    match = CHANNEL_SUFFIX.fullmatch(source.stem)
    return (match[1], int(match[2])) if match else (source.stem, None)


def normalize_file_name(name: str) -> str:
    """Return a key that ignores case and Unicode normalization, as the file systems of macOS and Windows do."""
    return unicodedata.normalize("NFC", name).casefold()


def _truncate_name(name: str) -> str:
    """Truncate `name` to MAX_NAME_BYTES, extension in a checksum. A file name has at most 255 bytes."""
    encoded = os.fsencode(name)
    if len(encoded) <= MAX_NAME_BYTES:
        return name
    return f"{encoded[: MAX_NAME_BYTES - 9].decode(errors='ignore')}_{zlib.crc32(encoded):08x}"


def _make_names_unique(cases: list[Case]) -> list[Case]:
    """Extend the names that collide, and return the cases sorted by name."""
    rename_rules: list[Callable[[Case, int], str]] = [
        lambda case, _: case.sources[0].stem,
        lambda case, _: case.name + case.sources[0].extension.replace(".", "_"),
        lambda case, count: f"{case.name}_{count}",
    ]
    # A TIFF export beside a volume of another format must not change that volume's name.
    if any(case.sources[0].extension not in RASTERS for case in cases):
        rename_rules.insert(0, lambda case, _: case.name + "_tif" * (case.sources[0].extension in TIFF_EXTENSIONS))
    while len({normalize_file_name(case.name) for case in cases}) < len(cases):
        rename = rename_rules.pop(0) if len(rename_rules) > 1 else rename_rules[0]
        name_counts, seen_counts = Counter(normalize_file_name(case.name) for case in cases), Counter[str]()
        for index, case in enumerate(cases):
            if name_counts[key := normalize_file_name(case.name)] > 1:
                seen_counts[key] += 1
                cases[index] = replace(case, name=rename(case, seen_counts[key]))
    return sorted((replace(case, name=_truncate_name(case.name)) for case in cases), key=lambda case: case.name)


def group_cases(sources: Sequence[Source], channel_count: int) -> list[Case]:
    """Group NAME_0000, NAME_0001 and so on as the channels of NAME, as nnU-Net does. Any other scan is one case."""
    sources_by_name: dict[str, list[Source]] = defaultdict(list)
    cases = []
    for source in sorted(sources, key=lambda source: (source.stem, source.name)):
        name, index = split_channel_suffix(source)
        if index is not None and (index < channel_count or (channel_count == 1 and name in sources_by_name)):
            sources_by_name[name].append(source)
        else:
            cases.append(Case(source.stem, (source,)))
    for name, group in sources_by_name.items():
        if channel_count == 1 and len(group) > 1:  # a run of numbered scans
            cases += [Case(source.stem, (source,)) for source in group]
        else:
            cases.append(Case(name, tuple(group)))
    return _make_names_unique(cases)


def find_raw_cases(dataset: Path, part: Literal["Tr", "Ts"]) -> list[Case]:
    """Return the training or test cases of a dataset in nnUNet_raw, or none if it does not exist."""
    if not ((directory := dataset / f"images{part}").is_dir() and (dataset / "dataset.json").exists()):
        return []
    return group_cases(find_images(directory), len(read_dataset_json(dataset / "dataset.json")["channel_names"]))


def _create_channel_error(scan: Scan, channel_count: int, channel_names: Sequence[str]) -> UserError:
    return UserError(
        f"{scan.name} has the shape {format_shape(scan.grid.shape)} with {channel_count} channels, but "
        f"{len(channel_names)} are expected: {', '.join(channel_names)}."
    )


def has_rgb_names(channel_names: Sequence[str]) -> bool:
    return [name[:1].upper() for name in channel_names] == ["R", "G", "B"]


def open_case(case: Case, channel_names: Sequence[str]) -> list[Scan]:
    """Read the headers of `case`, which must have all channels in one scan, or one channel in each."""
    scans = [source.open() for source in case.sources]
    indices = [split_channel_suffix(source)[1] for source in case.sources]
    expected_count = len(channel_names)
    for scan in scans:
        scan.interpret_channels(expected_count if len(scans) == 1 else 1)
    is_raster = isinstance(scans[0], RasterScan)  # its channel count is known only after convert_color_channels
    if len(scans) == 1 and (scans[0].channels == expected_count or (is_raster and not indices[0])):
        return scans
    for scan, index in zip(scans, indices, strict=True):
        if index is None or index >= expected_count or (scan.channels > 1 and not isinstance(scan, RasterScan)):
            raise _create_channel_error(scan, scan.channels, channel_names)
    for index, channel in enumerate(channel_names):
        if indices.count(index) != 1:
            problem = "is given twice" if index in indices else "is missing"
            raise UserError(f"Channel {index} ({channel}), {case.name}_{index:04}, {problem}.")
    return scans


def read_case(
    scans: Sequence[Scan], channel_names: Sequence[str], *, trust_headers: bool = True, orientation: str | None = None
) -> np.ndarray:
    """Return all channels as float32 in C order, in `orientation` or else in that of the first scan."""
    reorientation = scans[0].grid.orientation, orientation
    voxels = np.empty((len(channel_names), *reorder(scans[0].grid.shape, *reorientation)), np.float32)
    count_per_scan = len(channel_names) // len(scans)
    for index, scan in enumerate(scans):
        try:
            part = scan.read_on(scans[0], trust_headers=trust_headers) if index else scan.read()
        except UserError as error:
            channel = f"Channel {index} ({channel_names[index]}): " if len(scans) > 1 else ""
            raise UserError(f"{channel}{error}") from None
        # A grayscale image may stand for R, G and B, but never for three stains.
        if isinstance(scan, RasterScan) and (len(part) > 1 or has_rgb_names(channel_names)):
            part = convert_color_channels(part, count_per_scan)
        if len(part) != count_per_scan:
            raise _create_channel_error(scan, len(part), channel_names)
        voxels[index * count_per_scan : (index + 1) * count_per_scan] = reorient(part, *reorientation)
    return voxels
