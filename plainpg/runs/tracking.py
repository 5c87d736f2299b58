"""Weights & Biases: code, video and sweeps. Once a run has begun, a failure of W&B costs it nothing."""

import inspect
import json
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from ..console import say
from ..errors import Stop, UserError
from ..protocols import Metrics, Run
from ..secrets import HIDDEN
from .evaluations import Evaluations
from .stages import Extra

if TYPE_CHECKING:
    import wandb

FINISH_SECONDS = 120  # after that, what is unsent stays on the disk for `wandb sync`


class Tracking(Extra):
    """The script calls this as it would the `wandb` module, and then as the run that `init` gives."""

    name = "tracking"

    def __init__(self, run: Run, state: dict, evaluations: Evaluations) -> None:
        self.run = run
        self.evaluations = evaluations
        self.place: dict[str, str | None] = state.get("place", {})  # where W&B files it, which a sweep may have chosen
        self.wandb = cast("wandb.Run", None)  # until `init`
        self.is_open = False
        self.is_ours = False  # and not one that the user opened

    def init(self, **options: object) -> Self:
        settings: dict = {"finish_timeout": FINISH_SECONDS}
        given: dict = {"settings": settings} | options | self.place
        if HIDDEN in str(self.run.config):
            settings["x_disable_meta"] = True  # it would send the command line
        try:
            import wandb

            is_ours = not isinstance(getattr(wandb.run, "id", None), str)  # the user's own is left open
            self.wandb = wandb.init(**given) if is_ours else cast("wandb.Run", wandb.run)
        except Exception as error:
            fix = "It needs `pip install wandb`, then `wandb login`, or WANDB_MODE=offline to log without an account."
            if not self.run.saved:
                raise UserError(f"--track could not start Weights & Biases ({error}). {fix}") from error
            self.fail(error)
            return self
        self.is_open = True
        self.is_ours = is_ours
        if is_ours and not self.run.saved and self.wandb.resumed is True:
            self.wandb.finish(exit_code=1)
            fix = "Run the agents in a folder that they share, or give --resume."
            raise UserError(f"W&B's run {self.wandb.id} has begun before, and its checkpoint is not here. {fix}")
        with self.surviving():
            if not is_ours:
                self.wandb.config.update(options["config"], allow_val_change=True)
            elif self.wandb.settings.mode != "disabled":
                self.place = {key: getattr(self.wandb, key) or None for key in ("id", "project", "entity", "group")}
        return self

    def fail(self, error: Exception) -> None:
        self.is_open = False
        say(f"W&B has failed ({error}). The run directory still gets everything.")

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def __getattr__(self, name: str) -> Callable:
        """`log`, `define_metric`, and whatever else an edit uses."""
        if name == "wandb" or not self.is_open:
            return lambda *_, **__: None
        found = getattr(self.wandb, name)
        return self.surviving()(found) if inspect.ismethod(found) or name in ("log", "define_metric") else found

    def start(self) -> None:
        source = (self.run.dir / "source").resolve()
        config = self.run.config
        is_wanted = is_on("WANDB_SAVE_CODE") and not is_on("WANDB_DISABLE_CODE")
        if self.is_open and is_wanted and self.wandb.settings.disable_code is not True:
            package = source / "plainpg"
            with self.surviving():  # the run points to the last of these
                self.wandb.log_code(str(package), f"plainpg-{config.get('package_hash', '')[:8]}")
                name = f"source-{config['script_hash'][:8]}"
                self.wandb.log_code(str(source), name, lambda path: not Path(path).is_relative_to(package))
        self.report({})

    def report(self, row: Metrics) -> None:
        clip = self.evaluations.clip
        self.evaluations.clip = None
        if clip and self.is_open:
            import wandb

            with self.surviving():
                film = wandb.Video(clip, format="mp4")
                self.wandb.log({"global_step": self.run.agent.global_step, "eval/video": film})

    def state_dict(self) -> dict:
        return {"place": self.place}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with suppress(Exception):  # the signal that stopped this run may have stopped W&B's process too
            if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
                self.wandb.mark_preempting()
            if error is None:  # so that benchmark.compare reads the same there as here
                self.wandb.summary["plainpg"] = json.dumps(self.run.progress.summary)
            if self.is_ours:
                self.wandb.finish(exit_code=int(error is not None and not isinstance(error, Stop)))


def is_on(variable: str) -> bool:
    return os.getenv(variable, "").lower() in ("true", "1", "yes", "on")


def in_a_sweep(words: list[str]) -> list[str]:
    """A sweep starts a pre-empted run's command again, so the run gets a folder that it will find then."""
    sweep = os.getenv("WANDB_SWEEP_ID")
    run_id = os.getenv("WANDB_RUN_ID")
    has_folder = any(word.startswith(("--run-dir", "--resume", "--evaluate")) for word in words)
    if has_folder or not (sweep and run_id):
        return words
    folder = Path("runs", f"sweep-{sweep}", run_id)
    option = "--resume" if (folder / "checkpoint.pt").exists() else "--run-dir"
    return [*words, f"{option}={folder}"]
