"""Exact resume: saves what surrounds the agent, which is the envs and the random streams, and brings it back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from gymnasium.vector import SyncVectorEnv

from ..console import Warnings, say
from ..envs.attributes import Attributes, is_kept
from ..envs.simulators import Simulator
from ..envs.vector import VectorEnvs
from ..envs.workers import Workers
from ..envs.wrappers import layers
from ..protocols import Envs, Extra, Run
from ..randomness import RandomState, derive_seed, get_random_state, set_random_state
from . import secrets
from .packing import is_whole

# Any other attribute of a script's `Envs` was added by an edit, and is saved.
OF_ENVS = "envs num_envs args ended observation_space action_space obs infos starting global_step".split()


def in_each_share(envs: Envs, function: Callable[[Envs, slice], object]) -> list:
    return envs.each(function) if isinstance(envs, Workers) else [function(envs, slice(0, None))]


def added_to(envs: Envs, rows: slice) -> tuple[int, dict]:
    return rows.start or 0, {name: x for name, x in vars(envs).items() if name not in OF_ENVS and is_kept(name, x)}


def layers_of(envs: VectorEnvs) -> list[object]:
    inner = envs.env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return [layer for env in inner.envs for layer in layers(env)]
    return [inner.inner] if isinstance(inner, Simulator) else [*layers(envs.env)]


class Surroundings(Extra):
    name = "surroundings"

    def __init__(self, run: Run, warn: Warnings) -> None:
        self.run, self.envs, self.warn, self.first_args = run, run.agent.envs, warn, asdict(run.args)
        self.attributes = Attributes(layers_of(self.envs)) if isinstance(self.envs, VectorEnvs) else None

    def state_dict(self) -> dict:
        agent = self.run.agent
        for name, packed in agent.state_dict().items():
            if not is_whole(packed):
                self.warn(name, f"agent.{name} is not saved. Give it a state_dict(), or list it in UNSAVED.")
        changed = {name: x for name, x in asdict(agent.args).items() if x != self.first_args[name]}
        state = {"rng": tuple(get_random_state(agent.device)), "args": secrets.hide(changed)}
        if self.attributes:
            return state | {"attributes": self.attributes.changed(self.attributes.glance())}
        return state | {
            "histories": list(self.envs.call("history_so_far")),
            "added": in_each_share(self.envs, added_to),
        }

    def restore(self, saved: dict) -> bool:
        """Whether the envs are just where they were."""
        agent, state, step = self.run.agent, saved["extras"].get(self.name, {}), self.run.agent.global_step
        say(f"Resuming at step {step:,}.")
        vars(agent.args).update({name: x for name, x in state.get("args", {}).items() if secrets.HIDDEN not in str(x)})
        seeds = [derive_seed(agent.args.seed, f"env {i} {step}") for i in range(self.envs.num_envs)]
        is_exact, histories = False, state.get("histories")
        if self.attributes and len(state.get("attributes", ())) == len(self.attributes.layers):
            with suppress(RuntimeError):  # a simulator's tensor may not be writable
                self.attributes.restore(state["attributes"])
            self.envs.reset(seeds, step)
        elif histories and not self.attributes:
            self.envs.set_attr("history_to_replay", histories)
            self.envs.reset(seeds, step)
            if not (is_exact := all(self.envs.get_attr("has_replayed"))):
                self.envs.set_attr("history_to_replay", [history | {"afresh": True} for history in histories])
                self.envs.reset(seeds, step)
            self.restore_additions(dict(state.get("added", ())))
        if not is_exact:
            say("Replay could not restore the envs, so they start fresh episodes. This resume is not exact.")
        if lacking := ", ".join(f"agent.{name}" for name, packed in saved["agent"].items() if not is_whole(packed)):
            self.warn("unrestored", f"The checkpoint lacks {lacking}, so this resume is not exact.")
        if state.get("rng"):
            set_random_state(RandomState(*state["rng"]), agent.device)
        return is_exact

    def restore_additions(self, added: dict[int, dict]) -> None:
        if [start for start, _ in in_each_share(self.envs, added_to)] == list(added):
            in_each_share(self.envs, lambda envs, rows: vars(envs).update(added[rows.start or 0]))
        elif any(added.values()):
            self.warn("shares", "Other workers cannot take what was added to `Envs`, so this resume is not exact.")


def restore_surroundings(run: Run, saved: dict) -> bool:
    return next(extra for extra in run.extras if isinstance(extra, Surroundings)).restore(saved)
