"""Decides for each variant whether it is trained or adopted, and finds a cascade's previous stage."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunetv2_msr.benchmark.adoption.model import has_current_plans, resolve_adopted_model
from nnunetv2_msr.benchmark.adoption.source import TrainedFold, find_trained_folds
from nnunetv2_msr.benchmark.data import RECORD_FILE, BenchmarkData
from nnunetv2_msr.benchmark.models import BenchmarkModel, resolve_model
from nnunetv2_msr.benchmark.variants import BUDGET_SETTINGS, Variant
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.plans import Plans, resolve_configuration
from nnunetv2_msr.utils.files import read_json

log = logging.getLogger(__name__)


def _get_first_fold(source: Path) -> TrainedFold | None:
    return next(iter(find_trained_folds(source).values()), None)


def _read_plans(variant: Variant, data: BenchmarkData) -> Plans | None:
    if variant.source:
        return fold.plans if (fold := _get_first_fold(variant.source)) else None
    return read_json(file) if (file := data.preprocessed / f"{variant.plans}.json").exists() else None


def find_previous_stage(variant: Variant, data: BenchmarkData) -> Variant | None:
    """Return the stage whose masks `variant` refines. None if it is no cascade, or its plans do not exist yet."""
    plans = _read_plans(variant, data)
    if plans is None or variant.configuration not in plans["configurations"]:
        return None
    if not (name := resolve_configuration(plans, variant.configuration).get("previous_stage")):
        return None
    source = variant.source and ModelDirectory.from_names(variant.source.parent, variant.trainer, variant.plans, name)
    return replace(variant, configuration=name, source=source.path if source else None)


def _uses_current_plans(variant: Variant, data: BenchmarkData) -> bool:
    """Return whether `variant` needs the preprocessed data of the plans that have its name in nnUNet_preprocessed."""
    return not variant.source or bool((fold := _get_first_fold(variant.source)) and has_current_plans(fold, data))


def list_configurations(variants: Sequence[Variant], data: BenchmarkData) -> dict[str, list[str]]:
    """Return the configurations that `variants` and their previous stages need preprocessed, by plans name."""
    configurations: dict[str, set[str]] = {}
    for variant in variants:
        for stage in filter(None, (variant, find_previous_stage(variant, data))):
            if _uses_current_plans(stage, data):
                configurations.setdefault(stage.plans, set()).add(stage.configuration)
    return {plans_name: sorted(names) for plans_name, names in configurations.items()}


def _has_requested_budget(variant: Variant, fold: TrainedFold) -> bool:
    requested = {name: value for name, value in variant.settings["recipe"].items() if name in BUDGET_SETTINGS}
    return not requested or ({"minutes": None} | requested).items() <= ({"minutes": None} | fold.read_recipe()).items()


def adopt_by_name(variant: Variant, data: BenchmarkData, folds: list[int]) -> BenchmarkModel | None:
    """Return the model that was trained by hand under the variant's names, if there is one that can be adopted."""
    root = get_nnunet_directory("nnUNet_results") / data.name
    source = ModelDirectory.from_names(root, variant.trainer, variant.plans, variant.configuration).path
    if variant.plans_name != variant.plans or (source / RECORD_FILE).exists() or not (fold := _get_first_fold(source)):
        return None
    try:
        if not _has_requested_budget(variant, fold):
            raise UserError("It had another budget. To adopt it all the same, give its directory in --models.")
        return resolve_adopted_model(variant, source, data, folds)
    except UserError as error:
        log.warning("%s is not adopted, so %s is trained anew. %s", source, variant.name, error)
        return None


def _select_stage(
    variant: Variant, data: BenchmarkData, folds: list[int], device: str, previous_stage: BenchmarkModel | None
) -> BenchmarkModel:
    if variant.source:
        try:
            return resolve_adopted_model(variant, variant.source, data, folds)
        except UserError as error:
            raise UserError(f"{variant.source} cannot be adopted. {error}") from None
    model = resolve_model(variant, data, folds, device, previous_stage)
    if not model.directory.find_folds() and (adopted := adopt_by_name(variant, data, folds)):
        return adopted
    if (plans_name := model.plans["plans_name"]) != variant.plans_name:
        log.info("%s has the plans name %s: its own has other settings, data or splits.", variant.name, plans_name)
    return model


def _select_previous_stage(variant: Variant, stage: Variant, data: BenchmarkData, device: str) -> BenchmarkModel:
    """Each case needs the mask of the fold that held it out, so the previous stage has all folds."""
    if variant.fraction < 1:
        raise UserError("A cascade cannot take --fractions: its first stage would have seen the other patients.")
    if find_previous_stage(stage, data):
        raise UserError(f"{stage.configuration} refines a stage itself, and a cascade may have only two.")
    held_out = {case for split in data.splits for case in split.val}
    if cases := {case for split in data.splits for case in split.train} - held_out:
        raise UserError(
            f"A cascade needs an out-of-fold mask of each training case, and no fold holds out {min(cases)}."
        )
    return _select_stage(stage, data, list(range(len(data.splits))), device, None)


def select_model(variant: Variant, data: BenchmarkData, folds: list[int], device: str) -> BenchmarkModel:
    """Return the variant's model, or raise a UserError. Nothing is written."""
    stage = find_previous_stage(variant, data)
    previous_stage = _select_previous_stage(variant, stage, data, device) if stage else None
    return replace(_select_stage(variant, data, folds, device, previous_stage), previous_stage=previous_stage)
