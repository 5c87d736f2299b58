"""Observations stuck at the normaliser's clip, and actions stuck at their bounds, from a sample of the steps."""

import copy

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...console import Warnings
from ...protocols import Agent, Batch, Metrics

WIDE_STD = 2  # where the bounds are -1 and 1
STUCK_INPUT = 0.5  # the share of a sample that counts as stuck
STUCK_ACTIONS = 0.9
LEAST_ROWS = 64  # in a sample
MOST_ROWS = 256
LOOKS = 50  # in a run, at most


class Saturation:
    def __init__(self, agent: Agent, warn: Warnings) -> None:
        self.agent = agent
        self.warn = warn
        self.stuck_samples = 0  # in a row
        self.next_look = 0  # a step
        self.normaliser: torch.nn.Module | None = None
        self.sample: list[tuple[Tensor, Tensor]] = []
        self.is_sampling = True
        self.start_sample()

    def start_sample(self) -> None:
        """The normaliser is copied, since by the time that we look, it has adapted to these very observations."""
        normaliser = self.agent.model.obs_normaliser
        self.normaliser = copy.deepcopy(normaliser) if getattr(normaliser, "count", 0) > 0 else None
        self.sample = []
        self.is_sampling = True

    def check(self, steps: Batch, metrics: Metrics) -> None:
        agent = self.agent
        if not self.is_sampling:
            if agent.global_step >= self.next_look:
                self.start_sample()
            return
        rows = steps.live.nonzero()
        chosen = rows[:: len(rows) // MOST_ROWS | 1].unbind(1)  # odd, so that it does not keep to a few of the envs
        self.sample.append((steps.obs[chosen], steps.action[chosen]))
        obs, actions = map(torch.cat, zip(*self.sample, strict=True))
        if len(obs) < LEAST_ROWS:
            return
        if self.normaliser:
            self.check_observations(self.normaliser(obs).flatten(1), getattr(self.normaliser, "clip", np.inf))
        if isinstance(agent.action_space, spaces.Box):
            self.check_actions(agent.model.head.to_env(actions), agent.action_space, metrics)
        self.next_look = agent.global_step + agent.args.total_steps // LOOKS
        self.is_sampling = False
        if agent.args.total_steps // LOOKS <= len(rows):
            self.start_sample()

    def check_observations(self, seen: Tensor, clip: float) -> None:
        share, index = (seen.abs() >= clip).float().mean(0).max(0)
        if share > STUCK_INPUT:
            symptom = f"Observation input {int(index)} is at the normaliser's clip on {float(share):.0%} of steps"
            fix = "Bound it or take its log in a wrapper"
            if getattr(self.agent.args, "freeze_obs_norm", False):
                fix += ", or let the normaliser adapt, without --freeze-obs-norm"
            elif not self.agent.args.init_from:  # whose weights need their normaliser
                fix += ", or give --no-norm-obs"
            self.warn("clip", f"{symptom}, so the policy cannot read it. It has left its earlier range. {fix}.")

    def check_actions(self, actions: Tensor, space: spaces.Box, metrics: Metrics) -> None:
        """Switching between the two bounds is a good policy for some tasks, unless it is the noise that does it."""
        movable = (space.high > space.low) & actions.is_floating_point()
        is_low = actions <= actions.new_tensor(space.low)
        is_high = actions >= actions.new_tensor(space.high)
        low, high = (np.array(x.float().mean(0).cpu().tolist()) for x in (is_low, is_high))
        shares = low + high if metrics.get("charts/policy_std", 0) > WIDE_STD else np.maximum(low, high)
        share = shares[movable].mean() if movable.any() else 0
        self.stuck_samples = self.stuck_samples + 1 if share > STUCK_ACTIONS else 0
        if self.stuck_samples >= 2:
            symptom = f"{share:.0%} of actions are at their bounds, where changing them changes nothing"
            fix = "Lower --init-log-std, --ent-coef or --learning-rate, or widen the bounds."
            self.warn("bounds", f"{symptom}. The Gaussian is too wide, or its mean has run off. {fix}")
