import json
import math
import shutil

import pytest
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments

from datasets import Dataset, read_json, run_in_process
from nnunetv2_msr import UserError
from nnunetv2_msr.planning.task import ModelScale, PlanningTask


@pytest.fixture(scope="module")
def abdomen(ct):
    """The small data set with the fingerprint of 300 large scans, which is all that planning reads."""
    dataset = Dataset(ct.root, "Dataset010_Abdomen")
    shutil.copytree(ct.raw, dataset.raw)
    (dataset.raw / "dataset.json").write_text(json.dumps(read_json(ct.raw / "dataset.json") | {"numTraining": 300}))
    fingerprint = read_json(ct.preprocessed / "dataset_fingerprint.json")
    fingerprint |= {"spacings": [[2.5, 0.8, 0.8]] * 5, "shapes_after_crop": [[120, 400, 400]] * 5}
    dataset.preprocessed.mkdir()
    (dataset.preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    return dataset


def plan_configurations(dataset, name, gigabytes):
    plans_name = plan_experiments([dataset.id], f"nnUNetPlanner{name}", gigabytes)
    return read_json(dataset.preprocessed / f"{plans_name}.json")["configurations"]


@pytest.mark.parametrize(("name", "family"), [("MSRUNet", "msr-unet"), ("UNesT", "unest")])
def test_the_plans_fill_the_memory_target_and_stay_within_it(abdomen, name, family):
    small, large = plan_configurations(abdomen, name, 2), plan_configurations(abdomen, name, 24)
    assert {"3d_lowres", "3d_cascade_fullres"} < small.keys()
    for target, size, configurations in ((2, "small", small), (24, "large", large)):
        for configuration in (configurations["2d"], configurations["3d_fullres"]):
            assert configuration["architecture"]["arch_kwargs"]["size"] == size
            scale = ModelScale(size, tuple(configuration["patch_size"]), configuration["batch_size"])
            cost = PlanningTask(family, family, configuration, 1, 4).measure_cost(scale, {})
            assert 0.8 * target < cost.estimate_gpu_gib(scale.batch_size) <= target
    assert math.prod(small["3d_fullres"]["patch_size"]) < math.prod(large["3d_fullres"]["patch_size"])


def test_too_small_a_memory_target_suggests_a_sufficient_one(ct):
    with pytest.raises(UserError, match=r"-gpu_memory_target 0\.6"):
        plan_configurations(ct, "UNesT", 0.1)
    assert plan_configurations(ct, "UNesT", 0.6)["2d"]["batch_size"] >= 2


def test_planning_preserves_stock_data_and_other_trainers_are_rejected(ct):
    def get_stock_mtimes():
        return {path: path.stat().st_mtime_ns for path in ct.preprocessed.glob("nnUNetPlans*/*")}

    before = get_stock_mtimes()
    run_in_process(
        "nnUNetv2_plan_and_preprocess", "-d", ct.id, "-pl", "nnUNetPlannerUNesT", "-c", "3d_fullres", "-np", 1
    )
    with pytest.raises(UserError, match="belongs to another planner"):
        plan_experiments([ct.id], "nnUNetPlannerUNesT", overwrite_plans_name="nnUNetPlans")
    assert before
    assert get_stock_mtimes() == before

    for name in ("UNesT", "UNesT_paper"):
        assert ct.trainer(name, "3d_fullres", "nnUNetUNesTPlans").model_settings.family == "unest"
    for name in ("", "MSRUNet", "UNetControl"):
        with pytest.raises(UserError, match="-tr nnUNetTrainerUNesT"):
            ct.trainer(name, "3d_fullres", "nnUNetUNesTPlans").initialize()
