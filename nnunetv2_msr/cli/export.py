"""The arguments of `nnUNetv2_msr export`."""

import argparse
from pathlib import Path

from nnunetv2_msr.cli.common import add_orientation, console_log
from nnunetv2_msr.runtime.imports import suspend_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="model", type=Path, required=True, help="the model directory, which holds plans.json and the folds")
    add("-o", dest="output", type=Path, required=True, help="the directory for the ONNX files and model.json")
    add("-f", dest="folds", nargs="+", help="the folds to export (default: every fold that was trained)")
    add("-chk", dest="checkpoint", help="the checkpoint's file name (default: checkpoint_final.pth)")
    add_orientation(parser)


def run(arguments: argparse.Namespace) -> int:
    with suspend_garbage_collection():
        from nnunetv2_msr.exporting.directory import DESCRIPTION_FILE, export_model
        from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, ModelDirectory
        from nnunetv2_msr.model.loading import TrainedModel

    model = TrainedModel(ModelDirectory(arguments.model), arguments.folds, arguments.checkpoint or FINAL_CHECKPOINT)
    with console_log():
        custom_steps = export_model(model, arguments.output, arguments.orientation)
    print(f"Wrote {arguments.output / DESCRIPTION_FILE} and the folds {' '.join(model.folds)}.")
    if custom_steps:
        print(f'Its "preprocessing" is null, because it cannot describe {"; ".join(custom_steps)}.')
    return 0
