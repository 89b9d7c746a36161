"""Pairs mask files with cases by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from nnunetv2_msr.datasets.patients import SCAN_FIELD
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.segments import combine_sources, holds_one_structure

LABEL_WORDS = "labels?|d?seg(mentation)?s?|masks?|msk|gt|annotations?|rtstruct"
IMAGE_WORDS = "images?|imgs?|imaging|vol(ume)?s?|scans?|ct|mri?"
LABEL_WORD = re.compile(rf"(?<![a-z])({LABEL_WORDS})(?![a-z])", re.IGNORECASE)
ROLE_WORD = re.compile(rf"(?<![a-z])({LABEL_WORDS}|{IMAGE_WORDS})(?![a-z])", re.IGNORECASE)
MODALITY_WORD = re.compile("(?<![a-z])(ct|mr)i?(?![a-z])")
RATER_NAME = re.compile(r"(rater|reader|observer|annotator|expert|manual)[\W_]?([a-z]|\d+)?", re.IGNORECASE)
TOKEN = re.compile(r"[^\W_]+")

Key = tuple[str, ...]


@dataclass
class Pairing:
    masks: dict[str, list[Source]] = field(default_factory=dict)  # by case; several are a conflict
    cases: dict[str, list[str]] = field(default_factory=dict)  # by Source.name of each mask; several are a conflict

    def add(self, case: str, mask: Source, parts: Sequence[Source] = ()) -> None:
        self.masks.setdefault(case, []).append(mask)
        for part in parts or [mask]:
            self.cases.setdefault(part.name, []).append(case)


def _find_tokens(name: str) -> list[re.Match[str]]:
    tokens = list(TOKEN.finditer(ROLE_WORD.sub(lambda word: " " * len(word[0]), name)))
    return tokens[:-1] if len(tokens) > 1 and tokens[-1][0] == "0000" else tokens


def get_pairing_key(name: str) -> Key:
    """Return the tokens of `name` without role words. img0001 and label0001, or c_3_0000 and c_3_seg, have one key."""
    return tuple(token[0].casefold() for token in _find_tokens(name))


def _differ_in_modality(first: str, second: str) -> bool:
    """Return whether one name has CT and the other MR. Their pairing keys may be equal."""
    modalities = [set(MODALITY_WORD.findall(name.casefold())) for name in (first, second)]
    return all(modalities) and modalities[0].isdisjoint(modalities[1])


def get_path_parts(source: Source) -> list[str]:
    """Return the directories and the file name without its extension."""
    has_extension = source.extension and source.name.lower().endswith(source.extension)
    return list(PurePosixPath(source.name[: -len(source.extension)] if has_extension else source.name).parts) or [""]


def get_short_stem(parts: Sequence[str]) -> str:
    """Join a path's parts, without the directories that its file name repeats. A BIDS file name stands alone."""
    *directories, stem = parts
    if stem.startswith("sub-"):
        return stem
    repeated = [part for part in directories if re.search(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", stem)]
    return "_".join([*(part for part in directories if part not in repeated), stem])


def get_short_key(source: Source) -> Key:
    return get_pairing_key(get_short_stem(get_path_parts(source)))


def is_structure_name(text: str) -> bool:
    """Return whether `text` may name a structure. A number, a frame or a visit identifies a case instead."""
    return bool(re.search(r"[^\W\d_]", SCAN_FIELD.sub("", text)))


def _split_name(name: str) -> Iterator[tuple[Key, str]]:
    """Yield each way to read `name` as a case's key and further text, the longest leading key first."""
    tokens = _find_tokens(name)
    key = tuple(token[0].casefold() for token in tokens)
    for index in reversed(range(1, len(tokens))):
        yield key[:index], name[tokens[index].start() : tokens[-1].end()]
    for index in range(1, len(tokens)):
        yield key[index:], name[tokens[0].start() : tokens[index - 1].end()]


def _match_keys(names: Mapping[str, str], keys: Mapping[Key, list[str]]) -> dict[str, tuple[str, str]]:
    """For each of `names` that extends one of `keys`, return that key's owner and the further text."""
    matches = {}
    for identifier, name in names.items():
        key, text = next(((key, text) for key, text in _split_name(name) if key in keys), ((), ""))
        if is_structure_name(text) and len(keys[key]) == 1 and not _differ_in_modality(identifier, keys[key][0]):
            matches[identifier] = keys[key][0], text
    return matches


def _index_keys(names: Mapping[str, str]) -> dict[Key, list[str]]:
    index = defaultdict(list)
    for identifier, name in names.items():
        index[get_pairing_key(name)].append(identifier)
    return dict(index)


def _pair_equal_names(pairing: Pairing, short_names: Mapping[str, str], masks: Sequence[Source]) -> None:
    rules: list[tuple[Callable[[str], object], Callable[[Source], object]]] = [
        (lambda case: case, lambda mask: mask.stem),
        (get_pairing_key, lambda mask: get_pairing_key(mask.stem)),
        (
            lambda case: get_pairing_key(short_names[case]),
            get_short_key,
        ),
    ]
    for get_case_key, get_mask_key in rules:
        index = defaultdict(list)
        for mask in masks:
            if mask.name not in pairing.cases:
                index[get_mask_key(mask)].append(mask)
        for case in [case for case in short_names if case not in pairing.masks]:
            for mask in index.get(get_case_key(case), ()):
                if not _differ_in_modality(case, mask.stem):
                    pairing.add(case, mask)


def _pair_extended_names(pairing: Pairing, case_names: Mapping[str, str], masks: Sequence[Source]) -> None:
    """Pair case1 with case1_liver and case1_spleen, or with case1_manual; or case1_T2 with case1."""
    by_name = {mask.name: mask for mask in masks}
    mask_names = {mask.name: get_short_stem(get_path_parts(mask)) for mask in masks}
    matches = _match_keys(mask_names, _index_keys(case_names))
    parts_by_case = defaultdict(list)
    for name, (case, text) in matches.items():
        parts_by_case[case].append((text, by_name[name]))
    has_one_suffix = len({text.casefold() for _, text in matches.values()}) == 1
    if has_one_suffix:  # a lone segmentations/liver is still a structure, unlike case1_manual
        name, (_, text) = next(iter(matches.items()))
        *directories, stem = get_path_parts(by_name[name])
        is_structure = stem == text and any(map(LABEL_WORD.fullmatch, directories[1:]))
        has_one_suffix = not (is_structure and holds_one_structure([by_name[name]]))
    for case, parts in parts_by_case.items():
        if has_one_suffix or any(RATER_NAME.fullmatch(text) for text, _ in parts):  # several raters are a conflict
            for _, mask in parts:
                pairing.add(case, mask)
        else:
            pairing.add(case, combine_sources(case, parts), [mask for _, mask in parts])
    if not matches:
        matches = _match_keys(case_names, _index_keys(mask_names))
        has_one_case = Counter(name for name, _ in matches.values())
        for case, (name, _) in matches.items():
            if has_one_case[name] == 1:
                pairing.add(case, by_name[name])


def pair_masks(short_names: Mapping[str, str], masks: Sequence[Source]) -> Pairing:
    """`short_names` has each case's name, with its `get_short_stem`.

    Names that extend each other pair only if no names are equal, so that a stray case1_old never stands in for case1.
    """
    pairing = Pairing()
    _pair_equal_names(pairing, short_names, masks)
    if not pairing.masks:
        _pair_extended_names(pairing, short_names, masks)
    return pairing
