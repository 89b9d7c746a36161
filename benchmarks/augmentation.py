"""The control's Dice at equal steps, with our batched augmentation and with nnU-Net's own workers."""

import contextlib
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from common import describe_machine, parser, prepare, print_header, print_row
from nnunetv2_msr.training.trainers import nnUNetTrainerUNetControl
from nnunetv2_msr.utils.files import read_json


class StockAugmentation(nnUNetTrainerUNetControl):
    def get_dataloaders(self) -> tuple[Any, Any]:
        return nnUNetTrainer.get_dataloaders(self)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--dataset", default="hippocampus")
    options.add_argument("--configuration", default="2d")
    options.add_argument("--batch-size", type=int, default=16)
    options.add_argument("--steps", type=int, default=400)
    options.add_argument("--seeds", type=int, default=3)
    arguments = options.parse_args()
    describe_machine(arguments.device)
    dataset = prepare(arguments.dataset, arguments)
    directory = arguments.work / "preprocessed" / dataset
    print_header("Augmentation", "Dice of each seed", "Mean", "Standard deviation")
    for name, trainer_class in (("Ours", nnUNetTrainerUNetControl), ("Stock", StockAugmentation)):
        scores = []
        for seed in range(arguments.seeds):
            plans = read_json(directory / "nnUNetPlans.json")
            recipe = {"epochs": 1, "iterations": arguments.steps, "seed": seed}
            plans["configurations"][arguments.configuration]["msr"] = {
                "batch_size": arguments.batch_size,
                "recipe": recipe,
            }
            with tempfile.TemporaryDirectory() as results, contextlib.redirect_stdout(None):
                os.environ["nnUNet_results"] = results
                trainer = trainer_class(
                    plans, arguments.configuration, 0, read_json(directory / "dataset.json"), arguments.device
                )
                trainer.run_training()
                trainer.perform_actual_validation()
                scores.append(
                    read_json(Path(trainer.output_folder, "validation/summary.json"))["foreground_mean"]["Dice"]
                )
        scores_text = ", ".join(f"{score:.4f}" for score in scores)
        print_row(name, scores_text, f"{statistics.mean(scores):.4f}", f"{statistics.stdev(scores):.4f}")


if __name__ == "__main__":
    main()
