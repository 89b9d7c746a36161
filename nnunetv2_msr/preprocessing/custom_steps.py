"""Runs nnU-Net's own code on a scan in memory, for plans with a custom preprocessor, normalizer or resampler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.plans import STOCK_EQUIVALENT_PREPROCESSORS
from nnunetv2_msr.preprocessing.cubic import resample_cubic
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin, provide_case_files
from nnunetv2_msr.preprocessing.resampling import is_stock_resampling

GEOMETRY_KEYS = ("sitk_stuff", "nibabel_stuff")


class _FastResamplingConfiguration(ConfigurationManager):
    """Gives nnU-Net's own preprocessor faster resampling functions with the same results."""

    @property
    def resampling_fn_data(self) -> Callable[..., np.ndarray]:
        if not is_stock_resampling(self.configuration, "data", order=3):
            return super().resampling_fn_data
        return lambda data, *arguments: resample_cubic(torch.as_tensor(data), *arguments).numpy()

    @property
    def resampling_fn_seg(self) -> Callable[..., np.ndarray]:
        """A no-op outside the cascade, where prediction never reads the resampled mask."""
        return super().resampling_fn_seg if self.previous_stage_name else lambda *_: np.zeros(1)


def run_custom_steps(
    context: ModelContext,
    voxels: np.ndarray,
    header: dict[str, Any],
    previous_mask: np.ndarray | None,
    origin: CaseOrigin,
) -> tuple[np.ndarray, np.ndarray | None, dict[str, Any]]:
    """Return the preprocessed `voxels` and `previous_mask`, and `header` extended by the cropping properties."""
    preprocessor, configuration = DefaultPreprocessor, context.configuration
    if configuration.preprocessor_name in STOCK_EQUIVALENT_PREPROCESSORS:
        configuration = _FastResamplingConfiguration(configuration.configuration)
    else:
        preprocessor = configuration.preprocessor_class
    arguments = (context.plans, configuration, context.dataset)
    if preprocessor.run_case is DefaultPreprocessor.run_case:  # it only reads the files and calls run_case_npy
        mask = None if previous_mask is None else previous_mask[None].astype(np.int16)
        data, labels, properties = preprocessor(verbose=False).run_case_npy(voxels, mask, header, *arguments)
    else:
        reader, extension = context.plans.image_reader_writer_class(), context.dataset["file_ending"]
        with provide_case_files(reader, extension, origin, voxels, header["spacing"], previous_mask) as files:
            data, labels, properties = preprocessor(verbose=False).run_case(*files, *arguments)
        # The geometry for writing is the original scan's, also if a copy was read.
        properties |= {key: header[key] for key in GEOMETRY_KEYS if key in header}
    properties.pop("class_locations", None)
    return data, None if previous_mask is None else labels[0], properties
