"""What fewer mirrors and tiles save in time and cost in Dice, on the validation cases of fold 0."""

import tempfile
import time
from pathlib import Path

import numpy as np

import models
from common import describe_machine, print_header, print_row
from nnunetv2_msr import Predictor
from nnunetv2_msr.utils.files import read_json
from predict import compute_case_dice

OPTIONS = {
    "": {},
    "--mirror_axes 0": {"mirror": [0]},
    "--disable_tta": {"mirror": False},
    "-step_size 1": {"step_size": 1},
    "--disable_tta -step_size 1": {"mirror": False, "step_size": 1},
}


def main() -> None:
    arguments = models.parser(__doc__).parse_args()
    describe_machine(arguments.device)
    print_header("Model", "Flags", "Seconds a case", "Dice", "Change")
    for name, model in (
        ("Stock U-Net, Hippocampus 3D", models.stock("hippocampus", "3d_fullres", arguments)),
        ("MSR-UNet, ACDC 2D", models.trained("acdc", "nnUNetTrainerMSRUNet", "2d", arguments)),
    ):
        raw, scores = arguments.work.resolve() / "raw" / model.parent.name, []
        cases = read_json(arguments.work / "preprocessed" / raw.name / "splits_final.json")[0]["val"]
        for flags, options in OPTIONS.items():
            predictor = Predictor(model, folds=[0], device=arguments.device, **options)
            with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
                (scans := Path(directory, "scans")).mkdir()
                for file in (f"{case}_0000.nii.gz" for case in cases):
                    (scans / file).symlink_to(raw / "imagesTr" / file)
                start = time.monotonic()
                results = predictor.predict_folder(scans, Path(directory, "masks"))
                seconds = (time.monotonic() - start) / len(cases)
                scores.append(
                    np.mean(
                        [
                            compute_case_dice(raw / "labelsTr" / result.mask, Path(directory, "masks", result.mask))
                            for result in results
                        ]
                    )
                )
            print_row(
                name, flags and f"`{flags}`", f"{seconds:.2f}", f"{scores[-1]:.4f}", f"{scores[-1] - scores[0]:+.4f}"
            )


if __name__ == "__main__":
    main()
