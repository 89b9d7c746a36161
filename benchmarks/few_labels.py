"""Hippocampus with 10 labelled cases: the how-to of docs/weights.md against training from scratch for as long."""

import os
import random
import shutil
import time
from pathlib import Path

from common import describe_machine, parser, prepare, print_header, print_row, run
from nnunetv2_msr.utils.files import read_json, write_json

LABELLED_CASE_COUNT = 10
FEW_LABELS, MODEL_LABELLED = "Dataset904_FewLabels", "Dataset905_FewLabelsModelLabelled"
TEACHER_MINUTES, PRETRAINING_MINUTES, FINE_TUNING_MINUTES = 1, 2, 0.5


def write_few_labels_dataset(source: Path, unlabelled: Path) -> None:
    """Fold 0 keeps its validation cases. All but ten of its training cases lose their labels."""
    split, raw = read_json(source / "splits_final.json")[0], source.with_name(FEW_LABELS)
    labelled = sorted(random.Random(0).sample(split["train"], LABELLED_CASE_COUNT))
    for directory in (raw / "imagesTr", raw / "labelsTr", unlabelled):
        directory.mkdir(parents=True)
    for case in split["train"] + split["val"]:
        keeps_labels = case in labelled + split["val"]
        shutil.copy(source / f"imagesTr/{case}_0000.nii.gz", raw / "imagesTr" if keeps_labels else unlabelled)
        if keeps_labels:
            shutil.copy(source / f"labelsTr/{case}.nii.gz", raw / "labelsTr")
    write_json(
        raw / "dataset.json",
        read_json(source / "dataset.json") | {"numTraining": LABELLED_CASE_COUNT + len(split["val"])},
    )
    write_json(raw / "splits_final.json", [{"train": labelled, "val": split["val"]}])


def main() -> None:
    arguments = parser(__doc__).parse_args()
    describe_machine(arguments.device)
    source, work = arguments.work / "raw" / prepare("hippocampus", arguments), arguments.work / "few_labels"
    for directory in (work, *arguments.work.glob("*/Dataset90[45]_FewLabels*")):
        shutil.rmtree(directory, ignore_errors=True)
    write_few_labels_dataset(source, work / "unlabelled")
    results, device = Path(os.environ["nnUNet_results"]), ("-device", arguments.device.type)

    def preprocess(dataset: str, *configurations: str) -> None:
        run("nnUNetv2_plan_and_preprocess", "-d", dataset[7:10], "-c", *configurations, "-npfp", 2, "-np", 2)

    def train(dataset: str, configuration: str, fold: str, network: str, minutes: float, **variables: str) -> Path:
        trainer = f"nnUNetTrainer{network}"
        variables |= {"nnUNet_msr_minutes": str(minutes), "nnUNet_msr_seed": "0"}
        run("nnUNetv2_train", dataset, configuration, fold, "-tr", trainer, *device, **variables)
        return results / dataset / f"{trainer}__nnUNetPlans__{configuration}"

    def print_result(name: str, model: Path, start: float) -> float:
        dice = read_json(model / "fold_0/validation/summary.json")["foreground_mean"]["Dice"]
        print_row(name, f"{(minutes := (time.monotonic() - start) / 60):.1f}", f"{100 * dice:.2f}")
        return minutes

    preprocess(FEW_LABELS, "2d", "3d_fullres")
    print_header("Model", "Minutes so far", "Dice")
    start, teachers = time.monotonic(), []
    for configuration in ("2d", "3d_fullres"):
        teachers.append(train(FEW_LABELS, configuration, "0", "MSRUNet", TEACHER_MINUTES))
        print_result(f"Teacher, MSR-UNet {configuration}", teachers[-1], start)
    run("nnUNetv2_msr", "pseudolabel", "-i", work / "unlabelled", "-d", MODEL_LABELLED[7:10], "-m", *teachers, *device)
    preprocess(MODEL_LABELLED, "3d_fullres")
    student = train(MODEL_LABELLED, "3d_fullres", "all", "UNesT", PRETRAINING_MINUTES)
    tuned = train(FEW_LABELS, "3d_fullres", "0", "UNesT", FINE_TUNING_MINUTES, nnUNet_msr_pretrained=str(student))
    minutes = print_result("UNesT, pre-trained and fine-tuned", tuned, start)
    shutil.move(tuned, work / "fine_tuned")
    start = time.monotonic()
    print_result("UNesT from scratch", train(FEW_LABELS, "3d_fullres", "0", "UNesT", round(minutes, 1)), start)


if __name__ == "__main__":
    main()
