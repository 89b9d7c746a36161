"""Loads a model on one device, with the options of a `Predictor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.numbering import get_source_values
from nnunetv2_msr.inference.configured_model import ConfiguredModel
from nnunetv2_msr.inference.engine import Engine
from nnunetv2_msr.inference.pipeline import InferencePipeline
from nnunetv2_msr.inference.postprocessing import find_postprocessing, load_postprocessing
from nnunetv2_msr.inference.quality.assessment import Assessor
from nnunetv2_msr.inference.quality.calibration import load_calibration
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.preprocessing.orientation_policy import resolve_orientation_policy
from nnunetv2_msr.preprocessing.training_intensities import TrainingIntensities
from nnunetv2_msr.utils.files import compute_archive_checksum, compute_file_checksum


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """`Predictor` documents the fields. They are pickled for the processes of further devices."""

    directory: Path
    folds: Sequence[int | str] | None
    checkpoint: str
    step_size: float
    mirror: bool | Sequence[int]
    reduced_precision: bool
    orientation: str | None
    postprocess: bool | Path
    check_intensities: bool
    sums_on_device: bool
    consecutive_labels: bool
    assess_quality: bool
    accept_unfamiliar: bool
    template: Path | None = None

    def open_model(self) -> TrainedModel:
        return TrainedModel(ModelDirectory(self.directory), self.folds, self.checkpoint)


def _resolve_mirror_axes(model: TrainedModel, mirror: bool | Sequence[int]) -> tuple[int, ...]:
    if isinstance(mirror, bool):
        return model.mirror_axes if mirror else ()
    if not set(mirror) <= set(model.mirror_axes):
        raise UserError(f"`mirror` has the axes {list(mirror)}, and this model allows only {list(model.mirror_axes)}.")
    return tuple(sorted(set(mirror)))


def configure_model(model: TrainedModel, options: ModelOptions, device: torch.device) -> ConfiguredModel:
    """Raise UserError if `options` do not suit `model`. The engine has not loaded the networks yet."""
    context, mirror_axes = model.context, _resolve_mirror_axes(model, options.mirror)
    policy = resolve_orientation_policy(context, options.orientation, model.mirror_axes)
    template_space = None
    if options.template:
        from nnunetv2_msr.inference.template_space import TemplateSpace  # imports SciPy

        template_space = TemplateSpace(options.template, context, policy)
    postprocess = options.postprocess
    postprocessing_file = find_postprocessing(model.directory.path) if postprocess is True else postprocess or None
    engine = Engine(
        partial(model.load_networks, device),
        context,
        mirror_axes=mirror_axes,
        device=device,
        step_size=options.step_size,
        reduced_precision=options.reduced_precision,
        sums_on_device=options.sums_on_device,
    )
    assessor = None
    if options.assess_quality:
        calibration = load_calibration(model.directory, context)
        assessor = Assessor(context, calibration, accept_unfamiliar=options.accept_unfamiliar)
    pipeline = InferencePipeline(
        context,
        engine,
        TrainingIntensities(context, model.directory) if options.check_intensities else None,
        load_postprocessing(postprocessing_file) if postprocessing_file else None,
        register=template_space.register_case if template_space else None,
        assessor=assessor,
    )
    # Any change to this list makes every stored mask outdated.
    settings = [
        [compute_archive_checksum(file) for file in model.checkpoint_files],
        context.plans.plans,
        options.step_size,
        mirror_axes,
        options.reduced_precision,
        postprocessing_file and compute_file_checksum(postprocessing_file),
        *(template_space.checksum if template_space else ()),
    ]
    source_values = None if options.consecutive_labels else get_source_values(context.dataset)
    return ConfiguredModel(pipeline, policy, source_values, settings)
