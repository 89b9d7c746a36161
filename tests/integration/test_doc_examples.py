"""Runs the examples of the docs. Those for weights and clusters run in the tests of those features."""

import re
import shutil
from contextlib import chdir

import numpy as np
import pytest

from datasets import read_array, read_csv
from doc_examples import read_examples, run_examples
from nnunetv2_msr.phantoms import write_dataset


@pytest.fixture
def working_directory(tmp_path, monkeypatch, in_process_jobs):
    directory = tmp_path / "mes études"
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(directory / name))
    return directory


def extract_words(line):
    """Drop the numbers of `line`, and the intervals in parentheses, which need scores that differ."""
    return " ".join(re.findall(r"[A-Za-z]+", re.sub(r"\(\d.*?\)", "", line)))


def find_missing_lines(expected_blocks, output):
    """Return the lines of `expected_blocks` that `output` lacks, apart from their numbers. "..." matches any text."""
    output_words = "\n".join(map(extract_words, output.splitlines()))
    return [
        line
        for line in "".join(expected_blocks).splitlines()
        if not re.search(f"^{'.*'.join(map(extract_words, line.split('...')))}$", output_words, re.MULTILINE)
    ]


def test_tutorial_and_prediction_examples(working_directory, ct):
    shutil.copytree(ct.raw / "imagesTs", working_directory / "new_scans")
    with chdir(working_directory):
        exec(*read_examples("tutorial.md", "python"), {})
    *prediction_examples, importing_example = read_examples("prediction.md")
    output = run_examples(
        [*read_examples("tutorial.md"), *read_examples("install.md"), *prediction_examples], working_directory
    )
    assert find_missing_lines(read_examples("tutorial.md", "text"), output) == []
    assert len(read_csv(working_directory / "comparison/tables/cv_ranking.csv")) == 3
    assert (working_directory / "masks/overlays/case_005.png").exists()
    shutil.copytree(working_directory / "new_scans", working_directory / "recipient/new_scans")
    shutil.copy(working_directory / "model.zip", working_directory / "recipient")
    run_examples([importing_example], working_directory / "recipient", nnUNet_raw="", nnUNet_preprocessed="")
    assert np.array_equal(
        *(
            read_array(directory / "masks/case_005.nii.gz")
            for directory in (working_directory, working_directory / "recipient")
        )
    )


def test_readme_and_training_examples(working_directory, ct, results):
    shutil.copytree(ct.raw, working_directory / "raw" / ct.name)
    shutil.copytree(ct.raw / "imagesTs", working_directory / "new_scans")
    lines = "".join([*read_examples("README.md"), *read_examples("training.md")]).splitlines(keepends=True)
    run_examples(dict.fromkeys(lines), working_directory)  # both pages start with the same commands
    assert (working_directory / "masks/case_005.nii.gz").exists()
    assert len(list(results.glob("*/*/fold_0/validation/summary.json"))) == 3


def test_benchmarking_and_evaluation_examples(working_directory):
    write_dataset(working_directory / "Task04_Hippocampus", training=7, test=0, shape=(16, 24, 32))
    write_dataset(working_directory, training=0, test=2, shape=(16, 24, 32))
    shutil.copytree(working_directory / "labelsTs", working_directory / "masks")
    run_examples([*read_examples("benchmarking.md"), *read_examples("evaluation.md")], working_directory)
    assert len(read_csv(working_directory / "comparison/tables/test_ranking.csv")) == 5
    assert [row["nsd_tolerance_mm"] for row in read_csv(working_directory / "scores/metrics.csv")] == [
        "5",
        "2",
        "2",
    ] * 2


def test_python_prediction_example(ct, stock_model, tmp_path):
    namespace = {"model_folder": stock_model, "scans": ct.raw / "imagesTs", "masks": tmp_path / "masks"}
    namespace["scan_file"] = namespace["scans"] / "case_005_0000.nii.gz"
    exec(read_examples("prediction.md", "python")[0], namespace)
    assert namespace["failed"] == []
    assert np.array_equal(namespace["mask"], read_array(tmp_path / "masks/case_005.nii.gz"))
