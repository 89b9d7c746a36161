"""`predict --template`, with nilearn's T1 template at 3 mm."""

import json
from importlib.metadata import distribution

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from nibabel.orientations import axcodes2ornt, ornt_transform
from scipy import ndimage

from datasets import CPU, read_csv, read_json, run_in_process
from doc_examples import read_examples, run_examples
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.images.registration import Template
from nnunetv2_msr.inference.affine_sink import AffineSink
from nnunetv2_msr.inference.export import CaseExport
from nnunetv2_msr.inference.template_space import RegisteredExport
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.preprocessing.resampling import create_stock_resampling_config
from shift_models import THRESHOLD, create_shift_model

TEMPLATE_FILE = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
TEMPLATE_SPACING, SCAN_SPACING, SCAN_SHAPE, GAIN = (3, 3, 3), (3.2, 2.8, 3), (60, 76, 60), 0.8


@pytest.fixture(scope="module")
def template():
    """The z, y, x voxels in RAS."""
    voxels = nibabel.load(distribution("nilearn").locate_file(TEMPLATE_FILE)).get_fdata(dtype=np.float32).T
    return voxels[:165, 9:222, 12:183].reshape(55, 3, 71, 3, 57, 3).mean((1, 3, 5)) * (255 / voxels.max())


@pytest.fixture(scope="module")
def moved_scan(template):
    """The rotated, scaled and sheared template with another gain, a bias field and noise, and its map to indices."""
    matrix = euler2mat(0.35, -0.1, 0.15) @ [[1.08, 0.03, 0], [0, 0.95, -0.04], [0, 0, 1.12]] * SCAN_SPACING / 3
    to_template = from_matvec(matrix, np.add(template.shape, (2, -4, 2)) / 2 - matrix @ SCAN_SHAPE / 2)
    voxels = ndimage.affine_transform(template, to_template, output_shape=SCAN_SHAPE, order=1)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in SCAN_SHAPE), indexing="ij")
    voxels = GAIN * voxels * np.exp(0.4 * x - 0.3 * y + 0.3 * y * z)
    return np.abs(voxels + np.random.default_rng(0).normal(0, 2, SCAN_SHAPE)).astype(np.float32), to_template


def write_volume(voxels, spacing, file, orientation="RAS"):
    file.parent.mkdir(exist_ok=True)
    image = nibabel.Nifti1Image(voxels.T, from_matvec(np.diag(spacing[::-1]), (40, -300, 7)))
    nibabel.save(image.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(orientation))), file)
    return file


def create_model(directory, **entries):
    """A shift model with transposed axes, which resamples the template and shifts its mask by 6 mm along z."""
    create_shift_model(directory, "NibabelIO_RAS", ".nii", (4, 4, 6))
    plans = read_json(directory / "plans.json") | {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}
    entries = {"patch_size": [64, 48, 32]} | create_stock_resampling_config("probabilities", 1) | entries
    plans["configurations"]["shift"] |= create_stock_resampling_config("data", 3) | entries
    (directory / "plans.json").write_text(json.dumps(plans))
    return directory


def test_a_known_affine_is_recovered_within_1_mm_and_repeatably(template, moved_scan):
    voxels, expected = moved_scan
    first, second = (
        Template(template, TEMPLATE_SPACING, "RAS", "template").register(voxels, SCAN_SPACING) for _ in range(2)
    )
    points = np.argwhere(voxels > 30)
    errors_mm = (apply_affine(first.scan_to_template, points) - apply_affine(expected, points)) * TEMPLATE_SPACING
    assert np.linalg.norm(errors_mm, axis=1).max() < 1
    assert np.array_equal(first.voxels, second.voxels)
    white_matter = ndimage.binary_erosion(template > 200)
    assert np.log(first.voxels[white_matter] / template[white_matter]).std() < 0.05  # the bias alone has 0.15


def test_predict_returns_to_the_scans_grid_and_fails_a_wrong_header(template, moved_scan, tmp_path):
    voxels, to_template = moved_scan
    model = create_model(tmp_path / "brain")
    write_volume(template, TEMPLATE_SPACING, tmp_path / "mni305.nii.gz", "LPS")
    scan_file = write_volume(voxels, SCAN_SPACING, tmp_path / "t1_scans/head.nii", "PIL")
    run_examples(read_examples("registration.md"), tmp_path)
    mask = nibabel.load(tmp_path / "masks/head.nii")
    np.testing.assert_array_equal(mask.affine, nibabel.load(scan_file).affine)
    shifted = ndimage.affine_transform(np.roll(template, 2, 0), to_template, output_shape=SCAN_SHAPE, order=1)
    mask, expected = nibabel.as_closest_canonical(mask).get_fdata().T > 0, shifted * GAIN > THRESHOLD
    assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.96

    write_volume(voxels[:, ::-1], SCAN_SPACING, tmp_path / "t1_scans/flipped.nii")
    write_volume(voxels - voxels.mean(), SCAN_SPACING, tmp_path / "t1_scans/centered.nii")
    flags = ("predict", "-m", model, "-i", scan_file.parent, "-o", tmp_path / "masks", "--continue_prediction")
    run_in_process("nnUNetv2_msr", *flags, "--template", tmp_path / "mni305.nii.gz", succeeds=False)
    rows = {row["case"]: row for row in read_csv(tmp_path / "masks/predictions.csv")}
    assert {case: row["status"] for case, row in rows.items()} == {
        "head": "kept",
        "flipped": "failed",
        "centered": "failed",
    }
    assert float(rows["head"]["quality_score"]) > 0.9
    assert "registration to the template failed" in rows["flipped"]["message"]
    assert "not a magnitude MR image" in rows["centered"]["message"]
    assert not (tmp_path / "masks/flipped.nii").exists()
    assert "3 done, 0 kept" in run_in_process("nnUNetv2_msr", *flags)  # without the template, the mask is outdated


@pytest.mark.parametrize(
    ("entries", "gain", "message"),
    [
        ({"normalization_schemes": ["CTNormalization"]}, 1, "has CT normalization"),
        ({"resampling_fn_probabilities": "no_resampling_hack"}, 1, "resampling of its logits"),
        ({"preprocessor_name": "MNIPreprocessor"}, 1, "needs the MNI305 template.*3x3x3 mm"),
        ({}, 0, "not a magnitude MR image"),
        ({}, np.nan, "has NaN"),
    ],
)
def test_an_unsuitable_model_or_template_is_refused(template, tmp_path, entries, gain, message):
    file = write_volume(template * gain, TEMPLATE_SPACING, tmp_path / "template.nii")
    with pytest.raises(UserError, match=message):
        Predictor(create_model(tmp_path / "model", **entries), template=file, check_intensities=False)


def test_a_missing_template_and_probabilities_are_refused(template, tmp_path):
    file = tmp_path / "template.nii"
    flags = ("predict", "-m", create_model(tmp_path / "model"), "-i", tmp_path, "-o", tmp_path / "masks", "--template")
    assert f"--template {file} is not the file" in run_in_process("nnUNetv2_msr", *flags, file, succeeds=False)
    write_volume(template, TEMPLATE_SPACING, file)
    output = run_in_process("nnUNetv2_msr", *flags, file, "--save_probabilities", succeeds=False)
    assert "--save_probabilities is not supported" in output


def feed_slabs(sink, logits, axis, slab_size, device=CPU):
    for slab in torch.as_tensor(logits, device=device).movedim(0, -1).movedim(axis, 0).split(slab_size):
        sink(slab)


SHAPES = st.tuples(*[st.integers(1, 12)] * 3)


@given(SHAPES, SHAPES, st.integers(0, 2), st.integers(1, 5), st.integers(0, 1000))
def test_slabs_give_the_labels_of_scipys_interpolation(logit_shape, shape, axis, slab_size, seed):
    rng, device = np.random.default_rng(seed), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    logits = rng.normal(size=(133, *logit_shape)).astype(np.float32)
    matrix = euler2mat(*rng.uniform(-np.pi, np.pi, 3)) * rng.uniform(0.3, 2, 3)
    affine = from_matvec(matrix, rng.uniform(0.2, 0.8, 3) * logit_shape - matrix @ shape / 2)
    mask = torch.zeros(shape, dtype=torch.uint8, device=device)
    sink = AffineSink(mask, affine, logit_shape, axis, lambda values: values.argmax(-1) + 1)
    feed_slabs(sink, logits, axis, slab_size, device)
    positions = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    is_inside = ((positions >= -0.5) & (positions + 0.5 < logit_shape)).all(-1)
    values = [ndimage.affine_transform(x, affine, output_shape=shape, order=1, mode="nearest") for x in logits]
    np.testing.assert_array_equal(mask.cpu(), (np.argmax(values, 0) + 1) * is_inside)


@given(SHAPES, st.permutations(range(3)), st.integers(0, 2), st.booleans(), st.booleans())
def test_the_identity_gives_the_mask_of_the_usual_export(logit_shape, order, axis, has_regions, is_uncertainty):
    configuration = {"spacing": [1, 1, 1], "architecture": {}} | create_stock_resampling_config("probabilities", 1)
    plans = {"transpose_forward": order, "transpose_backward": np.argsort(order).tolist()}
    plans |= {"configurations": {"3d": configuration}, "label_manager": "LabelManager"}
    labels = {"background": 0, "first": [1, 2] if has_regions else 1, "second": 2}
    context = ModelContext.from_plans(plans, "3d", {"labels": labels, "regions_class_order": [1, 2]})
    bounds = [[2, 9], [0, 5], [1, 11]]
    properties = {"spacing": [1, 1, 1], "shape_before_cropping": (9, 7, 12), "bbox_used_for_cropping": bounds}
    usual = CaseExport(*(arguments := (context, logit_shape, properties, None, {}, is_uncertainty)))
    registered = RegisteredExport(usual.shape, [1, 1, 1], np.eye(4), *arguments)
    logits = np.random.default_rng(0).normal(size=(context.num_classes, *logit_shape)).astype(np.float32)
    for export in (usual, registered):
        feed_slabs(export.sink_factories[0](axis, CPU), logits, axis, 2)
    masks = [export.mask.download().astype(int) for export in (registered, usual)]
    np.testing.assert_allclose(*masks, atol=int(is_uncertainty))  # a percentage may be rounded either way
