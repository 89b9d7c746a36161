"""A file is read by its content, and only a damaged one is called damaged."""

import gzip
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from datasets import write_scan
from mask_files import open_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.model.checkpoints import mmap_checkpoint

VOXELS = np.random.default_rng(0).integers(0, 256, (6, 20, 24), np.uint8)
EXTENSIONS = [".nii.gz", ".hdr", ".nrrd", ".mha", ".gipl", ".tif", ".png"]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
NOBODY_UID = 65534


def assert_fails_without_damage(path, message):
    with pytest.raises(UserError, match=message) as caught:
        open_scan(path).read()
    assert "damaged" not in str(caught.value).replace(str(path), "")


def write_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("scan.nii", "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.write_text(LFS_POINTER), "Git LFS pointer.*git lfs pull"),
        (lambda file: file.write_text("/annex/objects/MD5E-s1--a.nii.gz\n"), "git-annex pointer"),
        (lambda file: file.symlink_to("moved"), "symbolic link to moved, which does not exist"),
        (lambda file: file.touch(), "is empty"),
        (lambda file: file.write_text("\n<!DOCTYPE html><title>Sign in</title>"), "content is HTML"),
        (lambda file: file.write_bytes(gzip.compress(b"NRRD0004\n")), "content is NRRD in gzip"),
        (write_archive, "content is ZIP"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_file_that_holds_no_image_names_what_it_is(tmp_path, write, message):
    for extension in EXTENSIONS:
        (directory := tmp_path / extension[1:]).mkdir()
        write(directory / f"scan{extension}")
        assert_fails_without_damage(directory, message)


@pytest.mark.parametrize(("header", "data"), [("a.mhd", "a.raw"), ("a.nhdr", "a.raw"), ("a.hdr", "a.img")])
def test_a_detached_data_file_that_was_not_downloaded(tmp_path, header, data):
    write_scan(VOXELS, tmp_path / header, (1, 1, 1))
    (tmp_path / data).write_text(LFS_POINTER)
    assert_fails_without_damage(tmp_path, f"{data} of {header} is a Git LFS pointer")


@pytest.mark.parametrize(("name", "denied"), [("a.nii.gz", "a.nii.gz"), ("a.nrrd", "a.nrrd"), ("a.mhd", "a.raw")])
def test_a_file_without_read_permission(tmp_path, monkeypatch, name, denied):
    write_scan(VOXELS, tmp_path / "scans" / name, (1, 1, 1))
    (tmp_path / "scans").chmod(0o755)
    monkeypatch.chdir(tmp_path / "scans")
    (source,) = find_images(Path(name))
    (tmp_path / "scans" / denied).chmod(0)
    user_id = os.geteuid()
    os.seteuid(user_id or NOBODY_UID)  # permissions do not apply to root
    try:
        with pytest.raises(UserError, match=f"^{name} cannot be read: Permission denied: {denied}"):
            source.open()
    finally:
        os.seteuid(user_id)


@pytest.mark.parametrize(
    ("actual", "claimed", "mask_extension"),
    [
        (".nii", ".nii.gz", ".nii.gz"),
        (".nii.gz", ".nii", ".nii"),
        (".nrrd", ".nii.gz", ".nrrd"),
        (".nii.gz", ".mha", ".nii.gz"),
        (".mha", ".nrrd", ".mha"),
        (".tif", ".nii", ".tif"),
        (".png", ".jpg", ".png"),
        (".png", ".tif", ".tif"),
        (".gif", ".bmp", ".bmp"),
    ],
)
def test_a_wrong_extension_does_not_matter(tmp_path, actual, claimed, mask_extension):
    voxels = VOXELS[:1] if actual in (".png", ".gif") else VOXELS
    if len(voxels) == 1:
        Image.fromarray(voxels[0]).save(tmp_path / f"a{actual}")
    else:
        write_scan(voxels, tmp_path / f"a{actual}", (1, 2, 3))
    scan = open_scan((tmp_path / f"a{actual}").rename(tmp_path / f"a{claimed}"))
    assert (scan.mask_extension, np.array_equal(scan.read()[0], voxels)) == (mask_extension, True)
    scan.write_mask(voxels, tmp_path / f"mask{mask_extension}")
    assert np.array_equal(open_scan(tmp_path / f"mask{mask_extension}").read_on(scan)[0], voxels)


def test_legal_variants_without_a_decoder_are_called_unsupported(tmp_path):
    (tmp_path / "a.nrrd").write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: bzip2\n\nBZh9")
    assert_fails_without_damage(tmp_path / "a.nrrd", "does not support.*bzip2")
    tifffile.imwrite(tmp_path / "a.tif", VOXELS[0])
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(32809)  # ThunderScan
    assert_fails_without_damage(tmp_path / "a.tif", "compression 32809, which is not supported")
    Image.fromarray(VOXELS[0]).save(tmp_path / "a.bmp")
    content = bytearray((tmp_path / "a.bmp").read_bytes())
    struct.pack_into("<I", content, 30, 4)  # an embedded JPEG
    (tmp_path / "a.bmp").write_bytes(content)
    assert_fails_without_damage(tmp_path / "a.bmp", "not supported.*BMP compression")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zlib"},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
        {"metadata": None},
    ],
)
def test_a_truncated_tiff_stack_never_loses_slices_silently(tmp_path, options):
    tifffile.imwrite(file := tmp_path / "a.tif", VOXELS, **options)
    for size in range(file.stat().st_size - 1, VOXELS.nbytes // 2, -97):
        os.truncate(file, size)
        try:
            assert np.array_equal(open_scan(file).read()[0], VOXELS), size
        except UserError as error:
            assert "damaged" in str(error)


def test_a_checkpoint_that_was_not_downloaded(tmp_path):
    (tmp_path / "checkpoint_final.pth").write_text(LFS_POINTER)
    with pytest.raises(UserError, match="Git LFS pointer"):
        mmap_checkpoint(tmp_path / "checkpoint_final.pth")
