"""The grid of a DICOM series: rounded tags, gantry tilt, uneven spacing and missing slices."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import dicoms
from mask_files import open_only_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.formats.dicom.spacing import find_gap, is_evenly_spaced
from nnunetv2_msr.preprocessing.training_intensities import compute_quantiles

VOLUME = np.arange(1, 1 + 10 * 6 * 7).reshape(10, 6, 7)
# Steps and thicknesses of head CT protocols.
PROTOCOLS = {
    "abutting": ([2.5] * 5 + [3.75] + [5] * 5, [2.5] * 6 + [5] * 6),
    "thick first": ([10] * 5 + [7.5] + [5] * 5, [10] * 6 + [5] * 6),
    "thin transition": ([2.5] * 6 + [5] * 5, [2.5] * 6 + [5] * 6),
    "overlap": ([4.22] * 5 + [1.14] + [7.38] * 5, [4] * 6 + [7] * 6),
    "three sections": ([5] * 4 + [3.75] + [2.5] * 4 + [3.75] + [5] * 4, [5] * 5 + [2.5] * 5 + [5] * 5),
}


def has_gap(depths, thicknesses, numbers):
    assert not is_evenly_spaced(depths)
    return find_gap(depths, np.array(thicknesses, float), np.array(numbers, float)) is not None


@pytest.mark.parametrize("first_index", [1, 5, 9])
@pytest.mark.parametrize(
    "tags", [{"ImageOrientationPatient": [1, 0.0004, 0, 0, 1, 0.0002]}, {"PixelSpacing": [6.002, 6]}]
)
def test_rounded_tags_keep_a_series_whole(tmp_path, first_index, tags):
    dicoms.write_series(VOLUME, tmp_path / "ct", get_tags=lambda z: tags if z >= first_index else {})
    scan = open_only_scan(tmp_path)
    np.testing.assert_array_equal(scan.read()[0], VOLUME)
    scan.write_mask(np.ones(VOLUME.shape, np.uint8), tmp_path / "mask.nii.gz")
    assert sitk.ReadImage(tmp_path / "mask.nii.gz").GetSpacing() == pytest.approx((6, 6, 8), rel=1e-3)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0.01]}, "differ in ImageOrientationPatient"),
        ({"ImagePositionPatient": [30, 0, 72]}, "do not lie on one line"),
    ],
)
def test_a_misaligned_end_slice_fails_the_series(tmp_path, tags, message):
    dicoms.write_series(VOLUME, tmp_path / "ct", get_tags=lambda z: tags if z == 9 else {})
    with pytest.raises(UserError, match=message):
        open_only_scan(tmp_path)


@settings(max_examples=8)
@given(seed=st.integers(0, 999), tilt_degrees=st.integers(-30, 30), is_uneven=st.booleans())
def test_nibabel_and_itk_locate_every_pixel(tmp_path_factory, seed, tilt_degrees, is_uneven):
    directory, axes = tmp_path_factory.mktemp("tilt"), Rotation.random(rng=seed).as_matrix().round(6)
    thicknesses = np.array([2.5] * 5 + [5 if is_uneven else 2.5] * 5)
    depths = np.cumsum(thicknesses) - thicknesses / 2
    positions = 100 + np.outer(depths, axes[2] + np.tan(np.radians(tilt_degrees)) * axes[1])
    dicoms.write_series(
        VOLUME,
        directory / "ct",
        positions=positions,
        get_tags=lambda z: {"SliceThickness": thicknesses[z].item()},
        ImageOrientationPatient=axes[:2].ravel().tolist(),
        PixelSpacing=[2, 3],
    )
    scan = open_only_scan(directory)
    voxels = scan.read()[0].astype(np.uint16)
    assert np.array_equal(np.unique(voxels), VOLUME.ravel())
    scan.write_mask(voxels, file := directory / "mask.nii.gz")
    mask, itk_mask = nibabel.load(file), sitk.ReadImage(file)
    indices = np.argwhere(np.asarray(mask.dataobj) > 4)  # the padding is among the lowest values
    points = nibabel.affines.apply_affine(mask.affine, indices) * [-1, -1, 1]
    np.testing.assert_allclose(mask.get_qform(), mask.get_sform(), atol=1e-2)
    np.testing.assert_allclose(list(map(itk_mask.TransformIndexToPhysicalPoint, indices.tolist())), points, atol=0.05)
    z, row, column = np.unravel_index(voxels.T[tuple(indices.T)] - 1, VOLUME.shape)
    errors = (points - positions[z] - np.outer(3 * column, axes[0]) - np.outer(2 * row, axes[1])) @ axes.T
    assert (np.abs(errors) <= np.column_stack([0 * z, 0 * z + 1, thicknesses[z] / 2]) + 0.05).all()
    assert len(indices) * scan.grid.voxel_ml == pytest.approx(6 * thicknesses @ (VOLUME > 4).sum((1, 2)) / 1000, 1e-3)


@pytest.mark.parametrize(("steps", "thicknesses"), PROTOCOLS.values(), ids=PROTOCOLS)
@pytest.mark.parametrize("numbering", ["kept", "renumbered", "absent"])
def test_two_thicknesses_pass_and_a_missing_slice_fails(steps, thicknesses, numbering):
    depths = np.cumsum([0, *steps])

    def check_slices(kept):
        numbers = {"kept": kept, "renumbered": range(len(kept)), "absent": [np.nan] * len(kept)}[numbering]
        return has_gap(depths[kept], np.take(thicknesses, kept), numbers)

    indices = np.arange(len(depths))
    assert not check_slices(indices)
    # Beside a short transition, the geometry that remains is that of a complete series with a long transition.
    undetectable = {tuple(PROTOCOLS[name][0]): [5] for name in ("thin transition", "overlap")}.get(tuple(steps), [])
    passing = [index for index in indices[1:-1] if not check_slices(np.delete(indices, index))]
    assert set(passing) <= (set() if numbering == "kept" else set(undetectable))


@given(st.sets(st.integers(1, 18), min_size=1, max_size=8), st.sampled_from([np.nan, 0.5, 1, 2]))
def test_no_set_of_missing_slices_passes_as_uneven_spacing(missing, thickness):
    kept = np.delete(np.arange(20.0), list(missing))
    for numbers in (kept, kept * np.nan):
        assert has_gap(kept, [thickness] * len(kept), numbers)


def test_alternate_missing_slices_are_no_second_thickness():
    kept = np.array([0.0, 1, 2, 3, 4, 6, 8, 10, 12])
    for numbers, thickness in [(kept, np.nan), (kept * np.nan, 1), (kept * np.nan, np.nan)]:
        assert has_gap(kept, [thickness] * 9, numbers)
    assert not has_gap(kept, [np.nan] * 9, range(9))
    assert not has_gap(np.array([0.0, 4, 8, 12, 19, 26, 33]), [np.nan] * 7, [np.nan] * 7)


@pytest.mark.parametrize("corner_value", [-2000, -1000])
def test_padding_keeps_the_intensity_range(tmp_path, corner_value):
    volume = np.random.default_rng(0).normal(-1000, 5, (8, 24, 24)).round()
    volume[:, 4:20, 4:20] += 1040
    volume[:, :3, :3], volume[0, 9, 9] = corner_value, -2000
    dicoms.write_series(volume, tmp_path / "head", tilt=4)
    voxels = open_only_scan(tmp_path).read()[0]
    assert voxels.shape == (8, 29, 24)
    assert voxels[0, -1, -1] == pytest.approx(corner_value, abs=20)
    np.testing.assert_allclose(compute_quantiles(voxels)[[0, 97]], compute_quantiles(volume)[[0, 97]], atol=3)


@pytest.mark.parametrize("tilt", [2, -3, 4.7])
def test_a_mask_on_the_stored_slices_maps_to_the_grid_and_back(tmp_path, tilt):
    dicoms.write_series(VOLUME, tmp_path / "head", tilt=tilt)
    scan, mask = open_only_scan(tmp_path / "head"), (VOLUME % 11 == 10).astype(np.uint8)
    sheared = np.diag([-6.0, -6, 8, 1])
    sheared[1, 2] = -tilt
    nibabel.Nifti1Image(mask.T, sheared).as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "mask.nii")
    reference = open_only_scan(tmp_path / "mask.nii")
    predicted = (scan.read() % 11 == 10).astype(np.uint8)
    np.testing.assert_array_equal(reference.read_on(scan), predicted)
    scan.write_mask(predicted[0], tmp_path / "predicted.nii")
    np.testing.assert_array_equal(open_only_scan(tmp_path / "predicted.nii").read_on(reference), reference.read())
    nibabel.Nifti1Image(mask.T, sheared + 6 * np.eye(4, k=3)).to_filename(tmp_path / "shifted.nii")
    with pytest.raises(UserError, match="not on the grid"):
        open_only_scan(tmp_path / "predicted.nii").read_on(open_only_scan(tmp_path / "shifted.nii"))
