"""Finds, loads and saves the post-processing that was selected on a model's cross-validation."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from batchgenerators.utilities.file_and_folder_operations import load_pickle

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.masks.components import keep_largest_components
from nnunetv2_msr.utils.files import replace_atomically

POSTPROCESSING_FILE, LABELS_KEY = "postprocessing.pkl", "labels_or_regions"


def find_postprocessing(model_directory: Path) -> Path:
    files = sorted(model_directory.glob(f"crossval_results_folds_*/{POSTPROCESSING_FILE}"))
    if len(files) != 1:
        raise UserError(
            f"{model_directory} contains {len(files)} post-processing files, not one. Run "
            "nnUNetv2_find_best_configuration, or pass the path of a postprocessing.pkl to `postprocess`."
        )
    return files[0]


def load_postprocessing(file: Path) -> Callable[[np.ndarray], np.ndarray]:
    from nnunetv2.postprocessing import remove_connected_components as stock  # slow to import

    with reading(str(file)):
        functions, options = load_pickle(str(file))
    is_stock = set(functions) <= {stock.remove_all_but_largest_component_from_segmentation}
    if is_stock and all(kwargs.keys() == {LABELS_KEY} for kwargs in options):
        return partial(keep_largest_components, steps=[kwargs[LABELS_KEY] for kwargs in options])
    return lambda mask: stock.apply_postprocessing(mask, functions, options)


def save_postprocessing(steps: Sequence[Any], file: Path) -> None:
    from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

    functions = [remove_all_but_largest_component_from_segmentation] * len(steps)
    with replace_atomically(file) as stream:
        pickle.dump((functions, [{LABELS_KEY: step} for step in steps]), stream)
