"""The tables of a comparison's scores."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from nnunetv2_msr.evaluation.statistics import MIN_PATIENTS, compute_score_interval
from nnunetv2_msr.evaluation.summary import LESION_COUNTS, apply_unit, compute_patient_means, summarize_structures
from nnunetv2_msr.report.comparison import MAIN_METRICS, Comparison
from nnunetv2_msr.report.tables import Table, create_column, create_mean_column, create_table, get_column_format

ERROR_OUTCOMES = ("missed", "invented")
PAPER_RULES = (
    "HD95 is the 95th percentile of the pooled distances between border voxels, in voxels; a structure that is not "
    "predicted has Dice 0 and HD95 0, and an invented one Dice 1 and HD95 0"
)


def _count_errors(scores: pd.DataFrame) -> dict[str, int]:
    return {outcome: int((scores["outcome"] == outcome).sum()) for outcome in ERROR_OUTCOMES}


def _create_main_table(comparison: Comparison, metric: str) -> Table:
    names, is_distance = list(comparison.patient_scores), metric.endswith("_mm")
    parts = [pd.DataFrame({"model": names})]
    columns = [create_column(parts[0], "model")]
    overall = [("Mean", comparison.patient_scores)] * (len(comparison.structures) > 1)
    for heading, scores in (*overall, *comparison.structure_scores.items()):
        values = pd.DataFrame({name: frame[metric] for name, frame in scores.items()}).reindex(columns=names)
        means, deviations = values.mean().tolist(), values.std().tolist()
        parts.append(pd.DataFrame({heading: means, f"{heading} SD": deviations}))
        number_format = get_column_format(metric)[1]
        columns.append(
            create_mean_column(
                heading, means, deviations, number_format, is_lower_better=is_distance, rival_count=len(names)
            )
        )
    note = f"Mean ± SD over patients; {'lower' if is_distance else 'higher'} is better, and the best is in bold."
    key = f"{comparison.key}_{MAIN_METRICS[metric].lower()}"
    return Table(key, comparison.get_metric_label(metric), note, pd.concat(parts, axis=1), columns)


def create_main_tables(comparison: Comparison) -> list[Table]:
    """Return a table of models by structures for each of MAIN_METRICS."""
    return [_create_main_table(comparison, metric) for metric in MAIN_METRICS]


def create_ranking_table(comparison: Comparison) -> Table:
    rows = []
    for entry in comparison.ranked_entries:
        patient_scores = comparison.patient_scores[entry.name]
        low, high = compute_score_interval(patient_scores["dice"].to_numpy())
        means = patient_scores[list(MAIN_METRICS)].mean().to_dict()
        errors = _count_errors(comparison.shared_scores[entry.name])
        rows.append({"model": entry.name, **means, "dice_low": low, "dice_high": high, **errors, **entry.costs})
    note = "Means over patients. Missed and invented count structures in cases."
    if len(patient_scores) < MIN_PATIENTS:
        note += f" Intervals need at least {MIN_PATIENTS} patients."
    data = apply_unit(pd.DataFrame(rows), comparison.distance_unit)
    return create_table(
        f"{comparison.key}_ranking", "Ranking", note, data, intervals={"dice": ("dice_low", "dice_high")}
    )


def create_structure_tables(comparison: Comparison) -> Iterator[Table]:
    """Yield the table of all voxel and surface scores, and that of lesions."""
    frames = [summarize_structures(entry.scores).assign(model=entry.name) for entry in comparison.ranked_entries]
    order = {name: index for index, name in enumerate(comparison.structures)}
    summary = pd.concat(frames).sort_values("name", key=lambda names: names.map(order), kind="stable")
    summary = summary[["name", "model", *summary.columns.drop(["name", "model"])]]
    data = apply_unit(summary.drop(columns=["label", "found", "lesion_dice", *LESION_COUNTS]), comparison.distance_unit)
    note = "Means over cases. Absent counts the cases in which neither mask has the structure; they are left out."
    yield create_table(f"{comparison.key}_structures", "By structure", note, data, label_count=2)
    lesions, detected, false = (summary[column] for column in LESION_COUNTS)
    data = summary[["name", "model", *LESION_COUNTS]].assign(
        sensitivity=detected / lesions,
        false_lesions_per_case=false / comparison.entries[0].scores["case"].nunique(),
        f1=2 * detected / (lesions + detected + false),
        lesion_dice=summary["lesion_dice"],
    )
    note = (
        "A lesion is a connected component of any size. One in the reference is detected if the prediction overlaps "
        "it, and a predicted one is false if it overlaps none. Counts are pooled, and Dice is a mean over cases."
    )
    yield create_table(f"{comparison.key}_lesions", "Lesions", note, data, label_count=2)


def _summarize_group(scores: pd.DataFrame) -> Mapping[str, float]:
    patient_scores = compute_patient_means(scores)
    return {"cases": scores["case"].nunique(), "patients": len(patient_scores)} | {
        name: value
        for metric in MAIN_METRICS
        for name, value in ((metric, patient_scores[metric].mean()), (f"sd_{metric}", patient_scores[metric].std()))
    }


def create_group_table(comparison: Comparison) -> Table:
    data = pd.DataFrame(
        {"factor": heading, "group": group, "model": name, **_summarize_group(scores)}
        for heading, groups in comparison.group_scores.items()
        for group, by_name in groups.items()
        for name, scores in by_name.items()
    )
    columns = [create_column(data, name) for name in ("factor", "group", "model", "cases", "patients")] + [
        create_mean_column(
            comparison.get_metric_label(metric),
            data[metric].tolist(),
            data[f"sd_{metric}"].tolist(),
            get_column_format(metric)[1],
            is_lower_better=metric.endswith("_mm"),
            rival_count=len(comparison.entries),
        )
        for metric in MAIN_METRICS
    ]
    note = "Mean ± SD over the patients of each group, with its best model in bold. Subgroups are not tested."
    return Table(
        f"{comparison.key}_groups", "By subgroup", note, apply_unit(data, comparison.distance_unit), columns, 3
    )


def create_paper_table(comparison: Comparison) -> Table:
    """Return the layout of the MSR-UNet paper's Table 1: the means over structures, and each structure's Dice."""
    rows = []
    for entry in comparison.ranked_entries:
        means = entry.scores.groupby("name")[["paper_dice", "paper_hd95_voxels"]].mean().reindex(comparison.structures)
        dice, hd95 = means.loc[comparison.shared_structures].mean()
        errors = _count_errors(comparison.shared_scores[entry.name])
        rows.append([entry.name, 100 * dice, hd95, *100 * means["paper_dice"], *errors.values()])
    headings = ["DSC, %", "HD95, voxels", *comparison.structures]
    data = pd.DataFrame(rows, columns=["model", *headings, *ERROR_OUTCOMES])
    no_deviations, last = [math.nan] * len(rows), len(headings)
    columns = [
        create_column(data.iloc[:, :1], "model"),
        *(
            create_mean_column(
                heading,
                data.iloc[:, index].tolist(),
                no_deviations,
                ".2f",
                is_lower_better=index == 2,
                rival_count=len(rows),
            )
            for index, heading in enumerate(headings, 1)
        ),
        *(create_column(data.iloc[:, last + 1 :], outcome) for outcome in ERROR_OUTCOMES),
    ]
    note = (
        f"Only for comparison with published tables, whose HD is labelled as mm. Means over cases. {PAPER_RULES}. "
        "A missed structure thus improves HD95. No other table uses these rules."
    )
    return Table(f"{comparison.key}_paper", "Scored as in the MSR-UNet paper", note, data, columns)
