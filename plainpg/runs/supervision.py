"""What surrounds a whole run: what the package knows of it, its lock, and plain words for failures."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import filelock
import torch

from ..envs.evaluation import Lender
from ..errors import Stop, UserError, require
from ..protocols import Args, Functions
from .checkpoints.migration import Saved

NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)
TOO_LARGE = "Out of memory. Lower --num-envs or --num-steps, or narrow the layers. Any checkpoint is intact."


class Supervisor(ExitStack):
    """The script's `cleanup`. It also holds what one addition finds out and a later one needs."""

    def __init__(self, functions: Functions) -> None:
        super().__init__()
        self.functions = functions
        self.described: dict[str, object] = {}  # the functions, before any was called
        self.saved: Saved | None = None  # the checkpoint that is resumed or evaluated
        self.origin: Saved | None = None  # that of --init-from
        self.lender = Lender(has_own_eval_env=callable(functions.get("eval_env_fn")))
        self.callback(supervisor.reset, supervisor.set(self))
        self.callback(self.lender.close)


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


def supervised() -> Supervisor:
    current = supervisor.get()
    assert current is not None, "call this within additions.supervise"
    return current


@contextmanager
def supervise(args: Args, functions: dict) -> Iterator[Supervisor]:
    try:
        with Supervisor(functions) as cleanup:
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
