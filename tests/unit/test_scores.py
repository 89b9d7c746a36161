"""Lesion-wise scores, the papers' scores and paired tests, against implementations that share no code with them."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import precision_score, recall_score
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from nnunetv2_msr import compute_metrics
from nnunetv2_msr.evaluation import boxes
from nnunetv2_msr.evaluation.published import compute_paper_scores
from nnunetv2_msr.evaluation.statistics import compute_paired_test, correct_family
from nnunetv2_msr.images.masks.labels import find_present_labels


@st.composite
def draw_mask_pairs(draw):
    """From empty masks over many small lesions to a single large one, in 2D or 3D."""
    shape = draw(st.lists(st.integers(1, 12), min_size=2, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    return [rng.random(shape) < draw(st.sampled_from([0.1, 0.25, 0.03, 0.7, 0])) for _ in range(2)]


def find_lesions(mask):
    """Flood-fill, and return each lesion as a set of coordinates."""
    remaining, lesions = set(map(tuple, np.argwhere(mask).tolist())), []
    while remaining:
        lesion = [remaining.pop()]
        for voxel in lesion:
            neighbors = remaining & set(itertools.product(*(range(index - 1, index + 2) for index in voxel)))
            remaining -= neighbors
            lesion += neighbors
        lesions.append(set(lesion))
    return lesions


@settings(max_examples=100)
@given(draw_mask_pairs())
def test_lesion_scores_are_those_of_a_flood_fill(masks):
    references, predictions = map(find_lesions, masks)
    matches = [set().union(*(one for one in predictions if one & lesion)) for lesion in references]
    false_count = sum(not any(one & lesion for lesion in references) for one in predictions)
    dice = [2 * len(a & b) / (len(a) + len(b)) for a, b in zip(references, matches, strict=True)] + [0] * false_count
    metrics = compute_metrics(*masks, spacing_mm=[1] * masks[0].ndim)
    counts = metrics.reference_lesions, metrics.detected_lesions, metrics.false_lesions
    assert counts == (len(references), sum(map(bool, matches)), false_count)
    assert metrics.lesion_dice == pytest.approx(np.mean(dice) if dice else math.nan, nan_ok=True)


def test_split_merged_missed_and_false_lesions_by_hand():
    reference, predicted = (np.array([[character == "#" for character in row]] * 2) for row in (
        "#####..##.##..##....",
        "##.##..#####......##",
    ))  # fmt: skip
    metrics = compute_metrics(reference, predicted, spacing_mm=(1, 1))
    assert (metrics.reference_lesions, metrics.detected_lesions, metrics.false_lesions) == (4, 3, 1)
    assert metrics.lesion_dice == pytest.approx((8 / 9 + 4 / 7 + 4 / 7 + 0 + 0) / 5)


@given(draw_mask_pairs().filter(np.any))
def test_precision_and_recall_are_scikit_learns(masks):
    metrics = compute_metrics(*masks, spacing_mm=[1] * masks[0].ndim)
    expected = [score(*map(np.ravel, masks), zero_division=0) for score in (precision_score, recall_score)]
    assert [metrics.precision, metrics.recall] == pytest.approx(expected)


@given(draw_mask_pairs().filter(lambda masks: all(map(np.any, masks))))
def test_the_papers_hd95_pools_the_distances_between_border_voxels(masks):
    borders = [ndimage.distance_transform_cdt(np.pad(mask, 1), "taxicab") == 1 for mask in masks]
    distances = np.linalg.norm(np.argwhere(borders[0])[:, None] - np.argwhere(borders[1]), axis=-1)
    expected = np.percentile([*distances.min(axis=0), *distances.min(axis=1)], 95)
    assert compute_paper_scores(*masks).paper_hd95_voxels == pytest.approx(expected)


def test_the_papers_scores_of_empty_masks():
    full, empty = np.ones((2, 2, 2), bool), np.zeros((2, 2, 2), bool)
    assert compute_paper_scores(full, empty) == compute_paper_scores(empty, empty) == (0, 0)
    assert compute_paper_scores(empty, full) == (1, 0)


@given(draw_mask_pairs(), st.sampled_from([1, 30, 2**20]), st.booleans())
def test_label_boxes_are_scipys(masks, chunk_size, is_transposed):
    mask = (masks[0] + 300 * masks[1]).astype(np.uint16)
    mask = mask.T[::-1] if is_transposed else mask
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "CHUNK_VOXEL_COUNT", chunk_size)
        label_boxes = boxes.find_label_boxes(mask)
    assert label_boxes == {label: box for label, box in enumerate(ndimage.find_objects(mask), 1) if box}
    assert find_present_labels(mask) == np.unique(mask).tolist()


def compute_signed_ranks(differences):
    sizes = [abs(value) for value in differences if value]
    return [
        math.copysign(sum(size < abs(value) for size in sizes) + (sizes.count(abs(value)) + 1) / 2, value)
        for value in differences
        if value
    ]


def compute_exact_p(ranks):
    """Count the assignments of signs whose sum is as extreme, by convolution over the doubled ranks."""
    counts = np.ones(1)
    for size in (int(2 * abs(rank)) for rank in ranks):
        counts = np.pad(counts, (0, size)) + np.pad(counts, (size, 0))
    sums = np.arange(len(counts)) - (len(counts) - 1) / 2
    return counts[abs(sums) >= abs(sum(ranks))].sum() / counts.sum()


@given(st.lists(st.integers(-9, 12), min_size=1, max_size=11))
@example([0, 0, 0])
@example([value * (-1 if value % 3 == 0 else 1) for value in range(45)])  # no ties, and one zero
def test_small_samples_have_the_exact_p_value(steps):
    ranks = compute_signed_ranks(steps)
    baseline = np.linspace(0.3, 0.5, len(steps))  # its rounding errors must not break ties
    test = compute_paired_test(np.append(baseline + np.divide(steps, 100) - baseline, math.nan))
    assert (test.patients, test.difference) == (len(steps), pytest.approx(np.mean(steps) / 100))
    assert test.p == pytest.approx(compute_exact_p(ranks))
    assert test.effect_size == pytest.approx(sum(ranks) / (sum(map(abs, ranks)) or 1))


def test_large_samples_have_the_normal_p_value_and_students_interval():
    differences = np.random.default_rng(0).normal(0.01, 0.05, 200).round(2)
    test, ranks = compute_paired_test(differences), compute_signed_ranks(differences.tolist())
    assert test.p == pytest.approx(math.erfc(abs(sum(ranks)) / math.sqrt(2 * sum(rank**2 for rank in ranks))))
    assert (test.low, test.high) == pytest.approx(DescrStatsW(differences).tconfint_mean())


def test_only_the_members_of_a_family_are_corrected():
    corrected = correct_family([0.01, 0.001, 0.03, math.nan, 0.02], [True, False, True, True, True])
    assert np.isnan(corrected[[1, 3]]).all()
    assert corrected[[0, 2, 4]] == pytest.approx(multipletests([0.01, 0.03, 0.02], method="holm")[1])
