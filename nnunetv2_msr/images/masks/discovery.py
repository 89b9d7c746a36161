"""Finds masks, tells them from the images beside them, and assigns them to cases."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.formats.dicom import find_dicom_segmentations, match_dicom_segmentations
from nnunetv2_msr.images.formats.raster import RASTER_EXTENSIONS
from nnunetv2_msr.images.masks.decoding import decode_values, read_stored_values
from nnunetv2_msr.images.masks.pairing import LABEL_WORD, Pairing, get_path_parts, get_short_stem, pair_masks
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind, format_examples
from nnunetv2_msr.images.masks.segments import combine_sources
from nnunetv2_msr.images.sources import find_masks, is_segmentation_directory, list_files

log = logging.getLogger(__name__)
MAX_SAMPLE_COUNT = 5
MAX_SAMPLE_LABELS = 32  # a file with more values is not recognized as a mask by its content alone


class MaskFiles(NamedTuple):
    """The files that may be masks. In a tree that also holds images, `others` includes those."""

    others: list[Source]
    dicom_segmentations: list[Source]

    @property
    def sources(self) -> list[Source]:
        return self.others + self.dicom_segmentations


def find_mask_files(path: Path) -> MaskFiles:
    """Find the candidate masks at `path`, which is a directory or one file."""
    others = find_masks(path)
    root, files = (path, list_files(path, is_segmentation_directory)[0]) if path.is_dir() else (path.parent, [path])
    used_files = {file for source in others for file in source.files}
    segmentations = find_dicom_segmentations(
        [file for file in files if file not in used_files and file.is_file()], root
    )
    previews = RASTER_EXTENSIONS if segmentations else ()
    return MaskFiles([source for source in others if source.extension not in previews], segmentations)


def is_label_map(source: Source) -> bool:
    """Return whether `source` holds named segments, or background and a few integer values."""
    try:
        if (scan := source.open()).segment_names:
            return True
        values, _, problems = decode_values({"": read_stored_values(scan)}, ())
    except UserError:
        return False
    return not problems and values[""][0] == 0 and len(values[""]) <= MAX_SAMPLE_LABELS


def count_label_maps(sources: Sequence[Source]) -> int:
    """Count the label maps in an evenly spaced sample of `sources`."""
    return sum(map(is_label_map, sources[:: -(-len(sources) // MAX_SAMPLE_COUNT)]))


def _select_by_extension(sources: Sequence[Source]) -> list[Source]:
    """Return the masks of a layout such as 001.bmp beside 001.png, if the content shows which they are."""
    by_extension = defaultdict(list)
    for source in sources:
        by_extension[source.extension].append(source)
    if len(by_extension) != 2 or not set.intersection(*({s.stem for s in group} for group in by_extension.values())):
        return []
    candidates = [group for group in by_extension.values() if count_label_maps(group)]
    return candidates[0] if len(candidates) == 1 else []


def select_masks(files: MaskFiles) -> MaskFiles:
    """Return the masks of a tree that also holds images."""
    # Beside DICOM-SEG or RTSTRUCT files, a series is an image whatever its directory is called.
    candidates = [source for source in files.others if not (files.dicom_segmentations and source.extension == ".dcm")]
    masks = [source for source in candidates if LABEL_WORD.search(source.name)]
    return MaskFiles(masks or _select_by_extension(candidates), files.dicom_segmentations)


def _pair_by_reference(cases: Sequence[Case], segmentations: Sequence[Source]) -> Pairing:
    """Pair each DICOM segmentation with the series that it references. Several of one series are combined."""
    case_names = {source.name: case.name for case in cases for source in case.sources}
    matches = match_dicom_segmentations(segmentations, [source for case in cases for source in case.sources])
    pairing, by_case = Pairing(), defaultdict(list)
    for segmentation, series in zip(segmentations, matches, strict=True):
        if len(names := {case_names[source.name] for source in series}) == 1:
            by_case[names.pop()].append(segmentation)
    for case, found in by_case.items():
        pairing.add(case, found[0] if len(found) == 1 else combine_sources(case, [("", one) for one in found]), found)
    return pairing


def get_short_name(case: Case) -> str:
    is_file_name = len(case.sources) == 1 and case.sources[0].stem == case.name
    return get_short_stem(get_path_parts(case.sources[0])) if is_file_name else case.name


class PairedCases(NamedTuple):
    cases: list[Case]
    masks: dict[str, Source]  # by case
    problems: list[Problem]  # of masks; a case without one is the caller's matter

    @property
    def unpaired_count(self) -> int:
        return len(self.problems) + len(self.cases) - len(self.masks)


def check_pairing(pairing: Pairing, masks: Sequence[Source]) -> tuple[dict[str, Source], list[Problem]]:
    """Return each case's mask, and a problem for each case with several masks and each mask without one case."""
    problems = [
        Problem(ProblemKind.SEVERAL_MASKS, f"{case} has several masks: {format_examples(one.name for one in found)}.")
        for case, found in pairing.masks.items()
        if len(found) > 1
    ]
    for mask in masks:
        if len(owners := pairing.cases.get(mask.name, [])) != 1:
            text = f"The labels {mask.name} belong to {format_examples(owners) or 'no image'}."
            problems.append(Problem(ProblemKind.UNPAIRED_MASK, text))
    return {case: found[0] for case, found in pairing.masks.items()}, problems


def pair_cases(cases: Sequence[Case], files: MaskFiles) -> PairedCases:
    """Pair by DICOM's references, and otherwise by name."""
    referenced = _pair_by_reference(cases, files.dicom_segmentations) if files.dicom_segmentations else Pairing()
    named = pair_masks(
        {case.name: get_short_name(case) for case in cases if case.name not in referenced.masks},
        [mask for mask in files.sources if mask.name not in referenced.cases],
    )
    pairing = Pairing(referenced.masks | named.masks, referenced.cases | named.cases)
    return PairedCases(list(cases), *check_pairing(pairing, files.sources))


def drop_unreferenced_series(cases: Sequence[Case], masks: Mapping[str, Source]) -> list[Case]:
    """Remove the DICOM series without a mask. A study usually holds others beside the segmented one."""
    dropped = {case.name for case in cases if case.name not in masks and case.sources[0].extension == ".dcm"}
    if dropped:
        text = "%d DICOM series are left out, because no segmentation references them: %s."
        log.warning(text, len(dropped), format_examples(sorted(dropped)))
    return [case for case in cases if case.name not in dropped]
