"""The settings that the first fold saves, and the errors for invalid settings."""

import pytest
import torch

from datasets import SHORT, TINY, read_json
from nnunetv2_msr import UserError
from nnunetv2_msr.datasets.splits import Split, select_fold
from nnunetv2_msr.model.migrations import FORMAT_VERSION


def test_variables_are_saved_and_later_runs_need_none(ct, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in {
            "epochs": "3",
            "iterations": " 7 ",
            "batch_size": "5",
            "preset": "unest-s",
            "seed": "",
        }.items():
            patch.setenv(f"nnUNet_msr_{name}", value)
        first = ct.trainer("UNesT", "2d")
        first.on_train_start()
    saved = read_json(ct.get_model_directory("UNesT", "nnUNetPlans", "2d") / "plans.json")["configurations"]["2d"]
    assert (saved["batch_size"], saved["msr"]["format_version"], saved["msr"]["network"]["widths"]) == (
        5,
        FORMAT_VERSION,
        [64, 128, 256],
    )
    later = ct.trainer("UNesT", "2d", fold=1)
    assert later.model_settings == first.model_settings
    assert (later.num_epochs, later.num_iterations_per_epoch) == (3, 7)
    monkeypatch.setenv("nnUNet_msr_epochs", "3")
    assert ct.trainer("UNesT", "2d", fold=1).num_epochs == 3
    monkeypatch.setenv("nnUNet_msr_epochs", "4")
    with pytest.raises(UserError, match="epochs is 4, but was 3"):
        ct.trainer("UNesT", "2d", fold=1)


def test_a_saved_block_serves_as_a_request(ct):
    first = ct.trainer("MSRUNet", "2d", ct.plans({"recipe": {"minutes": 1}})).model_settings
    assert ct.trainer("MSRUNet", "2d", ct.plans(first.to_json())).model_settings == first


@pytest.mark.parametrize(("key", "value"), [("spacing", [1, 1]), ("batch_size", 99), ("normalization_schemes", ["x"])])
def test_plans_that_changed_after_the_first_fold_are_rejected(ct, key, value):
    name = ct.plans(SHORT, TINY)
    ct.trainer("MSRUNet", "2d", name).on_train_start()
    ct.plans(name=name, edit=lambda plans: plans["configurations"]["2d"].update({key: value}))
    with pytest.raises(UserError, match=f"{key} has changed"):
        ct.trainer("MSRUNet", "2d", name, fold=1)


def test_two_folds_started_at_once_must_agree(ct, monkeypatch):
    first, same = ct.trainer("UNetControl", "2d"), ct.trainer("UNetControl", "2d", fold=1)
    monkeypatch.setenv("nnUNet_msr_batch_size", "3")
    other = ct.trainer("UNetControl", "2d", fold=2)
    first.on_train_start()
    same.on_train_start()
    with pytest.raises(UserError, match="same time"):
        other.on_train_start()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("minutes", "3,5", "nnUNet_msr_minutes.*'3,5'"),
        ("minutes", "0", "nnUNet_msr_minutes.*> 0"),
        ("minutes", "nan", "nnUNet_msr_minutes"),
        ("minutes", "inf", "nnUNet_msr_minutes"),
        ("epochs", "2.5", "nnUNet_msr_epochs"),
        ("batch_size", "-1", "nnUNet_msr_batch_size"),
        ("epoch", "5", "not a setting.*nnUNet_msr_epochs"),
        ("preset", "big", "no preset 'big'"),
        ("preset", "unest-b", "-tr nnUNetTrainerUNesT"),
    ],
)
def test_an_invalid_variable_is_reported_before_any_work(ct, results, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"nnUNet_msr_{variable}", value)
    with pytest.raises(UserError, match=message):
        ct.trainer("MSRUNet", "2d")
    assert not any(results.iterdir())


@pytest.mark.parametrize(
    ("name", "block", "message"),
    [
        ("MSRUNet", {"epochs": 5}, "no 'epochs'.*recipe"),
        ("MSRUNet", {"recipe": {"lr": 0.1}}, "no 'lr'.*learning_rate"),
        ("MSRUNet", {"recipe": {"mirror_axes": [2]}}, "mirror_axes"),
        ("MSRUNet", {"recipe": {"epochs": None}}, "epochs or minutes"),
        ("MSRUNet", {"network": {"windows": [[4, 4]]}}, "no 'windows'"),
        ("MSRUNet", {"patch_size": [8, 8, 8]}, "2 axes"),
        ("MSRUNet", {"patch_size": [20000, 20000]}, "over the limit"),
        ("MSRUNet", {"batch_size": 10**6}, "batch_size.*65536"),
        ("MSRUNet", {"format_version": FORMAT_VERSION + 1}, "Upgrade nnunetv2_msr"),
        ("UNetControl", {"patch_size": [30, 30]}, "must divide by"),
        ("UNetControl", {"patch_size": [16384, 16384]}, "over the limit"),
        ("UNetControl", {"size": "tiny"}, "one size"),
        ("UNetControl", {"preset": "unest"}, "-tr nnUNetTrainerUNesT"),
    ],
)
def test_an_invalid_block_is_reported_before_any_work(ct, results, name, block, message):
    with pytest.raises(UserError, match=message):
        ct.trainer(name, "2d", ct.plans(block))
    assert not any(results.iterdir())


def test_an_unknown_configuration_lists_the_known_ones(ct):
    with pytest.raises(UserError, match="no configuration 3d, only 2d, 3d_fullres"):
        ct.trainer("MSRUNet", "3d")


def test_a_configuration_without_data_names_the_command(regions):
    with pytest.raises(UserError, match=r"nnUNetv2_preprocess.*-c 2d"):
        regions.trainer("MSRUNet", "2d")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_gpu_names_the_flag(ct):
    with pytest.raises(UserError, match="-device cpu"):
        ct.trainer("MSRUNet", "2d", device=torch.device("cuda"))


@pytest.mark.parametrize(
    ("fold", "val", "message"),
    [(1, ["c"], "no fold 1"), (0, ["a"], "trains and validates on a"), (0, ["x"], "such as x")],
)
def test_a_fold_that_would_leak_or_fail_is_rejected(tmp_path, fold, val, message):
    with pytest.raises(UserError, match=message):
        select_fold(tmp_path / "splits.json", [Split(["a", "b"], val)], fold, ["a", "b", "c"])


def test_without_settings_the_budget_follows_from_the_preprocessed_cases(ct, capsys):
    def enlarge_cases(plans):
        plans["configurations"]["2d"] |= {"median_image_size_in_voxels": [1000, 500], "batch_size": 10_000}

    trainer = ct.trainer("MSRUNet", "2d", ct.plans(edit=enlarge_cases))
    assert trainer.model_settings.gigawork == 0.5 * 5 * 16 * 1000 * 500  # five cases of 16 slices
    assert trainer.num_epochs < 1000
    trainer.initialize()
    trainer.monitor.log_resources()
    assert "batch 10000. A new model keeps those" in capsys.readouterr().out
