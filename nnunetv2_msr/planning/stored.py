"""The placeholder that plans name as their network class. Plans store its dotted path, so it cannot be moved."""

from typing import Any, NoReturn

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.plans import Architecture
from nnunetv2_msr.networks.families import FAMILIES


def needs_our_trainer(*, family: str, **_: Any) -> NoReturn:
    """Raise a UserError, so that a command without -tr cannot train the plugin's network with the stock recipe."""
    entry = FAMILIES[family]
    raise UserError(f"These plans are for {entry.name}. Train them with -tr {entry.trainer_name}.")


def create_placeholder_architecture(family: str, size: str | None) -> Architecture:
    return {
        "network_class_name": f"{__name__}.{needs_our_trainer.__name__}",
        "arch_kwargs": {"family": family, "size": size},
        "_kw_requires_import": [],
    }
