"""The statistics that the device collects for quality_score agree with their definitions."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from nnunetv2_msr.images.masks.components import measure_components
from nnunetv2_msr.images.masks.surfaces import count_faces, sample_foreground
from nnunetv2_msr.images.slices import select_strides
from nnunetv2_msr.inference.quality.sharpness import SharpnessSums
from nnunetv2_msr.inference.votes import BatchVotes, select_lattice
from nnunetv2_msr.ops.logits import Head

SHAPES = st.tuples(*[st.integers(1, 12)] * 3)


def label_logits(logits, has_regions):
    """Return a mask for each class. The classes are the last axis."""
    return logits > 0 if has_regions else torch.nn.functional.one_hot(logits.argmax(-1), logits.shape[-1]).bool()


@given(shape=st.tuples(*[st.integers(1, 600)] * 3), class_count=st.integers(1, 200))
def test_mirroring_maps_the_voting_voxels_onto_each_other(shape, class_count):
    for size, indices in zip(shape, select_lattice(shape, class_count), strict=True):
        positions = np.arange(size)[indices]
        assert len(positions) and np.array_equal(positions, size - 1 - positions[::-1])


@settings(max_examples=30)
@given(shape=SHAPES, class_count=st.integers(2, 9), is_2d=st.booleans(), has_regions=st.booleans())
def test_votes_give_the_mean_overlap_of_all_pairs_of_members(shape, class_count, is_2d, has_regions):
    torch.manual_seed(0)
    shape, flips = (1, *shape[1:]) if is_2d else shape, [(), (0,), (1,), (0, 1)]
    features, head = torch.randn(4, 2, *shape, 3), Head(torch.randn(class_count, 3), torch.randn(class_count))
    weights, lattice = [torch.rand(size) for size in shape], select_lattice(shape, class_count)
    samples = features.movedim(-1, 2).squeeze(3) if is_2d else features.movedim(-1, 2)
    outputs = torch.cat([sample.flip([axis + 2 for axis in flip]) for sample, flip in zip(samples, flips, strict=True)])
    votes = BatchVotes(lattice, has_regions=has_regions)
    votes.add_outputs(outputs[:4], flips[:2], head)
    votes.add_outputs(outputs[4:], flips[2:], head)
    members = label_logits(torch.nn.functional.linear(features[:, 0], *head), has_regions)

    def sum_weighted(mask):
        return (mask * torch.einsum("z,y,x->zyx", *weights)[..., None])[lattice].sum((0, 1, 2))

    pairs = [sum_weighted(first & second) for first, second in itertools.combinations(members, 2)]
    expected = torch.stack([sum(pairs) / len(pairs), sum(map(sum_weighted, members)) / len(members)])
    torch.testing.assert_close(votes.sum_votes([weights]), expected[None], rtol=1e-4, atol=1e-4)


@settings(max_examples=30)
@given(shape=SHAPES, slab_size=st.integers(1, 4), stride=st.integers(1, 2), has_regions=st.booleans())
def test_sharpness_does_not_depend_on_the_slabs(shape, slab_size, stride, has_regions):
    torch.manual_seed(0)
    logits, sums = torch.randn(*shape, 3), SharpnessSums(shape, 3, has_regions=has_regions)
    sums.stride = stride
    for _ in range(2):  # a second attempt starts anew
        list(map(sums.create_sink(0, logits.device), logits.split(slab_size)))
    sampled = logits[::stride, ::stride, ::stride].flatten(0, 2)
    probabilities, mask = sampled.sigmoid() if has_regions else sampled.softmax(-1), label_logits(sampled, has_regions)
    expected = [mask.sum(0), (probabilities * mask).sum(0), probabilities.sum(0), probabilities.amax(0)]
    torch.testing.assert_close(sums.values, torch.stack(expected))


@settings(max_examples=30)
@given(shape=SHAPES, density=st.sampled_from([0, 0.05, 0.3]), structures=st.sampled_from([[1, 2, 3], [(1, 2), 2, 3]]))
def test_components_and_surfaces_agree_with_their_definitions(shape, density, structures):
    rng = np.random.default_rng(0)
    mask = rng.integers(1, 4, shape, np.uint8) * (rng.random(shape) < density)
    sample, _ = sample_foreground(mask)
    results = zip(structures, measure_components(sample, structures), count_faces(sample, structures), strict=True)
    for labels, sizes, faces in results:
        assert faces.tolist() == [np.diff(np.pad(np.isin(mask, labels), 1), axis=axis).sum() for axis in range(3)]
        expected = np.bincount(ndimage.label(np.isin(mask, labels), np.ones((3, 3, 3)))[0].ravel())[1:]
        assert sorted(sizes) == sorted(expected)


@pytest.mark.parametrize(("shape", "expected"), [((4, 5, 5), [1, 1, 1]), ((2, 40, 20), [1, 6, 3])])
def test_long_axes_are_subsampled_first(shape, expected):
    assert select_strides(shape, 100) == expected
