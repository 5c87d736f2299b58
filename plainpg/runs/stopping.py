"""Ctrl-C, SIGTERM and whatever `on_iteration` raises wait until the iteration is saved. A second Ctrl-C does not."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from ..console import say
from ..errors import Stop
from ..protocols import Agent, Extra, Metrics, Run


class Stopping(Extra):
    name = "stopping"

    def __init__(self, run: Run, script: Path, evaluate: Callable[[], Metrics], cleanup: ExitStack) -> None:
        self.run, self.script, self.evaluate, self.cleanup = run, script, evaluate, cleanup
        self.number = 0  # of the signal that has come, if one has
        self.error: BaseException | None = None
        if on_iteration := run.functions["on_iteration"]:
            self.on_iteration, run.functions["on_iteration"] = on_iteration, self.call_back

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.note))

    def note(self, number: int, frame: object) -> None:
        self.number = number
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def call_back(self, agent: Agent, metrics: Metrics) -> None:
        scored = [x.clone() for x in agent.model.state_dict().values()] if "eval/return" in metrics else []
        try:
            self.on_iteration(agent, metrics)
        except (Exception, SystemExit) as error:
            self.error = error
        if scored and not all(map(torch.equal, scored, agent.model.state_dict().values())):
            metrics |= self.evaluate()  # the score must be that of the weights that are saved

    def report(self, row: Metrics) -> None:
        run, step, number = self.run, self.run.agent.global_step, self.number
        is_failure = self.error and not isinstance(self.error, Stop)
        if not is_failure and (step >= run.args.total_steps or not (self.error or number)):
            return
        run.save("checkpoint.pt")
        if self.error and is_failure:
            raise self.error
        hint = f"Continue with: {self.resume_command()}" if run.args.save_model else "Nothing saved."
        say(f"Stopped at step {step:,}. {hint}")
        raise SystemExit(128 + number) if number else Stop

    def resume_command(self) -> str:
        if self.run.progress.summary["driver"]:  # as it was typed: a path, or -m NAME
            program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        else:
            try:
                program = [os.path.relpath(self.script)]
            except ValueError:  # on Windows, it is on another drive
                program = [str(self.script)]
        return shlex.join(["python", *program, "--resume", str(self.run.dir)])
