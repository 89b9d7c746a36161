"""The preprocessing of the published UNesT models: MONAI's resampling, and the check for MNI space."""

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms
from monai.data import MetaTensor

from nnunetv2_msr import UserError
from nnunetv2_msr.images.mni import check_mni_space
from nnunetv2_msr.preprocessing.published import PublishedPreprocessor


@given(
    shape=st.tuples(*[st.integers(4, 20)] * 3),
    spacing=st.tuples(*[st.sampled_from([0.61, 0.97, 1.5, 2.0, 4.9])] * 3),
)
def test_resampling_equals_monais(shape, spacing):
    voxels = torch.rand(1, *shape)
    expected = transforms.Spacing((1.5, 1.5, 2.0))(MetaTensor(voxels, affine=np.diag([*spacing, 1])))
    np.testing.assert_allclose(
        PublishedPreprocessor().resample(voxels.numpy(), spacing, (1.5, 1.5, 2.0)), expected, atol=1e-4
    )


def create_grid(shape=(156, 220, 172), spacing=1, offset_mm=0, tilt_degrees=0):
    """Return the arguments of `check_mni_space` for a variation of the MNI305 grid."""
    rotation = nibabel.eulerangles.euler2mat(np.radians(tilt_degrees))
    origin = np.array([offset_mm, -17, 9]) - rotation @ (np.array(shape[::-1]) - 1) / 2
    return shape, [spacing] * 3, nibabel.affines.from_matvec(rotation, origin)


MNI305_AFFINE = nibabel.affines.from_matvec(np.eye(3), (-86, -126, -68))
MNI152_AFFINE = nibabel.affines.from_matvec(np.diag([-1, 1, 1]), (90, -126, -72))


@pytest.mark.parametrize(
    ("accepted_grid", "rejected_grid", "reason"),
    [
        (create_grid(spacing=1.009), create_grid(spacing=1.02), "1.02x1.02x1.02 mm"),
        (create_grid(shape=(156, 255, 172)), create_grid(shape=(156, 256, 172)), "covers 172x256x156"),
        (create_grid(tilt_degrees=0.9), create_grid(tilt_degrees=2), "tilted by 2"),
        (create_grid(offset_mm=24), create_grid(offset_mm=26), "26 mm from"),
        (((156, 220, 172), [1] * 3, MNI305_AFFINE), ((256, 256, 176), [1] * 3, MNI305_AFFINE), "covers 176x256x256"),
        (((182, 218, 182), [1] * 3, MNI152_AFFINE), ((182, 218, 182), [1] * 3, np.eye(4)), "mm from"),
        (((156, 220, 172), [1] * 3, None), ((91, 109, 91), [2] * 3, None), "2x2x2 mm"),
    ],
    ids=["spacing", "shape", "tilt", "offset", "mni305", "mni152", "no_affine"],
)
def test_mni_check_accepts_a_grid_within_each_tolerance_and_rejects_one_outside(accepted_grid, rejected_grid, reason):
    check_mni_space(*accepted_grid)
    with pytest.raises(UserError, match=reason):
        check_mni_space(*rejected_grid)
