"""Decides which structure a voxel gets where several overlap, because a label map holds only one."""

import logging
import shlex
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.names import MAX_LISTED_NAMES, find_name
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples
from nnunetv2_msr.images.masks.segments import MAX_BORDER_FRACTION, PairCounts

log = logging.getLogger(__name__)
MIN_NESTED_FRACTION = 0.9  # of the smaller structure: from it on, it lies within the larger one
MAX_LOST_FRACTION = 0.8  # of the larger structure in any case: beyond it, the two are duplicates
MIN_CHECKED_VOXELS = 50  # a structure at the edge of the field of view may be smaller


def _find_values(requested: Sequence[str], names: Mapping[int, str]) -> list[int]:
    values = {name: value for value, name in names.items()}
    matches = {name: find_name(name, values) for name in requested}
    if unknown := [name for name, match in matches.items() if match is None]:
        listed = format_examples(values, MAX_LISTED_NAMES)
        raise UserError(f"--overlap_priority names {unknown[0]}, but the labels are {listed}.")
    return list(dict.fromkeys(values[match] for match in matches.values() if match))


def choose_priority(
    counts_by_case: Mapping[str, PairCounts], names: Mapping[int, str], requested: Sequence[str]
) -> tuple[list[int], list[Problem]]:
    """Return the values that overlap, each winning over the later ones, and the overlaps that have no clear winner.

    `requested` names come first. The others follow by ascending median size, in one order for all cases.
    """
    sizes, cases_by_pair = defaultdict(list), defaultdict(list)
    for case, counts in counts_by_case.items():
        for (first, second), count in counts.items():
            if first == second:
                sizes[first].append(count)
            else:
                cases_by_pair[first, second].append(case)
    requested_values = _find_values(requested, names)
    overlapping = {value for pair in cases_by_pair for value in pair}
    priority = [value for value in requested_values if value in overlapping]
    priority += sorted(overlapping - {*priority}, key=lambda value: (statistics.median(sizes[value]), value))
    resolved, texts, undecided = [], [], set()
    for pair, cases in cases_by_pair.items():
        winner, loser = sorted(pair, key=priority.index)
        counts_list = [counts_by_case[case] for case in cases]
        shared_count = sum(counts[pair] for counts in counts_list)
        fraction = shared_count / sum(counts[winner, winner] for counts in counts_list)
        is_border = shared_count <= MAX_BORDER_FRACTION * min(sum(sizes[winner]), sum(sizes[loser]))
        is_duplicate = any(
            counts[pair] > MAX_LOST_FRACTION * counts[loser, loser]
            and (counts[pair] >= MIN_CHECKED_VOXELS or not is_border)
            for counts in counts_list
        )
        # One order holds for all cases, so in some the loser may be the smaller, as a tumor within its organ is.
        is_erased = any(counts[loser, loser] < min(counts[winner, winner], 2 * counts[pair]) for counts in counts_list)
        is_clear = (is_border or fraction >= MIN_NESTED_FRACTION) and not (is_duplicate or is_erased)
        if winner in requested_values or is_clear:
            resolved.append((shared_count, f"{names[winner]} over {names[loser]} ({shared_count:,} voxels)"))
        else:
            undecided.add(winner)
            worst = max(cases, key=lambda case: counts_by_case[case][pair] / counts_by_case[case][loser, loser])
            texts.append(
                f"{fraction:.0%} of {names[winner]} is also {names[loser]} in {len(cases)} cases, such as {worst}."
            )
    if resolved and not texts:
        examples = format_examples(text for _, text in sorted(resolved, reverse=True))
        log.warning("A voxel has one label, so in %d overlaps one structure wins: %s.", len(resolved), examples)
    example = [names[value] for value in priority if value in undecided or value in requested_values]
    advice = (
        "A voxel has one label. Leave structures out with --structures, or list those that win an overlap, the "
        f"first over the later ones, as in {shlex.join(['--overlap_priority', *example])}."
    )
    return priority, [Problem(ProblemKind.OVERLAP, text, advice) for text in texts]
