"""Whole `nnUNetv2_msr predict` against whole `nnUNetv2_predict`, with the same model, flags and cases."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import models
from common import command, describe_machine, measure, print_header, print_row
from nnunetv2_msr.evaluation.overlaps import count_overlaps
from nnunetv2_msr.utils.files import read_json

# A part's data, configuration and trainer. Without a trainer it is a stock U-Net.
PARTS = {
    "hippocampus-3d": ("hippocampus", "3d_fullres", None),
    "ct": ("hippocampus", "3d_fullres", None),
    "msr-unet": ("acdc", "2d", "nnUNetTrainerMSRUNet"),
    "unest": ("hippocampus", "3d_fullres", "nnUNetTrainerUNesT"),
    "acdc-2d": ("acdc", "2d", None),
    "acdc-3d": ("acdc", "3d_fullres", None),
}


def list_held_out_first(model: Path, work: Path) -> list[Path]:
    dataset = model.parent.name
    split = read_json(work / "preprocessed" / dataset / "splits_final.json")[0]
    return [work / "raw" / dataset / "imagesTr" / f"{case}_0000.nii.gz" for case in split["val"] + split["train"]]


def create_predict_flags(model: Path, fold_count: int, device: object) -> tuple[object, ...]:
    trainer, plans, configuration = model.name.split("__")
    flags = ("-d", model.parent.name, "-tr", trainer, "-p", plans, "-c", configuration)
    return (*flags, "-f", *range(fold_count), "-device", device)


def predict_with_both(model: Path, scans: Path, folds: int, arguments: argparse.Namespace) -> tuple[float, float]:
    flags = (*create_predict_flags(model, folds, arguments.device), "-i", scans)
    ours = measure(
        command("nnUNetv2_msr", "predict", *flags, "-o", scans.with_name("ours"), "--orientation", "as_stored")
    )
    return measure(command("nnUNetv2_predict", *flags, "-o", scans.with_name("stock"))).seconds, ours.seconds


def compute_case_dice(first: Path, second: Path) -> float:
    masks = [sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in (first, second)]
    labels = np.union1d(*masks)[1:].tolist()
    return float(count_overlaps(*masks, labels, None).dice.mean()) if labels else 1.0


def measure_agreement(directory: Path, labels: Path) -> tuple[str, str]:
    names = [file.name for file in (directory / "stock").glob("*.nii.gz")]
    between = [compute_case_dice(directory / "stock" / name, directory / "ours" / name) for name in names]
    stock, ours = (
        np.mean([compute_case_dice(labels / name, directory / side / name) for name in names])
        for side in ("stock", "ours")
    )
    return f"{np.mean(between):.4f} ({min(between):.4f})", f"{stock:.4f}, {ours - stock:+.5f}"


def main() -> None:
    options = models.parser(__doc__)
    options.add_argument("parts", nargs="*", default=list(PARTS)[:5], help=f"of: {', '.join(PARTS)}")
    options.add_argument("--folds", type=int, nargs="+", default=[1, 5])
    options.add_argument("--cases", type=int, nargs="+", default=[1, 40])
    arguments = options.parse_args()
    describe_machine(arguments.device)
    columns = ("Stock, s", "Ours, s", "Ratio", "Dice between them (worst case)", "Stock's Dice, and our change")
    print_header("Model", "Folds", "Cases", *columns)
    for part in arguments.parts:
        data, configuration, trainer = PARTS[part]
        if trainer:
            model = models.trained(data, trainer, configuration, arguments)
        else:
            model = models.stock(data, configuration, arguments)
        cases = list_held_out_first(model, arguments.work)
        sizes = [(folds, count) for folds in arguments.folds for count in arguments.cases]
        if part == "ct":
            name, widths = "nnUNetTrainerNoMirroring__WholeBody__3d_fullres", [32, 64, 128, 256, 320, 320]
            model, sizes = models.untrained(model, name, 118, 128, widths, "CTNormalization"), [(1, 1)]
            cases = [arguments.work / "ct_0000.nii.gz"]
            series = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(arguments.data / "ct_examples/example_ct_dicom"))
            sitk.WriteImage(sitk.ReadImage(series), cases[0])
        for folds, count in sizes:
            with tempfile.TemporaryDirectory(dir=arguments.work) as name:
                scans = Path(name, "scans")
                scans.mkdir()
                for file in cases[:count]:
                    shutil.copy(file, scans)
                stock, ours = predict_with_both(model, scans, folds, arguments)
                dice = ("", "") if part == "ct" else measure_agreement(Path(name), cases[0].parents[1] / "labelsTr")
            print_row(part, folds, count, f"{stock:.1f}", f"{ours:.1f}", f"**{stock / ours:.2f}**", *dice)


if __name__ == "__main__":
    main()
