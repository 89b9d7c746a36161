"""Looks up the trainers and planners that users name, and suggests the nearest of ours for an unknown name."""

from collections.abc import Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import nnunetv2
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from _nnunetv2_msr_hook import PLANNERS, TRAINERS
from nnunetv2_msr.errors import UserError


def _create_unknown_name_error(kind: str, name: str, prefix: str, known_names: Sequence[str]) -> UserError:
    """The common prefix is left out of the comparison, because it would make all names similar."""
    by_suffix = {known.removeprefix(prefix).casefold(): known for known in known_names}
    matches = get_close_matches(name.casefold().removeprefix(prefix.casefold()), by_suffix, n=1)
    advice = f"Did you mean {by_suffix[matches[0]]}?" if matches else "`nnUNetv2_msr doctor` lists the plugin's."
    return UserError(f"nnU-Net finds no {kind} {name}. {advice}")


def find_trainer_class(name: str) -> type[Any]:
    try:
        return recursive_find_trainer_class_by_name(name)
    except RuntimeError:
        raise _create_unknown_name_error("trainer", name, "nnUNetTrainer", TRAINERS) from None


def find_planner_class(name: str) -> type[Any]:
    directory = Path(nnunetv2.__path__[0], "experiment_planning")
    if planner := recursive_find_python_class(str(directory), name, "nnunetv2.experiment_planning"):
        return planner
    raise _create_unknown_name_error("planner", name, "nnUNetPlanner", PLANNERS)


def describe_unknown_class(arguments: Sequence[str]) -> str | None:
    """Return the message for a -tr or -pl among a stock command's `arguments` that names no class, or else None."""
    finders = {"-tr": find_trainer_class, "-pl": find_planner_class}
    try:
        for flag, name in pairwise(arguments):
            if flag in finders:
                finders[flag](name)
    except UserError as error:
        return str(error)
    return None
