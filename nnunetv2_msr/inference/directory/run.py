"""Predicts a directory. Finds the cases, checks the output directory, and runs the pipeline."""

import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.channels import group_images
from nnunetv2_msr.images.discovery_types import SkippedPath, Source
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.images.masks.numbering import SOURCE_READER_PREFIX
from nnunetv2_msr.images.readers.orienting import converts_source_values, format_reader_name
from nnunetv2_msr.images.sources import find_sources, summarize_skipped
from nnunetv2_msr.inference.configured_model import ConfiguredModel
from nnunetv2_msr.inference.directory.devices import FurtherDevices, Reservation, Worker, WorkerJob, divide_tasks
from nnunetv2_msr.inference.directory.discovery import find_scans
from nnunetv2_msr.inference.directory.handler import DirectoryHandler, WorkerHandler
from nnunetv2_msr.inference.directory.inputs import OpenCase, open_case_for_model
from nnunetv2_msr.inference.directory.mask_files import MaskFiles
from nnunetv2_msr.inference.directory.options import DirectoryOptions
from nnunetv2_msr.inference.directory.output_formats import COLOR_TABLES
from nnunetv2_msr.inference.directory.outputs import OutputDirectory
from nnunetv2_msr.inference.directory.records import CaseResult, RecordStore, is_prediction_directory
from nnunetv2_msr.inference.directory.shared_files import SharedFiles
from nnunetv2_msr.inference.directory.tasks import CaseTask, create_task, get_data_files, get_scan_path
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.preprocessing.formats import get_formats, has_2d_images, has_orientable_reader
from nnunetv2_msr.runtime.threads import map_in_threads

log = logging.getLogger(__name__)


class DirectoryRun:
    def __init__(self, model: ConfiguredModel, source: Path, output: Path, options: DirectoryOptions) -> None:
        self.model, self.context, self.source, self.options = model, model.context, source, options
        values = model.source_values
        stored_structures = {
            name: [values[label] if values else label for label in labels]
            for name, labels in get_structures(self.context.dataset["labels"]).items()
        }
        masks = MaskFiles(output, get_formats(self.context, masks=True), stored_structures)
        self.output = OutputDirectory(masks, values, resume=options.resume, back_up_conflicts=options.back_up_conflicts)

    def run(self, further_devices: FurtherDevices) -> list[CaseResult]:
        cases, skipped = self._find_cases()
        previous_masks, previous_checksums = self._find_previous_masks(cases)
        opened = self._open_cases(cases, previous_masks)
        tasks = self._create_tasks(cases[self.options.part :: self.options.parts], opened, previous_checksums)
        sources = [*(source for case in cases for source in case.sources), *previous_masks.values()]
        input_files = {file for source in sources for file in source.files}
        input_files.update(
            file for inputs in opened.values() if isinstance(inputs, OpenCase) for file in get_data_files(inputs)
        )
        default_names = [case.name for case in cases]
        self.output.start(tasks, default_names, input_files, self.context.dataset, self._create_output_plans())
        try:
            self._write_color_tables()
            if self.options.cases is None:  # otherwise the caller has chosen among the files
                self._report_discovery(len(cases), [entry for entry in skipped if entry.path not in input_files])
            if renamed := [task for task in tasks if task.name != task.case.name]:
                text = "Cases whose name belongs to another scan: %d. %s is written as %s."
                log.warning(text, len(renamed), renamed[0].case.label, renamed[0].name)
            results = self._process_tasks(tasks, further_devices)
        finally:
            self.output.finish(tasks, self.context.dataset["labels"], is_assessed=bool(self.model.pipeline.assessor))
        return [results[task.name] for task in tasks]

    def predict_reserved(self, reservations: Mapping[str, Reservation], report: Callable[[CaseResult], None]) -> None:
        """Predict cases that another process's `run` has reserved, unless their scan or the model has changed since."""
        cases = self._find_cases()[0]
        previous_masks, previous_checksums = self._find_previous_masks(cases)
        tasks = [
            replace(task, **vars(reservations[task.case.name]))
            for task in self._create_tasks(cases, self._open_cases(cases, previous_masks), previous_checksums)
            if task.signature == reservations[task.case.name].signature
        ]
        with self.model.pipeline.configure_process():
            self._predict(tasks, WorkerHandler(self.model, self.output, self.options, report))

    def _write_color_tables(self) -> None:
        """Tables of an earlier run are updated even without `output_format`, because the labels may have changed."""
        if self.options.output_formats or SharedFiles(self.output.path).checksums.keys() & COLOR_TABLES:
            from nnunetv2_msr.inference.directory.segmentations import write_color_tables  # imports matplotlib

            write_color_tables(self.output, self.context.dataset["labels"])

    def _process_tasks(self, tasks: Sequence[CaseTask], further_devices: FurtherDevices) -> dict[str, CaseResult]:
        """Keep or predict each case, and return the results by name."""
        handler, results, pending = DirectoryHandler(self.model, self.output, self.options), [], []
        for task in tasks:
            if result := handler.resolve_existing(task):
                handler.report_result(result)
                results.append(result)
            else:
                pending.append(task)
        with self.model.pipeline.configure_process(), handler.show_progress(pending):
            results += self._predict_on_devices(pending, handler, further_devices)
        return {result.case: result for result in results}

    def _predict(self, tasks: Sequence[CaseTask], handler: DirectoryHandler) -> list[CaseResult]:
        readers, writers = self.options.readers, self.options.writers
        return self.model.pipeline.predict(tasks, handler, reader_count=readers, writer_count=writers)

    def _predict_on_devices(
        self, tasks: Sequence[CaseTask], handler: DirectoryHandler, further_devices: FurtherDevices
    ) -> list[CaseResult]:
        """The first device repeats each case that a worker did not finish, since the cause may be that one's device."""

        def report(task: CaseTask, result: CaseResult) -> None:
            handler.report_progress(task, 1)
            handler.report_result(result)

        own_tasks, *groups = divide_tasks(tasks, further_devices)
        with ExitStack() as stack:
            workers = []
            for device, group in zip(further_devices.devices, groups, strict=False):
                log.info("Cases on %s: %d.", device, len(group))
                job = WorkerJob.from_tasks(group, further_devices.model_options, self.output.path, self.options)
                workers.append(worker := Worker(device, group, job, report))
                stack.callback(worker.stop)
            results = self._predict(own_tasks, handler)
            for worker in sorted(workers, key=lambda worker: worker.is_ready):  # the ready ones continue meanwhile
                results += self._predict(worker.finish(), handler) + worker.results
        return results

    def _find_cases(self) -> tuple[list[Case], list[SkippedPath]]:
        output, formats = self.output.path.resolve(), get_formats(self.context)
        for directory in (self.source, self.options.previous_stage):
            if directory and directory.resolve() == output:
                raise UserError(
                    f"{directory} holds inputs. Choose another `output`, so that masks are not read as inputs."
                )
        sources, skipped = find_scans(self.source, formats)
        if not sources:
            problem = f"{self.source} holds no scans ({', '.join(formats)} or DICOM)."
            raise UserError("\n- Skipped ".join([problem, *summarize_skipped(skipped)]))
        if self.source.resolve() in output.parents and not is_prediction_directory(output):
            for source in sources:
                if output in source.files[0].resolve().parents:
                    raise UserError(f"{self.output.path} holds scans, such as {source.name}. Choose another `output`.")
        cases = group_images(sources, self.context.channel_names)
        found_names = {case.name for case in cases}
        selected_names = found_names if self.options.cases is None else set(self.options.cases)
        if unknown_names := selected_names - found_names:
            raise UserError(f"{self.source} holds no case named {min(unknown_names)}.")
        return [case for case in cases if case.name in selected_names], skipped

    def _report_discovery(self, case_count: int, skipped: Sequence[SkippedPath]) -> None:
        with self.output.records.lock():
            table = SharedFiles(self.output.path).write_skipped(self.source, skipped)
        summary = f"Cases found: {case_count}. Other files passed over: {len(skipped)}"
        lines = [f"{summary}, listed in {table}." if skipped else f"{summary}.", *summarize_skipped(skipped)]
        log.info("\n- ".join(lines))

    def _find_previous_masks(self, cases: Sequence[Case]) -> tuple[dict[str, Source], dict[str, str]]:
        """Return each case's mask from the previous stage and, where it is recorded, the checksum of its scan."""
        stage, directory = self.context.configuration.previous_stage_name, self.options.previous_stage
        if stage and not directory:
            raise UserError(f"This model refines the masks of {stage}. Pass their directory as `previous_stage`.")
        if not directory:
            return {}, {}
        if not stage:
            raise UserError("This model is not the second stage of a cascade. Omit `previous_stage`.")
        sources = {source.stem: source for source in find_sources(directory, self.output.masks.formats)[0]}
        scans = {record.result.case: record.scan for record in RecordStore(directory).load_all() if record.scan}
        stored_names = {(scan.default_name, scan.path): name for name, scan in scans.items()}
        names = {case.name: stored_names.get((case.name, get_scan_path(case)), case.name) for case in cases}
        masks = {name: sources[stored] for name, stored in names.items() if stored in sources}
        return masks, {name: scans[stored].checksum for name, stored in names.items() if stored in scans}

    def _create_tasks(
        self, cases: Sequence[Case], opened: dict[str, OpenCase | UserError], previous_checksums: dict[str, str]
    ) -> list[CaseTask]:
        def create_checked_task(case: Case) -> CaseTask:
            task = create_task(case, opened[case.name], self.source, self.model.settings)
            task.output_formats = self.options.output_formats
            if task.is_open and previous_checksums.get(case.name, "") not in ("", task.scan.checksum):
                task.opened = UserError(
                    f"The mask {case.name} in `previous_stage` is of another scan. Predict that stage again."
                )
            return task

        return list(map_in_threads(create_checked_task, cases, self.options.readers, lambda case: 0))

    def _open_cases(self, cases: Sequence[Case], previous_masks: dict[str, Source]) -> dict[str, OpenCase | UserError]:
        """Read the headers of all parts' cases, so that every part rejects mixed orientations."""
        opened: dict[str, OpenCase | UserError] = {}
        policy = self.model.orientation_policy
        for case in cases:
            try:
                opened[case.name] = open_case_for_model(case, previous_masks.get(case.name), self.context, policy)
            except UserError as error:
                opened[case.name] = error
        policy.check_orientations(
            {
                name: inputs.orientation
                for name, inputs in opened.items()
                if isinstance(inputs, OpenCase) and inputs.orientation
            }
        )
        return opened

    def _create_ensemble_plans(self) -> dict[str, Any]:
        """Return plans whose writer converts probabilities from the model's orientation to that of each scan."""
        plans, orientation = self.context.plans.plans, self.model.orientation_policy.single_target
        if not has_orientable_reader(self.context):
            return plans
        reader = "NibabelIO" if self.context.reader_name.startswith("Nibabel") else "SimpleITKIO"
        if orientation and not has_2d_images(self.context):
            reader = format_reader_name(reader, orientation)
        return plans | {"image_reader_writer": reader}

    def _create_output_plans(self) -> dict[str, Any]:
        """Return the output's plans. For source values, they name a reader that converts to consecutive values."""
        plans = self._create_ensemble_plans()
        if self.model.source_values is None:
            return plans
        log.info("Masks hold the source values %s.", list(self.model.source_values))
        if not converts_source_values(self.context.reader_name):
            log.warning(
                "nnUNetv2_apply_postprocessing would misread them with the model's plans. Give it -plans_json %s, or "
                "predict with `postprocess=True`.",
                shlex.quote(str(ModelDirectory(self.output.path).plans_file)),
            )
        return plans | {"image_reader_writer": SOURCE_READER_PREFIX + plans["image_reader_writer"]}
