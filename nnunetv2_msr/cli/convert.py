"""The arguments of `nnUNetv2_msr convert`."""

import argparse
from pathlib import Path

from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint, the directory of a MONAI bundle, or a bundle's Hugging Face id")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-o", dest="output", type=Path, help="the model directory to create")
    add("-d", dest="number", type=int, help="an unused data set number, to create the model in nnUNet_results instead")


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.weights.convert import convert_checkpoint

    model_directory, model = convert_checkpoint(arguments.source, arguments.output or arguments.number)
    print(f"By its {len(model.labels) + 1} classes, this is {model.credit}.\nIt takes {model}.")
    print(f"Wrote {model_directory}")
    return 0
