"""The options that `compare` and `benchmark` share."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_msr.errors import UserError


@dataclass(frozen=True)
class ReportOptions:
    """What a report tests and shows, and how it reads other tools' masks.

    Attributes:
        baseline: The model that each other one is tested against. None tests all pairs, on the mean Dice.
        groups_file: A table that assigns the cases to subgroups.
        paper_scoring: Whether to add the table that is scored as the MSR-UNet paper's.
        mapping_file: A table of each tool's labels for each structure.
        missing_as_empty: Whether a case that a tool lacks is an empty mask. Otherwise it is an error.
    """

    baseline: str | None = None
    groups_file: Path | None = None
    paper_scoring: bool = False
    mapping_file: Path | None = None
    missing_as_empty: bool = False

    def check_baseline(self, model_names: Collection[str]) -> None:
        if self.baseline is not None and self.baseline not in model_names:
            raise UserError(f"--baseline {self.baseline!r} is none of {', '.join(map(repr, model_names))}.")
