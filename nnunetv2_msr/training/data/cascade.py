"""The previous stage's mask as input channels, and nnU-Net's corruptions of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import ApplyRandomBinaryOperatorTransform
from batchgeneratorsv2.transforms.nnunet.remove_connected_components import (
    RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)
from torch import Tensor

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.training.data.spec import BatchSpec
from nnunetv2_msr.training.data.transfer import copy_to_device


def check_previous_stage(directory: Path, cases: Sequence[str], stage_name: str) -> None:
    """Raise UserError unless `directory` holds a mask from the stage `stage_name` for each of `cases`."""
    predicted = {file.stem for file in directory.glob("*")}
    if missing := [case for case in cases if case not in predicted]:
        raise UserError(
            f"{directory} lacks the masks of {len(missing)} cases, such as {missing[0]}. Train all folds of "
            f"{stage_name} first, with this trainer and these plans."
        )


def append_previous_stage(images: Tensor, previous: Tensor, spec: BatchSpec, seed: int) -> Tensor:
    """Add a channel to `images` for each foreground label of `previous`, which is (B, 1, *S)."""
    masks = torch.cat([previous == label for label in spec.label_manager.foreground_labels], dim=1)
    if spec.augmentation is not None:
        _corrupt_masks(masks, np.random.default_rng(seed))
    return torch.cat([images, masks], dim=1)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed NumPy's and torch's host generators, and restore their states on exit."""
    numpy_state, torch_state = np.random.get_state(), torch.get_rng_state()
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _corrupt_masks(masks: Tensor, rng: np.random.Generator) -> None:
    """Apply the library's transforms in place. They run only on the host, so they synchronize with a GPU."""
    channels = list(range(masks.shape[1]))
    morphology = ApplyRandomBinaryOperatorTransform(list(channels), strel_size=(1, 8), p_per_label=0.5)
    removal = RemoveRandomConnectedComponentFromOneHotEncodingTransform(
        list(channels), fill_with_other_class_p=0, dont_do_if_covers_more_than_x_percent=0.15, p_per_label=0.5
    )
    with _seed_global_generators(int(rng.integers(2**32))):
        for sample in masks:
            for transform, probability in ((morphology, 0.4), (removal, 0.2)):
                if rng.random() < probability:
                    sample.copy_(copy_to_device(transform(image=sample.cpu())["image"], masks.device))
