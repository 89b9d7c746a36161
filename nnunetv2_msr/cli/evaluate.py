"""The arguments of `nnUNetv2_msr evaluate`."""

import argparse
from pathlib import Path

from nnunetv2_msr.cli.common import add_structures, add_tolerance, console_log, parse_tolerances
from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `compare` takes too."""
    add = parser.add_argument
    add(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a file with the label names of the references (default: the dataset.json beside them)",
    )
    add_structures(parser, "the references")
    add_tolerance(parser)
    add(
        "--any_origin",
        action="store_true",
        help="accept two masks of the same shape and orientation even if their headers place them differently",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, help="the directory of reference masks, or one file")
    add("predicted", type=Path, help="the directory of masks to score, or one file")
    add("-o", dest="output", type=Path, required=True, help="the directory for metrics.csv and summary.csv")
    add(
        "--pattern",
        nargs=2,
        metavar=("REFERENCES", "PREDICTIONS"),
        help="path templates for names that do not pair, such as '{case}/rois/{structure}.nii.gz' '{case}.nii.gz'",
    )
    add_scoring_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.evaluation.scoring import evaluate_masks
        from nnunetv2_msr.evaluation.summary import format_summary, write_tables

    with console_log():
        scores = evaluate_masks(
            arguments.reference,
            arguments.predicted,
            labels_file=arguments.labels,
            selection=arguments.structures,
            tolerances=parse_tolerances(arguments.nsd_tolerance),
            any_origin=arguments.any_origin,
            patterns=arguments.pattern,
        )
    write_tables(scores, arguments.output)
    print(f"{format_summary(scores)}\n\nEach case is in {arguments.output / 'metrics.csv'}.")
    return 0
