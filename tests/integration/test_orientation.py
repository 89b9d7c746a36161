import json
import pickle
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from scipy.spatial.transform import Rotation

from datasets import ORIENTATIONS, SHORT, TINY, Dataset, read_array, read_json, store_as, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.orientation import Geometry
from nnunetv2_msr.images.target_orientations import analyze_orientations
from nnunetv2_msr.planning.laterality import compute_augmentation_limits, is_lateralized_name
from nnunetv2_msr.planning.orientations import read_case_header


@pytest.fixture(scope="module")
def oriented_files(tmp_path_factory):
    """The file and the image of one scan, by orientation."""
    directory = tmp_path_factory.mktemp("scans")
    write_scan(np.arange(24, dtype=np.uint8).reshape(2, 3, 4), directory / "scan.nii", (1, 2, 3))
    files = {orientation: str(directory / f"{orientation}.nii") for orientation in ORIENTATIONS}
    for orientation, file in files.items():
        store_as(directory / "scan.nii", orientation, file)
    return {orientation: (file, sitk.ReadImage(file)) for orientation, file in files.items()}


@given(target=st.sampled_from(ORIENTATIONS), stock=st.sampled_from(["SimpleITKIO", "NibabelIO"]))
def test_all_48_orientations_read_alike_and_are_written_back_as_they_were(
    oriented_files, tmp_path_factory, target, stock
):
    mask_file = str(tmp_path_factory.mktemp("masks") / "mask.nii")
    stock_reader = recursive_find_reader_writer_by_name(stock)()
    expected, expected_properties = stock_reader.read_images([oriented_files[target][0]])
    reader = pickle.loads(pickle.dumps(recursive_find_reader_writer_by_name(f"{stock}_{target}")()))
    for file, source in oriented_files.values():
        image, properties = reader.read_images([file])
        assert np.array_equal(image, expected)
        assert properties["spacing"] == list(expected_properties["spacing"])
        reader.write_seg(image[0], mask_file, properties)
        mask = sitk.ReadImage(mask_file)
        assert np.array_equal(sitk.GetArrayViewFromImage(mask), sitk.GetArrayViewFromImage(source))
        assert mask.GetDirection() == source.GetDirection()


def copy_raw_data(dataset, name):
    copy = Dataset(dataset.root, name)
    shutil.copytree(dataset.raw, copy.raw)
    return copy


def test_mixed_orientations_are_rejected_on_stock_plans_and_unified_by_our_planner(ct):
    mixed = copy_raw_data(ct, "Dataset020_Mixed")
    for case, orientation in (("case_001", "SRA"), ("case_003", "RAS")):
        store_as(mixed.raw / f"imagesTr/{case}_0000.nii.gz", orientation)
        store_as(mixed.raw / f"labelsTr/{case}.nii.gz", orientation)
    mixed.prepare(["3d_fullres"])
    with pytest.raises(UserError, match=r"case_001 \(SRA\).*-pl nnUNetPlannerUNesT"):
        mixed.trainer("UNesT", "3d_fullres")
    with pytest.raises(UserError, match=r"overwrite_image_reader_writer.*SimpleITKIO_LPS"):
        mixed.trainer("UNetControl", "3d_fullres")
    as_stored = mixed.trainer("UNesT", "3d_fullres", mixed.plans({"orientation": "as_stored"}))
    assert (as_stored.plans_manager.plans["image_reader_writer"], as_stored.recipe.mirror_axes) == ("SimpleITKIO", ())

    # The fingerprint samples voxels in storage order, so both sets are normalized with the same sample's statistics.
    key, file = "foreground_intensity_properties_per_channel", mixed.preprocessed / "dataset_fingerprint.json"
    file.write_text(json.dumps(read_json(file) | {key: read_json(ct.preprocessed / file.name)[key]}))
    mixed.prepare(["3d_fullres"], planner="nnUNetPlannerUNesT")
    trainer = mixed.trainer("UNesT", "3d_fullres", mixed.plans(SHORT, TINY, source="nnUNetUNesTPlans"), fold="all")
    unified, original = (
        trainer.get_tr_and_val_datasets()[0],
        ct.trainer("UNesT", "3d_fullres").get_tr_and_val_datasets()[0],
    )
    for case in unified.identifiers:
        np.testing.assert_allclose(unified.load_case(case)[0][:], original.load_case(case)[0][:], atol=0.02)
    trainer.run_training()
    trainer.perform_actual_validation()
    mask = f"{trainer.output_folder}/validation/case_001.nii.gz"
    assert read_array(mask).shape == read_array(mixed.raw / "labelsTr/case_001.nii.gz").shape
    assert len(read_json(f"{trainer.output_folder}/validation/summary.json")["metric_per_case"]) == 5


def test_labels_in_another_orientation_than_their_image_are_rejected(ct):
    mismatched = copy_raw_data(ct, "Dataset021_Odd")
    store_as(mismatched.raw / "labelsTr/case_002.nii.gz", "RPS")
    with pytest.raises(UserError, match="case_002 is stored as LPS and its labels as RPS"):
        mismatched.prepare(["2d"]).trainer("MSRUNet", "2d")


@pytest.mark.parametrize(
    ("tilts", "thickness", "expected", "reoriented"),
    [
        ([40, 50], 8, ("RAS", "RSP", "IAR"), []),
        ([0, 90], 8, ("RAS", "RSP", "IAR"), []),
        ([40, 40], 8, ("RAS", "RSP", "SAL"), []),
        ([0, 10], 8, ("RAS",), []),
        ([0] * 9 + [90], 8, ("RAS",), ["9"]),
        ([0, 80], 1, ("RAS",), ["1"]),
    ],
)
def test_thick_slices_in_several_or_oblique_planes_keep_their_slice_axis(tilts, thickness, expected, reoriented):
    geometries = {
        str(index): Geometry(Rotation.from_euler("y", degrees, degrees=True).as_matrix() * (1, 1, thickness))
        for index, degrees in enumerate(tilts)
    }
    orientation = analyze_orientations(geometries)
    targets = orientation.targets
    assert (targets[0], set(targets)) == (expected[0], set(expected))
    assert orientation.reoriented_cases == reoriented


LATERALIZED = """kidney_left;Left-Putamen;Hippocampus_L;right kidney;KidneyR;LeftLung;LEFTLUNG;ctx-lh-insula
Parotid (R);Lt Eye
Left-Lateral-Ventricle;Right-Inf-Lat-Vent;rib_left_3;L_Lung;OpticNrv_R;kidney.l;Niere links;lung_L1_lobe left
linke_Niere;rene_sinistro;riñón_derecho;左肾;pediatric_kidney_left;left_periventricular_wm"""
NOT_LATERALIZED = """background;RV;LV;MYO;left ventricle;Right_Ventricle;left atrium;heart_atrium_right
vertebrae_L1;L5;liver;cleft;destruction;bright lesion;re-excision cavity
LV myocardium;Anterior;left ventricular myocardium"""


@pytest.mark.parametrize(("names", "expected"), [(LATERALIZED, True), (NOT_LATERALIZED, False)])
def test_labels_with_a_lateralized_name(names, expected):
    assert [name for name in names.replace("\n", ";").split(";") if is_lateralized_name(name) != expected] == []


@pytest.mark.parametrize(
    ("reader", "transpose", "ndim", "axes"),
    [
        ("SimpleITKIO_LPS", [0, 1, 2], 3, [0, 1]),
        ("SimpleITKIO_LPS", [0, 1, 2], 2, [0]),
        ("NibabelIO_PSR", [0, 1, 2], 3, [1, 2]),
        ("NibabelIO_RAS", [2, 0, 1], 2, [0, 1]),
        ("NibabelIOWithReorient", [1, 0, 2], 3, [0, 1]),
        ("NaturalImage2DIO", [0, 1, 2], 2, []),
    ],
)
def test_the_left_right_axis_is_not_mirrored(reader, transpose, ndim, axes):
    plans = {"image_reader_writer": reader, "transpose_forward": transpose}
    assert compute_augmentation_limits(["kidney_left"], plans, ndim) == {
        "mirror_axes": axes,
        "max_rotation_degrees": 30,
    }
    assert compute_augmentation_limits(["LV", "RV"], plans, ndim)["mirror_axes"] == list(range(ndim))


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_the_left_kidney_stays_on_the_left_in_training(ct, configuration):
    trainer = ct.trainer("UNetControl", configuration, ct.plans(SHORT, {"batch_size": 8}))
    trainer.on_train_start()
    compared = 0
    for _ in range(10):
        for labels in next(trainer.dataloader_train)["target"][0]:
            right, left = ((labels == label).nonzero()[:, -1].float() for label in (2, 3))
            if len(right) and len(left):
                assert right.mean() < left.mean()
                compared += 1
    assert compared > 15


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_case_header_is_read_without_its_class_locations(ct, tmp_path, protocol):
    properties = pickle.loads((ct.preprocessed / "nnUNetPlans_2d/case_000.pkl").read_bytes())
    properties["class_locations"] = {label: np.zeros((2000, 4), np.int64) for label in range(1, 9)}
    (file := tmp_path / "case.pkl").write_bytes(pickle.dumps(properties, protocol))
    header = read_case_header(file)
    assert header.keys() >= properties.keys() - {"class_locations"}
    assert (header["sitk_stuff"], header["spacing"]) == (properties["sitk_stuff"], properties["spacing"])
    assert ("class_locations" in header) == (protocol == 3)  # older than any that nnU-Net writes, and read whole
