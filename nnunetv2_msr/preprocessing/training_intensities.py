"""The intensities of whole training images. nnU-Net's plans describe only the labelled voxels."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from nnunetv2.paths import nnUNet_raw

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.cases import Case, group_cases
from nnunetv2_msr.images.sources import find_sources
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.preprocessing.formats import get_formats
from nnunetv2_msr.utils.files import read_json, write_json
from nnunetv2_msr.utils.settings import parse_value

log = logging.getLogger(__name__)
FINGERPRINT_KEY = "image_quantiles_per_case"  # the fingerprint is in a model's zip
QUANTILE_LEVELS = np.linspace(0.005, 0.995, 100)
SAMPLED_VOXELS = 2**16
MAX_TRAINING_CASES = 64

CaseQuantiles = dict[int, list[float]]  # by channel


def get_checked_channels(context: ModelContext) -> list[int]:
    """Return the indices of the channels that are normalized with the training set's statistics."""
    return [
        index for index, name in enumerate(context.configuration.normalization_schemes) if name == "CTNormalization"
    ]


def sample_voxels(channel: np.ndarray, *, keep_minimum: bool = False) -> np.ndarray:
    """Return a deterministic random sample, by default without its minimum, which may be padding."""
    indices = np.random.default_rng(0).integers(channel.size, size=min(channel.size, SAMPLED_VOXELS))
    sample = channel.flat[indices]
    values = sample[sample > sample.min()]
    return values if values.size and not keep_minimum else sample


def compute_quantiles(channel: np.ndarray) -> np.ndarray:
    return np.quantile(sample_voxels(channel), QUANTILE_LEVELS)


def _find_raw_cases(context: ModelContext) -> list[Case]:
    if not (nnUNet_raw.is_set() and (directory := Path(nnUNet_raw, context.plans.dataset_name, "imagesTr")).is_dir()):
        return []
    cases = group_cases(find_sources(directory, get_formats(context))[0], len(context.channel_names))
    return cases[:: math.ceil(len(cases) / MAX_TRAINING_CASES) or 1]


def _measure_raw_cases(context: ModelContext) -> Iterator[CaseQuantiles]:
    for case in _find_raw_cases(context):
        try:
            with reading(case.label):
                files = [str(file) for source in case.sources for file in source.files]
                voxels, _ = context.plans.image_reader_writer_class().read_images(files)
                quantiles = {
                    index: compute_quantiles(voxels[index]).tolist() for index in get_checked_channels(context)
                }
        except UserError as error:
            log.debug("The intensity check skips a training case: %s", error)
            continue
        del voxels  # the generator may stay suspended
        yield quantiles


def record_training_intensities(context: ModelContext, model_directory: ModelDirectory) -> None:
    """Add the quantiles to the model's fingerprint, so that prediction does not need nnUNet_raw."""
    file = model_directory.fingerprint_file
    if not (get_checked_channels(context) and file.exists()):
        return
    with suppress(UserError):  # a stock trainer's next fold is rewriting the file, and records them when it ends
        fingerprint = read_json(file)
        if FINGERPRINT_KEY not in fingerprint and (cases := list(_measure_raw_cases(context))):
            write_json(file, fingerprint | {FINGERPRINT_KEY: cases})


class TrainingIntensities:
    """The training images' quantiles, from the model's fingerprint or else read lazily from nnUNet_raw."""

    def __init__(self, context: ModelContext, model_directory: ModelDirectory) -> None:
        file = model_directory.fingerprint_file
        fingerprint = read_json(file) if get_checked_channels(context) and file.exists() else {}
        self._cases = parse_value(
            fingerprint.get(FINGERPRINT_KEY, []), list[CaseQuantiles], f"{FINGERPRINT_KEY} in {file}"
        )
        self._unread = iter(()) if self._cases else _measure_raw_cases(context)
        self._lock = threading.Lock()

    def iterate_quantiles(self, channel: int) -> Iterator[np.ndarray]:
        for index in range(MAX_TRAINING_CASES):
            with self._lock:
                if index == len(self._cases):
                    if (case := next(self._unread, None)) is None:
                        return
                    self._cases.append(case)
            yield np.array(self._cases[index][channel])
