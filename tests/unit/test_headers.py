"""A header's orientation, voxel size and unit are used as stated, and are never invented."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from datasets import read_array, read_json, write_scan
from mask_files import open_scan
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.images.sources import find_images
from shift_models import compute_expected_mask, create_shift_model

VOXELS = np.full((8, 16, 16), 10, np.uint8)
VOXELS[2:6, 3:7, 4:8] = 200
MASK, OBJECT_ML, VOXEL_ML = compute_expected_mask(VOXELS), 18.432, 0.288
RAS = np.diag([6.0, 6, 8, 1])
DIRECTIONS = "space directions: (6,0,0) (0,6,0) (0,0,8)"
META_SPACING, META_IDENTITY = "ElementSpacing = 6 6 8", "TransformMatrix = 1 0 0 0 1 0 0 0 1"
UNORIENTED_HEADERS = {
    "spacings.nrrd": "spacings: 6 6 8",
    "signed.nrrd": "spacings: -6 6 8\naxis mins: 5 6 7",
    "cells.nrrd": "axis mins: 0 0 0\naxis maxs: 96 96 64",
    "nodes.nrrd": "axis mins: 0 0 0\naxis maxs: 90 90 56\ncenters: node node node",
    "cm.nrrd": 'spacings: 0.6 0.6 0.8\nunits: "cm" "cm" "cm"',
    "mixed_units.nrrd": 'spacings: 0.6 6000 0.008\nunits: "centimeters" "µm" "m"',
    "unnamed_space.nrrd": "space dimension: 3\nspace directions: (0,6,0) (6,0,0) (0,0,8)\nspace origin: (1,2,3)",
    "scanner_space.nrrd": f"space: scanner-xyz\n{DIRECTIONS}",
    "no_matrix.mha": f"{META_SPACING}\nOffset = 1 2 3",
    "vtk.mha": f"{META_SPACING}\n{META_IDENTITY}\nAnatomicalOrientation = ???",
    "microns.mha": "ElementSize = 6000 6000 8000\nDistanceUnits = um",
}


def write_text_header(file, fields, data=None, voxels=VOXELS):
    """`data` names the detached data files, which the caller writes."""
    sizes = " ".join(map(str, voxels.shape[::-1]))
    if file.suffix in (".nrrd", ".nhdr"):
        header = f"NRRD0005\ntype: uchar\ndimension: {voxels.ndim}\nsizes: {sizes}\nencoding: raw\n{fields}\n"
        header += f"data file: {data}\n" if data else "\n"
    else:
        header = (
            f"NDims = 3\nDimSize = {sizes}\nElementType = MET_UCHAR\n{fields}\nElementDataFile = {data or 'LOCAL'}\n"
        )
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(header.encode() + (b"" if data else voxels.tobytes()))
    return file


def write_nifti_header(file, sform=None, qform=None, **fields):
    """Writes `fields` unchecked."""
    header = nibabel.Nifti1Image(VOXELS.T, None).header
    header.set_zooms((6, 6, 8))
    header.set_sform(sform, 0 if sform is None else 2)
    header.set_qform(qform, 0 if qform is None else 1)
    for field, value in {"vox_offset": 352, **fields}.items():
        header[field] = value
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(header.binaryblock + bytes(4) + VOXELS.tobytes())
    return file


def get_itk_geometry(file):
    image = sitk.ReadImage(file)
    return (*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection())


def test_a_header_without_orientation_is_read_as_stored_and_its_mask_gains_none(tmp_path):
    scans, output = tmp_path / "scans", tmp_path / "masks"
    for name, fields in UNORIENTED_HEADERS.items():
        write_text_header(scans / name, fields)
    write_scan(VOXELS, scans / "gipl.gipl", (6, 6, 8))
    write_nifti_header(scans / "no_forms.nii")
    predictor = Predictor(create_shift_model(tmp_path / "model", "SimpleITKIO_RAS", ".nii.gz"), device="cpu")
    results = predictor.predict_folder(scans, output, save_probabilities=True)
    assert len(results) == len(UNORIENTED_HEADERS) + 2
    for result in results:
        assert "states no orientation" in result.message, result
        assert result.volumes_ml == {"object": pytest.approx(OBJECT_ML)}, result
        assert np.array_equal(read_array(output / result.mask), MASK), result
        assert get_itk_geometry(output / result.mask) == get_itk_geometry(scans / result.mask), result
        grid = open_scan(output / result.mask).grid
        assert (grid.orientation, grid.voxel_ml) == (None, pytest.approx(VOXEL_ML)), result
    plans = PlansManager(read_json(output / "plans.json"))
    writer, labels = plans.image_reader_writer_class(), plans.get_label_manager(read_json(output / "dataset.json"))
    for case in ("unnamed_space", "spacings"):
        merge_files([str(output / f"{case}.npz")], str(tmp_path / "merged"), ".nrrd", writer, labels)
        assert np.array_equal(read_array(tmp_path / "merged.nrrd"), MASK)
        assert get_itk_geometry(tmp_path / "merged.nrrd") == get_itk_geometry(scans / f"{case}.nrrd")


@pytest.mark.parametrize(
    ("name", "fields", "orientation"),
    [
        ("a.nrrd", f"space: RAS\n{DIRECTIONS}\nspace origin: (1,2,3)", "RAS"),
        ("a.nrrd", f"space: left-anterior-superior\n{DIRECTIONS}", "LAS"),
        ("a.nrrd", 'space: LPS\nspace directions: (0,.6,0) (6,0,0) (0,0,.008)\nspace units: "mm" "cm" "m"', "PLS"),
        ("a.mha", f"{META_SPACING}\nOrientation = 0 -1 0 1 0 0 0 0 1\nPosition = 1 2 3", "ALS"),
        ("a.mha", f"ElementSpacing = -6 6 8\n{META_IDENTITY}", "RPS"),
        ("a.mha", f"{META_SPACING}\nAnatomicalOrientation = RAI", "LPS"),
    ],
)
def test_a_stated_orientation_reaches_the_mask(tmp_path, name, fields, orientation):
    scan = open_scan(write_text_header(tmp_path / name, fields))
    assert (scan.grid.orientation, scan.grid.voxel_ml) == (orientation, pytest.approx(VOXEL_ML))
    scan.write_mask(300 * MASK.astype(np.uint16), file := tmp_path / f"mask{scan.mask_extension}")
    np.testing.assert_allclose(open_scan(file).grid.affine_mm, scan.grid.affine_mm)
    assert np.array_equal(read_array(file), 300 * MASK.astype(int))


@pytest.mark.parametrize(
    ("axis", "fields", "orientation"),
    [
        (0, "space: RAST\nspace directions: (6,0,0,0) (0,6,0,0) (0,0,8,0) (0,0,0,2)", "RAS"),
        (3, f"space: RAS\nkinds: list domain domain domain\n{DIRECTIONS.replace(':', ': none')}", "RAS"),
        (3, 'kinds: vector space space space\nspacings: nan .6 .6 .8\nunits: "" "cm" "cm" "cm"', None),
        (0, 'spacings: .6 .6 .8 2\nunits: "cm" "cm" "cm" "s"', None),
    ],
)
def test_a_channel_axis_does_not_change_the_geometry(tmp_path, axis, fields, orientation):
    scan = open_scan(write_text_header(tmp_path / "a.nrrd", fields, voxels=np.stack([VOXELS, MASK], axis)))
    assert np.array_equal(scan.read(), [VOXELS, MASK])
    scan.write_mask(MASK, tmp_path / "mask.nrrd")
    for grid in (scan.grid, open_scan(tmp_path / "mask.nrrd").grid):
        assert (grid.orientation, grid.spacing_mm) == (orientation, pytest.approx((8, 6, 6)))


def test_a_missing_voxel_size_gives_no_volume_and_fails_where_the_model_needs_it(tmp_path):
    write_text_header(tmp_path / "scans/a.nrrd", "endian: little")
    write_text_header(tmp_path / "scans/b.mha", "ObjectType = Image")
    write_text_header(tmp_path / "scans/c.nrrd", 'spacings: 1 1 1\nunits: "pixel" "pixel" "pixel"')
    for spacing in ((1, 1, 1), (8, 6, 6)):
        model = create_shift_model(tmp_path / f"model{spacing[0]}", "SimpleITKIO_RAS", ".nrrd", spacing)
        results = Predictor(model, device="cpu").predict_folder(tmp_path / "scans", model / "masks")
        assert [(result.volumes_ml, "no voxel size" in result.message) for result in results] == [
            ({}, spacing[0] > 1)
        ] * 3
    masks = [source.open() for source in find_images(tmp_path / "model1/masks")]
    assert [(mask.grid.spacing, np.array_equal(mask.read()[0], MASK)) for mask in masks] == [(None, True)] * 3


@pytest.mark.parametrize(
    ("reader", "extension", "spacing", "name", "expected"),
    [
        ("SimpleITKIO_RAS", ".nii.gz", (8, 6, 6), "microns", "Check the voxel size and its unit"),
        ("NibabelIO_RAS", ".nii.gz", (8, 6, 6), "microns", OBJECT_ML / 1e9),  # this reader ignores the unit
        ("SimpleITKIO_RAS", ".nrrd", (8, 6, 6), "cm", OBJECT_ML),
        ("SimpleITKIO_RAS", ".nrrd", (0.8, 0.6, 0.6), "cm", OBJECT_ML),
        ("SimpleITKIO_RAS", ".nrrd", (8, 1.5, 1.5), "cm", "in that unit or in mm"),
    ],
)
def test_the_unit_of_the_plans(tmp_path, reader, extension, spacing, name, expected):
    files = {
        "microns": write_nifti_header(tmp_path / "a.nii", RAS, xyzt_units=3),
        "cm": write_text_header(tmp_path / "a.nrrd", UNORIENTED_HEADERS["cm.nrrd"]),
    }
    predictor = Predictor(create_shift_model(tmp_path / "model", reader, extension, spacing), device="cpu")
    (result,) = predictor.predict_folder(files[name], tmp_path / "masks")
    if isinstance(expected, str):
        assert expected in result.message
    else:
        assert np.array_equal(open_scan(tmp_path / "masks" / result.mask).read()[0], MASK)
        assert result.volumes_ml["object"] == pytest.approx(expected, abs=1e-6)


ACDC_SFORM, LPS = np.diag([-1, -1, 1, 1]), np.diag([-6.0, -6, 8, 1])
TILTED = from_matvec(np.array([[6, 0, 0], [0, 6, 4], [0, 0, 8.0]]))


@pytest.mark.parametrize(
    ("sform", "qform", "fields", "expected"),
    [
        (ACDC_SFORM, LPS, {}, LPS),
        (ACDC_SFORM, None, {}, LPS),
        (LPS, LPS, {"quatern_d": 1.00002}, LPS),
        (None, LPS, {"quatern_d": 1.00002}, LPS),
        (RAS, RAS, {"quatern_b": np.nan}, RAS),
        (RAS, RAS, {"pixdim": 0}, RAS),
        (RAS, None, {"vox_offset": 0}, RAS),
        (np.zeros((4, 4)), RAS, {}, RAS),
        (RAS * [1.1, 1.2, 0.9, 1], RAS, {"sform_code": 4}, RAS),
        (TILTED, RAS, {}, TILTED),
    ],
)
def test_nifti_headers_that_settle_their_geometry(tmp_path, sform, qform, fields, expected):
    scan = open_scan(write_nifti_header(tmp_path / "a.nii", sform, qform, **fields))
    assert np.array_equal(scan.read()[0], VOXELS)
    scan.write_mask(MASK, tmp_path / "mask.nii")
    assert np.array_equal(nibabel.load(tmp_path / "mask.nii").get_fdata().T, MASK)
    for one in (scan, open_scan(tmp_path / "mask.nii")):
        np.testing.assert_allclose(one.grid.affine, expected, atol=1e-5)
        assert (one.grid.voxel_ml, one.orientation_conflict) == (pytest.approx(VOXEL_ML), None)


def test_a_single_slice_may_state_its_thickness_in_pixdim_alone(tmp_path):
    image = nibabel.Nifti1Image(VOXELS[:1].T, RAS)
    image.header.set_sform(np.diag([6, 6, 1, 1]))
    (tmp_path / "a.nii").write_bytes(image.header.binaryblock + bytes(4) + VOXELS[:1].tobytes())
    assert open_scan(tmp_path / "a.nii").grid.voxel_ml == pytest.approx(VOXEL_ML)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_nifti_header(path / "a.nii", RAS, RAS * [0.5, 0.5, 0.5, 1]), "two voxel sizes.*qform"),
        (lambda path: write_nifti_header(path / "a.nii", from_matvec(np.eye(3), [5, 6, 7]), RAS), "two voxel sizes"),
        (lambda path: write_nifti_header(path / "a.nii", RAS, xyzt_units=1), "meters.*96 m long"),
        (lambda path: write_nifti_header(path / "a.nii", pixdim=0), "no voxel size"),
        (lambda path: write_nifti_header(path / "a.nii", None, RAS, quatern_b=2), "neither a valid sform"),
        (lambda path: write_nifti_header(path / "a.nii", datatype=1), "datatype 1, which is not supported"),
        (lambda path: write_text_header(path / "a.mha", META_IDENTITY.replace("1", "2")), "two voxel sizes"),
        (lambda path: write_text_header(path / "a.nrrd", 'spacings: 1 1 1\nunits: "pt" "pt" "pt"'), "unit 'pt'"),
        (lambda path: write_text_header(path / "a.nrrd", "space: RAS\nspacings: 6 6 8"), "ITK does not support"),
    ],
)
def test_contradictory_and_unsupported_headers_name_their_cause(tmp_path, write, message):
    with pytest.raises(UserError, match=message) as caught:
        open_scan(write(tmp_path))
    assert "damaged" not in str(caught.value)


SLICE_NAMES = [f"slice {index:02}.raw" for index in range(1, 9)]


@pytest.mark.parametrize(
    ("name", "data", "data_names"),
    [
        ("a.mhd", "all data.raw", ["all data.raw"]),
        ("a.nhdr", "all data.raw", ["all data.raw"]),
        ("a.mhd", "\n".join(["LIST 2D", *SLICE_NAMES]), SLICE_NAMES),
        ("a.nhdr", "\n".join(["LIST", *SLICE_NAMES]), SLICE_NAMES),
        ("a.mhd", "s%d.raw 2 16 2", [f"s{index}.raw" for index in range(2, 17, 2)]),
        ("a.nhdr", "s%02d.raw 8 1 -1", [f"s{index:02}.raw" for index in range(8, 0, -1)]),
        ("a.hdr", None, ["a.img"]),
        ("a.hdr", None, ["a.img.gz"]),
    ],
)
def test_detached_data_files_are_listed_and_a_missing_one_is_named(tmp_path, name, data, data_names):
    if data:
        write_text_header(tmp_path / name, "spacings: 6 6 8" if name == "a.nhdr" else META_SPACING, data)
    else:
        write_nifti_header(tmp_path / name, RAS, magic="ni1", vox_offset=0)
    files = tuple(tmp_path / data_name for data_name in data_names)
    for file, part in zip(files, np.split(VOXELS, len(files)), strict=True):
        file.write_bytes(gzip.compress(part.tobytes()) if file.suffix == ".gz" else part.tobytes())
    scan = open_scan(tmp_path / name)
    assert (scan.data_files, np.array_equal(scan.read()[0], VOXELS)) == (files, True)
    scan.write_mask(MASK, file := tmp_path / f"mask{scan.mask_extension}")
    assert np.array_equal(open_scan(file).read_on(scan)[0], MASK)
    files[-1].unlink()
    with pytest.raises(UserError, match=f"{files[-1].stem}.* of {name} is missing"):
        open_scan(tmp_path / name)


@pytest.mark.parametrize("extension", [".nii", ".nrrd", ".nhdr", ".mha"])
def test_the_mask_of_a_2d_scan_has_its_geometry(tmp_path, extension):
    write_scan(VOXELS[3], file := tmp_path / f"a{extension}", (2, 3))
    open_scan(file).write_mask(MASK[3:4], mask_file := tmp_path / f"mask{extension}")
    assert (open_scan(mask_file).grid.is_2d, get_itk_geometry(mask_file)) == (True, get_itk_geometry(file))
    assert np.array_equal(read_array(mask_file), MASK[3])
