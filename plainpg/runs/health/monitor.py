"""Runs each check at its time."""

import math
from contextlib import ExitStack
from dataclasses import asdict

import torch

from ...console import Warnings
from ...envs.state.replay import SUMS
from ...errors import RewardNotFinite, UserError, require
from ...protocols import Agent, Batch, Episode, Metrics, Run
from ..display import declared_limit
from ..stages import Extra
from .broadcasts import Broadcasts
from .saturation import Saturation
from .trends import Evidence, Trends
from .wiring import Weights, check_policies

SOURCES = ("obs", "next_obs", "reward")
FIRST_UPDATES = 16  # each of which is checked, however short it is
STEPS_BETWEEN_WEIGHTS = 1000
STEPS_BETWEEN_POLICIES = 20_000
FIX = "Check the env. Any checkpoint is intact."


class Health(Extra):
    name = "health"

    def __init__(self, run: Run, state: dict, warn: Warnings, cleanup: ExitStack) -> None:
        self.agent = run.agent
        self.warn = warn
        self.weights = Weights(run.agent)
        self.saturation = Saturation(run.agent, warn)
        self.updates = 0
        self.next_looks: dict[str, int] = {}  # the step at which each check is next due
        # A resumed run with no evidence, like one that starts from a trained policy, may have learnt long ago.
        is_trained = bool(run.saved or run.agent.args.init_from)
        evidence = Evidence(**state["evidence"]) if state.get("evidence") else Evidence(is_trained, is_trained)
        self.trends = Trends(run.agent, declared_limit(run.agent), warn, evidence)
        self.info_keys = run.agent.args.log_info  # until an episode has ended
        cleanup.push(self.look_for_nan)
        self.first_update = cleanup.enter_context(ExitStack())

    def start(self) -> None:
        if self.agent.global_step == 0 and not self.agent.args.compile:  # which would trace the check as well
            self.first_update.enter_context(Broadcasts(self.warn))

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        self.first_update.close()
        steps = self.agent.latest
        if steps is not None and "losses/grad_norm" in metrics:
            self.check_update(steps, metrics)
        for episode in episodes:
            require(math.isfinite(episode["return"]), f"NaN or infinite reward by step {episode['step']}. {FIX}")
        if episodes:
            for key in self.info_keys:
                if not any(key in episode["info"].get(SUMS, ()) for episode in episodes):
                    self.warn(f"info {key}", f"No info has held `{key}` yet, so it is not logged. Check its spelling.")
            self.info_keys = ()
        self.trends.check(metrics, episodes)
        return False

    def check_update(self, steps: Batch, metrics: Metrics) -> None:
        agent = self.agent
        floats = [x for name, x in vars(steps).items() if name in SOURCES and x.is_floating_point()]  # no pixels
        if not math.isfinite(sum(x.sum().item() for x in floats)):
            require_finite(agent, steps)
        self.updates += 1
        if self.updates <= FIRST_UPDATES or self.is_due("weights", STEPS_BETWEEN_WEIGHTS):
            self.weights.check(self.warn)
        if self.is_due("policies", STEPS_BETWEEN_POLICIES):
            check_policies(agent, steps, self.warn)
        self.saturation.check(steps, metrics)

    def is_due(self, check: str, steps_between: int) -> bool:
        """At the first update, then after so many steps, and at the last."""
        step = self.agent.global_step
        if step < min(self.next_looks.get(check, 0), self.agent.args.total_steps):
            return False
        self.next_looks[check] = step + steps_between
        return True

    def look_for_nan(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A NaN from the env is the cause of whatever failed after it."""
        if isinstance(error, RewardNotFinite):
            step = max(self.agent.global_step, self.agent.envs.global_step)
            raise UserError(f"NaN or infinite reward at step {step}. {FIX}") from None
        if isinstance(error, Exception) and FIX not in str(error):
            if self.agent.rollout:
                require_finite(self.agent, sources_of(self.agent.rollout))
            elif self.agent.latest:
                require_finite(self.agent, self.agent.latest)

    def state_dict(self) -> dict:
        return {"evidence": asdict(self.trends.evidence), "kinds": self.warn.kinds, "messages": self.warn.messages}


def sources_of(rollout: list[Batch]) -> Batch:
    fields = {}
    for name in vars(rollout[0]).keys() & {*SOURCES, "live"}:
        fields[name] = torch.stack([vars(step)[name] for step in rollout])
    return type(rollout[0])(**fields)


def require_finite(agent: Agent, steps: Batch) -> None:
    """`steps` are the latest that the agent has observed. Their rewards may have been scaled, which spreads a NaN."""
    counts = steps.live.flatten().cumsum(0).cpu()
    first_step = agent.global_step - int(counts[-1])
    found = []
    for name in vars(steps).keys() & {"obs", "next_obs"}:
        is_wrong = ~getattr(steps, name).isfinite().flatten(2).all(2)
        if is_wrong.any():
            taken = int(counts[int(is_wrong.flatten().int().argmax())])
            rounds = math.ceil(taken / agent.envs.num_envs) - (name == "obs")  # an `obs` came a step earlier
            found.append(first_step + rounds * agent.envs.num_envs)
    require(not found, f"NaN or infinite observation at step {min(found, default=0)}. {FIX}")
    require(steps.reward.isfinite().all(), f"NaN or infinite reward by step {agent.global_step}. {FIX}")
