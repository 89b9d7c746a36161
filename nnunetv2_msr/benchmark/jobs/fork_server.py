"""Starts each job as a fork of a process that has imported torch and nnU-Net, which takes seconds.

It is for the CPU only, because an import may initialize CUDA, which a fork then cannot use. Unlike in multiprocessing's
fork server, a job exits as any script does, so that its exit handlers run and write to its own log.
"""

import importlib
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from nnunetv2_msr.benchmark.jobs import worker
from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob
from nnunetv2_msr.runtime.imports import suspend_garbage_collection

PRELOADED_MODULES = ("training", "prediction")
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # the server outlives them, to report the exit of a job that saves


class ForkServer:
    """Runs one job at a time. `poll`, `terminate`, `wait` and `kill` act on that job, as those of `Popen` do."""

    def __init__(self, log_file: Path) -> None:
        self.connection, server_end = Pipe()
        command = [sys.executable, "-u", "-m", __name__, str(server_end.fileno())]
        with server_end, log_file.open("ab") as log:
            self.server = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[server_end.fileno()])
        self.pid: int | None = None
        self.returncode: int | None = None

    @property
    def has_exited(self) -> bool:
        return self.server.poll() is not None

    def _receive(self) -> int | None:
        """Return the server's next number, or None if it has exited."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.kill()
            self.pid, self.returncode = None, self.server.wait()
            return None

    def start_job(self, job: BenchmarkJob) -> None:
        self.pid = self.returncode = None
        with suppress(ConnectionError):
            self.connection.send((job.get_file(".json"), job.get_file(".log")))
        self.pid = self._receive()

    def poll(self, timeout: float = 0) -> int | None:
        if self.pid and self.connection.poll(timeout) and (returncode := self._receive()) is not None:
            self.pid, self.returncode = None, returncode
        return self.returncode

    wait = poll

    def _send_signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.server.kill()
        self.server.wait()
        self.connection.close()


def _fork_jobs(connection: Connection) -> tuple[Path, Path]:
    """Serve requests until the client disconnects. Only a child returns, with its description file and its log."""
    with suppress(EOFError, ConnectionError):
        while request := connection.recv():
            if (pid := os.fork()) == 0:
                connection.close()
                return request
            connection.send(pid)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def main(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    worker.set_default_thread_count()
    with suspend_garbage_collection():
        for name in PRELOADED_MODULES:
            importlib.import_module(f"{__package__}.{name}")
    description_file, log_file = _fork_jobs(Connection(descriptor))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    importlib.import_module("numpy.random").seed()  # or all jobs without a seed would draw the same numbers
    importlib.import_module("torch").seed()
    worker.main(description_file)


if __name__ == "__main__":
    main(int(sys.argv[1]))
