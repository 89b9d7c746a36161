"""The figures of a benchmark's training."""

from collections.abc import Iterator

from nnunetv2_msr.benchmark.results import BenchmarkResults, ModelResult
from nnunetv2_msr.images.slices import COLORS
from nnunetv2_msr.report.comparison import Comparison
from nnunetv2_msr.report.figures import CaptionedFigure, add_model_legend, create_axes


def _draw_curves(models: list[ModelResult], field_name: str, label: str, caption: str) -> CaptionedFigure:
    figure, axes = create_axes()
    lines = {}
    for index, model in enumerate(models):
        for fold in (fold for fold in model.folds.values() if fold.curve_minutes):
            style = {
                "color": COLORS[index % len(COLORS)],
                "linewidth": 1,
                "alpha": 0.7,
                "marker": "." * (len(fold.curve_minutes) < 3),
            }
            (lines[model.name],) = axes.plot(fold.curve_minutes, getattr(fold, field_name), **style)
    axes.set(xlabel="Minutes of training", ylabel=label)
    add_model_legend(figure, lines)
    return CaptionedFigure(figure, caption)


def draw_learning_curves(results: BenchmarkResults) -> Iterator[CaptionedFigure]:
    if any(fold.curve_minutes for fold in results.fold_results):
        models = results.trained_models
        yield _draw_curves(models, "curve_dice", "Dice", "Dice on a few validation patches, a line for each fold")
        yield _draw_curves(models, "curve_loss", "Loss", "Training loss, which trainers may define differently")


def draw_data_efficiency(results: BenchmarkResults, comparison: Comparison) -> Iterator[CaptionedFigure]:
    points: dict[str, list[tuple[float, float]]] = {}
    for model in results.models:
        if (scores := comparison.patient_scores.get(model.name)) is not None:
            points.setdefault(model.base_name, []).append((100 * model.fraction, scores["dice"].mean()))
    if not (points := {name: sorted(curve) for name, curve in points.items() if len(curve) > 1}):
        return
    figure, axes = create_axes()
    lines = [axes.plot(*zip(*curve, strict=True), marker="o")[0] for curve in points.values()]
    axes.set(xlabel="Fraction of the training patients, %", ylabel="Dice")
    add_model_legend(figure, dict(zip(points, lines, strict=True)))
    yield CaptionedFigure(figure, "Dice by the amount of training data")
