"""The peak memory of all processes of `nnUNetv2_msr predict`, for untrained 3D U-Nets with many classes."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import models
from common import command, describe_machine, format_shape, measure, print_header, print_row

NETWORKS = {"small": (96, [16, 32, 64, 128]), "full": (128, [32, 64, 128, 256, 320, 320])}
# Classes, normalisation, and the scan's size and spacing as x, y, z.
SCANS = {
    "brain": (133, "ZScoreNormalization", (181, 217, 181), (1.0, 1.0, 1.0)),
    "body": (118, "CTNormalization", (512, 512, 600), (0.8, 0.8, 1.0)),
}
RUNS = [("brain", "small", 1), ("brain", "small", 5), ("brain", "full", 1), ("body", "small", 1)]


def main() -> None:
    options = models.parser(__doc__)
    arguments = options.parse_args()
    describe_machine(arguments.device)
    print_header("Scan", "Classes", "U-Net", "Folds", "Peak, GB", "Seconds")
    source = models.stock("hippocampus", "3d_fullres", arguments)
    for scan, network, folds in RUNS:
        classes, scheme, size, spacing = SCANS[scan]
        model = models.untrained(source, f"{scan}_{network}", classes, *NETWORKS[network], scheme)
        with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
            # No voxel is 0, so nothing is cropped.
            image = sitk.GetImageFromArray(np.random.default_rng(0).integers(-500, 500, size[::-1], np.int16) | 1)
            image.SetSpacing(spacing)
            sitk.WriteImage(image, Path(directory, "scan.nii.gz"))
            flags = (
                "-i",
                Path(directory, "scan.nii.gz"),
                "-o",
                Path(directory, "masks"),
                "-m",
                model,
                "-f",
                *range(folds),
            )
            usage = measure(
                command("nnUNetv2_msr", "predict", *flags, "--orientation", "as_stored", "-device", arguments.device)
            )
        print_row(format_shape(size), classes, network, folds, f"**{usage.gb:.2f}**", round(usage.seconds))


if __name__ == "__main__":
    main()
