"""Model folders for the prediction benchmarks. They are kept in the scratch folder, and made only once."""

import argparse
import os
import shutil
from pathlib import Path

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

import common
from common import prepare, run
from nnunetv2_msr.utils.files import read_json, write_json

CT_INTENSITIES = {"mean": 0, "median": 40, "std": 400, "min": -1024, "max": 3000}
CT_INTENSITIES |= {"percentile_00_5": -1000, "percentile_99_5": 1500}
SMALL_BATCH = {"2d": 4, "3d_fullres": 2}


def parser(description: str | None) -> argparse.ArgumentParser:
    options = common.parser(description)
    options.add_argument("--minutes", type=float, default=4, help="to train a model that the scratch folder lacks")
    return options


def _repeat_as_five_folds(model: Path) -> Path:
    """Five folds take as long whether or not their weights differ."""
    for fold in range(1, 5):
        (model / f"fold_{fold}").mkdir(exist_ok=True)
        target = model / f"fold_{fold}/checkpoint_final.pth"
        if not target.exists():
            os.link(model / "fold_0/checkpoint_final.pth", target)
    return model


def trained(name: str, trainer: str, configuration: str, arguments: argparse.Namespace, plans="nnUNetPlans") -> Path:
    dataset = prepare(name, arguments, [configuration])
    model = Path(os.environ["nnUNet_results"], dataset, f"{trainer}__{plans}__{configuration}")
    if not (model / "fold_0/validation/summary.json").exists():
        options = ("-tr", trainer, "-p", plans, "-device", arguments.device, "--c")
        run("nnUNetv2_train", dataset, configuration, 0, *options, nnUNet_msr_minutes=str(arguments.minutes))
    return _repeat_as_five_folds(model)


def stock(name: str, configuration: str, arguments: argparse.Namespace) -> Path:
    """A model of nnUNetTrainer on the stock plans. The control trains its weights, because it learns in minutes."""
    dataset = prepare(name, arguments, [configuration])
    model = Path(os.environ["nnUNet_results"], dataset, f"nnUNetTrainer__nnUNetPlans__{configuration}")
    if not (model / "plans.json").exists():
        preprocessed = Path(os.environ["nnUNet_preprocessed"], dataset)
        plans = read_json(preprocessed / "nnUNetPlans.json") | {"plans_name": "StockPatch"}
        planned = plans["configurations"][configuration]
        planned["msr"] = {"patch_size": planned["patch_size"], "batch_size": SMALL_BATCH[configuration]}
        planned["msr"]["network"] = {"width_factor": 1}
        write_json(preprocessed / "StockPatch.json", plans)
        control = trained(name, "nnUNetTrainerUNetControl", configuration, arguments, "StockPatch")
        checkpoint = torch.load(control / "fold_0/checkpoint_final.pth", weights_only=False)
        (model / "fold_0").mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint | {"trainer_name": "nnUNetTrainer"}, model / "fold_0/checkpoint_final.pth")
        write_json(model / "dataset.json", read_json(preprocessed / "dataset.json") | {"file_ending": ".nii.gz"})
        shutil.copyfile(preprocessed / "nnUNetPlans.json", model / "plans.json")
    return _repeat_as_five_folds(model)


def untrained(source: Path, name: str, classes: int, patch: int, widths: list[int], scheme: str) -> Path:
    """A 3D U-Net at 1.5 mm with random weights and, as whole-body models have, no mirroring."""
    model = source.with_name(name)
    if not (model / "plans.json").exists():
        plans = read_json(source / "plans.json")
        plans["dataset_name"] = "Dataset999_Untrained"
        plans["foreground_intensity_properties_per_channel"]["0"] = CT_INTENSITIES
        planned = plans["configurations"]["3d_fullres"]
        planned |= {"spacing": [1.5] * 3, "patch_size": [patch] * 3, "normalization_schemes": [scheme]}
        architecture = planned["architecture"]
        common.set_unet_widths(planned, widths)
        torch.manual_seed(0)
        checkpoint = {
            "network_weights": get_network_from_plans(*architecture.values(), 1, classes).state_dict(),
            "trainer_name": "nnUNetTrainerNoMirroring",
            "init_args": {"configuration": "3d_fullres"},
            "inference_allowed_mirroring_axes": None,
        }
        (model / "fold_0").mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, model / "fold_0/checkpoint_final.pth")
        labels = {"background": 0} | {f"structure_{label}": label for label in range(1, classes)}
        write_json(model / "dataset.json", read_json(source / "dataset.json") | {"labels": labels})
        write_json(model / "plans.json", plans)
    return _repeat_as_five_folds(model)
