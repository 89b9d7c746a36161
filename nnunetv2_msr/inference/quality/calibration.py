"""Stores the measurements of a fold's validation cases in its summary.json, which is in a model's zip."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.inference.quality.measurements import Measurements
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import FoldDirectory, ModelDirectory
from nnunetv2_msr.preprocessing.formats import has_2d_images
from nnunetv2_msr.utils.files import read_json, write_json

log = logging.getLogger(__name__)
SUMMARY_KEY = "msr_quality_measurements"  # by the file name of the mask
MIN_CASE_COUNT = 10  # fewer show neither a range nor a mean


class _Metrics(msgspec.Struct):
    dice: float = msgspec.field(name="Dice")
    reference_count: float = msgspec.field(name="n_ref")


class _ScoredCase(msgspec.Struct):
    prediction_file: str
    metrics: dict[str, _Metrics]


class _Summary(msgspec.Struct):
    metric_per_case: list[_ScoredCase]
    measurements: dict[str, Measurements] = msgspec.field(name=SUMMARY_KEY, default_factory=dict)


class _Fingerprint(msgspec.Struct):
    spacings: list[tuple[float, float, float]] = []
    shapes_after_crop: list[tuple[int, int, int]] = []


@dataclass(frozen=True)
class ValidationCase:
    dice: np.ndarray  # of each structure; NaN if neither mask has it
    reference_counts: np.ndarray
    measurements: Measurements | None  # None after nnU-Net's own validation
    is_out_of_fold: bool = True


@dataclass(frozen=True)
class Calibration:
    """What a model's directory holds about its training set. Any part may be empty."""

    cases: list[ValidationCase] = field(default_factory=list)
    spacings: list[list[float]] = field(default_factory=list)  # of each training case, as in `Measurements`
    extents: list[list[float]] = field(default_factory=list)

    def list_volumes(self, structure_count: int) -> list[np.ndarray]:
        """Return the true volumes of each structure, in the measured cases that have it."""
        rows = [case.reference_counts * case.measurements.voxel_volume for case in self.cases if case.measurements]
        return [column[column > 0] for column in np.reshape(rows, (-1, structure_count)).T]


def record_measurements(directory: FoldDirectory, measurements: Mapping[str, Measurements]) -> None:
    """Add the measurements of each mask file to the summary that the validation has just written."""
    file = directory.summary_file
    write_json(file, read_json(file) | {SUMMARY_KEY: msgspec.to_builtins(dict(sorted(measurements.items())))})


def _read_fold(directory: FoldDirectory, context: ModelContext) -> list[ValidationCase]:
    summary, cases = msgspec.convert(read_json(directory.summary_file), _Summary), []
    for case in summary.metric_per_case:
        metrics = [case.metrics[str(labels)] for labels in context.foreground_labels]
        measurements = summary.measurements.get(PureWindowsPath(case.prediction_file).name)  # takes either separator
        if measurements and len(measurements.structures) != len(metrics):
            raise UserError(f"{SUMMARY_KEY} is of other labels.")
        dice, counts = np.array([(one.dice, one.reference_count) for one in metrics]).T
        cases.append(ValidationCase(dice, counts, measurements, is_out_of_fold=directory.fold != "all"))
    return cases


def _read_geometries(directory: ModelDirectory, context: ModelContext) -> tuple[Any, Any]:
    fingerprint = msgspec.convert(read_json(directory.fingerprint_file), _Fingerprint)
    axes = context.plans.transpose_forward[has_2d_images(context) :]
    pairs = list(zip(fingerprint.spacings, fingerprint.shapes_after_crop, strict=True))
    return (
        [sorted(spacing[axis] for axis in axes) for spacing, _ in pairs],
        [sorted(spacing[axis] * shape[axis] for axis in axes) for spacing, shape in pairs],
    )


def load_calibration(directory: ModelDirectory, context: ModelContext) -> Calibration:
    """Read every validated fold, whichever ones predict. A damaged file is skipped with a warning."""
    folds = [FoldDirectory(file.parents[1]) for file in sorted(directory.path.glob("fold_*/validation/summary.json"))]
    cases, geometries = list[ValidationCase](), tuple[Any, ...]()
    errors = (UserError, OSError, KeyError, ValueError, msgspec.ValidationError)
    for fold in [fold for fold in folds if fold.fold != "all"] or folds:
        try:
            cases += _read_fold(fold, context)
        except errors as error:
            log.warning("quality_score does not use %s: %r", fold.summary_file, error)
    try:
        geometries = _read_geometries(directory, context) if directory.fingerprint_file.exists() else ()
    except errors as error:
        log.warning("The flags do not use %s: %r", directory.fingerprint_file, error)
    return Calibration(cases, *geometries)
