"""What surrounds a whole run: the lock on its directory, and plain words for the failures that a user can mend."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
import torch

from ..errors import Stop, UserError, require
from ..protocols import Args, Extra, Run

NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)
TOO_LARGE = "Out of memory. Lower --num-envs or --num-steps, or narrow the layers. Any checkpoint is intact."


@contextmanager
def guarded(args: Args) -> Iterator[ExitStack]:
    try:
        with ExitStack() as cleanup:
            if args.resume:
                is_file = Path(args.resume).is_file()
                require(not is_file, "--resume takes a run's directory. To start from its best.pt, use --init-from.")
                if Path(args.resume).is_dir():
                    lock(Path(args.resume), cleanup)
            yield cleanup
    except Stop:
        pass
    except KeyboardInterrupt:
        if args.typed:  # on the command line, a traceback would only be noise
            raise SystemExit(128 + signal.SIGINT) from None
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UserError(TOO_LARGE) from error
    except RuntimeError as error:
        require(not any(words in str(error) for words in ("can't allocate memory", "bad_alloc")), TOO_LARGE)
        raise


def lock(folder: Path, cleanup: ExitStack) -> None:
    unwritable = f"Cannot write to {folder}. Make it writable, or copy it to somewhere that is."
    require(os.access(folder, os.W_OK), unwritable)
    try:
        cleanup.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout:
        raise UserError(f"Another process is already running in {folder}. Wait for it, or stop it.") from None
    except (OSError, NotImplementedError) as error:
        require(getattr(error, "errno", errno.ENOSYS) in NO_LOCKS, unwritable)  # a filesystem without them goes without


class Directory(Extra):
    name = "directory"

    def __init__(self, run: Run, is_new: bool, cleanup: ExitStack) -> None:
        self.folder, self.is_new, self.cleanup = run.dir, is_new, cleanup
        found = [name for name in ("episodes.csv", "source", "videos") if is_new and (run.dir / name).exists()]
        require(not found, f"{run.dir} already holds {found}. Give --resume, or another --run-dir.")
        cleanup.push(self.explain)

    def start(self) -> None:
        if self.is_new:
            lock(self.folder, self.cleanup)

    def explain(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError) and (error.errno in (errno.ENOSPC, errno.EDQUOT) or self.is_ours(error.filename)):
            for draft in ("checkpoint.pt.tmp", "best.pt.tmp") if self.folder.is_dir() else ():
                (self.folder / draft).unlink(missing_ok=True)
            fix = "The last checkpoint, if any, is intact: make room, then --resume, or give another --run-dir."
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}. {fix}") from error

    def is_ours(self, file: object) -> bool:
        return isinstance(file, str | Path) and (
            Path(file).is_relative_to(self.folder) or self.folder.is_relative_to(file)
        )
