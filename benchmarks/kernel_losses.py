"""Losses of `nnUNetv2_train` with the fused kernels and with the reference operators, from the same seed."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

from common import describe_machine, parser, prepare, print_header, print_row, run

RUNS = [("acdc", "2d", "nnUNetTrainerMSRUNet"), ("openkbp", "3d_fullres", "nnUNetTrainerUNesT")]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--epochs", type=int, default=5)
    options.add_argument("--iterations", type=int, default=60)
    arguments = options.parse_args()
    describe_machine(arguments.device)
    settings = {"nnUNet_msr_epochs": arguments.epochs, "nnUNet_msr_iterations": arguments.iterations}
    settings = {name: str(value) for name, value in settings.items()} | {"nnUNet_msr_seed": "0"}

    def train(dataset: str, configuration: str, trainer: str, use_kernels: bool) -> list[str]:
        with tempfile.TemporaryDirectory() as results:
            variables = settings | {"nnUNet_results": results, "nnUNet_fused_kernels": str(use_kernels)}
            log = run(
                "nnUNetv2_train", dataset, configuration, 0, "-tr", trainer, "-device", arguments.device, **variables
            )
        cells = [", ".join(re.findall(rf"{key} +(\S+)", log)) for key in ("train_loss", "val_loss", "Validation Dice:")]
        return [dataset, f"`{trainer}`", "Fused" if "as fused kernels" in log else "Reference", *cells]

    with ThreadPoolExecutor(2 * len(RUNS)) as pool:  # nothing is timed, so the runs share the device
        datasets = pool.map(lambda item: prepare(item[0], arguments, [item[1]]), RUNS)
        runs = [
            pool.submit(train, dataset, *item[1:], use_kernels)
            for dataset, item in zip(datasets, RUNS, strict=True)
            for use_kernels in (True, False)
        ]
        print_header("Data", "Trainer", "Operators", "Training loss by epoch", "Validation loss", "Dice")
        for future in runs:
            print_row(*future.result())


if __name__ == "__main__":
    main()
