"""Batches from a preprocessed data set."""

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from batches import compute_crop_corners, create_stock_transforms, transform_unwarped
from datasets import SHORT, TINY
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.reference_transforms import read_crops
from nnunetv2_msr.training.data.sampler import Sampler
from nnunetv2_msr.training.data.spec import Augmentation, BatchSpec


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_labels_stay_aligned_with_the_image(ct, configuration):
    trainer = ct.trainer("MSRUNet", configuration, ct.plans(SHORT, TINY, {"batch_size": 8}))
    trainer.on_train_start()
    agreement = []
    for _ in range(10):
        batch = next(trainer.dataloader_train)
        for image, labels in zip(batch["data"], batch["target"][0], strict=True):
            if (labels > 1).sum() > 10:
                agreement.append((image[labels > 1] > image[labels == 0].quantile(0.8)).float().mean())
    assert len(agreement) > 30
    assert np.mean(agreement) > 0.9  # kidneys are brighter than most of the rest


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_crops_equal_stocks_loader(ct, configuration, cache_bytes):
    trainer = ct.trainer("MSRUNet", configuration)
    patch_size = trainer.configuration_manager.patch_size
    stock_spatial = create_stock_transforms(patch_size)[0]
    stock_spatial.p_rotation = stock_spatial.p_scaling = 0
    cases, crop_size = trainer.get_tr_and_val_datasets()[0], [length + 11 for length in patch_size]
    stock = nnUNetDataLoader(cases, 6, crop_size, patch_size, trainer.label_manager, 0.33, transforms=stock_spatial)
    spec = BatchSpec(6, 1, patch_size, crop_size, trainer.label_manager, foreground_fraction=0.33)
    reader = CaseReader(cases, cache_bytes=cache_bytes, cache_volumes=True)
    parameters = Sampler(spec, reader, cases.identifiers, seed=[1]).draw_batch(7)
    crops = read_crops(reader, parameters, spec)
    corners = iter(compute_crop_corners(parameters, spec))
    stock.get_indices = lambda: parameters.cases
    stock.get_bbox = lambda *_: (corner := next(corners), corner + stock.patch_size)
    stock_spatial.get_parameters = lambda **_: {"grid": None, "center_location_in_pixels": [x / 2 for x in crop_size]}
    expected = stock.generate_train_batch()
    assert torch.equal(crops.images, expected["data"])
    assert torch.equal(crops.labels, expected["target"])


def test_batches_leave_the_global_generators_unchanged(ct):
    trainer = ct.trainer("MSRUNet", "2d", ct.plans(SHORT, TINY, {"batch_size": 20}))
    trainer.initialize()
    images, labels = torch.rand(20, 1, 24, 24), torch.randint(2, (20, 2, 24, 24), dtype=torch.int16)
    numpy_state, torch_state = np.random.get_state(), torch.get_rng_state()
    next(trainer.get_dataloaders()[0])
    transform_unwarped(images, labels, trainer.label_manager, augmentation=Augmentation((0, 0), False, (0, 1)))
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    assert torch.equal(torch.get_rng_state(), torch_state)
