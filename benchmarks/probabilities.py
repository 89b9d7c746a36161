"""Saving a trained model's probabilities, exact and rounded, against nnU-Net's np.savez_compressed."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import models
from common import describe_machine, print_header, print_row
from nnunetv2_msr import Predictor
from nnunetv2_msr.inference.probabilities import save_probabilities
from nnunetv2_msr.inference.spool import ROUNDED, ProbabilityMode, Spool
from predict import list_held_out_first

CASE_COUNT = 10


def save_array(directory: Path, mode: ProbabilityMode, array: np.ndarray) -> None:
    spool = Spool(array.shape, directory, mode)
    spool[:, :, :, :] = array
    save_probabilities(spool, {}, directory, "saved")


def main() -> None:
    arguments = models.parser(__doc__).parse_args()
    describe_machine(arguments.device)
    model = models.trained("acdc", "nnUNetTrainerMSRUNet", "2d", arguments)
    scans = list_held_out_first(model, arguments.work)[:CASE_COUNT]
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        directory, cases = Path(name), [scan.name.removesuffix("_0000.nii.gz") for scan in scans]
        predictor = Predictor(model, folds=[0], device=arguments.device.type)
        predictor.predict_folder(scans[0].parent, directory, cases=cases, save_probabilities=True)
        arrays = [np.load(directory / f"{case}.npz")["probabilities"] for case in cases]
        writers = {
            "Stock": lambda array: np.savez_compressed(directory / "saved.npz", probabilities=array),
            "Ours": partial(save_array, directory, True),
            "Ours, rounded": partial(save_array, directory, ROUNDED),
        }
        print_header("Writer", "Seconds", "MB", "Voxels with another label")
        for label, write in writers.items():
            seconds = size = changed = 0
            for array in arrays:
                start = time.monotonic()
                write(array)
                seconds += time.monotonic() - start
                size += (directory / "saved.npz").stat().st_size
                changed += np.count_nonzero(
                    np.load(directory / "saved.npz")["probabilities"].argmax(0) != array.argmax(0)
                )
            print_row(label, f"{seconds:.2f}", f"{size / 1e6:.1f}", f"{changed} of {sum(a[0].size for a in arrays)}")


if __name__ == "__main__":
    main()
