"""What the benchmarks share: the machine's description, tables, and data sets in a scratch folder."""

import argparse
import math
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import SimpleITK as sitk
import torch
from filelock import FileLock

from nnunetv2_msr.backends import select_device
from nnunetv2_msr.benchmark.jobs.usage import get_device_name
from nnunetv2_msr.datasets.paths import ROOT_VARIABLES
from nnunetv2_msr.ops.precision import has_native_bfloat16
from nnunetv2_msr.phantoms import write_dataset
from nnunetv2_msr.runtime.threads import count_allocated_cores
from nnunetv2_msr.utils.files import read_json, write_json

DATASETS = {"hippocampus": "Dataset004_Hippocampus", "acdc": "Dataset027_ACDC", "phantoms": "Dataset900_Phantoms"}
DATASETS |= {"openkbp": "Dataset028_OpenKBP", "ct14": "Dataset914_CT", "ct118": "Dataset918_CT"}
CT_CASE_COUNT, CT_SIZE = 10, 192


def parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("-device", type=torch.device, default=select_device())
    if data:
        result.add_argument("--work", type=Path, required=True, help="scratch folder; preprocessed data is reused")
        result.add_argument(
            "--data", type=Path, help="folder that holds hippocampus/, acdc/ or openkbp/ in Decathlon layout"
        )
    return result


def describe_machine(device: torch.device) -> None:
    print(f"{get_device_name(device)}, native bfloat16: {has_native_bfloat16(device)}, torch {torch.__version__}")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def command(name: str, *arguments: object) -> list[str]:
    return [shutil.which(name, path=sysconfig.get_path("scripts")) or name, *map(str, arguments)]


def run(name: str, *arguments: object, **variables: str) -> str:
    result = subprocess.run(command(name, *arguments), env=os.environ | variables, capture_output=True, text=True)
    if result.returncode or "implementation runs instead" in result.stderr or "kernels failed" in result.stdout:
        raise SystemExit(result.stdout[-2000:] + result.stderr[-4000:])
    return result.stdout


class Usage(NamedTuple):
    seconds: float
    gb: float  # the peak resident size of all its processes
    output: str


def measure(arguments: list[str], limit: float = math.inf) -> Usage:
    """Memory is sampled every 20 ms. A command that takes over `limit` seconds is killed."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak, listed = time.monotonic(), 0, 0.0
        family = [process := psutil.Popen(arguments, stdout=output, stderr=errors)]
        while process.poll() is None and time.monotonic() - start <= limit:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > listed + 0.3:  # listing costs far more than sampling
                    family, listed = [process, *process.children(recursive=True)], time.monotonic()
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.02)
        seconds = time.monotonic() - start
        for one in family:
            with suppress(psutil.NoSuchProcess):
                one.kill()
        output.seek(0)
        errors.seek(0)
        if process.wait() and seconds <= limit:
            raise SystemExit(output.read()[-2000:] + errors.read()[-4000:])
        return Usage(seconds, peak / 1e9, output.read())


def _import(source: Path, raw: Path) -> None:
    if not raw.exists():
        run("nnUNetv2_msr", "import", source, "-d", raw.name[7:10], "--name", raw.name[11:])
    for split in source.glob("split_*.json"):
        shutil.copyfile(split, raw / "splits_final.json")


def draw_ct(
    rng: np.random.Generator, class_count: int, shape: Sequence[int], spacing: Sequence[float] = (1, 1, 1)
) -> tuple[np.ndarray, np.ndarray]:
    """Return a noisy scan of random 16 mm cubes, whose intensity states their class, and its labels."""
    indices = [(np.arange(size) * step // 16).astype(int) for size, step in zip(shape, spacing, strict=True)]
    cells = rng.integers(class_count, size=[axis[-1] + 1 for axis in indices], dtype=np.uint8)
    labels = (cells * (rng.random(cells.shape) < 0.3))[np.ix_(*indices)]
    return rng.integers(-50, 50, shape, dtype=np.int16) + 1400 // class_count * labels.astype(np.int16) - 200, labels


def _write_ct_dataset(raw: Path, class_count: int) -> None:
    """nnU-Net plans 128x128x128 patches for these scans, which serve for speed alone."""
    rng = np.random.default_rng(0)
    for index in range(CT_CASE_COUNT):
        image, labels = draw_ct(rng, class_count, [CT_SIZE] * 3)
        for array, file in ((image, raw / f"imagesTr/c{index}_0000.nrrd"), (labels, raw / f"labelsTr/c{index}.nrrd")):
            file.parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array), file)
    names = {"background": 0} | {f"structure_{label}": label for label in range(1, class_count)}
    description = {"channel_names": {"0": "CT"}, "labels": names, "numTraining": CT_CASE_COUNT, "file_ending": ".nrrd"}
    write_json(raw / "dataset.json", description)


def set_unet_widths(configuration: dict[str, Any], widths: list[int]) -> None:
    """Give a 3D configuration an isotropic U-Net with one stage for each width."""
    stage_count = len(widths)
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": stage_count,
        "features_per_stage": widths,
        "kernel_sizes": [[3] * 3] * stage_count,
        "strides": [[1] * 3] + [[2] * 3] * (stage_count - 1),
        "n_conv_per_stage": [2] * stage_count,
        "n_conv_per_stage_decoder": [2] * (stage_count - 1),
    }


def _set_ct_patch(plans_file: Path) -> None:
    """With many classes the planner shrinks the patch. The workloads are to differ in their classes alone."""
    plans = read_json(plans_file)
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": [128] * 3, "batch_size": 2}
    set_unet_widths(configuration, [32, 64, 128, 256, 320, 320])
    write_json(plans_file, plans)


def prepare(name: str, arguments: argparse.Namespace, configurations: Sequence[str] = ("2d", "3d_fullres")) -> str:
    """Import, plan and preprocess a data set with stock nnU-Net, unless that is done. Returns nnU-Net's name for it."""
    work, dataset = arguments.work.resolve(), DATASETS[name]
    os.environ.update({variable: str(work / variable.removeprefix("nnUNet_")) for variable in ROOT_VARIABLES})
    raw, preprocessed = work / "raw" / dataset, work / "preprocessed" / dataset
    with FileLock(work / f"{dataset}.lock"):
        missing = [item for item in configurations if not (preprocessed / f"nnUNetPlans_{item}").exists()]
        if not missing:
            return dataset
        if name == "phantoms":
            write_dataset(raw, training=40, test=0, shape=(48, 256, 256))
        elif name.startswith("ct"):
            _write_ct_dataset(raw, int(name.removeprefix("ct")))
        elif arguments.data is None:
            raise SystemExit(f"{name} needs --data.")
        else:
            _import(arguments.data / name, raw)
        cores = min(count_allocated_cores(), 4)
        run("nnUNetv2_plan_and_preprocess", "-d", dataset[7:10], "-c", *missing, "-npfp", cores, "-np", cores)
        if name.startswith("ct"):
            _set_ct_patch(preprocessed / "nnUNetPlans.json")
    return dataset
