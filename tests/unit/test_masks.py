"""Our single-pass functions for masks and probabilities return the same results as nnU-Net's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from datasets import ORIENTATIONS, read_json, write_scan
from nnunetv2_msr.images.masks.components import keep_largest_components
from nnunetv2_msr.images.orientation import reorient
from nnunetv2_msr.inference.ensembles import convert_probabilities_to_mask
from nnunetv2_msr.inference.probabilities import iterate_class_probabilities, save_probabilities
from nnunetv2_msr.inference.spool import Spool
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.training.summary import write_summary

LABELS = [
    ({"background": 0, "a": 1, "b": 2, "c": 3, "absent": 4}, None),
    ({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, [1, 2]),
    ({"background": 0, "whole": [1, 2]}, [2]),
]
LABEL = st.integers(1, 5)
LABEL_OR_REGION = LABEL | st.tuples(LABEL, LABEL)


@given(
    shape=array_shapes(min_dims=3, max_dims=3, max_side=9),
    steps=st.lists(LABEL_OR_REGION | st.lists(LABEL_OR_REGION, min_size=1, max_size=3), max_size=5),
    seed=st.integers(0, 99),
)
def test_largest_components_equal_nnunets(shape, steps, seed):
    mask = expected = np.random.default_rng(seed).integers(-8, 5, shape).clip(0).astype(np.uint8).T
    for step in steps:
        expected = remove_all_but_largest_component_from_segmentation(expected, step)
    assert np.array_equal(keep_largest_components(mask, steps), expected)


def save_values(values, directory, case, mode=True, reorientation=(None, None)):
    spool = Spool(values.shape, directory, mode)
    for plane in range(values.shape[2]):
        spool[:, :, plane : plane + 1, :] = values[:, :, plane : plane + 1]
    save_probabilities(spool, {}, directory, case, reorientation)


@pytest.mark.parametrize(("label_values", "region_order"), LABELS)
@given(data=st.data(), orientation=st.sampled_from([*ORIENTATIONS[::7], "SAR"]))
def test_masks_from_saved_probabilities_equal_nnunets(tmp_path_factory, label_values, region_order, data, orientation):
    labels, directory = LabelManager(label_values, region_order), tmp_path_factory.mktemp("case")
    shape = (labels.num_segmentation_heads, *data.draw(array_shapes(min_dims=3, max_dims=3)))
    values = data.draw(arrays(np.float32, shape, elements=st.sampled_from([0, 0.25, 0.5, 0.75]), fill=st.nothing()))
    save_values(values, directory, "ours", data.draw(st.sampled_from([True, "rounded"])), ("RAS", orientation))
    np.savez_compressed(directory / "stock.npz", probabilities=(reoriented := reorient(values, "RAS", orientation)))
    for case in ("ours", "stock"):
        mask = convert_probabilities_to_mask(iterate_class_probabilities(directory, case), reoriented.shape[1:], labels)
        assert np.array_equal(mask, labels.convert_probabilities_to_segmentation(reoriented))


def test_numpy_reads_probabilities_exactly_and_rounded_ones_are_smaller(tmp_path):
    rng = np.random.default_rng(0)
    foreground = np.pad(rng.random((8, 8, 8)), 32) + 1e-5 * rng.random((72, 72, 72))
    values = np.stack([1 - foreground, foreground]).astype(np.float32).transpose(0, 3, 1, 2)[:, ::-1]
    save_values(values, tmp_path, "exact")
    save_values(values, tmp_path, "rounded", "rounded")
    exact, rounded = (np.load(tmp_path / f"{name}.npz")["probabilities"] for name in ("exact", "rounded"))
    assert np.array_equal(exact, values)
    assert rounded.dtype == np.float32
    assert 0 < np.abs(rounded - values).max() < 0.0005
    assert (tmp_path / "rounded.npz").stat().st_size < (tmp_path / "exact.npz").stat().st_size / 20


@pytest.mark.parametrize(("label_values", "region_order"), LABELS[:2])
def test_a_folds_summary_equals_nnunets(tmp_path, label_values, region_order):
    rng, directories, cases = np.random.default_rng(0), (tmp_path / "ref", tmp_path / "pred"), ["a", "a_1", "b"]
    for case, max_label in zip(cases, (3, 1, 2), strict=True):
        for directory in directories:
            write_scan(rng.integers(0, max_label + 1, (5, 6, 7), np.uint8), directory / f"{case}.nii.gz", (1, 1, 1))
    plans = PlansManager({"image_reader_writer": "SimpleITKIO", "original_median_shape_after_transp": [5, 6, 7]})
    context = ModelContext(
        plans, None, {"labels": label_values, "regions_class_order": region_order, "file_ending": ".nii.gz"}
    )
    write_summary(context, *directories, cases, 1)
    stock = (*map(str, directories), str(tmp_path / "stock.json"), SimpleITKIO(), ".nii.gz")
    compute_metrics_on_folder(*stock, context.foreground_labels, context.labels.ignore_label, 1)
    np.testing.assert_equal(read_json(directories[1] / "summary.json"), read_json(tmp_path / "stock.json"))
