"""The arguments of `nnUNetv2_msr compare`."""

import argparse
from pathlib import Path

from nnunetv2_msr.cli.common import add_patient, console_log, parse_tolerances
from nnunetv2_msr.cli.evaluate import add_scoring_arguments
from nnunetv2_msr.cli.report_options import add_report_arguments, parse_directories, read_report_options
from nnunetv2_msr.report.ownership import check_output_directory
from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, help="the directory of reference masks")
    add("masks", nargs="+", metavar="NAME=DIRECTORY", help="a name for each tool, and the directory of its masks")
    add("-o", dest="output", type=Path, required=True, help="the directory for the report")
    add(
        "--images",
        type=Path,
        metavar="DIRECTORY",
        help="the scans on which the report draws the masks (default: those beside the references)",
    )
    add_scoring_arguments(parser)
    add_patient(parser)
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    directories = parse_directories(arguments.masks, "compare")
    check_output_directory(arguments.output, is_benchmark=False)
    with suspend_garbage_collection():
        from nnunetv2_msr.report.directories import compare_directories
        from nnunetv2_msr.report.writer import save_report

    arguments.output.mkdir(parents=True, exist_ok=True)  # fails before the scoring
    with console_log():
        report = compare_directories(
            arguments.reference,
            directories,
            read_report_options(arguments),
            labels_file=arguments.labels,
            selection=arguments.structures,
            tolerances=parse_tolerances(arguments.nsd_tolerance),
            any_origin=arguments.any_origin,
            patient_pattern=arguments.patient,
            image_directory=arguments.images,
        )
        print(save_report(report, arguments.output))
    return 0
