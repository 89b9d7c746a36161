"""Parses the requested models: from specifiers and a variants file, on each fraction of the patients."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.utils.settings import parse_value

DEFAULT_PLANS_NAME = "nnUNetPlans"
NAME_PATTERN = r"[A-Za-z0-9.+-]+(_[A-Za-z0-9.+-]+)*"  # nnU-Net splits directory names at two underscores
DURATION_SETTINGS = {"epochs", "minutes"}
BUDGET_SETTINGS = ("minutes", "epochs", "iterations")


@dataclass(frozen=True)
class Variant:
    """A model to train or adopt: nnU-Net's three names, its settings, and its fraction of the training patients."""

    trainer: str
    configuration: str
    plans: str
    settings: dict[str, Any]  # as in the plans' "msr" block
    label: str = ""  # its name in the variants file
    fraction: float = 1.0
    source: Path | None = None  # the directory of a model that must be adopted

    @property
    def base_name(self) -> str:
        parts = [self.trainer.removeprefix("nnUNetTrainer").strip("_") or "nnU-Net", self.configuration]
        return self.label or " ".join(parts + [self.plans] * (self.plans != DEFAULT_PLANS_NAME))

    @property
    def name(self) -> str:
        return self.base_name + (f" {self.fraction * 100:g}%" if self.fraction < 1 else "")

    @property
    def stage_name(self) -> str:
        """The name of a cascade's first stage that is not compared itself."""
        return f"{self.label} {self.configuration}" if self.label else self.name

    @property
    def plans_name(self) -> str:
        parts = [self.plans, self.label, f"{self.fraction * 100:g}pct" if self.fraction < 1 else ""]
        return "_".join(filter(None, parts))


def _parse_directory(directory: Path, settings: dict[str, Any], label: str) -> Variant:
    from nnunetv2_msr.benchmark.adoption.source import find_trained_folds  # imports torch

    if settings:
        raise UserError(f"The variant {label!r} is adopted from {directory}, so it cannot set {min(settings)}.")
    if not (folds := find_trained_folds(directory)):
        raise UserError(
            f"{directory} has no numbered fold with a final checkpoint, such as fold_0/checkpoint_final.pth."
        )
    fold = folds[min(folds)]
    return Variant(fold.trainer_name, fold.configuration_name, fold.plans["plans_name"], {}, label, source=directory)


def _parse_variant(model: Any, settings: dict[str, Any], budget: dict[str, Any], label: str = "") -> Variant:
    parts = model.split(":") if isinstance(model, str) else []
    if len(parts) not in (2, 3) or not all(re.fullmatch(NAME_PATTERN, part) for part in parts):
        if any(parts) and (directory := Path(model).expanduser()).is_dir():
            return _parse_directory(directory.resolve(), settings, label)
        raise UserError(
            f"Invalid model {model!r}. Expected TRAINER:CONFIGURATION[:PLANS], as in nnUNetTrainerMSRUNet:2d, or the "
            "directory of a trained model."
        )
    recipe = parse_value(settings.get("recipe", {}), dict[str, Any], f'"recipe" of {label}')
    inherited = {
        name: value
        for name, value in budget.items()
        if not (name in DURATION_SETTINGS and DURATION_SETTINGS & recipe.keys())
    }
    trainer, configuration, plans = [*parts, DEFAULT_PLANS_NAME][:3]
    return Variant(trainer, configuration, plans, settings | {"recipe": {"seed": 0} | inherited | recipe}, label)


def read_variants(
    models: Sequence[str], file: Path | None, budget: dict[str, Any], fractions: Sequence[float]
) -> list[Variant]:
    """Return one variant per model and fraction.

    Args:
        models: Specifiers of the form TRAINER:CONFIGURATION[:PLANS], or directories of trained models.
        file: A JSON file that maps labels to further models with their settings.
        budget: The `BUDGET_SETTINGS` of each model that does not set its own.
        fractions: Fractions of the training patients to train on, in addition to 1.
    """
    variants = [_parse_variant(model, {}, budget) for model in models]
    content = read_json(file) if file else {}
    for label, settings in parse_value(content, dict[str, dict[str, Any]], f"variants in {file}").items():
        if not re.fullmatch(NAME_PATTERN, label) or "model" not in settings:
            raise UserError(
                f'In {file}, the variant {label!r} needs a "model", and a name of letters, digits and single _ . + -'
            )
        variants.append(_parse_variant(settings.pop("model"), settings, budget, label))
    if not variants:
        raise UserError("No model was given: models and variants are both empty.")
    all_fractions = {1.0, *parse_value(fractions, list[Annotated[float, Meta(gt=0, le=1)]], "fractions")}
    variants = [
        replace(variant, fraction=fraction)
        for variant in variants
        for fraction in ([1.0] if variant.source else sorted(all_fractions, reverse=True))
    ]
    names = [variant.name.casefold() for variant in variants]
    if duplicates := [variant.name for variant in variants if names.count(variant.name.casefold()) > 1]:
        raise UserError(f"The model {duplicates[0]} is listed twice. In --variants, each can have a name of its own.")
    return variants
