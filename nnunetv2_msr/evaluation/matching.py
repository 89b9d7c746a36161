"""Matches the label values of the references with those of the predictions, by structure."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mask_labels import FLAG, MaskLabels, Values, format_selection, format_values
from nnunetv2_msr.images.masks.decoding import MaskDecoder
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.images.masks.names import IGNORE, MAX_LISTED_NAMES, find_name, resolve_names
from nnunetv2_msr.images.masks.numbering import PRIORITY_KEY, get_source_values
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.utils.settings import parse_value

log = logging.getLogger(__name__)
VALUES = r"[1-9]\d*(?:\+[1-9]\d*)*"
SELECTION = re.compile(rf"(.*?)(?:=({VALUES})(?::({VALUES}))?)?", re.DOTALL)
PLACEHOLDER_NAME = re.compile(r"(label_|Segment_)?\d+")


class Structure(NamedTuple):
    name: str
    reference: Values
    predicted: Values
    other_name: str | None = None  # the predictions' name, if only equal source values connect it with `name`


class Matching(NamedTuple):
    structures: list[Structure]
    ignored: int | None  # in the references
    is_exhaustive: bool = False  # any other value in a mask is an error
    decoders: tuple[MaskDecoder, MaskDecoder] = (MaskDecoder(), MaskDecoder())  # of the references and predictions


def match_identically(labels: Mapping[str, Any]) -> Matching:
    """Return the matching for masks that all hold the values of `labels`."""
    return Matching(
        [Structure(name, parts, parts) for name, parts in get_structures(labels).items()], labels.get(IGNORE), True
    )


def _pair_names(reference_names: Iterable[str], predicted_names: Iterable[str]) -> dict[str, str]:
    """Pair names, ignoring case, separators and word order, unless two names of one side would then be equal."""
    sides = [list(reference_names), list(predicted_names)]
    keyed = [{tuple(sorted(re.findall(r"[^\W_]+", name.casefold()))): name for name in names} for names in sides]
    if any(len(by_key) < len(names) for by_key, names in zip(keyed, sides, strict=True)):
        pairs = {name: name for name in sides[0] if name in sides[1]}
    else:
        pairs = {name: keyed[1][key] for key, name in keyed[0].items() if key in keyed[1]}
    first, second = (
        [name for name in side if name not in used] for side, used in zip(sides, (pairs, pairs.values()), strict=True)
    )
    return pairs | {
        name: match for name in first if (match := find_name(name, second)) and find_name(match, first) == name
    }


def _match_descriptions(reference: MaskLabels, predicted: MaskLabels) -> dict[str, Structure]:
    """Match structures by name, and else by source value unless a shared name has two source values.

    The result has the descriptions' values.
    """
    names = _pair_names(reference.parts, predicted.parts)
    share_values = all({*reference.get_source_parts(a)} == {*predicted.get_source_parts(b)} for a, b in names.items())
    if reference.is_named or predicted.is_named:  # their values are only indices
        share_values, all_names = False, [*reference.parts, *predicted.parts]
        if len(reference.parts) == len(predicted.parts) == 1 and any(map(PLACEHOLDER_NAME.fullmatch, all_names)):
            names = {all_names[0]: all_names[1]}
    by_source = {predicted.source_values[value]: value for parts in predicted.parts.values() for value in parts}
    matches = {}
    for name, parts in reference.parts.items():
        if name in names:
            matches[name] = Structure(name, parts, predicted.parts[names[name]])
        elif share_values and by_source.keys() >= {*reference.get_source_parts(name)}:
            values = tuple(by_source[value] for value in reference.get_source_parts(name))
            other = next((other for other, own in predicted.parts.items() if {*own} == {*values}), None)
            is_renamed = other and not any(map(PLACEHOLDER_NAME.fullmatch, (name, other)))
            matches[name] = Structure(name, parts, values, other if is_renamed else None)
    return matches


def _check_unmatched(reference: MaskLabels, predicted: MaskLabels, matches: Mapping[str, Structure]) -> None:
    matched_values = {value for structure in matches.values() for value in structure.predicted}
    only_reference = format_examples((name for name in reference.parts if name not in matches), MAX_LISTED_NAMES)
    only_predicted = format_examples(
        (name for name, parts in predicted.parts.items() if not matched_values >= {*parts}), MAX_LISTED_NAMES
    )
    if only_reference and only_predicted:
        raise UserError(
            f"Only the references have {only_reference}, and only the predictions {only_predicted}. List the "
            f"structures to score after {FLAG}: each as NAME, or as NAME=VALUE with the predictions' name and the "
            f"references' {'name' if reference.is_named else 'value'}."
        )
    for names, side in ((only_reference, reference), (only_predicted, predicted)):
        if names:
            log.warning("Only the %ss have these labels, which are not scored: %s.", side.role, names)


def _replace_names(text: str, reference: MaskLabels, predicted: MaskLabels) -> str:
    """Replace the names in NAME=REFERENCE:PREDICTED by values, on the sides whose masks name their structures."""
    name, _, given = text.partition("=")
    if not (given and (reference.is_named or predicted.is_named)):
        return text
    parts = [given] if find_name(given, reference.parts) else given.split(":", 1)
    values = [
        format_values(side.parts[match][0] for match in resolve_names(part, side.parts)) if side.is_named else part
        for side, part in zip((reference, predicted), parts, strict=False)
    ]
    return f"{name}={':'.join(values)}"


def _parse_selection(selection: Sequence[str]) -> dict[str, list[Values]]:
    """Return for each name the references' and then the predictions' values, as far as they are given."""
    parsed = {}
    for text in selection:
        match = SELECTION.fullmatch(text)
        if not match or not match[1] or match[1] in parsed:
            raise UserError(f"{FLAG} takes NAME, NAME=VALUE or NAME=REFERENCE:PREDICTED, each NAME once, not {text!r}.")
        parsed[match[1]] = [tuple(map(int, values.split("+"))) for values in match.groups()[1:] if values]
    return parsed


def _resolve_structure(
    name: str, given: list[Values], reference: MaskLabels, predicted: MaskLabels, matches: Mapping[str, Structure]
) -> Structure:
    """Return the structure `name` with the values that the masks store."""
    if len(given) == 2:
        return Structure(name, given[0], given[1])
    predicted_parts = predicted.parts.get(find_name(name, predicted.parts) or "")
    if given and predicted_parts:
        return Structure(name, given[0], predicted.get_stored_values(predicted_parts))
    if given and not (reference.is_named or predicted.is_own or get_source_values(predicted.description)):
        return Structure(name, given[0], given[0])
    match = matches.get(find_name(name, matches) or "") or next(
        (one for one in matches.values() if one.predicted == predicted_parts), None
    )
    if match is None:
        raise UserError(
            f"{FLAG} names {name}, but the references have {', '.join(reference.parts)} and the predictions "
            f"{', '.join(predicted.parts)}. Give NAME=VALUE with the predictions' name, or NAME=REFERENCE:PREDICTED."
        )
    values = given[0] if given else reference.get_stored_values(match.reference)
    return Structure(name, values, predicted.get_stored_values(match.predicted), None if given else match.other_name)


def create_decoder(
    side: MaskLabels, other: MaskLabels, scored: Mapping[str, tuple[Values, Values]], ignored: Values = ()
) -> MaskDecoder:
    """Read only the segments that matter, and resolve overlaps as `import` did for the model of the `other` side.

    `scored` has each structure's values in `side` and in `other`.
    """
    if not side.segment_names:
        return side.decoder
    priority: list[int] = []
    own_values = {theirs: own for own, theirs in scored.values()}
    for name in parse_value(other.description.get(PRIORITY_KEY, []), list[str], f'"{PRIORITY_KEY}" in dataset.json'):
        same_name = side.get_stored_values(side.parts.get(find_name(name, side.parts) or "", ()))
        priority += own_values.get(other.get_stored_values(other.parts.get(name, ())), same_name)
    values = side.decoder.segment_values
    for name, (own, _) in scored.items():
        if cases := [case for case, names in side.segment_names.items() if {*own}.isdisjoint(map(values.get, names))]:
            text = "%d %ss do not name %s, so it counts as empty there: %s."
            log.warning(text, len(cases), side.role, name, format_examples(cases))
    needed = {*priority, *ignored, *(value for own, _ in scored.values() for value in own)}
    segment_values = {name: value for name, value in values.items() if value in needed}
    return side.decoder._replace(segment_values=segment_values, priority=list(dict.fromkeys(priority)))


def match_structures(reference: MaskLabels, predicted: MaskLabels, selection: Sequence[str]) -> Matching:
    """Match the structures in `selection` or, if it is empty, all that both sides have."""
    matches = _match_descriptions(reference, predicted)
    selected = _parse_selection([_replace_names(text, reference, predicted) for text in selection])
    ignored = selected.pop(IGNORE, [])
    if not selected:
        _check_unmatched(reference, predicted, matches)
    selected = selected or {name: [] for name in matches}
    found = [_resolve_structure(name, given, reference, predicted, matches) for name, given in selected.items()]
    if not found:
        raise UserError("The masks hold nothing but background.")
    ignored_values = ignored[0] if ignored else reference.get_stored_values(reference.get_ignored_parts())
    scored_values = {value for structure in found for value in structure.reference}
    decoders = (
        create_decoder(
            reference, predicted, {one.name: (one.reference, one.predicted) for one in found}, ignored_values
        ),
        create_decoder(predicted, reference, {one.name: (one.predicted, one.reference) for one in found}),
    )
    return Matching(
        found, next((value for value in ignored_values if value not in scored_values), None), False, decoders
    )


def check_renamed(matching: Matching, unconfirmed: Sequence[Structure]) -> None:
    """Raise UserError if any structures are `unconfirmed`: their names differ, and only their source value is equal."""
    if unconfirmed:
        first, values = unconfirmed[0], {one.other_name or one.name: one.reference for one in matching.structures}
        raise UserError(
            f"The references' {first.name} and the predictions' {first.other_name} have the same source value, but may "
            f"be different structures. Add this, without the pairs that differ: {format_selection(values)}."
        )
