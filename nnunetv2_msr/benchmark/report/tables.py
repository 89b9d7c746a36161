"""The tables of a benchmark's folds, models and splits."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from nnunetv2_msr.benchmark.results import (
    ENSEMBLE_KEY,
    POSTPROCESSED_KEY,
    BenchmarkResults,
    ModelResult,
    compute_mean_dice,
)
from nnunetv2_msr.benchmark.variants import BUDGET_SETTINGS
from nnunetv2_msr.report.tables import Table, create_table


def create_fold_table(results: BenchmarkResults, comparison_key: str) -> Table:
    def compute_cell(scores: pd.DataFrame | None) -> float:
        return math.nan if scores is None or scores.empty else compute_mean_dice(scores)

    rows, is_test_set = [], comparison_key == "test"
    for model in results.models:
        if is_test_set:
            keys = [*(f"fold {fold}" for fold in results.splits), ENSEMBLE_KEY, POSTPROCESSED_KEY]
            rows.append({"model": model.name} | {key: compute_cell(model.test_scores.get(key)) for key in keys})
        elif (scores := model.cv_scores) is not None:
            dice = {f"fold {fold}": compute_cell(scores[scores["fold"] == fold]) for fold in results.splits}
            rows.append({"model": model.name, **dice, "standard_deviation": pd.Series(dice).std()})
    note = "Mean Dice of each single fold, and of their ensemble." if is_test_set else "Mean Dice on each fold's cases."
    note += " It covers all of the model's structures."
    return create_table(f"{comparison_key}_folds", "By fold", note, pd.DataFrame(rows))


def _join_distinct(values: Iterable[Any]) -> str | None:
    return "; ".join(dict.fromkeys(map(str, values))) or None


def _format_settings(settings: Mapping[str, Any]) -> str:
    """List the settings except the budget, which has its own column."""
    flattened = {name: value for name, value in settings.items() if name not in ("recipe", "network")}
    flattened |= settings.get("recipe", {}) | settings.get("network", {})
    return ", ".join(f"{name} {json.dumps(value)}" for name, value in flattened.items() if name not in BUDGET_SETTINGS)


def create_model_table(results: BenchmarkResults) -> Table:
    def create_row(model: ModelResult) -> dict[str, str | None]:
        folds = model.folds.values()
        return {
            "model": model.name,
            "budget": _join_distinct(fold.budget for fold in folds),
            "adopted_folds": ", ".join(str(index) for index, fold in model.folds.items() if fold.is_adopted) or None,
            "patch": _join_distinct("x".join(map(str, fold.patch_size)) for fold in folds),
            "batch": _join_distinct(fold.batch_size for fold in folds),
            "mirror_axes": _join_distinct(
                "unknown" if fold.mirror_axes is None else fold.mirror_axes for fold in folds
            ),
            "settings": _format_settings(model.settings) or None,
            "largest_component_of": "; ".join(model.postprocessing) or None,
            "source": model.directory_name or " + ".join(member.name for member in model.members),
        }

    note = (
        "Adopted folds were trained before the benchmark. Post-processing keeps only the largest component of the "
        "listed label values. The source is a model's directory in nnUNet_results, or an ensemble's members."
    )
    return create_table("models", "Models", note, pd.DataFrame(map(create_row, results.models)))


def create_split_table(results: BenchmarkResults) -> Table:
    def count_patients(cases: Iterable[str]) -> int:
        return len({results.training.patients[case] for case in cases})

    rows = [
        {
            "fold": fold,
            "training_cases": len(split.train),
            "training_patients": count_patients(split.train),
            "validation_cases": len(split.val),
            "validation_patients": count_patients(split.val),
        }
        for fold, split in results.splits.items()
    ]
    note = "The same for every model." + " No patient is on both sides of a fold." * (not results.has_leak)
    return create_table("splits", "Splits", note, pd.DataFrame(rows))
