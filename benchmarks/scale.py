"""Every command on generated inputs, from tiny to ten times the usual size, with a tiny network."""

import argparse
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import command, describe_machine, measure, parser, print_header, print_row
from nnunetv2_msr.datasets.paths import ROOT_VARIABLES
from nnunetv2_msr.images.formats.nifti import write_nifti
from nnunetv2_msr.images.grid import Grid
from nnunetv2_msr.utils.files import read_json, write_json


class Input(NamedTuple):
    cases: int
    shape: tuple[int, int, int]  # z, y, x
    spacing_mm: float
    labels: int
    channels: int = 1
    one_worker: bool = False  # for nnU-Net, whose workers would together run out of memory


INPUTS = {
    "7-cases": Input(7, (24, 32, 32), 3, 2),
    "200-cases": Input(200, (24, 32, 32), 3, 2),
    "2000-cases": Input(2000, (24, 32, 32), 3, 2),
    "13-classes": Input(7, (64, 64, 64), 4, 12),
    "133-classes-4-channels": Input(7, (64, 64, 64), 4, 132, 4),
    "512x512x100": Input(6, (100, 512, 512), 0.8, 12),
    "512x512x1000": Input(6, (1000, 512, 512), 0.8, 12, one_worker=True),
}
TRAINER, PLANS, CONFIGURATION = "nnUNetTrainerUNesT", "nnUNetUNesTPlans", "3d_fullres"
MIN_SETTINGS = {"size": "tiny", "batch_size": 2, "recipe": {"epochs": 1, "iterations": 5, "mirror_axes": [], "seed": 0}}
COARSE_MM = 4
PYTHON = """
import sys, pathlib, nibabel, numpy as np, nnunetv2_msr
predictor, scans = nnunetv2_msr.Predictor(sys.argv[1], device=sys.argv[3]), pathlib.Path(sys.argv[2])
images, masks = sorted(scans.glob("images/*")), sorted(scans.glob("labels/*"))
for file, channels in zip(masks, np.reshape(images, (len(masks), -1))):
    reference = nibabel.load(file)
    spacing = reference.header.get_zooms()
    image = np.stack([np.asarray(nibabel.load(channel).dataobj).T for channel in channels])
    predictor.predict_array(image, spacing=spacing, orientation="RAS")
    first = np.asarray(reference.dataobj).T == 1
    nnunetv2_msr.compute_metrics(first, np.roll(first, 1, 0), spacing_mm=spacing)
"""


def create_sphere_labels(size: Input) -> np.ndarray:
    """Return a mask with one labeled sphere in each cell of a lattice."""
    cells = math.ceil(size.labels ** (1 / 3))
    z, y, x = np.ix_(*(np.arange(length, dtype=np.float32) * cells / length for length in size.shape))
    rows, radius = (y // 1 * cells + x // 1)[0] + 1, ((y % 1 - 0.5) ** 2 + (x % 1 - 0.5) ** 2)[0]
    planes = ((position // 1 * cells**2 + rows) * (radius + (position % 1 - 0.5) ** 2 < 0.16) for position in z.ravel())
    return np.stack([np.where(plane <= size.labels, plane, 0).astype(np.uint8) for plane in planes])


def write_scans(directory: Path, size: Input, seed: int) -> None:
    """Write images, their labels, and as predictions those labels shifted by one voxel."""
    if (directory / "done").exists():
        return
    rng, labels = np.random.default_rng(seed), create_sphere_labels(size)
    grid = Grid(size.shape, (size.spacing_mm,) * 3, np.diag([*[size.spacing_mm] * 3, 1]))
    for case in range(size.cases):
        files = {f"labels/c{seed}x{case:04}": labels, f"predicted/c{seed}x{case:04}": np.roll(labels, 1, (0, 1))}
        for channel in range(size.channels):
            noise = rng.integers(-100, 100, size.shape, np.int16)
            files[f"images/c{seed}x{case:04}_{channel:04}"] = noise + np.int16(10) * labels
        for name, voxels in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            write_nifti(voxels, grid, directory / f"{name}.nii.gz")
    (directory / "done").touch()


def iterate_steps(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    size, root, device = INPUTS[name], arguments.work.resolve() / "scale", ("-device", arguments.device.type)
    training, test, work = root / name / "own", root / name / "new", root / name / "work"
    write_scans(training, size, 0)
    write_scans(test, size, 1)
    shutil.rmtree(work, ignore_errors=True)
    os.environ.update({variable: str(work / variable) for variable in ROOT_VARIABLES})
    importing = ("-d", 1, "--name", "Scale", "--channels", *["CT", "T1", "T2", "PD"][: size.channels])
    yield "`import`", command("nnUNetv2_msr", "import", training, *importing, "--test", 0.2)
    workers, stock_flags = (1, ("-npp", 1, "-nps", 1)) if size.one_worker else (2, ())
    planning = ("-d", 1, "-pl", "nnUNetPlannerUNesT", "-c", CONFIGURATION, "-npfp", workers, "-np", workers)
    planning += ("-fpe", "MSRFingerprintExtractor")
    if size.spacing_mm < 1:  # or the network's tiles would hide everything else
        planning += ("-overwrite_target_spacing", *[COARSE_MM] * 3)
    yield "`nnUNetv2_plan_and_preprocess`", command("nnUNetv2_plan_and_preprocess", *planning)
    plans = read_json(file := work / f"nnUNet_preprocessed/Dataset001_Scale/{PLANS}.json")
    plans["configurations"][CONFIGURATION]["msr"] |= MIN_SETTINGS
    write_json(file, plans)
    yield "`nnUNetv2_train`", command("nnUNetv2_train", 1, CONFIGURATION, 0, "-tr", TRAINER, "-p", PLANS, *device)
    model = Path(os.environ["nnUNet_results"], "Dataset001_Scale", f"{TRAINER}__{PLANS}__{CONFIGURATION}")
    predicting = ("-i", test / "images", "-m", model, "-f", 0, *device)
    yield "`predict`", command("nnUNetv2_msr", "predict", *predicting, "-o", work / "masks")
    stock_flags += ("-o", work / "stock")
    yield "`nnUNetv2_predict`", command("nnUNetv2_predict_from_modelfolder", *predicting, *stock_flags)
    yield "Python", [sys.executable, "-c", PYTHON, str(model), str(test), arguments.device.type]
    yield "`evaluate`", command("nnUNetv2_msr", "evaluate", test / "labels", test / "predicted", "-o", work / "scores")
    yield "`pseudolabel`", command("nnUNetv2_msr", "pseudolabel", *predicting, "-d", 2)
    variant = {"model": f"{TRAINER}:{CONFIGURATION}:{PLANS}"}
    write_json(work / "variants.json", {"first": variant, "second": variant | {"recipe": {"seed": 1}}})
    comparing = ("-d", 1, "--variants", work / "variants.json", "-f", 0, *device, "-o", work / "comparison")
    yield "`benchmark`", command("nnUNetv2_msr", "benchmark", *comparing)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    options.add_argument("--limit", type=float, default=90, help="seconds after which nnUNetv2_predict is stopped")
    options.add_argument("--checkpoint", type=Path, help="of a published UNesT, for convert")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    print_header("Input", "Command", "Seconds", "Peak, GB")
    with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
        lines = [["--help"], ["doctor"], ["demo", "-o", directory, "--minutes", 0.01, "-device", arguments.device.type]]
        lines += [["convert", arguments.checkpoint, "-o", Path(directory, "model")]] if arguments.checkpoint else []
        for line in lines:
            usage = measure(command("nnUNetv2_msr", *line))
            print_row("", f"`{line[0]}`", f"{usage.seconds:.2f}", f"{usage.gb:.1f}")
    for name in arguments.inputs:
        for step, line in iterate_steps(name, arguments):
            limit = arguments.limit if step == "`nnUNetv2_predict`" else math.inf
            usage = measure(line, limit)
            print_row(name, step, "over " * (usage.seconds > limit) + f"{usage.seconds:.1f}", f"{usage.gb:.1f}")


if __name__ == "__main__":
    main()
