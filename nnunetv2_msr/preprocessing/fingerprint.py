"""nnU-Net's data set fingerprint, without the steps that do not affect it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.preprocessing.cropping import compute_nonzero_mask, find_bounding_box
from nnunetv2_msr.preprocessing.raw_cases import map_cases, read_labelled_case
from nnunetv2_msr.utils.files import read_json, write_json

STOCK_SEED = 1234
PERCENTILES = {"min": 0, "percentile_00_5": 0.5, "median": 50, "percentile_99_5": 99.5, "max": 100}


@dataclass(frozen=True)
class CaseFingerprint:
    spacing: list[float]
    cropped_shape: list[int]
    cropped_fraction: float
    samples: list[np.ndarray]  # of each channel's labelled voxels


def analyze_case(reader: BaseReaderWriter, files: dict[str, Any], sample_count: int) -> CaseFingerprint:
    """Measure the case of nnU-Net's `files`, its "images" and "label", with the random samples that nnU-Net draws."""
    voxels, labels, properties = read_labelled_case(reader, files["images"], files["label"])
    region = tuple(slice(*bounds) for bounds in find_bounding_box(compute_nonzero_mask(torch.as_tensor(voxels))))
    is_foreground, random, samples = labels[0][region] > 0, np.random.RandomState(STOCK_SEED), []
    for array, name in ((voxels, ", ".join(files["images"])), (labels, files["label"])):
        if np.isnan(array.max()):
            raise UserError(f"{name} contains NaN values. Replace them.")
    for channel in voxels:
        values = channel[region][is_foreground]
        samples.append(random.choice(values, sample_count) if len(values) else np.empty(0))
    spacing = np.asarray(properties["spacing"]).tolist()
    return CaseFingerprint(spacing, list(is_foreground.shape), is_foreground.size / labels[0].size, samples)


def _get_percentile(sorted_values: np.ndarray, percent: float) -> float:
    """Return np.percentile's result, without its partitioning, which takes longer than sorting."""
    index, fraction = divmod((len(sorted_values) - 1) * (percent / 100), 1)
    return np.quantile(sorted_values[int(index) : int(index) + 2], np.array([fraction]))[0]


def _compute_statistics(values: np.ndarray) -> dict[str, float]:
    """Return the statistics of `values`, which are sorted in place."""
    if not len(values):
        raise UserError("No case has a label above 0 within its non-zero region. Check the label files.")
    statistics = {"mean": values.mean(), "std": values.std()}  # before sorting, which would change their rounding
    values.sort()
    statistics |= {name: _get_percentile(values, percent) for name, percent in PERCENTILES.items()}
    return {name: float(value) for name, value in sorted(statistics.items())}


class MSRFingerprintExtractor(DatasetFingerprintExtractor):
    """Writes the same dataset_fingerprint.json as nnU-Net's extractor. `num_processes` counts threads."""

    def run(self, overwrite_existing: bool = False) -> dict[str, Any]:
        file = Path(get_nnunet_directory("nnUNet_preprocessed"), self.dataset_name, "dataset_fingerprint.json")
        if overwrite_existing or not file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_json(file, self._compute_fingerprint())
        return read_json(file)

    def _compute_fingerprint(self) -> dict[str, Any]:
        first_image = next(iter(self.dataset.values()))["images"][0]
        reader_class = determine_reader_writer_from_dataset_json(self.dataset_json, first_image)
        sample_count = int(self.num_foreground_voxels_for_intensitystats // len(self.dataset))
        cases = map_cases(
            lambda case: analyze_case(reader_class(), self.dataset[case], sample_count),
            self.dataset,
            self.num_processes,
            "Extracting dataset fingerprint",
            self.show_progress_bar,
        )
        statistics = {  # each channel's samples are freed once they are concatenated
            str(index): _compute_statistics(np.concatenate([case.samples.pop(0) for case in cases]))
            for index in range(len(cases[0].samples))
        }
        return {
            "foreground_intensity_properties_per_channel": statistics,
            "median_relative_size_after_cropping": float(np.median([case.cropped_fraction for case in cases])),
            "shapes_after_crop": [case.cropped_shape for case in cases],
            "spacings": [case.spacing for case in cases],
        }
