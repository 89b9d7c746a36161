"""Masks as annotation tools save them, and the commands that read them."""

import shutil

import numpy as np
import SimpleITK as sitk

from datasets import read_array, read_csv, read_json, write_scan
from nnunetv2_msr.cli import main
from nnunetv2_msr.images.sources import find_images, find_sources

SHAPE, SPACING = (6, 10, 12), (6, 6, 8)
CASE_COUNT = 5
LIVER, SPLEEN, TUMOR, BODY, EMPTY = np.zeros((5, *SHAPE), bool)
LIVER[1:5, 1:7, 1:7] = SPLEEN[1:4, 5:9, 8:11] = TUMOR[2:4, 3:5, 3:5] = BODY[:, 1:, 1:] = True


def open_only_scan(path):
    """Open the one volume at `path`."""
    (source,), _ = find_sources(path)
    return source.open()


def open_scan(path):
    """Open the one volume or 2D image at `path`."""
    (source,) = find_images(path)
    return source.open()


def create_image(seed):
    return np.random.default_rng(seed).integers(-900, 900, SHAPE).astype(np.int16)


def write_volume(array, file):
    write_scan(array.astype(np.uint8) if array.dtype == bool else array, file, SPACING)


def write_slicer(segments, file):
    """Cropped to the segments, each in its own layer and with a value that depends on their order."""
    layers = np.stack([value * mask for value, mask in enumerate(segments.values(), 1)], -1).astype(np.uint8)
    image = sitk.GetImageFromArray(layers, isVector=True)
    image.SetSpacing(SPACING)
    image = image[1:, 1:, :]
    for index, name in enumerate(segments):
        for field, value in (("Name", name), ("Layer", index), ("LabelValue", index + 1)):
            image.SetMetaData(f"Segment{index}_{field}", str(value))
    file.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, file)


class Commands:
    """Runs in `directory`. A command that fails returns its message."""

    def __init__(self, directory, monkeypatch, capsys):
        self.directory, self.capsys, self.log = directory, capsys, ""
        monkeypatch.chdir(directory)
        for name in ("raw", "preprocessed"):
            monkeypatch.setenv(f"nnUNet_{name}", str(directory / name))

    def _run(self, *arguments):
        code = main(list(map(str, arguments)))
        self.log = self.capsys.readouterr().err
        return code == 0

    def run_import(self, *flags):
        """Import `in`, and return the data set's directory."""
        shutil.rmtree(self.directory / "raw", ignore_errors=True)
        channels = [] if "--channels" in flags else ["--channels", "CT"]
        is_written = self._run("import", "in", "-d", 7, *channels, *flags)
        assert is_written == any(self.directory.glob("raw/*"))
        return self.directory / "raw/Dataset007_in" if is_written else self.log

    def run_evaluate(self, reference, predicted, *flags):
        """Return each structure's mean Dice."""
        if not self._run("evaluate", reference, predicted, "-o", "scores", *flags):
            return self.log
        return {row["name"]: float(row["dice"] or "nan") for row in read_csv(self.directory / "scores/summary.csv")}


def assert_imported(raw, expected_by_case):
    """`expected_by_case` has the mask of each label, for each case in order."""
    assert not isinstance(raw, str), raw
    labels = read_json(raw / "dataset.json")["labels"]
    for file, expected in zip(sorted((raw / "labelsTr").iterdir()), expected_by_case, strict=True):
        assert labels.keys() - {"background"} == expected.keys()
        assert np.array_equal(read_array(file), sum(labels[name] * mask for name, mask in expected.items()))
