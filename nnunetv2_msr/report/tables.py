"""A table of the report: unformatted data for CSV, and formatted cells for HTML and LaTeX."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

# Each column's heading and number format.
COLUMNS = {
    "name": ("Structure", ""),
    **{f"{name}_{unit}": (f"{name.upper()}, {unit}", ".2f") for name in ("hd95", "hd", "msd") for unit in ("mm", "px")},
    "nsd": ("NSD", ".3f"),
    "lesion_dice": ("Lesion-wise Dice", ".3f"),
    "false_lesions_per_case": ("False per case", ".2f"),
    "million_parameters": ("Parameters, M", ".1f"),
    "forward_gflops": ("GFLOPs a patch", ".1f"),
    "training_steps": ("Steps a fold", ",.0f"),
    "training_minutes": ("Training a fold, min", ".1f"),
    "training_gb": ("Training, GB", ".1f"),
    "seconds_per_case": ("Predicting a case, s", ".2f"),
    "prediction_gb": ("Predicting, GB", ".1f"),
    "difference": ("Difference", "+.4f"),
    "effect_size": ("Effect size r", "+.2f"),
    "p": ("p", ".2g"),
    "p_holm": ("p, Holm", ".2g"),
}
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"[": "{[}", "*": "{*}", "\n": " "}  # the first two would be options of a preceding line break
)
# What fits on an A4 page with margins of 2.5 cm, in a 10-point font.
LATEX_LINE_CHARACTERS, LATEX_PAGE_ROWS = 88, 48
COLUMN_GAP_CHARACTERS = 2.5


class Cell(NamedTuple):
    text: str
    is_best: bool = False


class Column(NamedTuple):
    heading: str
    cells: list[Cell]
    is_numeric: bool

    @property
    def width(self) -> float:
        return max(len(self.heading), *(len(cell.text) for cell in self.cells)) + COLUMN_GAP_CHARACTERS


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    note: str
    data: pd.DataFrame
    columns: Sequence[Column]
    label_count: int = 1  # the leading columns that identify a row

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def format_text(self, column_count: int) -> str:
        texts = {column.heading: [cell.text for cell in column.cells] for column in self.columns[:column_count]}
        return pd.DataFrame(texts).to_string(index=False)

    def _split_columns(self) -> Iterator[list[Column]]:
        """Yield runs of columns that fit a line, each after the columns of labels."""
        block = labels = list(self.columns[: self.label_count])
        for column in self.columns[self.label_count :]:
            if block is not labels and sum(one.width for one in (*block, column)) > LATEX_LINE_CHARACTERS:
                yield block
                block = labels
            block = [*block, column]
        yield block

    def format_latex(self) -> str:
        """Return one tabular for booktabs, or several if the table is too wide or too long for a page."""
        blocks = [
            _format_tabular(columns, slice(start, start + LATEX_PAGE_ROWS))
            for columns in self._split_columns()
            for start in range(0, len(self.data), LATEX_PAGE_ROWS)
        ]
        return f"% {' '.join(f'{self.title}. {self.note}'.split())}\n" + "\n\\par\\medskip\n".join(blocks) + "\n"


def _format_latex_row(cells: Iterable[Cell]) -> str:
    escaped = ((cell.text.translate(LATEX_ESCAPES), cell.is_best) for cell in cells)
    return " & ".join(f"\\textbf{{{text}}}" if is_best else text for text, is_best in escaped) + r" \\"


def _format_tabular(columns: Sequence[Column], rows: slice) -> str:
    alignments = "".join("r" if column.is_numeric else "l" for column in columns)
    lines = [
        f"\\noindent\\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _format_latex_row(Cell(column.heading) for column in columns),
        r"\midrule",
        *map(_format_latex_row, zip(*(column.cells[rows] for column in columns), strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _format_value(value: Any, number_format: str) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else format(value, number_format)
    return "-" if value is None else str(value)


def get_column_format(name: str) -> tuple[str, str]:
    return COLUMNS.get(name, (name[0].upper() + name[1:].replace("_", " "), ".3f"))


def create_column(data: pd.DataFrame, name: str, bounds: Sequence[str] = ()) -> Column:
    """Format the column `name` of `data`, with the interval that the columns `bounds` hold."""
    heading, number_format = get_column_format(name)
    texts, *bound_texts = (
        [_format_value(value, number_format) for value in data[one].tolist()] for one in (name, *bounds)
    )
    if bounds and data[bounds[0]].notna().any():
        heading += " (95% interval)"
        rows = zip(texts, *bound_texts, strict=True)
        texts = [text if low == "-" else f"{text} ({low} to {high})" for text, low, high in rows]
    return Column(heading, list(map(Cell, texts)), pd.api.types.is_numeric_dtype(data[name]))


def create_mean_column(
    heading: str,
    means: Sequence[float],
    deviations: Sequence[float],
    number_format: str,
    *,
    is_lower_better: bool,
    rival_count: int,
) -> Column:
    """Format each mean ± its deviation. Of each `rival_count` rows, the best is marked, with any that read the same."""
    cells = []
    for rows in itertools.batched(zip(means, deviations, strict=True), rival_count):
        known = [mean for mean, _ in rows if not math.isnan(mean)]
        best = format((min if is_lower_better else max)(known), number_format) if len(known) > 1 else None
        for mean, deviation in rows:
            text = _format_value(mean, number_format)
            cells.append(Cell(text if math.isnan(deviation) else f"{text} ± {deviation:{number_format}}", text == best))
    return Column(heading, cells, True)


def create_table(
    key: str,
    title: str,
    note: str,
    data: pd.DataFrame,
    *,
    intervals: Mapping[str, tuple[str, str]] | None = None,
    label_count: int = 1,
) -> Table:
    """Show every column of `data`. `intervals` maps a column to those of its bounds, which share its cells."""
    intervals = intervals or {}
    names = data.columns.drop([name for bounds in intervals.values() for name in bounds])
    columns = [create_column(data, name, intervals.get(name, ())) for name in names]
    return Table(key, title, note, data, columns, label_count)
