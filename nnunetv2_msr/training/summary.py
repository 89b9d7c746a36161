"""Writes a fold's summary.json in nnU-Net's format, with one pass over each mask instead of one per label."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.evaluation.evaluate_predictions import save_summary_json

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.evaluation.overlaps import Overlaps, count_overlaps
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.runtime.threads import map_in_threads
from nnunetv2_msr.utils.files import stage_files

SUMMARY_FILE = "summary.json"


def _compute_metrics(overlaps: Overlaps) -> dict[str, np.ndarray]:
    true_positives, predicted, reference, voxel_count = overlaps
    union = predicted + reference - true_positives
    with np.errstate(invalid="ignore"):
        ratios = {"Dice": overlaps.dice, "IoU": true_positives / union}
    counts = {
        "FP": predicted - true_positives,
        "TP": true_positives,
        "FN": reference - true_positives,
        "TN": voxel_count - union,
    }
    return ratios | counts | {"n_pred": predicted, "n_ref": reference}


def write_summary(
    context: ModelContext,
    reference_directory: Path,
    prediction_directory: Path,
    cases: Sequence[str],
    thread_count: int,
) -> dict[str, Any]:
    """Score the masks of `cases` against their references, and write and return the summary."""
    labels, reader = context.labels, context.plans.image_reader_writer_class
    names = sorted(case + context.dataset["file_ending"] for case in cases)

    def read_mask(file: Path) -> np.ndarray:
        with reading(str(file)):
            return reader().read_seg(str(file))[0]

    def score_case(name: str) -> dict[str, np.ndarray]:
        reference, predicted = read_mask(reference_directory / name), read_mask(prediction_directory / name)
        if reference.shape != predicted.shape:
            raise UserError(
                f"{reference_directory / name} has another shape than its image: {reference.shape[1:]} instead of "
                f"{predicted.shape[1:]}. Correct it, and preprocess again."
            )
        return _compute_metrics(count_overlaps(reference, predicted, context.foreground_labels, labels.ignore_label))

    def group_by_class(metrics: dict[str, np.ndarray]) -> dict[Any, dict[str, float]]:
        return {
            label_or_region: {key: row[index].item() for key, row in metrics.items()}
            for index, label_or_region in enumerate(context.foreground_labels)
        }

    median_voxel_count = math.prod(context.plans.original_median_shape_after_transp)
    scores = list(map_in_threads(score_case, names, thread_count, lambda _: median_voxel_count))
    means = {key: np.ma.masked_invalid([case[key] for case in scores]).mean(axis=0).filled(np.nan) for key in scores[0]}
    summary = {
        "metric_per_case": [
            {
                "reference_file": str(reference_directory / name),
                "prediction_file": str(prediction_directory / name),
                "metrics": group_by_class(case),
            }
            for name, case in zip(names, scores, strict=True)
        ],
        "mean": group_by_class(means),
        "foreground_mean": {key: row.mean().item() for key, row in means.items()},
    }
    with stage_files(prediction_directory, last=SUMMARY_FILE) as staging_directory:
        save_summary_json(summary, str(staging_directory / SUMMARY_FILE))
    return summary
