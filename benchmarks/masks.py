"""The work on finished masks and probabilities, against nnU-Net's own functions, on the CT example's 31 structures."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nnunetv2.ensembling.ensemble import average_probabilities
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from common import describe_machine, parser, print_header, print_row
from nnunetv2_msr.images.masks.components import keep_largest_components
from nnunetv2_msr.inference.ensembles import convert_probabilities_to_mask
from nnunetv2_msr.inference.probabilities import iterate_class_probabilities
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.runtime.threads import get_max_threads
from nnunetv2_msr.training.summary import write_summary

REPEAT_COUNT, CASE_COUNT = 5, 4  # of the example's 20 slices


def compare_with_stock(work: str, stock: Callable[[], Any], ours: Callable[[], Any], *, memory: bool = True) -> None:
    results, seconds, peaks = [], [], []
    for function in (stock, ours):
        tracemalloc.start()
        start = time.monotonic()
        results.append(function())
        seconds.append(time.monotonic() - start)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1e9:.2f}" if memory else "")
        tracemalloc.stop()
    np.testing.assert_allclose(*results)
    print_row(work, *(f"{value:.1f}" for value in seconds), f"**{seconds[0] / seconds[1]:.1f}**", *peaks)


def postprocess_with_stock(mask: np.ndarray, labels: list[int]) -> np.ndarray:
    for label in labels:
        mask = remove_all_but_largest_component_from_segmentation(mask, label)
    return mask


def main() -> None:
    arguments = parser(__doc__).parse_args()
    describe_machine(arguments.device)
    source = sitk.GetArrayFromImage(sitk.ReadImage(arguments.data / "ct_examples/example_seg_dicom.nii.gz"))
    values, labels_by_slice = np.unique(source, return_inverse=True)
    labels_by_slice = labels_by_slice.astype(np.uint8)
    reference = np.repeat(labels_by_slice, REPEAT_COUNT, axis=0)
    predicted, labels = np.roll(reference, 2, axis=1), list(range(1, len(values)))
    plans = {"image_reader_writer": "SimpleITKIO", "original_median_shape_after_transp": reference.shape}
    description = {"labels": {"background": 0} | {f"s{label}": label for label in labels}, "file_ending": ".nii.gz"}
    context = ModelContext(PlansManager(plans), None, description)
    print_header("Work", "Stock, s", "Ours, s", "Ratio", "Stock's arrays, GB", "Ours")
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        directories, cases = (
            (Path(name, "reference"), Path(name, "predicted")),
            [f"c{case}" for case in range(CASE_COUNT)],
        )
        for directory, mask in zip(directories, (reference, predicted), strict=True):
            directory.mkdir()
            for case in cases:
                sitk.WriteImage(sitk.GetImageFromArray(mask), directory / f"{case}.nii.gz")
            one_hot = np.eye(len(values), dtype=np.float32).take(mask[::REPEAT_COUNT], axis=1)
            np.savez_compressed(directory / "c0.npz", probabilities=one_hot)
        stock_arguments = (*map(str, directories), f"{name}/summary.json", SimpleITKIO(), ".nii.gz", labels, None)
        compare_with_stock(
            f"A fold's `summary.json`, {CASE_COUNT} cases of 512x512x100",
            lambda: compute_metrics_on_folder(*stock_arguments, get_max_threads())["foreground_mean"]["Dice"],
            lambda: write_summary(context, *directories, cases, get_max_threads())["foreground_mean"]["Dice"],
            memory=False,  # stock's is in other processes
        )
        compare_with_stock(
            "Each structure's largest component, 512x512x100",
            lambda: postprocess_with_stock(predicted, labels),
            lambda: keep_largest_components(predicted, labels),
        )
        files = [str(directory / "c0.npz") for directory in directories]
        means = (
            (a + b) / 2
            for a, b in zip(*(iterate_class_probabilities(directory, "c0") for directory in directories), strict=True)
        )
        compare_with_stock(
            "The ensemble of two models, 512x512x20",
            lambda: context.labels.convert_probabilities_to_segmentation(average_probabilities(files)),
            lambda: convert_probabilities_to_mask(means, labels_by_slice.shape, context.labels),
        )


if __name__ == "__main__":
    main()
