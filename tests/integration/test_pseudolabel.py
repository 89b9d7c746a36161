import re
import shutil

import numpy as np
import pytest

from datasets import SHORT, Dataset, read_array, read_csv, read_json, store_as, write_scan
from doc_examples import read_examples, run_examples
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.cli import main
from nnunetv2_msr.phantoms import SPACING_MM, phantom


def test_too_few_patients_are_rejected_before_predicting(ct, stock_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    write_scan(phantom(np.random.default_rng(1), (16, 24, 30))[0], tmp_path / "scans/new.nii.gz", SPACING_MM)
    assert main(["pseudolabel", "-i", str(tmp_path / "scans"), "-m", str(stock_model), "-d", "100"]) == 1
    assert "five patients" in capsys.readouterr().err
    assert not (tmp_path / "raw").exists()


@pytest.mark.parametrize("has_preprocessed", [True, False])
def test_labelled_cases_are_excluded_without_raw_data(ct, stock_model, tmp_path, monkeypatch, capsys, has_preprocessed):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    if not has_preprocessed:
        monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    rng, scans = np.random.default_rng(1), tmp_path / "scans"
    expected = [f"new{index}.nii.gz" for index in range(5)]
    for name in expected + ["case_001_later.nii.gz"] * has_preprocessed:
        write_scan(phantom(rng, (16, 24, 30))[0], scans / name, SPACING_MM)
    store_as(ct.raw / "imagesTr/case_002_0000.nii.gz", "SAR", scans / "renamed.mha")
    command = ["pseudolabel", "-i", str(scans), "-m", str(stock_model), "-d", "100", "--orientation", "LPS"]
    assert main(command) == 1
    cause = "renamed has the shape and spacing" if has_preprocessed else "nor in nnUNet_preprocessed"
    assert re.search(f"{cause}.*--assume_new", capsys.readouterr().err)
    assert not (tmp_path / "raw").exists()
    (scans / "renamed.mha").unlink()
    store_as(scans / expected[0], "SAR")
    assert main(command if has_preprocessed else [*command, "--assume_new"]) == 0
    assert sorted(file.name for file in tmp_path.glob("raw/Dataset100_*/labelsTr/*")) == expected
    skipped = [row["path"] for file in tmp_path.glob("raw/*/skipped.csv") for row in read_csv(file)]
    assert skipped == [str(scans / "case_001_later.nii.gz")] * has_preprocessed


def test_the_how_to_runs_and_no_validation_case_reaches_it(ct, results, tmp_path, monkeypatch):
    dataset = Dataset(tmp_path, ct.name)
    for name in ("raw", "preprocessed"):
        shutil.copytree(getattr(ct, name), getattr(dataset, name))
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    dataset.plans(SHORT, name="nnUNetPlans")
    rng, scans = np.random.default_rng(1), tmp_path / "unlabelled"
    for index in range(5):
        write_scan(phantom(rng, (16, 24, 32))[0], scans / f"new {index}.nii.gz", SPACING_MM)
    for index in range(5):  # renamed and reoriented copies of every labelled case
        store_as(dataset.raw / f"imagesTr/case_00{index}_0000.nii.gz", "RAS", scans / f"copy{index}.mha")
    shutil.copy(dataset.raw / "imagesTs/case_005_0000.nii.gz", scans / "test case.nii.gz")
    write_scan(phantom(rng, (16, 24, 32))[0], scans / "case_001_later.nii.gz", SPACING_MM)
    (scans / "damaged.nii.gz").write_text("?")

    assert "Loaded 100.0%" in run_examples(read_examples("weights.md")[-1:], tmp_path)

    dataset_directory = tmp_path / "raw/Dataset100_CTModelLabelled"
    assert sorted(file.name for file in (dataset_directory / "labelsTr").iterdir()) == [
        f"new {index}.nii.gz" for index in range(5)
    ]
    description = read_json(dataset_directory / "dataset.json")
    assert description["description"].startswith("Model-labelled")
    assert description["teachers_cases"] == {ct.name: read_json(dataset.preprocessed / "splits_final.json")[0]["train"]}
    image, options = read_array(scans / "new 0.nii.gz"), {"orientation": "LPS", "return_probabilities": True}
    teachers = [Predictor(directory) for directory in results.glob("Dataset001_*/nnUNetTrainerMSRUNet__*")]
    probabilities = [teacher.predict_array(image, spacing=SPACING_MM[::-1], **options)[1] for teacher in teachers]
    assert (read_array(dataset_directory / "labelsTr/new 0.nii.gz") == sum(probabilities).argmax(0)).mean() > 0.99

    with pytest.raises(UserError, match="through its teachers"):
        dataset.trainer("UNesT", "3d_fullres", fold=1).initialize()
