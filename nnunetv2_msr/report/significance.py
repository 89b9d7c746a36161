"""The tables of a comparison's paired tests. Each table is one family of Holm's correction."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from nnunetv2_msr.evaluation.statistics import compute_paired_test, correct_family
from nnunetv2_msr.report.comparison import MAIN_METRICS, Comparison
from nnunetv2_msr.report.tables import Table, create_table

NOTE = (
    "Two-sided Wilcoxon signed-rank tests over patients, with Holm's correction over this table. The difference is "
    "first minus second, and r the rank-biserial correlation."
)
SEED_NOTE = (
    "The tests leave out the variance between training seeds: two runs of one model can differ significantly too."
)


def has_baseline(comparison: Comparison, baseline: str | None) -> bool:
    """A baseline may have failed, or have masks for only one of a benchmark's case sets."""
    return baseline in comparison.patient_scores


def _test_pairs(
    comparison: Comparison, scores: Mapping[str, pd.DataFrame], baseline: str | None
) -> Iterable[dict[str, Any]]:
    pairs = itertools.combinations(scores, 2) if baseline is None else ((name, baseline) for name in scores)
    for (first, second), metric in itertools.product(pairs, ["dice"] if baseline is None else MAIN_METRICS):
        if first != second and second in scores:
            test = compute_paired_test((scores[first][metric] - scores[second][metric]).to_numpy())
            yield {"first": first, "second": second, "metric": comparison.get_metric_label(metric), **test._asdict()}


def _create_test_table(comparison: Comparison, kind: str, title: str, note: str, rows: list[dict[str, Any]]) -> Table:
    automatic_names = {entry.name for entry in comparison.entries if entry.is_automatic}
    is_member = [automatic_names.isdisjoint((row["first"], row["second"])) for row in rows]
    data = pd.DataFrame(rows).assign(p_holm=correct_family([row["p"] for row in rows], is_member))
    note += "" if all(is_member) else " Ensembles of models are exploratory, and no part of the correction."
    intervals, label_count = {"difference": ("low", "high")}, data.columns.get_loc("metric") + 1
    return create_table(f"{comparison.key}_{kind}", title, note, data, intervals=intervals, label_count=label_count)


def create_test_tables(comparison: Comparison, baseline: str | None) -> Iterable[Table]:
    """Test each entry against `baseline` or, without one, all pairs on the mean Dice."""
    note = f"{NOTE} {SEED_NOTE}"
    if baseline is not None and not has_baseline(comparison, baseline):
        baseline, note = None, f"The baseline {baseline} has no scores here, so all pairs are tested. {note}"
    if rows := list(_test_pairs(comparison, comparison.patient_scores, baseline)):
        yield _create_test_table(comparison, "tests", "Paired tests of the means", note, rows)
    structure_scores = comparison.structure_scores if baseline is not None and len(comparison.structures) > 1 else {}
    if rows := [
        {"name": structure, **row}
        for structure, scores in structure_scores.items()
        for row in _test_pairs(comparison, scores, baseline)
    ]:
        note = f"{NOTE} A patient counts if both models have a score for the structure."
        yield _create_test_table(comparison, "structure_tests", "Paired tests by structure", note, rows)
