"""Each custom class or function that plans can name gives the result of nnU-Net's own steps."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio import simpleitk_reader_writer
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from nnunetv2.preprocessing.preprocessors import default_preprocessor
from nnunetv2.preprocessing.resampling import default_resampling
from nnunetv2.utilities.label_handling import label_handling
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.ndimage import uniform_filter

import dicoms
import stock_models
from datasets import CPU, read_array, read_as_lps, read_json, store_as, write_scan
from nnunetv2_msr import Predictor
from nnunetv2_msr.inference import sliding_window
from nnunetv2_msr.inference.ensembles import merge_probabilities


class FilePreprocessor(default_preprocessor.DefaultPreprocessor):
    """Reads the file without the plans' reader, and depends on the order of its axes."""

    def run_case(self, image_files, seg_file, *context):
        data, seg, properties = super().run_case(image_files, seg_file, *context)
        first_half = np.array_split(read_array(image_files[0]), 2, axis=1)[0]
        return data * np.float32(first_half.mean() / 300), seg, properties


class ArrayPreprocessor(default_preprocessor.DefaultPreprocessor):
    def run_case_npy(self, data, *rest):
        return super().run_case_npy(data + 60, *rest)


class InvertingNormalization(default_normalization_schemes.ZScoreNormalization):
    def run(self, image, seg=None):
        return -super().run(image, seg)


def resample_and_smooth(data, *rest, **options):
    return uniform_filter(default_resampling.resample_data_or_seg_to_shape(data, *rest, **options), (1, 3, 3, 3))


class CombiningReader(simpleitk_reader_writer.SimpleITKIO):
    def read_images(self, image_fnames):
        image, properties = super().read_images(image_fnames)
        return np.cumsum(image, axis=0)[:, ::-1].copy(), properties

    def write_seg(self, seg, output_fname, properties):
        assert "bbox_used_for_cropping" in properties
        super().write_seg(seg[::-1], output_fname, properties)


class SmoothingLabelManager(label_handling.LabelManager):
    """Needs neighboring planes, and has its own nonlinearity and padding."""

    def apply_inference_nonlin(self, logits):
        return torch.softmax(2 * torch.as_tensor(logits).float(), 0)

    def convert_probabilities_to_segmentation(self, predicted_probabilities):
        return uniform_filter(np.asarray(predicted_probabilities), (1, 5, 1, 3)).argmin(0)

    def revert_cropping_on_probabilities(self, *arguments):
        return super().revert_cropping_on_probabilities(*arguments) / 2


class InvertingUNet(PlainConvUNet):
    def forward(self, x):
        return super().forward(-x)


@pytest.fixture(autouse=True)
def install_extensions(monkeypatch):
    """nnU-Net looks names up in its own modules."""
    for module, extension in (
        (default_preprocessor, FilePreprocessor),
        (default_preprocessor, ArrayPreprocessor),
        (default_normalization_schemes, InvertingNormalization),
        (default_resampling, resample_and_smooth),
        (simpleitk_reader_writer, CombiningReader),
        (label_handling, SmoothingLabelManager),
    ):
        monkeypatch.setattr(module, extension.__name__, extension, raising=False)
    monkeypatch.setattr(sliding_window, "SLAB_VALUES", 1)


def create_model(dataset, directory, key, value):
    def edit(plans):
        configuration = plans["configurations"]["3d_fullres"]
        architecture = configuration["architecture"]
        next(part for part in (plans, configuration, architecture, architecture["arch_kwargs"]) if key in part)[key] = (
            value
        )

    return stock_models.untrained(dataset, "3d_fullres", directory, edit=edit)


def create_predictor(model):
    return Predictor(model, device=CPU, precision="float32", mirror=False)


@pytest.mark.parametrize(
    ("dataset_name", "key", "value"),
    [
        ("ct", "preprocessor_name", "FilePreprocessor"),
        ("ct", "preprocessor_name", "ArrayPreprocessor"),
        ("ct", "normalization_schemes", ["InvertingNormalization"]),
        ("ct", "resampling_fn_data", "resample_and_smooth"),
        ("ct", "resampling_fn_probabilities", "resample_and_smooth"),
        ("ct", "label_manager", "SmoothingLabelManager"),
        ("ct", "network_class_name", f"{__name__}.InvertingUNet"),
        ("ct", "nonlin", "torch.nn.SiLU"),
        ("regions", "image_reader_writer", "CombiningReader"),
    ],
)
def test_an_extension_gives_stock_results(request, tmp_path, dataset_name, key, value):
    dataset = request.getfixturevalue(dataset_name)
    model, files = create_model(dataset, tmp_path / "model", key, value), []
    extension = read_json(model / "dataset.json")["file_ending"]
    for index, file in enumerate(sorted(dataset.raw.glob("imagesTr/c*0_000?.*"))):
        files.append(str(tmp_path / f"scans/a_{index:04}{extension}"))
        spacing = np.multiply(sitk.ReadImage(file).GetSpacing(), (0.9, 1.1, 1.2))
        write_scan(np.pad(read_array(file), 1), tmp_path / files[-1], spacing)
    for with_probabilities in (False, True):
        output = tmp_path / f"masks_{with_probabilities}"
        (result,) = create_predictor(model).predict_folder(
            tmp_path / "scans", output, save_probabilities=with_probabilities
        )
        assert result.status == "done", result.message
        expected, properties = stock_models.predict_in_float32(
            model, files, mirror=False, return_probabilities=with_probabilities
        )
        if with_probabilities:
            expected, probabilities = expected
            np.testing.assert_allclose(np.load(output / "a.npz")["probabilities"], probabilities, atol=2e-3)
        writer = PlansManager(read_json(model / "plans.json")).image_reader_writer_class()
        writer.write_seg(expected, str(tmp_path / f"stock{extension}"), properties)
        assert np.mean(read_array(output / result.mask) == read_array(tmp_path / f"stock{extension}")) > 0.995


def test_a_file_preprocessor_gets_any_format_orientation_or_array(ct, tmp_path):
    predictor = create_predictor(create_model(ct, tmp_path / "model", "preprocessor_name", "FilePreprocessor"))
    scan, scans = read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), tmp_path / "scans"
    write_scan(scan, scans / "plain.nii.gz", (6, 6, 8))
    store_as(scans / "plain.nii.gz", "SAR", scans / "reoriented.nii.gz")
    dicoms.write_series(scan, scans / "series")
    results = predictor.predict_folder(scans, tmp_path / "masks")
    expected = predictor.predict_array(scan, spacing=(8, 6, 6), orientation="LPS")
    assert len(np.unique(expected)) > 1
    assert [np.array_equal(read_as_lps(tmp_path / "masks" / result.mask), expected) for result in results] == [True] * 3


def test_a_file_preprocessor_works_with_several_planes_and_source_values(ct, tmp_path):
    def edit(plans):
        plans["image_reader_writer"] = "SimpleITKIO_LPS_LIP_IPR"
        plans["configurations"]["3d_fullres"]["preprocessor_name"] = "FilePreprocessor"

    values, scans, masks = np.array([0, 3, 1, 300]), tmp_path / "scans", tmp_path / "masks"
    model = stock_models.untrained(ct, "3d_fullres", tmp_path / "model", edit=edit, source_values=values.tolist())
    write_scan(read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), scans / "coronal.nii.gz", (6, 8, 6))
    store_as(scans / "coronal.nii.gz", "SAR")
    assert [
        result.status for result in create_predictor(model).predict_folder(scans, masks, save_probabilities=True)
    ] == ["done"]
    files = [str(scans / "coronal.nii.gz")]
    expected, properties = stock_models.predict_in_float32(model, files, mirror=False, return_probabilities=False)
    writer = PlansManager(read_json(model / "plans.json")).image_reader_writer_class()
    writer.write_seg(expected, str(tmp_path / "stock.nii.gz"), properties)
    mask, plans = read_array(masks / "coronal.nii.gz"), PlansManager(read_json(masks / "plans.json"))
    assert len(np.unique(mask)) > 1
    assert np.mean(mask == values[read_array(tmp_path / "stock.nii.gz")]) > 0.995
    labels = plans.get_label_manager(read_json(masks / "dataset.json"))
    merge_files(
        [str(masks / "coronal.npz")], str(tmp_path / "merged"), ".nii.gz", plans.image_reader_writer_class(), labels
    )
    assert np.mean(mask == values[read_array(tmp_path / "merged.nii.gz")]) > 0.995


def test_an_ensemble_uses_the_label_manager(ct, tmp_path):
    model, masks = create_model(ct, tmp_path / "model", "label_manager", "SmoothingLabelManager"), tmp_path / "masks"
    create_predictor(model).predict_folder(ct.raw / "imagesTs", masks, save_probabilities=True)
    members = [(masks, read_json(masks / "plans.json"))] * 2
    merge_probabilities(members, ["case_005"], read_json(masks / "dataset.json"), tmp_path)
    assert np.array_equal(read_array(tmp_path / "case_005.nii.gz"), read_array(masks / "case_005.nii.gz"))
