"""`export`, and the example of docs/export.md. Each exported fold costs seconds, so the networks are few."""

import json
import runpy
import shutil
import sys

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.orientations import axcodes2ornt, ornt_transform

import stock_models
from datasets import ORIENTATIONS, read_json, run_in_process
from doc_examples import CHECKOUT, read_examples, run_examples
from nnunetv2_msr import UserError
from nnunetv2_msr.exporting.description import describe_model
from nnunetv2_msr.exporting.networks import export_network
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.model.settings import build_stored_network
from nnunetv2_msr.phantoms import phantom
from nnunetv2_msr.preprocessing.resampling import create_stock_resampling_config
from seeded import seeded_weights
from shift_models import create_shift_model

NORMALIZATIONS = ["CTNormalization", "ZScoreNormalization", "ZScoreNormalization", "RescaleTo01Normalization"]


def write_scans(directory, channels, spacing, orientation):
    """`channels` and `spacing` are z, y, x in LPS."""
    directory.mkdir()
    transform = ornt_transform(axcodes2ornt("LPS"), axcodes2ornt(orientation))
    for index, voxels in enumerate(channels):
        scan = nibabel.Nifti1Image(voxels.T.astype(np.float32), np.diag([-spacing[2], -spacing[1], spacing[0], 1]))
        nibabel.save(scan.as_reoriented(transform), directory / f"case_{index:04}.nii")
    return sorted(directory.iterdir())


def run_script(export_directory, mask_file, scan_files):
    """Run the docs' script, in which torch, nnU-Net and this package cannot be imported."""
    (script := mask_file.with_name("segment.py")).write_text(*read_examples("export.md", "python"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torch", "nnunetv2", "nnunetv2_msr"):
            patch.setitem(sys.modules, name, None)
        patch.setattr(sys, "argv", list(map(str, [script, export_directory, mask_file, *scan_files])))
        runpy.run_path(str(script))


def assert_script_agrees_with_predict(model, export_directory, scan_files, *flags):
    output_directory = scan_files[0].parent.with_name("masks")
    flags = ("-i", scan_files[0].parent, "-o", output_directory, "-m", model, "--precision", "float32", *flags)
    run_in_process("nnUNetv2_msr", "predict", *flags, "-device", "cpu", "--skip_intensity_check")
    run_script(export_directory, output_directory / "onnx.nii", scan_files)
    with pytest.raises(SystemExit, match="is not replaced"):
        run_script(export_directory, output_directory / "onnx.nii", scan_files)
    expected, mask = (nibabel.load(output_directory / name) for name in ("case.nii", "onnx.nii"))
    np.testing.assert_allclose(mask.affine, expected.affine, atol=1e-4)
    assert np.unique(expected.get_fdata(), return_counts=True)[1].max() < 0.95 * np.prod(expected.shape)
    assert (mask.get_fdata() == expected.get_fdata()).mean() >= 0.999


def test_msr_unet_in_2d_with_source_values(tmp_path):
    stored = read_json(CHECKOUT / "tests/stored/v2/msr_unet_2d.json")
    ((configuration, entries),) = stored["plans"]["configurations"].items()
    entries["msr"]["network"] |= {"bridge_depth": 0, "stem_depths": [0, 1, 1], "dilations": [[1, 3], [1]]}
    shapes = {name: tuple(values.shape) for name, values in build_stored_network(entries, 1, 4).state_dict().items()}
    dataset_json = stored["dataset"] | {"source_values": [0, 300, 7, 9]}
    weights, trainer = seeded_weights(shapes), stored["checkpoint"]["trainer_name"]
    model = stock_models.save(tmp_path / "model", stored["plans"], dataset_json, configuration, [weights] * 2, trainer)
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported/notes.txt").write_text("mine")
    assert "fold_0.onnx agrees" in run_examples(read_examples("export.md"), tmp_path, model=str(model))
    assert sorted(file.name for file in (tmp_path / "exported").iterdir()) == ["fold_0.onnx", "model.json", "notes.txt"]
    assert str(CHECKOUT).encode() not in (tmp_path / "exported/fold_0.onnx").read_bytes()
    assert read_json(tmp_path / "exported/model.json")["labels"]["structures"]["liver"] == [300]
    scan_files = write_scans(tmp_path / "scans", [phantom(np.random.default_rng(0), (3, 70, 50))[0]], (8, 7, 5), "PIR")
    assert_script_agrees_with_predict(model, tmp_path / "exported", scan_files, "-f", 0)


@pytest.fixture(scope="module")
def region_model(tmp_path_factory):
    """A stock 3D U-Net of two folds, with four normalizations, regions, transposed axes and three slice planes."""
    directory = tmp_path_factory.mktemp("regions")
    template = create_shift_model(directory / "template", "NibabelIO_LPS_LSA_SPR", ".nii", (3, 2, 2), "abcd")
    plans, dataset_json = read_json(template / "plans.json"), read_json(template / "dataset.json")
    plans |= {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}
    foreground = {"percentile_00_5": 0.2, "percentile_99_5": 0.9, "mean": 0.5, "std": 0.2}
    plans["foreground_intensity_properties_per_channel"]["0"] = foreground
    configuration = plans["configurations"]["shift"]
    configuration |= {"normalization_schemes": NORMALIZATIONS, "use_mask_for_norm": [False, True, False, False]}
    configuration |= create_stock_resampling_config("data", 3) | create_stock_resampling_config("probabilities", 1)
    configuration["architecture"]["arch_kwargs"] |= {"features_per_stage": [4, 4], "norm_op": "torch.nn.InstanceNorm3d"}
    configuration["architecture"]["arch_kwargs"]["norm_op_kwargs"] = {"affine": True}
    configuration["architecture"]["_kw_requires_import"].append("norm_op")
    dataset_json |= {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    torch.manual_seed(0)
    weights = [stock_models.random_unet(configuration["architecture"], 4, 2).state_dict() for _ in range(2)]
    for fold_weights in weights:
        fold_weights["decoder.seg_layers.0.weight"] *= 10
    model = stock_models.save(directory / "model", plans, dataset_json, "shift", weights)
    run_in_process("nnUNetv2_msr", "export", "-m", model, "-o", directory / "exported")
    return model, directory / "exported"


@settings(max_examples=6)
@given(
    shape=st.tuples(*[st.integers(7, 18)] * 3),
    spacing=st.tuples(*[st.sampled_from([2.25, 1.5, 2, 7])] * 3),
    orientation=st.sampled_from(ORIENTATIONS),
)
def test_stock_unet_in_3d_on_any_grid(region_model, tmp_path_factory, shape, spacing, orientation):
    channels = np.random.default_rng(0).random((4, *shape))
    channels[:, 3, 3, 3] = channels[:, :2, :2] = 0  # a hole, and a corner outside the non-zero region
    channels = np.pad(channels, [(0, 0), (1, 0), (0, 2), (0, 0)])
    scan_files = write_scans(tmp_path_factory.mktemp("case") / "scans", channels, spacing, orientation)
    assert_script_agrees_with_predict(*region_model, scan_files)


def test_an_existing_file_is_not_replaced(region_model, tmp_path):
    (tmp_path / "fold_1.onnx").write_text("mine")
    output = run_in_process("nnUNetv2_msr", "export", "-m", region_model[0], "-o", tmp_path, succeeds=False)
    assert "fold_1.onnx exists already" in output
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["mine"]


def test_a_damaged_fold_leaves_no_file(region_model, tmp_path):
    model = shutil.copytree(region_model[0], tmp_path / "model")
    checkpoint = torch.load(file := model / "fold_0/checkpoint_final.pth")
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"][0] = torch.nan
    torch.save(checkpoint, file)
    assert "not finite" in run_in_process("nnUNetv2_msr", "export", "-m", model, "-o", tmp_path / "new", succeeds=False)
    assert list((tmp_path / "new").iterdir()) == []


def test_a_network_whose_graph_differs_is_rejected(tmp_path):
    class BatchCenteredNetwork(torch.nn.Module):
        def forward(self, image):
            return image - image.mean(0)

    with pytest.raises(UserError, match="differ from PyTorch's"):
        export_network(BatchCenteredNetwork(), (1, 4, 4), tmp_path / "network.onnx")


def test_custom_steps_are_marked_and_stop_the_script(tmp_path):
    model = create_shift_model(tmp_path / "model", "SimpleITKIO", ".nii")  # it resamples linearly
    output = run_in_process("nnUNetv2_msr", "export", "-m", model, "-o", tmp_path / "exported")
    assert '"preprocessing" is null' in output
    with pytest.raises(SystemExit, match="resampling_fn_data"):
        run_script(tmp_path / "exported", tmp_path / "mask.nii", [tmp_path / "scan.nii"])


def test_a_converted_model_is_described_without_preprocessing(tmp_path):
    stored = read_json(CHECKOUT / "tests/stored/v2/converted.json")
    stock_models.save(tmp_path, stored["plans"], stored["dataset"], "3d_fullres", [{}], "nnUNetTrainerUNesT")
    description = describe_model(TrainedModel(ModelDirectory(tmp_path)), [], None)
    assert description["preprocessing"] is None
    assert description["custom_steps"][0].startswith("the preprocessor")


def test_a_stock_model_needs_its_orientation(region_model, tmp_path):
    model = shutil.copytree(region_model[0], tmp_path / "model")
    (model / "plans.json").write_text(
        json.dumps(read_json(model / "plans.json") | {"image_reader_writer": "NibabelIO"})
    )
    output = run_in_process("nnUNetv2_msr", "export", "-m", model, "-o", tmp_path / "new", succeeds=False)
    assert "--orientation RAS" in output
    assert describe_model(TrainedModel(ModelDirectory(model)), [], "lps")["preprocessing"]["orientations"] == ["LPS"]


def test_a_missing_extra_prints_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name in ("networks", "directory"):
        monkeypatch.delitem(sys.modules, f"nnunetv2_msr.exporting.{name}", raising=False)
    output = run_in_process("nnUNetv2_msr", "export", "-m", tmp_path, "-o", tmp_path, succeeds=False)
    assert 'pip install ".[onnx]"' in output
