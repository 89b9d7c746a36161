"""The arguments of `nnUNetv2_msr split`."""

import argparse

from nnunetv2_msr.cli.common import add_patient, console_log
from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-d", dest="dataset", required=True, help="the name or number of a data set")
    add_patient(parser)


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.importing.regrouping import regroup_dataset

    with console_log():
        regroup_dataset(arguments.dataset, arguments.patient)
    return 0
