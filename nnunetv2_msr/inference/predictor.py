"""The Python interface to prediction. docs/prediction.md describes it."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from msgspec import Meta

from nnunetv2_msr.backends import select_device
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.inference.arrays import ArrayHandler, create_array_case
from nnunetv2_msr.inference.configuration import ModelOptions, configure_model
from nnunetv2_msr.inference.directory.devices import FurtherDevices
from nnunetv2_msr.inference.directory.options import DirectoryOptions
from nnunetv2_msr.inference.directory.output_formats import OutputFormat, parse_output_formats
from nnunetv2_msr.inference.directory.records import CaseResult
from nnunetv2_msr.inference.directory.run import DirectoryRun
from nnunetv2_msr.inference.engine import DEFAULT_STEP_SIZE
from nnunetv2_msr.inference.spool import ProbabilityMode
from nnunetv2_msr.model.context import is_stock_label_manager
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT
from nnunetv2_msr.preprocessing.formats import has_2d_images
from nnunetv2_msr.runtime.threads import count_allocated_cores, get_default_thread_count
from nnunetv2_msr.utils.settings import Count, Size, parse_value

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
Device = str | torch.device
MIN_STEP_SIZE = 0.05


def _resolve_devices(device: Device | Sequence[Device] | None) -> list[torch.device]:
    """Only the first device must work. A further one is checked by its worker."""
    if device is None:
        device = select_device()
    try:
        first, *others = map(torch.device, [device] if isinstance(device, Device | int) else device)
    except (RuntimeError, TypeError, ValueError):
        raise UserError(f"`device={device!r}` is invalid. Pass cpu, cuda or cuda:N, or a list of them.") from None
    for one in (first, *others):
        if one.type == "cuda" and one.index and one.index >= (count := torch.cuda.device_count()):
            raise UserError(f"`device={str(one)!r}` does not exist. The number of visible GPUs is {count}.")
    first = select_device(first)
    if first.type == "cuda" and first.index is None:  # each thread has a current device of its own
        first = torch.device("cuda", torch.cuda.current_device())
    return [first, *others]


def _resolve_thread_count(count: int | None, parameter: str) -> int:
    return parse_value(get_default_thread_count(count_allocated_cores()) if count is None else count, Count, parameter)


class Predictor:
    """Loads any nnU-Net model once, for any number of scans.

    Args:
        model_folder: The directory that contains plans.json, dataset.json and the folds.
        folds: The folds whose logits are averaged. By default, every fold that was trained.
        checkpoint: The checkpoint's file name in each fold.
        device: By default, CUDA if it is available, and otherwise the CPU. Given several, `predict_folder` divides
            the cases among them, and starts a process for each but the first.
        step_size: The distance between tiles as a fraction of the patch size, from 0.05 to 1.
        mirror: True for test-time mirroring along all axes that the model allows, False for none, or the axes.
        precision: "auto" computes in 16 bits where that is faster, and "float32" never does.
        orientation: That of the training set, such as "RAS", for a model that does not record it. "as_stored"
            disables reorientation.
        template: An image of a head, for a model that was trained in its space. Each scan is corrected with N4 and
            registered to it, and the mask is returned on the scan's own grid.
        postprocess: True for the post-processing that was selected for the model, or the path of a
            postprocessing.pkl.
        check_intensities: Whether to reject a scan whose intensity scale differs from the training set's.
        assess_quality: Whether to give each mask a quality score and flags, and to write review.html.
        accept_unfamiliar: Whether to return the mask of a scan that is unlike the training set even if it is
            implausible. By default, and with `assess_quality`, such a case fails.
        sums_on_device: Whether to accumulate logits on `device`, rather than in host memory.
        consecutive_labels: Whether masks have nnU-Net's consecutive label values, rather than the imported ones.
        load_in_background: Whether the weights are only checked here, and copied to `device` by a thread while the
            first scans are read.

    Raises:
        UserError: If an argument is invalid, or the model cannot be loaded.
    """

    def __init__(
        self,
        model_folder: PathLike,
        *,
        folds: Sequence[int | str] | int | str | None = None,
        checkpoint: str = FINAL_CHECKPOINT,
        device: Device | Sequence[Device] | None = None,
        step_size: float = DEFAULT_STEP_SIZE,
        mirror: bool | Sequence[int] = True,
        precision: Literal["auto", "float32"] = "auto",
        orientation: str | None = None,
        template: PathLike | None = None,
        postprocess: bool | PathLike = False,
        check_intensities: bool = True,
        assess_quality: bool = True,
        accept_unfamiliar: bool = False,
        sums_on_device: bool = True,
        consecutive_labels: bool = False,
        load_in_background: bool = False,
    ) -> None:
        options = ModelOptions(
            directory=Path(model_folder),
            folds=[folds] if isinstance(folds, int | str) else folds and list(folds),
            checkpoint=checkpoint,
            step_size=parse_value(step_size, Annotated[float, Meta(ge=MIN_STEP_SIZE, le=1)], "`step_size`"),
            mirror=mirror,
            reduced_precision=parse_value(precision, Literal["auto", "float32"], "`precision`") == "auto",
            orientation=orientation,
            template=None if template is None else Path(template),
            postprocess=postprocess if isinstance(postprocess, bool) else bool(postprocess) and Path(postprocess),
            check_intensities=check_intensities,
            assess_quality=assess_quality,
            accept_unfamiliar=accept_unfamiliar,
            sums_on_device=sums_on_device,
            consecutive_labels=consecutive_labels,
        )
        first_device, *further_devices = _resolve_devices(device)
        model = options.open_model()
        self._model, self._fold_count = configure_model(model, options, first_device), len(model.folds)
        context, policy, engine = model.context, self._model.orientation_policy, self._model.pipeline.engine
        self._further_devices = FurtherDevices(further_devices, options, len(model.folds) * len(engine.flips))
        if load_in_background:
            model.check_weights()
            pool = ThreadPoolExecutor(1)
            pool.submit(engine.get_networks, options.reduced_precision)  # after an error, the first use tries again
            pool.shutdown(wait=False)
        else:
            engine.get_networks(options.reduced_precision)
        log.info("%s, folds %s, on %s.", model.directory.path.resolve().name, " ".join(model.folds), first_device)
        if not has_2d_images(context):
            level = logging.INFO if policy.is_known else logging.WARNING
            log.log(level, "Orientation: %s (%s).", " or ".join(policy.targets) or "as stored", policy.reason)

    def _check_probabilities(self, is_requested: ProbabilityMode, parameter: str) -> None:
        if is_requested and self._model.pipeline.register:
            raise UserError(f"`{parameter}=True` is not supported with a template. Omit one of the two.")

    def predict_folder(
        self,
        source: PathLike,
        output: PathLike,
        *,
        cases: Collection[str] | None = None,
        save_probabilities: ProbabilityMode = False,
        save_uncertainty: bool = False,
        overlays: bool = False,
        output_format: OutputFormat | Collection[OutputFormat] | None = None,
        fold_outputs: Sequence[PathLike] = (),
        resume: bool = False,
        previous_stage: PathLike | None = None,
        parts: int = 1,
        part: int = 0,
        readers: int | None = None,
        writers: int | None = None,
        progress: bool = False,
        back_up_conflicts: bool = False,
        format_message: Callable[[str], str] = str,
    ) -> list[CaseResult]:
        """Predict the scans in `source`, and write their masks and predictions.csv to `output`.

        Args:
            source: A directory, which is searched recursively, or one file.
            output: The output directory. It is created if necessary.
            cases: The names of the cases to predict. By default, all.
            save_probabilities: True to write the files that nnUNetv2_ensemble reads, or "rounded" for far smaller
                ones, in steps of 1/1024.
            save_uncertainty: Whether to save each voxel's probability that its label is wrong, in percent.
            overlays: Whether to save an image of each mask on its scan.
            fold_outputs: A directory for each fold, which receives that fold's own masks from the same pass. They are
                not post-processed, and replace any file of their name.
            output_format: One or more formats. "nifti" replaces the scan's format as that of the mask. "dicom_seg",
                "rtstruct" and "seg_nrrd" each add a file, in a subdirectory of that name.
            resume: Whether to keep each mask whose scan, weights and settings are unchanged.
            previous_stage: The directory of the masks that the second stage of a cascade refines.
            parts: The number of calls among which the cases are divided.
            part: The index of this call, from 0 to `parts` - 1.
            readers: The number of threads that read and preprocess. By default, half the cores, and at most 8.
            writers: The number of threads that write, with the same default.
            progress: Whether to show a progress bar.
            back_up_conflicts: Whether every case gets its default name and this model's mask. Conflicting files are
                moved to the backup directory.
            format_message: Applied to the message of a failed case before it is stored.

        Returns:
            This call's rows of predictions.csv. A case that fails has the status "failed", and raises nothing.

        Raises:
            UserError: If an argument is invalid, `source` contains no scans, or `output` cannot be used.
        """
        if parse_value(part, Count, "`part`") >= parse_value(parts, Size, "`parts`"):
            raise UserError(f"`part={part}` must be less than `parts={parts}`.")
        if len(fold_outputs) not in (0, self._fold_count):
            raise UserError(f"`fold_outputs` has {len(fold_outputs)} directories for {self._fold_count} folds.")
        if isinstance(save_probabilities, str):
            parse_value(save_probabilities, Literal["rounded"], "`save_probabilities`")
        self._check_probabilities(save_probabilities, "save_probabilities")
        if save_uncertainty and not is_stock_label_manager(self._model.context.labels):
            raise UserError("`save_uncertainty=True` is not supported for a model with a custom label manager.")
        options = DirectoryOptions(
            cases=cases,
            save_probabilities=save_probabilities,
            save_uncertainty=save_uncertainty,
            overlays=overlays,
            output_formats=parse_output_formats(output_format),
            fold_outputs=list(map(Path, fold_outputs)),
            resume=resume,
            previous_stage=Path(previous_stage) if previous_stage else None,
            parts=parts,
            part=part,
            readers=_resolve_thread_count(readers, "`readers`"),
            writers=_resolve_thread_count(writers, "`writers`"),
            progress=progress,
            back_up_conflicts=back_up_conflicts,
            format_message=format_message,
        )
        return DirectoryRun(self._model, Path(source), Path(output), options).run(self._further_devices)

    def predict_array(
        self,
        image: np.ndarray,
        *,
        spacing: Sequence[float],
        orientation: str,
        previous_stage: np.ndarray | None = None,
        return_probabilities: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict one scan in memory.

        Args:
            image: The voxels, as (z, y, x) or (channels, z, y, x). It is not modified.
            spacing: The voxel size along z, y and x, as in nnU-Net.
            orientation: The directions of the x, y and z axes of `image`, such as "LPS", or "as_stored".
            previous_stage: The (z, y, x) mask that the second stage of a cascade refines.
            return_probabilities: Whether to return the probabilities too.

        Returns:
            The (z, y, x) mask on the grid of `image`, or a tuple of it and the (classes, z, y, x) probabilities.

        Raises:
            UserError: If an argument is invalid, or the scan fails a check.
        """
        self._check_probabilities(return_probabilities, "return_probabilities")
        case = create_array_case(self._model, image, spacing, orientation, previous_stage)
        handler = ArrayHandler(self._model, return_probabilities=return_probabilities)
        with self._model.pipeline.configure_process():
            (result,) = self._model.pipeline.predict([case], handler)
        return result
