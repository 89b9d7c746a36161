"""The nnUNetv2_msr command. Parses arguments, and imports a subcommand only when it runs."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from nnunetv2_msr.cli import benchmark, compare, convert, demo, evaluate, export, importing, predict, pseudolabel, split
from nnunetv2_msr.cli.flags import translate_parameters
from nnunetv2_msr.runtime.error_reporting import describe_user_error, exit_on_signal
from nnunetv2_msr.runtime.imports import run_without_teardown

COMMANDS = (
    ("import", importing, "check images and masks, and write them to nnUNet_raw as a data set"),
    ("split", split, "write folds by patient for an existing data set"),
    ("predict", predict, "segment a directory of scans with any nnU-Net model"),
    ("evaluate", evaluate, "score masks against reference masks"),
    ("compare", compare, "compare the masks of several tools, and write a report"),
    ("benchmark", benchmark, "train, ensemble and compare models, and write a report"),
    ("convert", convert, "convert published UNesT weights to an nnU-Net model directory"),
    ("export", export, "write a model as ONNX, for use without PyTorch"),
    ("pseudolabel", pseudolabel, "label scans with an ensemble of models, and write them as a data set"),
    ("demo", demo, "train and compare both networks on generated scans"),
)


def _run_doctor(_arguments: argparse.Namespace) -> int:
    from nnunetv2_msr.cli.doctor import print_report

    return 0 if print_report() else 1


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nnUNetv2_msr", description="MSR-UNet and UNesT for nnU-Net v2.")
    parser.add_argument("--version", action="version", version=version("nnunetv2_msr"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, module, summary in COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    summary = "show versions, directories and devices, and check that nnU-Net finds the plugin"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.set_defaults(run=_run_doctor)
    for subparser in (parser, *commands.choices.values()):
        subparser.suggest_on_error = True
    return parser


def _run_command(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no error
    previous_handler = signal.signal(signal.SIGTERM, exit_on_signal)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (text := describe_user_error(error)) is None:
            raise
        print(f"nnUNetv2_msr: {translate_parameters(text)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(argv)
    is_whole_program = argv is None and "torch" not in sys.modules
    if is_whole_program and arguments.run is predict.run:
        return run_without_teardown(partial(_run_command, arguments))
    return _run_command(arguments)
