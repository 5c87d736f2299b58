"""--async-envs: the learner steps a share of the envs, and other processes the rest, each with the script's `Envs`."""

import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import IO, cast

import cloudpickle
import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvCreator, EnvSpec, load_env_creator

from ...errors import require
from ...protocols import Args, Envs, Episode, Rows
from ...randomness import RandomState, get_random_state, seed_globals, set_random_state
from ...sources import is_local
from .. import mujoco_warnings
from .pipes import Failure, Infos, Outcome, Worker, dumps, pack_step, portable

MOST_WORKERS = 1024
CPU = torch.device("cpu")


def specs_for_workers(wanted: str) -> dict[str, EnvSpec]:
    """A worker knows nothing of what a program or a notebook has registered."""
    specs = {}
    for env_id, spec in gym.registry.items():
        entry = spec.entry_point
        if isinstance(entry, str) and entry.startswith("__main__:"):
            with suppress(AttributeError):
                specs[env_id] = replace(spec, entry_point=cast(EnvCreator, load_env_creator(entry)))
        elif env_id == wanted or isinstance(entry, str) or getattr(entry, "__module__", None) == "__main__":
            specs[env_id] = spec
    return specs


def register(specs: dict[str, EnvSpec], wanted: str) -> None:
    if ":" in wanted:  # its module would otherwise warn that it overrides them
        with suppress(ImportError):
            importlib.import_module(wanted.partition(":")[0])
    gym.registry.update(specs | gym.registry)


def count_workers(args: Args) -> int:
    """The learner steps a share too, unless there is only one env."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    spare = max(1, (cores or 1) - 1)
    count = min(args.num_workers or spare, args.num_envs)
    require(count <= MOST_WORKERS, f"{count:,} processes are too many. Set --num-workers to your spare cores.")
    return max(1, min(count, args.num_envs - 1))


def local_modules() -> dict[str, str]:
    """The file of each of the user's own, by name."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if module else None
        if file and name != "__main__" and is_local(Path(file)):
            files[name] = file
    return files


class Workers:
    def __init__(self, kind: type[Envs], first: gym.Env, make: Callable, args: Args) -> None:
        """`kind` is the script's `Envs`, and `first` an env that `make` has made."""
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        self.whole_episodes = kind.whole_episodes
        self.step_cap = kind.step_cap
        self.fixed_args = kind.fixed_args
        self.num_envs = args.num_envs
        self.global_step = 0
        self.obs: list = []
        self.starting: list[bool] = []
        self.ended: list[Episode] = []
        self.offered: tuple | None = None  # each share's masks, as the last step left them

        shares = count_workers(args) + 1
        edges = [args.num_envs * i // shares for i in range(shares + 1)]
        self.own_rows = slice(edges[1])
        self.own: list[Envs] = []  # the learner's share, if it has one
        self.workers = [Worker(slice(start, end)) for start, end in pairwise(edges[1:])]
        try:
            if edges[1]:
                others = [make() for _ in range(edges[1] - 1)]
                self.own.append(kind([first, *others], args))
            self.launch(kind, make, args)
        except BaseException:
            self.close()
            raise
        if not self.own:
            first.close()

    def launch(self, kind: type[Envs], make: Callable, args: Args) -> None:
        """In turn, handing the random streams on, so that each env is made as it would be in one process."""
        files = local_modules()
        script = sys.modules[kind.__module__]
        specs = specs_for_workers(args.env_id)
        cloudpickle.register_pickle_by_value(script)  # as it is now, should a program have changed its `make_env`
        try:
            for worker in self.workers:
                state = get_random_state(CPU)

                def start(_: None, rows: slice = worker.rows, state: RandomState = state) -> Envs:
                    register(specs, args.env_id)
                    set_random_state(state, CPU)
                    return kind([make() for _ in range(rows.start, rows.stop)], args)

                worker.send((sys.path, files, mujoco_warnings.has_warned))
                worker.send(dumps(start))
                worker.receive()
                worker.send(dumps(lambda _: get_random_state(CPU)))
                set_random_state(pickle.loads(cast(bytes, worker.receive())), CPU)
        finally:
            cloudpickle.unregister_pickle_by_value(script)

    def each(self, function: Callable[[Envs, slice], object]) -> list:
        """What a function gives for each share's `Envs` and its rows."""
        for worker in self.workers:
            worker.send(dumps(lambda envs, rows=worker.rows: function(envs, rows)))
        fetches: list[Callable] = [partial(function, envs, self.own_rows) for envs in self.own]
        fetches += [worker.receive for worker in self.workers]
        results: list = []
        for fetch in fetches:
            try:
                results.append(fetch())
            except Exception as error:  # every reply must still be read, or the next would be taken for it
                results.append(Failure(error))
        for failure in (x for x in results if isinstance(x, Failure)):
            raise failure.error()
        return [*results[: len(self.own)], *map(pickle.loads, results[len(self.own) :])]

    def joined(self, function: Callable[[Envs], Rows]) -> list:
        return list(chain.from_iterable(self.each(lambda envs, rows: function(envs))))

    def reset(self, seeds: Sequence[int]) -> None:
        def reset(envs: Envs, rows: slice) -> None:
            if rows.start is not None:  # in a worker, whose envs must not draw what another's do
                seed_globals(int(seeds[rows.start]))
            envs.reset(seeds[rows])

        require(len(seeds) == self.num_envs, f"reset takes {self.num_envs} seeds: one for each env.")
        self.each(reset)
        self.obs = self.joined(attrgetter("obs"))
        self.offered = None
        self.starting = [True] * self.num_envs

    def masks(self) -> list | None:
        shares = self.offered or self.each(lambda envs, rows: envs.masks())
        return None if shares[0] is None else list(chain.from_iterable(shares))

    def step(self, actions: Rows, *playing: list[bool]) -> tuple:
        for worker in self.workers:
            worker.send((actions[worker.rows], *(x[worker.rows] for x in playing)))
        shares = []
        own_infos = []
        for envs in self.own:
            *outcome, own_infos = envs.step(actions[self.own_rows], *(x[self.own_rows] for x in playing))
            shares.append(pack_step(envs, *outcome))
        infos = Infos(own_infos, self.workers)
        for worker in self.workers:
            shares.append(cast(Outcome, worker.receive()))
            worker.unread = infos

        self.offered = tuple(share.masks for share in shares)
        reward = [x for share in shares for x in share.reward]
        next_obs = [x for share in shares for x in share.next_obs]
        terminated = [x for share in shares for x in share.terminated]
        truncated = [x for share in shares for x in share.truncated]
        live = [x for share in shares for x in share.live]
        self.global_step += sum(live)
        self.starting = [a or b or not is_live for a, b, is_live in zip(terminated, truncated, live, strict=True)]
        self.obs = []
        for share in shares:
            self.obs += [share.after_resets.get(i, obs) for i, obs in enumerate(share.next_obs)]
            self.ended += [episode | {"step": self.global_step} for episode in share.ended]
        return reward, next_obs, terminated, truncated, all(live) or live, infos

    @property
    def infos(self) -> list[dict]:
        return self.joined(lambda envs: list(map(portable, envs.infos)))

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        self.offered = None  # the call may change them
        return tuple(self.joined(methodcaller("call", name, *args, **kwargs)))

    def get_attr(self, name: str) -> tuple:
        return tuple(self.joined(methodcaller("get_attr", name)))

    def set_attr(self, name: str, values: object) -> None:
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        fits = len(each) == self.num_envs
        require(fits, f"set_attr takes one value, or a list of {self.num_envs}: one for each env.")
        self.offered = None
        self.each(lambda envs, rows: envs.set_attr(name, each[rows]))

    def close(self) -> None:
        for worker in self.workers:
            with suppress(OSError):
                cast(IO[bytes], worker.process.stdin).close()
        for envs in self.own:
            envs.close()
        for worker in self.workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(2)
            worker.process.kill()
            worker.process.wait()
            cast(IO[bytes], worker.process.stdout).close()
