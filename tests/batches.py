"""Helpers for the tests of sampling and augmentation."""

import numpy as np
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from datasets import CPU
from nnunetv2_msr.training.data.reference_transforms import Crops, transform_crops
from nnunetv2_msr.training.data.sampler import BatchParameters, draw_intensity
from nnunetv2_msr.training.data.spec import BatchSpec, expand_to_3d


def create_stock_transforms(patch_size, in_plane=False):
    rotation = (-np.pi, np.pi)
    return nnUNetTrainer.get_training_transforms(patch_size, rotation, None, (0, 1), in_plane).transforms


def transform_unwarped(images, labels, manager, **settings):
    (count, channel_count, *size), rng = images.shape, np.random.default_rng(0)
    spec = BatchSpec(count, channel_count, size, size, manager, is_cascaded=True, **settings)
    choices, flips = draw_intensity(rng, count, channel_count, len(size)), rng.random((count, len(size))) < 0.5
    parameters = BatchParameters([], np.zeros((count, 3)), np.zeros((0, 2, 2)), choices, flips, seed=0)
    return transform_crops(Crops(images.clone(), labels.clone(), images[:0], labels[:0], parameters), spec, CPU)


def compute_crop_corners(parameters, spec):
    """The corners of the boxes of `crop_size` around unwarped samples."""
    return (
        parameters.corners - np.array(expand_to_3d(spec.crop_size)) // 2 + np.array(expand_to_3d(spec.patch_size)) // 2
    )
