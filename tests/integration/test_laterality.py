"""Mirror axes follow from the positions of the labels, whatever their names."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from benchmark_models import claim_model
from datasets import CPU, read_array, read_json
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.jobs import training
from nnunetv2_msr.benchmark.jobs.definitions import TrainingJob
from nnunetv2_msr.benchmark.stock_trainers import create_stock_trainer
from nnunetv2_msr.benchmark.variants import Variant
from nnunetv2_msr.model.checkpoints import mmap_checkpoint
from nnunetv2_msr.planning.laterality import compute_augmentation_limits, sample_case_files
from nnunetv2_msr.planning.model_plans import choose_augmentation_limits
from nnunetv2_msr.training.trainers import nnUNetTrainerUNetControl

UNNAMED = {"background": 0, "label_1": 1, "label_2": 2, "label_3": 3}
GRID = np.moveaxis(np.indices((12, 24, 48)), 0, -1)


def draw_spheres(spheres):
    """A sphere is a label, a radius, and a center as z, y, x. The mask's center is at 5.5, 11.5, 23.5."""
    mask = np.zeros(GRID.shape[:3], np.int16)
    for label, radius, *center in spheres:
        mask[np.linalg.norm(GRID - center, axis=-1) < radius] = label
    return mask


@pytest.fixture
def choose_axes(ct, tmp_path, monkeypatch):
    """The mirror axes for masks that nnU-Net's preprocessor has sampled."""

    def choose(masks, reader="SimpleITKIO_LPS", labels=UNNAMED, transpose=(0, 1, 2), configuration="3d_fullres"):
        plans = read_json(ct.preprocessed / "nnUNetPlans.json")
        plans |= {"image_reader_writer": reader, "transpose_forward": list(transpose)}
        for content in plans["configurations"].values():
            content["spacing"] = [1.0] * len(content["spacing"])
        description = {"labels": labels, "regions_class_order": [1, 2, 3]}
        manager, directory = PlansManager(plans), tmp_path / ct.name / f"nnUNetPlans_{configuration}"
        directory.mkdir(parents=True)
        for index, mask in enumerate(masks):
            *_, properties = DefaultPreprocessor(verbose=False).run_case_npy(
                np.ones((1, *mask.shape)),
                mask[None],
                {"spacing": [1.0] * 3},
                manager,
                manager.get_configuration(configuration),
                description,
            )
            (directory / f"{index:03}.pkl").write_bytes(pickle.dumps(properties))
        monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
        return choose_augmentation_limits(plans, configuration, description)["mirror_axes"]

    return choose


# The spheres of case i, of ten.
LAYOUTS = {
    "pair": (lambda i: [(1, 4, 6, 12, 12), (2, 4, 6, 12, 35)], [0, 1]),
    "pair in a moving field of view": (lambda i: [(1, 4, 6, 12, 4 + 3 * i), (2, 4, 6, 12, 14 + 3 * i)], [0, 1]),
    "pair in few cases": (lambda i: [(1, 4, 6, 12, 12), (2, 4, 6, 12, 35)] * (i < 2), [0, 1]),
    "one side in each case": (lambda i: [(1 + i % 2, 4, 6, 12, 12 + 23 * (i % 2))], [0, 1]),
    "unlabeled contralateral structure": (lambda i: [(1, 4, 6, 12, 12)], [0, 1]),
    "pair across the header's axis": (lambda i: [(1, 4, 6, 6, 23), (2, 4, 6, 17, 23)], [0, 2]),
    "one label for both sides": (lambda i: [(1, 4, 6, 12, 12), (1, 4, 6, 12, 35)], [0, 1, 2]),
    "lesion on either side": (lambda i: [(1, 3, 6, 12, 5 + 4 * i)], [0, 1, 2]),
    "nested on the midline": (lambda i: [(1, 6, 6, 6, 23), (2, 3, 6, 6, 23)], [0, 1, 2]),
    "no foreground": (lambda i: [], [0, 1, 2]),
}


@pytest.mark.parametrize(("layout", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_mirror_axes_follow_the_label_positions(choose_axes, layout, expected):
    assert choose_axes([draw_spheres(layout(index)) for index in range(10)]) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"transpose": (2, 0, 1)}, [1, 2]),
        ({"reader": "NaturalImage2DIO", "configuration": "2d"}, [0]),
        ({"labels": {"background": 0, "both": [1, 2], "a": 1, "b": 2, "ignore": 3}}, [0, 1]),
    ],
)
def test_a_pair_is_found_when_transposed_unoriented_or_in_regions(choose_axes, options, expected):
    assert choose_axes([draw_spheres(LAYOUTS["pair"][0](0))] * 4, **options) == expected


@pytest.mark.parametrize(("name", "expected"), [("acdc", [0, 1, 2]), ("hippocampus", [0, 1, 2]), ("openkbp", [0, 1])])
def test_only_real_lateralized_labels_limit_mirroring(choose_axes, shared, name, expected):
    files = sorted((shared / "data" / name / "labelsTr").iterdir())[::7]
    masks = [read_array(file)[:, ::2, ::2].astype(np.int16) for file in files]
    assert choose_axes(masks, labels=UNNAMED | {"label_4": 4, "label_5": 5}) == expected


@pytest.mark.parametrize("names", [("lkid", "rkid"), ("LUL", "RUL"), ("Niere_li", "Niere_re")])
def test_abbreviated_lateralized_names_limit_mirroring(names):
    plans = {"image_reader_writer": "SimpleITKIO_RAS", "transpose_forward": [0, 1, 2]}
    assert compute_augmentation_limits(names, plans, 3)["mirror_axes"] == [0, 1]
    assert compute_augmentation_limits(names[:1], plans, 3)["mirror_axes"] == [0, 1, 2]


def test_a_large_set_is_sampled_evenly(tmp_path):
    for index in range(640):
        (tmp_path / f"{index:03}.pkl").touch()
    assert [int(file.stem) for file in sample_case_files(tmp_path, 118)] == list(range(0, 640, 20))


@pytest.mark.parametrize(("configuration", "expected"), [("2d", (0,)), ("3d_fullres", (0, 1))])
def test_a_trainer_does_not_mirror_unnamed_kidneys(ct, configuration, expected):
    plans, description = (read_json(ct.preprocessed / f"{name}.json") for name in ("nnUNetPlans", "dataset"))
    recipe = nnUNetTrainerUNetControl(plans, configuration, 0, description | {"labels": UNNAMED}, CPU).recipe
    assert (recipe.mirror_axes, recipe.max_rotation_degrees) == (expected, 30)


def test_a_benchmark_gives_a_stock_trainer_the_same_mirror_axes(ct, tmp_path, monkeypatch, request):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    variant = Variant("nnUNetTrainer", "2d", ct.plans(), {"batch_size": 2, "recipe": {"epochs": 1, "iterations": 1}})
    model = claim_model(variant, read_data(ct.name, None, None), [0], "cpu")
    header = ("stock", str(tmp_path / "job"), str(tmp_path / "result.json"), model.key, "cpu")
    job = TrainingJob(*header, variant.trainer, "2d", model.plans, model.recipe, 0, ["case_000"], ["case_001"], False)
    assert training.run_training(job)["mirror_axes"] == [0]
    saved = mmap_checkpoint(model.directory.get_fold(0).get_checkpoint_file())["inference_allowed_mirroring_axes"]
    assert saved == ct.trainer("UNetControl", "2d").recipe.mirror_axes

    for name, expected in (("", (0,)), ("NoMirroring", None)):
        stock = ct.trainer(name, "2d")
        arguments = stock.my_init_kwargs | {"plans": model.plans | {"continue_training": False}}
        trainer = create_stock_trainer(type(stock), model.recipe, **arguments)
        rotation, _, _, axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        assert (axes, rotation) == (expected, pytest.approx((-math.pi / 6, math.pi / 6)))
