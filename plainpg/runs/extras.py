"""What the package adds to a script's `Run`, at the points where that calls it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from torch import Tensor

from ..compiling import compilations
from ..console import Warnings
from ..errors import require
from ..protocols import Episode, Metrics, Run
from .checkpoints.restoring import Probe
from .checkpoints.surroundings import Surroundings
from .directory import Directory
from .display import Display
from .evaluations import Evaluations, Evaluator
from .health import Health
from .identity.record import Identity
from .logs import Logs
from .stopping import Stopping
from .supervision import supervised
from .tracking import Tracking


class Extras:
    def __init__(self, own: object, seeds: list[int]) -> None:
        """The envs have been reset to `seeds`. Nothing has been written, so this is where a run is refused."""
        run = cast(Run, own)
        cleanup = supervised()
        states = run.saved.get("extras", {})
        script = Path(inspect.getfile(type(run).__init__)).absolute()
        self.warn = Warnings(list(run.progress.summary["warnings"]), states.get("health", {}).get("kinds", []))
        self.warn.messages += states.get("health", {}).get("messages", [])[len(self.warn.messages) :]
        cleanup.callback(compilations.pop, run.agent, None)
        directory = Directory(run, cleanup)
        self.identity = Identity(run, cleanup, script, self.warn)
        self.config = self.identity.config  # what config.json gains
        check_envs(run)

        self.evaluations = Evaluations(run, Evaluator(run, cleanup))
        self.wandb = Tracking(run, states.get("tracking", {}), self.evaluations)
        self.logs = Logs(run, states.get("logs", {}))
        self.stopping = Stopping(run, script, bool(self.identity.code["driver"]), cleanup)
        surroundings = Surroundings(run, self.warn)
        health = Health(run, states.get("health", {}), self.warn, cleanup)
        self.all = [directory, self.identity, health, self.logs, surroundings, Probe(run.agent)]
        self.all += [self.evaluations, self.wandb, Display(run), self.stopping]
        if run.saved:
            surroundings.restore(seeds)
        directory.keep_the_shorter_run()

    def start(self) -> None:
        for extra in self.all:
            extra.start()

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        """Whether the metrics need a row now."""
        return any([extra.record(metrics, episodes) for extra in self.all])

    @contextmanager
    def reviewing(self, metrics: Metrics) -> Iterator[None]:
        """Around `on_iteration`, which sees the whole of any evaluation."""
        with self.evaluations.completing(metrics), self.stopping.holding():
            yield

    @property
    def summary(self) -> dict:
        own = {"compile_seconds": self.logs.compile_seconds, "warnings": list(self.warn.messages)}
        return self.identity.code | self.evaluations.summary | own

    def report(self, row: Metrics) -> None:
        for extra in self.all:
            extra.report(row)

    def states(self) -> dict:
        return {extra.name: extra.state_dict() for extra in self.all}


def check_envs(run: Run) -> None:
    agent = run.agent
    masks = run.agent.envs.masks()
    places = 'info["action_mask"], obs["action_mask"] or env.action_masks()'
    is_asked = "action_masks" in agent.args.typed and getattr(agent.args, "action_masks", False)
    require(masks is not None or not is_asked, f"--action-masks needs an env that gives {places}.")
    if isinstance(masks, Tensor):  # a script would not wait for the device to check these
        require((masks == masks.bool()).all(), "An action mask must hold booleans, or 0 and 1.")
    agent.new_step(agent.envs.obs, masks)
