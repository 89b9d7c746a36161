"""Label names from a JSON file, a table, or ITK-SNAP's label descriptions."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.labels import MAX_LABEL
from nnunetv2_msr.images.masks.names import BACKGROUND, normalize_name
from nnunetv2_msr.utils.files import read_json

MAX_FILE_BYTES = 2**24
# Normalized column names, the most specific first.
VALUE_COLUMNS = ("labelvalue", "pixelvalue", "value", "labelid", "classid", "label", "id", "index", "idx", "class")
NAME_COLUMNS = ("labelname", "classname", "structurename", "name", "structure", "organ", "label", "class")
BACKGROUND_NAMES = (BACKGROUND, "bg", "clearlabel", "unlabeled", "unlabelled", "unknown", "none")
INTEGER = re.compile(r"[+-]?\d+(?:[.,]0*)?")
NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d*)?")
SNAP_ROW = re.compile(r'^\s*(\d+)(?:\s+[\d.]+){6}\s+"(.*)"\s*$', re.MULTILINE)

Row = Sequence[str]


def _is_integer(text: str) -> bool:
    return bool(INTEGER.fullmatch(text))


def _is_header(row: Row) -> bool:
    return sum(normalize_name(cell) in (*VALUE_COLUMNS, *NAME_COLUMNS) for cell in row) > 1


def _choose_column(candidates: Sequence[int], header: Row, known_names: Sequence[str]) -> int | None:
    titles = {normalize_name(header[index]): index for index in candidates if index < len(header)}
    if len(candidates) == 1:
        return candidates[0]
    return next((titles[name] for name in known_names if name in titles), None)


def _select_columns(rows: Sequence[Row], file: Path) -> list[tuple[str, str]]:
    """Return each row's value and name. Rows above the first one with both are titles and the header."""
    rows = [row for row in ([cell.strip() for cell in row] for row in rows) if any(row)]
    rows = [row for row in rows if not row[0].startswith("#") or row[0] == "#"]
    start = next((i for i, row in enumerate(rows) if any(map(_is_integer, row)) and sum(map(bool, row)) > 1), None)
    if start is None:
        raise UserError(f"{file} has no row with a label value and a name, such as 1,liver.")
    header, body = (
        rows[start - 1] if start else [],
        [row for row in rows[start:] if not start or row != rows[start - 1]],
    )
    # A row between the header and the first valid row is a label, not a title.
    titles = next((i for i, row in enumerate(rows[:start]) if _is_header(row)), start)
    incomplete = [row for row in rows[:start] if NUMBER.fullmatch(row[0]) or NUMBER.fullmatch(row[-1])]
    if incomplete := incomplete + [row for row in rows[titles + 1 : start] if not _is_header(row)]:
        raise UserError(f"In {file}, the row {', '.join(incomplete[0])!r} lacks an integer label value or a name.")
    filled = [index for index, cell in enumerate(body[0]) if cell]
    integers = [index for index in filled if _is_integer(body[0][index])]
    # A column without a title, beside columns with one, is a data frame's row index.
    titled = [index for index in integers if index < len(header) and header[index]]
    value_column = _choose_column(titled or integers, header, VALUE_COLUMNS)
    name_column = _choose_column([index for index in filled if index not in integers], header, NAME_COLUMNS)
    if value_column is None or name_column is None:
        raise UserError(f"In {file}, the columns are ambiguous. Give two of them the titles value and name.")
    for row in body:
        if len(row) <= max(value_column, name_column) or not (row[name_column] and _is_integer(row[value_column])):
            raise UserError(f"In {file}, the row {', '.join(row)!r} lacks an integer label value or a name.")
        if any(row[max(len(header), filled[-1] + 1) :]):
            raise UserError(f"In {file}, the row {', '.join(row)!r} has more cells than the first. Quote the name.")
    return [(row[value_column], row[name_column]) for row in body]


def _parse_table(text: str, file: Path) -> list[tuple[str, str]]:
    if pairs := SNAP_ROW.findall(text):
        return pairs

    def split_rows(delimiter: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))

    def count_label_rows(rows: Iterable[Row]) -> int:
        return sum(len(row) > 1 and any(_is_integer(cell.strip()) for cell in row) for row in rows)

    try:
        tables = [split_rows(delimiter) for delimiter in "\t;,|=:"]
    except csv.Error as error:
        raise UserError(f"{file} is not a table: {error}.") from None
    rows = max(tables, key=count_label_rows)
    return _select_columns(
        rows if count_label_rows(rows) else [line.split(None, 1) for line in text.splitlines()], file
    )


def _parse_json(content: Any, file: Path) -> list[tuple[str, str]]:
    if isinstance(content, dict):
        nested = [value for value in content.values() if isinstance(value, dict | list)]
        if keys := [key for key in ("labels", "classes", "categories") if content.get(key) in nested]:
            return _parse_json(content[keys[0]], file)
        if len(content) == len(nested) == 1 and not _is_integer(next(iter(content))):
            return _parse_json(nested[0], file)
        if not nested:
            pairs = [(key.strip(), str(value or 0).strip()) for key, value in content.items()]
            for candidate in (pairs, [pair[::-1] for pair in pairs]):
                if all(_is_integer(value) and name and not _is_integer(name) for value, name in candidate):
                    return candidate
    elif isinstance(content, list) and content:
        if all(isinstance(item, dict) for item in content):
            keys = list(content[0])
            return _select_columns([keys, *([str(item.get(key, "")) for key in keys] for item in content)], file)
        if all(isinstance(item, str) for item in content) and normalize_name(content[0]) in BACKGROUND_NAMES:
            return [(str(value), name) for value, name in enumerate(content)]
    raise UserError(f'{file} must give each label one integer value and one name, as in {{"1": "liver"}}.')


def read_label_names(file: Path) -> dict[int, str]:
    """Return the name of each value. Background values have the name "background"."""
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is not a file of label names of at most {MAX_FILE_BYTES // 2**20} MiB.")
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as JSON or as CSV UTF-8.") from None
    is_json = file.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    names: dict[int, str] = {}
    for value_text, name in _parse_json(read_json(file), file) if is_json else _parse_table(text, file):
        name = " ".join(name.replace("\0", " ").split())
        value, key = int(re.split("[.,]", value_text)[0]), normalize_name(name)
        if key == BACKGROUND or (value == 0 and key in BACKGROUND_NAMES):
            name = BACKGROUND
        elif not 0 < value <= MAX_LABEL:
            raise UserError(f"In {file}, {name} has the value {value}. 0 is background; labels are 1 to {MAX_LABEL}.")
        if names.setdefault(value, name) != name:
            raise UserError(f"In {file}, the value {value} has two names: {names[value]} and {name}.")
    foreground = [name for name in names.values() if name != BACKGROUND]
    if not foreground or len(set(foreground)) < len(foreground):
        raise UserError(f"{file} must list at least one label, and each name once.")
    return names
