"""Scores the episodes of a vector env on its own device, so that collecting never waits for it."""

import copy
import math
import re
from collections.abc import Callable

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from torch import Tensor

from ..errors import UserError, require
from ..protocols import Episode, Rows
from .batches import as_tensor, read_numbers
from .pool import TRUE_SCORE, Pool
from .recorder import SUMS
from .wrappers import find_layer, layers


class Reporter(gym.Wrapper):
    """Resets at once, as a script's `Envs` does, to learn whether an episode has ended or only a life."""

    fresh: tuple | None = None

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info, score = copy.deepcopy(obs), dict(info), self.env.get_wrapper_attr("episode_score")
            self.fresh = self.env.reset()
            if self.env.get_wrapper_attr("episode_score") is not score:
                info[TRUE_SCORE] = {"r": float(score["return"]), "l": score["length"]}
        return obs, reward, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        fresh, self.fresh = self.fresh, None
        return fresh if fresh and seed is None and not options else self.env.reset(seed=seed, options=options)


class Tap(VectorWrapper):
    """Beneath a vector NormalizeReward, it keeps the rewards as they were."""

    def step(self, actions: Rows) -> tuple:
        outcome = self.env.step(actions)
        self.reward = as_tensor(outcome[1])
        return outcome


def find_reports(env: VectorEnv, prepare: Callable[[gym.Env], gym.Env]) -> tuple[str, bool]:
    """The key under which infos hold the true score, and whether every whole episode is known to end with one."""
    inner = env.unwrapped
    for layer in [x for x in layers(env) if isinstance(x, gym.wrappers.vector.NormalizeReward)][-1:]:
        layer.env = layer.env if isinstance(layer.env, Tap) else Tap(layer.env)
    if isinstance(inner, Pool):
        return TRUE_SCORE, True
    if isinstance(inner, SyncVectorEnv) and re.search("<(RecordEpi|Monitor|NormalizeRew)", str(inner.envs[0])):
        inner.envs = [x if isinstance(x, Reporter) else Reporter(prepare(x)) for x in inner.envs]
        return TRUE_SCORE, True
    if isinstance(inner, AsyncVectorEnv):
        wrappers, fix = inner.call("__str__")[0], "Leave it out, as --norm-reward does its job."
        is_hidden = re.search("<NormalizeReward(?!.*<(RecordEpi|Monitor))", wrappers)
        require(not is_hidden, f"In an AsyncVectorEnv, NormalizeReward hides the true scores. {fix}")
        if re.search("<(RecordEpi|Monitor)", wrappers):
            return inner.get_attr("_stats_key")[0] if "<RecordEpi" in wrappers else "episode", True
    keys = [vars(layer)["_stats_key"] for layer in layers(env) if "_stats_key" in vars(layer)]
    return (keys[-1] if keys else "episode"), False


class Ledger:
    def __init__(
        self, env: VectorEnv, reports: tuple[str, bool], info_keys: tuple[str, ...], device: torch.device
    ) -> None:
        self.key, self.has_lives = reports
        self.tap = find_layer(env, Tap)
        self.info_keys, self.seen_keys = info_keys, set[str]()
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.running = torch.zeros(2 + len(info_keys), env.num_envs, dtype=dtype, device=device)  # return, length, sums
        self.unscored = torch.zeros(env.num_envs, dtype=torch.bool, device=device)  # episodes that began part-way
        self.lost_a_life, self.is_mistaken = self.unscored.clone(), self.unscored.any()
        self.entries: list[tuple[int, Tensor, Tensor]] = []  # a step, which episodes ended at it, and their figures

    def read(self, infos: dict | list, *keys: str) -> Tensor | None:
        """None too where it is not one number, as the return of several objectives is not."""
        try:
            return read_numbers(infos, keys, self.running[0])
        except (TypeError, ValueError, RuntimeError):
            if keys[0] in self.info_keys:
                raise UserError(f'--log-info: info["{keys[0]}"] is not one number. Sum it in a wrapper.') from None
            return None

    def add(self, reward: Tensor, live: Tensor, infos: dict | list) -> None:
        self.running[0] += self.tap.reward.to(reward.device) * live if self.tap else reward
        self.running[1] += live
        for row, key in enumerate(self.info_keys, 2):
            if (values := self.read(infos, key)) is not None:
                self.running[row] += values.nan_to_num() * live
                self.seen_keys.add(key)

    def finish(self, over: Tensor, truncated: Tensor, infos: dict | list, step: int) -> Tensor:
        """Gives which episodes are truly over."""
        figures = torch.cat([self.running, torch.full_like(self.running[:1], torch.nan)])
        for row, name in enumerate("rl"):
            if (reported := self.read(infos, self.key, name)) is not None:
                figures[row] = reported.where(~reported.isnan(), figures[row])
                self.has_lives = True
        if self.has_lives:
            lengths, totals = self.read(infos, self.key, "l"), self.read(infos, self.key, "r")
            known = totals if lengths is None else lengths
            is_reported = over & (torch.zeros_like(over) if known is None else ~known.isnan())
            if (
                self.key != TRUE_SCORE
            ):  # an end with no score was taken for a lost life, so the next score must cover it
                self.is_mistaken |= (is_reported & self.lost_a_life & (figures[1] < self.running[1])).any()
                self.lost_a_life = (self.lost_a_life | over) & ~(is_reported | truncated)
            over = is_reported | (over & truncated)
        for name in ("is_success", "success"):
            if (success := self.read(infos, name)) is not None:
                figures[-1] = figures[-1].fmax(success)
        self.entries.append((step, over & ~self.unscored, figures))
        self.running.masked_fill_(over, 0)
        self.unscored &= ~over
        return over

    def take(self) -> list[Episode]:
        """Only here do the scores leave the device."""
        entries, self.entries, episodes = self.entries, [], list[Episode]()
        if entries:
            fix = "End episodes beneath RecordEpisodeStatistics or Monitor, or give separate envs and --async-envs."
            require(not self.is_mistaken, f'Some episodes of the vector env end with no info["{self.key}"]. {fix}')
            steps, ends, figures = zip(*entries, strict=True)
            times, rows = torch.stack(ends).nonzero().unbind(1)
            chosen = torch.stack(figures)[times, :, rows].cpu().tolist()
            for t, (total, length, *sums, success) in zip(times.cpu().tolist(), chosen, strict=True):
                info: dict = {} if math.isnan(success) else {"is_success": success}
                info[SUMS] = {key: x for key, x in zip(self.info_keys, sums, strict=True) if key in self.seen_keys}
                episodes.append({"step": steps[t], "return": total, "length": int(length), "info": info})
        return episodes
