"""Models with postprocessing, other readers and other trainers."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from batchgenerators.utilities.file_and_folder_operations import save_pickle
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from PIL import Image

import stock_models
from datasets import (
    read_array,
    write_scan,
)
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from predictions import (
    SPACING,
    get_statuses,
    run_stock_ensemble,
)


def test_postprocessing_on_request(stock_model, scans, scan, tmp_path):
    model = shutil.copytree(stock_model, tmp_path / "model")
    write_scan(np.tile(scan, (1, 1, 2)), scans / "a.nii.gz", SPACING)  # two livers
    with pytest.raises(UserError, match="find_best_configuration"):
        Predictor(model, postprocess=True)
    (model / "crossval_results_folds_0").mkdir()
    largest, labels = remove_all_but_largest_component_from_segmentation, {"labels_or_regions": 1}
    save_pickle(([largest], [labels]), model / "crossval_results_folds_0/postprocessing.pkl")
    for name, postprocess in (("plain", False), ("cleaned", True)):
        Predictor(model, postprocess=postprocess).predict_folder(scans, tmp_path / name)
    plain, cleaned = (read_array(tmp_path / name / "a.nii.gz") for name in ("plain", "cleaned"))
    assert np.array_equal(cleaned, largest(plain, **labels))
    assert not np.array_equal(cleaned, plain)


def test_raster_images(rasters, tmp_path):
    predictor = Predictor(stock_models.untrained(rasters, "2d", tmp_path / "model"))
    (tmp_path / "in").mkdir()
    image = Image.open(rasters.raw / "imagesTr/p0_0000.png")
    for name, mode in (("a_0000.png", "RGB"), ("b.png", "RGBA"), ("c.TIF", "RGB"), ("d.jpg", "RGB")):
        image.convert(mode).save(tmp_path / "in" / name)
    results = predictor.predict_folder(tmp_path / "in", tmp_path / "out", save_probabilities=True, overlays=True)
    assert [result.mask for result in results] == ["a.png", "b.png", "c.tif", "d.png"]
    voxels, properties = NaturalImage2DIO().read_images([str(tmp_path / "in/a_0000.png")])
    expected = predictor.predict_array(voxels, spacing=properties["spacing"], orientation="as_stored")[0]
    for file in ("a.png", "b.png", "c.tif", run_stock_ensemble(tmp_path / "out", "a", ".png")):
        assert np.array_equal(Image.open(tmp_path / "out" / file), expected)


def test_a_model_with_another_reader_and_trainer(ct, scan, tmp_path):
    def use_tiff(plans):
        plans["image_reader_writer"] = "Tiff3DIO"

    model = stock_models.untrained(ct, "3d_fullres", tmp_path / "m", edit=use_tiff, file_ending=".tif")
    stock_models.rename_trainer(model, "nnUNetTrainerAdam")
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a_0000.tif", scan)
    (tmp_path / "in/a.json").write_text('{"spacing": [8, 6, 6]}')
    predictor = Predictor(model)
    assert get_statuses(predictor.predict_folder(tmp_path / "in", tmp_path / "out")) == {"a": "done"}
    expected = predictor.predict_array(scan, spacing=(8, 6, 6), orientation="as_stored")
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.tif"), expected)
    stock_models.rename_trainer(model, "nnUNetTrainerOfAColleague")
    with pytest.raises(UserError, match="needs the trainer nnUNetTrainerOfAColleague"):
        Predictor(model)


def test_each_fold_has_its_own_weights_which_outlive_the_checkpoint(ct, tmp_path):
    model = TrainedModel(ModelDirectory(stock_models.untrained(ct, "3d_fullres", tmp_path, folds=2)))
    expected = [torch.load(file)["network_weights"] for file in model.checkpoint_files]
    networks = list(model.load_networks())
    for file in model.checkpoint_files:  # in place, as nnU-Net's trainer saves
        file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close([network.state_dict() for network in networks], expected, atol=0, rtol=0)


@pytest.mark.parametrize("load_in_background", [False, True])
@pytest.mark.parametrize("damage", ["missing", "unexpected", "shape"])
def test_weights_that_do_not_fit_are_rejected_in_any_fold(ct, tmp_path, damage, load_in_background):
    file = stock_models.untrained(ct, "3d_fullres", tmp_path, folds=2) / "fold_1/checkpoint_final.pth"
    checkpoint, name = torch.load(file), "decoder.seg_layers.0.bias"
    bias = checkpoint["network_weights"].pop(name)
    changes = {"missing": {}, "unexpected": {name: bias, "other": bias}, "shape": {name: bias[:1]}}
    checkpoint["network_weights"] |= changes[damage]
    torch.save(checkpoint, file)
    with pytest.raises(UserError, match=r"fold_1.* do not fit the network"):
        Predictor(tmp_path, load_in_background=load_in_background)
