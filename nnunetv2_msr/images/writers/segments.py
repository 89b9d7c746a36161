"""A model's structures as named and colored segments."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunetv2_msr.images.masks.labels import get_label_names, get_structures
from nnunetv2_msr.images.masks.numbering import Numbering
from nnunetv2_msr.images.slices import get_label_colors

Color = tuple[int, ...]  # red, green and blue, from 0 to 255
UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")  # control characters, surrogates and line breaks


@dataclass(frozen=True)
class Segment:
    name: str  # one line of text
    values: tuple[int, ...]  # consecutive label values; a region has several
    stored_value: int  # in a label map that holds this segment; unique among the segments
    color: Color


def to_single_line(text: str) -> str:
    return "".join(" " if unicodedata.category(one) in UNPRINTABLE_CATEGORIES else one for one in text).strip()


def get_color(value: int) -> Color:
    """Return the color that the consecutive label `value` has in overlays."""
    return tuple(round(255 * channel) for channel in get_label_colors(np.array(value))[:3].tolist())


def create_unique_names(names: Sequence[str], max_bytes: int | None = None) -> list[str]:
    """Truncate `names` to `max_bytes` of UTF-8, and append a number to each that is empty or repeats another."""
    unique_names: dict[str, None] = {}
    for name in names:
        candidate, number = name.encode()[:max_bytes].decode(errors="ignore").strip(), 1
        while not candidate or candidate in unique_names or (candidate != name and candidate in names):
            suffix = f"_{(number := number + 1)}"
            candidate = name.encode()[: max_bytes and max_bytes - len(suffix)].decode(errors="ignore") + suffix
        unique_names[candidate] = None
    return list(unique_names)


def create_segments(labels: Mapping[str, Any], source_values: Numbering | None) -> list[Segment]:
    """Return a segment for each structure or region in the "labels" of a dataset.json."""
    structures = get_structures(labels)
    own_values = {name: value for value, name in get_label_names(labels).items() if value}
    last_value = max(own_values.values(), default=0)
    last_stored_value = max(source_values or [last_value])
    segments, unique_names = [], create_unique_names([to_single_line(name) for name in structures])
    for unique_name, (name, values) in zip(unique_names, structures.items(), strict=True):
        if value := own_values.get(name):
            stored_value = source_values[value] if source_values else value
        else:  # smaller structures cover this region
            value, stored_value = last_value, last_stored_value = last_value + 1, last_stored_value + 1
        segments.append(Segment(unique_name, values, stored_value, get_color(value)))
    return segments
