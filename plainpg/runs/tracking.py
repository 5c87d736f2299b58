"""Weights & Biases: names, code and video. Once a run has begun, a failure of W&B costs it nothing."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, cast

from ..cli.completing import changed_fields
from ..console import say
from ..errors import Stop, UserError
from ..protocols import Extra, Metrics, Run
from .format import BOOKKEEPING, setting_hash
from .secrets import HIDDEN

FINISH_SECONDS = 120  # after that, what is unsent stays on the disk for `wandb sync`


def label(run: Run) -> str:
    """A run is named by what differs from the defaults."""
    names = [name for name in run.config if name.endswith("_fn")]
    names += [name for name in changed_fields(run.args) if name not in (*BOOKKEEPING, "env_id", "exp_name")]
    return " ".join([run.args.env_id, run.args.exp_name, *(f"{name}={run.config[name]}" for name in names)])


class Tracking(Extra):
    """Remembers where W&B files the run, which a sweep's agent may have chosen."""

    name = "tracking"

    def __init__(self, state: dict) -> None:
        self.place: dict[str, str | None] = state.get("place", {})
        self.tracker: Tracker | None = None

    def start(self) -> None:
        if self.tracker:
            self.tracker.add_code()

    def state_dict(self) -> dict:
        return {"place": self.place}


class Tracker:
    """It takes what a script would give `wandb.init`, and answers to `log` as W&B's run does."""

    def __init__(self, run: Run, **options: object) -> None:
        self.run, self.has_failed, name = run, False, label(run)
        tracking = next(extra for extra in run.extras if isinstance(extra, Tracking))
        group = run.args.wandb_group or os.getenv("WANDB_RUN_GROUP") or f"{name[:118]} {setting_hash(run.config)}"
        given: dict = options | {"name": f"{name} seed={run.args.seed}", "group": group} | tracking.place
        settings: dict = {"finish_timeout": FINISH_SECONDS}
        if HIDDEN in str(run.config):
            settings["x_disable_meta"] = True  # it would send the command line
        try:
            import wandb

            self.is_ours = not isinstance(
                getattr(wandb.run, "id", None), str
            )  # the user's own, a sweep's say, is left open
            self.wandb = wandb.init(**given, settings=settings) if self.is_ours else cast("wandb.Run", wandb.run)
        except Exception as error:
            if not run.args.resume:
                fix = (
                    "It needs `pip install wandb`, then `wandb login`, or WANDB_MODE=offline to log without an account."
                )
                raise UserError(f"--track could not start Weights & Biases ({error}). {fix}") from error
            self.is_ours = False
            return self.fail(error)
        tracking.tracker = self
        with self.surviving():
            if not self.is_ours:
                self.wandb.config.update(run.config, allow_val_change=True)
            elif self.wandb.settings.mode != "disabled":
                tracking.place = {key: getattr(self.wandb, key) or None for key in ("id", "project", "entity", "group")}
            self.wandb.define_metric("*", step_metric="global_step")

    def fail(self, error: Exception) -> None:
        self.has_failed = True
        say(f"W&B has failed ({error}). The run directory still gets everything.")

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def add_code(self) -> None:
        source, config = (self.run.dir / "source").resolve(), self.run.config
        is_unwanted = os.getenv("WANDB_DISABLE_CODE", "").lower() in ("true", "1", "yes", "on")
        if source.exists() and not (self.has_failed or is_unwanted or self.wandb.settings.disable_code is True):
            package = source / "plainpg"
            with self.surviving():
                name = f"source-{config['script_hash'][:8]}"
                self.wandb.log_code(str(source), name, lambda path: not Path(path).is_relative_to(package))
                self.wandb.log_code(str(package), f"plainpg-{config.get('package_hash', '')[:8]}")

    def log(self, row: Metrics, step: int) -> None:
        """Against `global_step`, since W&B would drop a step that a resumed run repeats."""
        if not self.has_failed:
            with self.surviving():
                self.wandb.log(row)

    def add_video(self, path: Path) -> None:
        if not self.has_failed:
            import wandb

            with self.surviving():
                self.wandb.log(
                    {"global_step": self.run.agent.global_step, "eval/video": wandb.Video(path, format="mp4")}
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with suppress(Exception):  # the signal that stopped this run may have stopped W&B's process too
            is_preempted = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
            if is_preempted:
                self.wandb.mark_preempting()
            has_failed = isinstance(error, Exception) and not isinstance(error, Stop)
            if self.is_ours:
                self.wandb.finish(exit_code=int(is_preempted or has_failed))
