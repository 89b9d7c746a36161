"""The arguments of the report, which `compare` and `benchmark` share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from nnunetv2_msr.cli.common import parse_named_values
from nnunetv2_msr.report.options import ReportOptions


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the report").add_argument
    add("--baseline", metavar="NAME", help="test each model against this one (default: all pairs, on the mean Dice)")
    add("--groups", type=Path, metavar="CSV", help="a table that assigns cases or patients to subgroups, such as sites")
    add("--paper_scoring", action="store_true", help="add a table that uses the scoring rules of the MSR-UNet paper")
    add("--mapping", type=Path, metavar="CSV", help="a table that gives each tool's label values for each structure")
    add(
        "--missing_as_empty",
        action="store_true",
        help="if a tool has no mask for a case, score an empty mask instead of failing",
    )


def read_report_options(arguments: argparse.Namespace) -> ReportOptions:
    return ReportOptions(
        baseline=arguments.baseline,
        groups_file=arguments.groups,
        paper_scoring=arguments.paper_scoring,
        mapping_file=arguments.mapping,
        missing_as_empty=arguments.missing_as_empty,
    )


def parse_directories(texts: Sequence[str], flag: str) -> dict[str, Path]:
    """Parse NAME=DIRECTORY. Not every shell expands a ~ after the equals sign."""
    return {name: Path(path).expanduser() for name, path in parse_named_values(texts, flag).items()}
