"""Ctrl-C, SIGTERM and whatever `on_iteration` raises wait until the iteration is saved. A second Ctrl-C does not."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..console import say
from ..errors import Stop
from ..protocols import Metrics, Run
from .stages import Extra


class Stopping(Extra):
    name = "stopping"

    def __init__(self, run: Run, script: Path, has_driver: bool, cleanup: ExitStack) -> None:
        self.run = run
        self.script = script
        self.has_driver = has_driver
        self.cleanup = cleanup
        self.number = 0  # of the signal that has come, if one has
        self.error: BaseException | None = None

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.note))

    def note(self, number: int, frame: object) -> None:
        self.number = number
        signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error = error

    def report(self, row: Metrics) -> None:
        run = self.run
        step = self.run.agent.global_step
        number = self.number
        is_failure = self.error and not isinstance(self.error, Stop)
        is_asked = (self.error or number) and step < run.agent.args.total_steps
        if not (is_failure or is_asked):
            return
        run.save("checkpoint.pt")
        if self.error and is_failure:
            raise self.error
        hint = f"Continue with: {self.resume_command()}" if (run.dir / "checkpoint.pt").exists() else "Nothing saved."
        say(f"Stopped at step {step:,}. {hint}")
        raise SystemExit(128 + number) if number else Stop

    def resume_command(self) -> str:
        if self.has_driver:  # as it was typed: a path, or -m NAME
            program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        else:
            try:
                program = [os.path.relpath(self.script)]
            except ValueError:  # on Windows, it is on another drive
                program = [str(self.script)]
        launcher = ["python"]
        if "TORCHELASTIC_RUN_ID" in os.environ:
            launcher = ["torchrun", "--nproc-per-node", os.environ["LOCAL_WORLD_SIZE"]]
            program = [word for word in program if word != "-u"]
        return shlex.join([*launcher, *program, "--resume", str(self.run.dir)])
