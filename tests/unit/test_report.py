"""The parts of a benchmark's report that need no trained model."""

import io
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from datasets import Dataset, describe, read_json
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.report.comparisons import create_comparisons
from nnunetv2_msr.benchmark.report.methods import describe_budgets
from nnunetv2_msr.benchmark.results import BenchmarkResults, FoldResult, ModelResult
from nnunetv2_msr.benchmark.scoring import Scorer
from nnunetv2_msr.report.overlays import draw_overlays


@pytest.mark.parametrize(
    ("changes", "are_equal", "expected"),
    [
        ([{}, {}], True, "2 minutes on the same kind of device"),
        ([{}, {"training_minutes": 2.5}], False, "but took 2 to 2.5"),
        ([{}, {"device": "a GPU"}], False, "on different devices"),
        ([{"device": ""}] * 2, False, "device was recorded"),
        ([{}, {"budget": "3 minutes"}], False, "0: 2 minutes; 1: 3 minutes"),
        ([{"budget": "9 epochs of 4 steps", "training_minutes": minutes} for minutes in (1, 9)], True, "9 epochs"),
        ([{"budget_unit": "epochs", "training_minutes": minutes} for minutes in (1, 9)], True, "A step's cost"),
    ],
)
def test_the_report_compares_budgets_with_or_without_a_stored_unit(changes, are_equal, expected):
    record = read_json(Path(__file__).parents[1] / "stored/results_0.2.0.json")["fold"]["result"]
    models = [
        ModelResult(str(index), "", folds={0: msgspec.convert(record | change, FoldResult)})
        for index, change in enumerate(changes)
    ]
    text, actual = describe_budgets(BenchmarkResults("", {}, models, None, None, {}, []))
    assert actual == are_equal and expected in text


def test_overlays_of_rgb_images_are_in_color(tmp_path, monkeypatch):
    dataset, color = Dataset(tmp_path, "Dataset001_RGB"), (200, 0, 200)
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    for name in ("imagesTr", "labelsTr"):
        (dataset.raw / name).mkdir(parents=True)
    for index in range(5):
        image, mask = np.full((20, 30, 3), color, np.uint8), np.zeros((20, 30), np.uint8)
        image[5:10, index : index + 5], mask[5:10, index : index + 5] = 255, 1
        Image.fromarray(image).save(dataset.raw / f"imagesTr/case{index}_0000.png")
        Image.fromarray(mask).save(dataset.raw / f"labelsTr/case{index}.png")
    describe(dataset, channel_names=dict(enumerate("RGB")), labels={"background": 0, "cell": 1}, file_ending=".png")
    data, mask_directory = read_data(dataset.name, None, None), dataset.raw / "labelsTr"
    scores = Scorer(data, [0], {}, tmp_path).score_masks(mask_directory, [], data.training, list(data.training.cases))
    model = ModelResult("model", "model", cv_scores=scores, cv_mask_directory=mask_directory)
    results = BenchmarkResults(data.name, data.description, [model], data.training, None, {}, [])
    next(draw_overlays(*create_comparisons(results, ReportInputs()))).figure.savefig(buffer := io.BytesIO())
    pixels = np.array(Image.open(buffer).convert("RGB"))
    assert (np.abs(pixels - np.array(color)) <= 1).all(axis=-1).mean() > 0.1
