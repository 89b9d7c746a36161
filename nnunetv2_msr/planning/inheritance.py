"""The settings that a fine-tuned model inherits from its pretrained model."""

from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.networks.presets import find_preset
from nnunetv2_msr.planning.request import SettingsRequest

# These options are derived again from the new patch size, spacing and recipe.
DERIVED_OPTIONS = {"strides", "kernels", "windows", "reductions", "outputs", "precision"}


def inherit_architecture(
    pretrained_settings: dict[str, Any], request: SettingsRequest, family: str, preset: str | None, ndim: int
) -> SettingsRequest:
    """Return a request for the pretrained model's architecture.

    It is empty if `request` names a preset or a size, or if the trainer's `preset` is a published network.
    """
    if (pretrained_family := pretrained_settings["family"]) != family:
        raise UserError(
            f"pretrained={request['pretrained']} is a network of the family {pretrained_family}, not {family}. "
            f"Fine-tune it with -tr {FAMILIES[pretrained_family].trainer_name}."
        )
    if request.get("preset") or request.get("size") or (preset and not find_preset(preset).sizes):
        return {}
    options = {name: value for name, value in pretrained_settings["network"].items() if name not in DERIVED_OPTIONS}
    if len(options.get("samples", ())) != ndim:
        options.pop("samples", None)
    return {"preset": pretrained_settings["preset"], "size": pretrained_settings["size"], "network": options}
