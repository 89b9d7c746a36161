"""Checks the orientations of a preprocessed training set, and selects the reader that reproduces them."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchgenerators.utilities.file_and_folder_operations import load_pickle

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.orientation import get_reader_geometry, read_header_geometry
from nnunetv2_msr.images.readers.orienting import ORIENTABLE_READERS, format_reader_name
from nnunetv2_msr.images.target_orientations import DatasetOrientation, analyze_orientations, select_case_orientation
from nnunetv2_msr.model.plans import Plans
from nnunetv2_msr.networks.families import FAMILIES

HEADER_BYTES, MAX_FRAME_BYTES = 4096, 2**18
LOCATIONS_KEY = pickle.SHORT_BINUNICODE + b"\x0fclass_locations"
AS_STORED_ADVICE = (
    'If the headers are wrong and the arrays are right, set "orientation": "as_stored" (docs/settings.md).'
)


def read_case_header(file: Path) -> dict[str, Any]:
    """Return the properties of a preprocessed case that precede `class_locations`, which takes 320 kB per label."""
    with file.open("rb") as stream:
        header, separator, _ = stream.read(HEADER_BYTES).partition(LOCATIONS_KEY)
    if not separator:
        return load_pickle(file)
    # Ends the dict before that key. The padding completes the current frame, and is never interpreted.
    return pickle.loads(header + pickle.SETITEMS + pickle.STOP + bytes(MAX_FRAME_BYTES))


def check_label_geometries(orientation: DatasetOrientation, label_files: Mapping[str, str], reader: str) -> None:
    """Raise a UserError if a case's labels would be reoriented differently from its image."""
    targets = orientation.targets
    for case, image in orientation.geometries.items():
        if (label := read_header_geometry(label_files[case], reader)) is None:
            continue
        if label.orientation != image.orientation:
            raise UserError(
                f"The image of {case} is stored as {image.orientation} and its labels as {label.orientation}. "
                f"Save both in one orientation, and preprocess again. {AS_STORED_ADVICE}"
            )
        if select_case_orientation(targets, label) != select_case_orientation(targets, image):
            raise UserError(
                f"The image of {case} has the spacing {image.spacing.round(3).tolist()} and its labels "
                f"{label.spacing.round(3).tolist()}. Save the labels with the image's header, and preprocess again."
            )


def _format_replanning_advice(family: str, reader: str) -> str:
    if (entry := FAMILIES[family]).has_planner:
        return (
            f"Run `nnUNetv2_plan_and_preprocess -d ID -pl {entry.planner_name}`, and train with -p {entry.plans_name}."
        )
    return (
        f'Add "overwrite_image_reader_writer": "{reader}" to dataset.json, and run '
        "`nnUNetv2_plan_and_preprocess -d ID --clean`."
    )


def select_model_reader(plans: Plans, files: Sequence[Path], extension: str, family: str) -> str:
    """Return the reader that orients new scans as the cases in the .pkl `files`. Mixed orientations are an error."""
    reader = plans["image_reader_writer"]
    if reader not in ORIENTABLE_READERS:
        return reader
    orientation = analyze_orientations({file.stem: get_reader_geometry(read_case_header(file)) for file in files})
    if not orientation.geometries:
        return reader
    model_reader = format_reader_name(reader, *orientation.targets)
    if cases := orientation.reoriented_cases:
        geometry = orientation.geometries[cases[0]]
        raise UserError(
            "The training cases are stored in different orientations, and these plans would mix them: "
            f"{cases[0]} ({geometry.orientation}) should be {select_case_orientation(orientation.targets, geometry)}, "
            f"and is one of {len(cases)} to reorient. {_format_replanning_advice(family, model_reader)} "
            f"{AS_STORED_ADVICE}"
        )
    label_directory = files[0].parents[1] / "gt_segmentations"
    label_files = {case: str(label_directory / (case + extension)) for case in orientation.geometries}
    check_label_geometries(orientation, label_files, reader)
    return model_reader
