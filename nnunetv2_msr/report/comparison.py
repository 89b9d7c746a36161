"""What a report is written from: the scores of several models or tools on the same cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from nnunetv2_msr.evaluation.mask_pairs import MaskPair
from nnunetv2_msr.evaluation.matching import Matching
from nnunetv2_msr.evaluation.scoring import Score
from nnunetv2_msr.evaluation.summary import compute_patient_means, create_score_frame
from nnunetv2_msr.evaluation.tools import Tool
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.report.groups import Groups

MAIN_METRICS = {"dice": "Dice", "hd95_mm": "HD95", "nsd": "NSD"}
CaseImage = tuple[Sequence[Scan], Sequence[str]]  # a case's scans, and the names of its channels


@dataclass(frozen=True)
class Entry:
    """One model's or tool's part of a comparison."""

    name: str
    scores: pd.DataFrame  # a row for each case and structure, with its patient
    matching: Matching
    open_pair: Callable[[str], MaskPair]  # by case
    costs: Mapping[str, float] = field(default_factory=dict)  # further columns of the ranking
    is_automatic: bool = False  # an ensemble that the user did not ask for
    is_ablation: bool = False  # trained on a fraction of the patients, and left out of the figures that would crowd
    missing_cases: Sequence[str] = ()  # scored as empty masks


def create_tool_entry(tool: Tool, scores: Sequence[Score], patients: Mapping[str, str]) -> Entry:
    frame, pairs = create_score_frame(scores), {pair.case: pair for pair in tool.pairs}
    missing_cases = [pair.case for pair in tool.pairs if pair.is_missing]
    frame = frame.assign(patient=frame["case"].map(patients))
    return Entry(tool.name, frame, tool.matching, pairs.__getitem__, missing_cases=missing_cases)


@dataclass(frozen=True)
class Comparison:
    """Entries that have scores for the same cases. A mean over structures covers only those that all entries have."""

    key: str  # starts the names of its files
    title: str
    note: str  # on how the masks were made
    entries: Sequence[Entry]
    distance_unit: str
    open_image: Callable[[str], CaseImage | None]  # by case
    groups: Groups

    @cached_property
    def structures(self) -> list[str]:
        by_count = sorted(self.entries, key=lambda entry: -len(entry.matching.structures))
        return list(dict.fromkeys(one.name for entry in by_count for one in entry.matching.structures))

    @cached_property
    def lacking_structures(self) -> dict[str, list[str]]:
        """The structures for which an entry has no label, by its name."""
        own = {entry.name: {one.name for one in entry.matching.structures} for entry in self.entries}
        return {name: [one for one in self.structures if one not in names] for name, names in own.items()}

    @cached_property
    def shared_structures(self) -> list[str]:
        return [one for one in self.structures if not any(one in names for names in self.lacking_structures.values())]

    @cached_property
    def shared_scores(self) -> dict[str, pd.DataFrame]:
        """Each entry's scores of `shared_structures`, by descending mean Dice over patients."""
        frames = {entry.name: entry.scores[entry.scores["name"].isin(self.shared_structures)] for entry in self.entries}
        means = pd.Series({name: compute_patient_means(frame)["dice"].mean() for name, frame in frames.items()})
        return {name: frames[name] for name in means.sort_values(ascending=False, kind="stable").index}

    @cached_property
    def ranked_entries(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: list(self.shared_scores).index(entry.name))

    @cached_property
    def patient_scores(self) -> dict[str, pd.DataFrame]:
        """Each entry's means over `shared_structures`, with a row for each patient, in the order of the ranking."""
        return {name: compute_patient_means(scores) for name, scores in self.shared_scores.items()}

    @cached_property
    def structure_scores(self) -> dict[str, dict[str, pd.DataFrame]]:
        """For each structure, the `patient_scores` of it alone, of the entries that have it."""
        by_structure: dict[str, dict[str, pd.DataFrame]] = {structure: {} for structure in self.structures}
        for entry in self.ranked_entries:
            for structure, scores in entry.scores.groupby("name"):
                by_structure[structure][entry.name] = compute_patient_means(scores)
        return by_structure

    @cached_property
    def group_scores(self) -> dict[str, dict[str, dict[str, pd.DataFrame]]]:
        """For each column of `groups` and each of its groups, the `shared_scores` of that group's cases."""
        cases = self.entries[0].scores["case"].unique()
        return {
            heading: {
                group: {name: rows[rows["case"].map(column) == group] for name, rows in self.shared_scores.items()}
                for group in sorted({column[case] for case in cases}, key=lambda group: (group.casefold(), group))
            }
            for heading, column in self.groups.items()
        }

    def describe_cases(self) -> str:
        case_count, patient_count = self.entries[0].scores[["case", "patient"]].nunique()
        return f"{case_count} case{'s' * (case_count > 1)} of {patient_count} patient{'s' * (patient_count > 1)}"

    def get_metric_label(self, metric: str) -> str:
        return MAIN_METRICS[metric] + (f", {self.distance_unit}" if metric.endswith("_mm") else "")

    def list_caveats(self) -> list[str]:
        """Return a sentence for each entry that lacks cases or structures."""
        return [
            f"{entry.name} has no mask for {format_examples(entry.missing_cases)}, scored as empty."
            for entry in self.entries
            if entry.missing_cases
        ] + [
            f"{name} has no label for {format_examples(structures)}, left out of every model's mean over structures."
            for name, structures in self.lacking_structures.items()
            if structures
        ]
