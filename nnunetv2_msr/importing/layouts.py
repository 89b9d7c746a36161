"""The cases, masks and label names that `import` writes as one data set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.discovery_types import Source
from nnunetv2_msr.images.masks.labels import MAX_LABEL, get_channel_names, read_dataset_json
from nnunetv2_msr.images.masks.numbering import PRIORITY_KEY
from nnunetv2_msr.images.masks.problems import Problem, ProblemKind
from nnunetv2_msr.utils.settings import parse_value


@dataclass
class Layout:
    name: str
    channel_names: list[str]
    cases: list[Case] = field(default_factory=list)
    labels: dict[str, Source] = field(default_factory=dict)  # by case
    test: set[str] = field(default_factory=set)  # the publisher's test cases, which need no labels
    names: dict[int, str] | None = None  # by stored value, in the order of the new values
    background: Sequence[int] = ()  # further values that become 0
    regions: dict[str, Any] = field(default_factory=dict)  # entries of dataset.json, in the new values
    patient: str | None = None
    trust_arrays: bool = False
    credit: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    pairing_advice: str = ""  # for a case without a mask
    selection: Sequence[str] = ()  # --structures
    overlap_priority: Sequence[str] = ()
    missing_structures: str | None = None  # "background" or "skip"

    def name_labels(self, names: dict[int, str]) -> None:
        """Replace the label names. The new values follow the order of the stored ones."""
        self.regions, self.background = {}, [value for value, name in names.items() if name == "background"]
        self.names = {value: name for value, name in sorted(names.items()) if name != "background"}
        if len(set(self.names.values())) < len(self.names) or not all(0 < value <= MAX_LABEL for value in self.names):
            raise UserError(f"Each label needs a unique name, and a value from 1 to {MAX_LABEL}.")


def apply_dataset_json(layout: Layout, file: Path) -> None:
    """Fill `layout` from a dataset.json."""
    description = read_dataset_json(file)
    layout.channel_names = layout.channel_names or get_channel_names(description)
    layout.credit = {key: description[key] for key in ("reference", "licence", "description") if key in description}
    layout.credit |= {PRIORITY_KEY: description[PRIORITY_KEY]} if PRIORITY_KEY in description else {}
    layout.name, labels = str(description.get("name", layout.name)), description["labels"]
    if "ignore" in labels or any(isinstance(value, list) for value in labels.values()):
        layout.regions = {key: description[key] for key in ("labels", "regions_class_order") if key in description}
        max_value = max(max(value) if isinstance(value, list) else value for value in labels.values())
        layout.names = {value: str(value) for value in range(1, max_value + 1)}
    else:
        layout.names = {value: name for name, value in sorted(labels.items(), key=lambda item: item[1]) if value}
    listed = parse_value(description.get("training", []), list[dict[str, Any]], f'"training" in {file}')
    paths = [str(entry[key]) for entry in listed for key in ("image", "label") if key in entry]
    layout.problems += [
        Problem(ProblemKind.MISSING_FILE, f"{file.name} lists {path}, which is missing.")
        for path in paths
        if not (file.parent / path).exists()
    ]
