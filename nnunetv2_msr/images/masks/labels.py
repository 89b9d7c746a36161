"""Reads label maps, and the labels of a dataset.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.formats.raster import RasterScan, convert_color_channels
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.utils.settings import parse_value

MAX_LABEL = 2**16 - 1
WHITE = 255  # the foreground of a binary raster mask, which a list of labels calls 1
MAX_CHROMA_NOISE = 32  # between the color channels of a gray JPEG
Label = Annotated[int, Meta(ge=0, le=MAX_LABEL)]


def get_structures(labels: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the values of each structure or region in the "labels" of a dataset.json."""
    values = {name: tuple(map(int, np.atleast_1d(value))) for name, value in labels.items() if name != "ignore"}
    return {name: parts for name, parts in values.items() if any(parts)}


def get_label_names(labels: Mapping[str, Any]) -> dict[int, str]:
    """Map each value to the name of the smallest structure that contains it."""
    largest_first = sorted(get_structures(labels).items(), key=lambda item: -len(item[1]))
    return {value: name for name, values in largest_first for value in values}


def count_labels(mask: np.ndarray, length: int) -> np.ndarray:
    """Count the voxels of each value below `length`, plane by plane, because bincount makes a 64-bit copy."""
    return np.sum([np.bincount(plane.ravel(), minlength=length)[:length] for plane in mask], axis=0)


def get_channel_names(description: Mapping[str, Any]) -> list[str]:
    """Return the channel names of a dataset.json in channel order. Older files list them under "modality"."""
    names = description.get("channel_names") or description.get("modality", {})
    return [names[index] for index in sorted(names, key=int)]


def read_dataset_json(file: Path) -> dict[str, Any]:
    """Read a dataset.json. The Decathlon's schema, which lists labels by value, is converted to nnU-Net v2's."""
    content = parse_value(read_json(file), dict[str, Any], f"description {file}")
    labels = parse_value(content.get("labels"), dict[str, Any], f'"labels" in {file}')
    if all(key.strip().isdecimal() for key in labels):
        if len(set(map(str, labels.values()))) < len(labels):
            raise UserError(f"In {file}, two labels have one name.")
        labels = {name: value for value, name in labels.items()}
    label_type = dict[str, Label | Annotated[list[Label], Meta(min_length=1)]]
    channels = parse_value(
        content.get("channel_names") or content.get("modality", {}), dict[int, str], f"channels in {file}"
    )
    return content | {"labels": parse_value(labels, label_type, f'"labels" in {file}'), "channel_names": channels}


def read_mask(scan: Scan, target: Scan | None = None, *, trust_headers: bool = True) -> np.ndarray:
    """Return the non-negative integer labels of `scan` as z, y, x, in the orientation of `target` if that is given."""
    voxels = scan.read() if target is None else scan.read_on(target, trust_headers=trust_headers)
    voxels = convert_color_channels(voxels, 1) if isinstance(scan, RasterScan) else voxels
    if scan.is_lossy and len(voxels) == 3 and np.ptp(voxels, axis=0).max() <= MAX_CHROMA_NOISE:
        voxels = voxels[1:2]
    if len(voxels) > 1:
        raise UserError(f"{scan.name} has {len(voxels)} channels or colors. A mask holds one label value a voxel.")
    mask = voxels[0]
    if mask.dtype.kind == "f":
        # A header's scaling leaves integers with rounding errors.
        if not np.abs(mask - (rounded := np.rint(mask))).max() < 0.01:
            raise UserError(f"{scan.name} holds values that are not integers. Was it interpolated?")
        mask = rounded
    if mask.dtype in (np.uint8, np.uint16):
        return mask
    low, high = mask.min(), mask.max()
    if low < 0 or high > MAX_LABEL:
        raise UserError(f"{scan.name} holds the values {low:g} to {high:g}. Labels lie from 0 to {MAX_LABEL}.")
    return mask.astype(np.min_scalar_type(int(high)))


def read_mask_as_paired(scan: Scan, target: Scan) -> np.ndarray:
    """Read a mask as nnU-Net pairs it with the image `target`: ignoring its header, if their orientations are equal."""
    return read_mask(scan, target, trust_headers=scan.grid.orientation != target.grid.orientation)


def find_present_labels(mask: np.ndarray) -> list[int]:
    """Return the values in `mask`. Only the first voxel of each run is looked up."""
    is_present = np.zeros(int(mask.max()) + 1, bool)
    for plane in map(np.ravel, mask):
        is_run_start: np.ndarray = plane[1:] != plane[:-1]
        run_values: np.ndarray = plane[1:][is_run_start]
        is_present[plane[0]] = is_present[run_values] = True
    return np.flatnonzero(is_present).tolist()
