"""Converts a benchmark's results to the comparisons of a report."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.results import POSTPROCESSED_KEY, BenchmarkResults, CaseSet, ModelResult
from nnunetv2_msr.evaluation.mask_pairs import MaskPair, open_pair
from nnunetv2_msr.evaluation.pairing import SourcePair
from nnunetv2_msr.images.cases import open_case
from nnunetv2_msr.images.masks.labels import get_channel_names
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.report.comparison import CaseImage, Comparison, Entry

TITLES = {"cv": "Cross-validation", "test": "Test set"}
NOTES = {
    "cv": "Each case is predicted by the fold that held it out, without post-processing.",
    "test": "Each model is the ensemble of its folds, with the post-processing that its cross-validation chose.",
}


def _average_folds(model: ModelResult, field_name: str) -> list[float]:
    """Return the mean of a field of FoldResult for each trained model, or NaN if no fold recorded it."""
    recorded = [
        [value for fold in member.folds.values() if (value := getattr(fold, field_name)) is not None]
        for member in model.trained_models
    ]
    return [float(np.mean(values)) if values else math.nan for values in recorded]


def _compute_costs(model: ModelResult, key: str) -> dict[str, float]:
    costs = {
        "million_parameters": sum(_average_folds(model, "parameters")) / 1e6,
        "forward_gflops": math.nan if model.members else _average_folds(model, "forward_gflops")[0],
        "training_steps": sum(_average_folds(model, "steps")),
        "training_minutes": sum(_average_folds(model, "training_minutes")),
    }
    if key == "test":
        return costs | {
            "seconds_per_case": sum(member.prediction_costs["seconds_per_case"] for member in model.trained_models),
            "prediction_gb": max(member.prediction_costs["gb"] or math.nan for member in model.trained_models),
        }
    return costs | {
        "training_gb": float(np.max(_average_folds(model, "training_gb"))),
        "seconds_per_case": sum(_average_folds(model, "seconds_per_case")),
    }


def _open_pair(case_set: CaseSet, mask_directory: Path, case: str) -> MaskPair:
    return open_pair(case, SourcePair(case_set.labels[case], find_masks_by_case(mask_directory)[case]), any_origin=True)


def _open_image(case_set: CaseSet, channel_names: list[str], case: str) -> CaseImage:
    return open_case(case_set.cases[case], channel_names), channel_names


def _get_masks(model: ModelResult, key: str) -> tuple[Path | None, pd.DataFrame]:
    if key == "test":
        return model.test_mask_directory, model.test_scores.get(POSTPROCESSED_KEY)
    return model.cv_mask_directory, model.cv_scores


def create_comparisons(results: BenchmarkResults, inputs: ReportInputs) -> list[Comparison]:
    """Compare the complete models and the outside masks, out of fold and on the test set. An empty one is omitted."""
    comparisons = []
    for key, case_set in (("cv", results.training), ("test", results.test)):
        if case_set is None:
            continue
        matching, entries = case_set.get_matching(results.dataset_json["labels"]), []
        for model in results.models:
            directory, scores = _get_masks(model, key)
            if directory:
                opener, costs = partial(_open_pair, case_set, directory), _compute_costs(model, key)
                entries.append(
                    Entry(model.name, scores, matching, opener, costs, bool(model.members), model.fraction < 1)
                )
        notes = [NOTES[key]] * bool(entries)
        if outside := inputs.outside_entries.get(key, ()):
            names = ", ".join(entry.name for entry in outside)
            notes.append(
                f"The masks of {names} were supplied, and whether these cases trained their tool is not known."
            )
        if entries := [*entries, *outside]:
            open_image = partial(_open_image, case_set, get_channel_names(results.dataset_json))
            unit, groups = case_set.distance_unit, inputs.groups.get(key, {})
            comparisons.append(Comparison(key, TITLES[key], " ".join(notes), entries, unit, open_image, groups))
    return comparisons
