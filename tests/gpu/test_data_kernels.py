"""The data kernels against the reference transforms, on a GPU if there is one, and else in Triton's interpreter."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from data_launches import run_data_kernels
from datasets import CPU, SHORT, TINY
from nnunetv2_msr.ops.cuda.launch import observe_launches
from nnunetv2_msr.training.data import kernel_check, kernels
from nnunetv2_msr.training.data.arena import CaseArena, count_volume_bytes
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.kernel_check import compare_batches
from nnunetv2_msr.training.data.kernel_inputs import upload_inputs
from nnunetv2_msr.training.data.kernel_stream import KernelStream
from nnunetv2_msr.training.data.kernel_transforms import KernelTransforms
from nnunetv2_msr.training.data.reference_stream import ReferenceStream
from nnunetv2_msr.training.data.reference_transforms import read_crops, transform_crops
from nnunetv2_msr.training.data.sampler import Choice, Intensity, Sampler
from nnunetv2_msr.training.data.spec import Augmentation, BatchSpec
from nnunetv2_msr.training.data.streams import create_batch_streams
from nnunetv2_msr.training.fallback import FallbackWarning

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = {"large": (9, 45, 38), "small": (2, 9, 11), "medium": (6, 15, 17)}
LABELS = LabelManager({"background": 0, "a": 1, "b": 2}, None)
MANY_LABELS = LabelManager({"background": 0} | {f"class {label}": label for label in range(1, 300)}, None)
REGIONS = LabelManager({"background": 0, "a": [1, 2], "b": 2, "ignore": 3}, [1, 2])
SPECS = {
    "2d": BatchSpec(
        3, 1, (35, 31), (44, 41), MANY_LABELS, [(35, 31), (18, 16), (5, 3)], Augmentation((-3, 3), False, (0, 1))
    ),
    "3d regions": BatchSpec(
        3, 2, (5, 9, 11), (8, 13, 12), REGIONS, [(5, 9, 11), (5, 4, 6)], Augmentation((-1, 1), False, (0, 2), [1])
    ),
    "in-plane cascade": BatchSpec(
        3, 1, (3, 12, 13), (3, 15, 18), LABELS, None, Augmentation((-3, 3), True, (0, 1, 2)), is_cascaded=True
    ),
}


def create_sampler(spec):
    rng, cases = np.random.default_rng(0), {}
    label_count = len(spec.label_manager.all_labels) + spec.label_manager.has_ignore_label
    for name, shape in SHAPES.items():
        image = (2 * rng.normal(size=(spec.channel_count, *shape)) + 1).astype(np.float32)
        labels = rng.integers(-1, label_count, (2, *shape), dtype=np.int16)
        locations = {1: np.argwhere(labels[:1] == 1), (-1, 0, 1, 2): np.argwhere(labels[:1] < 3)}
        cases[name] = (image, labels[:1], labels[1] if spec.is_cascaded else None, {"class_locations": locations})
    reader = CaseReader(SimpleNamespace(load_case=cases.get), cache_bytes=0, cache_volumes=False)
    return Sampler(spec, reader, list(cases), seed=[0])


def fill_arena(sampler, capacity_bytes):
    arena = CaseArena(
        sampler.reader, [*SHAPES] * 2, sampler.spec, DEVICE, capacity_bytes=capacity_bytes, thread_count=2, log=print
    )
    arena.start_uploads()
    arena.thread.join()
    return arena


def choose_transforms(parameters, **chosen):
    """Apply each named transform to the rows with the given indices, and no other transform."""
    choices = {
        name: Choice(np.isin(np.arange(len(values)), chosen.get(name, ())), values)
        for name, (_, values) in parameters.intensity._asdict().items()
    }
    return replace(parameters, intensity=Intensity(**choices))


def run_kernels(sampler, parameters, resident=None):
    inputs = upload_inputs(sampler.reader, parameters, sampler.spec, resident or {}, DEVICE)
    return KernelTransforms(sampler.spec, DEVICE)(inputs)


def run_reference(sampler, parameters):
    return transform_crops(read_crops(sampler.reader, parameters, sampler.spec), sampler.spec, CPU)


def assert_equal_batches(actual, expected):
    assert actual["keys"] == expected["keys"]
    for key in ("data", "target"):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0, check_device=False)


def find_batch(sampler, warped_count):
    """The first batch with one sample of each case and `warped_count` warped samples."""
    batches = map(sampler.draw_batch, range(1000))
    return next(batch for batch in batches if len(set(batch.cases)) == 3 and len(batch.affines) == warped_count)


@pytest.mark.parametrize("name", SPECS)
def test_kernels_equal_the_reference_transforms(name):
    sampler = create_sampler(SPECS[name])
    parameters = choose_transforms(
        find_batch(sampler, warped_count=2),
        blur=[0, 1],
        brightness=[1, 5],
        contrast=[0, 2],
        low_resolution=[1, 2, 4],
        inverted_gamma=[1],
        gamma=[0, 3],
    )
    actual, expected = run_kernels(sampler, parameters), run_reference(sampler, parameters)
    compare_batches(actual, expected)
    assert (actual["data"].cpu() - expected["data"]).abs().median() < 1e-5


@pytest.mark.parametrize("name", SPECS)
def test_resident_cases_give_the_same_batch_as_streamed_crops(name, monkeypatch):
    monkeypatch.setattr("nnunetv2_msr.training.data.arena.SLAB_BYTES", 30_000)
    sampler = create_sampler(SPECS[name])
    arena, parameters = fill_arena(sampler, 2**20), choose_transforms(find_batch(sampler, warped_count=2))
    assert arena.addresses.keys() == SHAPES.keys()
    assert_equal_batches(run_kernels(sampler, parameters, arena.addresses), run_kernels(sampler, parameters))


def test_the_arena_holds_each_case_that_fits_once():
    sampler = create_sampler(SPECS["2d"])
    expected_bytes = sum(count_volume_bytes(SHAPES[case], sampler.spec) for case in ("small", "medium"))
    arena = fill_arena(sampler, 3 * expected_bytes)
    assert arena.addresses.keys() == {"small", "medium"}
    assert arena.buffer.nbytes == expected_bytes


def test_a_box_outside_its_case_is_padding():
    sampler = create_sampler(SPECS["3d regions"])
    parameters = choose_transforms(find_batch(sampler, warped_count=1), contrast=[0], gamma=[0])
    batch = run_kernels(sampler, replace(parameters, corners=np.array([[50, 0, 0], [0, -50, 0], [0, 0, 50]])))
    assert not any(tensor.any() for tensor in (batch["data"], *batch["target"]))


def test_statistics_span_several_blocks_in_a_chunk():
    sampler = create_sampler(replace(SPECS["2d"], batch_size=1, patch_size=(61, 53), crop_size=(61, 53)))
    sampler = replace(sampler, spec=replace(sampler.spec, target_sizes=None), cases=["large"])
    parameters = choose_transforms(sampler.draw_batch(0), contrast=[0], gamma=[0])
    transforms = KernelTransforms(sampler.spec, DEVICE)
    transforms.chunk_size, transforms.chunk_count = 2 * kernels.BLOCK.value, 2
    actual = transforms(upload_inputs(sampler.reader, parameters, sampler.spec, {}, DEVICE))
    torch.testing.assert_close(actual["data"].cpu(), run_reference(sampler, parameters)["data"], atol=1e-3, rtol=0)


def test_noise_is_normal_independent_and_repeatable():
    sampler = create_sampler(replace(SPECS["2d"], target_sizes=None))
    plain = choose_transforms(find_batch(sampler, warped_count=0))
    noisy = choose_transforms(plain, noise=[0, 2])
    first, repeated, reseeded = (
        (run_kernels(sampler, parameters)["data"].cpu() - run_reference(sampler, plain)["data"]).flatten(1)
        for parameters in (noisy, noisy, replace(noisy, seed=1))
    )
    assert torch.equal(first, repeated)
    assert not first[1].any()
    noise = np.concatenate([x.numpy()[::2] / noisy.intensity.noise.values[::2, None] for x in (first, reseeded)])
    assert noise.mean(axis=1) == pytest.approx(0, abs=0.12)
    assert np.cov(noise) == pytest.approx(np.eye(4), abs=0.15)
    assert np.mean(np.abs(noise) < 1) == pytest.approx(0.683, abs=0.03)


@pytest.fixture
def trainer(regions):
    plans = regions.plans(SHORT, TINY, {"patch_size": [4, 16, 16]})
    trainer = regions.trainer("MSRUNet", "3d_fullres", plans, device=DEVICE)
    trainer._set_batch_size_and_oversample()
    return trainer


def create_streams(trainer, **options):
    defaults = {"first_indices": [0, 0], "worker_count": 0, "device_bytes": 0, "use_kernels": True}
    return create_batch_streams(trainer, seeds=[[1], [2]], target_sizes=None, **defaults | options)


def test_streams_depend_on_the_seed_and_the_index_alone(trainer, monkeypatch):
    monkeypatch.setattr("nnunetv2_msr.training.data.streams._verify_kernels", lambda _: True)
    streamed = create_streams(trainer)
    resident = create_streams(trainer, first_indices=[1, 0], worker_count=3, device_bytes=2**30)
    reference = create_streams(trainer, use_kernels=False)
    arena = resident[0].arena
    arena.start_uploads()
    arena.thread.join()
    try:
        assert len(arena.addresses) == 5
        first, second = next(streamed[0]), next(streamed[0])
        assert not torch.equal(first["data"], second["data"])
        assert_equal_batches(next(resident[0]), second)
        assert_equal_batches(next(resident[1]), next(reference[1]))
    finally:
        for stream in (*streamed, *resident, *reference):
            stream._finish()
    assert arena.buffer is None


def test_the_check_selects_the_kernels(trainer):
    for stream in create_streams(trainer):
        assert isinstance(stream, KernelStream)
        stream._finish()


@pytest.mark.parametrize("failure", ["mismatch", "import"])
def test_failing_kernels_cost_one_log_line(trainer, monkeypatch, failure):
    if failure == "import":
        monkeypatch.setitem(sys.modules, kernel_check.__name__, None)
    else:
        monkeypatch.setattr("nnunetv2_msr.training.data.kernel_transforms.can_reflect", lambda _: False)
    with pytest.warns(FallbackWarning):
        assert all(isinstance(stream, ReferenceStream) for stream in create_streams(trainer))
    assert Path(trainer.log_file).read_text().count("The data kernels failed") == 1


def test_meta_tensors_reach_every_kernel():
    launches = []
    with observe_launches(launches.append):
        run_data_kernels()
    assert {x.kernel.__name__ for x in launches} == {name for name in vars(kernels) if name.endswith("_kernel")}
