"""Prediction with the fused kernels: on a GPU, or else in Triton's interpreter."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stock_models
from datasets import CPU, SHORT, TINY, read_array
from nnunetv2_msr import Predictor, ops
from nnunetv2_msr.backends import BACKENDS, Backend
from nnunetv2_msr.inference import sliding_window
from nnunetv2_msr.inference.engine import Engine
from nnunetv2_msr.inference.pipeline import CaseHandler, InferencePipeline, PreprocessedCase
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel

HAS_GPU = torch.cuda.is_available()
DEVICE, META = torch.device("cuda" if HAS_GPU else "cpu"), torch.device("meta")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("forbid_fallbacks")


def create_model(dataset, directory, configuration, class_count, fold_count):
    """A U-Net of two stages, which is small enough for the interpreter."""

    def shrink(plans):
        planned = plans["configurations"][configuration]
        planned["patch_size"] = [4, 8, 8][-len(planned["patch_size"]) :]
        options = planned["architecture"]["arch_kwargs"]
        options |= {name: options[name][:2] for name in ("features_per_stage", "kernel_sizes", "strides")}
        options |= {"n_stages": 2, "n_conv_per_stage": [1, 1], "n_conv_per_stage_decoder": [1]}

    labels = {"background": 0} | {f"organ {label}": label for label in range(1, class_count)}
    return stock_models.untrained(dataset, configuration, directory, folds=fold_count, edit=shrink, labels=labels)


@pytest.mark.parametrize(
    ("configuration", "class_count", "fold_count", "mirror"),
    [("2d", 3, 2, (1,)), ("3d_fullres", 11, 1, (0, 2)), ("3d_fullres", 11, 2, False)],
)
def test_the_kernels_give_the_reference_mask(ct, tmp_path, monkeypatch, configuration, class_count, fold_count, mirror):
    monkeypatch.setattr(sliding_window, "SLAB_VALUES", 20 if HAS_GPU else 320)
    model = create_model(ct, tmp_path, configuration, class_count, fold_count)
    image = np.random.default_rng(0).normal(130, 40, (13, 47, 29) if HAS_GPU else (2, 13, 9))
    scan = {"image": image, "spacing": (8, 5, 4), "orientation": "as_stored"}
    options = {"mirror": mirror, "check_intensities": False}
    expected = Predictor(model, device=CPU, precision="float32", **options).predict_array(**scan)
    monkeypatch.setitem(BACKENDS, "cpu", Backend)  # without the rewrites for a CPU
    monkeypatch.setattr(Backend, "uses_graphs", lambda _: True)  # static batches, and weights as arguments
    if not HAS_GPU:
        monkeypatch.setattr(Backend, "get_batch_voxels", lambda _: 1024)
    with ops.use_implementation("cuda"):
        predictor = Predictor(model, device=DEVICE, precision="auto" if HAS_GPU else "float32", **options)
        masks = [predictor.predict_array(**scan) for _ in range(3 if HAS_GPU else 1)]  # eager, captured and replayed
    assert len(np.unique(expected)) > 1
    assert min(np.mean(mask == expected) for mask in masks) > 0.99


class TransferCounter(TorchDispatchMode):
    """Counts what would cross between the host and the meta device, and gives the host zeros."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors, options = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)], options or {}
        has_meta, has_host = any(x.is_meta for x in tensors), any(x.is_cpu and x.ndim for x in tensors)
        if has_meta and function is torch.ops.aten._local_scalar_dense.default:
            self.counts["wait"] += 1
            return 0.0
        if has_meta and function is torch.ops.aten.bincount.default:
            self.counts["wait"] += 1
            return torch.empty(arguments[2], dtype=torch.long, device=META)
        if has_meta and options.get("device") == CPU:
            self.counts["download"] += 1
            return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        if has_host and (has_meta or options.get("device") == META):
            self.counts["upload" if tensors[0].ndim > 2 else "table"] += 1
        return function(*arguments, **options)  # any other operator that needs the values fails


class ZeroHandler(CaseHandler):
    def load(self, case):
        shape = [2 * size for size in case]
        properties = {"shape_before_cropping": shape, "bbox_used_for_cropping": [(0, size) for size in shape]}
        return PreprocessedCase(torch.zeros(1, *case), properties | {"spacing": (4, 3, 3)})

    def save(self, case, prediction):
        return prediction.mask.shape


@pytest.mark.parametrize("is_assessed", [False, True])
@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_transfers_and_waits_do_not_depend_on_the_number_of_tiles(
    ct, tmp_path, monkeypatch, configuration, is_assessed
):
    handler = ZeroHandler()
    handler.needs_measurements = handler.exports_uncertainty = is_assessed
    monkeypatch.setattr(sliding_window, "SLAB_VALUES", 1)
    model = TrainedModel(ModelDirectory(create_model(ct, tmp_path, configuration, 3, 2)))
    engine = Engine(model.load_networks, model.context, mirror_axes=(0,), device=META)
    engine.batch_size = 8
    engine.get_networks(engine.reduced_precision)
    for shape in [(1, 8, 8), (6, 12, 16)]:
        with TransferCounter() as counter:
            results = InferencePipeline(model.context, engine).predict([shape], handler)
        assert results == [tuple(2 * size for size in shape)]
        # The downloads are the mask and its label counts. The tables are weights and positions for three axes.
        expected = Counter(upload=1, download=2, table=6, wait=2)
        if is_assessed:  # the probabilities' sums, the votes, a sample of the image, and the map with its positions
            expected += Counter(download=4, table=3)
        assert counter.counts == expected


@needs_gpu
def test_cuda_calls_that_wait_or_transfer_do_not_depend_on_the_number_of_tiles(ct, stock_model):
    predictor, image = Predictor(stock_model, device=DEVICE), read_array(ct.raw / "imagesTs/case_005_0000.nii.gz")
    counts = []
    for repeats in (2, 2, 5, 2, 5):  # the first three capture the graph and fill the caches
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            predictor.predict_array(np.tile(image, [repeats] * 3), spacing=(7, 5, 6.5), orientation="LPS")
        names = ("Synchronize", "HtoD", "DtoH")
        counts.append({event.key: event.count for event in profiler.key_averages() if any(map(event.key.count, names))})
    assert counts[-1] == counts[-2]
    assert any("DtoH" in name for name in counts[-1])


@needs_gpu
@pytest.mark.parametrize(("name", "configuration"), [("MSRUNet", "2d"), ("UNesT", "3d_fullres"), ("SegResNet", "2d")])
def test_our_networks_agree_with_the_cpu_across_folds(ct, name, configuration):
    plans = ct.plans(SHORT, *[TINY] * (name != "SegResNet"), {"recipe": {"iterations": 30}})
    for fold in range(2):
        ct.trainer(name, configuration, plans, fold=fold, device=DEVICE).run_training()
    scan = {"image": read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), "spacing": (7, 5, 6.5), "orientation": "LPS"}
    predictors = [
        Predictor(ct.get_model_directory(name, plans, configuration), device=device) for device in (CPU, DEVICE)
    ]
    expected, *results = (
        predictor.predict_array(**scan, return_probabilities=True)[1] for predictor in (*predictors, predictors[1])
    )
    assert max(np.abs(probabilities - expected).max() for probabilities in results) < 0.05


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"sums_on_device": False}, {"precision": "float32"}])
def test_the_predictor_agrees_with_the_cpu(ct, stock_model, options):
    scan = {"image": read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), "spacing": (7, 5, 6.5), "orientation": "LPS"}
    expected = Predictor(stock_model, device="cpu", precision="float32").predict_array(
        **scan, return_probabilities=True
    )
    mask, probabilities = Predictor(stock_model, device=DEVICE, **options).predict_array(
        **scan, return_probabilities=True
    )
    assert np.mean(mask == expected[0]) > 0.999
    assert np.abs(probabilities - expected[1]).max() < 0.05


@needs_gpu
def test_the_predictor_fits_its_batch_into_a_small_gpu(ct, stock_model):
    scan = {"image": np.tile(read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), (3, 3, 3)), "spacing": (8, 6, 6)}
    expected = Predictor(stock_model, device=DEVICE).predict_array(**scan, orientation="LPS")
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(DEVICE).total_memory)
    try:
        assert (
            np.mean(Predictor(stock_model, device=DEVICE).predict_array(**scan, orientation="LPS") == expected) > 0.999
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
