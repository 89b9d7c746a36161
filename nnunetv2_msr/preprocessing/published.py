"""The preprocessing that the published UNesT models were trained with. Converted models' plans store these names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_msr.images.mni import check_mni_space
from nnunetv2_msr.preprocessing.resampling import resample_from_first_voxel


class PublishedPreprocessor(DefaultPreprocessor):
    """Resamples and then normalizes. Unlike nnU-Net's, it neither crops nor fills holes in the non-zero mask."""

    def resample(self, data: np.ndarray, spacing: Sequence[float], new_spacing: Sequence[float]) -> np.ndarray:
        shape = np.round((np.array(data.shape[1:]) - 1) * spacing / new_spacing + 1).astype(int)
        return resample_from_first_voxel(data, shape.tolist(), spacing, new_spacing)

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict[str, Any],
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: Any,
    ) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        order = plans_manager.transpose_forward
        data = data.transpose(0, *(axis + 1 for axis in order)).astype(np.float32, order="C")
        properties["shape_before_cropping"] = properties["shape_after_cropping_and_before_resampling"] = data.shape[1:]
        properties["bbox_used_for_cropping"] = [[0, size] for size in data.shape[1:]]
        data = self.resample(data, [properties["spacing"][axis] for axis in order], configuration_manager.spacing)
        background_mask = -(data == 0).astype(np.int8)
        intensities = plans_manager.foreground_intensity_properties_per_channel
        return self._normalize(data, background_mask, configuration_manager, intensities), background_mask, properties


class MNIPreprocessor(PublishedPreprocessor):
    """Rejects a scan that is not on the template's grid, and does not resample."""

    def resample(self, data: np.ndarray, spacing: Sequence[float], new_spacing: Sequence[float]) -> np.ndarray:
        return data

    def run_case_npy(self, data: np.ndarray, seg: np.ndarray | None, properties: dict[str, Any], *args: Any) -> Any:
        affine = properties.get("nibabel_stuff", {}).get("original_affine")
        check_mni_space(data.shape[1:], properties["spacing"], affine)
        return super().run_case_npy(data, seg, properties, *args)
