"""Exact resume: saves what surrounds the agent, which is the envs and the random streams, and brings it back."""

from collections.abc import Callable
from dataclasses import asdict
from typing import cast

from ... import secrets
from ...console import Warnings, say
from ...envs.batched.vector import VectorEnvs
from ...envs.state.plain_data import UNKEPT, Freezer, thaw
from ...envs.workers.shares import Workers
from ...protocols import Envs, Run
from ...randomness import RandomState, get_random_state, set_random_state
from ..stages import Extra
from . import migration
from .packing import is_whole

# Any other attribute of a script's `Envs` was added by an edit, and is saved.
OF_ENVS = [*Envs.__annotations__, "envs", "args", "has_mask_method"]


def in_each_share(envs: Envs, function: Callable[[Envs, slice], object]) -> list:
    return envs.each(function) if isinstance(envs, Workers) else [function(envs, slice(0, None))]


def added_to(envs: Envs, rows: slice) -> tuple[int, dict]:
    frozen = {name: Freezer()(x, name) for name, x in vars(envs).items() if name not in OF_ENVS}
    return rows.start or 0, {name: x for name, x in frozen.items() if x != UNKEPT}


class Surroundings(Extra):
    name = "surroundings"

    def __init__(self, run: Run, warn: Warnings) -> None:
        self.run = run
        self.envs = run.agent.envs
        self.warn = warn
        self.first_args = asdict(run.agent.args)

    def state_dict(self) -> dict:
        agent = self.run.agent
        for name, packed in agent.state_dict().items():
            if not is_whole(packed):
                self.warn(name, f"agent.{name} is not saved. Give it a state_dict(), or list it in UNSAVED.")
        changed = {name: x for name, x in asdict(agent.args).items() if x != self.first_args[name]}
        state = {"rng": tuple(get_random_state(agent.device)), "args": secrets.hide(changed)}
        if isinstance(self.envs, VectorEnvs):
            return state | self.envs.kind.state_dict()
        histories = list(self.envs.call("history_so_far"))
        return state | {"histories": histories, "added": in_each_share(self.envs, added_to)}

    def restore(self, seeds: list[int]) -> None:
        agent = self.run.agent
        saved = cast(migration.Saved, self.run.saved)
        envs = self.envs
        state = migration.surroundings(saved["extras"].get(self.name, {}), saved)
        say(f"Resuming at step {agent.global_step:,}.")
        for name, x in state.get("args", {}).items():  # as the run itself had changed them
            was_refused = name in getattr(agent, "READ_ONCE", ())
            if secrets.HIDDEN not in str(x) and not was_refused:
                setattr(agent.args, name, x)
        is_exact = False
        histories = state.get("histories")
        if isinstance(envs, VectorEnvs) and "attributes" in state:
            envs.kind.load_state_dict(state)
            envs.reset(seeds)
        elif histories and not isinstance(envs, VectorEnvs):
            envs.set_attr("history_to_replay", histories)
            envs.reset(seeds)
            is_exact = all(envs.get_attr("has_replayed"))
            if is_exact:
                envs.starting = [not length for *_, length in (history["outcome"] for history in histories)]
            else:
                envs.set_attr("history_to_replay", [history | {"afresh": True} for history in histories])
                envs.reset(seeds)
            self.restore_additions(dict(state.get("added", ())))
        if not is_exact:
            step = agent.global_step
            self.warn(f"resume {step}", f"The resume at step {step} is not exact: it has fresh episodes.")
        lacking = ", ".join(f"agent.{name}" for name, packed in saved["agent"].items() if not is_whole(packed))
        if lacking:
            self.warn("unrestored", f"The checkpoint lacks {lacking}, so this resume is not exact.")
        if state.get("rng"):
            set_random_state(RandomState(*state["rng"]), agent.device)

    def restore_additions(self, added: dict[int, dict]) -> None:
        def put_back(envs: Envs, rows: slice) -> None:
            for name, x in added[rows.start or 0].items():
                setattr(envs, name, thaw(x, getattr(envs, name, None)))

        if [start for start, _ in in_each_share(self.envs, added_to)] == list(added):
            in_each_share(self.envs, put_back)
        elif any(added.values()):
            self.warn("shares", "Other workers cannot take what was added to `Envs`, so this resume is not exact.")
