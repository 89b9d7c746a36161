"""The process that predicts a directory's cases on a further device. `directory/devices.py` has the other side."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from nnunetv2_msr.inference.startup import start_process
from nnunetv2_msr.runtime.error_reporting import describe_failure, exit_on_signal
from nnunetv2_msr.runtime.imports import run_without_teardown


def _run_job(device_type: str, send: Callable[[object], None]) -> None:
    with start_process(uses_cuda=device_type == "cuda"):
        from nnunetv2_msr.backends import select_device
        from nnunetv2_msr.inference.configuration import configure_model
        from nnunetv2_msr.inference.directory.run import DirectoryRun

        job = pickle.load(sys.stdin.buffer)
        model = configure_model(job.model_options.open_model(), job.model_options, select_device(device_type))
        model.pipeline.engine.get_networks(job.model_options.reduced_precision)
    signal.signal(signal.SIGTERM, exit_on_signal)  # from here on, there are temporary files to remove
    send(None)
    DirectoryRun(model, job.source, job.output, job.options).predict_reserved(job.reservations, send)


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process stops its workers
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a trainer or a library may print
    with suppress(BrokenPipeError), os.fdopen(pipe, "wb") as stream:  # broken if the main process was killed

        def send(message: object) -> None:
            pickle.dump(message, stream)
            stream.flush()

        try:
            _run_job(sys.argv[1], send)
            return 0
        except Exception as error:
            send(describe_failure(error))
    return 1


if __name__ == "__main__":
    sys.exit(run_without_teardown(main))
