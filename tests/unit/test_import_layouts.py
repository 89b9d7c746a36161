"""How `import` and `evaluate` pair files, `--pattern`, label files, and the list of problems."""

import shlex

import numpy as np
import pytest
from PIL import Image

import dicoms
from datasets import read_array, read_json
from mask_files import CASE_COUNT, LIVER, SPLEEN, Commands, assert_imported, create_image, write_volume
from nnunetv2_msr import UserError
from nnunetv2_msr.images.masks.label_files import read_label_names

ORGANS = {"liver": LIVER, "spleen": SPLEEN}
BIDS = "sub-stroke000{0}_ses-0001"


@pytest.fixture
def commands(tmp_path, monkeypatch, capsys):
    return Commands(tmp_path, monkeypatch, capsys)


def write_tree(directory, images, masks):
    """Each case's mask is shifted by its index. Return the expected labels."""
    expected = []
    for index in range(CASE_COUNT):
        for channel, template in enumerate(images):
            write_volume(create_image(10 * channel + index), directory / template.format(index))
        structures = ORGANS if "{structure}" in masks else {"label_1": LIVER}
        expected.append({name: np.roll(mask, index, axis=0) for name, mask in structures.items()})
        for name, mask in expected[-1].items():
            write_volume(mask, directory / masks.format(index, structure=name))
    return expected


def assert_channels(raw, channel_count):
    files = sorted((raw / "imagesTr").iterdir())
    for file, (index, channel) in zip(files, np.ndindex(CASE_COUNT, channel_count), strict=True):
        assert np.array_equal(read_array(file), create_image(10 * channel + index))


def get_suggested_flags(message):
    return shlex.split(message[message.rindex("--pattern") :].splitlines()[0])


@pytest.mark.parametrize(
    ("images", "masks", "channels", "first_case"),
    [
        (
            [
                f"sub-stroke000{{0}}/ses-0001/{d}/{BIDS}_{c}.nii"
                for d, c in [("dwi", "dwi"), ("dwi", "adc"), ("anat", "FLAIR")]
            ],
            f"derivatives/sub-stroke000{{0}}/ses-0001/{BIDS}_msk.nii",
            "DWI ADC",
            BIDS.format(0),
        ),
        ([f"dwi/{BIDS}_dwi.nii", f"dwi/{BIDS}_adc.nii"], f"{BIDS}_msk.nii", "dwi", BIDS.format(0)),
        (["sub-{0}/anat/sub-{0}_T2w.nii", "sub-{0}/anat/sub-{0}_T1w.nii"], "sub-{0}_desc-a_mask.nii", "T2 T1", "sub-0"),
        (["p{0}/p{0}-t1_ce.nii", "p{0}/p{0}-t1.nii"], "p{0}/p{0}-seg.nii", "t1_ce t1", "p0"),
        (["p{}/pet.nii", "p{}/ct.nii"], "p{}/mask.nii", "PET CT", "p0"),
        (["images/t2/c{}.nii", "images/adc/c{}.nii"], "labels/c{}.nii", "T2 ADC", "c0"),
        (["images/c{}.nii"], "labels/c{}_manual.nii", "CT", "c0"),
        (["images/c{}.nii"], "labels/c{}_{structure}.nii", "CT", "c0"),
        (["images/c{}_0000.nii"], "labels/{structure}/c{}.nii", "CT", "c0"),
        (["p{}/5 Abdomen.nrrd"], "p{}/Segmentation-label.nrrd", "CT", "p0_5 Abdomen"),
        (["{}.nii"], "{}.nrrd", "CT", "0"),
    ],
)
def test_a_layout_needs_only_its_channels(tmp_path, commands, images, masks, channels, first_case):
    expected = write_tree(tmp_path / "in", images, masks)
    raw = commands.run_import("--channels", *channels.split())
    assert_imported(raw, expected)
    assert_channels(raw, len(channels.split()))
    assert (raw / f"labelsTr/{first_case}.nii.gz").exists()


@pytest.mark.parametrize(
    ("images", "masks", "channels"),
    [
        (["A/scan_{}.nii"], "B/truth_{}.nii", "CT"),
        (["case_{}.nii"], "case_{}_{structure}.nii", "CT"),
        (["p{}/original.nii"], "p{}/rois/{structure}.nii", "CT"),
        (["p{}/t2.nii", "p{}/adc.nii"], "p{}/drawn.nii", "T2 ADC"),
        (["images/a{}.nii"], "labels/b{}.nii", "CT"),
    ],
)
def test_an_ambiguous_layout_is_settled_by_the_suggested_pattern(tmp_path, commands, images, masks, channels):
    expected, flags = write_tree(tmp_path / "in", images, masks), ["--channels", *channels.split()]
    raw = commands.run_import(*flags, *get_suggested_flags(commands.run_import(*flags)))
    assert_imported(raw, expected)
    assert_channels(raw, len(channels.split()))


def test_evaluate_suggests_a_pattern_and_never_takes_a_stray_file(tmp_path, commands):
    write_tree(tmp_path, [], "reference/truth_{}.nii")
    write_tree(tmp_path, [], "predicted/output{}.nii")
    flags = get_suggested_flags(commands.run_evaluate("reference", "predicted"))
    assert commands.run_evaluate("reference", "predicted", *flags) == {"label_1": 1}
    assert "matches no file" in commands.run_evaluate("reference", "predicted", *flags[:2], "{case}.mha")
    assert "takes only" in commands.run_evaluate("reference", "predicted", *flags[:2], "{name}.nii")

    write_tree(tmp_path, [], "renamed/truth_{}_seg.nii")
    (tmp_path / "renamed/truth_3_seg.nii").rename(tmp_path / "renamed/truth_3_old.nii")
    assert "truth_3 has no prediction" in commands.run_evaluate("reference", "renamed")


def test_a_mask_with_many_labels_is_not_taken_for_an_image(tmp_path, commands):
    for file in ("reference/a1_seg.nii", "reference/a2.nii", "predicted/a1.nii"):
        write_volume(np.resize(np.arange(40, dtype=np.uint8), LIVER.shape), tmp_path / file)
    assert "a2 has no prediction" in commands.run_evaluate("reference", "predicted")


def test_evaluate_finds_the_references_among_several_channels(tmp_path, commands):
    write_tree(tmp_path / "in", ["p{0}/p{0}_t1.nii", "p{0}/p{0}_t2.nii"], "p{0}/p{0}_seg.nii")
    write_tree(tmp_path, [], "predicted/p{}.nii")
    assert commands.run_evaluate("in", "predicted") == {"label_1": 1}


def test_a_copy_of_the_reference_beside_a_prediction_is_not_scored_in_its_place(tmp_path, commands):
    for file, mask in (("reference/a1.nii", LIVER), ("predicted/a1_gt.nii", LIVER), ("predicted/a1.nii", SPLEEN)):
        write_volume(mask, tmp_path / file)
    assert commands.run_evaluate("reference", "predicted") == {"label_1": 0}


@pytest.mark.parametrize(("image_extension", "mask_extension"), [("bmp", "png"), ("png", "bmp")])
def test_the_content_tells_which_extension_the_masks_have(tmp_path, commands, image_extension, mask_extension):
    (tmp_path / "in").mkdir()
    for index in range(CASE_COUNT):
        Image.fromarray(create_image(index)[0].astype(np.uint8)).save(tmp_path / f"in/00{index}.{image_extension}")
        Image.fromarray(LIVER[2].astype(np.uint8)).save(tmp_path / f"in/00{index}.{mask_extension}")
    raw = commands.run_import()
    assert_imported(raw, [{"label_1": LIVER[2]}] * CASE_COUNT)
    assert commands.run_evaluate("in", raw / "labelsTr") == {"label_1": 1}
    for index in range(CASE_COUNT):  # now both look like masks
        Image.fromarray(np.uint8(10 + index) * SPLEEN[2]).save(tmp_path / f"in/00{index}.{image_extension}")
    assert "--pattern" in commands.run_import()
    raw = commands.run_import("--pattern", f"{{case}}.{image_extension}", f"{{case}}.{mask_extension}")
    assert_imported(raw, [{"label_1": LIVER[2]}] * CASE_COUNT)


def test_a_pattern_selects_among_dicom_series(tmp_path, commands):
    expected = write_tree(tmp_path / "in", [], "p{}/drawn.nii")
    for index, seed in np.ndindex(CASE_COUNT, 2):
        dicoms.write_series(create_image(10 * seed + index), tmp_path / f"in/p{index}/study/{'ab'[seed]}")
    raw = commands.run_import("--pattern", "{case}/**/a", "{case}/*.nii")
    assert_imported(raw, expected)
    assert_channels(raw, 1)


def test_repeated_problems_are_counted(tmp_path, commands):
    for index in range(20):
        write_volume(create_image(index), tmp_path / f"in/images/c{index}.nii")
        write_volume(LIVER[: 5 if index % 2 else 6] / (1 if index % 2 else 2), tmp_path / f"in/labels/c{index}.nii")
    message = commands.run_import()
    assert "20 problems" in message and len(message.splitlines()) == 10
    assert "10 files on another grid" in message and "10 masks that cannot be used" in message
    assert message.count("--trust_arrays") == 1


@pytest.mark.parametrize(
    "content",
    [
        '{"0": "Background", "1": "Leber ü", "4": "kidney, left"}',
        '{"Leber ü": 1, "kidney, left": "4"}',
        '{"name": "set", "labels": {"background": 0, "Leber ü": 1, "kidney, left": 4}}',
        '[{"id": 1, "name": "Leber ü", "color": [1, 2, 3]}, {"id": 4, "name": "kidney, left", "color": [1, 2, 3]}]',
        '1,Leber ü\n4,"kidney, left"',
        "\ufeffMy labels;\r\n\r\nName;Value\r\nLeber ü ; 1\r\n;\r\nkidney, left;4,0\r\n",
        ',label,name\n0,1,Leber ü\n1,4,"kidney, left"\n',
        "index\tname\tabbreviation\tcount\n1\tLeber ü\tL\t7\n4\tkidney, left\tK\t9\n",
        "1 Leber\xa0ü\n4 kidney, left\n",
        '# IDX -R- -G- -B- -A-- VIS MSH LABEL\n 0 0 0 0 0 0 0 "Clear Label"\n 1 9 0 0 1 1 1 "Leber ü"\n'
        ' 4 0 9 0 0.5 1 1 "kidney, left"\n',
    ],
)
def test_label_names_are_read_as_users_save_them(tmp_path, content):
    (tmp_path / "names").write_text(content, encoding="utf-8", newline="")
    assert read_label_names(tmp_path / "names") | {0: "background"} == {
        0: "background",
        1: "Leber ü",
        4: "kidney, left",
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('["liver", "spleen"]', "one integer value"),
        ("0,liver\n1,spleen", "0 is background"),
        ("1,2,liver\n2,5,spleen", "ambiguous"),
        ("1,liver\n1,spleen", "two names"),
        ("1,liver\n2,liver", "each name once"),
        ("1,liver\n2,kidney, left", "Quote"),
        ("1,liver\n,spleen", "lacks an integer"),
        ("value,name\n1.5,liver\n2,spleen", "lacks an integer"),
        ("value,name\nn/a,liver\n2,spleen", "lacks an integer"),
        ("1,\n2,spleen", "lacks an integer"),
    ],
)
def test_ambiguous_label_names_are_rejected(tmp_path, content, cause):
    (tmp_path / "names.csv").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_label_names(tmp_path / "names.csv")


def test_a_label_file_names_the_imported_labels(tmp_path, commands):
    write_tree(tmp_path / "in", ["images/c{}.nii"], "labels/c{}.nii")
    (tmp_path / "names.csv").write_text("value,name\n1,liver\n3,spleen\n")
    raw = commands.run_import("--label_names", "names.csv")
    assert read_json(raw / "dataset.json")["labels"] == {"background": 0, "liver": 1, "spleen": 2}
