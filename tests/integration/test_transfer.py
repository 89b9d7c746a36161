import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from safetensors.torch import save_file

import stock_models
from benchmark_models import claim_model
from datasets import SHORT, TINY, Dataset, describe, read_json, store_as, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.phantoms import LABELS, SPACING_MM, phantom
from nnunetv2_msr.weights.provenance import check_no_leakage, collect_training_cases


@pytest.fixture(scope="module")
def two_channel_dataset(data_root):
    """Two channels, five structures, and larger scans than the CT set's."""
    dataset, rng = Dataset(data_root, "Dataset070_Wider"), np.random.default_rng(1)
    for index in range(5):
        image, labels = phantom(rng, (20, 40, 40))
        labels[image > 450], labels[(labels == 1) & (image > 130)] = 4, 5
        for channel, scan in enumerate([image, np.abs(image) + rng.normal(0, 50, image.shape).astype(np.int16)]):
            write_scan(scan, dataset.raw / f"imagesTr/w{index}_000{channel}.nii.gz", SPACING_MM)
        write_scan(labels, dataset.raw / f"labelsTr/w{index}.nii.gz", SPACING_MM)
    labels = {name: value for value, name in enumerate([*LABELS, "spine", "lesion"])}
    describe(dataset, channel_names={"0": "CT", "1": "T2"}, labels=labels, file_ending=".nii.gz")
    return dataset.prepare(["2d", "3d_fullres"])


def train_model(dataset, name, configuration, *blocks, fold=0):
    trainer = dataset.trainer(name, configuration, dataset.plans(SHORT, *blocks), fold)
    trainer.run_training()
    return trainer


def initialize_trainer(dataset, name, configuration, source, *blocks, fold=0):
    trainer = dataset.trainer(name, configuration, dataset.plans(SHORT, {"pretrained": str(source)}, *blocks), fold)
    trainer.initialize()
    return trainer


def read_log(trainer):
    return Path(trainer.log_file).read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "configuration"), [("MSRUNet", "2d"), ("UNesT", "3d_fullres")])
def test_fine_tuning_on_other_channels_classes_and_patches_reaches_a_lower_loss(
    ct, two_channel_dataset, name, configuration
):
    source = train_model(ct, name, configuration, TINY, {"recipe": {"iterations": 100, "learning_rate": 0.005}})
    short_recipe = {"recipe": {"iterations": 20, "learning_rate": 0.005}}
    tuned = train_model(
        two_channel_dataset, name, configuration, short_recipe, {"pretrained": source.output_folder_base}
    )
    from_scratch = train_model(two_channel_dataset, name, configuration, short_recipe, TINY)
    assert tuned.model_settings.patch_size != source.model_settings.patch_size
    assert tuned.model_settings.size == "tiny"
    losses = [trainer.logger.get_value("val_losses", step=-1) for trainer in (tuned, from_scratch)]
    assert losses[0] < losses[1]
    assert "Layers initialized randomly: decoder.seg_layers.*." in read_log(tuned)


def test_the_control_starts_from_a_stock_unet_of_another_depth(ct, two_channel_dataset, tmp_path):
    plans = read_json(ct.preprocessed / "nnUNetPlans.json")
    unet = stock_models.random_unet(plans["configurations"]["2d"]["architecture"], 1, 4)
    source = stock_models.save(tmp_path / "stock", plans, read_json(ct.raw / "dataset.json"), "2d", [unet.state_dict()])
    network = initialize_trainer(two_channel_dataset, "UNetControl", "2d", source).network
    assert len(network.decoder.stages) != len(unet.decoder.stages)
    assert torch.equal(network.decoder.transpconvs[-1].weight, unet.decoder.transpconvs[-1].weight)
    with pytest.raises(UserError, match="validation cases"):  # it records no validation cases
        initialize_trainer(ct, "UNetControl", "2d", source)


def test_a_baseline_keeps_its_options_and_its_positions(ct, two_channel_dataset):
    source = train_model(ct, "UNETR", "2d", {"network": {"feature_size": 8, "hidden_size": 24, "mlp_dim": 24}})
    tuned = initialize_trainer(two_channel_dataset, "UNETR", "2d", source.output_folder)
    assert tuned.model_settings.network["hidden_size"] == 24
    assert "Layers initialized randomly: encoder.network.out.conv.conv." in read_log(tuned)


def test_an_encoder_starts_from_timms_pvt(ct, tmp_path):
    pvt = timm.create_model("pvt_v2_b1").eval()
    for parameter in pvt.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # biases start at zero, which would hide a lost one
    save_file(pvt.state_dict(), file := tmp_path / "model.safetensors")
    ours = initialize_trainer(ct, "MSRUNet", "2d", file).network.encoder.levels[3][1][1].blocks[1].feed_forward[0][1]
    assert torch.equal(ours.narrow.weight, pvt.stages[3].blocks[1].mlp.fc2.weight)

    encoder = initialize_trainer(ct, "MISSFormer", "2d", file, {"patch_size": [64, 64]}).network.encoder
    image = torch.randn(1, 1, 64, 64)
    embedded = encoder.levels[0][1][0](encoder.levels[0][0](image).movedim(1, -1))
    torch.testing.assert_close(embedded, pvt.patch_embed(image.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)
    tokens = torch.randn(1, 8, 8, 128)
    attended = encoder.levels[1][1][1].blocks[0].attention(tokens.flatten(1, 2), [tokens])
    expected = pvt.stages[1].blocks[0].attn(tokens.flatten(1, 2), (8, 8))
    torch.testing.assert_close(attended, expected, atol=1e-3, rtol=1e-3)


def test_sources_that_do_not_fit_or_leak_are_rejected(ct, two_channel_dataset, tmp_path):
    source = train_model(ct, "UNesT", "2d", TINY).output_folder_base
    with pytest.raises(UserError, match="-tr nnUNetTrainerUNesT"):
        initialize_trainer(ct, "MSRUNet", "2d", source)
    with pytest.raises(UserError, match="fills only"):
        initialize_trainer(ct, "UNesT", "2d", source, {"size": "base"})
    with pytest.raises(UserError, match="does not exist"):
        initialize_trainer(ct, "UNesT", "2d", tmp_path / "typo")
    with pytest.raises(UserError, match="1 of this fold's validation cases"):
        initialize_trainer(ct, "UNesT", "2d", source, fold=1)
    intermediate_model = train_model(
        two_channel_dataset, "UNesT", "2d", {"pretrained": source}, fold="all"
    ).output_folder_base
    with pytest.raises(UserError, match="1 of this fold's validation cases"):
        initialize_trainer(ct, "UNesT", "2d", intermediate_model, fold=1)
    assert "Loaded" in read_log(initialize_trainer(ct, "UNesT", "2d", intermediate_model))


def test_stock_pretrained_weights_are_checked_and_recorded(ct, tmp_path):
    def start(weights_file, fold, *blocks):
        trainer = ct.trainer("UNetControl", "3d_fullres", ct.plans(SHORT, *blocks), fold)
        maybe_load_checkpoint(trainer, False, False, str(weights_file))
        return trainer

    source = train_model(ct, "UNetControl", "3d_fullres")
    moved = shutil.copy(Path(source.output_folder, "checkpoint_final.pth"), tmp_path / "moved.pth")
    (stock := ct.trainer("", "3d_fullres")).initialize()
    stock.save_checkpoint(str(tmp_path / "stock.pth"))
    for weights_file in (moved, tmp_path / "stock.pth"):
        with pytest.raises(UserError, match="1 of this fold's validation cases"):
            start(weights_file, 1)
    assert start(moved, 0).earlier_cases == {ct.name: source.do_split()[0]}
    torch.save({"network_weights": source.network.state_dict()}, tmp_path / "foreign.pth")
    assert start(tmp_path / "foreign.pth", 1).earlier_cases == {}
    with pytest.raises(UserError, match=r"another network.*nnUNet_msr_pretrained"):
        start(moved, 0, {"network": {"width_factor": 0.5}})


def test_a_stock_source_is_checked_without_its_preprocessed_data(ct, tmp_path, monkeypatch):
    source = TrainedModel(ModelDirectory(stock_models.untrained(ct, "2d", tmp_path / "model")))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    with pytest.raises(UserError, match="such as case_001"):
        check_no_leakage(collect_training_cases(source), ct.name, ["case_001"], "It")


def test_a_source_that_saw_another_scan_of_a_validation_patient_is_rejected(data_root):
    seen = {"Dataset072_Visits": ["patient1_visit1"]}
    check_no_leakage(seen, "Dataset072_Visits", ["patient2_visit2"], "It")
    with pytest.raises(UserError, match="such as patient1_visit2"):
        check_no_leakage(seen, "Dataset072_Visits", ["patient1_visit2"], "It")


def test_a_case_is_recognized_in_another_data_set_by_its_voxels(ct):
    other = ct.raw.with_name("Dataset071_Renamed")
    (other / "imagesTr").mkdir(parents=True)
    shutil.copy(ct.raw / "dataset.json", other)
    store_as(ct.raw / "imagesTr/case_001_0000.nii.gz", "ASR", other / "imagesTr/case_002_0000.nrrd")
    check_no_leakage({other.name: ["case_002"]}, ct.name, ["case_002"], "It")
    with pytest.raises(UserError, match="such as case_001"):
        check_no_leakage({other.name: ["case_002"]}, ct.name, ["case_001"], "It")


def test_each_fold_finds_its_source_and_resuming_needs_none(ct, monkeypatch, tmp_path):
    for fold in (0, 1):
        shutil.move(train_model(ct, "UNesT", "2d", TINY, fold=fold).output_folder_base, tmp_path / f"source{fold}")
    plans = ct.plans(SHORT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_msr_pretrained", "source{fold}")
    ct.trainer("UNesT", "2d", plans).run_training()
    monkeypatch.chdir(os.environ["nnUNet_results"])
    monkeypatch.delenv("nnUNet_msr_pretrained")
    (second := ct.trainer("UNesT", "2d", plans, fold=1)).initialize()
    assert f"Loaded 100.0% of the weights from {tmp_path / 'source1'}" in read_log(second)
    shutil.rmtree(tmp_path / "source0")
    resumed = ct.trainer("UNesT", "2d", plans, resume=True)
    resumed.load_checkpoint(Path(resumed.output_folder, "checkpoint_final.pth"))
    assert resumed.earlier_cases == {ct.name: resumed.do_split()[0]}


def test_a_benchmark_notices_a_new_source_and_one_that_saw_its_test_cases(ct, two_channel_dataset, tmp_path):
    first, second = (
        train_model(two_channel_dataset, "UNesT", "2d", TINY, {"recipe": {"seed": seed}}) for seed in (0, 1)
    )
    variant = Variant("nnUNetTrainerUNesT", "2d", ct.plans(), {"pretrained": first.output_folder_base})
    data = read_data(ct.name, None, None)
    key = claim_model(variant, data, [0], "cpu").key
    assert claim_model(variant, data, [0], "cpu").key == key
    shutil.copy(Path(second.output_folder, "checkpoint_final.pth"), first.output_folder)
    assert claim_model(variant, data, [0], "cpu").key != key
    shutil.copytree(two_channel_dataset.raw / "imagesTr", tmp_path / "test", ignore=shutil.ignore_patterns("*_0001.*"))
    data = read_data(ct.name, None, [tmp_path / "test", two_channel_dataset.raw / "labelsTr"])
    with pytest.raises(UserError, match="was trained on the test case w"):
        claim_model(variant, data, [0], "cpu")
