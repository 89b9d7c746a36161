"""Determines the values and names of the labels on one side of an evaluation."""

import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.decoding import MaskDecoder, StoredValues, decode_values, read_stored_values
from nnunetv2_msr.images.masks.label_files import read_label_names
from nnunetv2_msr.images.masks.labels import WHITE, get_structures, read_dataset_json
from nnunetv2_msr.images.masks.names import BACKGROUND, IGNORE, find_name, group_spellings, normalize_name
from nnunetv2_msr.images.masks.numbering import (
    Numbering,
    find_numberings,
    get_consecutive_values,
    get_known_values,
    get_source_values,
)
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples
from nnunetv2_msr.images.scans import Scan
from nnunetv2_msr.model.directory import FoldDirectory
from nnunetv2_msr.utils.files import read_json

log = logging.getLogger(__name__)
FLAG = "--structures"

Values = tuple[int, ...]
MaskContent = StoredValues | list[str]  # the values that a mask holds, or its segments' names


def format_values(values: Iterable[int]) -> str:
    return "+".join(map(str, values))


def format_selection(values_by_name: Mapping[str, Values]) -> str:
    return shlex.join([FLAG, *(f"{name}={format_values(values)}" for name, values in values_by_name.items())])


@dataclass(frozen=True)
class MaskLabels:
    """The values that a set of masks holds, and the dataset.json that names them."""

    role: str  # "reference" or "prediction"
    directory: Path | None  # None for masks that are yet to be predicted
    values_by_case: Mapping[str, Sequence[int]]
    description: Mapping[str, Any]
    is_own: bool  # `description` is stored with the masks
    segment_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of the cases whose masks have names
    decoder: MaskDecoder = MaskDecoder()  # noqa: RUF009 (immutable)

    @property
    def is_named(self) -> bool:
        """Whether every mask names its structures. Then the values in `description` are only indices."""
        return bool(self.segment_names) and not self.values_by_case

    @cached_property
    def present_values(self) -> set[int]:
        return {value for values in self.values_by_case.values() for value in values}

    @cached_property
    def numberings(self) -> list[Numbering]:
        return find_numberings(self.description, self.directory, self.present_values, is_own=self.is_own)

    @cached_property
    def parts(self) -> dict[str, Values]:
        """Each structure's values as the description lists them."""
        return get_structures(self.description["labels"])

    @cached_property
    def source_values(self) -> Numbering:
        return get_source_values(self.description) or get_consecutive_values(self.description)

    def get_source_parts(self, name: str) -> Values:
        return tuple(self.source_values[value] for value in self.parts[name])

    def get_ignored_parts(self) -> Values:
        ignored = self.description["labels"].get(IGNORE)
        return (ignored,) if ignored is not None and ignored < len(self.source_values) else ()

    def get_stored_values(self, parts: Values) -> Values:
        """Return the values with which the masks store `parts`.

        All numberings that fit the masks must agree on them.
        """
        candidates = [tuple(numbering[value] for value in parts) for numbering in self.numberings]
        if len({frozenset(self.present_values.intersection(values)) for values in candidates}) > 1:
            raise UserError(
                f"The {self.role}s in {self.directory} hold {sorted(self.present_values)}, which may be the source "
                f"values {list(self.source_values)} or nnU-Net's consecutive ones. {self.suggest_selection()} For "
                "consecutive ones, copy the data set's dataset.json into that directory."
            )
        return candidates[0]

    def suggest_selection(self) -> str:
        values = {name: self.get_source_parts(name) for name in self.parts}
        if ignored := self.get_ignored_parts():
            values[IGNORE] = (self.source_values[ignored[0]],)
        if self.role == "reference":
            return f"Give their values, as in: {format_selection(values)}."
        return f"Give each structure's values as {FLAG} NAME=REFERENCE:PREDICTED."

    def list_unknown_values(self) -> list[Problem]:
        known = get_known_values(self.description, self.numberings[0])
        texts = [
            f"{case}: the {self.role} holds the values {unknown[:10]}, which the labels lack."
            for case, values in self.values_by_case.items()
            if (unknown := sorted({*values} - known))
        ]
        advice = self.suggest_selection() if texts else ""
        problems = [Problem(ProblemKind.UNKNOWN_LABEL, text, advice) for text in texts]
        for case, names in self.segment_names.items():
            unknown_names = [name for name in names if name not in self.decoder.segment_values]
            if unknown_names := [name for name in unknown_names if normalize_name(name) != BACKGROUND]:
                text = f"{case}: the {self.role} names {format_examples(unknown_names)}, which the labels lack."
                problems.append(Problem(ProblemKind.UNKNOWN_LABEL, text, f"Select the structures with {FLAG}."))
        return problems


class MaskSurvey(NamedTuple):
    """The stored contents of the references or of the predictions, and their dataset.json."""

    role: str
    directory: Path | None
    contents: Mapping[str, MaskContent]  # by case
    description: Mapping[str, Any]  # empty if there is none
    is_own: bool

    @property
    def has_names(self) -> bool:
        return bool(self.description) or not any(isinstance(one, StoredValues) for one in self.contents.values())


def read_content(scan: Scan, target: Scan, *, trust_headers: bool = True) -> MaskContent:
    return list(scan.segment_names) or read_stored_values(scan, target, trust_headers=trust_headers)


def _read_labels_file(file: Path) -> dict[str, Any]:
    """Read a dataset.json, or any other list of label names."""
    content = read_json(file) if file.suffix.lower() == ".json" else None
    if file.name == "dataset.json" or (isinstance(content, dict) and isinstance(content.get("labels"), dict)):
        return read_dataset_json(file)
    names = read_label_names(file)
    return {
        "labels": {BACKGROUND: 0} | {name: value for value, name in names.items() if name != BACKGROUND},
        "dropped_values": [value for value, name in names.items() if name == BACKGROUND],
    }


def survey_masks(
    role: str, directory: Path, contents: Mapping[str, MaskContent], labels_file: Path | None = None
) -> MaskSurvey:
    """Combine `contents` with `labels_file`, or else with the dataset.json that is stored with the masks."""
    directories = [directory := directory.resolve()]
    if role == "reference":  # as in a data set
        directories.append(directory.parent)
    if (fold := FoldDirectory(directory.parent)).has_fold_name and directory == fold.validation_directory:
        directories.append(fold.model_directory.path)
    files = [file for parent in directories if (file := parent / "dataset.json").is_file()]
    if not (chosen := labels_file or next(iter(files), None)):
        return MaskSurvey(role, directory, contents, {}, is_own=False)
    log.info("The %ss' labels are from %s.", role, chosen)
    return MaskSurvey(role, directory, contents, _read_labels_file(chosen), any(map(chosen.samefile, files)))


def _decode_side(survey: MaskSurvey, description: Mapping[str, Any]) -> tuple[MaskLabels, list[Problem]]:
    stored = {case: one for case, one in survey.contents.items() if isinstance(one, StoredValues)}
    names = {case: one for case, one in survey.contents.items() if not isinstance(one, StoredValues)}
    if names and not stored:
        spellings = list(group_spellings(names.values()).items())
        labels = {name: value for value, (name, _) in enumerate(spellings, 1)}
        decoder = MaskDecoder({spelling: labels[name] for name, group in spellings for spelling in group})
        return MaskLabels(survey.role, survey.directory, {}, {"labels": labels}, True, names, decoder), []
    declared = (
        get_known_values(description, get_source_values(description) or get_consecutive_values(description)) - {0}
        if description
        else set()
    )
    values, binary_value, problems = decode_values(stored, declared)
    if binary_value and not problems and survey.role == "prediction":
        text = f"The predictions in {survey.directory} hold gray values, which may be probabilities."
        problems.append(Problem(ProblemKind.SMOOTHED_MASK, text, "Threshold them, and save them as PNG or TIFF."))
    elif binary_value and not problems:
        log.warning(
            "The %ss are binary with smoothed edges. Values above %d are foreground.", survey.role, binary_value // 2
        )
    if declared == {1} and {value for found in values.values() for value in found} - {0} == {WHITE}:
        description = {**description, "source_values": [0, WHITE]}
    decoder = MaskDecoder(binary_value=binary_value)
    return MaskLabels(survey.role, survey.directory, values, description, survey.is_own, names, decoder), problems


def _infer_description(side: MaskLabels, other: MaskLabels, has_selection: bool) -> Mapping[str, Any]:
    """Create a description for masks that have none and no names. Each value that occurs is a structure."""
    own_values, other_values = side.present_values - {0}, other.present_values - {0}
    if side.segment_names:
        raise UserError(
            f"The {side.role} of {min(side.segment_names)} names its structures, but that of "
            f"{min(side.values_by_case)} holds only values. Name those with --labels FILE."
        )
    if other.is_named:
        if len(other.parts) == 1 and len(own_values) <= 1:
            return {"labels": dict.fromkeys(other.parts, max(own_values, default=1))}
        if not has_selection:
            name, value = next(iter(other.parts), "NAME"), min(own_values, default=1)
            example = f"{name}={value}" if side.role == "reference" else f"{name}={name}:{value}"
            raise UserError(
                f"The {other.role}s name {format_examples(other.parts)}, but the {side.role}s hold only the values "
                f"{sorted(own_values)[:10]}. Name those with --labels FILE, or as in {shlex.join([FLAG, example])}."
            )
    elif {frozenset(own_values), frozenset(other_values)} == {frozenset([1]), frozenset([WHITE])}:
        return {"labels": {"foreground": min(own_values)}}
    elif own_values - other_values and other_values - own_values and not has_selection:
        raise UserError(
            f"Only the {side.role}s hold {sorted(own_values - other_values)}, and only the {other.role}s "
            f"{sorted(other_values - own_values)}, so they may be numbered differently. Name the data set's "
            f"dataset.json with --labels, or list the structures as {FLAG} NAME=REFERENCE:PREDICTED."
        )
    return {"labels": {f"label_{value}": value for value in sorted(own_values | other_values)}}


def _look_up_segments(side: MaskLabels) -> MaskLabels:
    """If only some masks name their segments, map those names to the values of the other masks."""
    if side.is_named or not side.segment_names:
        return side
    labels = {name: parts for name, parts in side.parts.items() if len(parts) == 1} | (
        {IGNORE: parts} if (parts := side.get_ignored_parts()) else {}
    )
    matches = {name: find_name(name, labels) for names in side.segment_names.values() for name in names}
    values = {name: side.get_stored_values(labels[match])[0] for name, match in matches.items() if match}
    return replace(side, decoder=side.decoder._replace(segment_values=values))


def describe_sides(
    reference: MaskSurvey, predicted: MaskSurvey, *, has_selection: bool
) -> tuple[MaskLabels, MaskLabels, list[Problem]]:
    """Return the labels of both sides, and the problems.

    Masks without a description take the other side's dataset.json, but never the indices of named segments.
    """
    first, first_problems = _decode_side(reference, reference.description or predicted.description)
    second, second_problems = _decode_side(predicted, predicted.description or reference.description)
    first, second = (
        _look_up_segments(replace(side, description=side.description or _infer_description(side, other, has_selection)))
        for side, other in ((first, second), (second, first))
    )
    return first, second, first_problems + second_problems
