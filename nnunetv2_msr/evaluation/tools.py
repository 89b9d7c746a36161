"""Scores the masks of several tools, each with label values of its own, against one set of references."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.boxes import select_values
from nnunetv2_msr.evaluation.mapping import ToolMapping, apply_mapping, check_mapped_names
from nnunetv2_msr.evaluation.mask_labels import MaskContent, MaskSurvey, describe_sides, format_values, survey_masks
from nnunetv2_msr.evaluation.mask_pairs import MaskPair
from nnunetv2_msr.evaluation.matching import PLACEHOLDER_NAME, Matching, Structure, match_structures
from nnunetv2_msr.evaluation.overlaps import compute_dice
from nnunetv2_msr.evaluation.pairing import find_pairs
from nnunetv2_msr.evaluation.scoring import (
    CONFIRMING_DICE,
    FAILURE_HEADING,
    Score,
    check_renamed_overlap,
    inspect_pairs,
    match_surveys,
    resolve_tolerances,
    score_pairs,
)
from nnunetv2_msr.images.masks.problems import Problem, raise_problems

log = logging.getLogger(__name__)
SUSPICIOUS_DICE = 0.1  # a structure that never reaches it may have another structure's value
MAPPING_ADVICE = "A dataset.json in a tool's directory names its label values, and --mapping FILE assigns them."


class Tool(NamedTuple):
    """A directory of masks, paired and matched with the references."""

    name: str
    pairs: list[MaskPair]
    matching: Matching
    are_values_stated: bool  # by names on both sides, or by the user; otherwise equal values were assumed


@contextmanager
def name_errors(tool_name: str) -> Iterator[None]:
    """Say in each UserError which tool it is about, and how to state that tool's label values."""
    try:
        yield
    except UserError as error:
        advice = f"\n{MAPPING_ADVICE}" if "--structures" in str(error) else ""
        raise UserError(f"{tool_name}: {error}{advice}") from None


def match_by_mapping(
    surveys: tuple[MaskSurvey, MaskSurvey], problems: Sequence[Problem], mapping: ToolMapping, base: Matching
) -> Matching:
    """Match the references' and the tool's `surveys`. `base` has the references' structures."""
    *sides, smoothing_problems = describe_sides(*surveys, has_selection=True)
    raise_problems(FAILURE_HEADING, [*problems, *smoothing_problems])
    return apply_mapping(mapping, base, sides)


def _match_references(survey: MaskSurvey, selection: Sequence[str]) -> Matching:
    """Match the references with themselves, which lists their structures."""
    side, _, problems = describe_sides(survey, survey, has_selection=bool(selection))
    raise_problems(FAILURE_HEADING, problems or ([] if selection else side.list_unknown_values()))
    given = [(name, values.split(":")[0]) for name, _, values in (text.partition("=") for text in selection)]
    return match_structures(side, side, [f"{name}={own}:{own}" if own else name for name, own in given])


def _unify_names(tools: Sequence[Tool]) -> list[Tool]:
    """Give each structure one name. References without names have taken each tool's, which must then agree."""
    names_by_values: dict[frozenset[int], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    values_by_name = defaultdict(set)
    for tool in tools:
        for one in tool.matching.structures:
            if not PLACEHOLDER_NAME.fullmatch(one.name):
                names_by_values[frozenset(one.reference)][tool.name].add(one.name)
                values_by_name[one.name].add(frozenset(one.reference))
    for values, by_tool in names_by_values.items():
        names = set.union(*by_tool.values())
        if names not in by_tool.values() or any(len(values_by_name[name]) > 1 for name in names):
            raise UserError(
                f"The tools' labels disagree on the references' value {format_values(sorted(values))}, for "
                f"{', '.join(sorted(names))}. Name the references' values with --labels FILE."
            )

    def rename_structure(one: Structure) -> Structure:
        by_tool = names_by_values.get(frozenset(one.reference))
        is_renamed = by_tool and PLACEHOLDER_NAME.fullmatch(one.name)
        return one._replace(name=min(map(min, by_tool.values()))) if by_tool and is_renamed else one

    return [
        tool._replace(matching=tool.matching._replace(structures=list(map(rename_structure, tool.matching.structures))))
        for tool in tools
    ]


def match_tools(
    reference: Path,
    directories: Mapping[str, Path],
    *,
    labels_file: Path | None,
    selection: Sequence[str],
    mappings: Mapping[str, ToolMapping],
    any_origin: bool,
    missing_as_empty: bool,
) -> list[Tool]:
    """Pair and check the masks of all tools, so that an error is raised before any is scored.

    Args:
        reference: The directory of reference masks.
        directories: Each tool's directory of masks, by its name.
        labels_file: The references' label names. The default is the dataset.json beside them.
        selection: The structures to score, as for `evaluate_masks`.
        mappings: The tools that are matched by a mapping. The others are matched as `evaluate_masks` does.
        any_origin: Whether masks of one shape and orientation match regardless of their origin.
        missing_as_empty: Whether a case that a tool lacks is an empty mask. Otherwise it is an error.
    """
    tools, reference_contents = list[Tool](), dict[str, MaskContent]()
    for name, directory in directories.items():
        with name_errors(name):
            sources, problems = find_pairs(reference, directory, None, missing_as_empty=missing_as_empty)
            pairs, contents, problems = inspect_pairs(sources, problems, any_origin, reference_contents)
            reference_contents = contents[0]
            surveys = (
                survey_masks("reference", reference, contents[0], labels_file),
                survey_masks("prediction", directory, contents[1]),
            )
            if name in mappings:
                base = _match_references(surveys[0], selection)
                check_mapped_names({} if selection else mappings[name], [one.name for one in base.structures])
                matching = match_by_mapping(surveys, problems, mappings[name], base)
            else:
                matching = match_surveys(surveys, problems, selection, {})
            if tools and (cases := {pair.case for pair in pairs} ^ {pair.case for pair in tools[0].pairs}):
                raise UserError(f"only it or {tools[0].name} has the case {min(cases)}. Name their masks alike.")
        # NAME=REFERENCE:PREDICTED overrides the names of every tool, though it may be meant for one.
        has_values = any(":" in text for text in selection)
        is_stated = len(directories) == 1 if has_values else all(survey.has_names for survey in surveys)
        tools.append(Tool(name, pairs, matching, is_stated or name in mappings))
    return _unify_names(tools)


def _find_covered_label(tool: Tool, index: int, pair: MaskPair) -> str | None:
    """Return the name of the other reference label that the tool's structure at `index` is in `pair`, if any."""
    arrays, structures = pair.read_arrays(tool.matching), tool.matching.structures
    covered = arrays.masks[0][select_values(arrays.masks[1], arrays.codes[index][1])]
    candidates = {
        other.name: codes
        for other, (codes, _) in zip(structures, arrays.codes, strict=True)
        if {*other.reference}.isdisjoint(structures[index].reference)
    }
    if not pair.scans[0].segment_names:  # a label map also holds the values that are not scored
        unscored = {*np.unique(covered).tolist()} - {0, *(value for codes, _ in arrays.codes for value in codes)}
        candidates |= {f"value {value}": (value,) for value in sorted(unscored)}
    for name, codes in candidates.items():
        if count := select_values(covered, codes).sum():
            size = np.count_nonzero(select_values(arrays.masks[0], codes))
            if compute_dice(count, len(covered), size) >= CONFIRMING_DICE:
                return name
    return None


def _check_swapped_values(tool: Tool, scores: Sequence[Score]) -> None:
    """Warn of a label that never overlaps its structure, or raise UserError if it is another one in its first case."""
    pairs, structures = {pair.case: pair for pair in tool.pairs}, tool.matching.structures
    for index, one in enumerate(structures):
        predicted_scores = [s for s in scores[index :: len(structures)] if s.metrics.outcome in ("found", "invented")]
        if not predicted_scores or max(score.metrics.dice for score in predicted_scores) >= SUSPICIOUS_DICE:
            continue
        assumption = f"its value {format_values(one.predicted)} was taken for {one.name}"
        if other_name := _find_covered_label(tool, index, pairs[case := predicted_scores[0].case]):
            raise UserError(
                f"{assumption}, but is the references' {other_name} in {case}, so the masks seem to be numbered "
                f"differently. {MAPPING_ADVICE}"
            )
        text = "%s: %s, but has a Dice below %g in every case. %s"
        log.warning(text, tool.name, assumption, SUSPICIOUS_DICE, MAPPING_ADVICE)


def score_tool(tool: Tool, tolerances: Mapping[str, float], *, paper_scoring: bool) -> list[Score]:
    """`tolerances` has the NSD tolerance of each of the tool's structures, by name."""
    log.info("Scoring %s.", tool.name)
    with name_errors(tool.name):
        own_tolerances = {one.name: tolerances[one.name] for one in tool.matching.structures}
        scores = score_pairs(tool.pairs, tool.matching, own_tolerances, paper_scoring=paper_scoring)
        check_renamed_overlap(tool.matching, scores)
        if not tool.are_values_stated:
            _check_swapped_values(tool, scores)
    return scores


def resolve_tool_tolerances(given: Mapping[str, Any], tools: Sequence[Tool]) -> dict[str, float]:
    return resolve_tolerances(given, {one.name: one.reference for tool in tools for one in tool.matching.structures})
