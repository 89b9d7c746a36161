"""3D Slicer's segmentations give each named segment's voxels on the scan's grid."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from datasets import ORIENTATIONS
from nnunetv2_msr import UserError
from nnunetv2_msr.images.sources import VOLUMES

SHAPE = (6, 8, 10)
LIVER, TUMOR, SPLEEN = MASKS = np.zeros((3, *SHAPE), bool)
LIVER[1:4, 2:6, 1:5] = TUMOR[2, 3:5, 2:4] = SPLEEN[3:5, 5:7, 6:8] = True
EXPECTED = {"Leber ü": LIVER, "tumor": TUMOR, "spleen": SPLEEN}
LAYERS = np.stack([2 * LIVER + SPLEEN, TUMOR])
SEGMENTS = [
    {"Name": "Leber ü", "Layer": 0, "LabelValue": 2},
    {"Name": "tumor", "Layer": 1, "LabelValue": 1},
    {"Name": "spleen", "Layer": 0, "LabelValue": 1},
]
REFERENCE_GEOMETRY = (
    "Smoothing factor|0.5|x&Reference image geometry|-1;0;0;-10;0;-2;0;20;0;0;3;30;0;0;0;1;0;9;0;7;0;5;|x&"
)
CROP = np.s_[1:8, 2:7, 1:5]  # x, y, z


def create_image(layers):
    layers = np.asarray(layers, np.uint8)
    image = sitk.GetImageFromArray(np.moveaxis(layers, 0, -1) if len(layers) > 1 else layers[0], len(layers) > 1)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin((10, -20, 30))
    return image


def save_and_open(image, file, segments=(), parameters=None):
    for index, fields in enumerate(segments):
        for field, value in fields.items():
            image.SetMetaData(f"Segment{index}_{field}", str(value))
    if parameters:
        image.SetMetaData("Segmentation_ConversionParameters", parameters)
    sitk.WriteImage(image, file)
    return VOLUMES[".nrrd"](file, file.name, ".nrrd")


@pytest.fixture
def scan(tmp_path):
    return save_and_open(create_image([LIVER]), tmp_path / "scan.nrrd")


@given(st.sampled_from(ORIENTATIONS), st.booleans(), st.booleans())
def test_overlapping_segments_in_any_orientation_and_crop(tmp_path_factory, orientation, is_cropped, is_old_format):
    directory = tmp_path_factory.mktemp("slicer")
    scan = save_and_open(create_image([LIVER]), directory / "scan.nrrd")
    image = create_image(255 * MASKS if is_old_format else LAYERS)
    image = sitk.DICOMOrient(image[CROP] if is_cropped else image, orientation)
    segments = [{"Name": name} for name in EXPECTED] if is_old_format else SEGMENTS
    segmentation = save_and_open(image, directory / "a.seg.nrrd", segments)
    assert segmentation.segment_names == tuple(EXPECTED)
    np.testing.assert_equal(dict(segmentation.read_segments(scan)), EXPECTED)


def test_the_reference_geometry_restores_the_grid_without_the_scan(tmp_path, scan):
    cropped = save_and_open(create_image(LAYERS)[CROP], tmp_path / "a.seg.nrrd", SEGMENTS, REFERENCE_GEOMETRY)
    np.testing.assert_allclose(cropped.grid.affine, scan.grid.affine)
    np.testing.assert_equal(dict(cropped.read_segments(cropped)), EXPECTED)


def test_segments_of_one_name_merge_and_empty_segmentations_fit_any_grid(tmp_path, scan):
    segments = [fields | {"Name": "organ"} for fields in SEGMENTS]
    merged = save_and_open(create_image(LAYERS), tmp_path / "a.seg.nrrd", segments)
    np.testing.assert_equal(list(merged.read_segments(scan)), [("organ", LIVER | SPLEEN)])
    empty = save_and_open(sitk.Image((1, 1, 1), sitk.sitkUInt8), tmp_path / "b.seg.nrrd", SEGMENTS)
    np.testing.assert_equal(dict(empty.read_segments(scan)), dict.fromkeys(EXPECTED, np.zeros(SHAPE, bool)))


@pytest.mark.parametrize(
    ("origin", "segments", "message"),
    [
        ((10.5, -20, 30), SEGMENTS, "not on the grid"),
        ((13, -20, 30), SEGMENTS, "4 labeled voxels outside scan.nrrd"),
        ((10, -20, 30), SEGMENTS[:2], "8 labeled voxels whose value belongs to no segment"),
        ((10, -20, 30), [SEGMENTS[0] | {"Layer": 2}], "layer 2"),
    ],
)
def test_no_labeled_voxel_is_dropped_or_shifted(tmp_path, scan, origin, segments, message):
    image = create_image(LAYERS)
    image.SetOrigin(origin)
    with pytest.raises(UserError, match=message):
        list(save_and_open(image, tmp_path / "a.seg.nrrd", segments).read_segments(scan))
