"""Finding, naming and reading scans, and writing masks on their grids."""

import os

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import dicoms
from datasets import write_scan
from mask_files import open_only_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.cases import group_cases, open_case, read_case
from nnunetv2_msr.images.sources import RASTERS, VOLUMES, find_sources
from nnunetv2_msr.preprocessing.intensities import find_scale_mismatch

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (12, 20, 24)).astype(np.int16)
AFFINE = np.diag([-6.0, -6, 8, 1])


def find_case_labels(directory, files, channels=1):
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return {case.name: case.label for case in group_cases(find_sources(directory)[0], channels)}


@pytest.mark.parametrize(
    ("files", "channels", "expected"),
    [
        (["liver_1.nii.gz", "a.nii", "b.NRRD", "é c.v2.mha"], 1, ["a", "b", "liver_1", "é c.v2"]),
        (["scan_2023.nii.gz", "scan_2024.nii.gz", "x_0000.nii"], 1, ["scan_2023", "scan_2024", "x"]),
        (["x_0000.nii", "x_0001.nii", "x_0002.nii"], 1, ["x_0000", "x_0001", "x_0002"]),
        (["x_0000.nii", "x_0001.nrrd", "y_2023_0000.nii", "y_2023_0001.nii"], 2, ["x", "y_2023"]),
        (["a.nii.gz", "a_0000.nii.gz"], 1, ["a", "a_0000"]),
        (["a.nii.gz", "a.nrrd"], 1, ["a_nii_gz", "a_nrrd"]),
        (["A.nii", "a.nii"], 1, ["A_nii_1", "a_nii_2"]),
        (["a_0000.nii.gz", "a.tif", "b.nrrd", "b.tiff"], 1, ["a", "a_tif", "b", "b_tif"]),
        (["p1/ct.nii", "p2/ct.nii", "p2_ct.mha", "__MACOSX/p1/ct.nii"], 1, ["p1_ct", "p2_ct_mha", "p2_ct_nii"]),
        (["a.nii", "._a.nii", "a.json", "a.png", ".DS_Store", "notes"], 1, ["a"]),
    ],
)
def test_case_names(tmp_path, files, channels, expected):
    assert list(find_case_labels(tmp_path, files, channels)) == expected


def test_long_names_are_truncated_and_unique(tmp_path):
    names = find_case_labels(tmp_path, [f"{'é' * 60}/{'1.2' * 40}/{name}.nii" for name in "ab"])
    assert [len(name.encode()) for name in names] == [180, 180]


def test_a_link_back_to_a_parent_is_followed_once(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(find_case_labels(tmp_path, ["a.nii"])) == ["a"]


@pytest.mark.parametrize("extension", [".nii", ".NII.GZ", ".hdr", ".NRRD", ".nhdr", ".MHA", ".mhd", ".gipl"])
def test_each_format_is_read_and_takes_a_mask_and_shows_truncation(tmp_path, extension):
    write_scan(VOLUME, tmp_path / f"in/scan{extension.lower()}", (6, 6, 8))
    (tmp_path / f"in/scan{extension.lower()}").rename(tmp_path / f"in/scan{extension}")
    scan, mask = open_only_scan(tmp_path / "in"), (VOLUME > 0).astype(np.uint8)
    assert np.array_equal(scan.read()[0], VOLUME)
    np.testing.assert_equal(scan.grid.affine, None if extension == ".gipl" else AFFINE)
    scan.write_mask(mask, tmp_path / f"mask{scan.mask_extension}")
    assert np.array_equal(open_only_scan(tmp_path / f"mask{extension.lower()}").read_on(scan)[0], mask)
    largest = max((tmp_path / "in").iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size - 100)
    with pytest.raises(UserError, match=r"scan.*(damaged|truncated)"):
        open_only_scan(tmp_path / "in").read()


def test_a_flipped_bit_in_a_gzip_file_is_noticed(tmp_path):
    write_scan(VOLUME, tmp_path / "scan.nii.gz", (6, 6, 8))
    content = bytearray((tmp_path / "scan.nii.gz").read_bytes())
    content[-6] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        open_only_scan(tmp_path).read()


def test_a_nifti_mask_keeps_both_forms_and_no_text(tmp_path):
    sheared, shifted = AFFINE.copy(), AFFINE.copy()
    sheared[0, 1], shifted[0, 3] = 6 * 3e-4, 10
    for qform in (None, shifted):
        image = nibabel.Nifti1Image(VOLUME.T[..., None], sheared)
        image.set_qform(qform, 1 if qform is not None else 0)
        image.header["descrip"] = dicoms.PATIENT
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", dicoms.PATIENT.encode()))
        image.to_filename(tmp_path / "scan.nii")
        open_only_scan(tmp_path / "scan.nii").write_mask(np.ones(VOLUME.shape, np.uint8), tmp_path / "mask.nii")
        scan, mask = (nibabel.load(tmp_path / name) for name in ("scan.nii", "mask.nii"))
        for form in ("get_sform", "get_qform"):
            np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(scan, form)(coded=True))
        assert mask.get_data_dtype() == np.uint8
        assert b"Secret" not in (tmp_path / "mask.nii").read_bytes()


@pytest.mark.parametrize(
    ("extension", "after", "field"),
    [(".nrrd", b"\nkinds:", b'\nspace units: "cm" "cm" "cm"'), (".mha", b"\nElementSpacing", b"\nDistanceUnits = cm")],
)
def test_length_units_of_itk_formats(tmp_path, extension, after, field):
    write_scan(VOLUME, file := tmp_path / f"scan{extension}", (0.6, 0.6, 0.8))
    file.write_bytes(file.read_bytes().replace(after, field + after))
    open_only_scan(file).write_mask(np.ones(VOLUME.shape, np.uint8), tmp_path / f"mask{extension}")
    for name in ("scan", "mask"):
        assert open_only_scan(tmp_path / f"{name}{extension}").grid.spacing_mm == pytest.approx((8, 6, 6))


def test_oversized_and_contradictory_headers_are_rejected(tmp_path):
    header = nibabel.Nifti1Image(VOLUME.T, AFFINE).header
    header["pixdim"][1:4] = 2
    (tmp_path / "stale.nii").write_bytes(header.binaryblock + bytes(4) + VOLUME.tobytes())
    with pytest.raises(UserError, match="two voxel sizes"):
        open_only_scan(tmp_path / "stale.nii")
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(UserError, match=r"30000x30000x30000.*limit"):
        open_only_scan(tmp_path / "huge.nii")


def read_only_case(directory, names, formats=VOLUMES):
    (case,) = group_cases(find_sources(directory, formats)[0], len(names))
    return read_case(open_case(case, names), names)


def test_channels_come_from_files_or_from_one(tmp_path):
    both = np.stack([VOLUME, VOLUME + 1])
    nibabel.Nifti1Image(both.T, AFFINE).to_filename(tmp_path / "both.nii")
    sitk.WriteImage(sitk.GetImageFromArray(np.moveaxis(both, 0, -1), isVector=True), tmp_path / "both.nrrd")
    for file in ("both.nii", "both.nrrd"):
        assert np.array_equal(read_only_case(tmp_path / file, ["T1", "T2"]), both)
        with pytest.raises(UserError, match=r"24x20x12 with 2 channels, but 1 are expected: CT"):
            read_only_case(tmp_path / file, ["CT"])
    write_scan(both[0], tmp_path / "apart/x_0000.nrrd", (6, 6, 8))
    with pytest.raises(UserError, match=r"Channel 1 \(T2\), x_0001, is missing"):
        read_only_case(tmp_path / "apart", ["T1", "T2"])
    second = nibabel.Nifti1Image(both[1].T, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    second.to_filename(tmp_path / "apart/x_0001.nii")
    assert np.array_equal(read_only_case(tmp_path / "apart", ["T1", "T2"]), both)
    nibabel.Nifti1Image(both[1].T, AFFINE + 10 * np.eye(4, k=3)).to_filename(tmp_path / "apart/x_0001.nii")
    with pytest.raises(UserError, match=r"Channel 1 \(T2\).*not on the grid.*10 mm"):
        read_only_case(tmp_path / "apart", ["T1", "T2"])


@pytest.mark.parametrize(
    ("mode", "extension"), [("L", ".bmp"), ("RGB", ".tif"), ("RGBA", ".png"), ("LA", ".png"), ("P", ".png")]
)
@pytest.mark.parametrize("names", [["gray"], ["R", "G", "B"]])
def test_a_grayscale_image_in_any_mode(tmp_path, mode, extension, names):
    gray = VOLUME[0].astype(np.uint8)
    Image.fromarray(gray).convert(mode).save(tmp_path / f"p{extension}")
    assert np.array_equal(read_only_case(tmp_path, names, RASTERS), np.tile(gray, (len(names), 1, 1, 1)))
    os.truncate(tmp_path / f"p{extension}", (tmp_path / f"p{extension}").stat().st_size - 100)
    with pytest.raises(UserError, match="damaged"):
        read_only_case(tmp_path, names, RASTERS)


def test_the_ct_range_rule_on_real_scans(shared):
    directory = shared / "data/ct_examples"
    for scan, mask in (("example_ct.nii.gz", "example_seg.nii.gz"), ("example_ct_dicom", "example_seg_dicom.nii.gz")):
        scan = open_only_scan(directory / scan)
        ct, labels = scan.read()[0].astype(np.float32), open_only_scan(directory / mask).read_on(scan)[0]
        sizes = np.bincount(labels.ravel().astype(int))
        padded = np.pad(ct, [(0, 0), (30, 30), (0, 0)], constant_values=-3024)
        metal = np.where(ct > 900, 30000, ct)
        for label in np.argsort(-sizes)[1:9]:
            inside = ct[labels == label]
            low, high = np.percentile(inside, (0.5, 99.5))
            trained = {"min": inside.min(), "max": inside.max(), "percentile_00_5": low, "percentile_99_5": high}
            trained["median"] = np.median(inside)
            crop = ct[tuple(slice(index.min(), index.max() + 1) for index in np.nonzero(labels == label))]
            contrast = np.where(labels == label, ct + 350, ct)
            assert [find_scale_mismatch(good, trained) for good in (ct, padded, metal, crop, contrast)] == [None] * 5
            scaled = (ct - ct.min()) / np.ptp(ct)
            window = np.clip((ct + 160) / 400, 0, 1) * 255
            for bad in (scaled, ct + 1024, padded + 1024, ct - 1024, (ct - ct.mean()) / ct.std()):
                assert find_scale_mismatch(bad, trained), label
            assert find_scale_mismatch(window, trained) or 0 <= trained["min"] < trained["max"] <= 255
            assert find_scale_mismatch(ct, {key: (value + 1024) / 4000 for key, value in trained.items()})
            assert not find_scale_mismatch(ct + 1024, {key: value + 1024 for key, value in trained.items()})
