"""Anybody's vector env, behind the interface of a script's `Envs`: in any autoreset mode, with arrays or tensors."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torch import Tensor

from ...console import say_once
from ...errors import require
from ...observations.batches import VectorInfos, as_tensor, blend
from ...observations.spaces import as_batch, check_supported, count_options, leaves, map_arrays, pick
from ...protocols import Args, Envs, Episode, Rows
from ...secrets import values_in
from ..wrappers import find_layer
from .kinds import Separate, Simulated, kind_of
from .scores import Ledger
from .simulators import actor_group

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    fix = "Set it to gymnasium.vector.AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED, whichever the env does."
    require(declared, f'The vector env has no metadata["autoreset_mode"]. {fix}')
    mode = AutoresetMode(declared)
    miscounts = mode == AutoresetMode.DISABLED and find_layer(env, RecordEpisodeStatistics) is not None
    fix = "Leave it out, or wrap each of the envs in gymnasium.wrappers.RecordEpisodeStatistics."
    require(not miscounts, f"The vector RecordEpisodeStatistics miscounts when autoreset is disabled. {fix}")
    return mode


def final_observations(infos: dict | list) -> Rows | None:
    for key in FINAL_OBS_KEYS:
        if isinstance(infos, dict) and key in infos:
            return infos[key]
        if isinstance(infos, list) and any(key in info for info in infos):
            return [info.get(key) for info in infos]
    return None


def may_have_ended(done: Tensor) -> bool:
    """On a GPU we do not look, as that would wait for it."""
    return not done.is_cpu or bool(done.any())


class VectorEnvs:
    """It gives tensors, on the env's own device. An env that gives arrays gets its actions as arrays."""

    def __init__(self, env: VectorEnv, script_envs: type[Envs], args: Args, training: bool, seen: object) -> None:
        """`script_envs` is the script's `Envs`, and `seen` the observation space that a saved run had."""
        self.env = env
        self.script_envs = script_envs
        self.args = args
        self.num_envs = env.num_envs
        self.whole_episodes = script_envs.whole_episodes
        self.step_cap = script_envs.step_cap
        self.fixed_args = {"num_envs": env.num_envs}
        self.global_step = 0
        self.mode = autoreset_mode(env)

        secrets = list(values_in(args.env_kwargs)) if training else []
        self.kind = kind_of(env)(env, lambda one: script_envs.prepare(one, args, True), secrets)
        self.call = self.kind.call
        self.get_attr = self.kind.call
        self.set_attr = self.kind.set_attr
        self.limit = self.kind.time_limit()
        self.has_tensors = isinstance(self.kind, Simulated)

        self.action_space = env.single_action_space
        self.observation_space = env.single_observation_space
        sees_all = args.sees_every_group or seen == self.observation_space
        self.group = None if sees_all else actor_group(self.observation_space, isinstance(self.kind, Simulated))
        if self.group and isinstance(self.observation_space, spaces.Dict):
            self.observation_space = self.observation_space[self.group]
        check_supported(self.observation_space)

        # Each restart sets these anew, on the device where it finds the observations.
        self.device = torch.device("cpu")
        self.obs: Rows = []
        self.infos: dict | list = {}
        self.everyone = torch.ones(env.num_envs, dtype=torch.bool)
        self.starting = self.everyone
        self.live = self.everyone  # whose next action counts
        self.over = ~self.everyone  # whose episode, and not only a life, has just ended
        self.ledger = Ledger(env, self.kind.reports, args.log_info, self.device)
        self.taken: list[Episode] = []  # from the ledger
        if not isinstance(self.kind, Separate | Simulated):  # only its observations show whether it gives tensors
            self.restart(0)

    def reset(self, seeds: Sequence[int]) -> None:
        self.restart(self.kind.seed_from([int(seed) for seed in seeds]))
        self.kind.after_reset()
        self.stagger()

    def restart(self, seed: int | list[int] | None) -> None:
        obs, self.infos = self.env.reset(seed=seed)  # type: ignore[arg-type]
        first_keys, _ = leaves(self.observation_space)[0]
        first = pick(self.own_group(obs), first_keys)
        self.has_tensors = isinstance(first, Tensor)
        self.device = first.device if isinstance(first, Tensor) else torch.device("cpu")
        self.taken += self.ledger.take()
        self.ledger = Ledger(self.env, self.kind.reports, self.args.log_info, self.device)
        self.everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self.starting = self.everyone
        self.live = self.acting(self.everyone)
        self.obs = self.copied(obs)

    def stagger(self) -> None:
        """Envs that start together time out together, and each short rollout would see one phase of the episode.

        Bharthulwar, Tao and Su (2025), https://arxiv.org/abs/2511.21011
        """
        clock, limit = self.kind.episode_clock()
        if clock is not None:
            clock.data.copy_(torch.randint(limit, clock.shape))
            self.ledger.unscored.copy_(clock > 0)

    def own_group(self, obs: object) -> object:
        return pick(obs, (self.group,) if self.group else ())

    def copied(self, obs: object) -> Rows:
        return map_arrays(as_tensor, self.own_group(obs))  # type: ignore[return-value]

    def acting(self, otherwise: Tensor) -> Tensor:
        """An env of several agents says itself whose next action counts."""
        inner = self.env.unwrapped
        return as_tensor(inner.acting) if hasattr(inner, "acting") else otherwise

    def step(self, actions: Rows, playing: Tensor | list[bool] | None = None) -> tuple:
        live = self.live if playing is None else self.live & torch.as_tensor(playing).to(self.device)
        all_are_live = live is self.everyone
        obs, reward, terminated, truncated, infos = self.env.step(self.as_taken(actions))
        reward = as_tensor(reward).flatten()
        terminated = as_tensor(terminated).flatten().bool()
        truncated = as_tensor(truncated).flatten().bool()
        require(len(reward) == self.num_envs, "The env's reward must be one number. Sum its parts in a wrapper.")
        next_obs = self.move_on(obs, infos, terminated | truncated)
        if isinstance(infos, dict):
            infos = VectorInfos(infos, like=reward.float())

        if not all_are_live:
            reward = reward.where(live, 0)
            terminated = terminated & live
            truncated = truncated & live
        self.global_step += self.num_envs if all_are_live else int(live.sum())
        self.ledger.add(reward, live, infos)
        truncated = self.cut(truncated, live)
        done = terminated | truncated
        self.starting = done | ~live
        self.over = self.ledger.finish(done, truncated, infos, self.global_step) if may_have_ended(done) else done
        return reward, next_obs, terminated, truncated, all_are_live or live, infos

    def move_on(self, obs: object, infos: dict | list, done: Tensor) -> Rows:
        """Sets what to act on next, and gives the true successors. The two differ where an env has been reset."""
        before = self.obs
        next_obs = self.copied(obs)
        self.obs = next_obs
        self.infos = infos
        if self.mode == AutoresetMode.NEXT_STEP and final_observations(infos) is None:
            self.live = self.acting(~done)
        elif self.mode == AutoresetMode.DISABLED:
            self.reset_some(done)
        elif may_have_ended(done):
            return self.with_final(before, infos, done)
        return next_obs

    def cut(self, truncated: Tensor, live: Tensor) -> Tensor:
        return truncated

    def as_taken(self, actions: Rows) -> object:
        if isinstance(actions, list):  # of Dict or Tuple actions
            actions = as_batch(self.action_space, actions)
        convert = partial(torch.as_tensor, device=self.device) if self.has_tensors else np.asarray
        return map_arrays(convert, dict(actions) if isinstance(actions, dict) else actions)

    def reset_some(self, done: Tensor) -> None:
        if not done.any():
            return
        reset_mask = done.clone() if self.has_tensors else done.numpy().copy()
        obs, fresh = self.env.reset(options={"reset_mask": reset_mask})
        self.obs = self.copied(obs)
        if isinstance(self.infos, list):
            self.infos = [new if over else old for new, old, over in zip(fresh, self.infos, done, strict=True)]
        elif "action_mask" in fresh:
            masks = map_arrays(as_tensor, (fresh["action_mask"], self.infos["action_mask"]))
            self.infos = self.infos | {"action_mask": map_arrays(partial(blend, done), *masks)}

    def with_final(self, before: Rows, infos: dict | list, done: Tensor) -> Rows:
        """The successors: where an episode has ended, its last observation, or failing that the one before it."""
        final = final_observations(infos)
        if final is None:
            say_once("The vector env gives no final observation, so time limits use the one before it.")
            return map_arrays(partial(blend, done), before, self.obs)
        has_one_for_each_row = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        if not has_one_for_each_row:
            last = self.own_group(final)
            return map_arrays(lambda new, old: blend(done, torch.as_tensor(old), new), self.obs, last)
        next_obs = map_arrays(torch.clone, self.obs)
        for row in done.nonzero().flatten().tolist():
            map_arrays(lambda x, last, row=row: x[row].copy_(as_tensor(last)), next_obs, self.own_group(final[row]))
        return next_obs

    def masks(self) -> Rows | None:
        if not getattr(self.args, "action_masks", False) or isinstance(self.action_space, spaces.Box):
            return None
        masks = self.offered_masks()
        if isinstance(masks, Tensor) and masks.is_cpu:
            masks = masks.numpy()  # which a script checks
        if masks is None or self.live is self.everyone or self.live.all():
            return masks
        # An ended episode may allow nothing. Its action is ignored, so it is allowed everything.
        if isinstance(self.action_space, spaces.MultiBinary):
            size = 2 * spaces.flatdim(self.action_space)
        else:
            size = count_options(self.action_space).sum()  # type: ignore[arg-type]
        everything = np.ones(size, bool)
        return [mask if live else everything for mask, live in zip(masks, self.live.tolist(), strict=True)]

    def offered_masks(self) -> Rows | None:
        if isinstance(self.infos, list) and any("action_mask" in info for info in self.infos):
            return [info.get("action_mask", [None]) for info in self.infos]
        for source in (self.infos, self.obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        return self.kind.masks()

    def take(self) -> list[Episode]:
        return self.ledger.take()

    @property
    def ended(self) -> list[Episode]:
        self.taken += self.take()
        return self.taken

    @ended.setter
    def ended(self, episodes: list[Episode]) -> None:
        self.taken = episodes

    def close(self) -> None:
        self.env.close()


class Rounds(VectorEnvs):
    """For evaluation and REINFORCE. Rows cannot wait, so all start afresh once each has played one whole episode.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(self, env: VectorEnv, script_envs: type[Envs], args: Args, training: bool, seen: object) -> None:
        self.playing = torch.ones(env.num_envs, dtype=torch.bool)  # whose episode of this round is not over
        self.begun = ~self.playing  # of several agents, some may join late or never
        super().__init__(env, script_envs, args, training, seen)
        self.longest = args.max_episode_steps or max(self.step_cap, self.limit or 0)  # steps, in an episode

    def stagger(self) -> None:
        """Whole episodes are wanted."""

    def restart(self, seed: int | list[int] | None) -> None:
        super().restart(seed)
        self.playing = torch.ones_like(self.live)
        self.begun = self.live.clone()

    def cut(self, truncated: Tensor, live: Tensor) -> Tensor:
        return truncated | (live & (self.ledger.lengths >= self.longest))

    def step(self, actions: Rows, playing: Tensor | list[bool] | None = None) -> tuple:
        """REINFORCE says which rows are `playing`. In an evaluation, we do."""
        is_evaluation = playing is None
        outcome = super().step(actions, self.playing if is_evaluation else playing)
        _, _, terminated, truncated, *_ = outcome
        self.playing &= ~(self.over if is_evaluation else terminated | truncated)
        self.begun |= self.live
        awaited = self.playing & self.begun if is_evaluation else self.playing
        if not awaited.any():
            self.restart(None)
        return outcome

    def take(self) -> list[Episode]:
        """None before the round's end, so that an evaluation has every row equally often."""
        return []
