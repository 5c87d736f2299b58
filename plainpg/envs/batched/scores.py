"""Scores the episodes of a vector env on its own device, so that collecting never waits for it."""

import copy
import math
from typing import NamedTuple

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor

from ...errors import UserError, require
from ...observations.batches import as_tensor, read_numbers
from ...protocols import Episode, Rows
from ..state.replay import SUMS
from ..wrappers import find_layer, layers
from .pool import TRUE_SCORE

RETURN = 0  # the rows of an episode's figures. Its sums of --log-info follow, and last its success.
LENGTH = 1
FIRST_SUM = 2
SUCCESS = -1


class Reports(NamedTuple):
    key: str  # under which infos hold an episode's true score
    at_every_end: bool  # whether every whole episode is known to end with one


class Reporter(gym.Wrapper):
    """Resets at once, as a script's `Envs` does, to learn whether an episode has ended or only a life."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.fresh: tuple | None = None  # what that reset gave, until the vector env asks for it

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
            info = dict(info)
            score = self.env.get_wrapper_attr("episode_score")
            self.fresh = self.env.reset()
            if self.env.get_wrapper_attr("episode_score") is not score:
                info[TRUE_SCORE] = {"r": float(score["return"]), "l": score["length"]}
        return obs, reward, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        fresh = self.fresh
        self.fresh = None
        if fresh and seed is None and not options:
            return fresh
        return self.env.reset(seed=seed, options=options)


class Tap(VectorWrapper):
    """Beneath a vector NormalizeReward, it keeps the rewards as they were."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.reward = torch.zeros(env.num_envs)

    def step(self, actions: Rows) -> tuple:
        outcome = self.env.step(actions)
        self.reward = as_tensor(outcome[1])
        return outcome


def tap_rewards(env: VectorEnv) -> None:
    normalisers = [x for x in layers(env) if isinstance(x, gym.wrappers.vector.NormalizeReward)]
    if normalisers and not isinstance(normalisers[-1].env, Tap):
        normalisers[-1].env = Tap(normalisers[-1].env)


class Ledger:
    def __init__(self, env: VectorEnv, reports: Reports, info_keys: tuple[str, ...], device: torch.device) -> None:
        self.key = reports.key
        self.has_lives = reports.at_every_end  # then an end with no report is only a lost life
        self.tap = find_layer(env, Tap)
        self.info_keys = info_keys
        self.seen_keys: set[str] = set()
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.running = torch.zeros(FIRST_SUM + len(info_keys), env.num_envs, dtype=dtype, device=device)
        self.returns = self.running[RETURN]
        self.lengths = self.running[LENGTH]
        self.unscored = torch.zeros(env.num_envs, dtype=torch.bool, device=device)  # episodes that began part-way
        self.lost_a_life = self.unscored.clone()
        self.is_mistaken = self.unscored.any()
        self.entries: list[tuple[int, Tensor, Tensor]] = []  # a step, which episodes ended at it, and their figures

    def read(self, infos: dict | list, *keys: str) -> Tensor | None:
        """None too where it is not one number, as the return of several objectives is not."""
        try:
            return read_numbers(infos, keys, self.returns)
        except (TypeError, ValueError, RuntimeError):
            if keys[0] in self.info_keys:
                raise UserError(f'--log-info: info["{keys[0]}"] is not one number. Sum it in a wrapper.') from None
            return None

    def add(self, reward: Tensor, live: Tensor, infos: dict | list) -> None:
        if self.tap:
            reward = self.tap.reward.to(reward.device) * live
        self.returns += reward
        self.lengths += live
        for row, key in enumerate(self.info_keys, FIRST_SUM):
            values = self.read(infos, key)
            if values is not None:
                self.running[row] += values.nan_to_num() * live
                self.seen_keys.add(key)

    def finish(self, done: Tensor, truncated: Tensor, infos: dict | list, step: int) -> Tensor:
        """Gives which episodes are truly over."""
        figures = torch.cat([self.running, torch.full_like(self.running[:1], torch.nan)])
        is_reported = torch.zeros_like(done)
        for row, name in ((RETURN, "r"), (LENGTH, "l")):
            reported = self.read(infos, self.key, name)
            if reported is not None:
                figures[row] = reported.where(~reported.isnan(), figures[row])
                is_reported = done & ~reported.isnan()
                self.has_lives = True
        over = done
        if self.has_lives:
            over = is_reported | (done & truncated)
            if self.key != TRUE_SCORE:
                self.check_lives(done, truncated, is_reported, figures[LENGTH])
        for name in ("is_success", "success"):
            success = self.read(infos, name)
            if success is not None:
                figures[SUCCESS] = figures[SUCCESS].fmax(success)
        self.entries.append((step, over & ~self.unscored, figures))
        self.running.masked_fill_(over, 0)
        self.unscored &= ~over
        return over

    def check_lives(self, done: Tensor, truncated: Tensor, is_reported: Tensor, reported_lengths: Tensor) -> None:
        """An end with no report was taken for a lost life, so the next report must cover its steps too."""
        is_too_short = reported_lengths < self.lengths
        self.is_mistaken |= (is_reported & self.lost_a_life & is_too_short).any()
        self.lost_a_life = (self.lost_a_life | done) & ~(is_reported | truncated)

    def take(self) -> list[Episode]:
        """Only here do the scores leave the device."""
        if not self.entries:
            return []
        fix = "End episodes beneath RecordEpisodeStatistics or Monitor, or give separate envs and --async-envs."
        require(not self.is_mistaken, f'Some episodes of the vector env end with no info["{self.key}"]. {fix}')
        steps, ends, figures = zip(*self.entries, strict=True)
        self.entries = []
        times, rows = torch.stack(ends).nonzero().unbind(1)
        chosen = torch.stack(figures)[times, :, rows].cpu().tolist()
        episodes = []
        for t, (total, length, *sums, success) in zip(times.cpu().tolist(), chosen, strict=True):
            info: dict = {} if math.isnan(success) else {"is_success": success}
            info[SUMS] = {key: x for key, x in zip(self.info_keys, sums, strict=True) if key in self.seen_keys}
            episodes.append({"step": steps[t], "return": total, "length": int(length), "info": info})
        return episodes
