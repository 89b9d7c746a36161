"""Renders review.html, which shows an output directory's cases worst first."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from nnunetv2_msr.images.masks.labels import get_label_names, get_structures
from nnunetv2_msr.images.slices import get_label_colors
from nnunetv2_msr.inference.directory.records import CaseResult, RecordStore

MAX_PREVIEW_COUNT = 500  # about 20 MB
MAX_LISTED_STRUCTURES = 8


@dataclass(frozen=True)
class _Structure:
    name: str
    score: float
    size: str
    color: str


@dataclass(frozen=True)
class _ScoredCase:
    result: CaseResult
    preview: str | None  # a JPEG in Base64
    structures: Sequence[_Structure]  # the lowest scores


def _format_size(result: CaseResult, name: str) -> str:
    for sizes, unit in ((result.volumes_ml, "mL"), (result.areas_mm2, "mm²"), (result.pixel_counts, "px")):
        if name in sizes:
            return f"{sizes[name]:,.0f} {unit}" if sizes[name] >= 100 else f"{sizes[name]:.3g} {unit}"
    return ""


def _select_colors(structures: Mapping[str, Sequence[int]], names: Mapping[int, str]) -> dict[str, str]:
    values = {name: value for value, name in names.items() if value}
    colors = {name: get_label_colors(np.array(values.get(name, labels[-1]))) for name, labels in structures.items()}
    return {name: "#" + np.rint(255 * color[:3]).astype(np.uint8).tobytes().hex() for name, color in colors.items()}


def render_review(results: Sequence[CaseResult], records: RecordStore, labels: Mapping[str, object]) -> bytes:
    """Return the page. `labels` is the "labels" of the model's dataset.json."""
    import jinja2  # not needed before the end of a run

    colors, cases = _select_colors(get_structures(labels), get_label_names(labels)), []
    scored = [result for result in results if result.quality_score is not None]
    for index, result in enumerate(sorted(scored, key=lambda result: result.quality_score or 0)):
        preview = None
        if index < MAX_PREVIEW_COUNT or (result.flags and index < 2 * MAX_PREVIEW_COUNT):
            with suppress(FileNotFoundError):
                preview = base64.b64encode(records.get_preview_file(result.case).read_bytes()).decode()
        lowest = sorted(result.structure_scores.items(), key=lambda item: item[1])[:MAX_LISTED_STRUCTURES]
        structures = [
            _Structure(name, score, _format_size(result, name), colors.get(name, "")) for name, score in lowest
        ]
        cases.append(_ScoredCase(result, preview, structures))
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.get_template("review.html").render(
        cases=cases,
        failed=[result for result in results if result.status == "failed"],
        unscored=[result for result in results if result.status != "failed" and result.quality_score is None],
        flag_counts=Counter(flag for result in scored for flag in result.flags).most_common(),
        flagged_count=sum(bool(result.flags) for result in scored),
        uncalibrated_count=sum(not result.is_calibrated for result in scored),
    )
    return page.encode(errors="backslashreplace")
