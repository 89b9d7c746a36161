"""The two numberings of an imported data set's labels: nnU-Net's consecutive values, and the user's source values."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.labels import MAX_LABEL, Label, get_structures, read_dataset_json
from nnunetv2_msr.utils.files import read_json
from nnunetv2_msr.utils.settings import parse_value

# In a directory of masks, plans.json names a reader with this prefix if the masks hold source values. That is not
# recorded in dataset.json, which nnUNetv2_ensemble copies to its consecutive masks.
SOURCE_READER_PREFIX = "SourceValues_"
PRIORITY_KEY = "overlap_priority"  # in dataset.json: the structures that overlap, each covering those after it
NUMBERING_KEYS = ("source_values", "dropped_values", PRIORITY_KEY)  # in dataset.json

Numbering = tuple[int, ...]  # the stored value of each consecutive value


def get_consecutive_values(description: Mapping[str, Any]) -> Numbering:
    return tuple(range(max((int(np.max(values)) for values in description["labels"].values()), default=0) + 1))


def get_source_values(description: Mapping[str, Any]) -> Numbering | None:
    """Return the source value of each consecutive value, or None if `import` changed none."""
    values = parse_value(description.get("source_values", ()), tuple[Label, ...], '"source_values" in dataset.json')
    if values == tuple(range(len(values))):
        return None
    max_value = max((max(parts) for parts in get_structures(description["labels"]).values()), default=0)
    if (
        values[0]
        or len(set(values)) < len(values)
        or not max_value < len(values) <= len(get_consecutive_values(description))
    ):
        raise UserError(
            f'"source_values" in dataset.json is {list(values)}, but must list a distinct value for each label from 0 '
            f'to {max_value}, starting with 0. Correct it, or remove it to use the values in "labels".'
        )
    return values


def read_recorded_values(directory: Path) -> Numbering | None:
    """Return the source values if `predict` wrote those to `directory`, and otherwise None."""
    plans = read_json(file) if (file := directory / "plans.json").is_file() else {}
    if not str(plans.get("image_reader_writer")).startswith(SOURCE_READER_PREFIX):
        return None
    return get_source_values(read_dataset_json(directory / "dataset.json"))


def get_known_values(description: Mapping[str, Any], numbering: Numbering) -> set[int]:
    """Return the valid values of a mask in `numbering`. Source values include those that `import` made background."""
    labeled = {value for values in description["labels"].values() for value in np.atleast_1d(values).tolist()}
    is_source = numbering == (get_source_values(description) or numbering)
    dropped = parse_value(description.get("dropped_values", []), list[Label], '"dropped_values" in dataset.json')
    return {0, *(stored for value, stored in enumerate(numbering) if value in labeled), *(dropped * is_source)}


def find_numberings(
    description: Mapping[str, Any], directory: Path | None, present_values: Collection[int], *, is_own: bool
) -> list[Numbering]:
    """Return the numberings that fit the masks in `directory`, source values first.

    `is_own` says whether `description` is stored with them.
    """
    consecutive, source = get_consecutive_values(description), get_source_values(description)
    if source is None or (directory and read_recorded_values(directory) == source):
        return [source or consecutive]
    candidates = [source, consecutive]
    fitting = [numbering for numbering in candidates if get_known_values(description, numbering) >= {*present_values}]
    return [consecutive] if is_own and consecutive in fitting else fitting or candidates


def to_stored_values(mask: np.ndarray, numbering: Sequence[int] | None) -> np.ndarray:
    return mask if numbering is None else np.array(numbering, np.min_scalar_type(max(numbering)))[mask]


def to_consecutive_values(mask: np.ndarray, numbering: Sequence[int] | None) -> np.ndarray:
    """Convert the stored values of `mask`. Values that `numbering` lacks become background."""
    if numbering is None:
        return mask
    table = np.zeros(MAX_LABEL + 1, np.min_scalar_type(len(numbering)))
    table[list(numbering)] = range(len(numbering))
    return table[mask.astype(np.uint16, copy=False)]
