"""Whole `nnUNetv2_msr predict` against whole `nnUNetv2_predict` on the workloads that a GPU is for."""

import argparse
import itertools
import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np

import models
from common import command, describe_machine, draw_ct, measure, print_header, print_row
from predict import compute_case_dice, create_predict_flags

CT_SPACING = (1.0, 0.55, 0.55)  # the models' is 1 mm
CAPPED_COMMAND = """
import sys, torch
from nnunetv2_msr.cli import main
torch.cuda.set_per_process_memory_fraction(5.3e9 / torch.cuda.get_device_properties(0).total_memory)
sys.exit(main())
"""  # CUDA's context takes the rest of 6 GB


class Workload(NamedTuple):
    data: str
    configuration: str
    fold_count: int
    case_count: int
    flags: tuple[str, ...] = ()


WORKLOADS = {
    "acdc-16": Workload("acdc", "2d", 5, 16),
    "acdc-200": Workload("acdc", "2d", 5, 200),
    "ct14": Workload("ct14", "3d_fullres", 5, 1),
    "ct118": Workload("ct118", "3d_fullres", 1, 1, ("--disable_tta",)),
}
FURTHER_SCAN_COUNT = 4


def prepare_inputs(workload: Workload, arguments: argparse.Namespace) -> tuple[Path, list[Path]]:
    """Return the model's directory and the scans."""
    model = models.stock(workload.data, workload.configuration, arguments)
    if workload.data == "acdc":
        return model, sorted((arguments.work.resolve() / "raw" / model.parent.name / "imagesTr").iterdir())
    file = arguments.work.resolve() / f"{workload.data}.nii.gz"
    if not file.exists():
        image, _ = draw_ct(np.random.default_rng(1), int(workload.data[2:]), arguments.ct_shape, CT_SPACING)
        nibabel.save(nibabel.Nifti1Image(image.T, np.diag([*np.multiply(CT_SPACING[::-1], (-1, -1, 1)), 1])), file)
    return model, [file]


def link_scans(files: list[Path], count: int, directory: Path) -> Path:
    """Repeat `files` as often as needed."""
    directory.mkdir()
    for index, file in enumerate(itertools.islice(itertools.cycle(files), count)):
        os.link(file, directory / f"case{index}_0000.nii.gz")
    return directory


def compare_masks(first: Path, second: Path) -> str:
    scores = [compute_case_dice(file, second / file.name) for file in first.glob("*.nii.gz")]
    return f"{np.mean(scores):.4f} ({min(scores):.4f})" if scores else ""


def run_workload(name: str, model: Path, files: list[Path], directory: Path, arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    flags = [*create_predict_flags(model, workload.fold_count, arguments.device), *workload.flags]
    scans = link_scans(files, workload.case_count, directory / "scans")

    def time_ours(source: Path, output: str, program: list[str] | None = None) -> float:
        options = [*flags, "-i", source, "-o", directory / output, "--orientation", "as_stored"]
        return measure([*(program or command("nnUNetv2_msr")), "predict", *map(str, options)]).seconds

    os.environ["TRITON_CACHE_DIR"] = str(directory / "triton")
    first_seconds = time_ours(link_scans(files, min(workload.case_count, 16), directory / "few"), "first")
    seconds, notes = time_ours(scans, "ours"), []
    if name == "ct118":
        more_seconds = time_ours(link_scans(files, 1 + FURTHER_SCAN_COUNT, directory / "more"), "further")
        notes.append(f"{(more_seconds - seconds) / FURTHER_SCAN_COUNT:.2f} s for each further scan")
    if name == "ct118" and arguments.device.type == "cuda":
        capped_seconds = time_ours(scans, "capped", [sys.executable, "-c", CAPPED_COMMAND])
        notes.append(f"{capped_seconds:.1f} s in 6 GB, Dice {compare_masks(directory / 'capped', directory / 'ours')}")
    stock_command = command("nnUNetv2_predict", *flags, "-i", scans, "-o", directory / "stock")
    stock_seconds = measure(stock_command, arguments.stock_timeout).seconds
    bound = "over " * (stock_seconds > arguments.stock_timeout)
    times = (f"{bound}{stock_seconds:.1f}", f"{seconds:.1f}", f"{bound}**{stock_seconds / seconds:.1f}x**")
    dice = "" if bound else compare_masks(directory / "stock", directory / "ours")
    print_row(name, *times, f"{first_seconds:.1f}", dice, "; ".join(notes))


def main() -> None:
    options = models.parser(__doc__)
    options.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of: {', '.join(WORKLOADS)}")
    options.add_argument("--ct_shape", type=int, nargs=3, default=(300, 512, 512))
    options.add_argument("--stock_timeout", type=float, default=math.inf, help="in seconds; gives a lower bound")
    options.add_argument("--prepare", action="store_true", help="only train the models and write the scans")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    by_data = {WORKLOADS[name].data: WORKLOADS[name] for name in arguments.workloads}
    with ThreadPoolExecutor() as pool:
        inputs = dict(
            zip(by_data, pool.map(prepare_inputs, by_data.values(), itertools.repeat(arguments)), strict=True)
        )
    if arguments.prepare:
        return
    columns = ("Stock, s", "Ours, s", "Ratio", "First use, s", "Dice between them (worst case)", "Also")
    print_header("Workload", *columns)
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
            run_workload(name, *inputs[WORKLOADS[name].data], Path(directory), arguments)


if __name__ == "__main__":
    main()
