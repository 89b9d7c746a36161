"""The methods paragraph on scoring. It states only what the given comparisons did."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

import pandas as pd

from nnunetv2_msr.evaluation.statistics import MIN_PATIENTS
from nnunetv2_msr.report.comparison import Comparison
from nnunetv2_msr.report.options import ReportOptions
from nnunetv2_msr.report.score_tables import PAPER_RULES
from nnunetv2_msr.report.significance import has_baseline


def join_words(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _describe_metrics(comparisons: Sequence[Comparison]) -> Iterator[str]:
    frames = [(entry.scores, comparison.distance_unit) for comparison in comparisons for entry in comparison.entries]
    tolerances = {
        name: f"{value:g} {'pixels' if unit == 'px' else unit}"
        for scores, unit in frames
        for name, value in zip(scores["name"], scores["nsd_tolerance_mm"], strict=True)
    }
    by_tolerance = {value: [name for name in tolerances if tolerances[name] == value] for value in tolerances.values()}
    tolerance = "; ".join(
        f"{value} for {join_words(names)}" if len(by_tolerance) > 1 else value for value, names in by_tolerance.items()
    )
    yield (
        "For each case and structure we computed the Dice coefficient, precision, recall, the 95th-percentile "
        "Hausdorff distance (HD95, the larger of the two directed values) and the normalized surface Dice (NSD; "
        f"tolerance {tolerance}), with surfaces weighted by area."
    )
    outcomes = set(pd.concat([scores["outcome"] for scores, _ in frames]))
    if outcomes & {"missed", "invented"}:
        yield "A structure in only one of the two masks scored 0, with the image's diagonal as its distance."
    if "absent" in outcomes:
        yield "A structure in neither mask was left out."
    if any(entry.matching.ignored is not None for comparison in comparisons for entry in comparison.entries):
        yield "Voxels with the reference's ignore label counted as background in both masks."
    yield (
        "Lesions were connected components (corners included) of any size; a reference lesion counted as detected if "
        "the prediction overlapped it, and lesion-wise Dice scored each against the predicted components that "
        "overlapped it, with 0 for each missed or false lesion."
    )
    yield "Dice, HD95 and NSD were averaged within each patient, and are reported as mean ± SD over patients."
    if any(len(scores) >= MIN_PATIENTS for one in comparisons for scores in one.patient_scores.values()):
        yield "Confidence intervals (95%) are Student's, for mean Dice on the logit scale."


def _describe_tests(comparison: Comparison, baseline: str | None) -> str:
    if not has_baseline(comparison, baseline):
        subject, family = "All pairs of methods were compared on the mean Dice", "over all pairs"
    elif len(comparison.structures) > 1:
        subject = f"Each method was compared with {baseline} on Dice, HD95 and NSD"
        family = "over the tests of the means, and separately over the tests of single structures"
    else:
        subject, family = f"Each method was compared with {baseline} on Dice, HD95 and NSD", "over all these tests"
    has_ensembles = any(entry.is_automatic for entry in comparison.entries)
    return (
        f"{subject} by two-sided Wilcoxon signed-rank tests over patients, with the rank-biserial correlation as the "
        f"effect size and Holm's correction {family}{' (ensembles of models excluded)' * has_ensembles}."
    )


def describe_scoring(comparisons: Sequence[Comparison], options: ReportOptions) -> Iterator[str]:
    """Yield the sentences on metrics and statistics."""
    if not comparisons:
        return
    yield from _describe_metrics(comparisons)
    tests = {one.title: _describe_tests(one, options.baseline) for one in comparisons if len(one.entries) > 1}
    if len(tests) == len(comparisons) and len(set(tests.values())) == 1:
        yield next(iter(tests.values()))
    else:
        yield from (f"{title}: {text}" for title, text in tests.items())
    if headings := list(dict.fromkeys(heading for one in comparisons for heading in one.groups)):
        yield f"Subgroups by {join_words(headings)} were described without tests."
    yield from dict.fromkeys(caveat for one in comparisons for caveat in one.list_caveats())
    if options.paper_scoring:
        yield f"One further table follows the scoring of the MSR-UNet paper: {PAPER_RULES}."
    yield f"Scores were computed with nnunetv2_msr {version('nnunetv2_msr')}."
