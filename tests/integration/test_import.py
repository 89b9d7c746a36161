"""`nnUNetv2_msr import`, on generated directories in the layouts that data sets really have."""

import json

import nibabel
import numpy as np
import pytest
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.utilities.crossval_split import generate_crossval_split
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from PIL import Image

import dicoms
from datasets import read_array, read_json, run_in_process, store_as, write_scan
from nnunetv2_msr.cli import main

SHAPE, SPACING = (4, 6, 8), (6, 6, 8)


def create_image(seed=0):
    return np.random.default_rng(seed).integers(-900, 900, SHAPE).astype(np.int16)


def create_mask(values):
    return np.resize(np.array([0, *values], np.uint8), SHAPE)


@pytest.fixture
def run_import(tmp_path, monkeypatch, capsys):
    """Imports tmp_path/in. Returns the new directory, or the message if that is to fail."""
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))

    def run_command(*flags, succeeds=True):
        code = main(["import", str(tmp_path / "in"), "-d", "7", *map(str, flags)])
        message = capsys.readouterr().err
        assert (code == 0) == succeeds, message
        assert succeeds or not any(tmp_path.glob("raw/*"))
        return next(tmp_path.glob("raw/*")) if succeeds else message

    return run_command


def list_stems(directory):
    return sorted(file.name.split(".")[0] for file in directory.iterdir())


def assert_no_patient_is_split(raw, patient):
    folds = read_json(raw / "splits_final.json")
    test = {patient(name) for name in list_stems(raw / "labelsTs")} if (raw / "labelsTs").exists() else set()
    assert sorted(case for fold in folds for case in fold["val"]) == list_stems(raw / "labelsTr")
    for fold in folds:
        train, val = ({patient(case) for case in fold[part]} for part in ("train", "val"))
        assert not (train & val or train & test or val & test)


def test_a_decathlon_directory_with_channels_and_gaps_in_its_labels(tmp_path, run_import):
    for index in range(8):
        (tmp_path / "in/imagesTr").mkdir(parents=True, exist_ok=True)
        both = nibabel.Nifti1Image(np.stack([create_image(index), create_image(index) / 4]).T, np.diag([-6, -6, 8, 1]))
        both.to_filename(tmp_path / f"in/imagesTr/prostate_{index}.nii.gz")
        write_scan(create_mask([2, 7]), tmp_path / f"in/labelsTr/prostate_{index}.nii.gz", SPACING)
    (tmp_path / "in/imagesTr/._prostate_0.nii.gz").write_text("from macOS")
    description = {
        "name": "Pro state",
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "background", "7": "TZ", "2": "PZ"},
    }
    (tmp_path / "in/dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    raw = run_import("--test", 2)
    assert raw.name == "Dataset007_Prostate"
    assert read_json(raw / "dataset.json")["labels"] == {"background": 0, "PZ": 1, "TZ": 2}
    assert len(list_stems(raw / "imagesTs")) == 4
    case = list_stems(raw / "labelsTr")[0]
    assert np.array_equal(read_array(raw / f"imagesTr/{case}_0001.nii.gz"), create_image(int(case[-1])) / 4)
    assert np.array_equal(read_array(raw / f"labelsTr/{case}.nii.gz"), create_mask([1, 2]))
    assert read_json(raw / "splits_final.json") == generate_crossval_split(list_stems(raw / "labelsTr"))
    run_in_process("nnUNetv2_extract_fingerprint", "-d", 7, "--verify_dataset_integrity", "-np", 1)
    assert main(["import", str(tmp_path / "in"), "-d", "7"]) == 1


@pytest.mark.parametrize(
    ("scan", "labels"),
    [
        ("images/c{}.nrrd", "masks/c{}.mha"),
        ("img/img000{}.nii", "label/label000{}.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("p{}/ct.nii.gz", "p{}/ct_seg.nii.gz"),
    ],
)
def test_cases_are_paired_in_any_usual_layout(tmp_path, run_import, scan, labels):
    for index in range(5):
        write_scan(create_image(index), tmp_path / "in" / scan.format(index), SPACING)
        write_scan(create_mask([index + 10]), tmp_path / "in" / labels.format(index), SPACING)
    store_as(tmp_path / "in" / labels.format(2), "SAR")
    assert "--channels" in run_import(succeeds=False)
    raw = run_import("--channels", "CT")
    for index, case in enumerate(list_stems(raw / "labelsTr")):
        assert np.array_equal(read_array(raw / f"imagesTr/{case}_0000.nii.gz"), create_image(index))
        assert np.array_equal(read_array(raw / f"labelsTr/{case}.nii.gz"), create_mask([index + 1]))


def test_every_problem_is_listed_before_anything_is_written(tmp_path, run_import):
    for seed, name in enumerate(("a", "b", "c", "d", "e", "unpaired", "moved", "unnamed", "blurred", "cut", "nan")):
        write_scan(create_image(seed) * (np.nan if name == "nan" else 1), tmp_path / f"in/images/{name}.nrrd", SPACING)
        labels = {"unnamed": create_mask([1, 9]), "blurred": create_mask([1]) / 2}.get(name, create_mask([1]))
        write_scan(
            labels,
            tmp_path / f"in/labels/{name.replace('unpaired', 'stray')}.nrrd",
            (6, 6, 9 if name == "moved" else 8),
        )
    (tmp_path / "in/images/cut.nrrd").write_bytes(b"NRRD0004")
    message = run_import("--channels", "CT", "--label_names", "1=liver", succeeds=False)
    assert "7 problems" in message
    for problem in (
        "unpaired.nrrd has no",
        "stray.nrrd belong to no",
        "moved.nrrd is not on",
        "[9]",
        "blurred",
        "cut.nrrd",
        "NaN",
    ):
        assert problem in message


@pytest.mark.parametrize("flags", [(), ("--patient", r"sub-(\d+)")])
def test_patients_stay_together(tmp_path, run_import, flags):
    for seed, case in enumerate(f"sub-{patient:02}_ses-{session}" for patient in range(9) for session in range(2)):
        write_scan(create_image(seed), tmp_path / f"in/images/{case}.nii", SPACING)
        write_scan(create_mask([1]), tmp_path / f"in/labels/{case}.nii", SPACING)
    assert "does not match" in run_import("--channels", "T1", "--patient", "ses-1", succeeds=False)
    assert_no_patient_is_split(run_import("--channels", "T1", "--test", 0.3, *flags), lambda case: case[:6])


def test_many_frames_behind_a_site_stay_together(tmp_path, run_import):
    for seed, (patient, frame) in enumerate(np.ndindex(7, 11)):
        case = f"site{patient % 2}_p{patient:03}_{frame:02}"
        write_scan(create_image(seed), tmp_path / f"in/images/{case}.nii", SPACING)
        write_scan(create_mask([1]), tmp_path / f"in/labels/{case}.nii", SPACING)
    assert_no_patient_is_split(run_import("--channels", "CT", "--test", 2), lambda case: case[:10])


@pytest.mark.parametrize("flags", [(), ("--patient", ".+")])
def test_copies_of_a_scan_stay_together(tmp_path, run_import, flags):
    for index in range(14):
        file = tmp_path / f"in/images/c{index}.{'mha' if index < 7 else 'nii.gz'}"
        write_scan(create_image(index % 7).astype(np.int16 if index < 7 else np.float32), file, SPACING)
        store_as(file, "LPS" if index < 7 else "SAR")
        write_scan(create_mask([1 + index // 7]), tmp_path / f"in/labels/c{index}.nii", SPACING)
    assert_no_patient_is_split(run_import("--channels", "CT", "--test", 2, *flags), lambda case: int(case[1:]) % 7)


def test_a_given_test_case_that_copies_a_training_case_is_rejected(tmp_path, run_import):
    for index in range(6):
        part = "Tr" if index < 5 else "Ts"
        write_scan(create_image(index % 5), tmp_path / f"in/images{part}/c{index}.nii", SPACING)
        write_scan(create_mask([1]), tmp_path / f"in/labels{part}/c{index}.nii", SPACING)
    assert "test case c5 and the training case c0" in run_import("--channels", "CT", succeeds=False)


def test_dicom_in_several_orientations_and_with_a_tilted_gantry(tmp_path, run_import):
    for index in range(4):
        write_scan(create_image(index), tmp_path / f"in/images/c{index}.nii", SPACING)
        write_scan(create_mask([1]), tmp_path / f"in/labels/c{index}.nii", SPACING)
    for directory in ("images", "labels"):
        store_as(tmp_path / f"in/{directory}/c0.nii", "RAS")
    dicoms.write_series(create_image(4), tmp_path / "in/images/c4", tilt=2)
    write_scan(create_mask([1]), tmp_path / "in/labels/c4.nii", SPACING)
    assert "--trust_arrays" in run_import("--channels", "CT", succeeds=False)
    raw = run_import("--channels", "CT", "--trust_arrays")
    reader = determine_reader_writer_from_dataset_json(read_json(raw / "dataset.json"))()
    for file in (raw / "imagesTr").iterdir():
        voxels = reader.read_images([str(file)])[0][0]
        if file.name.startswith("c4"):  # on the regular grid, where each slice is shifted by a third of a row
            row_count = create_image(4).shape[1]
            voxels = [plane[round(z / 3) :][:row_count] for z, plane in enumerate(voxels)]
        assert np.array_equal(voxels, create_image(int(file.name[1])))


def test_raster_images_with_masks_of_0_and_255(tmp_path, run_import):
    for index in reversed(range(5)):
        colors = np.moveaxis(create_image(index)[:3].astype(np.uint8), 0, -1)
        for directory, array in (("images", colors), ("masks", create_mask([255])[0])):
            (tmp_path / "in" / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(tmp_path / f"in/{directory}/{index}.png")
    raw = run_import("--channels", "R", "G", "B", "--label_names", "255=polyp")
    assert np.array_equal(Image.open(raw / "labelsTr/0.png"), create_mask([1])[0])
    assert np.array_equal(Image.open(raw / "imagesTr/0_0002.png"), colors[..., 2])


def test_acdc(tmp_path, run_import):
    for number in (*range(1, 7), 101):
        directory = tmp_path / f"in/database/{'testing' if number > 100 else 'training'}/patient{number:03}"
        directory.mkdir(parents=True)
        (directory / "Info.cfg").write_text("ED: 1\nES: 12\n")
        arrays = {"4d": np.stack([create_image()] * 3)}
        arrays |= {
            f"frame{frame:02}{end}": a
            for frame in (1, 12)
            for end, a in (("", create_image(number + 200 * frame)), ("_gt", create_mask([1, 2, 3])))
        }
        for name, array in arrays.items():
            scan = nibabel.Nifti1Image(array.T, np.diag([-1.5, -1.5, 10, 1]))
            scan.set_sform(np.diag([-1, -1, 1, 1]) + 40 * np.eye(4, k=3) * name.endswith("gt"))  # as its headers are
            scan.header["pixdim"][1:4] = 1.5, 1.5, 10
            scan.to_filename(directory / f"{directory.name}_{name}.nii.gz")
    raw = run_import("--preset", "acdc")
    assert list_stems(raw / "labelsTs") == ["patient101_frame01", "patient101_frame12"]
    assert_no_patient_is_split(raw, lambda case: case[:10])
    for file in ("imagesTr/patient001_frame12_0000.nii.gz", "labelsTr/patient001_frame12.nii.gz"):
        np.testing.assert_allclose(nibabel.load(raw / file).affine, np.diag([-1.5, -1.5, 10, 1]))


@pytest.mark.parametrize(
    ("preset", "counts", "values"),
    [("btcv", (30, 1), range(1, 14)), ("synapse", (18, 12), [7, 4, 3, 2, 0, 5, 8, 1, 0, 0, 6, 0, 0])],
)
def test_btcv_and_its_synapse_split(tmp_path, run_import, preset, counts, values):
    for number in (*range(1, 11), *range(21, 41)):
        write_scan(create_image(number), tmp_path / f"in/RawData/Training/img/img{number:04}.nii.gz", SPACING)
        write_scan(create_mask(range(1, 14)), tmp_path / f"in/RawData/Training/label/label{number:04}.nii.gz", SPACING)
    write_scan(create_image(), tmp_path / "in/RawData/Testing/img/img0061.nii.gz", SPACING)
    raw = run_import("--preset", preset)
    assert (len(list_stems(raw / "imagesTr")), len(list_stems(raw / "imagesTs"))) == counts
    assert np.array_equal(read_array(raw / "labelsTr/case0005.nii.gz"), create_mask(values))
    assert read_json(raw / "dataset.json")["labels"]["liver"] == values[5]


def test_kits19(tmp_path, run_import):
    for number in (*range(5), 209, 210):
        write_scan(create_image(number), tmp_path / f"in/data/case_{number:05}/imaging.nii.gz", SPACING)
        if number < 210:
            write_scan(create_mask([1, 2]), tmp_path / f"in/data/case_{number:05}/segmentation.nii.gz", SPACING)
    (tmp_path / "in/data/kits.json").write_text("[]")
    raw = run_import("--preset", "kits19")
    assert (list_stems(raw / "labelsTr")[-1], list_stems(raw / "imagesTs")) == ("case_00209", ["case_00210_0000"])


def test_brats21(tmp_path, run_import):
    for number in reversed(range(5)):
        case = f"BraTS2021_{number:05}"
        for seed, channel in enumerate(("t1", "t1ce", "t2", "flair"), 4 * number):
            write_scan(create_image(seed), tmp_path / f"in/{case}/{case}_{channel}.nii.gz", SPACING)
        write_scan(create_mask([1, 2, 4]), tmp_path / f"in/{case}/{case}_seg.nii.gz", SPACING)
    raw = run_import("--preset", "brats21")
    description = read_json(raw / "dataset.json")
    regions = LabelManager(description["labels"], description["regions_class_order"]).foreground_regions
    for region, values in zip(regions, ([1, 2, 4], [1, 4], [4]), strict=True):
        assert np.array_equal(
            np.isin(read_array(raw / f"labelsTr/{case}.nii.gz"), region), np.isin(create_mask([1, 2, 4]), values)
        )
    assert np.array_equal(read_array(raw / f"imagesTr/{case}_0003.nii.gz"), create_image(3))
