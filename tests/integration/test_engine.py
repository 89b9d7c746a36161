"""The engine against nnU-Net's own steps, run one tile at a time in float32."""

import copy
import pkgutil
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.training import nnUNetTrainer as trainers
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

import stock_models
from datasets import CPU, HAS_BFLOAT16_KERNELS, read_json
from nnunetv2_msr import Predictor, create_network
from nnunetv2_msr.backends.cpu_rewrites import MergedUpStage
from nnunetv2_msr.inference import sliding_window
from nnunetv2_msr.inference.engine import Engine, Job
from nnunetv2_msr.inference.network import create_inference_networks
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import PLAIN_TRAINERS, TrainedModel
from nnunetv2_msr.ops.precision import CPU_HAS_BFLOAT16
from nnunetv2_msr.preprocessing.cubic import resample_cubic

SHAPES = st.tuples(*[st.integers(2, 22)] * 3)
SPACINGS = st.tuples(*[st.sampled_from([4.0, 5.5, 6.0, 8.0, 21.0])] * 3)


def assert_matches_stock(directory, image, spacing, step=0.5):
    predictor = Predictor(directory, device=CPU, precision="float32", step_size=step, check_intensities=False)
    mask, actual = predictor.predict_array(image, spacing=spacing, orientation="as_stored", return_probabilities=True)
    (expected_mask, expected), _ = stock_models.predict_in_float32(directory, image, spacing, step)
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert np.mean(mask == expected_mask) > 0.995
    assert np.array_equal(predictor.predict_array(image, spacing=spacing, orientation="as_stored"), mask)


@given(
    shape=SHAPES,
    spacing=SPACINGS,
    configuration=st.sampled_from(["2d", "3d_fullres"]),
    forward=st.permutations([0, 1, 2]),
    classes=st.sampled_from([2, 11]),
    folds=st.sampled_from([1, 2]),
    step=st.sampled_from([0.5, 1.0]),
    slab_values=st.sampled_from([1, 5000, 2**22]),
)
def test_probabilities_match_stock_for_any_scan(
    ct, tmp_path_factory, shape, spacing, configuration, forward, classes, folds, step, slab_values
):
    def transpose(plans):
        plans.update(transpose_forward=forward, transpose_backward=np.argsort(forward).tolist())

    labels = {"background": 0} | {f"organ {label}": label for label in range(1, classes)}
    directory = stock_models.untrained(
        ct, configuration, tmp_path_factory.mktemp("m"), folds=folds, edit=transpose, labels=labels
    )
    image = np.pad(np.random.default_rng(0).normal(130, 40, (1, *shape)), [(0, 0), (1, 0), (0, 2), (3, 1)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding_window, "SLAB_VALUES", slab_values)
        assert_matches_stock(directory, image, spacing, step)


def test_regions_with_a_mask_for_normalisation(regions, tmp_path):
    image = np.pad(np.random.default_rng(0).normal(900, 90, (2, 9, 50, 30)), [(0, 0), (0, 1), (4, 4), (4, 0)])
    assert_matches_stock(stock_models.untrained(regions, "3d_fullres", tmp_path), image, (4, 1.2, 0.9))


def test_plans_with_other_resampling_functions(ct, tmp_path):
    def use_torch(plans):
        for kind in ("data", "probabilities"):
            plans["configurations"]["3d_fullres"][f"resampling_fn_{kind}"] = "resample_torch_fornnunet"
            plans["configurations"]["3d_fullres"][f"resampling_fn_{kind}_kwargs"] = {"is_seg": False}

    image = np.random.default_rng(0).normal(130, 40, (1, 9, 50, 30))
    assert_matches_stock(stock_models.untrained(ct, "3d_fullres", tmp_path, edit=use_torch), image, (7, 5, 9))


@given(shape=SHAPES, new_shape=SHAPES, spacing=SPACINGS, new_spacing=SPACINGS)
def test_cubic_resampling_matches_stock(shape, new_shape, spacing, new_spacing):
    data = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    expected = resample_data_or_seg_to_shape(data, new_shape, spacing, new_spacing, force_separate_z=None)
    np.testing.assert_allclose(resample_cubic(torch.tensor(data), new_shape, spacing, new_spacing), expected, atol=1e-4)


def compute_logits(optimized, x):
    with torch.inference_mode():
        output = optimized.forward(x).float()
        return nn.functional.linear(output.movedim(1, -1), *optimized.head).movedim(-1, 1) if optimized.head else output


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, monkeypatch):
    """Makes the reduced precision bfloat16 on any CPU."""
    monkeypatch.setattr("nnunetv2_msr.ops.precision.CPU_HAS_BFLOAT16", True)
    if request.param == torch.bfloat16 and not HAS_BFLOAT16_KERNELS:
        pytest.skip("needs a CPU with bfloat16 kernels")
    return request.param


def assert_logits_match(optimized, x, expected, dtype, max_bfloat16_error):
    assert optimized.dtype == dtype
    if dtype == torch.float32:
        torch.testing.assert_close(compute_logits(optimized, x), expected, atol=2e-3, rtol=1e-3)
    else:
        assert 0 < (compute_logits(optimized, x) - expected).norm() < max_bfloat16_error * expected.norm()


@pytest.mark.parametrize("classes", [3, 20])
@pytest.mark.parametrize("kind", ["plain", "thick", "residual", "batch norm"])
def test_an_optimized_unet_gives_the_same_logits(ct, kind, classes, dtype):
    architecture = read_json(ct.preprocessed / "nnUNetPlans.json")["configurations"]["3d_fullres"]["architecture"]
    options = architecture["arch_kwargs"]
    options["features_per_stage"] = [8, 12, 16]
    if kind == "thick":
        options["kernel_sizes"][0], options["strides"][1] = [1, 3, 3], [1, 2, 2]
    elif kind == "residual":
        architecture["network_class_name"] = architecture["network_class_name"].replace("PlainConv", "ResidualEncoder")
        options["n_blocks_per_stage"] = options.pop("n_conv_per_stage")
    elif kind == "batch norm":
        options["norm_op"] = "torch.nn.BatchNorm3d"
    network, x = stock_models.random_unet(architecture, 2, classes), torch.randn(3, 2, 16, 24, 32)
    (optimized,) = create_inference_networks(
        [copy.deepcopy(network)],
        input_channels=2,
        patch_size=x.shape[2:],
        device=CPU,
        reduced_precision=dtype != torch.float32,
    )
    assert any(isinstance(part, MergedUpStage) for part in optimized.forward.modules()) == (kind != "batch norm")
    assert_logits_match(optimized, x, network(x).detach(), dtype, max_bfloat16_error=0.05)


@pytest.mark.parametrize("patch_size", [(40, 24), (3, 24, 16)])
@pytest.mark.parametrize("preset", ["msr-unet", "msr-unet-paper", "unest"])
def test_our_optimized_networks_give_the_same_logits(preset, patch_size, dtype):
    network = create_network(preset, input_channels=1, num_classes=70, patch_size=patch_size).eval()
    x = torch.randn(2, 1, *patch_size)
    (optimized,) = create_inference_networks(
        [copy.deepcopy(network)],
        input_channels=1,
        patch_size=patch_size,
        device=CPU,
        reduced_precision=dtype != torch.float32,
    )
    network.precision = "float32"
    assert_logits_match(optimized, x, network(x).detach(), dtype, max_bfloat16_error=0.1)


def test_the_trainers_that_are_not_looked_up_build_the_plans_network():
    names = [module.name for module in pkgutil.walk_packages(trainers.__path__, f"{trainers.__name__}.")]
    classes = {name: value for module in names for name, value in vars(import_module(module)).items()}
    plain = [value for name, value in classes.items() if PLAIN_TRAINERS.fullmatch(name) and isinstance(value, type)]
    assert len(plain) > 10
    assert {value.build_network_architecture for value in plain} == {nnUNetTrainer.build_network_architecture}


class CopyNetwork(nn.Module):
    """Returns its input as each of four logits, and runs out of memory above `capacity` samples."""

    def __init__(self, capacity, batch_sizes):
        super().__init__()
        self.capacity, self.record_batch_size = capacity, batch_sizes.append

    def forward(self, x):
        if len(x) > self.capacity:
            raise torch.OutOfMemoryError if len(x) > 20 else RuntimeError("GET was unable to find an engine")
        self.record_batch_size(len(x))
        return x.expand(-1, 4, -1, -1)


def run_copy_network(ct, directory, capacity, images):
    context, batch_sizes = TrainedModel(ModelDirectory(stock_models.untrained(ct, "2d", directory))).context, []
    engine = Engine(lambda: [CopyNetwork(capacity, batch_sizes)], context, mirror_axes=(0, 1), device=CPU)
    slabs = [[] for _ in images]
    jobs = [
        Job(image=image, sink_factories=[lambda *_, actual=actual: actual.append])
        for image, actual in zip(images, slabs, strict=True)
    ]
    assert list(engine.run(jobs)) == jobs
    return jobs, slabs, batch_sizes


@pytest.mark.parametrize(("capacity", "max_batch_size"), [(1000, 60), (9, 8), (3, 2), (1, 1)])
def test_small_cases_share_a_batch_that_shrinks_to_fit(ct, tmp_path, capacity, max_batch_size):
    images = [torch.randn(1, 5, 20, 30) for _ in range(3)]
    _, slabs, batch_sizes = run_copy_network(ct, tmp_path, capacity, images)
    assert (max(batch_sizes), sum(batch_sizes)) == (max_batch_size, 60)
    for image, actual in zip(images, slabs, strict=True):
        torch.testing.assert_close(torch.cat(actual)[..., 0], image[0])


def test_a_case_that_overflows_or_does_not_fit_fails_alone(ct, tmp_path):
    images = [torch.randn(1, 5, 20, 30) for _ in range(3)]
    images[1][0, 2, 3, 4] = torch.inf
    jobs, _, _ = run_copy_network(ct, tmp_path / "a", 1000, images)
    assert [type(job.error) for job in jobs] == [type(None), FloatingPointError, type(None)]
    jobs, _, _ = run_copy_network(ct, tmp_path / "b", 0, images)
    assert all(isinstance(job.error, torch.OutOfMemoryError) for job in jobs)


def test_a_mask_that_does_not_fit_moves_its_case_to_the_host_at_once(ct, tmp_path):
    context, read_count, slabs = TrainedModel(ModelDirectory(stock_models.untrained(ct, "2d", tmp_path))).context, 0, []
    engine = Engine(lambda: [CopyNetwork(1000, [])], context, mirror_axes=(), device=CPU)
    engine.sum_device, engine.batch_size = torch.device("meta"), 5

    def create_sink(_, device):
        if device != CPU:
            raise torch.OutOfMemoryError
        return slabs.append

    def create_jobs():
        nonlocal read_count
        for read_count in range(1, 100):
            yield Job(image=torch.full((1, 5, 20, 30), float(read_count)), sink_factories=[create_sink])

    job = next(engine.run(create_jobs()))
    assert (job.error, read_count, engine.batch_size) == (None, 1, 5)
    torch.testing.assert_close(torch.cat(slabs), torch.ones(5, 20, 30, 4))


def test_an_overflow_of_16_bits_is_retried_in_float32_and_the_next_case_is_not(ct, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunetv2_msr.backends.cpu.CpuBackend.select_stock_dtype", lambda *_, **__: torch.float16)
    context = TrainedModel(ModelDirectory(stock_models.untrained(ct, "2d", tmp_path))).context
    network = nn.Conv2d(1, 4, 1, bias=False).requires_grad_(False)
    network.weight.fill_(1)
    slabs, values = [[], []], [1e5, 1.0001]
    jobs = [
        Job(image=torch.full((1, 1, 20, 30), value), sink_factories=[lambda *_, own=own: own.append])
        for value, own in zip(values, slabs, strict=True)
    ]
    list(Engine(lambda: [copy.deepcopy(network)], context, mirror_axes=(), device=CPU).run(jobs))
    assert [(job.error, len(job.notes)) for job in jobs] == [(None, 1), (None, 0)]
    assert [float(own[-1].max()) for own in slabs] == [1e5, 1]


@pytest.mark.skipif(not CPU_HAS_BFLOAT16, reason="needs reduced precision")
def test_an_overflow_is_retried_in_float32(ct, tmp_path, caplog):
    directory = stock_models.untrained(ct, "3d_fullres", tmp_path)
    checkpoint = torch.load(directory / "fold_0/checkpoint_final.pth")
    for name, weight in checkpoint["network_weights"].items():
        if name.endswith("encoder.stages.0.0.convs.0.conv.weight") or name.endswith(
            "stages.0.0.convs.0.all_modules.0.weight"
        ):
            weight[0, 0, 0, 0, 0] = 3.4e38  # finite in float32 alone
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")
    mean = read_json(directory / "plans.json")["foreground_intensity_properties_per_channel"]["0"]["mean"]
    scan = {"image": np.full((80, 48, 32), mean), "spacing": (8, 6, 6), "orientation": "LPS"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding_window, "SLAB_VALUES", 1)  # so that the overflow is not in the last slab alone
        actual, expected = (
            Predictor(directory, precision=precision, check_intensities=False).predict_array(
                **scan, return_probabilities=True
            )[1]
            for precision in ("auto", "float32")
        )
    assert np.array_equal(actual, expected)
    assert "repeated in float32" in caplog.text


def test_sums_are_kept_for_one_row_of_tiles_only():
    accumulator, max_plane_count = (
        sliding_window.SlidingWindowAccumulator(torch.zeros(1, 64, 1000, 64), (32, 32, 32), 0.5, 256, CPU),
        0,
    )
    for tile in accumulator.iterate_tiles():
        accumulator.add_outputs(tile, torch.ones(()).expand(1, 256, 32, 32, 32), ((),), None, 1.0)
        max_plane_count = max(max_plane_count, sum(map(len, accumulator.slabs.values())))
        assert all(torch.allclose(slab[..., 0], torch.tensor(1.0)) for slab in accumulator.finish_tile())
        if accumulator.finished_tile_count == 45:
            break
    assert max_plane_count <= 32 + 2 * accumulator.planes_per_slab == 40
