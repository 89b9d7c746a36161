"""Converts scores to tables: per case, and averaged per structure."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from msgspec.structs import asdict

from nnunetv2_msr.evaluation.scoring import Score
from nnunetv2_msr.utils.tables import write_csv

METRIC_COLUMNS = ["dice", "hd95_mm", "nsd", "hd_mm", "msd_mm"]
DETECTION_COLUMNS = ["precision", "recall", "lesion_dice"]
LESION_COUNTS = ["reference_lesions", "detected_lesions", "false_lesions"]
OUTCOMES = ["found", "missed", "invented", "absent"]


def create_score_frame(scores: Sequence[Score]) -> pd.DataFrame:
    frame = pd.DataFrame(
        {"case": case, "label": label, "name": name, **asdict(metrics), **(paper._asdict() if paper else {})}
        for case, label, name, metrics, _, _, paper in scores
    )
    frame.insert(frame.columns.get_loc("outcome") + 1, "nsd_tolerance_mm", [score.tolerance_mm for score in scores])
    return frame


def compute_patient_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Average over each patient's cases and structures, except structures that are absent from both masks."""
    return scores.groupby("patient")[METRIC_COLUMNS].mean()


def summarize_structures(frame: pd.DataFrame) -> pd.DataFrame:
    """Average each structure over the cases in which either mask has it, and count its outcomes."""
    counts = {outcome: frame["outcome"] == outcome for outcome in OUTCOMES}
    aggregations = dict.fromkeys(METRIC_COLUMNS, "mean") | dict.fromkeys(OUTCOMES, "sum")
    aggregations |= dict.fromkeys(DETECTION_COLUMNS, "mean") | dict.fromkeys(LESION_COUNTS, "sum")
    return frame.assign(**counts).groupby(["label", "name"], sort=False).agg(aggregations).reset_index()


def apply_unit(frame: pd.DataFrame, distance_unit: str) -> pd.DataFrame:
    """Rename the distance columns after `distance_unit`, for output."""
    return frame.rename(columns=lambda column: re.sub("_mm$", f"_{distance_unit}", column))


def write_frame(frame: pd.DataFrame, file: Path) -> None:
    write_csv(file, list(frame.columns), frame.astype(object).itertuples(index=False))


def write_tables(scores: Sequence[Score], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    frame, unit = create_score_frame(scores), scores[0].distance_unit
    write_frame(apply_unit(frame, unit), output_directory / "metrics.csv")
    write_frame(apply_unit(summarize_structures(frame), unit), output_directory / "summary.csv")


def format_summary(scores: Sequence[Score]) -> str:
    table, unit = summarize_structures(create_score_frame(scores)), scores[0].distance_unit
    means = ", ".join(f"{name} {value:.4g}" for name, value in apply_unit(table[METRIC_COLUMNS], unit).mean().items())
    table = apply_unit(table.drop(columns=[*DETECTION_COLUMNS, *LESION_COUNTS]), unit)
    return (
        f"{table.to_string(index=False, float_format='{:.3f}'.format, na_rep='-')}\n\nMean of the structures: {means}"
    )
