"""One run of a sweep: where it lives, and the command that starts or resumes it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from plainpg.runs.format import digest

from .code import other_code

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
EDITED = "A local module was edited after the sweep began. Run the sweep again."


def hash_others(script: Path, env_id: str, flags: tuple[str, ...]) -> str:
    return digest(b"".join(other_code(script, [env_id, *flags]).values()))


def slug(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", text, flags=re.ASCII).strip(".-")[:60] or "_"


@dataclass(frozen=True)
class Job:
    script: Path
    sources: dict[str, bytes]  # by file name, as they were when the sweep began: a queued job must not see later edits
    env_id: str
    seed: int
    grid_flags: tuple[str, ...]
    other_flags: tuple[str, ...]
    out: Path
    others: str  # a hash of the local modules that are not among the sources

    @cached_property
    def run_dir(self) -> Path:
        """Named by a hash of the code and all flags, so that a run of anything else is never taken for this one."""
        setting = json.dumps([self.script.name, self.env_id, self.grid_flags, self.other_flags, self.others]).encode()
        name = slug("_".join([self.script.stem, *(flag[2:] for flag in self.grid_flags)]))
        whole = digest(b"".join([*self.sources.values(), setting]))[:10]
        return self.out / slug(self.env_id) / f"{name}-{whole}" / f"seed-{self.seed}"

    @property
    def log(self) -> Path:
        return self.run_dir.with_suffix(".log")

    @cached_property
    def frozen_script(self) -> Path:
        return self.out / "scripts" / digest(b"".join(self.sources.values()))[:10] / self.script.name

    @property
    def is_finished(self) -> bool:
        return (self.run_dir / "summary.json").exists()

    @property
    def can_resume(self) -> bool:
        return (self.run_dir / "checkpoint.pt").exists()

    def command(self, script: Path) -> list[str]:
        where = f"--resume={self.run_dir}" if self.can_resume else f"--run-dir={self.run_dir}"
        flags = [f"--env-id={self.env_id}", f"--seed={self.seed}", *self.grid_flags, *self.other_flags]
        return [sys.executable, str(script), where, *(flag.replace("{seed}", str(self.seed)) for flag in flags)]

    def freeze(self) -> None:
        for name, source in self.sources.items():
            path = self.frozen_script.parent / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != source:
                path.write_bytes(source)

    def start(self) -> subprocess.Popen[bytes]:
        """Start or resume the run. Raises BlockingIOError while a process of another sweep is running it."""
        import fcntl  # here, so that on Windows the command can say what it needs

        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            try:  # the process inherits the log, and so holds this lock for as long as it lives
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                pass  # some cluster filesystems have no locks
            if self.run_dir.exists() and not (self.can_resume or self.is_finished):
                shutil.rmtree(self.run_dir)  # it broke before it saved anything
            command = self.command(self.frozen_script)
            if hash_others(self.script, self.env_id, self.grid_flags + self.other_flags) != self.others:
                command = [sys.executable, "-c", f"raise SystemExit({EDITED!r})"]  # so it fails in its log
            imports = os.pathsep.join(filter(None, [str(self.script.parent), os.environ.get("PYTHONPATH")]))
            name = f"{slug(self.env_id)[:50]} {self.run_dir.parent.name}"
            group = {"WANDB_RUN_GROUP": name} if self.grid_flags else {}
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=group | dict(os.environ) | ONE_THREAD | {"PYTHONPATH": imports},
                process_group=0,  # Ctrl-C reaches the sweep alone, which then tells each run once
                preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),  # Slurm's warning is for submitit
            )

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
        lines = [line.strip("│╭╰╮╯─ ") for line in lines]
        return next((line for line in reversed(lines) if line and "--help" not in line), "it never started")
