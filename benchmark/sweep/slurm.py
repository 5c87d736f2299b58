"""Run a sweep's jobs as a Slurm job array, through submitit."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import submitit
from tqdm import tqdm

from .jobs import Job

WARNING_SECONDS = 60  # Slurm warns a job this long before its time limit
SAVING_SECONDS = 40  # of those, for the run to save; the rest are for the requeue


class Task:
    """What Slurm runs. Each time that it is requeued, its job resumes from the last checkpoint."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pid = 0

    def __call__(self) -> None:
        while not self.pid:
            try:
                process = self.job.start()  # kept, or Popen would reap it when collected
                self.pid = process.pid
            except BlockingIOError:  # an earlier job's process has not ended yet
                time.sleep(1)
        os.waitpid(self.pid, 0)  # not Popen.wait, whose lock `checkpoint` would wait on from its signal handler
        if not self.job.is_finished:
            raise RuntimeError(f"The run stopped early: see {self.job.log}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this at Slurm's warning, and requeues what it returns."""
        with suppress(ProcessLookupError, ChildProcessError):
            if self.pid:
                os.kill(self.pid, signal.SIGTERM)
                deadline = time.monotonic() + SAVING_SECONDS
                while os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                    if time.monotonic() > deadline:  # it will resume from its last checkpoint
                        os.killpg(self.pid, signal.SIGKILL)
                    time.sleep(0.1)
        return submitit.helpers.DelayedSubmission(Task(self.job))


def run_on_slurm(jobs: list[Job], parameters: dict[str, object], signals: list[int]) -> None:
    """Submit, and wait. Ctrl-C, which makes `signals` grow, cancels the array; the runs save as they stop."""
    executor = submitit.AutoExecutor(jobs[0].out / "slurm", cluster="slurm", slurm_max_num_timeout=1000)
    executor.update_parameters(name="plainpg", slurm_signal_delay_s=WARNING_SECONDS, **parameters)
    try:
        array = executor.submit_array([Task(job) for job in jobs])[0].job_id.split("_")[0]
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"Slurm refused the jobs: {str(error).strip()}") from error
    print(f"Submitted {len(jobs)} runs as Slurm job {array}.", flush=True)

    cancelled = False
    pause = 1.0
    with tqdm(total=len(jobs), unit=" runs", disable=None) as bar:
        while len(signals) < 2 and is_queued(array):
            wake = time.monotonic() + pause
            seen = len(signals)
            pause = min(30, pause * 1.1)  # spare the scheduler
            while time.monotonic() < wake and len(signals) == seen:
                time.sleep(0.1)
            if signals and not cancelled:
                subprocess.run(["scancel", array], check=False)
                cancelled = True
                pause = 1.0
            bar.update(sum(job.is_finished for job in jobs) - bar.n)


def is_queued(array: str) -> bool:
    """Asks squeue, because submitit's job states need an accounting database. No answer is not a no."""
    result = subprocess.run(["squeue", "--noheader", "--jobs", array], capture_output=True, text=True, check=False)
    return bool(result.stdout.strip()) if result.returncode == 0 else "Invalid job id" not in result.stderr
