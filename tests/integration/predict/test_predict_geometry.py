"""A scan's orientation and header give the same mask in world space, or an error."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import stock_models
from datasets import (
    ORIENTATIONS,
    read_array,
    read_as_lps,
    store_as,
    write_scan,
)
from nnunetv2_msr import Predictor, UserError
from predictions import (
    SPACING,
    get_statuses,
    run_stock_ensemble,
)


def test_all_48_orientations_give_one_mask_in_world_space(stock_model, scan, tmp_path):
    predictor = Predictor(stock_model, device="cpu", mirror=False)  # mirroring would hide a flipped axis
    write_scan(scan, tmp_path / "scan.nii", (5, 7, 9))
    (tmp_path / "in").mkdir()
    names = {code: code + (".nii.gz", ".nrrd", ".mha")[index % 3] for index, code in enumerate(ORIENTATIONS)}
    for code, name in names.items():
        store_as(tmp_path / "scan.nii", code, tmp_path / "in" / name)
    predictor.predict_folder(tmp_path / "in", tmp_path / "out", save_probabilities=True)
    expected = read_array(tmp_path / "out" / names["LPS"])
    assert len(np.unique(expected)) > 2
    for code, name in names.items():
        source = sitk.ReadImage(tmp_path / "in" / name)
        for file in (tmp_path / "out" / name, run_stock_ensemble(tmp_path / "out", code, ".nii.gz")):
            assert source.IsSameImageGeometryAs(sitk.ReadImage(file))
            assert np.array_equal(read_as_lps(file), expected)
        array = predictor.predict_array(
            sitk.GetArrayFromImage(source), spacing=source.GetSpacing()[::-1], orientation=code
        )
        assert np.array_equal(array, read_array(tmp_path / "out" / name))


def test_a_stock_model_without_its_training_set(stock_model, scans, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_raw")
    Predictor(stock_model).predict_folder(scans, tmp_path / "one")
    assert np.array_equal(read_array(tmp_path / "one/a.nii.gz"), expected)
    store_as(scans / "a.nii.gz", "RAI", scans / "b.nii.gz")
    with pytest.raises(UserError, match=r"b is RAI.*`orientation="):
        Predictor(stock_model).predict_folder(scans, tmp_path / "mixed", parts=2, part=0)
    assert not (tmp_path / "mixed").exists()
    Predictor(stock_model, orientation="lps").predict_folder(scans, tmp_path / "mixed")
    assert np.array_equal(read_as_lps(tmp_path / "mixed/b.nii.gz"), expected)


@pytest.mark.parametrize(
    ("configuration", "mirror_axes", "stored", "cause"),
    [
        ("3d_fullres", (0, 1, 2), "RAI", None),
        ("2d", (0, 1), "RAI", None),
        ("3d_fullres", (0, 1, 2), "SAR", "usual axial order"),
        ("3d_fullres", (0, 1), "LPS", "along every axis"),
        ("2d", None, "LPS", "along every axis"),
    ],
)
def test_an_unknown_orientation_is_rejected_where_storage_order_matters(
    ct, scans, tmp_path, monkeypatch, configuration, mirror_axes, stored, cause
):
    model = stock_models.untrained(ct, configuration, tmp_path / "model")
    file = model / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(file) | {"inference_allowed_mirroring_axes": mirror_axes}, file)
    monkeypatch.delenv("nnUNet_raw")
    store_as(scans / "a.nii.gz", stored)
    predictor = Predictor(model, mirror=False)
    if cause:
        message = f"{cause}.*is {stored}.*orientation='RAS'.*orientation='as_stored'"
        with pytest.raises(UserError, match=message):
            predictor.predict_folder(scans, tmp_path / "out")
        with pytest.raises(UserError, match=message):
            predictor.predict_array(read_array(scans / "a.nii.gz"), spacing=SPACING, orientation=stored)
        assert not (tmp_path / "out").exists()
        predictor = Predictor(model, mirror=False, orientation="as_stored")
    assert get_statuses(predictor.predict_folder(scans, tmp_path / "out")) == {"a": "done"}


def test_any_legal_header_gives_the_same_mask(predictor, scans, scan, expected, tmp_path):
    affine = nibabel.load(scans / "a.nii.gz").affine

    def save(name, voxels, *, kind=nibabel.Nifti1Image, scale=1.0, unit="mm", order="<", edit=lambda image: None):
        image = kind(
            voxels, np.diag([scale] * 3 + [1]) @ affine, kind.header_class(endianness=order), dtype=voxels.dtype
        )
        image.header.set_xyzt_units(unit)
        edit(image)
        image.to_filename(scans / f"{name}.nii")

    def drop_scale_from_sform(image):
        image.set_sform(np.sign(affine))

    save("double", scan.T.astype(np.float64))
    save("long", scan.T.astype(np.int64))
    save("big_endian", scan.T, order=">")
    save("second_version", scan.T, kind=nibabel.Nifti2Image)
    save("metres", scan.T, scale=1e-3, unit="meter")
    save("microns", scan.T, scale=1e3, unit="micron")
    save("one_frame", scan.T[..., None])
    save("scaled", (2 * (scan.T + 2000)).astype(np.uint16), edit=lambda image: image.header.set_slope_inter(0.5, -2000))
    save("as_acdc", scan.T, edit=drop_scale_from_sform)
    save("no_forms", scan.T, edit=lambda image: image.set_sform(None, 0))
    results = predictor.predict_folder(scans, tmp_path / "out")
    assert len(results) == 11
    for result in results:
        mask = np.asarray(nibabel.load(tmp_path / "out" / result.mask).dataobj).T
        assert np.array_equal(mask, expected), result.case
        assert result.volumes_ml == pytest.approx(results[0].volumes_ml, rel=1e-5)


def test_scans_that_would_give_a_wrong_mask_fail(stock_model, predictor, scans, scan, expected, tmp_path):
    write_scan((scan + 1100) / 2000, scans / "scaled.nii", SPACING)
    write_scan(scan + 1024, scans / "offset.nii", SPACING)
    write_scan(scan, scans / "tiny.nii", (0.006, 0.006, 0.008))
    write_scan(scan[0], scans / "flat.nii", SPACING[:2])
    write_scan(np.where(np.arange(scan.size).reshape(scan.shape) < 2, np.nan, scan), scans / "nan.nrrd", SPACING)
    image = nibabel.load(scans / "a.nii.gz")
    image.set_qform(np.abs(image.affine), 1)
    image.to_filename(scans / "forms.nii")
    results = {result.case: result for result in predictor.predict_folder(scans, tmp_path / "out")}
    assert [name for name, result in results.items() if result.status == "done"] == ["a", "nan"]
    assert "2 NaN" in results["nan"].message
    assert np.mean(read_array(tmp_path / "out/nan.nrrd") == expected) > 0.999
    causes = {"scaled": "it spans 0.0", "offset": "is offset", "tiny": "unit", "flat": "2D", "forms": "qform RAS"}
    assert [name for name, cause in causes.items() if cause not in results[name].message] == []
    unchecked = Predictor(stock_model, check_intensities=False, orientation="as_stored")
    done = [result.case for result in unchecked.predict_folder(scans, tmp_path / "out") if result.status == "done"]
    assert done == ["a", "forms", "nan", "offset", "scaled"]
