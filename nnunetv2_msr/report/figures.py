"""The plots of a comparison's scores."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunetv2_msr.evaluation.statistics import MIN_PATIENTS
from nnunetv2_msr.evaluation.summary import compute_patient_means
from nnunetv2_msr.images.slices import COLORS
from nnunetv2_msr.report.comparison import MAIN_METRICS, Comparison

FIGURE_WIDTH_INCHES, MIN_PLOT_INCHES = 4.8, 2.6
CHARACTER_INCHES, LEGEND_KEY_INCHES, LEGEND_ROW_INCHES = 0.08, 0.6, 0.2
MAX_STRUCTURE_PLOTS = 14
AGREEMENT_LIMIT = 1.96  # in standard deviations


class CaptionedFigure(NamedTuple):
    figure: Figure
    caption: str


def create_axes(height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height), layout="constrained")
    return figure, figure.subplots()


def _estimate_inches(texts: Collection[str]) -> float:
    return CHARACTER_INCHES * max(map(len, texts), default=0)


def add_model_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend above the axes, and enlarge `figure` to hold its names."""
    column_inches = LEGEND_KEY_INCHES + _estimate_inches(handles)
    column_count = 2 if 2 * column_inches <= FIGURE_WIDTH_INCHES else 1
    height = figure.get_figheight() + LEGEND_ROW_INCHES * math.ceil(len(handles) / column_count)
    figure.set_size_inches(max(FIGURE_WIDTH_INCHES, column_inches), height)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=column_count, frameon=False)


def _draw_box_plot(values: Mapping[str, pd.Series], label: str, caption: str) -> CaptionedFigure:
    figure, axes = create_axes(0.8 + 0.35 * len(values))
    figure.set_figwidth(max(FIGURE_WIDTH_INCHES, MIN_PLOT_INCHES + _estimate_inches(values)))
    columns = [column.dropna() for column in values.values()]
    axes.boxplot(columns, orientation="horizontal", tick_labels=list(values), widths=0.55, flierprops={"markersize": 3})
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", alpha=0.3)
    return CaptionedFigure(figure, caption)


def draw_box_plots(comparison: Comparison) -> Iterator[CaptionedFigure]:
    for metric, name in MAIN_METRICS.items():
        values = {model: scores[metric] for model, scores in comparison.patient_scores.items()}
        yield _draw_box_plot(values, comparison.get_metric_label(metric), f"{name} of each patient")
    by_structure = comparison.structure_scores if len(comparison.structures) > 1 else {}
    means = pd.Series({name: next(iter(scores.values()))["dice"].mean() for name, scores in by_structure.items()})
    for name in means.dropna().sort_values().index[:MAX_STRUCTURE_PLOTS]:  # worst first
        values = {model: scores["dice"] for model, scores in by_structure[name].items()}
        yield _draw_box_plot(values, "Dice", f"{name}: Dice of each patient")


def draw_group_plots(comparison: Comparison) -> Iterator[CaptionedFigure]:
    for heading, groups in comparison.group_scores.items():
        values = {
            f"{group}: {model}": compute_patient_means(scores)["dice"]
            for group, by_model in groups.items()
            for model, scores in by_model.items()
        }
        yield _draw_box_plot(values, "Dice", f"Dice of each patient, by {heading}")


def _draw_bland_altman(name: str, scores_by_model: Mapping[str, pd.DataFrame], models: list[str]) -> CaptionedFigure:
    figure, axes = create_axes()
    points, summaries = [], []
    for model, scores in scores_by_model.items():
        color, differences = COLORS[models.index(model) % len(COLORS)], scores["predicted_ml"] - scores["reference_ml"]
        points.append(axes.scatter(scores["reference_ml"] + differences / 2, differences, 9, color=color, alpha=0.6))
        bias, margin = differences.mean(), AGREEMENT_LIMIT * differences.std()
        axes.axhline(bias, color=color, linewidth=0.8)
        summaries.append(f"{model}: bias {bias:+.3g} mL")
        if scores["patient"].nunique() >= MIN_PATIENTS:
            for limit in (bias - margin, bias + margin):
                axes.axhline(limit, color=color, linestyle="--", linewidth=0.8)
            summaries[-1] += f", limits of agreement {bias - margin:+.3g} to {bias + margin:+.3g} mL"
    axes.set(xlabel="Mean of both volumes, mL", ylabel="Predicted minus reference, mL")
    axes.locator_params(nbins=5)
    add_model_legend(figure, dict(zip(scores_by_model, points, strict=True)))
    return CaptionedFigure(figure, f"{name}. {'; '.join(summaries)}")


def draw_bland_altman_plots(comparison: Comparison) -> Iterator[CaptionedFigure]:
    """Draw one plot per structure, because bias and variance grow with a structure's size."""
    entries = [entry for entry in comparison.ranked_entries if not entry.is_ablation]
    by_structure: dict[str, dict[str, pd.DataFrame]] = {}
    for entry in entries:
        measured = entry.scores[entry.scores["outcome"] != "absent"].dropna(subset="reference_ml")
        for name, rows in measured.groupby("name", sort=False):
            by_structure.setdefault(name, {})[entry.name] = rows
    models = [entry.name for entry in entries]
    return (_draw_bland_altman(name, scores_by_model, models) for name, scores_by_model in by_structure.items())
