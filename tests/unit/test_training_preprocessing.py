"""MSRPreprocessor against nnU-Net's DefaultPreprocessor, on arrays."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnunetv2_msr.preprocessing.training_data import MSRPreprocessor
from preprocessing_cases import Case, assert_images_close, create_context, generate_cases

REGIONS = {"labels": {"background": 0, "whole": [1, 2, 3], "core": [3, 2]}, "regions_class_order": [1, 2]}
IGNORE = {"labels": {"background": 0, "organ": 1, "lesion": 2, "ignore": 3}}


def check_against_stock(case, *, has_labels=True):
    voxels, labels = case.voxels.copy(), case.labels[None].astype(np.float32)
    arguments = ({"spacing": case.spacing}, case.context.plans, case.context.configuration, case.context.dataset)
    image, mask, properties = MSRPreprocessor(False).run_case_npy(voxels, labels if has_labels else None, *arguments)
    expected_image, expected_mask, expected_properties = case.run_stock(has_labels=has_labels)
    assert_images_close(image, expected_image)
    np.testing.assert_array_equal(mask, expected_mask, strict=True)
    np.testing.assert_equal(properties, expected_properties)
    assert np.array_equal(voxels, case.voxels)
    assert np.array_equal(labels[0], case.labels)


@settings(max_examples=40)
@given(generate_cases(), st.sampled_from([None, REGIONS, IGNORE]), st.sampled_from([True, True, False]))
def test_labels_and_their_locations_are_identical_to_stock(case, dataset, has_labels):
    if dataset:
        case = replace(case, context=replace(case.context, dataset=dataset), labels=case.labels % 4)
    check_against_stock(case, has_labels=has_labels)


@pytest.mark.parametrize("variant", ["more voxels than samples", "negative label", "custom resampler"])
def test_other_inputs_agree_with_stock(variant):
    random = np.random.default_rng(0)
    voxels, labels = random.normal(size=(1, 30, 40, 50)).astype(np.float32), random.integers(2, size=(30, 40, 50))
    case = Case(create_context((1.1, 0.9, 1), ["ZScoreNormalization"], [True]), voxels, labels, [1.0, 1.0, 1.0])
    if variant == "negative label":
        labels[:5] = -1
    elif variant == "custom resampler":
        case.context.configuration.configuration["resampling_fn_seg_kwargs"]["order"] = 0
    check_against_stock(case)
