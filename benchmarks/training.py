"""Speed and peak memory in training, beside nnUNetTrainer on the same stock plans and batch."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from textwrap import shorten

from common import describe_machine, parser, prepare, print_header, print_row
from steps import Job, Measurement, measure_steps, precompile

STOCK = "nnUNetTrainer"
TRAINERS = ("nnUNetTrainerUNetControl", "nnUNetTrainerMSRUNet", "nnUNetTrainerUNesT")
CPU_WORKLOADS = [
    f"{name}:{configuration}" for name in ("hippocampus", "acdc") for configuration in ("2d", "3d_fullres")
]
PROFILE_ROW_COUNT = 12


def print_profile(title: str, milliseconds: Counter[str]) -> None:
    print_header(f"{title}: kernels, {milliseconds.total():.1f} ms in all", "ms")
    for name, value in milliseconds.most_common(PROFILE_ROW_COUNT):
        print_row(shorten(name.replace("<", " <"), 110), f"{value:.2f}")


def print_measurement(workload: str, trainer: str, measurement: Measurement, stock: Measurement) -> None:
    cells = []
    for seconds, stock_seconds in zip(measurement.step_seconds, stock.step_seconds, strict=True):
        ratio = measurement.step_voxel_count / seconds / (stock.step_voxel_count / stock_seconds)
        cells += [f"{1000 * seconds:.1f}", "" if trainer == STOCK else f"**{ratio:.2f}x**"]
    memory = [f"{gib:.1f}" if gib else "" for gib in (measurement.peak_gib, measurement.estimated_gib)]
    print_row(workload, f"`{trainer}`", *cells, f"{measurement.first_step_seconds:.0f}", *memory)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("workloads", nargs="*", default=CPU_WORKLOADS, metavar="DATA:CONFIGURATION")
    options.add_argument("--trainers", nargs="+", default=TRAINERS)
    options.add_argument("--seconds", type=float, default=10, help="timed for each trainer, after a warm-up")
    options.add_argument("--cores", type=int, nargs="+", default=[None], help="for a GPU's loaders (default: all)")
    options.add_argument("--precompile", action="store_true", help="only prepare the data and compile stock's steps")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    cache_directory = arguments.work.resolve() / "inductor"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_directory)
    workloads = [workload.split(":") for workload in arguments.workloads]

    def prepare_dataset(name: str) -> str:
        return prepare(name, arguments, [configuration for other, configuration in workloads if other == name])

    with ThreadPoolExecutor() as pool:
        datasets = dict(zip(dict(workloads), pool.map(prepare_dataset, dict(workloads)), strict=True))
    stock_jobs = [Job(datasets[name], configuration, STOCK) for name, configuration in workloads]
    if arguments.precompile:
        return precompile(stock_jobs, arguments.device, cache_directory)

    core_counts = sorted(arguments.cores, reverse=True)
    columns = [f"ms, {count} cores" if count else "ms" for count in core_counts]
    speed_columns = [name for column in columns for name in (column, "Against stock")]
    print_header("Workload", "Trainer", *speed_columns, "First step, s", "Peak GiB", "Estimate for a GPU")
    profiles = {}
    for workload, job in zip(arguments.workloads, stock_jobs, strict=True):
        for trainer in (STOCK, *arguments.trainers):
            measurement = measure_steps(job._replace(trainer=trainer), arguments.device, arguments.seconds, core_counts)
            if trainer == STOCK:
                stock = measurement
            print_measurement(workload, trainer, measurement, stock)
            profiles[f"{workload} {trainer}"] = measurement.kernel_milliseconds
    for title, milliseconds in profiles.items():
        if milliseconds:
            print_profile(title, milliseconds)


if __name__ == "__main__":
    main()
