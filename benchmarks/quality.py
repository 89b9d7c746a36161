"""How well quality_score ranks cases by Dice, which scans `predict` refuses, and what the assessment costs.

Each model is trained and calibrated on a split of fold 0's training cases, which is its fold 1. The figures are of
fold 0's validation cases. `--split 1` shows the calibration cases instead, on which settings may be chosen.
"""

import argparse
import itertools
import os
import pickle
import random
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import models
from common import DATASETS, command, describe_machine, measure, prepare, print_header, print_row, run
from degradations import FAULTS, LEGITIMATE_VARIANTS, Scan
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.evaluation.overlaps import count_overlaps
from nnunetv2_msr.inference.arrays import ArrayCase, ArrayHandler, create_array_case
from nnunetv2_msr.inference.export import Prediction
from nnunetv2_msr.inference.quality.assessment import Assessor
from nnunetv2_msr.inference.quality.calibration import load_calibration
from nnunetv2_msr.inference.quality.measurements import Measurements
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.utils.files import read_json, write_json

# The trainer, the configuration, the patients that calibrate, and the cases that are timed.
WORKLOADS = {
    "acdc": ("nnUNetTrainerMSRUNet", "2d", 20, 2),
    "hippocampus": ("nnUNetTrainerUNesT", "3d_fullres", 44, 6),
    "openkbp": ("nnUNetTrainerMSRUNet", "2d", 20, 5),
}
FAULT_COUNT, VARIANT_CASE_COUNT, FOREIGN_CASE_COUNT, DRAW_COUNT = 14, 2, 2, 1000


@dataclass(frozen=True)
class Outcome:
    case: str
    group: str  # clean, degraded, legitimate or foreign
    change: str
    dice: np.ndarray
    measurements: Measurements | None  # None if the scan was refused before the network


class MeasuringHandler(ArrayHandler):
    needs_measurements = True

    def save(self, case: ArrayCase, prediction: Prediction) -> tuple[np.ndarray, Measurements]:
        return super().save(case, prediction), prediction.measurements


def find_or_train_model(name: str, arguments: argparse.Namespace) -> Path:
    trainer, configuration, patient_count, _ = WORKLOADS[name]
    results = arguments.work / "results" / prepare(name, arguments, [configuration])
    if not any(results.glob("*/fold_1/validation/summary.json")):
        file = arguments.work / "preprocessed" / results.name / "splits_final.json"
        if not file.exists():
            run("nnUNetv2_msr", "split", "-d", results.name)
        outer = read_json(file)[0]
        patients = {case: case.split("_")[0] if name == "acdc" else case for case in outer["train"]}
        selected = random.Random(0).sample(sorted(set(patients.values())), patient_count)
        validation = [case for case in patients if patients[case] in selected]
        write_json(file, [outer, {"train": sorted(patients.keys() - validation), "val": validation}])
        options = ("-tr", trainer, "-device", arguments.device, "--c")
        run("nnUNetv2_train", results.name, configuration, 1, *options, nnUNet_msr_minutes=str(arguments.minutes))
    return min(results.glob("*/fold_1/validation/summary.json")).parents[2]


def read_scans(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Scan]]:
    raw = arguments.work / "raw" / DATASETS[name]
    for case in read_json(arguments.work / "preprocessed" / raw.name / "splits_final.json")[arguments.split]["val"]:
        yield case, Scan.read(raw / f"imagesTr/{case}_0000.nii.gz", raw / f"labelsTr/{case}.nii.gz")


def iterate_inputs(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, str, str, Scan]]:
    """Yield the case, the group, the change and the scan."""
    scans, rng = (
        dict(read_scans(name, arguments)),
        np.random.default_rng(zlib.crc32(f"{name}{arguments.split}".encode())),
    )
    yield from ((case, "clean", "", scan) for case, scan in scans.items())
    pairs = zip(scans, itertools.cycle(FAULTS), strict=False)
    for case, degrade in itertools.islice(pairs, FAULT_COUNT):
        yield case, "degraded", degrade.__name__, degrade(scans[case], rng.uniform(0.5, 1), rng)
    for change in LEGITIMATE_VARIANTS:
        for case in rng.choice(list(scans), VARIANT_CASE_COUNT, replace=False).tolist():
            yield case, "legitimate", change.__name__, change(scans[case], rng)
    # A scan of another data set is cropped to 1.5 times this one's size, which bounds the time.
    extent = 1.5 * np.median([np.multiply(scan.image.shape, scan.spacing) for scan in scans.values()], axis=0)
    for other in sorted(WORKLOADS.keys() - {name}):
        for case, scan in itertools.islice(read_scans(other, arguments), 0, 2 * FOREIGN_CASE_COUNT, 2):
            margins = np.maximum(scan.image.shape - extent / scan.spacing, 0).astype(int) // 2
            scan = scan.crop(*(slice(margin, -margin or None) for margin in margins))
            yield case, "foreign", other, replace(scan, labels=np.zeros_like(scan.labels))


def load_outcomes(name: str, directory: Path, arguments: argparse.Namespace) -> list[Outcome]:
    """Predict each input once. Delete the cache after a change to the measurements or to the intensity check."""
    if not (file := arguments.work / f"{name}_{arguments.split}.pkl").exists():
        model, outcomes = Predictor(directory, device=arguments.device, assess_quality=False)._model, []
        handler = MeasuringHandler(model, return_probabilities=False)
        with model.pipeline.configure_process():
            for *description, scan in iterate_inputs(name, arguments):
                try:
                    case = create_array_case(model, scan.image, scan.spacing, scan.orientation, None)
                    ((mask, measurements),) = model.pipeline.predict([case], handler)
                except UserError:
                    mask, measurements = np.zeros_like(scan.labels), None
                dice = count_overlaps(scan.labels, mask, model.context.foreground_labels, None).dice
                outcomes.append((*description, dice, measurements))
        file.write_bytes(pickle.dumps(outcomes))
    return [Outcome(*values) for values in pickle.loads(file.read_bytes())]


def create_assessors(directory: Path) -> dict[str, Assessor]:
    """The second one knows only what nnU-Net's own validation leaves in a model's directory."""
    context = TrainedModel(ModelDirectory(directory)).context
    calibration = load_calibration(ModelDirectory(directory), context)
    stock = replace(calibration, cases=[replace(case, measurements=None) for case in calibration.cases])
    parts = {"calibrated": calibration, "uncalibrated": stock}
    return {name: Assessor(context, part, accept_unfamiliar=True) for name, part in parts.items()}


def draw_mixtures(outcomes: Sequence[Outcome], rng: np.random.Generator) -> Iterator[list[int]]:
    """Yield indices that hold each case once, with a random fifth of the cases degraded."""
    clean = {one.case: index for index, one in enumerate(outcomes) if one.group == "clean"}
    degraded = {one.case: index for index, one in enumerate(outcomes) if one.group == "degraded"}
    for _ in range(DRAW_COUNT):
        cases = rng.choice(list(degraded), round(len(clean) / 5), replace=False)
        yield list((clean | {case: degraded[case] for case in cases}).values())


def print_ranking(outcomes: dict[str, list[Outcome]], assessors: dict[str, dict[str, Assessor]]) -> None:
    def format_correlations(pairs: np.ndarray) -> str:
        values = [spearmanr(*pair).statistic for pair in pairs]
        return "{:.2f} ({:.2f} to {:.2f})".format(np.mean(values), *np.quantile(values, (0.05, 0.95)))

    print_header("Data set", "Score", "Spearman", "Clean only", "Degraded only", "Mean error, clean", "Degraded")
    draws = defaultdict(list)
    for name, results in outcomes.items():
        results = [one for one in results if one.group in ("clean", "degraded") and one.measurements]
        dice, is_clean = np.array([np.nanmean(one.dice) for one in results]), np.array([not x.change for x in results])
        scores = {
            kind: np.array([assessor.assess(one.measurements).quality_score for one in results])
            for kind, assessor in assessors[name].items()
        }
        scores["soft Dice"] = np.array([np.mean([x.soft_dice for x in one.measurements.structures]) for one in results])
        mixtures = np.array(list(draw_mixtures(results, np.random.default_rng(0))))
        for kind, values in scores.items():
            draws[kind].append(np.stack([values[mixtures], dice[mixtures]], axis=1))
            print_row(
                f"{name}, {is_clean.sum()} cases, Dice {dice[is_clean].mean():.2f} ± {dice[is_clean].std():.2f}",
                kind,
                format_correlations(draws[kind][-1]),
                *(f"{spearmanr(values[part], dice[part]).statistic:.2f}" for part in (is_clean, ~is_clean)),
                *(f"{np.abs(values - dice)[part].mean():.3f}" for part in (is_clean, ~is_clean)),
            )
    for kind, parts in draws.items():
        print_row("All together", kind, format_correlations(np.concatenate(parts, axis=-1)), *[""] * 4)


def print_flags(outcomes: dict[str, list[Outcome]], assessors: dict[str, dict[str, Assessor]]) -> None:
    counts = defaultdict(Counter)
    for name, results in outcomes.items():
        clean_dice = {one.case: np.nanmean(one.dice) for one in results if one.group == "clean"}
        for one, (kind, assessor) in itertools.product(results, assessors[name].items()):
            group = f"legitimate: {one.change}" if one.group == "legitimate" else one.group
            if group == "degraded":
                group += ", Dice over 0.1 lower" if np.nanmean(one.dice) < clean_dice[one.case] - 0.1 else ", others"
            flags = assessor.assess(one.measurements).flags if one.measurements else ["unfamiliar_scan"]
            counts[kind, group]["failed" if "unfamiliar_scan" in flags else "flagged" if flags else "neither"] += 1
    print_header("Model", "Scans", "Failed", "Flagged", "Neither")
    for labels, count in sorted(counts.items()):
        print_row(*labels, count["failed"], count["flagged"], count["neither"])


def print_overhead(directories: dict[str, Path], arguments: argparse.Namespace) -> None:
    """Run the whole command with and without the assessment, in turns. Each figure is the lowest of its runs."""
    print_header("Data set", "Cases", "CPU seconds without", "With", "Seconds without", "With", "MB without", "With")
    for name, directory in directories.items():
        raw, usage = arguments.work / "raw" / DATASETS[name], defaultdict(list)
        with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
            (scans := Path(scratch, "scans")).mkdir()
            for case, _ in itertools.islice(read_scans(name, arguments), WORKLOADS[name][3]):
                (scans / f"{case}_0000.nii.gz").symlink_to((raw / f"imagesTr/{case}_0000.nii.gz").resolve())
            for index, flags in enumerate([("--disable_quality",), ()] * arguments.repeats):
                options = ("-i", scans, "-o", Path(scratch, str(index)), "-m", directory, "-device", arguments.device)
                start = sum(os.times()[2:4])  # the children's CPU seconds
                used = measure(command("nnUNetv2_msr", "predict", *options, *flags))
                usage[flags].append((sum(os.times()[2:4]) - start, used.seconds, 1000 * used.gb))
        figures = np.min(list(usage.values()), axis=1).T.ravel()
        print_row(name, WORKLOADS[name][3], *(f"{value:.1f}" for value in figures))


def main() -> None:
    parser = models.parser(__doc__)
    parser.add_argument("--split", type=int, choices=(0, 1), default=0)
    parser.add_argument("--repeats", type=int, default=2, help="of the timing; 0 skips it")
    arguments = parser.parse_args()
    arguments.work = arguments.work.resolve() / "quality"  # its splits differ from the other benchmarks'
    arguments.work.mkdir(parents=True, exist_ok=True)
    describe_machine(arguments.device)
    directories = {name: find_or_train_model(name, arguments) for name in WORKLOADS}
    outcomes = {name: load_outcomes(name, directory, arguments) for name, directory in directories.items()}
    assessors = {name: create_assessors(directory) for name, directory in directories.items()}
    print_ranking(outcomes, assessors)
    print_flags(outcomes, assessors)
    if arguments.repeats:
        print_overhead(directories, arguments)


if __name__ == "__main__":
    main()
