"""The folds by patient that the trainers and `nnUNetv2_msr split` create and check."""

import json
import shutil
from pathlib import Path

import pytest
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.utilities.crossval_split import generate_crossval_split

from datasets import SHORT, Dataset, get_groups, read_json
from nnunetv2_msr import UserError
from nnunetv2_msr.cli import main


@pytest.fixture
def create_dataset(ct, tmp_path, monkeypatch):
    """The CT set's preprocessed cases under new names, without raw data, as on a cluster."""

    def create(sources):
        dataset = Dataset(tmp_path, ct.name)
        for name in ("raw", "preprocessed"):
            monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
        for directory in ("nnUNetPlans_2d", "gt_segmentations"):
            (dataset.preprocessed / directory).mkdir(parents=True)
            for case, index in sources.items():
                for file in (ct.preprocessed / directory).glob(f"case_00{index}*"):
                    shutil.copy(file, dataset.preprocessed / directory / (case + file.name[8:]))
        for name in ("nnUNetPlans.json", "dataset.json", "dataset_fingerprint.json"):
            shutil.copy(ct.preprocessed / name, dataset.preprocessed)
        dataset.plans(SHORT, name="nnUNetPlans")
        return dataset

    return create


def read_split(dataset, fold=0, plans="nnUNetPlans"):
    return dataset.trainer("UNetControl", "2d", plans, fold).do_split()


def test_a_trainer_writes_folds_by_patient_and_keeps_copies_together(create_dataset):
    sources = {f"patient{index}_frame1": index for index in range(5)} | {"patient0_frame2": 0, "anonymous": 1}
    dataset = create_dataset(sources)
    read_split(dataset)
    folds = read_json(dataset.preprocessed / "splits_final.json")
    assert {frozenset(fold["val"]) for fold in folds} == get_groups(sources)


def test_folds_that_leak_are_rejected_until_they_are_regrouped(create_dataset):
    sources = {f"case{index}": index for index in range(5)} | {"rescan": 1}
    dataset = create_dataset(sources)
    by_case = json.dumps(generate_crossval_split(sorted(sources)))
    (dataset.preprocessed / "splits_final.json").write_text(by_case)
    with pytest.raises(UserError, match=f"copies of one scan. Run `nnUNetv2_msr split -d {dataset.name}`"):
        dataset.trainer("UNetControl", "2d").run_training()
    assert main(["split", "-d", dataset.name, "--patient", ".+"]) == 0
    assert {frozenset(read_split(dataset, fold)[1]) for fold in range(5)} == get_groups(sources)
    assert (dataset.preprocessed / "splits_final_backup1.json").read_text() == by_case


def test_cases_can_be_declared_independent_and_a_started_model_keeps_its_folds(create_dataset):
    dataset = create_dataset({f"p{index // 3}_{index}": index for index in range(5)})
    splits_file = dataset.preprocessed / "splits_final.json"
    with pytest.raises(UserError, match=r"5 training cases of 2 patients .* --patient '\.\+'"):
        read_split(dataset)
    assert main(["split", "-d", "1", "--patient", ".+"]) == 0
    folds = read_json(splits_file)
    dataset.trainer("UNetControl", "2d").run_training()

    (dataset.preprocessed / "patients.json").unlink()
    with pytest.raises(UserError, match="which are of one patient"):
        read_split(dataset, plans=dataset.plans())
    resumed = dataset.trainer("UNetControl", "2d", resume=True)
    maybe_load_checkpoint(resumed, True, False)
    assert "validation Dice is too high" in Path(resumed.log_file).read_text(encoding="utf-8")
    assert read_split(dataset, 1)[1] == folds[1]["val"]
    splits_file.unlink()
    assert read_split(dataset, 2)[1] == folds[2]["val"]


def test_split_updates_both_files_and_keeps_folds_that_do_not_leak(ct, tmp_path, monkeypatch):
    dataset = Dataset(tmp_path, ct.name)
    shutil.copytree(ct.raw, dataset.raw)
    dataset.preprocessed.mkdir(parents=True)
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    shutil.copy(dataset.raw / "imagesTs/case_005_0000.nii.gz", dataset.raw / "imagesTr/case_001_later_0000.nii.gz")
    files = [directory / "splits_final.json" for directory in (dataset.raw, dataset.preprocessed)]
    own_folds = [{"train": ["case_000", "case_001"], "val": ["case_001_later"]}]
    for file in files:
        file.write_text(json.dumps(own_folds))
    assert main(["split", "-d", "1", "--patient", ".+"]) == main(["split", "-d", "1"]) == 0
    assert [read_json(file) for file in files] == [own_folds] * 2
    assert main(["split", "-d", "1", "--patient", r"case_\d+"]) == 0
    assert read_json(files[0]) == read_json(files[1])
    assert ["case_001", "case_001_later"] in [fold["val"] for fold in read_json(files[0])]
