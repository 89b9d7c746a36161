"""A pipeline together with the conventions for the scans that enter it and the masks that leave it."""

from dataclasses import dataclass
from typing import Any

from nnunetv2_msr.images.masks.numbering import Numbering
from nnunetv2_msr.inference.pipeline import InferencePipeline
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.orientation_policy import OrientationPolicy


@dataclass(frozen=True)
class ConfiguredModel:
    pipeline: InferencePipeline
    orientation_policy: OrientationPolicy
    source_values: Numbering | None  # the label values of output masks; None for consecutive values
    settings: list[Any]  # all that determines a mask, apart from the scan; records store a digest of it

    @property
    def context(self) -> ModelContext:
        return self.pipeline.context
