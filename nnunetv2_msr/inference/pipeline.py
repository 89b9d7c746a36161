"""The inference pipeline: preprocess -> run -> export.

A directory, an array and the final validation differ only in their `CaseHandler`, which loads and saves the cases.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr.inference.engine import Engine, Job
from nnunetv2_msr.inference.export import CaseExport, Prediction, ProbabilityAllocator
from nnunetv2_msr.inference.quality.assessment import Assessor
from nnunetv2_msr.inference.quality.measurements import Measurements, measure_case, sample_image
from nnunetv2_msr.inference.quality.sharpness import SharpnessSums
from nnunetv2_msr.model.context import ModelContext, is_stock_label_manager
from nnunetv2_msr.preprocessing.intensities import check_intensities, find_intensity_mismatch, replace_nonfinite_values
from nnunetv2_msr.preprocessing.preprocessor import preprocess_case
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from nnunetv2_msr.preprocessing.training_intensities import TrainingIntensities
from nnunetv2_msr.runtime.threads import count_allocated_cores, limit_worker_threads, map_in_threads


@dataclass(frozen=True)
class RawCase:
    """A scan in the model's orientation. Preprocessing may modify `voxels`."""

    voxels: np.ndarray  # channels, z, y, x; float32 in C order, so that sums do not depend on the storage order
    header: dict[str, Any]  # the properties that nnU-Net's readers return
    previous_mask: np.ndarray | None  # of a cascade's previous stage, with consecutive label values
    origin: CaseOrigin
    notes: Sequence[str] = ()
    create_export: Callable[..., CaseExport] = CaseExport


@dataclass(frozen=True)
class PreprocessedCase:
    """A network input. A handler that loads one skips preprocessing."""

    image: Tensor  # channels, z, y, x
    properties: dict[str, Any]  # nnU-Net's record of the preprocessing
    notes: Sequence[str] = ()
    next_stage_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by configuration name
    create_export: Callable[..., CaseExport] = CaseExport
    intensity_mismatch: str | None = None  # what the intensity check would have reported, if it is disabled


class CaseHandler[Case, Result](ABC):
    """The input and output of a run. The `report_*` methods run in the calling thread, the others in any."""

    allocate_probabilities: ProbabilityAllocator | None = None  # None exports only masks
    exported_fold_count = 0  # 0, or the number of folds, for a prediction that also holds the mask of each
    exports_uncertainty = False
    needs_measurements = False  # even if the pipeline has no assessor

    @abstractmethod
    def load(self, case: Case) -> RawCase | PreprocessedCase: ...

    @abstractmethod
    def save(self, case: Case, prediction: Prediction) -> Result: ...

    def handle_error(self, case: Case, error: Exception) -> Result:
        """Return the result of a case that failed in any stage. By default, the run stops."""
        raise error

    def count_voxels(self, case: Case) -> int:
        """Return the size of a case before it is loaded, which limits how far reader threads work ahead."""
        return 0

    def report_progress(self, case: Case, fraction: float) -> None:
        """Receive the fraction of the case's tiles that are complete. It restarts if the case is retried."""
        return None

    def report_result(self, result: Result) -> None:
        """Receive each result as soon as it is available."""
        return None


@dataclass(eq=False, kw_only=True)
class _CaseJob[Case](Job):
    case: Case
    export: CaseExport
    fold_exports: Sequence[CaseExport]
    uncertainty_export: CaseExport | None
    sharpness: SharpnessSums | None
    intensity_mismatch: str | None
    preprocessing_seconds: float


@dataclass(frozen=True)
class _Failure[Result]:
    result: Result


@dataclass(frozen=True)
class InferencePipeline:
    """Predicts cases with one model.

    Args:
        context: The model's plans and dataset.json.
        engine: Runs the model's networks.
        training_intensities: What a raw case's intensities are compared with. None disables the check.
        postprocess: Applied to each mask.
        register: Moves a raw case into a template's space.
        assessor: Scores each mask, and may reject its case.
    """

    context: ModelContext
    engine: Engine
    training_intensities: TrainingIntensities | None = None
    postprocess: Callable[[np.ndarray], np.ndarray] | None = None
    register: Callable[[RawCase], RawCase] | None = None
    assessor: Assessor | None = None

    def predict[Case, Result](
        self, cases: Iterable[Case], handler: CaseHandler[Case, Result], *, reader_count: int = 0, writer_count: int = 0
    ) -> list[Result]:
        """Run all stages, overlapped across cases, and return one result per case in the order of completion.

        Args:
            cases: The values that identify the cases to `handler`.
            handler: Loads each case, and saves its prediction.
            reader_count: The threads that load and preprocess. With 0, the calling thread does.
            writer_count: The threads that postprocess and save. With 0, the calling thread does.
        """
        results: list[Result] = []

        def add_result(result: Result) -> None:
            results.append(result)
            handler.report_result(result)

        def filter_jobs(items: Iterable[_CaseJob[Case] | _Failure[Result]]) -> Iterator[_CaseJob[Case]]:
            for item in items:
                if isinstance(item, _Failure):
                    add_result(item.result)
                else:
                    yield item

        with limit_worker_threads() as initializer:
            create_job, export_job = partial(self._create_job, handler), partial(self._export_job, handler)
            preprocessed = map_in_threads(create_job, cases, reader_count, handler.count_voxels, initializer)
            finished = self.engine.run(filter_jobs(preprocessed))
            exported = map_in_threads(
                export_job, finished, writer_count, lambda job: math.prod(job.export.shape), initializer
            )
            with closing(preprocessed), closing(exported):
                for result in exported:
                    add_result(result)
        return results

    def preprocess(self, case: RawCase) -> PreprocessedCase:
        """Check the intensities, then crop, normalize and resample as the plans specify."""
        notes, mismatch = replace_nonfinite_values(case.voxels, self.context), None
        if self.training_intensities:
            check_intensities(case.voxels, self.context, self.training_intensities)
        elif self.assessor:
            mismatch = find_intensity_mismatch(case.voxels, self.context, None)
        if self.register:
            case = self.register(case)
        image, properties = preprocess_case(
            self.context, case.voxels, case.header, case.previous_mask, case.origin, self.engine.device
        )
        return PreprocessedCase(image, properties, [*notes, *case.notes], {}, case.create_export, mismatch)

    def _create_job[Case, Result](
        self, handler: CaseHandler[Case, Result], case: Case
    ) -> _CaseJob[Case] | _Failure[Result]:
        """Load and preprocess a case. Its image is complete on the device before the engine sees it."""
        start = time.monotonic()
        try:
            loaded = handler.load(case)
            with self.engine.backend.use_side_stream("upload"):
                if isinstance(loaded, RawCase):
                    loaded = self.preprocess(loaded)
                image = loaded.image
                with suppress(torch.OutOfMemoryError):  # the engine then uploads each tile
                    image = image.to(self.engine.device)
            create_export = partial(loaded.create_export, self.context, image.shape[1:], loaded.properties)
            export = create_export(handler.allocate_probabilities, loaded.next_stage_shapes)
            fold_exports = [create_export(None, {}) for _ in range(handler.exported_fold_count)]
            uncertainty_export = create_export(None, {}, True) if handler.exports_uncertainty else None
        except Exception as error:
            return _Failure(handler.handle_error(case, error))
        labels, sharpness, sink_factories = self.context.labels, None, export.sink_factories
        if uncertainty_export:
            sink_factories += uncertainty_export.sink_factories
        if (self.assessor or handler.needs_measurements) and is_stock_label_manager(labels):
            sharpness = SharpnessSums(image.shape[1:], self.context.num_classes, has_regions=labels.has_regions)
            sink_factories.append(sharpness.create_sink)
        return _CaseJob(
            image=image,
            sink_factories=sink_factories,
            counts_votes=sharpness is not None,
            fold_sink_factories=[fold.sink_factories[0] for fold in fold_exports],
            report_progress=partial(handler.report_progress, case),
            notes=list(loaded.notes),
            case=case,
            export=export,
            fold_exports=fold_exports,
            uncertainty_export=uncertainty_export,
            sharpness=sharpness,
            intensity_mismatch=loaded.intensity_mismatch,
            preprocessing_seconds=time.monotonic() - start,
        )

    def _measure_case(self, job: _CaseJob, prediction: Prediction) -> Measurements | None:
        if job.sharpness is None:
            return None
        with self.engine.backend.use_side_stream("download"):
            sums = torch.cat([rows.cpu() for rows in (job.sharpness.values, job.vote_sums) if rows is not None])
            sample = sample_image(job.image[: len(self.context.channel_names)]).cpu()
        mask = (prediction.mask, prediction.label_counts, job.export.mask_spacing)
        return measure_case(self.context, *mask, prediction.properties, sums.numpy(), sample.numpy())

    def _export_job[Case, Result](self, handler: CaseHandler[Case, Result], job: _CaseJob[Case]) -> Result:
        """Postprocess and save a job that the engine has finished."""
        if job.error:
            return handler.handle_error(job.case, job.error)
        start = time.monotonic()
        try:
            with self.engine.backend.use_side_stream("download"):
                fold_masks = [fold.mask.download() for fold in job.fold_exports]
                uncertainty = job.uncertainty_export.mask.download() if job.uncertainty_export else None
                prediction = replace(job.export.download(), fold_masks=fold_masks, uncertainty=uncertainty)
            if self.postprocess:
                prediction = replace(prediction, mask=self.postprocess(prediction.mask), label_counts=None)
            if measurements := self._measure_case(job, prediction):
                assessment = self.assessor.assess(measurements, job.intensity_mismatch) if self.assessor else None
                prediction = replace(prediction, measurements=measurements, assessment=assessment)
            seconds = job.preprocessing_seconds + job.seconds + time.monotonic() - start
            prediction = replace(prediction, notes=job.notes, engine_seconds=job.seconds, total_seconds=seconds)
            return handler.save(job.case, prediction)
        except Exception as error:
            return handler.handle_error(job.case, error)

    @contextmanager
    def configure_process(self) -> Iterator[None]:
        """Limit torch's threads to the allocated cores and cache freed memory, for the duration of the block."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(min(thread_count, count_allocated_cores()))
        backend = self.engine.backend
        backend.keep_freed_memory()
        try:
            yield
        finally:
            backend.keep_freed_memory(False)
            torch.set_num_threads(thread_count)
