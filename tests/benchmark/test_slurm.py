"""benchmark.sweep against the one-node Slurm that .ci/with-slurm starts. It never submits to a real cluster."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import checkpoint, python, wait_for, weights

import ppo_discrete

pytestmark = pytest.mark.skipif("PLAINPG_TEST_SLURM" not in os.environ, reason="run under .ci/with-slurm")

FLAGS = shlex.split("--total-timesteps 6144 --num-envs 2 --update-epochs 1 --log-every 1 --eval-episodes 1")
SWEEP = shlex.split("-m benchmark.sweep --scripts ppo_discrete --out 'my out' --slurm --partition test --workers 2")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def start_sweep():
    command = [sys.executable, *SWEEP, "--env-ids", "toy_envs:Gated-v0", "--seeds", "1", "--", *FLAGS]
    sweep = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    sweep.stdout.readline()
    job = sweep.stdout.readline().split()[-1].rstrip(".")
    wait_for(Path("reached").exists)
    return sweep, job, next(Path("my out").glob("*/*/seed-1"))


@pytest.mark.slow
def test_an_array_runs_and_lists_its_failures():
    options = ["--env-ids", "CartPole-v1", "Absent-v0", "--seeds", "1", "--time-limit", "7"]
    result = python(*SWEEP, *options, "--", *FLAGS, check=False)
    assert result.returncode == 1 and "1 of 2 runs finished" in result.stdout
    assert "FAILED ppo_discrete.py on Absent-v0" in result.stdout
    batch = next(Path("my out/slurm").glob("*.sh")).read_text()
    assert all(f"#SBATCH --{x}" in batch for x in ("array=0-1%2", "time=7", "partition=test", "requeue"))


def test_what_slurm_refuses_is_a_clear_error():
    result = python(*SWEEP, "--env-ids", "CartPole-v1", "--gpus", "3", check=False)
    assert result.returncode == 2 and "Slurm refused" in result.stderr and "Traceback" not in result.stderr


# The first is the warning that Slurm sends before a time limit, and the second is what pre-emption does.
@pytest.mark.slow
@pytest.mark.parametrize("interruption", [["scancel", "--signal=USR2"], ["scontrol", "requeue"]])
def test_an_interrupted_job_is_requeued_and_resumes(interruption):
    sweep, job, run = start_sweep()
    slurm(*interruption, job)
    wait_for(lambda: "PENDING" in slurm("squeue", "-h", "-j", job, "-o", "%T"))
    assert 0 < checkpoint(run)["global_step"] < 6144
    Path("open").touch()  # Slurm restarts the job by itself, once its old credential has expired
    assert sweep.wait(300) == 0 and "Resuming" in run.with_suffix(".log").read_text()
    ppo_discrete.main([*FLAGS, "--run-dir", "unbroken"])
    assert weights(run) == weights("unbroken")


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs_and_they_save():
    sweep, job, run = start_sweep()
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(120) == 130 and slurm("squeue", "-h", "-j", job) == ""
    assert 0 < checkpoint(run)["global_step"] < 6144
