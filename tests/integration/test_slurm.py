import json
import os
import re
import shutil
import subprocess

import psutil
import pytest

import cluster
from datasets import read_csv, read_json
from doc_examples import read_examples, split_command
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.jobs.definitions import BenchmarkJob
from nnunetv2_msr.benchmark.jobs.slurm import SlurmExecutor

# Slurm enforces limits per user only with an accounting database, so this script wraps the real sbatch.
LIMITED_SBATCH = """#!/bin/sh
if [ "$(squeue --all --noheader | wc -l)" -ge "$SUBMIT_LIMIT" ]; then
  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
  exit 1
fi
exec {sbatch} "$@"
"""


class EnvironmentDumpJob(BenchmarkJob, frozen=True):
    def prepare_command(self):
        script = 'sleep 1; env > "$1"; echo "$2" > "$3"'
        result = json.dumps({"key": self.key, "result": True})
        return ["sh", "-c", script, "sh", str(self.get_file(".env")), result, self.result_file]


@pytest.mark.skipif(not cluster.IS_INSTALLED, reason="needs Slurm and munge")
def test_jobs_wait_for_a_submit_limit_and_ignore_an_enclosing_allocation(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(LIMITED_SBATCH.format(sbatch=shutil.which("sbatch")))
    (tmp_path / "sbatch").chmod(0o755)
    jobs = [EnvironmentDumpJob(name, str(tmp_path / name), str(tmp_path / f"{name}.json"), "", "cpu") for name in "abc"]
    with cluster.start_cluster(), monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), os.pathsep)
        patch.setenv("SLURM_MEM_PER_CPU", "100")
        patch.setenv("SLURM_CPU_BIND", "quiet,mask_cpu:0xF000")
        patch.setenv("SQUEUE_PARTITION", "gpu")
        patch.setenv("SBATCH_PARTITION", "hidden")
        executor = SlurmExecutor({"cpus-per-task": "1", "mem": "1G"}, "cpu")
        patch.setenv("SUBMIT_LIMIT", "0")
        with pytest.raises(UserError, match="sbatch rejected a"):
            list(executor(jobs))
        patch.setenv("SUBMIT_LIMIT", "2")
        assert dict(executor(jobs)) == dict.fromkeys(jobs)
    for job in jobs:
        environment = job.get_file(".env").read_text()
        assert "SLURM_JOB_PARTITION=hidden" in environment
        assert "SLURM_MEM_PER_CPU" not in environment and "0xF000" not in environment


@pytest.mark.skipif(not cluster.IS_INSTALLED, reason="needs Slurm and munge")
@pytest.mark.parametrize(
    ("model", "interrupt"),
    [("nnUNetTrainerUNesT", ("scontrol", "requeue")), ("nnUNetTrainer", ("scancel", "--signal=USR2"))],
    ids=["plugin trainer, preempted", "stock trainer, time limit signal"],
)
def test_a_requeued_job_resumes_from_its_checkpoint(ct, results, tmp_path, model, interrupt):
    command = [
        *split_command(read_examples("clusters.md")[0]),
        "cpus-per-task=1",
        "mem=3G",
        "--models",
        f"{model}:3d_fullres",
    ]
    # Short epochs, so that even a slow machine finishes the first within the budget.
    command += ["-f", "0", "--minutes", "0.2", "--iterations", "3", "-device", "cpu", "-o", tmp_path / "out"]
    with (
        cluster.start_cluster(),
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
    ):
        try:
            fold = cluster.interrupt_training(results, interrupt)
            assert not (fold / "checkpoint_final.pth").exists()
            output = process.communicate(timeout=400)[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    assert [
        survivor
        for survivor in psutil.process_iter(["cmdline"])
        if str(tmp_path) in " ".join(survivor.info["cmdline"] or ())
    ] == []
    first, second = (re.findall(r": Epoch (\d+)", log.read_text()) for log in sorted(fold.glob("training_log*")))
    assert int(first[0]) == 0 < int(second[0])
    assert read_json(fold / "benchmark.json")["result"]["training_minutes"] < 0.3
    assert len(read_csv(tmp_path / "out/tables/test_ranking.csv")) == 1
