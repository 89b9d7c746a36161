"""Whole `nnUNetv2_msr compare` on three tools' masks, against a loop over labels with DeepMind's surface-distance.

The loop is timed on a sample of the cases. The cases repeat a few generated ones, as hard links.
"""

import csv
import resource
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import zoom

from common import Usage, command, describe_machine, format_shape, measure, parser, print_header, print_row
from evaluate import COLUMNS, PEER

SHAPE = (100, 512, 512)
ORGANS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 19, 52, 63, 64)  # 13 abdominal organs of the CT example
# The standard deviation of each tool's displacement in voxels, and its number of stray voxels.
TOOLS = {"close": (1, 0), "typical": (2, 0), "noisy": (3, 30)}
DISTINCT_CASE_COUNT = 5


def create_reference(source: sitk.Image) -> np.ndarray:
    """Upsample the organs of `source` to SHAPE, with smooth borders."""
    coarse, reference = sitk.GetArrayFromImage(source), np.zeros(SHAPE, np.uint8)
    for value, organ in enumerate(ORGANS, 1):
        image = sitk.GetImageFromArray((coarse == organ).astype(np.float32))
        spacing = np.divide(coarse.shape, SHAPE)[::-1].tolist()
        fine = sitk.Resample(image, SHAPE[::-1], sitk.Transform(), sitk.sitkLinear, (0, 0, 0), spacing)
        reference[sitk.GetArrayViewFromImage(fine) > 0.5] = value
    return reference


def displace_mask(mask: np.ndarray, deviation: float, stray_count: int, rng: np.random.Generator) -> np.ndarray:
    """Displace each slice by a smooth field, and scatter `stray_count` voxels around the organs."""
    fields = zoom(rng.normal(0, deviation, (2, 8, 16, 16)), (1, len(mask) / 8, 1, 1), order=1)
    weights = zoom(np.eye(16), (SHAPE[1] / 16, 1), order=1)
    displaced = np.empty_like(mask)
    for index, plane in enumerate(mask):
        indices = np.rint(np.indices(plane.shape) + weights @ fields[:, index] @ weights.T).astype(int)
        displaced[index] = plane[tuple(indices.clip(0, SHAPE[1] - 1))]
    strays = rng.choice(np.flatnonzero(np.roll(mask, 40, 1)), stray_count)
    displaced.flat[strays] = rng.integers(1, len(ORGANS) + 1, stray_count)
    return displaced


def write_distinct_cases(source: sitk.Image, directory: Path) -> None:
    rng, template = np.random.default_rng(0), create_reference(source)
    for index in range(DISTINCT_CASE_COUNT):
        reference = displace_mask(template, 4, 0, rng)
        masks = {name: displace_mask(reference, *errors, rng) for name, errors in TOOLS.items()}
        for name, mask in {"reference": reference, **masks}.items():
            image = sitk.GetImageFromArray(mask)
            image.SetSpacing((np.multiply(source.GetSpacing(), source.GetSize()) / SHAPE[::-1]).tolist())
            (directory / name).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, directory / name / f"{index}.nii.gz")


def link_cases(distinct: Path, case_count: int) -> Path:
    directory = distinct.with_name(f"{case_count}_cases")
    for name in ("reference", *TOOLS):
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(case_count):
            if not (file := directory / name / f"patient{index:03}.nii.gz").exists():
                file.hardlink_to(distinct / name / f"{index % DISTINCT_CASE_COUNT}.nii.gz")
    return directory


def measure_cpu(arguments: list[str]) -> tuple[Usage, float]:
    """Also return the command's user and system seconds."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return measure(arguments), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cases", type=int, nargs="+", default=[10, 50, 200], help="default: %(default)s")
    options.add_argument("--sample", type=int, default=2, help="the cases of the loop (default: %(default)s)")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    if not (distinct := arguments.work / "compare/distinct").exists():
        partial = distinct.with_name("partial")
        write_distinct_cases(sitk.ReadImage(arguments.data / "ct_examples/example_seg.nii.gz"), partial)
        partial.rename(distinct)
    sample, values = link_cases(distinct, arguments.sample), map(str, range(1, len(ORGANS) + 1))
    peer_command = [sys.executable, "-c", PEER, str(sample / "reference"), "TOOL", *values]
    start_up, start_up_cpu = measure_cpu([*peer_command[:3], str(distinct)])  # finds no case
    peers = {tool: measure_cpu([*peer_command[:4], str(sample / tool), *peer_command[5:]]) for tool in TOOLS}
    peer_seconds = sum(usage.seconds - start_up.seconds for usage, _ in peers.values()) / arguments.sample
    peer_cpu = sum(cpu - start_up_cpu for _, cpu in peers.values()) / arguments.sample
    print(f"{format_shape(SHAPE[::-1])}, {len(ORGANS)} organs, {len(TOOLS)} tools")
    headings = ("Loop, s", "Ours, s", "Ratio", "Loop, CPU s", "Ours, CPU s", "Ratio", "Peak GB", "Largest difference")
    print_header("Cases", *headings)
    for case_count in arguments.cases:
        directory = link_cases(distinct, case_count)
        tools = [f"{tool}={directory / tool}" for tool in TOOLS]
        flags = [directory / "reference", *tools, "-o", directory / "out"]
        ours, cpu = measure_cpu(command("nnUNetv2_msr", "compare", *flags))
        with (directory / "out/tables/masks_cases.csv").open() as file:
            rows = list(csv.DictReader(file))
        differences = []
        for tool, (usage, _) in peers.items():
            scores = [[float(row[column]) for column in COLUMNS] for row in rows if row["model"] == tool]
            expected = np.loadtxt(usage.output.splitlines())[: len(scores)]
            differences.append(np.abs(expected - scores[: len(expected)]).max())
        times = [
            cell
            for loop, own in ((peer_seconds * case_count, ours.seconds), (peer_cpu * case_count, cpu))
            for cell in (f"{loop:.0f}", f"{own:.1f}", f"**{loop / own:.2f}**")
        ]
        print_row(case_count, *times, f"{ours.gb:.2f}", f"{max(differences):.0e}")


if __name__ == "__main__":
    main()
