"""Checks a benchmark's masks, and matches a test set's labels with the data set's, before any model is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnunetv2_msr.benchmark.results import CaseSet
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mask_labels import MaskContent, MaskSurvey, describe_sides, read_content, survey_masks
from nnunetv2_msr.evaluation.mask_pairs import MaskPair
from nnunetv2_msr.evaluation.matching import check_renamed, match_structures
from nnunetv2_msr.evaluation.scoring import map_pairs
from nnunetv2_msr.images.cases import open_case
from nnunetv2_msr.images.grid import describe_grid_difference
from nnunetv2_msr.images.masks.labels import get_channel_names, read_mask
from nnunetv2_msr.images.masks.names import find_name
from nnunetv2_msr.images.masks.problems import raise_problems
from nnunetv2_msr.images.masks.segments import list_parts
from nnunetv2_msr.images.scans import Scan

IMPORT_ADVICE = "`nnUNetv2_msr import` writes a data set that nnU-Net reads correctly."


def _check_segment_values(mask: Scan, labels: Mapping[str, Any], values_by_name: dict[str, int]) -> None:
    """Check the stored value of each segment. `values_by_name` collects those that `labels` does not name."""
    stored = read_mask(mask)
    for name, segment in mask.read_segments(mask):
        for value in np.unique(stored[segment]).tolist():
            expected = labels.get(find_name(name, labels) or "") or values_by_name.setdefault(name, value)
            if value not in np.atleast_1d(expected):
                raise UserError(
                    f"{mask.name} stores {name} as {value}, but the data set as {expected}, and nnU-Net trains on "
                    f"the values. {IMPORT_ADVICE}"
                )


def check_training_files(training: CaseSet, labels: Mapping[str, Any]) -> None:
    """Refuse files that nnU-Net would read otherwise than their viewers show them."""
    values_by_name: dict[str, int] = {}
    for name, case in training.cases.items():
        mask = training.labels[name].open()
        if training.labels[name].stem != name:
            raise UserError(f"nnU-Net needs the mask of {name} under that name, not as {mask.name}. {IMPORT_ADVICE}")
        for scan in (mask, *(source.open() for source in case.sources)):
            if scan.exif_orientation != 1:
                raise UserError(f"{scan.name} has an EXIF orientation, which nnU-Net ignores. {IMPORT_ADVICE}")
        if mask.segment_names:
            _check_segment_values(mask, labels, values_by_name)


def _read_test_content(pair: MaskPair) -> MaskContent:
    for part in list_parts(pair.scans[0]):
        # A series that is resampled accepts a mask on its stored slices, but its prediction will not.
        is_volume = not (part.segment_names or part.grid.is_2d)
        if is_volume and (difference := describe_grid_difference(part.grid, pair.target.grid)):
            raise UserError(f"{part.name} is not on its image's grid: {difference}.")
    return read_content(pair.scans[0], pair.target)


def match_test_labels(test: CaseSet, description: Mapping[str, Any], selection: Sequence[str]) -> CaseSet:
    """Return `test` with its labels matched to `description`, whose values the predictions hold and whose names the
    report uses.
    """
    heading = f"The test labels in {test.label_directory} cannot be scored"
    channel_names = get_channel_names(description)
    images = {name: open_case(case, channel_names)[0] for name, case in test.cases.items()}
    # The image stands in for the prediction, which will have its grid.
    pairs = [MaskPair(name, (test.labels[name].open(), image), image, False) for name, image in images.items()]
    contents, problems = map_pairs(_read_test_content, pairs, "Checking")
    raise_problems(heading, problems)
    reference, predicted, problems = describe_sides(
        survey_masks("reference", test.label_directory, contents),
        MaskSurvey("prediction", None, {}, description, is_own=True),
        has_selection=bool(selection),
    )
    raise_problems(heading, problems or ([] if selection else reference.list_unknown_values()))
    matching = match_structures(reference, predicted, selection)
    check_renamed(matching, [structure for structure in matching.structures if structure.other_name])

    def check_segments(pair: MaskPair) -> None:
        matching.decoders[0].read_segments(pair.scans[0], pair.target)

    raise_problems(
        heading, map_pairs(check_segments, [one for one in pairs if one.scans[0].segment_names], "Checking")[1]
    )
    names = {frozenset(values): name for name, values in predicted.parts.items()}
    renamed = [one._replace(name=names.get(frozenset(one.predicted), one.name)) for one in matching.structures]
    return replace(test, matching=matching._replace(structures=renamed))
