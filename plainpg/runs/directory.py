"""A run's folder: what may already be in it, what an extension keeps, and plain words for failures to write."""

import errno
from contextlib import ExitStack
from pathlib import Path

from ..errors import UserError, require
from ..protocols import Run
from .stages import Extra
from .supervision import lock


class Directory(Extra):
    name = "directory"

    def __init__(self, run: Run, cleanup: ExitStack) -> None:
        self.run = run
        self.folder = run.dir
        self.is_new = not run.saved
        self.cleanup = cleanup
        found = [name for name in ("episodes.csv", "source/*", "videos") if self.is_new and any(run.dir.glob(name))]
        require(not found, f"{run.dir} already holds {found}. Give --resume, or another --run-dir.")
        cleanup.push(self.explain)

    def keep_the_shorter_run(self) -> None:
        """An extension keeps the policy and the results that the run had finished with."""
        if self.run.saved and (summary := self.folder / "summary.json").exists():
            step = self.run.agent.global_step
            self.run.write(f"checkpoint-{step}.pt", (self.folder / "checkpoint.pt").read_bytes())
            summary.replace(self.folder / f"summary-{step}.json")

    def start(self) -> None:
        if self.is_new:
            lock(self.folder, self.cleanup)

    def explain(self, kind: object, error: BaseException | None, trace: object) -> None:
        log = self.folder / "metrics.jsonl"
        if isinstance(error, FileExistsError) and error.filename == str(log):
            raise UserError(f"Another run has just started in {self.folder}. Give another --run-dir.") from None
        has_nothing = log.is_file() and not log.stat().st_size and not (self.folder / "checkpoint.pt").exists()
        if isinstance(error, OSError | KeyboardInterrupt) and self.is_new and has_nothing:
            log.unlink()  # so that it can be started again
        if not isinstance(error, OSError):
            return
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or self.is_ours(error.filename):
            for draft in self.folder.glob("*.pt.tmp"):
                draft.unlink()
            fix = "The last checkpoint, if any, is intact: make room, then --resume, or give another --run-dir."
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}. {fix}") from error

    def is_ours(self, file: object) -> bool:
        if not isinstance(file, str | Path):
            return False
        return Path(file).is_relative_to(self.folder) or self.folder.is_relative_to(file)
