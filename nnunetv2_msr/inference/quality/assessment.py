"""Turns a case's measurements into its score and flags, and rejects a scan that is plainly of another kind."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.inference.quality.calibration import Calibration
from nnunetv2_msr.inference.quality.estimates import DiceEstimator
from nnunetv2_msr.inference.quality.familiarity import Finding, TrainingRanges
from nnunetv2_msr.inference.quality.measurements import Measurements
from nnunetv2_msr.model.context import ModelContext

# As fractions of the usual score: of the case, of one structure, and of a mask that is implausible.
LOW_FRACTION, LOW_STRUCTURE_FRACTION, IMPLAUSIBLE_FRACTION = 0.88, 0.7, 0.7
MAX_REASON_COUNT = 4  # for one flag


@dataclass(frozen=True)
class Assessment:
    """The fields are those of `CaseResult`."""

    quality_score: float
    structure_scores: dict[str, float]  # of those that the mask has, or should have
    flags: dict[str, str]
    is_calibrated: bool


def _get_names(context: ModelContext) -> list[str]:
    names = {frozenset(values): name for name, values in get_structures(context.dataset["labels"]).items()}
    return [names.get(frozenset(np.atleast_1d(labels).tolist()), str(labels)) for labels in context.foreground_labels]


def _group_reasons(findings: Iterable[Finding]) -> dict[str, str]:
    groups: dict[str, list[str]] = {}
    for finding in findings:
        groups.setdefault(finding.flag, []).append(finding.reason)
    for reasons in groups.values():
        if len(reasons) > MAX_REASON_COUNT:
            reasons[MAX_REASON_COUNT:] = [f"And {len(reasons) - MAX_REASON_COUNT} more."]
    return {flag: " ".join(reasons) for flag, reasons in groups.items()}


class Assessor:
    """Assesses the cases of one model.

    Args:
        context: The model's plans and dataset.json.
        calibration: What is known about its training set.
        accept_unfamiliar: Whether a scan of another kind is only flagged, rather than rejected.
    """

    def __init__(self, context: ModelContext, calibration: Calibration, *, accept_unfamiliar: bool) -> None:
        self.names, self.accept_unfamiliar = _get_names(context), accept_unfamiliar
        self.ranges = TrainingRanges(calibration, self.names)
        self.estimator = DiceEstimator(calibration, self.ranges.volumes)

    def _check_structures(self, scores: np.ndarray, is_present: np.ndarray) -> Iterator[Finding]:
        if not is_present.any():
            yield Finding("empty_mask", "No structure was found.")
            return
        for index, name in enumerate(self.names):
            if not is_present[index] and self.estimator.is_expected[index]:
                yield Finding("missing_structure", f"{name} is absent, though nearly every training case has it.")
            elif is_present[index] and scores[index] < LOW_STRUCTURE_FRACTION * self.estimator.usual_scores[index]:
                yield Finding("uncertain_structure", f"{name} scores {scores[index]:.2f}.")

    def assess(self, case: Measurements, intensity_mismatch: str | None = None) -> Assessment:
        """Raise UserError if the scan differs plainly from the training set, and its mask is implausible too."""
        scores, weights = self.estimator.estimate_structures(case)
        is_present, usual = np.array([one.volume > 0 for one in case.structures]), self.estimator.usual_scores
        score = self.estimator.estimate_case(scores, weights, is_present)
        scores = scores.round(3)  # as they are stored, so that the reasons agree with the page's table
        scan_findings = list(self.ranges.compare_scan(case))
        if intensity_mismatch:
            scan_findings.insert(0, Finding("intensities", intensity_mismatch))
        findings = [*self._check_structures(scores, is_present), *self.ranges.compare_structures(case), *scan_findings]
        if is_present.any() and score < LOW_FRACTION * (usual_score := np.average(usual, weights=weights)):
            comparison = f"The model's usual Dice is {usual_score:.2f}." if self.estimator.is_calibrated else ""
            findings.insert(0, Finding("low_score", comparison or "The model is unsure of this mask."))
        differences = " ".join(finding.reason for finding in scan_findings if finding.is_plain)
        if differences and scores[is_present].sum() < IMPLAUSIBLE_FRACTION * usual[is_present].sum():
            reason = f"The scan seems not to be of this model's kind, and its mask is implausible (score {score:.2f})."
            if not self.accept_unfamiliar:
                advice = "Check the scan, its header and the model. To get the mask, pass `accept_unfamiliar=True`."
                raise UserError(f"{reason} {differences} {advice}")
            findings.insert(0, Finding("unfamiliar_scan", reason))
        listed = np.flatnonzero(is_present | self.estimator.is_expected)
        structure_scores = {self.names[index]: float(scores[index]) for index in listed}
        return Assessment(round(score, 4), structure_scores, _group_reasons(findings), self.estimator.is_calibrated)
