"""Compares directories of masks from any tools."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_msr.datasets.patients import PATIENTS_FILE, find_patients
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.evaluation.mapping import read_mapping
from nnunetv2_msr.evaluation.mask_pairs import MaskPair
from nnunetv2_msr.evaluation.metrics import get_distance_unit
from nnunetv2_msr.evaluation.tools import Tool, match_tools, resolve_tool_tolerances, score_tool
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.pairing import pair_masks
from nnunetv2_msr.images.masks.problems import format_examples
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.report.comparison import CaseImage, Comparison, create_tool_entry
from nnunetv2_msr.report.groups import read_groups
from nnunetv2_msr.report.methods import join_words
from nnunetv2_msr.report.options import ReportOptions
from nnunetv2_msr.report.writer import Report
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.utils.settings import parse_value

IMAGE_DIRECTORIES = {"labelsTr": "imagesTr", "labelsTs": "imagesTs"}  # as in a data set


def check_directories(directories: Collection[Path]) -> None:
    if invalid := [path for path in directories if not path.is_dir()]:
        raise UserError(f"{invalid[0]} is not a directory.")


def _find_patients(reference: Path, cases: Sequence[str], pattern: str | None) -> dict[str, str]:
    """Use a data set's patients.json for its own labelsTr and labelsTs."""
    directory = reference.parent if reference.name in IMAGE_DIRECTORIES else reference
    content = read_json(file) if (file := directory / PATIENTS_FILE).is_file() else {}
    return find_patients(cases, pattern, parse_value(content, dict[str, str], f"patients in {file}"))


def _find_case_images(reference: Path, image_directory: Path | None, pairs: Sequence[MaskPair]) -> dict[str, Source]:
    """Return the image to draw for each case that has one: in `image_directory`, or else beside the references."""
    images = {pair.case: pair.image for pair in pairs if pair.image}
    sibling = reference.with_name(IMAGE_DIRECTORIES[reference.name]) if reference.name in IMAGE_DIRECTORIES else None
    if directory := image_directory or (sibling if sibling and sibling.is_dir() else None):
        found = pair_masks({pair.case: pair.case for pair in pairs}, find_images(directory)).masks
        if image_directory and (missing := [pair.case for pair in pairs if pair.case not in found]):
            raise UserError(f"--images {image_directory} has no image named as {format_examples(missing)}.")
        images |= {case: sources[0] for case, sources in found.items()}
    return images


def check_shared_structures(tools: Sequence[Tool]) -> None:
    names = {tool.name: [one.name for one in tool.matching.structures] for tool in tools}
    if not set.intersection(*map(set, names.values())):
        listed = "; ".join(f"{name} has {format_examples(own)}" for name, own in names.items())
        raise UserError(f"No structure is shared by all tools, so they cannot be ranked: {listed}.")


def compare_directories(
    reference: Path,
    directories: Mapping[str, Path],
    options: ReportOptions,
    *,
    labels_file: Path | None,
    selection: Sequence[str],
    tolerances: Mapping[str, Any],
    any_origin: bool,
    patient_pattern: str | None,
    image_directory: Path | None,
) -> Report:
    """Check all inputs, and then score each of `directories` against `reference`.

    Args:
        reference: The directory of reference masks.
        directories: Each tool's directory of masks, by its name.
        options: What is tested and shown.
        labels_file: The references' label names. The default is the dataset.json beside them.
        selection: The structures to score, as for `evaluate_masks`.
        tolerances: NSD tolerances in mm, by label name or value. The empty name sets the default.
        any_origin: Whether masks of one shape and orientation match regardless of their origin.
        patient_pattern: A regular expression for the patient in a case's name.
        image_directory: The scans on which masks are drawn.
    """
    check_directories([reference, *directories.values(), *filter(None, [image_directory])])
    options.check_baseline(directories)
    tools = match_tools(
        reference,
        directories,
        labels_file=labels_file,
        selection=selection,
        mappings=read_mapping(options.mapping_file, directories),
        any_origin=any_origin,
        missing_as_empty=options.missing_as_empty,
    )
    check_shared_structures(tools)
    reference, pairs = reference.resolve(), tools[0].pairs
    patients = _find_patients(reference, [pair.case for pair in pairs], patient_pattern)
    groups, images = read_groups(options.groups_file, patients), _find_case_images(reference, image_directory, pairs)
    by_name = resolve_tool_tolerances(tolerances, tools)
    entries = [
        create_tool_entry(tool, score_tool(tool, by_name, paper_scoring=options.paper_scoring), patients)
        for tool in tools
    ]

    def open_image(case: str) -> CaseImage | None:
        return ([images[case].open()], []) if case in images else None

    note = "Whether a tool was trained on these cases is not known here."
    comparison = Comparison(
        "masks", "Scores", note, entries, get_distance_unit(pairs[0].target.grid), open_image, groups
    )
    methods = (
        f"We scored the masks of {join_words(directories)} against the references in {comparison.describe_cases()}."
    )
    title = reference.parent.name if reference.name in IMAGE_DIRECTORIES else reference.name
    return Report(title, [comparison], options, [methods], case_lists={"The cases are": patients})
