"""Runs each check at its time."""

import math
from contextlib import ExitStack
from dataclasses import asdict

import torch

from ...console import Warnings
from ...envs.recorder import SUMS
from ...errors import RewardNotFinite, UserError, require
from ...protocols import Agent, Batch, Episode, Metrics, Run
from ..display import declared_limit
from ..extra import Extra
from .losses import Broadcasts, Direction
from .saturation import Saturation
from .trends import Evidence, Trends
from .wiring import Weights, check_policies

SOURCES = ("obs", "next_obs", "reward")
FIX = "Check the env. Any checkpoint is intact."


class Health(Extra):
    name = "health"

    def __init__(self, run: Run, state: dict, warn: Warnings, cleanup: ExitStack) -> None:
        self.agent, self.warn, self.cleanup = run.agent, warn, cleanup
        # A resumed run with no evidence, like one that starts from a trained policy, may have learnt long ago.
        is_trained = bool(run.saved or run.agent.args.init_from)
        evidence = Evidence(**state["evidence"]) if state.get("evidence") else Evidence(is_trained, is_trained)
        self.trends = Trends(run.agent, declared_limit(run.agent), warn, evidence)
        self.info_keys = run.agent.args.log_info  # until an episode has ended
        cleanup.push(self.look_for_nan)

    def start(self) -> None:
        agent = self.agent
        self.first_weights: Weights | None = Weights(agent)
        self.saturation, self.direction = Saturation(agent, self.warn), Direction(agent, self.warn)
        self.watching = self.cleanup.enter_context(ExitStack())  # until the first update is over
        if agent.global_step == 0:
            self.watching.callback(Broadcasts(agent, self.warn).close)

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        self.watching.close()
        if (steps := self.agent.latest) is not None and "losses/grad_norm" in metrics:
            floats = [x for name, x in vars(steps).items() if name in SOURCES and x.is_floating_point()]  # no pixels
            if not math.isfinite(sum(x.sum().item() for x in floats)):
                require_finite(self.agent, steps)
            if self.first_weights:
                self.first_weights.check(self.warn)
                self.first_weights = None
                check_policies(self.agent, steps, self.warn)
            self.direction.check(steps)
            self.saturation.check(steps, metrics)
        if infinite := [x for x in episodes if not abs(x["return"]) < torch.inf]:
            raise UserError(f"NaN or infinite reward by step {infinite[0]['step']}. {FIX}")
        for key in self.info_keys if episodes else ():
            if not any(key in episode["info"].get(SUMS, ()) for episode in episodes):
                self.warn(f"info {key}", f"No info has held `{key}` yet, so it is not logged. Check its spelling.")
        self.info_keys = () if episodes else self.info_keys
        self.trends.check(metrics, episodes)
        return False

    def look_for_nan(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A NaN from the env is the cause of whatever failed after it."""
        if isinstance(error, RewardNotFinite):
            step = max(self.agent.global_step, self.agent.envs.global_step)
            raise UserError(f"NaN or infinite reward at step {step}. {FIX}") from None
        if isinstance(error, Exception) and FIX not in str(error):
            if self.agent.rollout:
                fields = {name: torch.stack([vars(x)[name] for x in self.agent.rollout]) for name in self.fields()}
                require_finite(self.agent, type(self.agent.rollout[0])(**fields))
            elif self.agent.latest:
                require_finite(self.agent, self.agent.latest)

    def fields(self) -> list[str]:
        return [name for name in (*SOURCES, "live") if hasattr(self.agent.rollout[0], name)]

    def state_dict(self) -> dict:
        return {"evidence": asdict(self.trends.evidence), "kinds": self.warn.kinds, "messages": self.warn.messages}


def require_finite(agent: Agent, steps: Batch) -> None:
    """`steps` are the latest that the agent has observed. Their rewards may have been scaled, which spreads a NaN."""
    counts, n, found = steps.live.flatten().cumsum(0).cpu(), agent.envs.num_envs, []
    for name in ("obs", "next_obs"):
        if hasattr(steps, name) and (wrong := ~getattr(steps, name).isfinite().flatten(2).all(2)).any():
            taken = int(counts[int(wrong.flatten().int().argmax())])
            found.append(agent.global_step - int(counts[-1]) + (math.ceil(taken / n) - (name == "obs")) * n)
    require(not found, f"NaN or infinite observation at step {min(found, default=0)}. {FIX}")
    require(steps.reward.isfinite().all(), f"NaN or infinite reward by step {agent.global_step}. {FIX}")
