"""Whole `nnUNetv2_msr evaluate` against a script that loops over cases and labels with DeepMind's surface-distance."""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import map_coordinates, zoom

from common import command, describe_machine, format_shape, measure, parser, print_header, print_row

PEER = """
import sys, pathlib, numpy as np, SimpleITK as sitk, surface_distance as sd
for file in sorted(pathlib.Path(sys.argv[1]).glob("*.nii.gz")):
    images = [sitk.ReadImage(path) for path in (file, pathlib.Path(sys.argv[2], file.name))]
    reference, predicted = map(sitk.GetArrayFromImage, images)
    for label in map(int, sys.argv[3:]):
        masks = reference == label, predicted == label
        distances = sd.compute_surface_distances(*masks, images[0].GetSpacing()[::-1])
        print(sd.compute_dice_coefficient(*masks), sd.compute_robust_hausdorff(distances, 95),
              sd.compute_surface_dice_at_tolerance(distances, 2), sd.compute_robust_hausdorff(distances, 100),
              np.mean(sd.compute_average_surface_distance(distances)))
"""
COLUMNS = ("dice", "hd95_mm", "nsd", "hd_mm", "msd_mm")
# Cases, how often the slices are repeated, and stray voxels in each prediction.
RUNS = [(20, 1, 0), (20, 1, 30), (4, 10, 0), (1, 1, 0)]


def write_masks(source: sitk.Image, directory: Path, case_count: int, repeat_count: int, stray_count: int) -> list[int]:
    """A prediction is the reference, warped by a smooth field of a few voxels. The peer cannot score a lost label."""
    rng, mask = np.random.default_rng(0), sitk.GetArrayFromImage(source)
    labels = np.unique(mask)[1:]
    for case in range(case_count):
        shifts = [
            zoom(rng.normal(0, size, (2, 8, 8)), np.divide(mask.shape, (2, 8, 8)), order=1) for size in (0.3, 2, 2)
        ]
        warped = map_coordinates(mask, np.indices(mask.shape) + shifts, order=0, mode="nearest")
        warped = np.where(np.isin(mask, np.setdiff1d(labels, warped)), mask, warped)
        warped.flat[rng.choice(np.flatnonzero(np.roll(mask, 40, 1)), stray_count)] = rng.choice(labels, stray_count)
        for name, array in (("reference", mask), ("predicted", warped)):
            image = sitk.GetImageFromArray(np.repeat(array, repeat_count, axis=0))
            image.SetSpacing(source.GetSpacing())
            (directory / name).mkdir(exist_ok=True)
            sitk.WriteImage(image, directory / name / f"{case:02}.nii.gz")
    return labels.tolist()


def main() -> None:
    arguments = parser(__doc__).parse_args()
    describe_machine(arguments.device)
    source = sitk.ReadImage(arguments.data / "ct_examples/example_seg_dicom.nii.gz")
    print_header("Cases", "Size", "Labels", "Stray voxels", "Peer, s", "Ours, s", "Ratio", "Largest difference")
    for case_count, repeat_count, stray_count in RUNS:
        with tempfile.TemporaryDirectory(dir=arguments.work) as name:
            labels = write_masks(source, directory := Path(name), case_count, repeat_count, stray_count)
            directories = (directory / "reference", directory / "predicted")
            peer, _, text = measure([sys.executable, "-c", PEER, *map(str, (*directories, *labels))])
            ours = measure(command("nnUNetv2_msr", "evaluate", *directories, "-o", directory / "out")).seconds
            with (directory / "out/metrics.csv").open() as file:
                scores = [[float(row[column]) for column in COLUMNS] for row in csv.DictReader(file)]
        difference = np.abs(np.loadtxt(text.splitlines()) - scores).max()
        size = format_shape(np.multiply(source.GetSize(), (1, 1, repeat_count)))
        print_row(
            case_count,
            size,
            len(labels),
            stray_count,
            f"{peer:.1f}",
            f"{ours:.1f}",
            f"**{peer / ours:.2f}**",
            f"{difference:.0e}",
        )


if __name__ == "__main__":
    main()
