"""Model directories as nnUNetTrainer writes them, and nnU-Net's predictions with them."""

import json
import os
import shutil
from unittest import mock

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from datasets import CPU, read_json

NARROW_WIDTHS = [8, 12, 16, 16, 16, 16]


def narrow(plans):
    for configuration in plans["configurations"].values():
        options = configuration["architecture"]["arch_kwargs"]
        options["features_per_stage"] = NARROW_WIDTHS[: options["n_stages"]]


def save(directory, plans, dataset_json, configuration, weights, trainer="nnUNetTrainer"):
    axes = tuple(range(len(plans["configurations"][configuration]["patch_size"])))
    for fold, fold_weights in enumerate(weights):
        (directory / f"fold_{fold}").mkdir(parents=True)
        checkpoint = {
            "network_weights": fold_weights,
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": axes,
        }
        torch.save(
            checkpoint | {"init_args": {"configuration": configuration}},
            directory / f"fold_{fold}/checkpoint_final.pth",
        )
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset_json))
    return directory


def random_unet(architecture, channels, classes):
    network = get_network_from_plans(*architecture.values(), channels, classes, deep_supervision=False)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim == 1:  # they start as constants, which would hide a lost bias
                parameter += 0.3 * torch.randn_like(parameter)
    return network.eval()


def untrained(dataset, configuration, directory, *, folds=1, edit=None, **dataset_json):
    plans, dataset_json = (
        read_json(dataset.preprocessed / "nnUNetPlans.json"),
        read_json(dataset.raw / "dataset.json") | dataset_json,
    )
    narrow(plans)
    if edit:
        edit(plans)
    sizes = (
        len(dataset_json["channel_names"]),
        PlansManager(plans).get_label_manager(dataset_json).num_segmentation_heads,
    )
    architecture = plans["configurations"][configuration]["architecture"]
    weights = [random_unet(architecture, *sizes).state_dict() for _ in range(folds)]
    return save(directory, plans, dataset_json, configuration, weights)


def train_model(dataset, directory):
    """The control trains the weights, because it learns in seconds."""
    recipe = {"epochs": 1, "iterations": 150, "learning_rate": 0.01, "seed": 0}
    name = dataset.plans({"batch_size": 2, "recipe": recipe}, edit=narrow)
    with mock.patch.dict(os.environ, nnUNet_results=str(directory.parents[1])):
        trainer = dataset.trainer("UNetControl", "3d_fullres", name)
        trainer.run_training()
    shutil.rmtree(trainer.output_folder_base)
    plans = read_json(dataset.preprocessed / "nnUNetPlans.json")
    narrow(plans)
    save(directory, plans, trainer.dataset_json, "3d_fullres", [trainer.network.state_dict()])


@torch.inference_mode()
def predict_in_float32(directory, image, spacing=None, step=0.5, *, mirror=True, return_probabilities=True):
    """nnU-Net's own steps, one tile at a time. `image` is a list of files, or an array with its `spacing`."""
    stock = nnUNetPredictor(step, use_mirroring=mirror, device=CPU, perform_everything_on_device=False)
    stock.initialize_from_trained_model_folder(str(directory), None)
    managers = (stock.plans_manager, stock.configuration_manager)
    preprocessor = stock.configuration_manager.preprocessor_class(verbose=False)
    run_case = preprocessor.run_case if spacing is None else preprocessor.run_case_npy
    header = () if spacing is None else ({"spacing": spacing},)
    data, _, properties = run_case(image, None, *header, *managers, stock.dataset_json)
    patch_size = tuple(stock.configuration_manager.patch_size)
    data, unpadded = pad_nd_image(torch.tensor(data), patch_size, "constant", {"value": 0}, True)
    gaussian = compute_gaussian(patch_size, dtype=torch.float32, device=CPU)
    total, weight = (
        torch.zeros(stock.label_manager.num_segmentation_heads, *data.shape[1:]),
        torch.zeros(data.shape[1:]),
    )
    for weights in stock.list_of_parameters:
        stock.network.eval().load_state_dict(weights)
        for box in stock._internal_get_sliding_window_slicers(data.shape[1:]):
            total[box] += gaussian * stock._internal_maybe_mirror_and_predict(data[box][None])[0]
            weight[box[1:]] += gaussian
    logits = (total / weight)[(slice(None), *unpadded[1:])].numpy()
    arguments = (*managers, stock.label_manager, properties, return_probabilities, 1)
    return convert_predicted_logits_to_segmentation_with_correct_shape(logits, *arguments), properties


def rename_trainer(directory, trainer):
    file = directory / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(file) | {"trainer_name": trainer}, file)
