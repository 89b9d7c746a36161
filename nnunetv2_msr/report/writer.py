"""Writes a report: one HTML page that needs no other file, its tables as CSV and LaTeX, and its figures."""

import base64
import io
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import pandas as pd

from nnunetv2_msr.evaluation.summary import apply_unit, write_frame
from nnunetv2_msr.report import figures, score_tables
from nnunetv2_msr.report.comparison import Comparison
from nnunetv2_msr.report.figures import CaptionedFigure
from nnunetv2_msr.report.methods import describe_scoring
from nnunetv2_msr.report.options import ReportOptions
from nnunetv2_msr.report.overlays import draw_overlays
from nnunetv2_msr.report.ownership import METHODS_FILE, PAGE_FILE, clear_directories
from nnunetv2_msr.report.significance import create_test_tables
from nnunetv2_msr.report.tables import Table
from nnunetv2_msr.utils.files import replace_atomically

log = logging.getLogger(__name__)
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "savefig.dpi": 200,  # of the scans
    "svg.fonttype": "none",  # text stays text, for editing
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # a viewer without the first has the second, of the same width
}


class Gallery(NamedTuple):
    kind: str  # a part of its files' names
    title: str
    figures: Iterable[CaptionedFigure]  # drawn only when they are saved, one at a time


class Section(NamedTuple):
    key: str
    title: str
    note: str
    tables: Sequence[Table]
    galleries: Sequence[Gallery]


class Notice(NamedTuple):
    """A paragraph at the top of the page."""

    key: str
    text: str
    is_warning: bool
    items: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    """The content of a report.

    Attributes:
        title: The heading of the page.
        comparisons: Each becomes a section.
        options: What is tested and shown.
        methods: The first sentences of the methods paragraph: what was compared, and on which cases.
        notices: Paragraphs for the top of the page.
        further_sections: One with a comparison's key extends that section, and any other follows them.
        definitions: Further terms to explain at the end.
        case_lists: The names of cases by heading.
    """

    title: str
    comparisons: Sequence[Comparison]
    options: ReportOptions
    methods: Sequence[str]
    notices: Sequence[Notice] = ()
    further_sections: Sequence[Section] = ()
    definitions: Mapping[str, str] = field(default_factory=dict)
    case_lists: Mapping[str, Iterable[str]] = field(default_factory=dict)


class SavedFigure(NamedTuple):
    caption: str
    stem: str
    uri: str


def _create_section(comparison: Comparison, report: Report) -> Section:
    further = [section for section in report.further_sections if section.key == comparison.key]
    tables = [
        *score_tables.create_main_tables(comparison),
        score_tables.create_ranking_table(comparison),
        *([score_tables.create_paper_table(comparison)] if report.options.paper_scoring else []),
        *create_test_tables(comparison, report.options.baseline),
        *([score_tables.create_group_table(comparison)] if comparison.groups else []),
        *score_tables.create_structure_tables(comparison),
        *(table for section in further for table in section.tables),
    ]
    galleries = [
        Gallery("cases", "Side by side", draw_overlays(comparison)),
        Gallery("boxes", "Distributions", figures.draw_box_plots(comparison)),
        Gallery("groups", "Subgroups", figures.draw_group_plots(comparison)),
        *(gallery for section in further for gallery in section.galleries),
        Gallery("volumes", "Volumes (Bland-Altman)", figures.draw_bland_altman_plots(comparison)),
    ]
    note = f"{comparison.describe_cases()}. {comparison.note}"
    return Section(comparison.key, comparison.title, note, tables, galleries)


def _write_file(file: Path, content: str | bytes) -> Path:
    with replace_atomically(file) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    return file


def _write_tables(sections: Iterable[Section], comparisons: Iterable[Comparison], directory: Path) -> None:
    for table in (table for section in sections for table in section.tables):
        write_frame(table.data, directory / f"{table.key}.csv")
        _write_file(directory / f"{table.key}.tex", table.format_latex())
    for comparison in comparisons:
        scores = pd.concat({entry.name: entry.scores for entry in comparison.ranked_entries}, names=["model"])
        scores = apply_unit(scores.reset_index(level=0), comparison.distance_unit)
        write_frame(scores, directory / f"{comparison.key}_cases.csv")


def _save_figure(captioned: CaptionedFigure, directory: Path, stem: str) -> SavedFigure:
    figure, contents = captioned.figure, dict[str, bytes]()
    for extension in ("svg", "pdf"):
        figure.savefig(buffer := io.BytesIO(), format=extension)
        figure.set_layout_engine(None)  # the first layout holds for both
        _write_file(directory / f"{stem}.{extension}", contents.setdefault(extension, buffer.getvalue()))
    return SavedFigure(
        captioned.caption, stem, f"data:image/svg+xml;base64,{base64.b64encode(contents['svg']).decode()}"
    )


def _save_galleries(section: Section, directory: Path) -> list[tuple[Gallery, list[SavedFigure]]]:
    with matplotlib.style.context(["default", STYLE]):  # nnU-Net's logger, for one, enlarges the process's fonts
        return [
            (gallery, saved)
            for gallery in section.galleries
            if (
                saved := [
                    _save_figure(figure, directory, f"{section.key}_{gallery.kind}_{number}")
                    for number, figure in enumerate(gallery.figures, 1)
                ]
            )
        ]


def save_report(report: Report, output_directory: Path) -> str:
    """Write report.html, methods.txt, tables/ and figures/ in place of earlier ones. Return a text for the console."""
    log.info("Writing the report.")
    sections = [_create_section(comparison, report) for comparison in report.comparisons]
    sections += [one for one in report.further_sections if one.key not in {section.key for section in sections}]
    sections = [section._replace(tables=[table for table in section.tables if len(table.data)]) for section in sections]
    caveats = list(dict.fromkeys(caveat for one in report.comparisons for caveat in one.list_caveats()))
    notices = [*report.notices, *[Notice("caveats", "Not every tool has every mask.", True, caveats)] * bool(caveats)]
    methods = " ".join([*report.methods, *describe_scoring(report.comparisons, report.options)])
    clear_directories(output_directory)
    _write_file(output_directory / METHODS_FILE, methods + "\n")  # first, because it identifies an interrupted report
    _write_tables(sections, report.comparisons, output_directory / "tables")
    loader = jinja2.PackageLoader("nnunetv2_msr.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.get_template("report.html").render(
        report=report,
        notices=notices,
        sections=[(section, _save_galleries(section, output_directory / "figures")) for section in sections],
        methods=methods,
        generator=f"nnunetv2_msr {version('nnunetv2_msr')} on {date.today().isoformat()}",
    )
    _write_file(output_directory / PAGE_FILE, page)
    rankings = [f"{one.title}\n{score_tables.create_ranking_table(one).format_text(4)}\n" for one in report.comparisons]
    budgets = [notice.text for notice in report.notices if notice.key == "budget"]
    return "\n".join(["", *rankings, *caveats, *budgets, f"Report: {output_directory / PAGE_FILE}"])
