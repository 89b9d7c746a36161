"""The arguments of `nnUNetv2_msr import`."""

import argparse
from pathlib import Path

from nnunetv2_msr.cli.common import add_patient, console_log, parse_named_values
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.runtime.imports import suspend_garbage_collection
from nnunetv2_msr.utils.settings import Count, Positive, parse_value, read_presets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, help="the directory that holds the images and masks")
    add("-d", dest="number", type=int, required=True, help="an unused data set number, from 1 to 999")
    add("--name", help="the data set's name (default: the name in dataset.json, or else that of the directory)")
    add(
        "--preset",
        choices=list(read_presets("datasets")),
        help="the layout of a public data set, as its owners distribute it",
    )
    add("--labels", type=Path, metavar="DIRECTORY", help="the directory of the masks, if it is not found automatically")
    add(
        "--channels",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the channel names, such as CT or T1 T2; required without a dataset.json or a preset",
    )
    add(
        "--pattern",
        nargs=2,
        metavar=("IMAGES", "MASKS"),
        help="path templates for any other layout, such as '{case}/{channel}.nii.gz' '{case}/rois/{structure}.nii.gz'",
    )
    add(
        "--label_names",
        nargs="+",
        metavar="VALUE=NAME",
        help="the names of the label values, such as 1=liver 4=tumor, or one file of them; 7=background drops a value",
    )
    add(
        "--structures",
        nargs="+",
        default=[],
        metavar="NAME[=A+B]",
        help="import only these structures; NAME=A renames A, and NAME=A+B merges A and B",
    )
    add(
        "--overlap_priority",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the structures that keep the voxels of an overlap, highest priority first",
    )
    add(
        "--missing_structures",
        choices=("background", "skip"),
        help="if a case's mask does not name a structure, treat the structure as absent or skip the case",
    )
    add_patient(parser)
    add(
        "--test",
        type=float,
        metavar="AMOUNT",
        help="hold out patients as a test set: a fraction if AMOUNT is below 1, and otherwise a count",
    )
    add("--seed", type=int, default=0, help="the seed that selects the test patients (default: %(default)s)")
    add("--trust_arrays", action="store_true", help="ignore the header of each mask, and use that of its image")


def _parse_label_names(texts: list[str]) -> dict[int, str]:
    from nnunetv2_msr.images.masks.label_files import read_label_names

    if len(texts) == 1 and ("=" not in texts[0] or Path(texts[0]).is_file()):
        return read_label_names(Path(texts[0]))
    return parse_value(parse_named_values(texts, "--label_names"), dict[Count, str], "--label_names")


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.importing.dataset import import_dataset
        from nnunetv2_msr.importing.directories import create_directory_layout
        from nnunetv2_msr.importing.presets import create_preset_layout

    test = parse_value(arguments.test or None, Positive | None, "--test")
    with console_log():
        if not arguments.preset:
            layout = create_directory_layout(
                arguments.directory, arguments.labels, arguments.channels, arguments.pattern
            )
        elif arguments.labels or arguments.channels or arguments.label_names or arguments.pattern:
            raise UserError("A preset defines the layout. Leave out --labels, --channels, --label_names and --pattern.")
        else:
            layout = create_preset_layout(arguments.directory, arguments.preset)
        if arguments.label_names:
            layout.name_labels(_parse_label_names(arguments.label_names))
        layout.name, layout.patient = arguments.name or layout.name, arguments.patient or layout.patient
        layout.trust_arrays |= arguments.trust_arrays
        layout.selection, layout.overlap_priority = arguments.structures, arguments.overlap_priority
        layout.missing_structures = arguments.missing_structures
        print(f"Wrote {import_dataset(layout, arguments.number, test=test, seed=arguments.seed)}")
    return 0
