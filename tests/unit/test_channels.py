"""Channels are grouped by name, but only where their files are not cases by themselves."""

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from datasets import read_array
from mask_files import CASE_COUNT, LIVER, Commands, create_image, write_volume
from nnunetv2_msr import Predictor
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.images.cases import open_case, read_case
from nnunetv2_msr.images.channels import group_images
from nnunetv2_msr.images.sources import find_images
from shift_models import compute_expected_mask, create_shift_model


def list_cases(directory, channel_names):
    cases = group_images(find_images(directory), channel_names)
    return {case.name: [source.name for source in case.sources] for case in cases}


@pytest.mark.parametrize("template", ["sub-1_{}", "sub-1/{}", "{}/sub-1"])
def test_named_channels_are_read_in_the_models_order(tmp_path, template):
    for seed, channel in enumerate(("DWI", "adc")):
        write_volume(create_image(seed), tmp_path / f"{template.format(channel)}.nii")
    (case,) = group_images(find_images(tmp_path), names := ["dwi", "adc"])
    assert case.name == "sub-1"
    assert np.array_equal(read_case(open_case(case, names), names), [create_image(0), create_image(1)])


def test_valid_cases_keep_their_images_and_names(tmp_path):
    for name in ("a_dwi", "a_adc"):
        sitk.WriteImage(sitk.GetImageFromArray(np.ones((2, 3, 4, 2)), isVector=True), tmp_path / f"{name}.nrrd")
    for name in ("b_0000", "b_0001", "b_dwi", "b_adc", "c_dwi_0000", "c_dwi_0001", "d_dwi", "d_adc", "d_flair"):
        write_volume(LIVER, tmp_path / f"{name}.nii")
    assert {name: len(files) for name, files in list_cases(tmp_path, ["dwi", "adc"]).items()} == {
        **dict.fromkeys(["a_adc", "a_dwi", "b_adc", "b_dwi", "d_flair"], 1),
        **dict.fromkeys(["b", "c_dwi", "d"], 2),
    }
    assert {"d_dwi", "d_adc"} <= list_cases(tmp_path, ["dwi"]).keys()


def test_grayscale_images_are_cases_of_an_rgb_model_but_channels_of_any_other(tmp_path):
    for letter in "bgr":
        Image.new("L", (4, 4)).save(tmp_path / f"cell_{letter}.png")
    assert list(list_cases(tmp_path, ["R", "G", "B"])) == ["cell_b", "cell_g", "cell_r"]
    assert list_cases(tmp_path, ["G", "B", "R"]) == {"cell": ["cell_g.png", "cell_b.png", "cell_r.png"]}


def test_a_benchmark_groups_its_test_set_as_import_does(tmp_path, monkeypatch, capsys):
    for index in range(CASE_COUNT + 1):
        for suffix, array in (("dwi", create_image(index)), ("adc", create_image(9)), ("msk", LIVER)):
            write_volume(array, tmp_path / ("in" if index else "test") / f"sub-{index}_{suffix}.nii")
    Commands(tmp_path, monkeypatch, capsys).run_import("--channels", "dwi", "adc")
    test = read_data("7", None, [tmp_path / "test"] * 2).test
    assert {name: case.label for name, case in test.cases.items()} == {"sub-0": "sub-0_dwi.nii; sub-0_adc.nii"}


def test_predict_gives_a_model_its_channels_by_name(tmp_path):
    for seed, channel in enumerate(("dwi", "adc")):
        write_volume(create_image(seed), tmp_path / f"in/sub-1_{channel}.nii.gz")
    create_shift_model(tmp_path / "model", "SimpleITKIO_LPS", ".nii.gz", channel_names=("dwi", "adc"))
    (result,) = Predictor(tmp_path / "model", mirror=False).predict_folder(tmp_path / "in", tmp_path / "out")
    assert (result.case, result.status) == ("sub-1", "done")
    mask, expected = read_array(tmp_path / "out/sub-1.nii.gz"), compute_expected_mask(create_image(0))
    assert np.array_equal(mask[..., 1:], expected[..., 1:])
