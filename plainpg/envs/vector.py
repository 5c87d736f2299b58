"""Anybody's vector env, behind the interface of a script's `Envs`: in any autoreset mode, with arrays or tensors."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torch import Tensor

from ..console import say_once
from ..errors import require
from ..protocols import Args, Envs, Episode, Rows
from ..secrets import values_in
from .batches import VectorInfos, as_tensor, blend
from .ledger import Ledger, find_reports
from .reach import Reach
from .simulators import Simulator, actor_group, episode_clock
from .spaces import CHANGED_ACTIONS, as_batch, check_supported, count_options, leaves, map_arrays, pick
from .wrappers import find_layer, time_limit

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
OF_SEPARATE_ENVS = SyncVectorEnv | AsyncVectorEnv


class VectorEnvs:
    """It gives tensors, on the env's own device. An env that gives arrays gets its actions as arrays."""

    obs: Rows
    infos: dict | list

    def __init__(self, env: VectorEnv, kind: type[Envs], args: Args, training: bool, seen: object) -> None:
        """`kind` is the script's `Envs`, and `seen` the observation space that a saved run had."""
        self.env, self.kind, self.args, self.training, self.num_envs = env, kind, args, training, env.num_envs
        self.whole_episodes, self.step_cap = kind.whole_episodes, kind.step_cap
        self.fixed_args, self.global_step = {"num_envs": env.num_envs}, 0
        inner = env.unwrapped
        self.is_simulator, self.is_native = isinstance(inner, Simulator), not isinstance(inner, OF_SEPARATE_ENVS)
        self.mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        fix = "Set it to gymnasium.vector.AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED, whichever the env does."
        require(self.mode, f'The vector env has no metadata["autoreset_mode"]. {fix}')
        self.mode = AutoresetMode(self.mode)
        miscounts = self.mode == AutoresetMode.DISABLED and find_layer(env, RecordEpisodeStatistics) is not None
        fix = "Leave it out, or wrap each of the envs in gymnasium.wrappers.RecordEpisodeStatistics."
        require(not miscounts, f"The vector RecordEpisodeStatistics miscounts when autoreset is disabled. {fix}")

        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        sees_all = args.sees_every_group or seen == self.observation_space
        self.group = None if sees_all else actor_group(self.observation_space, self.is_simulator)
        if self.group and isinstance(self.observation_space, spaces.Dict):
            self.observation_space = self.observation_space[self.group]
        check_supported(self.observation_space)
        self.taken: list[Episode] = []
        specs = inner.get_attr("spec") if isinstance(inner, AsyncVectorEnv) else ()
        self.limit = (
            episode_clock(env)[1] or time_limit(env) or (specs and specs[0] and specs[0].max_episode_steps) or None
        )
        self.reports = find_reports(env, lambda one: kind.prepare(one, args, True))
        self.reach = Reach(env, list(values_in(args.env_kwargs)) if training else [])
        self.call, self.get_attr, self.set_attr = self.reach.call, self.reach.call, self.reach.set_attr
        self.first_actions = None if self.is_native else self.get_attr("action_space")[0]
        self.has_tensors = self.is_simulator
        if self.is_native and not self.is_simulator:  # only its observations show what it is
            self.restart(0)

    def reset(self, seeds: Sequence[int]) -> None:
        each = [int(seed) for seed in seeds]
        fix = "Give separate envs, or a SyncVectorEnv."
        require(not self.is_native or len(set(each)) == len(each), f"This vector env takes only one seed. {fix}")
        self.restart(each[0] % 2**30 if self.is_native or len(each) == 1 else each)  # some add to it in 32 bits
        if not self.is_native:
            require(self.get_attr("action_space")[0] == self.first_actions, CHANGED_ACTIONS)
        self.reach.attributes.note_first_reset()
        self.stagger()

    def restart(self, seed: int | list[int] | None) -> None:
        obs, infos = self.env.reset(seed=seed)  # type: ignore[arg-type]
        first = pick(self.own_group(obs), leaves(self.observation_space)[0][0])
        self.has_tensors = isinstance(first, Tensor)
        self.device = first.device if isinstance(first, Tensor) else torch.device("cpu")
        self.taken += self.ledger.take() if hasattr(self, "ledger") else []
        self.ledger: Ledger = Ledger(self.env, self.reports, self.args.log_info, self.device)
        self.starting = self.everyone = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self.obs, self.infos, self.live = self.copied(obs), infos, self.acting(self.everyone)

    def stagger(self) -> None:
        """Envs that start together time out together, and each short rollout would see one phase of the episode.

        Bharthulwar, Tao and Su (2025), https://arxiv.org/abs/2511.21011
        """
        clock, limit = episode_clock(self.env)
        if clock is not None:
            clock.data.copy_(torch.randint(limit, clock.shape))
            self.ledger.unscored.copy_(clock > 0)

    def own_group(self, obs: object) -> object:
        return pick(obs, (self.group,) if self.group else ())

    def copied(self, obs: object) -> Rows:
        return map_arrays(as_tensor, self.own_group(obs))  # type: ignore[return-value]

    def acting(self, otherwise: Tensor) -> Tensor:
        """Whose next action counts."""
        return as_tensor(self.env.unwrapped.acting) if hasattr(self.env.unwrapped, "acting") else otherwise

    def step(self, actions: Rows, playing: Tensor | list[bool] | None = None) -> tuple:
        live = self.live if playing is None else self.live & torch.as_tensor(playing).to(self.device)
        obs, reward, *flags, raw_infos = self.env.step(self.as_taken(actions))
        reward, terminated, truncated = (as_tensor(x).flatten() for x in (reward, *flags))
        require(len(reward) == self.num_envs, "The env's reward must be one number. Sum its parts in a wrapper.")
        terminated, truncated = terminated.bool(), truncated.bool()
        before, done, self.obs, self.infos = self.obs, terminated | truncated, self.copied(obs), raw_infos
        infos = raw_infos
        if isinstance(raw_infos, dict):
            infos = VectorInfos(raw_infos)
            infos.like = reward.float()

        next_obs = self.obs
        if self.mode == AutoresetMode.NEXT_STEP and self.final_observations(infos) is None:
            self.live = self.acting(~done)
        elif self.mode == AutoresetMode.DISABLED:
            self.reset_some(done)
        elif not done.is_cpu or done.any():
            next_obs = self.with_final(before, infos, done)

        if live is not self.everyone:
            reward, terminated, truncated = reward.where(live, 0), terminated & live, truncated & live
        self.global_step += self.num_envs if live is self.everyone else int(live.sum())
        self.ledger.add(reward, live, infos)
        truncated = self.cut(truncated, live)
        done = terminated | truncated
        self.starting, self.over = done | ~live, done
        if not done.is_cpu or done.any():
            self.over = self.ledger.finish(done, truncated, infos, self.global_step)
        return reward, next_obs, terminated, truncated, live is self.everyone or live, infos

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
        obs, fresh = self.env.reset(options={"reset_mask": done.clone() if self.has_tensors else done.numpy().copy()})
        self.obs = self.copied(obs)
        if isinstance(self.infos, list):
            self.infos = [new if over else old for new, old, over in zip(fresh, self.infos, done, strict=True)]
        elif "action_mask" in fresh:
            masks = map_arrays(as_tensor, (fresh["action_mask"], self.infos["action_mask"]))
            self.infos = self.infos | {"action_mask": map_arrays(partial(blend, done), *masks)}

    def final_observations(self, infos: dict | list) -> Rows | None:
        for key in FINAL_OBS_KEYS:
            if isinstance(infos, dict) and key in infos:
                return infos[key]
            if isinstance(infos, list) and any(key in info for info in infos):
                return [info.get(key) for info in infos]
        return None

    def with_final(self, before: Rows, infos: dict | list, done: Tensor) -> Rows:
        """The successors: where an episode has ended, its last observation, or failing that the one before it."""
        final = self.final_observations(infos)
        if final is None:
            say_once("The vector env gives no final observation, so time limits use the one before it.")
            return map_arrays(partial(blend, done), before, self.obs)
        if not (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
            return map_arrays(
                lambda new, last: blend(done, torch.as_tensor(last), new), self.obs, self.own_group(final)
            )
        next_obs = map_arrays(torch.clone, self.obs)
        for row in done.nonzero().flatten().tolist():  # each of these has a whole observation of its own
            map_arrays(lambda x, last, row=row: x[row].copy_(as_tensor(last)), next_obs, self.own_group(final[row]))
        return next_obs

    def masks(self) -> Rows | None:
        is_wanted = getattr(self.args, "action_masks", False) and not isinstance(self.action_space, spaces.Box)
        masks = self.offered_masks() if is_wanted else None
        if masks is None or self.live is self.everyone or self.live.all():
            return masks
        # An ended episode may allow nothing. Its action is ignored, so it is allowed everything.
        is_binary = isinstance(self.action_space, spaces.MultiBinary)
        size = 2 * spaces.flatdim(self.action_space) if is_binary else count_options(self.action_space).sum()  # type: ignore[arg-type]
        return [mask if live else np.ones(size, bool) for mask, live in zip(masks, self.live.tolist(), strict=True)]

    def offered_masks(self) -> Rows | None:
        masks: Rows | None = None
        inner = self.env.unwrapped
        if isinstance(self.infos, list) and any("action_mask" in info for info in self.infos):
            masks = [info.get("action_mask", [None]) for info in self.infos]
        elif sources := [x for x in (self.infos, self.obs) if isinstance(x, dict) and "action_mask" in x]:
            masks = sources[0]["action_mask"]
        elif isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            self.has_method = getattr(self, "has_method", None) or inner.call("has_wrapper_attr", "action_masks")
            masks = inner.call("action_masks") if self.has_method[0] else None
        elif holders := self.reach.holders("action_masks"):
            masks = holders[0].action_masks()  # type: ignore[attr-defined]
        return masks.numpy() if isinstance(masks, Tensor) and masks.is_cpu else masks  # a script checks those of a host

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

    def stagger(self) -> None:
        """Whole episodes are wanted."""

    def restart(self, seed: int | list[int] | None) -> None:
        super().restart(seed)
        self.begun = self.live.clone()  # of several agents, some may join late or never
        self.playing = torch.ones_like(self.live)

    def cut(self, truncated: Tensor, live: Tensor) -> Tensor:
        limit = self.args.max_episode_steps or max(self.step_cap, self.limit or 0)
        return truncated | (live & (self.ledger.running[1] >= limit))

    def step(self, actions: Rows, playing: Tensor | list[bool] | None = None) -> tuple:
        """REINFORCE says which rows are `playing`. In an evaluation, we do."""
        outcome = super().step(actions, self.playing if playing is None else playing)
        self.playing &= ~(self.over if playing is None else outcome[2] | outcome[3])
        self.begun |= self.live
        if not (self.playing & self.begun if playing is None else self.playing).any():
            self.restart(None)
        return outcome

    def take(self) -> list[Episode]:
        """None before the round's end, so that an evaluation has every row equally often."""
        return []
