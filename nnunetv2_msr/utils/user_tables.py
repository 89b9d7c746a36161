"""Reads the CSV files that users write in a spreadsheet."""

import csv
import io
import json
from pathlib import Path

from nnunetv2_msr.errors import UserError


def read_user_table(file: Path) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, which have its length. The header is the first row with two or more cells."""
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        tables = [
            list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
            for delimiter in "\t;,"
        ]
    except (UnicodeError, csv.Error):
        raise UserError(f"{file} is not a table in UTF-8. Save it as CSV UTF-8.") from None
    table = max(tables, key=lambda rows: sum(len(row) > 1 for row in rows))
    rows = [cells for row in table if any(cells := [" ".join(cell.split()) for cell in row])]
    start = next((index for index, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    if len(rows) < start + 2:
        raise UserError(f"{file} needs a header of two or more columns and a row, separated by , or ; or tabs.")
    header, *rows = rows[start:]
    columns = [index for index, name in enumerate(header) if name]
    if len({header[index].casefold() for index in columns}) < len(columns):
        raise UserError(f"In {file}, two columns have one name. The header is: {', '.join(header)}.")
    for row in rows:
        if any(cell for index, cell in enumerate(row) if index and index not in columns):  # the first may number rows
            raise UserError(f"In {file}, a cell of this row has no heading: {', '.join(row)}.")
    padded = [row + [""] * len(header) for row in rows if row != header]
    return [header[index] for index in columns], [[row[index] for index in columns] for row in padded]
