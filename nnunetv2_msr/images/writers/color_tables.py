"""The names and colors of a mask's label values, for 3D Slicer and ITK-SNAP."""

import re
from collections.abc import Mapping
from typing import Any

from nnunetv2_msr.images.masks.labels import get_label_names
from nnunetv2_msr.images.masks.numbering import Numbering
from nnunetv2_msr.images.writers.segments import Color, get_color, to_single_line


def _list_entries(labels: Mapping[str, Any], source_values: Numbering | None) -> list[tuple[int, str, Color]]:
    return sorted(
        (source_values[value] if source_values else value, to_single_line(name) or "unnamed", get_color(value))
        for value, name in get_label_names(labels).items()
        if value
    )


def format_slicer_table(labels: Mapping[str, Any], source_values: Numbering | None) -> bytes:
    """Whitespace separates the columns, so it becomes an underscore in a name."""
    lines = ["# value name red green blue alpha", "0 background 0 0 0 0"]
    for value, name, (red, green, blue) in _list_entries(labels, source_values):
        lines.append(f"{value} {re.sub(r'\s', '_', name)} {red} {green} {blue} 255")
    return "\n".join([*lines, ""]).encode()


def format_itksnap_table(labels: Mapping[str, Any], source_values: Numbering | None) -> bytes:
    """A double quote ends a name, so it becomes a single one."""
    lines = [
        "# ITK-SnAP Label Description File",
        "# value red green blue alpha is_visible is_mesh_visible name",
        '0 0 0 0 0 0 0 "background"',
    ]
    for value, name, (red, green, blue) in _list_entries(labels, source_values):
        lines.append(f'{value} {red} {green} {blue} 1 1 1 "{name.replace('"', "'")}"')
    return "\n".join([*lines, ""]).encode()
