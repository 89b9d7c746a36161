"""The arguments of `nnUNetv2_msr predict`: those of nnUNetv2_predict, and ours."""

import argparse
import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from nnunetv2_msr.cli.common import add_orientation, console_log
from nnunetv2_msr.cli.flags import translate_parameters
from nnunetv2_msr.datasets.paths import find_dataset_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.inference.startup import start_process
from nnunetv2_msr.runtime.gpus import get_gpu_environment, list_equal_gpus

if TYPE_CHECKING:
    from nnunetv2_msr.inference.predictor import Predictor

MAX_LISTED_CASES = 20


def _parse_device(name: str) -> str:
    if not re.fullmatch("cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not cuda, cuda:N, cpu or mps")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", dest="source", type=Path, required=True, help="a directory of scans and DICOM series, or one file")
    add("-o", dest="output", type=Path, required=True, help="the directory for the masks")
    add = parser.add_argument_group("the model: -m, or -d and -c").add_argument
    add("-m", dest="model", type=Path, help="the directory that holds plans.json and fold_0")
    add("-d", dest="dataset", help="name or number of the data set in nnUNet_results")
    add("-c", dest="configuration")
    add("-tr", dest="trainer", default="nnUNetTrainer", help="default: %(default)s")
    add("-p", dest="plans", default="nnUNetPlans", help="default: %(default)s")
    add("-f", dest="folds", nargs="+", help="default: every fold that was trained")
    add("-chk", dest="checkpoint", help="default: the final checkpoint")
    add = parser.add_argument_group("input").add_argument
    add("-prev_stage_predictions", type=Path, metavar="DIRECTORY", help="the masks that a cascade refines")
    add_orientation(parser)
    add("--template", type=Path, metavar="FILE", help="register each head to this image, for a model in its space")
    add("--skip_intensity_check", action="store_true", help="accept scans on another scale than the training set")
    add("--accept_unfamiliar", action="store_true", help="accept an implausible mask of a scan of another kind")
    add("-num_parts", type=int, default=1, help="split the cases among this many commands")
    add("-part_id", type=int, default=0, help="which of them this is, from 0")
    add("--continue_prediction", "--c", action="store_true", help="keep the cases that are done")
    add = parser.add_argument_group("output").add_argument
    add(
        "--output_format",
        nargs="+",
        action="extend",
        choices=("nifti", "dicom_seg", "rtstruct", "seg_nrrd"),
        help="nifti replaces the scan's format as that of the mask, and each of the others adds a file",
    )
    add("--consecutive_labels", action="store_true", help="write nnU-Net's values, not those given to import")
    add("--save_probabilities", action="store_true", help="for nnUNetv2_ensemble")
    add("--save_uncertainty", action="store_true", help="save the probability that each voxel's label is wrong")
    add("--postprocess", nargs="?", const=True, default=False, metavar="PKL", help="apply the model's, or this file's")
    add("--overlays", action="store_true", help="save an image of each mask on its scan")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true")
    speed = parser.add_argument_group("speed")
    speed.add_argument("-device", type=_parse_device, help="cuda (default: all GPUs), cuda:N (one GPU), cpu or mps")
    speed.add_argument("-step_size", type=float, default=0.5, help="between tiles, as a fraction of one (default: 0.5)")
    add = speed.add_mutually_exclusive_group().add_argument
    add("--disable_tta", action="store_true", help="no mirrors")
    add("--mirror_axes", type=int, nargs="+", metavar="AXIS", help="only these of the model's mirror axes")
    add = speed.add_argument
    add("--precision", choices=("auto", "float32"), default="auto", help="default: 16 bits where they are faster")
    add("-npp", type=int, default=os.environ.get("nnUNet_npp"), help="threads that read and preprocess")
    add("-nps", type=int, default=os.environ.get("nnUNet_nps"), help="threads that write")
    add("--disable_quality", action="store_true", help="no quality_score, flags or review.html")
    add("--not_on_device", action="store_true", help="sum the tiles in the host's memory")


def _find_model_directory(arguments: argparse.Namespace) -> Path:
    if bool(arguments.model) == bool(arguments.dataset) or (arguments.dataset and not arguments.configuration):
        raise UserError("Name the model by its directory with -m, or with -d DATASET -c CONFIGURATION.")
    if arguments.model:
        return arguments.model
    from nnunetv2_msr.model.directory import ModelDirectory  # imports NumPy

    dataset = find_dataset_directory("nnUNet_results", arguments.dataset)
    directory = ModelDirectory.from_names(dataset, arguments.trainer, arguments.plans, arguments.configuration).path
    if not directory.is_dir():
        models = ", ".join(model.name for model in ModelDirectory.find_all(dataset)) or "none"
        raise UserError(f"There is no model {directory}. Check -tr, -p and -c. The data set's models are: {models}.")
    return directory


def _create_predictor(arguments: argparse.Namespace) -> "Predictor":
    directory = _find_model_directory(arguments)
    device_type, _, index = (arguments.device or "cuda").partition(":")
    if index:  # so that no library creates a context on another GPU
        os.environ.update(get_gpu_environment(int(index)))
    with start_process(uses_cuda=device_type == "cuda"):
        from nnunetv2_msr.inference.predictor import Predictor
        from nnunetv2_msr.model.directory import FINAL_CHECKPOINT

        gpus = list_equal_gpus() if device_type == "cuda" else []
        if index and not gpus:
            raise UserError(f"-device {arguments.device} is not among the GPUs that PyTorch sees.")
        return Predictor(
            directory,
            folds=arguments.folds,
            checkpoint=arguments.checkpoint or FINAL_CHECKPOINT,
            device=gpus or arguments.device,
            step_size=arguments.step_size,
            mirror=arguments.mirror_axes or not arguments.disable_tta,
            precision=arguments.precision,
            orientation=arguments.orientation,
            template=arguments.template,
            postprocess=arguments.postprocess,
            check_intensities=not arguments.skip_intensity_check,
            assess_quality=not arguments.disable_quality,
            accept_unfamiliar=arguments.accept_unfamiliar,
            consecutive_labels=arguments.consecutive_labels,
            sums_on_device=not arguments.not_on_device,
            load_in_background=True,
        )


def run(arguments: argparse.Namespace) -> int:
    with console_log(logging.DEBUG if arguments.verbose else logging.INFO):
        results = _create_predictor(arguments).predict_folder(
            arguments.source,
            arguments.output,
            save_probabilities=arguments.save_probabilities,
            save_uncertainty=arguments.save_uncertainty,
            overlays=arguments.overlays,
            output_format=arguments.output_format,
            resume=arguments.continue_prediction,
            previous_stage=arguments.prev_stage_predictions,
            parts=arguments.num_parts,
            part=arguments.part_id,
            readers=arguments.npp,
            writers=arguments.nps,
            progress=not arguments.disable_progress_bar,
            format_message=translate_parameters,
        )
    from nnunetv2_msr.inference.directory.shared_files import RESULTS_TABLE, REVIEW_PAGE, SharedFiles

    counts = Counter(result.status for result in results)
    table, page = map(SharedFiles(arguments.output).find_file, (RESULTS_TABLE, REVIEW_PAGE))
    print(f"{counts['done']} done, {counts['kept']} kept, {counts['failed']} failed. See {table}.")
    if any(result.quality_score is not None for result in results):
        print(f"{sum(bool(result.flags) for result in results)} flagged. {page} shows the cases, worst first.")
    if failed := [result.case for result in results if result.status == "failed"]:
        remainder = f" and {len(failed) - MAX_LISTED_CASES} more" if len(failed) > MAX_LISTED_CASES else ""
        raise UserError(f"These cases failed: {', '.join(failed[:MAX_LISTED_CASES])}{remainder}")
    return 0
