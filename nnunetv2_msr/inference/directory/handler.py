"""The pipeline's input and output for the cases of a directory."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.cases import read_case
from nnunetv2_msr.images.masks.labels import find_present_labels, get_label_names, get_structures, read_mask
from nnunetv2_msr.images.masks.numbering import (
    find_numberings,
    get_source_values,
    to_consecutive_values,
    to_stored_values,
)
from nnunetv2_msr.images.orientation import reorient
from nnunetv2_msr.images.previews import PreviewImage
from nnunetv2_msr.images.readers.scans import ReaderScan
from nnunetv2_msr.images.sources import OVERLAYS, SEGMENTATION_EXTENSIONS, UNCERTAINTY
from nnunetv2_msr.inference.configured_model import ConfiguredModel
from nnunetv2_msr.inference.directory.commits import CaseCommit
from nnunetv2_msr.inference.directory.existing_masks import ExistingMask
from nnunetv2_msr.inference.directory.inputs import get_writer_properties
from nnunetv2_msr.inference.directory.mask_files import MaskState, measure_sizes
from nnunetv2_msr.inference.directory.options import DirectoryOptions
from nnunetv2_msr.inference.directory.output_formats import check_output_format
from nnunetv2_msr.inference.directory.outputs import OutputDirectory
from nnunetv2_msr.inference.directory.ownership import sync_and_checksum_files
from nnunetv2_msr.inference.directory.records import CaseResult
from nnunetv2_msr.inference.directory.tasks import CaseTask
from nnunetv2_msr.inference.export import Prediction
from nnunetv2_msr.inference.pipeline import CaseHandler, RawCase
from nnunetv2_msr.inference.probabilities import has_probabilities, save_probabilities
from nnunetv2_msr.inference.spool import Spool
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from nnunetv2_msr.runtime.error_reporting import describe_failure
from nnunetv2_msr.utils.files import create_scratch_directory, stage_files

log = logging.getLogger(__name__)


PROGRESS_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


class DirectoryHandler(CaseHandler[CaseTask, CaseResult]):
    """Reads each case's scans and writes its files. A failure is recorded, and does not stop the other cases."""

    def __init__(self, model: ConfiguredModel, output: OutputDirectory, options: DirectoryOptions) -> None:
        self.model, self.output, self.options = model, output, options
        if options.save_probabilities:
            self.allocate_probabilities = partial(Spool, directory=output.path, mode=options.save_probabilities)
        self._structures = get_structures(model.context.dataset["labels"])
        self.exported_fold_count = len(options.fold_outputs)
        self.exports_uncertainty = options.save_uncertainty
        self._preview_images: dict[str, PreviewImage] = {}  # by case name, from loading to saving
        self._segmentation_writer = None
        if SEGMENTATION_EXTENSIONS.keys() & options.output_formats:
            from nnunetv2_msr.inference.directory.segmentations import SegmentationWriter  # imports matplotlib

            self._segmentation_writer = SegmentationWriter(output, model.context.dataset["labels"])
        self._progress_bar: tqdm | None = None
        self._finished_voxels: Counter[str] = Counter()  # by case name

    @contextmanager
    def show_progress(self, tasks: Sequence[CaseTask]) -> Iterator[None]:
        total = sum(task.inputs.network_voxels for task in tasks)
        with tqdm(total=total, bar_format=PROGRESS_FORMAT, disable=not (self.options.progress and tasks)) as bar:
            self._progress_bar = bar
            yield
            bar.update(total - bar.n)  # failed cases

    def report_progress(self, task: CaseTask, fraction: float) -> None:
        increment = int(task.inputs.network_voxels * fraction) - self._finished_voxels[task.name]
        if self._progress_bar is not None and increment > 0:
            self._finished_voxels[task.name] += increment
            self._progress_bar.update(increment)

    def report_result(self, result: CaseResult) -> None:
        if result.status == "failed":
            log.error("%s failed: %s", result.case, result.message)
        else:
            level = logging.WARNING if result.message else logging.DEBUG
            log.log(level, "%s is %s. %s", result.case, result.status, result.message)

    def count_voxels(self, task: CaseTask) -> int:
        return math.prod(task.inputs.grid.shape)

    def handle_error(self, task: CaseTask, error: Exception) -> CaseResult:
        log.debug("The traceback of %s:", task.name, exc_info=error)
        self._preview_images.pop(task.name, None)
        return self.output.save_failure(task, self.options.format_message(describe_failure(error)))

    def resolve_existing(self, task: CaseTask) -> CaseResult | None:
        """Return the result of a case that is kept or has failed, or None if it must be predicted."""
        try:
            return self._resolve_existing(task)
        except Exception as error:
            return self.handle_error(task, error)

    def _resolve_existing(self, task: CaseTask) -> CaseResult | None:
        for output_format in task.output_formats:
            check_output_format(output_format, task.inputs.scans[0])
        existing, mode = ExistingMask(self.output, task), self.options.save_probabilities
        task.may_back_up_mask = existing.may_back_up()
        if not (existing.is_replaceable() or task.may_back_up_mask):
            result = existing.create_kept_result()
            is_current = existing.record.probabilities_signature in (None, task.signature)
            has_folds = all((directory / task.mask_name).exists() for directory in self.options.fold_outputs)
            has_map = (self.output.path / task.uncertainty_name).exists()
            needs_map = self.exports_uncertainty and existing.state is MaskState.UNCHANGED and not has_map
            if (
                has_folds
                and not needs_map
                and (not mode or (is_current and has_probabilities(self.output.path, task.name, mode)))
            ):
                return self._keep_mask(existing, result)
        if mode:
            CaseCommit(self.output, task).check_writable(task.probability_names)
        if self._segmentation_writer:  # raises if a file of the user's is in the way
            commit = CaseCommit(self.output, task)
            commit.select_segmentations(commit.create_version(task.signature))
        return None

    def _keep_mask(self, existing: ExistingMask, result: CaseResult) -> CaseResult:
        task, output = existing.task, self.output
        has_overlay = existing.is_as_predicted and (output.path / task.overlay_name).exists()
        if self.options.overlays and not (has_overlay or existing.find_grid_difference()):
            mask = read_mask(output.masks.open_mask(task.mask_name), task.inputs.scans[0])
            self._save_overlay(task, to_consecutive_values(mask, self.model.source_values))
        output.save_kept(task, result, existing.stat_keys)
        if self._segmentation_writer:
            self._segmentation_writer.save_kept(existing)
        return result

    def load(self, task: CaseTask) -> RawCase:
        context, policy, inputs = self.model.context, self.model.orientation_policy, task.inputs
        reorientation = inputs.grid.orientation, inputs.orientation
        files = [file for source in inputs.case.sources for file in source.files]
        if isinstance(scan := inputs.scans[0], ReaderScan):  # a custom reader may combine a case's channels
            with reading(inputs.case.label):
                voxels, scan.properties = scan.reader.read_images([str(file) for file in files])
            voxels = np.ascontiguousarray(voxels, np.float32)  # its grid has no orientation
        else:
            voxels = read_case(
                inputs.scans, context.channel_names, trust_headers=policy.trusts_headers, orientation=inputs.orientation
            )
        if self.model.pipeline.assessor:
            self._preview_images[task.name] = PreviewImage.from_voxels(voxels, context.channel_names)
        previous = None
        if inputs.previous:
            previous = read_mask(inputs.previous, inputs.scans[0], trust_headers=policy.trusts_headers)
            previous = reorient(self._renumber_previous(previous, inputs.previous.name), *reorientation)
        header = get_writer_properties(inputs.scans[0]) | {"spacing": list(inputs.spacing)}
        notes = []
        if policy.targets and not inputs.grid.is_2d and inputs.orientation is None:
            notes.append("The header states no orientation, so the scan was taken as it is stored.")
        return RawCase(voxels, header, previous, CaseOrigin(files, inputs.orientation or policy.single_target), notes)

    def _renumber_previous(self, mask: np.ndarray, name: str) -> np.ndarray:
        """Return the previous stage's mask with consecutive values, whichever numbering it was stored with."""
        description, directory = self.model.context.dataset, self.options.previous_stage
        if directory is None or get_source_values(description) is None:
            return mask
        values, is_own = find_present_labels(mask), ModelDirectory(directory).dataset_file.exists()
        numberings = find_numberings(description, directory, values, is_own=is_own)
        interpretations = {tuple(to_consecutive_values(np.array(values), numbering)) for numbering in numberings}
        if len(interpretations) > 1:
            raise UserError(
                f"The previous stage's {name} holds {values}, which may be source values or consecutive ones. Copy "
                f"plans.json and dataset.json from the output of that prediction into {directory}."
            )
        return to_consecutive_values(mask, numberings[0])

    def _save_fold_masks(self, task: CaseTask, masks: Sequence[np.ndarray]) -> None:
        inputs = task.inputs
        for directory, mask in zip(self.options.fold_outputs, masks, strict=True):
            mask = np.ascontiguousarray(reorient(mask, inputs.orientation, inputs.grid.orientation))
            directory.mkdir(parents=True, exist_ok=True)
            with stage_files(directory, last=task.mask_name) as staging_directory:
                stored_mask = to_stored_values(mask, self.model.source_values)
                task.write_mask(stored_mask, staging_directory)

    def _describe_quality(self, task: CaseTask, prediction: Prediction) -> tuple[dict[str, Any], bytes | None]:
        """Return the fields of the case's row, and its preview."""
        image, inputs = self._preview_images.pop(task.name, None), task.inputs
        if image is None or prediction.assessment is None:
            return {}, None
        orientation = inputs.orientation or inputs.grid.orientation
        return vars(prediction.assessment), image.draw_mask(prediction.mask, inputs.spacing, orientation)

    def save(self, task: CaseTask, prediction: Prediction) -> CaseResult:
        inputs, output = task.inputs, self.output
        if isinstance(scan := inputs.scans[0], ReaderScan):  # as in nnU-Net, its writer gets the preprocessor's record
            scan.properties = prediction.properties
        self._save_fold_masks(task, prediction.fold_masks)
        start = time.monotonic()
        mask = reorient(prediction.mask, inputs.orientation, inputs.grid.orientation)
        mask = np.ascontiguousarray(mask)
        stored_mask = to_stored_values(mask, self.model.source_values)
        with create_scratch_directory(output.path) as scratch_directory:
            task.write_mask(stored_mask, scratch_directory)
            if prediction.uncertainty is not None:
                uncertainty = reorient(prediction.uncertainty, inputs.orientation, inputs.grid.orientation)
                (scratch_directory / UNCERTAINTY).mkdir()
                task.write_mask(np.ascontiguousarray(uncertainty), scratch_directory / UNCERTAINTY)
            if isinstance(prediction.probabilities, Spool):
                reorientation = (
                    inputs.orientation,
                    self.model.orientation_policy.single_target or inputs.grid.orientation,
                )
                save_probabilities(
                    prediction.probabilities, prediction.properties, scratch_directory, task.name, reorientation
                )
            fields, preview = self._describe_quality(task, prediction)
            fields = fields | measure_sizes(mask, inputs.grid, self._structures, prediction.label_counts)
            seconds = round(prediction.total_seconds + time.monotonic() - start, 2)
            fields |= {"seconds": seconds, "message": " ".join(prediction.notes)}
            result = task.create_result("done", mask=task.mask_name, **fields)
            checksums = sync_and_checksum_files(scratch_directory)
            with output.records.lock():
                committed = CaseCommit(output, task).commit_prediction(scratch_directory, checksums, result, preview)
        if committed is None:
            existing = ExistingMask(output, task)
            return self._keep_mask(existing, existing.create_kept_result())
        if self._segmentation_writer:
            self._segmentation_writer.save_predicted(task, mask, checksums)
        if self.options.overlays:
            self._save_overlay(task, mask)
        return committed

    def _save_overlay(self, task: CaseTask, mask: np.ndarray) -> None:
        from nnunetv2_msr.images.overlays import read_overlay_image, save_overlay  # matplotlib is slow to import

        inputs, names = task.inputs, get_label_names(self.model.context.dataset["labels"])
        with create_scratch_directory(self.output.path) as scratch_directory:
            (scratch_directory / OVERLAYS).mkdir()
            image = read_overlay_image(inputs.scans, self.model.context.channel_names)
            save_overlay(image, mask, inputs.grid, names, scratch_directory / task.overlay_name)
            checksums = sync_and_checksum_files(scratch_directory)
            with self.output.records.lock():
                CaseCommit(self.output, task).commit_overlay(scratch_directory, checksums)


class WorkerHandler(DirectoryHandler):
    """Passes each result to `report`, except a failure, because the main process repeats that case."""

    def __init__(
        self,
        model: ConfiguredModel,
        output: OutputDirectory,
        options: DirectoryOptions,
        report: Callable[[CaseResult], None],
    ) -> None:
        super().__init__(model, output, options)
        self._report = report

    def handle_error(self, task: CaseTask, error: Exception) -> CaseResult:
        self._preview_images.pop(task.name, None)
        return task.create_result("failed")

    def report_result(self, result: CaseResult) -> None:
        if result.status != "failed":
            self._report(result)
