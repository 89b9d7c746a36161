"""The arguments of `nnUNetv2_msr pseudolabel`."""

import argparse
from pathlib import Path

from nnunetv2_msr.cli.common import add_device, add_orientation, add_patient, console_log
from nnunetv2_msr.cli.flags import translate_parameters
from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", dest="source", type=Path, required=True, help="the directory of unlabelled scans")
    add(
        "-m",
        dest="models",
        type=Path,
        nargs="+",
        required=True,
        help="the directories of the teachers: the models that label the scans",
    )
    add("-f", dest="folds", nargs="+", help="the folds of each teacher (default: every fold that was trained)")
    add("-d", dest="number", type=int, required=True, help="an unused number for the new data set")
    add(
        "--assume_new",
        action="store_true",
        help="if the teachers' data set is not in nnUNet_raw, declare that no scan is a renamed case of it",
    )
    add_orientation(parser)
    add_patient(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.importing.pseudolabels import create_dataset

    options = {name: getattr(arguments, name) for name in ("folds", "patient", "device", "orientation", "assume_new")}
    with console_log():
        dataset = create_dataset(
            arguments.source, arguments.models, arguments.number, format_message=translate_parameters, **options
        )
    print(f"Wrote {dataset}")
    return 0
