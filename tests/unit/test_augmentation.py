"""Our batched transforms against nnU-Net's own, on the same parameters."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import create_affine_matrix_2d, create_affine_matrix_3d
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.stats import ks_2samp

from batches import compute_crop_corners, create_stock_transforms, transform_unwarped
from nnunetv2_msr.training.data import intensity, spatial
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.sampler import Sampler, create_affines, draw_affines, draw_intensity
from nnunetv2_msr.training.data.spec import Augmentation, BatchSpec

sizes = st.lists(st.integers(5, 14), min_size=2, max_size=3)
seeds = st.integers(0, 1000)


@given(size=sizes, seed=seeds, in_plane=st.booleans())
def test_warping_equals_stock(size, seed, in_plane):
    np.random.seed(seed)
    torch.manual_seed(seed)
    in_plane &= len(size) == 3
    crop_size = [length + (0 if in_plane and axis == 0 else 3) for axis, length in enumerate(size)]
    images, labels = torch.randn(3, 2, *crop_size), torch.randint(-1, 5, (3, 2, *crop_size), dtype=torch.int16)
    stock = create_stock_transforms(size, in_plane)[int(in_plane)]
    stock.p_rotation = stock.p_scaling = 1
    affines, expected = [], []
    for image, label in zip(images, labels, strict=True):
        sample = {"image": image, "segmentation": label}
        sample = {key: value.flatten(0, 1) for key, value in sample.items()} if in_plane else sample
        parameters = stock.get_parameters(**sample)
        affines.append(parameters["affine"])
        expected.append(stock.apply(sample, **parameters))
    warped_images, warped_labels = spatial.warp(images, labels, torch.tensor(np.array(affines)).float(), size)
    expected_images, expected_labels = (torch.stack([x[key] for x in expected]) for key in ("image", "segmentation"))
    torch.testing.assert_close(warped_images, expected_images.view_as(warped_images), atol=1e-4, rtol=0)
    # Stock compares its scores in float16, so near ties may resolve differently.
    mismatches = warped_labels != expected_labels.view_as(warped_labels)
    # Under any warp, the center of an odd patch is equally far from all its neighbors in an even crop: an exact tie.
    warped_size = size[int(in_plane) :]
    if all(length % 2 for length in warped_size):
        mismatches[(..., *(length // 2 for length in warped_size))] = False
    assert mismatches.float().mean() < 0.005


@given(size=sizes, seed=seeds)
def test_intensity_transforms_equal_stock(size, seed):
    np.random.seed(seed)
    torch.manual_seed(seed)
    keep_slices = len(size) == 3 and seed % 2 == 0
    ours = {
        GaussianBlurTransform: lambda x, p: intensity.blur(x, np.array(p["sigmas"])),
        MultiplicativeBrightnessTransform: lambda x, p: intensity.scale_brightness(x, p["multipliers"].numpy()),
        ContrastTransform: lambda x, p: intensity.change_contrast(x, p["multipliers"].numpy()),
        SimulateLowResolutionTransform: lambda x, p: intensity.lower_resolution(
            x, p["scales"][:, -1].numpy(), keep_slices=keep_slices
        ),
        GammaTransform: lambda x, p: intensity.apply_gamma(x, p["gamma"].numpy(), inverted=p["invert_image"][0]),
        GaussianNoiseTransform: lambda x, p: intensity.add_noise(x, np.full(len(x), p["sigmas"])),
    }
    transforms = [x.transform for x in create_stock_transforms(size, keep_slices) if isinstance(x, RandomTransform)]
    assert {type(transform) for transform in transforms} == ours.keys()
    for transform in transforms:
        transform.p_per_channel, transform.benchmark = 1, False
        image = 2 * torch.randn(3, *size) + 1
        parameters = transform.get_parameters(image=image)
        torch.manual_seed(seed)
        expected = transform.apply({"image": image.clone()}, **parameters)["image"]
        torch.manual_seed(seed)
        torch.testing.assert_close(ours[type(transform)](image, parameters), expected, atol=1e-4, rtol=1e-4)


def test_intensity_transforms_come_in_stocks_order_with_its_probabilities_and_ranges():
    stock = [x for x in create_stock_transforms((8, 8)) if isinstance(x, RandomTransform)]
    steps = draw_intensity(np.random.default_rng(0), sample_count=20_000, channel_count=2, ndim=2)
    image = torch.zeros(1, 8, 8)
    np.random.seed(0)
    for random, (chosen, parameters) in zip(stock, steps, strict=True):
        transform = random.transform
        assert chosen.mean() == pytest.approx(random.apply_probability * transform.p_per_channel, abs=0.01)
        transform.p_per_channel = 1
        draws = [transform.get_parameters(image=image) for _ in range(1500)]
        key = next(key for key in ("sigmas", "multipliers", "scales", "gamma") if key in draws[0])
        expected = np.quantile([np.ravel(np.asarray(draw[key]))[0] for draw in draws], [0, 0.25, 0.5, 0.75, 1])
        assert np.quantile(parameters, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx(expected, abs=0.05 * np.ptp(expected))


def test_rotation_and_scaling_have_stocks_probabilities():
    rng, stock = np.random.default_rng(0), create_stock_transforms((8, 8))[0]
    _, affines = draw_affines(rng, 10_000, 2, (-1, 1))
    scales = np.linalg.norm(affines[:, 0], axis=1)
    assert np.sum(~np.isclose(scales, 1)) / 10_000 == pytest.approx(stock.p_scaling, abs=0.015)
    assert np.sum(affines[:, 0, 1] != 0) / 10_000 == pytest.approx(stock.p_rotation, abs=0.015)
    assert (scales.min(), scales.max()) == pytest.approx(stock.scaling, abs=0.01)


def test_affines_equal_stock():
    angles, factors = np.array([[0.3, -0.5, 1.1]]), np.array([1.3])
    assert create_affines(angles, factors)[0] == pytest.approx(create_affine_matrix_3d(angles[0], [1.3] * 3))
    assert create_affines(angles[:, :2], factors)[0] == pytest.approx(create_affine_matrix_2d(0.3, [1.3] * 2))


def test_mirroring_equals_stock():
    images, flipped = torch.randn(3, 2, 4, 5, 6), np.array([[True, False], [False, False], [True, True]])
    expected = [
        MirrorTransform((0, 2)).apply({"image": image}, axes=np.array([0, 2])[row].tolist())["image"].clone()
        for image, row in zip(images, flipped, strict=True)
    ]
    spatial.mirror_([images], flipped, (0, 2))
    assert torch.equal(images, torch.stack(expected))


@pytest.mark.parametrize("with_regions", [False, True])
def test_cascade_channels_regions_and_coarse_targets_equal_stock(with_regions):
    names = {"background": 0, "a": [1, 2] if with_regions else 1, "b": 2, "ignore": 3}
    manager = LabelManager(names, [1, 2] if with_regions else None)
    images, labels = torch.randn(2, 1, 6, 14, 10), torch.randint(-1, 4, (2, 2, 6, 14, 10), dtype=torch.int16)
    batch = transform_unwarped(images, labels, manager, target_sizes=[(6, 14, 10), (6, 7, 5), (3, 4, 3)])
    stock = nnUNetTrainer.get_validation_transforms(
        [[1, 1, 1], [1, 0.5, 0.5], [0.5, 4 / 14, 0.3]],
        True,
        [1, 2],
        manager.foreground_regions if with_regions else None,
        3,
    )
    expected = stock(image=images[1], segmentation=labels[1])
    assert torch.equal(batch["data"][1], expected["image"])
    torch.testing.assert_close([level[1] for level in batch["target"]], expected["segmentation"])


def test_masking_follows_mirroring_and_the_previous_stage_is_corrupted():
    manager = LabelManager({"background": 0, "a": 1}, None)
    labels = torch.full((40, 2, 24, 24), -1, dtype=torch.int16)
    labels[..., 2:12, 4:10] = 1
    augmentation = Augmentation((0, 0), False, (0, 1), masked_channels=[0])
    batch = transform_unwarped(torch.rand(40, 2, 24, 24) + 5, labels, manager, augmentation=augmentation)
    inside = batch["target"][:, 0] == 1
    assert torch.equal(batch["data"][:, 0] != 0, inside)
    assert batch["data"][:, 1].all()
    assert len(inside.unique(dim=0)) == 4
    assert 0 < (batch["data"][:, 2].bool() != inside).flatten(1).any(1).sum() < 20


@pytest.mark.parametrize("probabilistic", [False, True])
@pytest.mark.parametrize(
    ("patch_size", "crop_size", "has_ignore_label", "keys"),
    [
        ((8, 12), (11, 17), False, [1, 2]),
        ((8, 6, 7), (11, 9, 12), False, []),
        ((8, 6, 7), (11, 9, 12), True, [(1, 2), 2, (-1, 0, 1, 2)]),
        ((4, 6, 7), (4, 6, 7), True, [(-1, 0, 1, 2)]),
    ],
)
def test_boxes_have_the_distribution_of_stocks_loader(patch_size, crop_size, has_ignore_label, keys, probabilistic):
    manager = LabelManager({"background": 0, "a": 1, "b": 2} | ({"ignore": 3} if has_ignore_label else {}), None)
    shape, count, rng = (5, 21, 10), 3000, np.random.default_rng(0)
    locations = {4: []} | {key: rng.integers((1, *shape), size=(1 + 4 * index, 4)) for index, key in enumerate(keys)}
    case = (np.zeros((1, *shape)), np.zeros((1, *shape)), None, {"class_locations": locations})
    dataset = SimpleNamespace(identifiers=["case"], load_case=lambda _: case)
    stock = nnUNetDataLoader(dataset, count, crop_size, patch_size, manager, 0.4, None, None, probabilistic)
    np.random.seed(0)
    expected = np.array([stock.get_bbox(shape, stock.get_do_oversample(x), locations)[0] for x in range(count)])
    spec = BatchSpec(count, 1, patch_size, crop_size, manager, foreground_fraction=0.4)
    spec = replace(spec, probabilistic_oversampling=probabilistic)
    cached, uncached = (
        Sampler(spec, CaseReader(dataset, cache_bytes=size, cache_volumes=False), ["case"], seed=[0]).draw_batch(0)
        for size in (2**20, 0)
    )
    assert np.array_equal(cached.corners, uncached.corners)
    corners = compute_crop_corners(cached, spec)
    for samples in (slice(1800), slice(1800, None)):
        for actual_axis, expected_axis in zip(corners[samples].T, expected[samples].T, strict=True):
            assert set(actual_axis) == set(expected_axis)
            assert ks_2samp(actual_axis, expected_axis, method="asymp").pvalue > 0.001
