"""The settings that a user gives: in the plans' "msr" block, or for one run in the environment."""

import os
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.migrations import migrate_settings
from nnunetv2_msr.model.plans import SETTINGS_KEY
from nnunetv2_msr.model.settings import ModelSettings, Recipe
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.utils.settings import parse_fields

SettingsRequest = dict[str, Any]

ENV_PREFIX = "nnUNet_msr_"
RECIPE_ENV_SETTINGS = ("epochs", "iterations", "minutes", "seed")
ENV_SETTINGS = ("batch_size", "preset", "pretrained", *RECIPE_ENV_SETTINGS)
FOLD_PLACEHOLDER = "{fold}"  # in `pretrained`, replaced by the fold that is trained
TIMM_PREFIX = "timm/"  # of the Hugging Face ids of timm's models
NESTED_KEYS = ("network", "recipe")
# These keys are derived. They are ignored, so that a model's saved block can serve as a request.
DERIVED_KEYS = ("format_version", "family", "gigawork", "planned")


def merge_requests(base: SettingsRequest, overrides: SettingsRequest) -> SettingsRequest:
    return base | overrides | {section: base.get(section, {}) | overrides.get(section, {}) for section in NESTED_KEYS}


def parse_request(block: Any, family: str) -> SettingsRequest:
    """Validate an "msr" block for a network of `family`. The result always has the keys "network" and "recipe"."""
    if not isinstance(block, dict):
        raise UserError(f'"{SETTINGS_KEY}" must hold settings by name, not {block!r}.')
    block = migrate_settings(block)
    top_level = {name: value for name, value in block.items() if name not in (*NESTED_KEYS, *DERIVED_KEYS)}
    options = FAMILIES[family].options_type
    request = parse_fields(top_level, ModelSettings, f'"{SETTINGS_KEY}" settings')
    if (source := request.get("pretrained")) and (not source.startswith(TIMM_PREFIX) or Path(source).exists()):
        # A later fold may run in another working directory.
        request["pretrained"] = str(Path(source).expanduser().resolve())
    return request | {
        "network": parse_fields(block.get("network", {}), options, "network options"),
        "recipe": parse_fields(block.get("recipe", {}), Recipe, "recipe settings"),
    }


def read_environment_request(family: str) -> SettingsRequest:
    """Return the validated settings of the nnUNet_msr_* environment variables."""
    request: SettingsRequest = {}
    for variable, text in os.environ.items():
        # Windows converts variable names to upper case.
        if not variable.lower().startswith(ENV_PREFIX.lower()) or not text.strip():
            continue
        name = variable[len(ENV_PREFIX) :].lower()
        if name not in ENV_SETTINGS:
            raise UserError(
                f"{variable} is not a setting. Use: {', '.join(ENV_PREFIX + known for known in ENV_SETTINGS)}."
            )
        setting = {name: text.strip()}
        try:
            request = merge_requests(
                request, parse_request({"recipe": setting} if name in RECIPE_ENV_SETTINGS else setting, family)
            )
        except UserError as error:
            raise UserError(f"Change or unset {variable}. {error}") from None
    return request


def find_conflicts(request: SettingsRequest, saved: ModelSettings) -> list[str]:
    """Return a description of each requested setting that differs from `saved`."""
    stored = saved.to_json()
    pairs = [(name, value, stored[name]) for name, value in request.items() if name not in NESTED_KEYS]
    pairs += [
        (name, value, stored[section][name]) for section in NESTED_KEYS for name, value in request[section].items()
    ]
    return [f"{name} is {new!r}, but was {old!r}" for name, new, old in pairs if new != old]
