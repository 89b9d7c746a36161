"""JPEG and anti-aliased masks are binary only where their content shows it."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from datasets import read_array, read_json
from mask_files import CASE_COUNT, Commands, create_image
from nnunetv2_msr.images.masks.decoding import decode_values, read_stored_values
from nnunetv2_msr.images.sources import find_masks

SIZE = 64
ROWS, COLUMNS = np.mgrid[: 4 * SIZE, : 4 * SIZE] / 4
RADII = np.hypot(ROWS - 31.3, COLUMNS - 29.6)
LINES = (np.abs(ROWS - 0.31 * COLUMNS - 2) < 0.6) & (RADII > 22)


def resize_image(image, size, method):
    return image.resize((size, size), Image.Resampling[method])


# Each takes an image of 4 * SIZE pixels.
SMOOTHERS = {
    "bilinear.png": lambda image: resize_image(image, SIZE, "BILINEAR"),
    "lanczos.png": lambda image: resize_image(image, SIZE, "LANCZOS"),
    "halved.png": lambda image: resize_image(image, 2 * SIZE, "NEAREST").reduce(2),
    "blurred.png": lambda image: resize_image(image, SIZE, "NEAREST").filter(ImageFilter.GaussianBlur(1)),
    "upsampled.png": lambda image: resize_image(resize_image(image, SIZE, "NEAREST"), 3 * SIZE, "BICUBIC"),
    "gray.jpg": lambda image: resize_image(image, SIZE, "NEAREST"),
    "color.jpg": lambda image: resize_image(image, SIZE, "BILINEAR").convert("RGB"),
}


def draw_rings(values, radii):
    """From the outermost to the innermost."""
    return np.uint8([0, *values])[sum(radius > RADII for radius in radii)]


def save_mask(pixels, file, smooth):
    file.parent.mkdir(parents=True, exist_ok=True)
    smooth(Image.fromarray(pixels)).save(file)


def decode_directory(directory, declared_values=()):
    """Return the binary value, or "refused"."""
    stored = {source.name: read_stored_values(source.open()) for source in find_masks(directory)}
    _, binary_value, problems = decode_values(stored, declared_values)
    return "refused" if problems else binary_value


@pytest.mark.parametrize("name", SMOOTHERS)
def test_only_binary_masks_are_thresholded(tmp_path, name):
    save_mask(draw_rings([255], [20]), tmp_path / name, SMOOTHERS[name])
    assert decode_directory(tmp_path) == 255
    multi_class = [
        draw_rings([128, 255], [26, 12]),
        draw_rings([255, 128], [26, 5]),
        draw_rings([85, 170, 255], [28, 20, 10]),
        draw_rings([128, 255], [20, 17 if name == "blurred.png" else 18]),
        draw_rings([230, 255], [30, 8]),
        np.maximum(draw_rings([255], [15]), 128 * LINES.astype(np.uint8)),
        draw_rings([128], [20]),  # another class than in the first mask
    ]
    results = []
    for pixels in multi_class:
        save_mask(pixels, tmp_path / f"other_{name}", SMOOTHERS[name])
        results.append(decode_directory(tmp_path))
    assert results == ["refused"] * len(multi_class)


@pytest.mark.parametrize(
    "pixels",
    [
        draw_rings([128, 255], [21, 20]),
        draw_rings([85, 170, 255], [22, 21, 20]),
        draw_rings([64, 128, 191, 255], [23, 22, 21, 20]),
        (ROWS // 4 * 16 + COLUMNS // 4).astype(np.uint8),
    ],
)
def test_exact_labels_stay_however_thin_or_many(tmp_path, pixels):
    save_mask(pixels, tmp_path / "a.png", SMOOTHERS["gray.jpg"])
    assert decode_directory(tmp_path) is None


def test_thin_structures_are_binary_once_one_label_is_named(tmp_path):
    save_mask(
        np.maximum(draw_rings([255], [15]), 255 * LINES.astype(np.uint8)), tmp_path / "a.png", SMOOTHERS["blurred.png"]
    )
    assert (decode_directory(tmp_path), decode_directory(tmp_path, [255])) == ("refused", 255)
    save_mask(draw_rings([128, 255], [26, 12]), tmp_path / "a.png", SMOOTHERS["blurred.png"])
    assert decode_directory(tmp_path, [255]) == "refused"


def test_label_indices_in_a_jpeg_are_rejected(tmp_path):
    save_mask(draw_rings([1, 2], [26, 12]), tmp_path / "a.jpg", SMOOTHERS["gray.jpg"])
    assert decode_directory(tmp_path, [1, 2]) == "refused"


@pytest.mark.parametrize("name", ["bilinear.png", "gray.jpg"])
def test_smoothed_masks_import_and_score_as_binary(tmp_path, monkeypatch, capsys, name):
    commands, expected = Commands(tmp_path, monkeypatch, capsys), []
    for index in range(CASE_COUNT):
        pixels = draw_rings([255], [6 * index])  # the first is empty
        save_mask(pixels, tmp_path / f"in/masks/{index}_{name}", SMOOTHERS[name])
        image = np.resize(create_image(index), (SIZE, SIZE)).astype(np.uint8)
        save_mask(image, tmp_path / f"in/images/{index}_{name}", lambda image: image)
        expected.append(np.asarray(SMOOTHERS[name](Image.fromarray(pixels))) > 127)
        save_mask(expected[-1].astype(np.uint8), tmp_path / f"predicted/{index}_{name[:-4]}.png", lambda image: image)
    for flags, label in (([], "label_255"), (["--label_names", "1=polyp"], "polyp")):
        raw = commands.run_import(*flags)
        assert read_json(raw / "dataset.json")["labels"] == {"background": 0, label: 1}
        assert np.array_equal([read_array(file) for file in sorted((raw / "labelsTr").iterdir())], expected)
    assert commands.run_evaluate("in/masks", "predicted") == {"foreground": 1}
    assert commands.run_evaluate("in/masks", "predicted", "--labels", raw / "dataset.json") == {"polyp": 1}
    assert "may be probabilities" in commands.run_evaluate("predicted", "in/masks")
    assert "more than one class" in commands.run_import("--label_names", "128=wall", "255=lumen")
