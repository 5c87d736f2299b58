"""Scores the episodes of a vector env on its own device, so that collecting never waits for it."""

import math

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from ..errors import UserError
from ..protocols import AnyEnv, Episode
from .batches import read_numbers
from .recorder import SUMS
from .wrappers import layers

TRUE_SCORE = "true_score"  # the key of a recorder of ours


def find_reports(env: VectorEnv) -> tuple[str, bool]:
    """The key under which infos hold the true score, and whether an end without it is only a lost life.

    NormalizeReward would hide that score, so it is given a recorder beneath it.
    """
    inner = env.unwrapped
    chains: list[AnyEnv] = [env, *(inner.envs if isinstance(inner, SyncVectorEnv) else [])]
    for chain in chains:
        kind = gym.wrappers.vector if chain is env else gym.wrappers
        for layer in [x for x in layers(chain) if isinstance(x, kind.NormalizeReward)]:
            if "<RecordEpisodeStatistics" not in str(layer.env):
                layer.env = kind.RecordEpisodeStatistics(layer.env, stats_key=TRUE_SCORE)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        if inner.call("has_wrapper_attr", "_stats_key")[0]:
            return inner.get_attr("_stats_key")[0], True
        if "<Monitor" in inner.call("__str__")[0]:
            return "episode", True
    keys = [vars(layer)["_stats_key"] for layer in layers(env) if "_stats_key" in vars(layer)]
    return (keys[-1] if keys else "episode"), False


class Ledger:
    def __init__(self, env: VectorEnv, info_keys: tuple[str, ...], device: torch.device) -> None:
        self.key, self.has_lives = find_reports(env)
        self.info_keys, self.seen_keys = info_keys, set[str]()
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.running = torch.zeros(2 + len(info_keys), env.num_envs, dtype=dtype, device=device)  # return, length, sums
        self.unscored = torch.zeros(env.num_envs, dtype=torch.bool, device=device)  # episodes that began part-way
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
        self.running[0] += reward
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
            over = over & (truncated if known is None else truncated | ~known.isnan())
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
            steps, ends, figures = zip(*entries, strict=True)
            times, rows = torch.stack(ends).nonzero().unbind(1)
            chosen = torch.stack(figures)[times, :, rows].cpu().tolist()
            for t, (total, length, *sums, success) in zip(times.cpu().tolist(), chosen, strict=True):
                info: dict = {} if math.isnan(success) else {"is_success": success}
                info[SUMS] = {key: x for key, x in zip(self.info_keys, sums, strict=True) if key in self.seen_keys}
                episodes.append({"step": steps[t], "return": total, "length": int(length), "info": info})
        return episodes
