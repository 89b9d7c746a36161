"""Preprocessing as torch operators against nnU-Net's DefaultPreprocessor, on the CPU and, if there is one, a GPU."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.preprocessing.normalization import NORMALIZERS
from nnunetv2_msr.preprocessing.preprocessor import preprocess_case
from nnunetv2_msr.preprocessing.preprocessor_files import CaseOrigin
from preprocessing_cases import Case, assert_images_close, create_context, generate_cases

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])


def run_preprocessing(case, device, *, is_cascade=False):
    arguments = (case.voxels.copy(), {"spacing": case.spacing}, case.labels if is_cascade else None)
    return preprocess_case(case.context, *arguments, CaseOrigin([], None), torch.device(device))


def create_case(shape, **options):
    voxels = np.random.default_rng(0).uniform(0, 255, (1, *shape)).astype(np.float32)
    return Case(create_context((0.8, 1.2, 0.9), **options), voxels, np.uint8(voxels[0] > 250), [1.0, 1.0, 1.0])


def check_against_stock(case, device, *, is_cascade=False):
    image, properties = run_preprocessing(case, device, is_cascade=is_cascade)
    expected, labels, expected_properties = case.run_stock(has_labels=is_cascade)
    expected_properties.pop("class_locations", None)
    assert properties == expected_properties
    assert image.device.type == device
    assert image.is_contiguous()
    channels, one_hot = np.split(image.cpu().numpy(), [len(expected)])
    assert_images_close(channels, expected)
    foreground_labels = case.context.labels.foreground_labels if is_cascade else []
    np.testing.assert_array_equal(one_hot, convert_labelmap_to_one_hot(labels[0], foreground_labels, np.float32))


@on_each_device
@pytest.mark.parametrize("is_cascade", [False, True])
@settings(max_examples=60)
@given(case=generate_cases())
def test_every_plan_variant_agrees_with_stock(device, is_cascade, case):
    check_against_stock(case, device, is_cascade=is_cascade)


@on_each_device
@pytest.mark.parametrize("scheme", NORMALIZERS)
def test_an_empty_scan_agrees_with_stock(device, scheme):
    case = create_case((5, 6, 7), schemes=[scheme], masked=[True])
    case.voxels[:] = 0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # stock's mean of no voxels
        check_against_stock(case, device)


@on_each_device
def test_autocast_and_reduced_matmul_precision_have_no_effect(device):
    torch.set_float32_matmul_precision("medium")
    try:
        check_against_stock(create_case((70, 70, 70)), device)
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.autocast(device):
        check_against_stock(create_case((40, 20, 20)), device)


def test_values_outside_the_rgb_range_are_rejected():
    case = create_case((4, 4, 4), schemes=["RGBTo01Normalization"])
    case.voxels[0, 0, 0, :2] = 0, 300
    with pytest.raises(UserError, match="spans 0 to 300"):
        run_preprocessing(case, "cpu")


@requires_cuda
@pytest.mark.parametrize(
    ("is_masked", "is_cascade", "expected"), [(False, False, 1), (True, False, 2), (True, True, 3)]
)
def test_the_synchronization_count_is_constant(is_masked, is_cascade, expected):
    case = create_case((150, 100, 100), schemes=["ZScoreNormalization"], masked=[is_masked])
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as records:
            run_preprocessing(case, "cuda", is_cascade=is_cascade)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(record.message) for record in records) == expected


@requires_cuda
def test_a_scan_that_exceeds_the_gpu_memory_is_preprocessed_on_the_cpu():
    case = create_case((128, 256, 256))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 1.5 * case.voxels.nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        image, _ = run_preprocessing(case, "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert image.device.type == "cpu"
    assert torch.equal(image, run_preprocessing(case, "cpu")[0])
