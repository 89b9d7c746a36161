"""The results of a benchmark, from which its report is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import pandas as pd

from nnunetv2_msr.datasets.patients import FOLD_COUNT
from nnunetv2_msr.datasets.splits import Split
from nnunetv2_msr.evaluation.matching import Matching, match_identically
from nnunetv2_msr.evaluation.metrics import NSD_TOLERANCE_MM, get_distance_unit
from nnunetv2_msr.evaluation.scoring import resolve_tolerances
from nnunetv2_msr.evaluation.summary import compute_patient_means
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.masks.labels import get_structures
from nnunetv2_msr.images.sources import Source

# Keys of ModelResult.test_scores for the ensemble of a model's folds. They are also CSV columns.
ENSEMBLE_KEY = "ensemble"
POSTPROCESSED_KEY = "ensemble, post-processed"


class FoldResult(msgspec.Struct):
    """The result of a training job. It is stored with the fold, so a new field needs a default.

    None stands for a value that was not recorded.
    """

    checkpoint: str  # the checksum of the final checkpoint
    budget: str  # for display
    device: str
    versions: str
    parameters: int
    patch_size: list[int]
    batch_size: int
    training_cases: int
    training_minutes: float | None
    training_gb: float | None
    seconds_per_case: float | None
    curve_minutes: list[float]
    curve_loss: list[float]
    curve_dice: list[float]
    mirror_axes: list[int] | None = None  # of prediction
    budget_unit: Literal["minutes", "epochs"] | None = None
    steps: int | None = None  # the optimizer steps that were taken
    forward_gflops: float | None = None  # of one forward pass of one patch, with a multiply-add as 2
    is_adopted: bool = False  # trained before the benchmark, by `nnUNetv2_train`
    mask_key: str = ""  # set if more than the checkpoint determines the masks, as with --disable_tta

    def __post_init__(self) -> None:
        if self.budget_unit is None:  # records up to 0.6.0 store only "N minutes" or "N epochs of M steps"
            self.budget_unit = "minutes" if self.budget.endswith(" minutes") else "epochs"


@dataclass(frozen=True)
class CaseSet:
    """The labeled cases of the training set or the test set."""

    image_directory: Path
    label_directory: Path
    cases: dict[str, Case]
    labels: dict[str, Source]
    patients: dict[str, str]
    signature: str  # the digest of the file names and contents
    matching: Matching | None = None  # None: the masks use the dataset's own label values

    def get_matching(self, labels: Mapping[str, Any]) -> Matching:
        return self.matching or match_identically(labels)

    def resolve_tolerances(self, given: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, float]:
        """Return the NSD tolerance of each scored structure. `given` has them by the names or values in `labels`."""
        by_name, default = resolve_tolerances(given, get_structures(labels)), given.get("", NSD_TOLERANCE_MM)
        return {one.name: by_name.get(one.name, default) for one in self.get_matching(labels).structures}

    @property
    def distance_unit(self) -> str:
        return get_distance_unit(next(iter(self.cases.values())).sources[0].open().grid)


@dataclass
class ModelResult:
    """The result of a model or of an ensemble of models. Score frames have one row per case and structure."""

    name: str
    base_name: str  # without the fraction
    fraction: float = 1.0
    directory_name: str = ""  # empty for an ensemble
    settings: Mapping[str, Any] = field(default_factory=dict)
    folds: dict[int, FoldResult] = field(default_factory=dict)
    members: list["ModelResult"] = field(default_factory=list)
    cv_scores: Any = None
    cv_mask_directory: Path | None = None
    postprocessing: list[str] = field(default_factory=list)
    test_scores: dict[str, pd.DataFrame] = field(default_factory=dict)
    test_mask_directory: Path | None = None
    prediction_costs: dict[str, Any] = field(default_factory=dict)  # the result of the prediction job
    previous_stage_name: str = ""  # the directory name of a cascade's first stage

    @property
    def is_complete(self) -> bool:
        return self.cv_mask_directory is not None

    @property
    def trained_models(self) -> list["ModelResult"]:
        return self.members or [self]

    @property
    def checksums(self) -> list[str]:
        return [fold.mask_key or fold.checkpoint for model in self.trained_models for fold in model.folds.values()]


def compute_mean_dice(scores: pd.DataFrame) -> float:
    """Return the mean over patients, by which models are ranked."""
    return float(compute_patient_means(scores)["dice"].mean())


@dataclass(frozen=True)
class BenchmarkResults:
    dataset_name: str
    dataset_json: Mapping[str, Any]
    models: list[ModelResult]  # including ensembles
    training: CaseSet
    test: CaseSet | None
    splits: dict[int, Split]
    failures: list[str]
    fold_count: int = FOLD_COUNT  # of the data set, of which `splits` are the chosen ones
    has_leak: bool = False  # a patient is on both sides of a fold, or of the test set

    @property
    def trained_models(self) -> list[ModelResult]:
        return [model for model in self.models if model.folds]

    @property
    def fold_results(self) -> list[FoldResult]:
        return [fold for model in self.models for fold in model.folds.values()]
