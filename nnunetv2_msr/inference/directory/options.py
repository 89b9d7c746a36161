"""The validated options of one directory run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_msr.inference.spool import ProbabilityMode


@dataclass(frozen=True, kw_only=True)
class DirectoryOptions:
    """`Predictor.predict_folder` documents the fields."""

    cases: Collection[str] | None
    save_probabilities: ProbabilityMode
    save_uncertainty: bool
    overlays: bool
    output_formats: Sequence[str]
    fold_outputs: Sequence[Path]
    resume: bool
    previous_stage: Path | None
    parts: int
    part: int
    readers: int
    writers: int
    progress: bool
    back_up_conflicts: bool
    format_message: Callable[[str], str]
