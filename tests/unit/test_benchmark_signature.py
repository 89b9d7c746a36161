"""A benchmark's data signature covers detached data files, and stays that of 0.6.0 until one changes."""

import json

import pytest
import SimpleITK as sitk

from mask_files import CASE_COUNT, LIVER, create_image
from nnunetv2_msr.benchmark.data import RECORD_FILE, read_data
from nnunetv2_msr.utils.files import compute_digest, compute_file_checksum


@pytest.mark.parametrize("is_upgraded", [True, False])
def test_only_a_changed_data_file_changes_the_signature(tmp_path, monkeypatch, is_upgraded):
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    raw, headers = tmp_path / "raw/Dataset007_Detached", []
    for index in range(CASE_COUNT):
        for name, array in ((f"imagesTr/s{index}_0000", create_image(index)), (f"labelsTr/s{index}", LIVER * 1)):
            headers.append(raw / f"{name}.mhd")
            headers[-1].parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array), headers[-1])
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}, "file_ending": ".mhd"}
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": CASE_COUNT}))

    def start_model():
        (directory := tmp_path / "results" / raw.name / "model").mkdir(parents=True, exist_ok=True)
        (directory / RECORD_FILE).touch()

    def get_signature():
        return read_data("7", None, None).training.signature

    if is_upgraded:
        start_model()
    first = get_signature()
    released_signature = compute_digest([(file.name, [compute_file_checksum(file)]) for file in headers])
    assert (first == released_signature) == is_upgraded
    start_model()
    assert get_signature() == first
    content = (data_file := raw / "labelsTr/s3.raw").read_bytes()
    data_file.write_bytes(b"\1" + content[1:])
    assert get_signature() == get_signature() != first
    data_file.write_bytes(content)
    assert get_signature() == first
