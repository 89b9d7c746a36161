"""The settings that a budget resolves to."""

import math

import pytest

from nnunetv2_msr import UserError
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.planning.budget import count_dataset_voxels
from nnunetv2_msr.planning.request import merge_requests
from nnunetv2_msr.planning.resolve import resolve_model_settings
from nnunetv2_msr.planning.task import ModelScale, PlanningTask

ABDOMEN = {"patch_size": [96, 160, 160], "spacing": [2.5, 0.8, 0.8], "batch_size": 2}
SLICES = {"patch_size": [256, 224], "spacing": [1.5, 1.5], "batch_size": 56}
SMALL_VOLUME = {"patch_size": [40, 56, 40], "spacing": [1, 1, 1], "batch_size": 8}
THOUSAND_CTS = 1000 * 300 * 512 * 512  # voxels


def create_task(family, configuration):
    ndim, widths = len(configuration["spacing"]), [32, 64, 128, 256]
    arguments = {
        "n_stages": len(widths),
        "features_per_stage": widths,
        "conv_op": f"torch.nn.Conv{ndim}d",
        "norm_op": f"torch.nn.InstanceNorm{ndim}d",
        "norm_op_kwargs": {"affine": True},
        "kernel_sizes": 3,
        "strides": [[1] * ndim] + [[2] * ndim] * 3,
        "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op"],
    }
    return PlanningTask(
        family, family if FAMILIES[family].has_planner else None, configuration | {"architecture": architecture}, 1, 4
    )


def resolve_settings(family, configuration, minutes=None, device="cpu", voxel_count=THOUSAND_CTS, **request):
    return resolve_model_settings(
        create_task(family, configuration),
        merge_requests(request, {"recipe": {"minutes": minutes}}),
        recipe_name="default",
        augmentation_limits={"mirror_axes": [], "max_rotation_degrees": 0},
        device_type=device,
        dataset_voxel_count=voxel_count,
        planned={},
    )


def compute_step_gigawork(settings, configuration):
    scale = ModelScale(settings.size, settings.patch_size, settings.batch_size)
    return create_task(settings.family, configuration).compute_step_gigawork(scale, settings.network)


@pytest.mark.parametrize(("family", "configuration"), [("msr-unet", SLICES), ("unest", ABDOMEN)])
def test_a_longer_run_gets_a_larger_step_up_to_the_planned_one(family, configuration):
    resolved = [
        resolve_settings(family, configuration, *budget)
        for budget in [(3, "cpu"), (120, "cpu"), (10, "cuda"), (3000, "cuda")]
    ]
    voxel_counts = [settings.batch_size * math.prod(settings.patch_size) for settings in resolved]
    assert voxel_counts == sorted(voxel_counts)
    assert voxel_counts[0] < voxel_counts[-1] / 10
    for settings in (resolved[-1], resolve_settings(family, configuration)):
        assert (list(settings.patch_size), settings.batch_size) == (
            configuration["patch_size"],
            configuration["batch_size"],
        )
        assert settings.size == "base"
    assert resolved[0] == resolve_settings(family, configuration, 3)


def test_a_budget_does_not_override_requested_settings():
    settings = resolve_settings(
        "msr-unet", SLICES, 3, batch_size=5, size="small", recipe={"learning_rate": 0.5, "epochs": 7}
    )
    assert (settings.batch_size, settings.size, settings.recipe.learning_rate, settings.recipe.epochs) == (
        5,
        "small",
        0.5,
        7,
    )


@pytest.mark.parametrize(("levels", "size", "advice"), [(2, "tiny", "tiny or small"), (4, "base", "base or large")])
def test_an_error_in_per_level_options_lists_the_valid_sizes(levels, size, advice):
    network = {"depths": [3] * levels}
    with pytest.raises(UserError, match=f'Set "size" to {advice}'):
        resolve_settings("msr-unet", SLICES, 8, network=network)
    assert list(resolve_settings("msr-unet", SLICES, 8, network=network, size=size).network["depths"]) == [3] * levels


def test_the_default_length_follows_the_data_and_not_the_device():
    small, medium, large = (
        resolve_settings("msr-unet", SLICES, voxel_count=count) for count in (1e5, 8e7, THOUSAND_CTS)
    )
    assert (small.gigawork, medium.gigawork, large.gigawork) == (5e6, 4e7, None)
    assert small.recipe.epochs < medium.recipe.epochs < large.recipe.epochs == 1000
    step_count = medium.recipe.epochs * medium.recipe.iterations
    assert step_count * compute_step_gigawork(medium, SLICES) == pytest.approx(4e7, rel=0.02)
    assert medium == resolve_settings("msr-unet", SLICES, device="cuda", voxel_count=8e7)


@pytest.mark.parametrize("recipe", [{"epochs": 1000}, {"iterations": 250}])
def test_a_length_in_steps_keeps_the_plans_on_any_data(recipe):
    settings = resolve_settings("msr-unet", SLICES, voxel_count=1e5, recipe=recipe)
    assert settings == resolve_settings("msr-unet", SLICES, voxel_count=THOUSAND_CTS)
    assert (settings.batch_size, settings.recipe.learning_rate, settings.recipe.dice_batches) == (56, 0.001, 1)


def test_a_network_of_one_size_keeps_the_full_length():
    settings = resolve_settings("segresnet", SLICES, voxel_count=1e5)
    assert (settings.batch_size, settings.recipe.epochs, settings.recipe.learning_rate) == (56, 1000, 0.001)


@pytest.mark.parametrize(("size", "learning_rate"), [("base", 0.002), ("large", 0.001)])
def test_a_requested_size_does_not_get_the_learning_rate_of_a_smaller_one(size, learning_rate):
    assert resolve_settings("msr-unet", SLICES, 3, size=size).recipe.learning_rate == learning_rate


def test_the_voxels_of_a_2d_configuration_include_the_slices():
    plans = {"original_median_shape_after_transp": [9, 200, 200]}
    for shape, expected in (([250, 210], 9 * 250 * 210), ([18, 250, 210], 18 * 250 * 210)):
        assert count_dataset_voxels(plans, {"median_image_size_in_voxels": shape}, 7) == 7 * expected


@pytest.mark.parametrize(("family", "configuration"), [("msr-unet", SLICES), ("unest", SMALL_VOLUME)])
def test_the_control_gets_the_scale_and_the_cost_of_our_network(family, configuration):
    ours, control = (resolve_settings(name, configuration, 8) for name in (family, "unet"))
    assert (control.patch_size, control.batch_size) == (ours.patch_size, ours.batch_size)
    assert 2 / 3 < compute_step_gigawork(control, configuration) / compute_step_gigawork(ours, configuration) < 3 / 2
    planned = resolve_settings("unet", configuration, 8, network={"width_factor": 1})
    assert control.network["width_factor"] < planned.network["width_factor"] == 1
    assert planned.batch_size * math.prod(planned.patch_size) < ours.batch_size * math.prod(ours.patch_size)


@pytest.mark.parametrize(
    ("configuration", "patch_size", "batch_size", "expected"),
    [
        (SLICES, [64, 64], 2, 1),
        (ABDOMEN, [16, 32, 32], 2, 16),
        (SMALL_VOLUME, [40, 56, 40], 2, 1),
        (SMALL_VOLUME, [32, 32, 32], 2, 10),
    ],
)
def test_dice_on_cropped_3d_patches_spans_the_voxels_of_a_planned_batch(
    configuration, patch_size, batch_size, expected
):
    settings = resolve_settings("unest", configuration, 3, patch_size=patch_size, batch_size=batch_size)
    assert settings.recipe.dice_batches == expected
