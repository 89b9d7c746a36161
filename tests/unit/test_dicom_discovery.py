"""Which DICOM files form a series, which fail, and which are skipped."""

import os
import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

import dicoms
from nnunetv2_msr import UserError
from nnunetv2_msr.images.sources import find_sources

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (6, 4, 5)).astype(np.int16)
AFFINE = np.diag([-6.0, -6, 8, 1])
CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
ANONYMIZED = {"SeriesInstanceUID": "1.2", "StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4"}


def read_sources(directory):
    """Return the voxels or the error message of each source, and the reason for each skipped file."""
    sources, skipped = find_sources(directory)
    results = {}
    for source in sources:
        assert source.stem not in results
        try:
            results[source.stem] = source.open().read()[0].tolist()
        except UserError as error:
            results[source.stem] = str(error)
    assert "Secret" not in str((results, skipped, [source.name for source in sources]))
    return results, {entry.path.name: entry.reason for entry in skipped}


def distribute_files(files, get_directory_name):
    for index, file in enumerate(files):
        os.renames(file, file.parent / str(get_directory_name(index)) / file.name)


def test_series_as_archives_export_them(tmp_path):
    files = dicoms.write_series(VOLUME, tmp_path / "a/study/1", SeriesNumber=2)
    shutil.copy(files[3], files[3].with_name("copy.dcm"))
    dicoms.write_series(VOLUME, tmp_path / "a/study/1", prefix="B", SeriesNumber=7)
    dicoms.write_extras(tmp_path / "a/study/1")
    dicoms.write_enhanced(VOLUME, tmp_path / "enhanced/all.dcm")
    distribute_files(dicoms.write_series(VOLUME, tmp_path / "spread"), lambda index: index % 3)
    distribute_files(dicoms.write_series(VOLUME, tmp_path / "single"), lambda index: index)
    dicoms.write_series(VOLUME, tmp_path / "converted", **CAPTURE)
    dicoms.write_series(VOLUME, tmp_path / "new_uids", get_tags=lambda z: {"FrameOfReferenceUID": f"1.{z}"})
    shutil.copytree(tmp_path / "new_uids", tmp_path / "copy")
    results, reasons = read_sources(tmp_path)
    expected = ["a_study_1_series2", "a_study_1_series7", "converted", "enhanced", "new_uids", "single", "spread"]
    assert results == dict.fromkeys([*expected, "copy"], VOLUME.tolist())
    assert sorted(reasons) == ["SCOUT0", "SCOUT1", "copy.dcm", "dose.dcm"]
    assert (reasons["SCOUT0"], reasons["copy.dcm"]) == ("DICOM localizer", "copy of another DICOM file")
    for source in find_sources(tmp_path)[0]:
        np.testing.assert_allclose(source.open().grid.affine, AFFINE)


@pytest.mark.parametrize("offset", [0, 4, 48, 300], ids=["equal", "interleaved", "abutting", "distant"])
@pytest.mark.parametrize("is_spread", [False, True])
def test_patients_with_equal_uids_stay_apart(tmp_path, offset, is_spread):
    for index in range(2):
        files = dicoms.write_series(
            VOLUME + index,
            tmp_path / f"p{index}",
            positions=[(0, 0, index * offset + 8 * z) for z in range(6)],
            get_tags=lambda z: {"SOPInstanceUID": f"1.5.{z}"},
            **ANONYMIZED,
        )
        distribute_files(files, lambda index: index // 3 if is_spread else "")
    assert read_sources(tmp_path) == ({"p0": VOLUME.tolist(), "p1": (VOLUME + 1).tolist()}, {})


@pytest.mark.parametrize("offset", [0, 3, 300])
def test_patients_with_one_series_uid_and_no_numbers_stay_apart(tmp_path, offset):
    for index in range(2):
        positions = [(0, 0, index * offset + 8 * z) for z in range(6)]
        dicoms.write_series(VOLUME, tmp_path / f"p{index}", positions=positions, InstanceNumber=None, **ANONYMIZED)
    assert read_sources(tmp_path) == (dict.fromkeys(["p0", "p1"], VOLUME.tolist()), {})


def test_equal_uids_within_one_directory(tmp_path):
    def get_tags(z):
        return {"SOPInstanceUID": f"1.5.{z}", **ANONYMIZED}

    for index, prefix in enumerate("AB"):
        dicoms.write_enhanced(VOLUME + index, tmp_path / f"files/{prefix}.dcm", **get_tags(0))
        dicoms.write_series(VOLUME + index, tmp_path / "equal", prefix=prefix, get_tags=get_tags)
        dicoms.write_series(VOLUME + index, tmp_path / "ids", prefix=prefix, get_tags=get_tags, PatientID=prefix)
    results, _ = read_sources(tmp_path / "files")
    assert results == {"A": VOLUME.tolist(), "B": (VOLUME + 1).tolist()}
    assert "several images at one position" in read_sources(tmp_path / "equal")[0]["equal"]
    sources, _ = find_sources(tmp_path / "ids")
    assert [source.name for source in sources] == ["ids (series 0, from A0)", "ids (series 0, from B0)"]
    np.testing.assert_array_equal([source.open().read()[0] for source in sources], [VOLUME, VOLUME + 1])


@pytest.mark.parametrize("tags", [{}, {"InstanceNumber": None}])
def test_a_gap_between_the_directories_of_a_series_fails_it(tmp_path, tags):
    files = dicoms.write_series(VOLUME, tmp_path / "ct", **tags)
    files.pop(3).unlink()
    distribute_files(files, lambda index: index // 3)
    assert "missing slice" in read_sources(tmp_path)[0]["ct"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda files: files[3].unlink(), "a gap of 16 mm follows slice 3"),
        (lambda files: files[1].unlink(), "missing slice"),
        (lambda files: os.truncate(files[0], 400), "damaged"),
        (lambda files: dicoms.write_series(VOLUME, files[0].parent, prefix="E", **ANONYMIZED), "one position"),
    ],
)
def test_an_invalid_series_fails_by_name(tmp_path, damage, message):
    damage(dicoms.write_series(VOLUME, tmp_path / "liver", **ANONYMIZED))
    (error,) = read_sources(tmp_path)[0].values()
    assert message in error
    assert "liver" in error


@pytest.mark.filterwarnings("error")
def test_the_last_slice_truncated_anywhere_fails_its_series(tmp_path):
    file = dicoms.write_series(VOLUME[:3], tmp_path / "liver")[-1]
    for size in [*range(file.stat().st_size - 1, 120, -19), 130, 0]:
        os.truncate(file, size)
        (error,) = read_sources(tmp_path)[0].values()
        assert f"{file.name} in liver is damaged" in error, size


@pytest.mark.parametrize("keyword", ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"])
@pytest.mark.parametrize("first_index", [0, 5])
def test_missing_geometry_is_named_and_not_called_damage(tmp_path, keyword, first_index):
    dicoms.write_series(VOLUME, tmp_path / "ct", get_tags=lambda z: {keyword: None} if z >= first_index else {})
    assert read_sources(tmp_path)[0]["ct"].endswith(f"in ct has no valid {keyword}.")


def test_other_objects_leave_a_series_and_the_run_intact(tmp_path):
    directory, geometry = tmp_path / "ct", {"ImageOrientationPatient": dicoms.AXIAL, "PixelSpacing": [6, 6]}
    dicoms.write_series(VOLUME, directory, **ANONYMIZED)
    screen_save = {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}
    for index, tags in enumerate(
        [
            CAPTURE,
            CAPTURE | {"ImagePositionPatient": [0, 0, 0]},
            *(CAPTURE | geometry | {"ImagePositionPatient": [0, 0, z]} for z in (0, 0, 8, 48)),
            screen_save,
            screen_save,
            screen_save | geometry | {"ImagePositionPatient": [0, 0, 48]},
            geometry | {"ImagePositionPatient": [0, 0, 48], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]},
            {"SOPClassUID": uid.RTDoseStorage},
            {"SOPClassUID": uid.MRSpectroscopyStorage},
        ]
    ):
        dicoms.write_image(directory / f"IM1{index}", VOLUME[0], **ANONYMIZED, **tags)
    report = dicoms.write_image(directory / "IM20", VOLUME[0], SOPClassUID=uid.BasicTextSRStorage)
    os.truncate(report, report.stat().st_size - 150)
    structures = dicoms.create_item(SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID="1.7")
    structures.ROIContourSequence = [dicoms.create_item(ReferencedROINumber=1)]
    structures["ROIContourSequence"].is_undefined_length = True
    structures.save_as(directory / "IM21", implicit_vr=True, enforce_file_format=True)
    os.truncate(directory / "IM21", (directory / "IM21").stat().st_size - 8)
    (directory / "notes.dcm").write_text("Secret")
    results, reasons = read_sources(tmp_path)
    assert results == {"ct": VOLUME.tolist()}
    assert len(reasons) == 15
    assert reasons["IM20"] == "DICOM object that is not an image (Basic Text SR Storage)"


def test_a_damaged_file_of_another_series_fails_alone(tmp_path):
    dicoms.write_series(VOLUME, tmp_path / "ct")
    file = dicoms.write_enhanced(VOLUME, tmp_path / "ct/IM9")
    file.write_bytes(file.read_bytes().partition(b"\xe0\x7f\x10\x00")[0])
    results, _ = read_sources(tmp_path)
    assert results["ct"] == VOLUME.tolist()
    assert "ends before its pixel data" in results["ct_IM9"]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_mosaic_is_a_volume(tmp_path, direction):
    for index in range(2):
        dicoms.write_mosaic(VOLUME + index, tmp_path / f"{index}.ima", normal=(0, 0, direction), **ANONYMIZED)
    assert read_sources(tmp_path)[0] == {str(index): (VOLUME + index)[::direction].tolist() for index in range(2)}
    expected = AFFINE.copy()
    expected[2, 3] = 0 if direction > 0 else -40
    np.testing.assert_allclose(find_sources(tmp_path)[0][0].open().grid.affine, expected, atol=1e-6)


def test_an_unsupported_volume_fails_with_its_cause(tmp_path):
    dicoms.write_mosaic(VOLUME, tmp_path / "mosaic/a", normal=None)
    dicoms.write_mosaic(VOLUME, tmp_path / "cropped/a", Rows=11)
    spect = {"SOPClassUID": uid.NuclearMedicineImageStorage, "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO"]}
    dicoms.write_image(tmp_path / "spect/a", VOLUME, **spect)
    for file in dicoms.write_series(VOLUME, tmp_path / "color"):
        dataset = pydicom.dcmread(file)
        dataset.set_pixel_data(np.zeros((4, 5, 3), np.uint8), "RGB", 8)
        dataset.save_as(file)
    results, _ = read_sources(tmp_path)
    assert "without the private CSA header" in results["mosaic"]
    assert "6 frames without an ImagePositionPatient" in results["spect"]
    assert "does not divide into its 6 slices" in results["cropped"]
    assert "color image" in results["color"]
    assert "damaged" not in str(results)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (lambda index: {"SeriesInstanceUID": f"1.9.{index}"}, "its own SeriesInstanceUID"),
        (lambda _: {"ImagePositionPatient": [0, 0, 0]}, "ImagePositionPatient 0, 0, 0"),
        (lambda _: {"ImagePositionPatient": None, "ImageType": ["DERIVED", "SECONDARY"]}, "no valid ImagePosition"),
        (lambda _: {"ImagePositionPatient": [1, 2, 3]}, None),
    ],
)
def test_slices_that_form_no_volume_fail_unless_they_are_a_time_series(tmp_path, tags, cause):
    for index, file in enumerate(dicoms.write_series(np.zeros((4, 3, 3), np.int16), tmp_path / "p1")):
        (dataset := pydicom.dcmread(file)).update(tags(index))
        dataset.save_as(file)
    sources, skipped = find_sources(tmp_path)
    assert ([source.name for source in sources], len(skipped)) == ((["p1"], 0) if cause else ([], 4))
    for source in sources:
        with pytest.raises(UserError, match=cause):
            source.open()
