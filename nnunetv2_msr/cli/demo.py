"""`nnUNetv2_msr demo`: a benchmark on generated scans, in a new directory."""

import argparse
import itertools
import os
import shlex
from pathlib import Path

from nnunetv2_msr.cli import benchmark
from nnunetv2_msr.cli.common import add_device
from nnunetv2_msr.datasets.paths import ROOT_VARIABLES
from nnunetv2_msr.utils.settings import Positive, parse_value

BENCHMARK_FLAGS = "-d 1 --models nnUNetTrainerMSRUNet:2d nnUNetTrainerUNesT:3d_fullres -f 0 1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        dest="output",
        type=Path,
        default=Path("msr_demo"),
        help="the directory that receives run_1, run_2 and so on (default: %(default)s)",
    )
    add_device(parser)
    parser.add_argument(
        "--minutes", type=float, default=0.3, help="the training time of each fold (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    from nnunetv2_msr.phantoms import write_dataset

    minutes = parse_value(arguments.minutes, Positive, "--minutes")
    candidates = (arguments.output.resolve() / f"run_{number}" for number in itertools.count(1))
    directory = next(path for path in candidates if not path.exists())
    write_dataset(directory / "raw" / "Dataset001_Phantoms", training=20, test=6, shape=(24, 48, 48))
    for name in [name for name in os.environ if name.lower().startswith("nnunet_")]:
        del os.environ[name]
    os.environ.update({name: str(directory / name.removeprefix("nnUNet_")) for name in ROOT_VARIABLES})
    flags = [*BENCHMARK_FLAGS.split(), "--minutes", str(minutes), "-o", str(directory)]
    flags += ["-device", arguments.device] if arguments.device else []
    print(f"$ nnUNetv2_msr benchmark {shlex.join(flags)}", flush=True)
    benchmark.add_arguments(parser := argparse.ArgumentParser())
    return benchmark.run(parser.parse_args(flags))
