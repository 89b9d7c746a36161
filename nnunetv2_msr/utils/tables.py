"""CSV files that spreadsheets can open without running anything."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunetv2_msr.utils.files import replace_atomically

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_STARTS) or value.lstrip().startswith("=") else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    return value


def format_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """A missing number is an empty cell. Text that would start a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_format_cell, row) for row in (header, *rows))
    return text.getvalue().encode(errors="backslashreplace")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with replace_atomically(path) as file:
        file.write(format_csv(header, rows))
