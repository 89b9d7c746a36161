"""A real one-node Slurm, private to the test that starts it."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 State=UNKNOWN
PartitionName=gpu Nodes=ALL Default=YES State=UP
PartitionName=hidden Nodes=ALL Hidden=YES State=UP
"""
IS_INSTALLED = all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch")))


def read_output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} seconds"
        time.sleep(0.1)
    return value


def _find_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@contextmanager
def start_cluster():
    with ExitStack() as stack:
        # A socket's path must be short.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        values = {"host": socket.gethostname().split(".")[0], "ports": _find_free_ports(), "user": getpass.getuser()}
        (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory, **values))
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")

        def start_daemon(*command):
            log = stack.enter_context((directory / f"{command[0]}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)

        files = (f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed"))
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D", "-c")
        start_daemon("slurmd", "-D")
        try:
            wait_until(lambda: read_output("sinfo", "--noheader", "--format=%T") == "idle", 40)
        except AssertionError:
            raise AssertionError("\n".join(log.read_text() for log in directory.glob("*.log"))) from None
        try:
            yield
        finally:
            read_output("scancel", f"--user={values['user']}")
            wait_until(lambda: not read_output("squeue", "--all", "--noheader"))


def interrupt_training(results, interrupt=("scontrol", "requeue")):
    """Run `interrupt` on the first job that has finished an epoch, restart it, and return its fold directory."""
    fold = wait_until(lambda: next(results.glob("*/*/fold_*/checkpoint_best.pth"), None), 600).parent
    job_id = read_output("squeue", "--noheader", "--states=running", "--format=%i").split()[0]
    subprocess.run([*interrupt, job_id], check=True)

    def is_pending():
        return read_output("squeue", "--noheader", f"--jobs={job_id}", "--format=%T") == "PENDING"

    wait_until(is_pending)
    time.sleep(4)  # a node can reject a job that restarts in the second in which its credential was revoked
    subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], check=True)  # Slurm would wait 2 minutes
    return fold
