"""The format version of the stored settings, and the migrations between versions. A migration never changes."""

from typing import Any

from nnunetv2_msr.errors import UserError

FORMAT_VERSION = 3


def check_format_version(block: dict[str, Any]) -> None:
    version = block.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"These plans have format version {version!r}, and this nnunetv2_msr reads up to version "
            f"{FORMAT_VERSION}. Upgrade nnunetv2_msr."
        )


def _migrate_version_1(block: dict[str, Any]) -> dict[str, Any]:
    network = block.get("network", {})
    added: dict[str, Any] = {}
    if block["family"] == "msr-unet":
        added = {"stem_depths": [2] * len(network.get("stem_widths", ())), "skips": "concatenate"}
    elif block["family"] == "unest":
        added = {"stem_widths": [], "stem_depths": [], "aggregation": True, "bridge_depth": 0, "bridge_dilations": []}
        added |= {"samples": [1] * len(block.get("patch_size", ())), "fusion": "max"}
    recipe = {"muon_limit": None} | block.get("recipe", {})
    return {"pretrained": None} | block | {"format_version": 2, "network": added | network, "recipe": recipe}


def _migrate_version_2(block: dict[str, Any]) -> dict[str, Any]:
    added = {"width_factor": 1} if block["family"] == "unet" else {}
    network, recipe = added | block.get("network", {}), {"dice_batches": 1} | block.get("recipe", {})
    return block | {"format_version": 3, "network": network, "recipe": recipe}


MIGRATIONS = {1: _migrate_version_1, 2: _migrate_version_2}


def migrate_settings(block: dict[str, Any]) -> dict[str, Any]:
    """Return stored settings in the current format. A user's request, which has no family, is returned unchanged."""
    check_format_version(block)
    while "family" in block and block.get("format_version") in MIGRATIONS:
        block = MIGRATIONS[block["format_version"]](block)
    return block
