"""Storage order never changes a mask, for training sets in several or oblique slice planes too."""

import itertools
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy.spatial.transform import Rotation

import stock_models
from datasets import CPU, SHORT, TINY, Dataset, describe, read_array, read_json
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.cli import main
from nnunetv2_msr.inference.ensembles import merge_probabilities
from nnunetv2_msr.phantoms import phantom

# nibabel's transforms: for each axis, its new index and its direction.
STORAGE_ORDERS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]
AXIAL, CORONAL, SAGITTAL, OBLIQUE, DIAGONAL = (0, 0, 0), (-90, 0, 0), (0, 90, 0), (50, 40, 20), (45, 0, 45)


def write_stack(voxels, file, degrees, order=0, spacing=(1, 1, 5)):
    affine = nibabel.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing)
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels.T, affine).as_reoriented(STORAGE_ORDERS[order]).to_filename(file)
    return str(file)


def restore_order(voxels, order):
    inverse = nibabel.orientations.ornt_transform(STORAGE_ORDERS[0], STORAGE_ORDERS[order])
    return nibabel.apply_orientation(voxels.T, inverse).T


@pytest.mark.parametrize(
    ("name", "degrees", "spacing"),
    [
        ("SimpleITKIO_RAS_RSP_SAL", OBLIQUE, (1, 1, 5)),
        ("NibabelIO_RAS_RSP_SAL", DIAGONAL, (1, 1, 5)),
        ("NibabelIO_RAS_RSP_SAL", CORONAL, (1, 1, 1)),
        ("SimpleITKIO_RAS", (0, 0, 45), (1, 1, 5)),
    ],
)
def test_all_storage_orders_of_a_tilted_scan_read_alike(tmp_path, name, degrees, spacing):
    reader, voxels = recursive_find_reader_writer_by_name(name)(), np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    expected = None
    for order in range(48):
        file = write_stack(voxels, tmp_path / "scan.nii", degrees, order, spacing)
        image, properties = reader.read_images([file])
        expected = image if expected is None else expected
        assert np.array_equal(image, expected)
        assert properties["spacing"] == pytest.approx(spacing[::-1])
        reader.write_seg(image[0], str(tmp_path / "mask.nii"), properties)
        assert np.array_equal(read_array(tmp_path / "mask.nii"), read_array(file))


@pytest.fixture(scope="module")
def multiplanar_dataset(data_root):
    """Thick slices in three planes. The last case is stored unlike the other axial ones."""
    dataset, rng = Dataset(data_root, "Dataset022_Planes"), np.random.default_rng(0)
    for index, (degrees, order) in enumerate([(AXIAL, 0), (AXIAL, 0), (CORONAL, 0), (SAGITTAL, 0), (AXIAL, 29)]):
        image, labels = phantom(rng, (6, 24, 32))
        write_stack(image, dataset.raw / f"imagesTr/c{index}_0000.nii.gz", degrees, order)
        write_stack(labels, dataset.raw / f"labelsTr/c{index}.nii.gz", degrees, order)
    labels = {"background": 0, "a": 1, "b": 2, "c": 3}
    describe(dataset, channel_names={"0": "CT"}, labels=labels, file_ending=".nii.gz")
    return dataset.prepare(["2d"])


def assert_storage_order_is_irrelevant(model, directory):
    """Return the oblique scan's mask in its first storage order."""
    image, orders = phantom(np.random.default_rng(9), (6, 24, 32))[0], (0, 4, 29, 43)
    tilts = {"axial": AXIAL, "coronal": CORONAL, "oblique": OBLIQUE}
    for name, order in itertools.product(tilts, orders):
        write_stack(image, directory / f"scans/{name}{order}.nii", tilts[name], order)
    predictor = Predictor(model, device="cpu")
    results = predictor.predict_folder(directory / "scans", directory / "masks", save_probabilities=True)
    assert {result.status for result in results} == {"done"}
    for name, order in itertools.product(tilts, orders):
        expected = read_array(directory / f"masks/{name}0.nii")
        assert len(np.unique(expected)) > 1
        assert np.array_equal(restore_order(read_array(directory / f"masks/{name}{order}.nii"), order), expected)
    coronal = predictor.predict_array(image[..., ::-1], spacing=(5, 1, 1), orientation="LIA")
    assert np.array_equal(coronal[..., ::-1], read_array(directory / "masks/coronal0.nii"))
    return expected


def test_a_stock_model_of_several_planes_ignores_storage_order(multiplanar_dataset, tmp_path):
    assert_storage_order_is_irrelevant(stock_models.untrained(multiplanar_dataset, "2d", tmp_path / "model"), tmp_path)


def test_our_model_of_several_planes_ignores_storage_order(multiplanar_dataset, tmp_path):
    with pytest.raises(UserError, match=r"c4 \(\w+\) should be RAS.*-pl nnUNetPlannerMSRUNet"):
        multiplanar_dataset.trainer("MSRUNet", "2d")
    multiplanar_dataset.prepare(["2d"], planner="nnUNetPlannerMSRUNet")
    trainer = multiplanar_dataset.trainer(
        "MSRUNet", "2d", multiplanar_dataset.plans(SHORT, TINY, source="nnUNetMSRUNetPlans"), fold="all"
    )
    assert trainer.plans_manager.plans["image_reader_writer"] == "SimpleITKIO_RAS_RIA_IAR"
    assert trainer.recipe.mirror_axes == ()
    dataset = trainer.get_tr_and_val_datasets()[0]
    assert {dataset.load_case(case)[0].shape for case in dataset.identifiers} == {(1, 6, 24, 32)}
    trainer.run_training()
    expected = assert_storage_order_is_irrelevant(trainer.output_folder_base, tmp_path)

    stock = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(trainer.output_folder_base, ["all"])
    image, properties = stock.plans_manager.image_reader_writer_class().read_images([f"{tmp_path}/scans/oblique29.nii"])
    stock.predict_single_npy_array(image, properties, output_file_truncated=str(tmp_path / "stock"))
    assert np.mean(restore_order(read_array(tmp_path / "stock.nii.gz"), 29) == expected) > 0.98

    trainer.perform_actual_validation(save_probabilities=True)
    members = {
        Path(trainer.output_folder, "validation"): (trainer.plans_manager.plans, "c2", ".nii.gz"),
        tmp_path / "masks": (read_json(tmp_path / "masks/plans.json"), "oblique29", ".nii"),
    }
    for directory, (plans, case, extension) in members.items():
        merge_probabilities([(directory, plans)], [case], trainer.dataset_json, tmp_path)
        assert np.mean(read_array(tmp_path / (case + extension)) == read_array(directory / (case + extension))) > 0.999


def test_import_names_a_reader_for_each_plane(multiplanar_dataset, tmp_path, monkeypatch):
    source = shutil.copytree(multiplanar_dataset.raw, tmp_path / "source")
    for name in ("raw", "preprocessed"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    assert main(["import", str(source), "-d", "1"]) == 0
    (description,) = (tmp_path / "raw").glob("*/dataset.json")
    assert read_json(description)["overwrite_image_reader_writer"] == "SimpleITKIO_RAS_RIA_IAR"
