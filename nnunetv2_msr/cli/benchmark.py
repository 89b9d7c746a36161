"""The arguments of `nnUNetv2_msr benchmark`."""

import argparse
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nnunetv2_msr.cli.common import (
    add_device,
    add_patient,
    add_structures,
    add_tolerance,
    console_log,
    parse_named_values,
    parse_tolerances,
)
from nnunetv2_msr.cli.report_options import add_report_arguments, parse_directories, read_report_options
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.report.ownership import check_output_directory
from nnunetv2_msr.runtime.imports import suspend_garbage_collection

if TYPE_CHECKING:
    from nnunetv2_msr.benchmark.results import ModelResult

STAGE_DIRECTORY = "first_stage_masks"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", dest="dataset", required=True, help="the name or number of a data set in nnUNet_raw")
    add("-o", dest="output", type=Path, required=True, help="the directory for the report, test masks and logs")
    add(
        "--models",
        nargs="+",
        default=[],
        metavar="MODEL",
        help="the models to compare, each as TRAINER:CONFIGURATION[:PLANS] or as the directory of a trained model",
    )
    add("--variants", type=Path, metavar="JSON", help="a file that defines further models, each with its own settings")
    add(
        "--fractions",
        type=float,
        nargs="+",
        default=[],
        metavar="FRACTION",
        help="also train each model on these fractions of the training patients",
    )
    add("-f", dest="folds", type=int, nargs="+", help="the folds to train and score (default: all)")
    budget = parser.add_argument_group("the budget of each fold of each model (default: each trainer's own)")
    duration = budget.add_mutually_exclusive_group()
    duration.add_argument("--minutes", type=float, help="the training time")
    duration.add_argument("--epochs", type=int, help="the number of epochs, in place of --minutes")
    budget.add_argument("--iterations", type=int, help="the number of steps in an epoch")
    add(
        "--test",
        type=Path,
        nargs=2,
        metavar=("IMAGES", "LABELS"),
        help="the directories of a test set (default: the data set's imagesTs and labelsTs, if they exist)",
    )
    add_structures(parser, "the test set's masks")
    add_patient(parser)
    add_tolerance(parser)
    add_device(parser)
    add("--disable_tta", action="store_true", help="predict without test-time mirroring")
    add("--dry_run", action="store_true", help="list the jobs and their estimated time without running them")
    add(
        "--slurm",
        nargs="*",
        metavar="OPTION=VALUE",
        help="run the jobs on Slurm, with these sbatch options, such as partition=gpu",
    )
    add("--masks", nargs="+", default=[], metavar="NAME=DIRECTORY", help="add the masks of other tools to the report")
    add_report_arguments(parser)


def _format_predict_command(dataset: str, directory_name: str, output: str, flags: list[str]) -> str:
    from nnunetv2_msr.model.directory import ModelDirectory

    trainer, plans, configuration = ModelDirectory(Path(directory_name)).split_name()
    flags = ["-o", output, "-d", dataset, "-c", configuration, "-tr", trainer, "-p", plans, *flags]
    return f"  nnUNetv2_msr predict -i new_scans {shlex.join(flags)}"


def _format_predict_commands(dataset: str, model: "ModelResult", *, mirror: bool) -> Iterator[str]:
    """Yield the commands that predict with the plans name, folds and post-processing that the report scored."""
    from nnunetv2_msr.inference.postprocessing import POSTPROCESSING_FILE

    common_flags = [] if mirror else ["--disable_tta"]
    flags = ["-f", *map(str, model.folds), *common_flags]
    if model.previous_stage_name:
        yield _format_predict_command(dataset, model.previous_stage_name, STAGE_DIRECTORY, common_flags)
        flags += ["-prev_stage_predictions", STAGE_DIRECTORY]
    if model.postprocessing and model.cv_mask_directory:
        flags += ["--postprocess", str((model.cv_mask_directory / POSTPROCESSING_FILE).absolute())]
    yield _format_predict_command(dataset, model.directory_name, "masks", flags)


def run(arguments: argparse.Namespace) -> int:
    from nnunetv2_msr.benchmark.variants import BUDGET_SETTINGS, read_variants

    budget = {name: value for name in BUDGET_SETTINGS if (value := vars(arguments)[name]) is not None}
    variants = read_variants(arguments.models, arguments.variants, budget, arguments.fractions)
    slurm = None if arguments.slurm is None else parse_named_values(arguments.slurm, "--slurm")
    check_output_directory(arguments.output, is_benchmark=True)
    if slurm is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the jobs outlive a login node that shuts down
    with suspend_garbage_collection():
        from nnunetv2_msr.benchmark.data import read_data
        from nnunetv2_msr.benchmark.dry_run import describe_jobs
        from nnunetv2_msr.benchmark.outside import prepare_report
        from nnunetv2_msr.benchmark.report.writer import write_report
        from nnunetv2_msr.benchmark.runner import create_schedule, run_benchmark

    with console_log():
        data = read_data(
            arguments.dataset, arguments.patient, arguments.test, arguments.structures, is_dry_run=arguments.dry_run
        )
        device = arguments.device or (None if slurm is None else "cuda")  # a login node has no GPU to detect
        schedule = create_schedule(
            data, variants, arguments.output, folds=arguments.folds, device=device, mirror=not arguments.disable_tta
        )
        options, tolerances = read_report_options(arguments), parse_tolerances(arguments.nsd_tolerance)
        names, directories = [variant.name for variant in variants], parse_directories(arguments.masks, "--masks")
        report_inputs = prepare_report(data, schedule.folds, names, directories, options, tolerances)
        if arguments.dry_run:
            print(describe_jobs(schedule))
            return 0
        results = run_benchmark(
            schedule, tolerances=tolerances, slurm_options=slurm, paper_scoring=options.paper_scoring
        )
        print(write_report(results, arguments.output, report_inputs))
    for model in results.trained_models:
        commands = _format_predict_commands(results.dataset_name, model, mirror=schedule.mirror)
        print(f"To predict with {model.name}:", *commands, sep="\n", flush=True)
    if results.failures:
        raise UserError(
            "The report is incomplete. Run the same command again to retry:\n- " + "\n- ".join(results.failures)
        )
    return 0
