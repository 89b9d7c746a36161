"""Scores masks against references. Each side is a directory or one file."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.boxes import crop_structure, find_label_boxes
from nnunetv2_msr.evaluation.mask_labels import MaskContent, MaskSurvey, describe_sides, format_values, survey_masks
from nnunetv2_msr.evaluation.mask_pairs import MaskPair, open_pair
from nnunetv2_msr.evaluation.matching import VALUES, Matching, check_renamed, match_structures
from nnunetv2_msr.evaluation.metrics import NSD_TOLERANCE_MM, Metrics, get_distance_unit, score_binary_masks
from nnunetv2_msr.evaluation.pairing import SourcePair, find_pairs, select_pairs
from nnunetv2_msr.evaluation.published import PaperScores, compute_paper_scores
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples, raise_problems
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.runtime.threads import get_max_threads, map_in_threads
from nnunetv2_msr.utils.settings import NonNegative, parse_value

log = logging.getLogger(__name__)
CONFIRMING_DICE = 0.5  # in any case, it shows that two names stand for one structure
FAILURE_HEADING = "No mean is given"


class Score(NamedTuple):
    case: str
    label: str  # the reference's value; a region's values are joined by +
    name: str
    metrics: Metrics
    tolerance_mm: float
    distance_unit: str
    paper_scores: PaperScores | None


def resolve_tolerances(given: Mapping[str, Any], parts: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """Return each structure's NSD tolerance in mm. `given` has them by name, by value, or under "" for all."""
    given = parse_value(given, dict[str, NonNegative], "--nsd_tolerance")
    if unknown := given.keys() - {"", *parts, *map(format_values, parts.values())}:
        raise UserError(f"--nsd_tolerance names {min(unknown)}, but the labels are: {', '.join(parts)}.")
    default = given.get("", NSD_TOLERANCE_MM)
    return {name: given.get(name, given.get(format_values(values), default)) for name, values in parts.items()}


def _open_pairs(sources: Mapping[str, SourcePair], any_origin: bool) -> tuple[list[MaskPair], list[Problem]]:
    pairs, problems = [], []
    for case, source_pair in sources.items():
        try:
            pairs.append(open_pair(case, source_pair, any_origin=any_origin))
        except UserError as error:
            problems.append(Problem(ProblemKind.INVALID_MASK, f"{case}: {error}"))
    return pairs, problems


def map_pairs[Result](
    function: Callable[[MaskPair], Result], pairs: Sequence[MaskPair], activity: str
) -> tuple[dict[str, Result], list[Problem]]:
    """Return the results by case, and the problems of the other cases."""
    results, problems = {}, []

    def try_function(pair: MaskPair) -> Result | Problem:
        try:
            return function(pair)
        except UserError as error:
            kind = ProblemKind.GRID_MISMATCH if pair.has_grid_mismatch else ProblemKind.INVALID_MASK
            return Problem(kind, f"{pair.case}: {error}")

    outcomes = map_in_threads(try_function, pairs, get_max_threads(), lambda pair: math.prod(pair.target.grid.shape))
    progress: Iterable[Any] = tqdm(outcomes, activity, len(pairs), unit="case", leave=False, disable=None)
    for pair, outcome in zip(pairs, progress, strict=True):
        if isinstance(outcome, Problem):
            problems.append(outcome)
        else:
            results[pair.case] = outcome
    return results, problems


def _score_case(
    matching: Matching, tolerances: Mapping[str, float], paper_scoring: bool, pair: MaskPair
) -> tuple[list[Score], set[str]]:
    """Return the scores of `pair`, and the overlaps that only one side can represent."""
    arrays, grid, structures = pair.read_arrays(matching), pair.target.grid, matching.structures
    masks, spacing = arrays.masks, grid.spacing_mm or (1.0, 1.0, 1.0)
    if 1 in grid.shape:  # a single slice has contours, and no top or bottom
        slice_axis = grid.shape.index(1)
        masks, spacing = (
            (masks[0].squeeze(slice_axis), masks[1].squeeze(slice_axis)),
            spacing[:slice_axis] + spacing[slice_axis + 1 :],
        )
    boxes, known = [find_label_boxes(mask) for mask in masks], {value for one in structures for value in one.reference}
    if matching.is_exhaustive and (unknown := sorted({*boxes[0], *boxes[1]} - known)):
        raise UserError(f"its masks hold the values {unknown[:10]}, which dataset.json lacks.")
    scores, unit = [], get_distance_unit(grid)
    for one, codes in zip(structures, arrays.codes, strict=True):
        (reference, predicted), tolerance = crop_structure(masks, boxes, codes), tolerances[one.name]
        metrics = score_binary_masks(
            reference, predicted, masks[0].shape, spacing, tolerance, grid.voxel_ml or math.nan
        )
        paper_scores = compute_paper_scores(reference, predicted) if paper_scoring else None
        scores.append(Score(pair.case, format_values(one.reference), one.name, metrics, tolerance, unit, paper_scores))
    return scores, arrays.overlaps


def score_pairs(
    pairs: Sequence[MaskPair], matching: Matching, tolerances: Mapping[str, Any], *, paper_scoring: bool = False
) -> list[Score]:
    """Return the scores by case, and within a case in the order of `matching.structures`."""
    by_name = resolve_tolerances(tolerances, {structure.name: structure.reference for structure in matching.structures})
    results, problems = map_pairs(partial(_score_case, matching, by_name, paper_scoring), pairs, "Scoring")
    raise_problems(FAILURE_HEADING, problems)
    if overlaps := sorted({text for _, texts in results.values() for text in texts}):
        log.warning(
            "These structures overlap on one side, and the other has one label for each voxel, which limits their "
            "scores: %s. --structures NAME=REFERENCE:PREDICTED joins labels, as in liver=liver:1+2.",
            format_examples(overlaps),
        )
    return [score for scores, _ in results.values() for score in scores]


def score_directories(
    references: Mapping[str, Source],
    predicted: Path,
    matching: Matching,
    tolerances: Mapping[str, Any],
    cases: Sequence[str],
    *,
    paper_scoring: bool = False,
) -> list[Score]:
    """Score masks whose labels are already matched. As in nnU-Net, their origins are ignored."""
    sources, missing = select_pairs(references, find_masks_by_case(predicted), cases)
    pairs, problems = _open_pairs(sources, any_origin=True)
    raise_problems(f"The masks in {predicted} are not scored", missing + problems)
    return score_pairs(pairs, matching, tolerances, paper_scoring=paper_scoring)


def inspect_pairs(
    sources: Mapping[str, SourcePair],
    problems: Sequence[Problem],
    any_origin: bool,
    reference_contents: Mapping[str, MaskContent],
) -> tuple[list[MaskPair], list[dict[str, MaskContent]], list[Problem]]:
    """Return the pairs, each side's contents by case, and `problems` with the new ones.

    A reference that is in `reference_contents` is not read again.
    """

    def read_contents(pair: MaskPair) -> tuple[MaskContent, MaskContent | None]:
        return reference_contents.get(pair.case) or pair.read_content(
            0
        ), None if pair.is_missing else pair.read_content(1)

    pairs, unopened = _open_pairs(sources, any_origin)
    contents, unreadable = map_pairs(read_contents, pairs, "Checking")
    problems = [*problems, *unopened, *unreadable]
    by_side = [{case: own for case, found in contents.items() if (own := found[index])} for index in (0, 1)]
    if not all(by_side):
        raise_problems(FAILURE_HEADING, problems)
    return pairs, by_side, problems


def match_surveys(
    surveys: tuple[MaskSurvey, MaskSurvey],
    problems: Sequence[Problem],
    selection: Sequence[str],
    tolerances: Mapping[str, Any],
) -> Matching:
    """Match the references' and the predictions' labels, or raise `problems` together with those of the labels."""
    *sides, smoothing_problems = describe_sides(*surveys, has_selection=bool(selection))
    if not (selection or smoothing_problems):
        by_name = {name: value for name, value in tolerances.items() if not re.fullmatch(VALUES, name)}
        resolve_tolerances(by_name, sides[0].parts)  # values can be checked only once the labels are matched
        problems = [*problems, *(problem for side in sides for problem in side.list_unknown_values())]
    raise_problems(FAILURE_HEADING, [*problems, *smoothing_problems])
    return match_structures(sides[0], sides[1], selection)


def check_renamed_overlap(matching: Matching, scores: Sequence[Score]) -> None:
    """Raise UserError if two names were matched by their value alone, and no case confirms that."""
    confirmed = {score.name for score in scores if score.metrics.dice >= CONFIRMING_DICE}
    unconfirmed = {score.name for score in scores if score.metrics.outcome != "absent"} - confirmed
    check_renamed(matching, [one for one in matching.structures if one.other_name and one.name in unconfirmed])


def evaluate_masks(
    reference: Path,
    predicted: Path,
    *,
    labels_file: Path | None,
    selection: Sequence[str],
    tolerances: Mapping[str, Any],
    any_origin: bool,
    patterns: Sequence[str] | None = None,
) -> list[Score]:
    """Check the label values of all cases, and then score them.

    Args:
        reference: A directory of reference masks, or one file.
        predicted: A directory of predicted masks, or one file.
        labels_file: The references' label names. The default is the dataset.json beside them.
        selection: The structures to score, each as NAME, NAME=VALUE or NAME=REFERENCE:PREDICTED. Empty means all.
        tolerances: NSD tolerances in mm, by label name or value. The empty name sets the default.
        any_origin: Whether masks of one shape and orientation match regardless of their origin.
        patterns: The path templates of the references and of the predictions.
    """
    pairs, contents, problems = inspect_pairs(*find_pairs(reference, predicted, patterns), any_origin, {})
    directories = [path if path.is_dir() else path.parent for path in (reference, predicted)]
    surveys = (
        survey_masks("reference", directories[0], contents[0], labels_file),
        survey_masks("prediction", directories[1], contents[1]),
    )
    matching = match_surveys(surveys, problems, selection, tolerances)
    scores = score_pairs(pairs, matching, tolerances)
    if not labels_file:
        check_renamed_overlap(matching, scores)
    return scores
