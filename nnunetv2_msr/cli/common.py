"""Arguments and logging that the subcommands share."""

import argparse
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnunetv2_msr.cli.flags import FlagFormatter
from nnunetv2_msr.errors import UserError


def add_device(parser: Any, *others: str) -> None:
    parser.add_argument(
        "-device", choices=("cuda", "cpu", *others), help="the device to run on (default: cuda if a GPU is available)"
    )


@contextmanager
def console_log(level: int = logging.INFO) -> Iterator[None]:
    """Show the package's messages, above a progress bar if there is one."""
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    tqdm.set_lock(threading.RLock())  # its default lock starts multiprocessing's resource tracker
    logger = logging.getLogger("nnunetv2_msr")
    logger.setLevel(level)
    logger.handlers = [handler := logging.StreamHandler()]
    handler.setFormatter(FlagFormatter())
    with logging_redirect_tqdm([logger]):
        yield


def add_orientation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--orientation",
        help="the orientation of a stock model's training set, such as RAS, or as_stored to reorient no scan",
    )


def add_patient(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patient",
        metavar="PATTERN",
        help=r"a regular expression for the patient in a case's name, such as 'patient\d+' (default: inferred)",
    )


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nsd_tolerance",
        nargs="+",
        default=[],
        metavar="MM",
        help="the tolerance of the normalized surface Dice: MM for all structures, and NAME=MM for one "
        "(default: 2; in pixels for images without a spacing)",
    )


def add_structures(parser: argparse.ArgumentParser, references: str) -> None:
    parser.add_argument(
        "--structures",
        nargs="+",
        default=[],
        metavar="NAME[=VALUE]",
        help=f"score only these structures; liver=5 also gives a structure's label value in {references}",
    )


def parse_named_values(texts: Sequence[str], flag: str) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if not all(name and value for name, _, value in pairs) or len({name for name, *_ in pairs}) < len(pairs):
        raise UserError(f"{flag} takes pairs of the form A=B, each A once, not {' '.join(texts)}.")
    return {name: value for name, _, value in pairs}


def parse_tolerances(texts: Sequence[str]) -> dict[str, str]:
    """Parse MM and NAME=MM. A key is a label's name or value, or "" for all other labels."""
    return {name: value for name, _, value in (text.rpartition("=") for text in texts)}
