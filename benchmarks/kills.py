"""Kills a run repeatedly, every second time during a save, and resumes it with --c. Fails if any progress is lost."""

import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from common import command, parser, prepare, run
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, read_checkpoint
from nnunetv2_msr.model.directory import FINAL_CHECKPOINT, FoldDirectory

EPOCHS, ITERATIONS = 150, 3
SETTINGS = {"epochs": EPOCHS, "iterations": ITERATIONS, "batch_size": 4, "seed": 0}


def kill_once(train: list[str], variables: dict[str, str], fold: Path, delay: float, while_saving: bool) -> bool:
    """Return whether the kill interrupted a save."""
    environment = os.environ | variables | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(train, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stdout or () if ": Epoch " in line)
        time.sleep(delay)
        while while_saving and process.poll() is None and not any(fold.glob(".checkpoint*")):
            time.sleep(0.001)
        if process.poll() is not None:
            raise SystemExit("The run ended before it could be killed.")
        os.killpg(process.pid, signal.SIGKILL)
    return any(fold.glob(".checkpoint*"))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--kills", type=int, default=20)
    arguments = options.parse_args()
    dataset, rng = prepare("hippocampus", arguments), random.Random(0)
    train = ["nnUNetv2_train", dataset, "2d", 0, "-tr", "nnUNetTrainerUNetControl", "-device", arguments.device]
    settings = {f"nnUNet_msr_{name}": str(value) for name, value in SETTINGS.items()}
    with tempfile.TemporaryDirectory() as killed, tempfile.TemporaryDirectory() as uninterrupted:
        fold = Path(dataset, "nnUNetTrainerUNetControl__nnUNetPlans__2d", "fold_0")
        variables, partial_save_count = settings | {"nnUNet_results": killed}, 0
        for kill in range(arguments.kills):
            partial_save_count += kill_once(
                command(*train, "--c"), variables, killed / fold, rng.uniform(0, 1), kill % 2 == 1
            )
            steps = {
                path.name: read_checkpoint(path)[PROGRESS_KEY]["steps"]
                for path in FoldDirectory(killed / fold).list_checkpoints()
            }
            print(f"Kill {kill + 1}: every checkpoint opens: {steps}", flush=True)
        run(*train, "--c", **variables)
        run(*train, **settings, nnUNet_results=uninterrupted)
        final, expected = (
            read_checkpoint(directory / fold / FINAL_CHECKPOINT) for directory in (killed, uninterrupted)
        )
    lengths = {len(values) for values in final["logging"].values()}
    if lengths != {EPOCHS}:
        raise SystemExit(f"The log has {lengths} entries for {EPOCHS} epochs.")
    is_equal = all(map(torch.equal, final["network_weights"].values(), expected["network_weights"].values()))
    print(f"{arguments.kills} kills, {partial_save_count} during a save. Each of {EPOCHS} epochs is logged once.")
    print(f"The weights equal an undisturbed run's: {is_equal}")


if __name__ == "__main__":
    main()
