"""What `nnUNetv2_msr predict` costs before and after its cases, beside a bare `import torch`. Best of three runs."""

import resource
import sys
import tempfile
from pathlib import Path

from common import command, describe_machine, measure, parser, print_header, print_row


def measure_seconds(arguments: list[str]) -> tuple[float, float]:
    """Return the wall time and the CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = measure(arguments).seconds
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    options = parser(__doc__, data=False)
    options.add_argument("model", type=Path, help="a model directory")
    options.add_argument("scan", type=Path, help="one small scan")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    print_header("Command", "Wall time, s", "CPU time, s")
    with tempfile.TemporaryDirectory() as output:
        predict = command("nnUNetv2_msr", "predict", "-m", arguments.model, "-i", arguments.scan, "-o", output)
        predict += ["-device", str(arguments.device), "--orientation", "as_stored"]
        commands = {
            "`import torch`": [sys.executable, "-c", "import torch"],
            "Predicting the scan": predict,
            "Loading the model, and keeping the mask": [*predict, "--continue_prediction"],
        }
        for name, line in commands.items():
            print_row(name, *(f"{seconds:.2f}" for seconds in min(measure_seconds(line) for _ in range(3))))


if __name__ == "__main__":
    main()
