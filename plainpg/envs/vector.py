"""Anybody's vector env, behind the interface of a script's `Envs`: in any autoreset mode, with arrays or tensors."""

from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torch import Tensor

from ..console import say_once
from ..errors import UserError, require
from ..protocols import Args, Episode, Rows
from .batches import VectorInfos, as_tensor, blend
from .ledger import Ledger
from .simulators import Simulator, actor_group, as_known_kind, episode_clock
from .spaces import as_batch, check_supported, count_options, leaves, map_arrays, pick
from .wrappers import find_layer, layers

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
STEP_CAP = 10_000  # the longest episode that we wait for, in an env with no time limit of its own


def batched(env: object, args: Args, episodes: int | None = None) -> "VectorEnvs":
    """For training, whose `num_envs` it sets; or for an evaluation of that many episodes."""
    vector = as_known_kind(env)
    if not isinstance(vector, VectorEnv):
        raise UserError(f"{type(env).__name__} has a `num_envs`, but is no vector env. Wrap it in gymnasium.Wrapper.")
    if episodes is not None:
        return Rounds(vector, args, episodes)
    args.num_envs = vector.num_envs
    args.__post_init__()  # type: ignore[attr-defined]
    return VectorEnvs(vector, args) if hasattr(args, "num_steps") else Rounds(vector, args, None)


class VectorEnvs:
    """It gives tensors, on the env's own device. An env that gives arrays gets its actions as arrays."""

    obs: Rows
    infos: dict | list

    def __init__(self, env: VectorEnv, args: Args) -> None:
        self.env, self.args, self.num_envs = env, args, env.num_envs
        self.is_simulator = isinstance(env.unwrapped, Simulator)
        self.mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        fix = "Set it to gymnasium.vector.AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED, whichever the env does."
        require(self.mode, f'The vector env has no metadata["autoreset_mode"]. {fix}')
        self.mode = AutoresetMode(self.mode)
        miscounts = self.mode == AutoresetMode.DISABLED and find_layer(env, RecordEpisodeStatistics) is not None
        fix = "Leave it out, or wrap each of the envs in gymnasium.wrappers.RecordEpisodeStatistics."
        require(not miscounts, f"The vector RecordEpisodeStatistics miscounts when autoreset is disabled. {fix}")

        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        saved = getattr(args, "saved_spaces", [None])[0]  # a saved run sees what it saw
        sees_all = hasattr(args, "actor_keys") or saved == self.observation_space
        self.group = None if sees_all else actor_group(self.observation_space, self.is_simulator)
        if self.group and isinstance(self.observation_space, spaces.Dict):
            self.observation_space = self.observation_space[self.group]
        check_supported(self.observation_space)
        self.taken: list[Episode] = []

    def reset(self, seeds: list[int], global_step: int = 0) -> None:
        self.global_step = global_step
        self.restart(seeds[0] % 2**30)  # some add to it in 32 bits
        self.stagger()

    def restart(self, seed: int | None) -> None:
        obs, infos = self.env.reset(seed=seed)
        first = pick(self.own_group(obs), leaves(self.observation_space)[0][0])
        self.has_tensors = isinstance(first, Tensor)
        self.device = first.device if isinstance(first, Tensor) else torch.device("cpu")
        if not hasattr(self, "ledger"):
            self.ledger = Ledger(self.env, self.args.log_info, self.device)
        self.ledger.running.zero_()
        self.ledger.unscored.zero_()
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

    def step(self, actions: Rows, playing: Tensor | None = None) -> tuple:
        live = self.live if playing is None else self.live & playing.to(self.device)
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
        masks = (
            self.offered_masks() if self.args.action_masks and not isinstance(self.action_space, spaces.Box) else None
        )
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
        elif holders := self.holders("action_masks"):
            masks = holders[0].action_masks()  # type: ignore[attr-defined]
        return masks.numpy() if isinstance(masks, Tensor) and masks.is_cpu else masks  # a script checks those of a host

    @property
    def ended(self) -> list[Episode]:
        self.taken += self.ledger.take()
        return self.taken

    @ended.setter
    def ended(self, episodes: list[Episode]) -> None:
        self.taken = episodes

    def holders(self, name: str) -> list[object]:
        """Those of the env's layers that have an attribute, outermost first."""
        inner = self.env.unwrapped
        within = [inner.simulator, inner.inner] if isinstance(inner, Simulator) else [inner]
        return [x for x in (*(x for x in layers(self.env) if isinstance(x, VectorEnv)), *within) if hasattr(x, name)]

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        """Through the env's own `call`. One that has none is a single object, and gives a single result."""
        if holders := self.holders("call"):
            return tuple(holders[0].call(name, *args, **kwargs))  # type: ignore[attr-defined]
        require(self.holders(name), f"{type(self.env.unwrapped).__name__} has no attribute `{name}`.")
        x = getattr(self.holders(name)[0], name)
        return (x(*args, **kwargs) if callable(x) else x,)

    def get_attr(self, name: str) -> tuple:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        if holders := self.holders("set_attr"):
            holders[0].set_attr(name, values)  # type: ignore[attr-defined]
        else:
            require(self.holders(name), f"{type(self.env.unwrapped).__name__} has no attribute `{name}`.")
            setattr(self.holders(name)[0], name, values)

    def close(self) -> None:
        self.env.close()


class Rounds(VectorEnvs):
    """For evaluation and REINFORCE. Rows cannot wait, so all start afresh once each has played one whole episode.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(self, env: VectorEnv, args: Args, episodes: int | None) -> None:
        super().__init__(env, args)
        self.episodes, inner = episodes, env.unwrapped
        specs = inner.get_attr("spec") if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else [env.spec]
        own = [spec.kwargs.get("max_episode_steps") or spec.max_episode_steps or 0 for spec in specs if spec]
        self.limit = args.max_episode_steps or max(STEP_CAP, episode_clock(env)[1], *own)

    def stagger(self) -> None:
        """Whole episodes are wanted."""

    def restart(self, seed: int | None) -> None:
        super().restart(seed)
        self.begun = self.live.clone()  # of several agents, some may join late or never
        self.playing = torch.zeros_like(self.live)
        wanted = self.episodes and self.episodes - len(self.ended)
        self.playing[(~self.begun).int().argsort(stable=True)[:wanted]] = True

    def cut(self, truncated: Tensor, live: Tensor) -> Tensor:
        return truncated | (live & (self.ledger.running[1] >= self.limit))

    def step(self, actions: Rows, playing: Tensor | None = None) -> tuple:
        """REINFORCE says which rows are `playing`. In an evaluation, we do."""
        outcome = super().step(actions, self.playing if playing is None else playing)
        self.playing &= ~(self.over if playing is None else outcome[2] | outcome[3])
        self.begun |= self.live
        is_over = not (self.playing & self.begun if playing is None else self.playing).any()
        if is_over and (self.episodes is None or len(self.ended) < self.episodes):
            self.restart(None)
        return outcome
