"""Metrics and statistics against hand-worked cases and other implementations, and `nnUNetv2_msr evaluate`."""

import json
import math

import numpy as np
import pytest
import surface_distance
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import stats
from scipy.ndimage import gaussian_filter
from statsmodels.stats.multitest import multipletests

import intervals
from datasets import read_array, read_csv, store_as, write_scan
from nnunetv2_msr import UserError, compute_metrics
from nnunetv2_msr.cli import main
from nnunetv2_msr.evaluation.statistics import (
    apply_holm_correction,
    compute_mean_interval,
    compute_score_interval,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of surface_distance


def get_surface_metrics(metrics):
    return metrics.hd95_mm, metrics.hd_mm, metrics.msd_mm, metrics.nsd


def compute_deepmind_metrics(reference, predicted, spacing, tolerance=2):
    distances = surface_distance.compute_surface_distances(reference, predicted, spacing)
    return pytest.approx(
        (
            surface_distance.compute_robust_hausdorff(distances, 95),
            surface_distance.compute_robust_hausdorff(distances, 100),
            np.mean(surface_distance.compute_average_surface_distance(distances)),
            surface_distance.compute_surface_dice_at_tolerance(distances, tolerance),
        ),
        rel=1e-9,
    )


def create_plate(z):
    mask = np.zeros((8, 20, 20), np.uint8)
    mask[z, 2:18, 2:18] = 1
    return mask


def test_hand_worked_cases():
    # Each plate's near face is one slice from the other plate, and its far face two.
    shifted = compute_metrics(create_plate(2), create_plate(4), spacing_mm=(5, 1, 1), tolerance_mm=5)
    assert (shifted.dice, shifted.hd95_mm, shifted.hd_mm, shifted.reference_ml) == (0, 10, 10, 1.28)
    assert (shifted.msd_mm, shifted.nsd) == pytest.approx((7.5, 0.5), rel=1e-12)
    assert get_surface_metrics(compute_metrics(create_plate(2), create_plate(2), spacing_mm=(5, 1, 1))) == (0, 0, 0, 1)
    # Two pixels, three and four apart: their corners are 2 by 3, 2 by 4, 3 by 3 and 3 by 4 from the other's nearest.
    pixels = np.zeros((2, 9, 9), bool)
    pixels[0, 1, 1] = pixels[1, 4, 5] = True
    apart = compute_metrics(*pixels, spacing_mm=(1, 1), tolerance_mm=4)
    assert get_surface_metrics(apart) == pytest.approx((5, 5, (13**0.5 + 20**0.5 + 18**0.5 + 5) / 4, 0.25), rel=1e-12)


@given(
    masks=array_shapes(min_dims=2, max_dims=3, max_side=9).flatmap(lambda shape: arrays(bool, (2, *shape))),
    spacing=st.tuples(*[st.sampled_from([0.5, 0.7, 1.0, 2.0, 5.0])] * 3),
)
def test_any_masks_score_as_deepminds(masks, spacing):
    assume(masks[0].any() and masks[1].any())
    spacing = spacing[: masks.ndim - 1]
    metrics, mirrored = compute_metrics(*masks, spacing_mm=spacing), compute_metrics(*masks[::-1], spacing_mm=spacing)
    assert get_surface_metrics(metrics) == compute_deepmind_metrics(*masks, spacing)
    assert get_surface_metrics(metrics) == pytest.approx(get_surface_metrics(mirrored))
    assert metrics.dice == surface_distance.compute_dice_coefficient(*masks)


@pytest.mark.parametrize("outlier_count", [3, 20_000], ids=["tree", "distance map"])
def test_outlier_voxels_score_as_deepminds(outlier_count):
    reference, predicted = np.zeros((2, 30, 60, 50), bool)
    reference[10:14, 20:26, 20:25] = True
    predicted.flat[np.random.default_rng(0).choice(predicted.size, outlier_count)] = True
    metrics = compute_metrics(reference, predicted, spacing_mm=(3, 0.7, 1))
    assert get_surface_metrics(metrics) == compute_deepmind_metrics(reference, predicted, (3, 0.7, 1))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 0.7, 0.7), (0.4, 3, 1)])
@pytest.mark.parametrize("shift", [1, 3, 12])
def test_near_and_distant_surfaces_score_as_deepminds(spacing, shift):
    reference = gaussian_filter(np.random.default_rng(shift).normal(size=(16, 40, 40)), 4) > 0.01
    predicted = np.roll(reference, (shift // 3, shift, -shift), (0, 1, 2))
    metrics = compute_metrics(reference, predicted, spacing_mm=spacing)
    assert get_surface_metrics(metrics) == compute_deepmind_metrics(reference, predicted, spacing)


def test_real_masks_score_as_deepminds(shared):
    organs = read_array(shared / "data/ct_examples/example_seg_dicom.nii.gz")
    heart = [read_array(shared / f"data/acdc/labelsTr/patient002_frame{frame}.nii.gz") for frame in ("01", "12")]
    for pair, spacing in (
        ((organs, np.roll(organs, (1, 3, -2), (0, 1, 2))), (2, 0.98, 0.98)),
        (heart, (10, 1.37, 1.37)),
    ):
        for label in np.unique(pair[0])[1:]:
            masks = pair[0] == label, pair[1] == label
            assert get_surface_metrics(compute_metrics(*masks, spacing_mm=spacing)) == compute_deepmind_metrics(
                *masks, spacing
            )


def test_label_maps_are_not_taken_for_binary_masks():
    with pytest.raises(UserError, match="binary"):
        compute_metrics(2 * create_plate(1), create_plate(1), spacing_mm=(1, 1, 1))


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run_evaluate(*flags, succeeds=True):
        code = main(["evaluate", str(tmp_path / "ref"), str(tmp_path / "pred"), "-o", str(tmp_path / "out"), *flags])
        message = capsys.readouterr().err
        assert (code == 0) == succeeds == (tmp_path / "out").exists(), message
        return (
            {(row["case"], row["label"]): row for row in read_csv(tmp_path / "out/metrics.csv")}
            if succeeds
            else message
        )

    return run_evaluate


def write_case(directory, name, reference, predicted, **labels):
    write_scan(reference, directory / f"ref/{name}.nii.gz", (1, 1, 5))
    write_scan(predicted, directory / f"pred/{name}.nrrd", (1, 1, 5))
    if labels:
        (directory / "pred/dataset.json").write_text(json.dumps({"labels": {"background": 0} | labels}))


def test_missed_invented_and_absent_structures(tmp_path, evaluate):
    write_case(
        tmp_path,
        "a",
        create_plate(2) + 2 * create_plate(6),
        create_plate(4) + 3 * create_plate(0),
        **{"=SUM(A1)": 1, "b": 2, "c": 3},
    )
    write_case(tmp_path, "b", create_plate(2), create_plate(2).astype(np.float32))
    store_as(tmp_path / "pred/b.nrrd", "IRA")
    rows = evaluate("--nsd_tolerance", "1", "=SUM(A1)=5")
    assert [rows["a", "1"][key] for key in ("name", "hd95_mm", "nsd")] == ["'=SUM(A1)", "10", "0.5"]
    assert (rows["b", "1"]["dice"], rows["b", "2"]["dice"], rows["b", "2"]["nsd_tolerance_mm"]) == ("1", "", "1")
    for label, outcome in (("2", "missed"), ("3", "invented")):
        assert [rows["a", label][key] for key in ("dice", "nsd", "outcome")] == ["0", "0", outcome]
        assert float(rows["a", label]["hd95_mm"]) == pytest.approx(math.hypot(40, 20, 20))
    summary = read_csv(tmp_path / "out/summary.csv")
    assert [[row[key] for key in ("dice", "missed", "invented", "absent")] for row in summary] == [
        ["0.5", "0", "0", "0"],
        ["0", "1", "0", "1"],
        ["0", "0", "1", "1"],
    ]


def test_regions_and_the_ignore_label(tmp_path, evaluate):
    write_case(
        tmp_path,
        "a",
        create_plate(1) + 2 * create_plate(2) + 3 * create_plate(5),
        create_plate(1) + create_plate(2) + 2 * create_plate(5),
        whole=[1, 2],
        core=2,
        ignore=3,
    )
    assert {label: (row["dice"], row["outcome"]) for (_, label), row in evaluate().items()} == {
        "1+2": ("1", "found"),
        "2": ("0", "missed"),
    }


def test_each_case_that_cannot_be_scored_is_named(tmp_path, evaluate):
    for name in ("good", "lost", "thinner"):
        write_case(tmp_path, name, create_plate(2), create_plate(2), liver=1)
    write_case(tmp_path, "cropped", create_plate(2), create_plate(2)[:5])
    write_case(tmp_path, "foreign", create_plate(2), 9 * create_plate(2))
    (tmp_path / "pred/lost.nrrd").unlink()
    write_scan(create_plate(2), tmp_path / "pred/thinner.nrrd", (1, 1, 4))
    lines = [line for line in evaluate(succeeds=False).splitlines() if line.startswith("- ")]
    assert sorted(line.split()[1].rstrip(":") for line in lines) == ["cropped", "foreign", "lost", "thinner"]
    assert "names spleen" in evaluate("--nsd_tolerance", "spleen=3", succeeds=False)


def test_raster_masks_with_a_palette_are_scored_in_pixels(tmp_path, evaluate):
    for directory, shift in (("ref", 0), ("pred", 1)):
        (tmp_path / directory).mkdir()
        image = Image.fromarray(4 * np.roll(create_plate(0)[0], shift, axis=0))
        image.putpalette(range(30))
        image.save(tmp_path / directory / "a.png")
    assert [evaluate()["a", "4"][key] for key in ("dice", "hd_px", "reference_ml")] == ["0.9375", "1", ""]
    assert not any("mm" in (tmp_path / "out" / table).read_text() for table in ("metrics.csv", "summary.csv"))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm_is_statsmodels(p_values):
    np.testing.assert_allclose(apply_holm_correction(np.array(p_values)), multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("compute_interval", [compute_mean_interval, compute_score_interval])
def test_an_interval_is_students_for_a_large_sample_and_absent_for_a_small_one(compute_interval):
    values = np.random.default_rng(0).normal(0.8, 0.1, 400)
    assert compute_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=5e-4)
    assert np.isfinite(compute_interval(values[:5])).all()
    for uninformative in (values[:2], values[:4], np.append(values[:4], np.nan), np.ones(9), np.zeros(9), values[:0]):
        assert np.isnan(compute_interval(uninformative)).all()


@pytest.mark.parametrize("patient_count", [5, 12])
@pytest.mark.parametrize("name", ["Beta(8, 1.5)", "Beta(40, 4)", "Beta(3, 0.8)"])
def test_intervals_cover_the_true_mean(name, patient_count):
    coverages = intervals.simulate_coverage(intervals.DISTRIBUTIONS[name], patient_count, trial_count=2000)
    assert [0.93 <= coverage <= 0.97 for coverage in coverages] == [True, True], coverages
