"""Raster images and TIFF stacks keep their samples, and their masks lie on what viewers show."""

import json

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from datasets import read_csv, read_json, run_in_process
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.images.cases import group_cases, open_case, read_case
from nnunetv2_msr.images.masks.labels import read_mask
from nnunetv2_msr.images.sources import find_images, find_masks
from shift_models import compute_expected_mask, create_shift_model

SAMPLES = np.random.default_rng(0).integers(0, 2**16, (5, 18, 20), np.uint16)
BYTES = SAMPLES.astype(np.uint8)
STACK = np.full((8, 16, 16), 10, np.uint16)
STACK[2:6, 3:7, 4:8] = 1000
RGB_NAMES = ["R", "G", "B"]


def read_only_case(path, channel_count):
    names = [f"channel {index}" for index in range(channel_count)]
    (case,) = group_cases(find_images(path), channel_count)
    return read_case(open_case(case, names), names)


def run_command(tmp_path, *arguments):
    variables = {f"nnUNet_{name}": str(tmp_path / name) for name in ("raw", "preprocessed")}
    return run_in_process("nnUNetv2_msr", *arguments, **variables)


def evaluate_dice(tmp_path, reference, predicted):
    run_command(tmp_path, "evaluate", reference, predicted, "-o", tmp_path / "scores")
    return [float(row["dice"]) for row in read_csv(tmp_path / "scores/metrics.csv")]


@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    channel_count=st.integers(1, 5),
    layout=st.sampled_from(["contig", "separate"]),
    options=st.fixed_dictionaries(
        {
            "bigtiff": st.booleans(),
            "byteorder": st.sampled_from("<>"),
            "compression": st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "metadata": st.sampled_from([None, {}]),
        }
    ),
)
def test_every_tiff_sample_format(tmp_path_factory, dtype, channel_count, layout, options):
    samples, file = (SAMPLES[:channel_count] / 3).astype("i4").astype(dtype), tmp_path_factory.mktemp("tiff") / "a.tif"
    stored = np.moveaxis(samples, 0, -1) if layout == "contig" else samples
    photometric = "rgb" if channel_count in (3, 4) else "minisblack"
    planar = layout if channel_count > 1 else None
    tifffile.imwrite(file, stored.squeeze(), photometric=photometric, planarconfig=planar, **options)
    assert np.array_equal(read_only_case(file, channel_count)[:, 0], samples)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_both_bytes(tmp_path, channel_count):
    pixels = np.ascontiguousarray(np.moveaxis(SAMPLES[:channel_count], 0, -1))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert np.array_equal(read_only_case(tmp_path, channel_count)[:, 0], SAMPLES[:channel_count])


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_bilevel_and_palette_images(tmp_path, extension):
    Image.fromarray(BYTES[0] > 127).save(file := tmp_path / f"a{extension}")
    assert np.array_equal(read_only_case(file, 1)[0, 0], BYTES[0] > 127)
    image, palette = Image.fromarray(BYTES[0]), BYTES.ravel()[:768].reshape(256, 3)
    image.putpalette(palette.tobytes())
    image.save(file)
    assert np.array_equal(read_only_case(file, 3)[:, 0], palette.T[:, BYTES[0]])
    assert np.array_equal(read_mask(find_masks(file)[0].open())[0], BYTES[0])
    image.putpalette(palette[:, [0, 0, 0]].tobytes())
    image.save(file)
    assert np.array_equal(read_only_case(file, 1)[0, 0], palette[BYTES[0], 0])


def test_tiff_display_settings_and_color_spaces(tmp_path):
    file, green = tmp_path / "a.tif", np.outer([0, 257, 0], range(256)).astype(np.uint16)
    for options in ({"photometric": "miniswhite"}, {"colormap": green}):
        tifffile.imwrite(file, BYTES[0], **options)
        assert np.array_equal(read_only_case(file, 1)[0], BYTES[:1])
    for mode in ("CMYK", "YCbCr"):
        image = Image.fromarray(np.moveaxis(BYTES[:3], 0, -1)).convert(mode)
        image.save(file)
        assert np.array_equal(read_only_case(file, 3)[:, 0], np.moveaxis(np.asarray(image.convert("RGB")), -1, 0))


def test_lossy_compression_is_detected_from_the_content(tmp_path):
    image = Image.fromarray(BYTES[0])
    image.save(tmp_path / "lossy.png", "JPEG")
    image.save(tmp_path / "lossy.tif", compression="jpeg")
    image.save(tmp_path / "lossy.jpg", "WEBP")
    image.save(tmp_path / "exact.jpg", "PNG")
    image.save(tmp_path / "exact.png", "WEBP", lossless=True)
    image.save(tmp_path / "exact.tif", compression="tiff_lzw")
    assert [source.open().is_lossy for source in find_images(tmp_path)] == [False] * 3 + [True] * 3


def test_only_our_size_limit_applies(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for extension in (".png", ".bmp", ".jpg", ".tif"):
        Image.fromarray(BYTES[0]).save(file := tmp_path / f"a{extension}")
        assert read_only_case(file, 1).shape == (1, 1, 18, 20)
    assert Image.MAX_IMAGE_PIXELS == 100
    tifffile.imwrite(tmp_path / "b.tif", shape=(50000, 50000), dtype=np.uint8)  # a sparse file
    with pytest.raises(UserError, match=r"50000x50000.*limit"):
        find_images(tmp_path / "b.tif")[0].open()


def append_slices(file, voxels):
    for plane in voxels:
        tifffile.imwrite(file, plane, append=True)


def write_with_thumbnail(file, voxels):
    tifffile.imwrite(file, voxels)
    tifffile.imwrite(file, voxels[0, ::4, ::4], append=True)


@pytest.mark.parametrize(
    "write",
    [
        tifffile.imwrite,
        append_slices,
        write_with_thumbnail,
        lambda file, voxels: tifffile.imwrite(file, voxels, metadata=None),
        lambda file, voxels: tifffile.imwrite(file, voxels, imagej=True, truncate=True, metadata={"axes": "ZYX"}),
        lambda file, voxels: tifffile.imwrite(file, voxels, ome=True, metadata={"axes": "ZYX"}),
        lambda file, voxels: tifffile.imwrite(file, voxels, imagej=True),
        lambda file, voxels: tifffile.imwrite(file, voxels[None]),
    ],
)
def test_a_stack_however_it_is_saved(tmp_path, write):
    write(tmp_path / "a.tif", SAMPLES)
    assert np.array_equal(read_only_case(tmp_path, 1)[0], SAMPLES)


def test_the_channel_count_and_spacing_file_tell_slices_from_channels(tmp_path):
    file = tmp_path / "a.tif"
    for stored in (SAMPLES, np.moveaxis(SAMPLES, 0, -1)):
        tifffile.imwrite(file, stored)
        assert np.array_equal(read_only_case(file, 5)[:, 0], SAMPLES)
    tifffile.imwrite(file, np.stack([SAMPLES, SAMPLES // 2], 1), imagej=True, metadata={"axes": "ZCYX"})
    assert np.array_equal(read_only_case(file, 2), [SAMPLES, SAMPLES // 2])
    tifffile.imwrite(file, SAMPLES[:3], photometric="rgb", planarconfig="separate")  # the default for three slices
    assert np.array_equal(read_only_case(file, 3)[:, 0], SAMPLES[:3])
    tifffile.imwrite(tmp_path / "b.tif", SAMPLES)
    assert [source.open().grid.shape[0] for source in find_images(tmp_path)] == [3, 5]
    (tmp_path / "a.json").write_text('{"spacing": [3, 2, 1]}')
    assert np.array_equal(read_only_case(file, 1)[0], SAMPLES[:3])
    (tmp_path / "a.json").write_text('{"spacing": [2, 1]}')
    with pytest.raises(UserError, match=r"spacing.*a\.json"):
        read_only_case(file, 1)
    tifffile.imwrite(tmp_path / "b.tif", SAMPLES, append=True)
    with pytest.raises(UserError, match="2 separate images"):
        read_only_case(tmp_path / "b.tif", 1)


@pytest.mark.parametrize(("reader", "extension"), [("Tiff3DIO", ".tif"), ("SimpleITKIO_RAS", ".nii.gz")])
def test_a_stack_is_predicted_with_its_spacing_file_under_any_name(tmp_path, reader, extension):
    (scans := tmp_path / "scans").mkdir()
    spacing_files = {"a_0000.tif": "a", "b_0000.tif": "b_0000", "c v1.2.TIFF": "c v1.2", "d_2023.tif": "d_2023"}
    for name, stem in spacing_files.items():
        tifffile.imwrite(scans / name, STACK)
        (scans / f"{stem}.json").write_text('{"spacing": [8, 6, 6]}')
        assert find_images(scans / name)[0].open().data_files == (scans / f"{stem}.json",)
    tifffile.imwrite(scans / "e.tif", STACK)
    (scans / "e.json").write_text('{"operator": 3}')
    tifffile.imwrite(scans / "preview.tif", STACK[0])
    predictor = Predictor(create_shift_model(tmp_path / "model", reader, extension), device="cpu")
    *results, without_spacing = predictor.predict_folder(scans, tmp_path / "masks")
    assert (without_spacing.case, "states no voxel size" in without_spacing.message) == ("e", True)
    assert [result.volumes_ml for result in results] == [{"object": 18.432}] * 4
    for result in results:
        assert np.array_equal(tifffile.imread(tmp_path / "masks" / result.mask), compute_expected_mask(STACK))
        assert read_json(tmp_path / f"masks/{result.case}.json") == {"spacing": [8, 6, 6]}


@pytest.mark.parametrize("spacing", [[4, 2, 1], None])
def test_stacks_are_imported_and_evaluated(tmp_path, spacing):
    for directory, voxels in (("images", STACK), ("labels", (STACK > 100).astype(np.uint8))):
        (tmp_path / "in" / directory).mkdir(parents=True)
        for index in range(5):
            tifffile.imwrite(tmp_path / f"in/{directory}/s{index}.tif", voxels + index * (directory == "images"))
            if spacing:
                (tmp_path / f"in/{directory}/s{index}.json").write_text(json.dumps({"spacing": spacing}))
    run_command(tmp_path, "import", tmp_path / "in", "-d", 1, "--channels", "EM")
    (file,) = tmp_path.glob("raw/*/imagesTr/s0_0000.*")
    assert np.array_equal(nibabel.load(file).get_fdata().T if spacing else tifffile.imread(file), STACK)
    assert find_images(file)[0].open().grid.spacing == (spacing and tuple(spacing))
    assert evaluate_dice(tmp_path, tmp_path / "in/labels", file.parents[1] / "labelsTr") == [1] * 5


def apply_exif_orientation(file):
    with Image.open(file) as image:
        return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("extension", [".jpg", ".png", ".tif"])
def test_masks_lie_on_their_objects_in_every_exif_orientation(tmp_path, extension):
    images, references, output = tmp_path / "in/images", tmp_path / "in/masks", tmp_path / "masks"
    images.mkdir(parents=True)
    references.mkdir()
    stored, exif = np.full((16, 12), 10, np.uint8), Image.Exif()
    stored[2:5, 2:7] = 200
    for orientation in range(1, 9):
        exif[0x112] = orientation
        Image.fromarray(stored + orientation).save(
            file := images / f"c{orientation}{extension}", exif=exif, quality=100
        )
        reference = Image.fromarray(compute_expected_mask(apply_exif_orientation(file)))
        if orientation in (6, 7):  # drawn in a tool that ignores the tag
            reference = reference.transpose(Image.ROTATE_90 if orientation == 6 else Image.TRANSVERSE)
        reference.save(references / f"c{orientation}.png")
    model = create_shift_model(tmp_path / "model", "NaturalImage2DIO", ".png", (1, 1))
    results = Predictor(model, device="cpu").predict_folder(images, output)
    run_command(tmp_path, "import", tmp_path / "in", "-d", 1, "--channels", "gray")
    (raw,) = (tmp_path / "raw").iterdir()
    assert len(results) == 8
    for result in results:
        expected = compute_expected_mask(apply_exif_orientation(images / f"{result.case}{extension}"))
        assert np.array_equal(apply_exif_orientation(output / result.mask), expected), result
        assert np.array_equal(apply_exif_orientation(raw / f"labelsTr/{result.case}.png"), expected), result
        assert np.array_equal(
            compute_expected_mask(apply_exif_orientation(raw / f"imagesTr/{result.case}_0000.png")), expected
        )
    assert evaluate_dice(tmp_path, references, output) == [1] * 8


def test_color_images_get_color_overlays(tmp_path):
    (scans := tmp_path / "scans").mkdir()
    pixels = np.full((16, 16, 3), (0, 200, 0), np.uint8)
    tifffile.imwrite(scans / "deep.tif", pixels * np.uint16(9), photometric="rgb")
    for index in range(3):
        Image.fromarray(pixels[..., index]).save(scans / f"split_{index:04}.png")
    model = create_shift_model(tmp_path / "model", "NaturalImage2DIO", ".png", (1, 1), RGB_NAMES)
    Predictor(model, device="cpu").predict_folder(scans, tmp_path / "masks", overlays=True)
    for case, color in (("deep", (0, 255, 0)), ("split", (0, 200, 0))):
        assert (apply_exif_orientation(tmp_path / f"masks/overlays/{case}.png")[..., :3] == color).all(-1).mean() > 0.3
