"""Whole nnUNetv2_plan_and_preprocess with nnU-Net's classes and with ours: time, peak memory and the difference."""

import argparse
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import blosc2
import numpy as np
import psutil

from common import command, measure, parser, print_header, print_row, run
from nnunetv2_msr.datasets.paths import ROOT_VARIABLES
from nnunetv2_msr.model.plans import restore_stock_preprocessor
from nnunetv2_msr.utils.files import read_json, write_json
from scale import COARSE_MM, INPUTS, Input, write_scans

PLANNER, PLANS, CONFIGURATION = "nnUNetPlannerUNesT", "nnUNetUNesTPlans", "3d_fullres"
# Each input's scans, and the target spacing in mm.
GENERATED = {
    "512x512x100": (INPUTS["512x512x100"], COARSE_MM),
    "512x512x300": (Input(6, (300, 512, 512), 0.8, 12), COARSE_MM),
    "512x512x1000": (INPUTS["512x512x1000"], COARSE_MM),
    "118-classes": (Input(6, (96, 160, 160), 1.5, 117), 1.4),
    "2000-cases": (INPUTS["2000-cases"], None),
}


def import_dataset(name: str, arguments: argparse.Namespace, root: Path) -> None:
    if (root / "nnUNet_raw/Dataset001_Scans").exists():
        return
    if name in GENERATED:
        write_scans(root / "scans", GENERATED[name][0], 0)
        source = (root / "scans", "--channels", "CT")
    else:
        source = (arguments.data / name,)
    run("nnUNetv2_msr", "import", *source, "-d", 1, "--name", "Scans")


def measure_command(name: str, *arguments: object) -> np.ndarray:
    """Return the seconds, the CPU seconds, and the peak GB with shared pages counted once (PSS) and per process (RSS).

    nnU-Net lists a data set's files in twelve forked processes, whose shared pages dominate a small job's RSS.
    """
    cpu_seconds, peak_bytes = {}, 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(measure, command(name, "-d", 1, *arguments))
        while wait([future], timeout=0.1).not_done:
            total_bytes = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                    total_bytes += process.memory_full_info().pss
            peak_bytes = max(peak_bytes, total_bytes)
    usage = future.result()
    return np.array([usage.seconds, sum(cpu_seconds.values()), peak_bytes / 1e9, usage.gb])


def compare_directories(directory: Path, expected_directory: Path) -> str:
    """Return the largest difference of the images, and the counts of differing labels and properties files."""
    difference, label_count, file_count = 0.0, 0, 0
    for file in expected_directory.iterdir():
        files = (directory / file.name, file)
        if file.suffix == ".pkl":
            try:
                np.testing.assert_equal(*(pickle.loads(one.read_bytes()) for one in files))
            except AssertionError:
                file_count += 1
            continue
        values, expected = (blosc2.open(str(one), mode="r")[:] for one in files)
        if file.stem.endswith("_seg"):
            label_count += np.count_nonzero(values != expected)
        else:
            difference = max(difference, np.abs(values - expected).max())
    return f"images {difference:.1e}, {label_count} labels, {file_count} properties files"


def print_comparison(name: str, step: str, stock: np.ndarray, ours: np.ndarray, difference: str) -> None:
    cells = (f"{first:.1f} / {second:.1f} ({first / second:.1f}x)" for first, second in zip(stock, ours, strict=True))
    print_row(name, step, *cells, difference)


def compare_input(name: str, arguments: argparse.Namespace) -> None:
    root, count = arguments.work.resolve() / "preprocessing" / name, arguments.processes
    os.environ.update({variable: str(root / variable) for variable in ROOT_VARIABLES})
    shutil.rmtree(root / "nnUNet_preprocessed", ignore_errors=True)
    import_dataset(name, arguments, root)
    directory = root / "nnUNet_preprocessed/Dataset001_Scans"
    planning = ["-pl", PLANNER, "-npfp", count, "--clean"]
    if spacing_mm := GENERATED.get(name, (None, None))[1]:
        planning += ["-overwrite_target_spacing", *[spacing_mm] * 3]
    preprocessing = ["-c", CONFIGURATION, "-np", count]
    whole = ("nnUNetv2_plan_and_preprocess", *planning, *preprocessing)

    ours_whole = measure_command(*whole, "-fpe", "MSRFingerprintExtractor")
    fingerprint, plans = (read_json(directory / f"{stem}.json") for stem in ("dataset_fingerprint", PLANS))
    ours = measure_command("nnUNetv2_preprocess", "-plans_name", PLANS, *preprocessing)
    data_directory = directory / plans["configurations"][CONFIGURATION]["data_identifier"]
    our_directory = data_directory.rename(directory / "ours")
    write_json(directory / f"{PLANS}.json", restore_stock_preprocessor(plans))
    stock = measure_command("nnUNetv2_preprocess", "-plans_name", PLANS, *preprocessing)
    print_comparison(name, "`nnUNetv2_preprocess`", stock, ours, compare_directories(our_directory, data_directory))

    # nnU-Net's planner, whose plans differ from ours in the patch and so in the files' chunks alone.
    stock_whole = measure_command(*(part for part in whole if part not in ("-pl", PLANNER)))
    is_equal = read_json(directory / "dataset_fingerprint.json") == fingerprint
    difference = f"fingerprint {'equal' if is_equal else 'DIFFERS'}"
    print_comparison(name, "`nnUNetv2_plan_and_preprocess`, `-fpe`", stock_whole, ours_whole, difference)
    if arguments.without_fpe:
        print_comparison(name, "`nnUNetv2_plan_and_preprocess`", stock_whole, measure_command(*whole), "")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--inputs", nargs="+", choices=[*GENERATED, "hippocampus", "acdc"], default=["512x512x100"])
    options.add_argument("--processes", type=int, default=1, help="for -np and -npfp")
    options.add_argument("--without_fpe", action="store_true", help="also our planner with nnU-Net's fingerprint step")
    arguments = options.parse_args()
    print_header("Input", "Command", "Seconds, stock / ours", "CPU seconds", "PSS, GB", "RSS, GB", "Largest difference")
    for name in arguments.inputs:
        compare_input(name, arguments)


if __name__ == "__main__":
    main()
