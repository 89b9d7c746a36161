"""Pairs the reference and the prediction of each case."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import group_cases
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.discovery import (
    MaskFiles,
    check_pairing,
    count_label_maps,
    find_mask_files,
    pair_cases,
    select_masks,
)
from nnunetv2_msr.images.masks.pairing import (
    get_pairing_key,
    get_path_parts,
    get_short_key,
    get_short_stem,
    is_structure_name,
    pair_masks,
)
from nnunetv2_msr.images.masks.patterns import PathPattern, group_masks, suggest_evaluate_pattern
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples
from nnunetv2_msr.images.masks.segments import combine_sources, holds_one_structure
from nnunetv2_msr.images.sources import index_masks

log = logging.getLogger(__name__)


class MaskSet(NamedTuple):
    """One side's masks by case."""

    masks: dict[str, Source]
    short_names: dict[str, str]
    images: dict[str, Source]  # that lie beside the masks


class SourcePair(NamedTuple):
    reference: Source
    predicted: Source | None  # None counts as an empty mask
    image: Source | None = None


def _create_mask_set(sources: Sequence[Source], path: Path) -> MaskSet:
    masks = index_masks(sources, path, "Select one with --pattern.")
    return MaskSet(masks, {case: get_short_stem(get_path_parts(mask)) for case, mask in masks.items()}, {})


def _find_mask_set(path: Path, files: MaskFiles) -> MaskSet:
    """Index the masks in `files` by case.

    In a tree that also holds images, a case has the name that `predict` gives its image.
    """
    masks = select_masks(files)
    mask_names = {mask.name for mask in masks.others}
    images = [source for source in files.others if source.name not in mask_names]
    if not (images and masks.sources) or count_label_maps(images):
        return _create_mask_set(files.sources, path)
    paired = pair_cases(group_cases(images, 1), masks)
    if paired.problems:  # as with several channels, each of which extends a mask's name
        mask_keys = {get_short_key(mask) for mask in masks.sources}
        are_channels = all(
            get_short_key(image)[:-1] in mask_keys or get_short_key(image) in mask_keys for image in images
        )
        return _create_mask_set((masks if are_channels else files).sources, path)
    sources = {case.name: case.sources[0] for case in paired.cases if case.name in paired.masks}
    return MaskSet(paired.masks, {case: get_short_stem(get_path_parts(one)) for case, one in sources.items()}, sources)


def _group_structure_directories(side: MaskSet) -> MaskSet:
    """Take case1/liver, case1/spleen, case2/liver and so on as structures, if the files are binary."""
    parts_by_directory = defaultdict(list)
    for mask in side.masks.values():
        parts_by_directory[PurePosixPath(mask.name).parent].append((get_path_parts(mask)[-1], mask))
    name_counts = Counter(name for parts in parts_by_directory.values() for name, _ in parts)
    largest = max(parts_by_directory.values(), key=len)
    if (
        side.images
        or len(largest) < 2
        or max(name_counts.values()) < 2
        or not all(map(is_structure_name, name_counts))
        or not all(re.search(r"\d", str(directory)) for directory in parts_by_directory)
        or not holds_one_structure([mask for _, mask in largest])
    ):
        return side
    cases = {"_".join(directory.parts): parts for directory, parts in parts_by_directory.items()}
    return MaskSet({case: combine_sources(case, parts) for case, parts in cases.items()}, {c: c for c in cases}, {})


def _pair_names(cases: MaskSet, masks: MaskSet) -> tuple[dict[str, Source], list[Problem], list[str]]:
    """Return the mask of each of `cases` that has one, the conflicts, and the names of the other masks."""
    # Pairing reads a mask's name from its stem and path, and a mask beside an image has that image's.
    proxies = {case: masks.images.get(case, mask) for case, mask in masks.masks.items()}
    proxies = {
        case: Source(case, one.extension, one.name, one.files, masks.masks[case].open) for case, one in proxies.items()
    }
    pairing = pair_masks(cases.short_names, list(proxies.values()))
    found, problems = check_pairing(pairing, [mask for mask in proxies.values() if mask.name in pairing.cases])
    return found, problems, [case for case, mask in proxies.items() if mask.name not in pairing.cases]


def _match_patterns(files: Sequence[MaskFiles], patterns: Sequence[str]) -> tuple[list[MaskSet], list[Problem]]:
    compiled = [PathPattern(text, "structure") for text in patterns]
    known_cases = {
        match["case"]
        for pattern, own in zip(compiled, files, strict=True)
        for _, match in (pattern.match_sources(own.sources) if "structure" not in pattern.fields else ())
    }
    sides, problems = [], []
    for pattern, own in zip(compiled, files, strict=True):
        masks, conflicts = check_pairing(group_masks(pattern.match_sources(own.sources, known_cases)), [])
        sides.append(MaskSet(masks, {}, {}))
        problems += conflicts
    return sides, problems


def _pair_sides(
    references: MaskSet, predictions: MaskSet, *, missing_as_empty: bool
) -> tuple[dict[str, SourcePair], list[str], list[str], list[Problem]]:
    """Return the pairs, the references and the predictions that are in none, and the conflicts."""
    found, problems, extra = _pair_names(references, predictions)
    if found:
        pairs = {
            case: SourcePair(
                references.masks[case], mask, references.images.get(case) or predictions.images.get(mask.stem)
            )
            for case, mask in found.items()
        }
        for case, mask in references.masks.items() if missing_as_empty else ():
            pairs.setdefault(case, SourcePair(mask, None, references.images.get(case)))
        return pairs, [case for case in references.masks if case not in pairs], extra, problems
    found, problems, missing = _pair_names(predictions, references)  # as with a reference for each structure
    pairs = {
        case: SourcePair(mask, predictions.masks[case], predictions.images.get(case)) for case, mask in found.items()
    }
    return pairs, missing, [case for case in predictions.masks if case not in found], problems


def _warn_of_inexact_names(pairs: Mapping[str, SourcePair]) -> None:
    texts = [
        f"{pair.predicted.name} with {pair.reference.name}"
        for case, pair in pairs.items()
        if pair.predicted and get_pairing_key(case) != get_pairing_key(pair.predicted.stem)
    ]
    if texts:
        log.warning("%d predictions are paired by similar names: %s.", len(texts), format_examples(texts))


def find_pairs(
    reference: Path, predicted: Path, patterns: Sequence[str] | None, *, missing_as_empty: bool = False
) -> tuple[dict[str, SourcePair], list[Problem]]:
    """Pair the masks at two paths, each a directory or one file. `patterns` are those of `--pattern`.

    Without them, `missing_as_empty` turns a reference that has no prediction from a problem into a pair.
    """
    files = [find_mask_files(path) for path in (reference, predicted)]
    for path, own in zip((reference, predicted), files, strict=True):
        if not own.sources:
            raise UserError(f"{path} holds no masks.")
    if reference.is_file() and predicted.is_file():
        return {files[0].sources[0].stem: SourcePair(files[0].sources[0], files[1].sources[0])}, []
    if patterns:
        (references, predictions), problems = _match_patterns(files, patterns)
        pairs = {
            c: SourcePair(mask, predictions.masks[c]) for c, mask in references.masks.items() if c in predictions.masks
        }
        missing, extra = ([case for case in side.masks if case not in pairs] for side in (references, predictions))
    else:
        references, predictions = _find_mask_set(reference, files[0]), _find_mask_set(predicted, files[1])
        pairs, missing, extra, problems = _pair_sides(
            *map(_group_structure_directories, (references, predictions)), missing_as_empty=missing_as_empty
        )
        if not pairs:
            pairs, missing, extra, problems = _pair_sides(references, predictions, missing_as_empty=missing_as_empty)
        _warn_of_inexact_names(pairs)
    advice = "" if patterns or not extra else suggest_evaluate_pattern(files[0].sources, files[1].sources)
    if predicted.is_file():
        texts = [f"{case} has no reference in {reference}." for case in extra]
    else:
        texts = [f"{case} has no prediction in {predicted}." for case in missing]
        if extra and reference.is_dir():
            log.warning("%d predictions have no reference and are left out: %s.", len(extra), format_examples(extra))
    return dict(sorted(pairs.items())), problems + [Problem(ProblemKind.MISSING_MASK, text, advice) for text in texts]


def find_predictions(references: Mapping[str, Source], predicted: Path) -> tuple[dict[str, Source], list[Problem]]:
    """Return the mask in the directory `predicted` of each case of `references` that has one, and the conflicts."""
    cases = MaskSet(dict(references), {case: case for case in references}, {})
    predictions = _find_mask_set(predicted, find_mask_files(predicted))
    found, problems, _ = _pair_names(cases, _group_structure_directories(predictions))
    if not found:
        found, problems, _ = _pair_names(cases, predictions)
    _warn_of_inexact_names({case: SourcePair(references[case], mask) for case, mask in found.items()})
    return found, problems


def select_pairs(
    references: Mapping[str, Source], predictions: Mapping[str, Source], cases: Sequence[str]
) -> tuple[dict[str, SourcePair], list[Problem]]:
    """Pair masks that are already named by case."""
    problems = [
        Problem(ProblemKind.MISSING_MASK, f"{case} has no prediction.") for case in cases if case not in predictions
    ]
    return {case: SourcePair(references[case], predictions[case]) for case in cases if case in predictions}, problems
