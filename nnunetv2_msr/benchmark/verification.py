"""Compares plans and preprocessed cases with the voxels of the raw files."""

import math
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.preprocessing.fingerprint import CaseFingerprint, analyze_case
from nnunetv2_msr.preprocessing.training_data import create_preprocessor
from nnunetv2_msr.runtime.threads import MAX_PENDING_VOXELS, get_max_threads, map_in_threads

RawFiles = dict[str, dict[str, Any]]  # nnU-Net's "images" and "label" of each case
# Plans stay valid after small corrections and a few more cases.
MAX_MEAN_SHIFT = 0.5  # in standard deviations
MAX_RATIO = 1.5  # of spacings, and of standard deviations
SAMPLES_PER_CASE = 10_000
VOXEL_TOLERANCE = 1e-3  # resampling differs in the last digits between machines


def _map_cases[Result](function: Callable[[str], Result], files: RawFiles, plans: PlansManager) -> Generator[Result]:
    channel_count = len(plans.foreground_intensity_properties_per_channel)
    voxel_count = math.prod(plans.original_median_shape_after_transp) * channel_count
    thread_count = min(MAX_PENDING_VOXELS // voxel_count, get_max_threads())
    return map_in_threads(function, files, thread_count, lambda _: voxel_count)


def _is_similar(first: Any, second: Any) -> bool:
    return bool(np.all(np.maximum(first, second) <= MAX_RATIO * np.minimum(first, second)))


def describe_plans_mismatch(plans: PlansManager, files: RawFiles) -> str | None:
    """Return how the raw scans differ from those that `plans` were created for, or None."""

    def analyze(case: str) -> CaseFingerprint:
        return analyze_case(plans.image_reader_writer_class(), files[case], SAMPLES_PER_CASE)

    cases = list(_map_cases(analyze, files, plans))
    spacings = [case.spacing for case in cases]
    planned_spacing = np.sort(plans.original_median_spacing_after_transp)
    # The cases may be stored in one orientation, or be reoriented to one.
    medians = (np.sort(np.median(spacings, 0)), np.median(np.sort(spacings), 0))
    if not any(_is_similar(median, planned_spacing) for median in medians):
        return f"the median spacing is {medians[0].round(3).tolist()}, not {planned_spacing.round(3).tolist()}"
    schemes = [entry.get("normalization_schemes", ()) for entry in plans.plans["configurations"].values()]
    # No other normalization reads the planned intensities.
    for channel in {index for names in schemes for index, name in enumerate(names) if name == "CTNormalization"}:
        planned = plans.foreground_intensity_properties_per_channel[str(channel)]
        values = np.concatenate([case.samples[channel] for case in cases])
        mean, deviation = float(values.mean()), float(values.std())
        is_shifted = abs(mean - planned["mean"]) > MAX_MEAN_SHIFT * planned["std"] + VOXEL_TOLERANCE
        if is_shifted or not _is_similar(deviation + VOXEL_TOLERANCE, planned["std"] + VOXEL_TOLERANCE):
            return (
                f"channel {channel} has a foreground mean of {mean:.4g} (SD {deviation:.4g}), not "
                f"{planned['mean']:.4g} (SD {planned['std']:.4g})"
            )
    return None


def _get_geometry(properties: dict[str, Any]) -> dict[str, Any]:
    """Return the header, the crop and the sampled labels, without the randomly sampled locations."""
    return properties | {"class_locations": set(properties.get("class_locations", ()))}


def is_preprocessed(
    plans: PlansManager, configuration_name: str, files: RawFiles, description: dict[str, Any], root: Path
) -> bool:
    """Compare with each case preprocessed in memory. nnU-Net would delete the data, which a run may be reading."""
    configuration = plans.get_configuration(configuration_name)
    directory = root / configuration.data_identifier
    if {file.stem for file in directory.glob("*.pkl")} != files.keys():
        return False
    preprocessor = create_preprocessor(configuration)
    get_dataset = cache(lambda: infer_dataset_class(str(directory))(str(directory)))

    def is_equal(case: str) -> bool:
        images, label = files[case]["images"], files[case]["label"]
        voxels, mask, properties = preprocessor.run_case(images, label, plans, configuration, description)
        with suppress(UserError), reading(case):  # damaged files are preprocessed again
            stored_voxels, stored_mask, _, stored_properties = get_dataset().load_case(case)
            np.testing.assert_equal(_get_geometry(stored_properties), _get_geometry(properties))
            return np.array_equal(mask, stored_mask[:]) and all(
                np.allclose(channel, stored_voxels[index], atol=VOXEL_TOLERANCE, equal_nan=True)
                for index, channel in enumerate(voxels)
            )
        return False

    with closing(_map_cases(is_equal, files, plans)) as results:
        return all(results)
