"""Run a sweep's jobs as processes on this machine."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from .jobs import Job


def run_locally(jobs: list[Job], workers: int, signals: list[int]) -> None:
    """`signals` grows with each Ctrl-C: at the first the runs save and stop, and at the second they are killed."""
    queue = list(reversed(jobs))
    handled = 0
    awaited: set[Path] = set()
    running: dict[subprocess.Popen[bytes], Job] = {}
    with tqdm(total=len(jobs), unit=" runs", disable=None) as bar:
        try:
            while running or (queue and not signals):
                if queue and len(running) < workers and not signals:
                    job = queue.pop()
                    try:
                        if job.is_finished:
                            bar.update()
                        else:
                            running[job.start()] = job
                    except BlockingIOError:
                        if job.run_dir not in awaited:
                            bar.write(f"Another sweep's process is running {job.run_dir}. Waiting for it.")
                            sys.stdout.flush()
                        awaited.add(job.run_dir)
                        queue.insert(0, job)
                    else:
                        continue
                time.sleep(0.1)
                if len(signals) > handled:
                    handled = len(signals)
                    for process in running:
                        if handled == 1:
                            process.terminate()
                        else:
                            kill(process)
                for process in [process for process in running if process.poll() is not None]:
                    job = running.pop(process)
                    if process.returncode:
                        kill(process)  # any env workers that it left behind
                    bar.update()
                    if bar.disable:
                        print(f"{'Finished' if job.is_finished else 'Stopped'}: {job.run_dir}", flush=True)
        finally:
            for process in running:
                process.terminate()


def kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
