"""--async-envs: the learner steps a share of the envs, and other processes the rest, each with the script's `Envs`."""

import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import IO, cast

import cloudpickle
import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvCreator, EnvSpec, load_env_creator

from ..errors import require
from ..protocols import Args, Envs, Episode, Rows
from ..randomness import RandomState, get_random_state, seed_globals, set_random_state
from ..sources import is_local
from . import quieting
from .pipes import Failure, Infos, Worker, dumps, pack_step, portable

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


class Workers:
    offered: tuple | None  # each share's masks, as the last step left them

    def __init__(self, kind: type[Envs], first: gym.Env, make: Callable, args: Args) -> None:
        """`kind` is the script's `Envs`, and `first` an env that `make` has made."""
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.whole_episodes, self.step_cap, self.fixed_args = kind.whole_episodes, kind.step_cap, kind.fixed_args
        self.num_envs, self.global_step = args.num_envs, 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(args.num_workers or max(1, cores - 1), args.num_envs)
        require(count <= MOST_WORKERS, f"{count:,} processes are too many. Set --num-workers to your spare cores.")
        count = min(count, args.num_envs - 1) or 1
        edges = [args.num_envs * i // (count + 1) for i in range(count + 2)]
        self.own_rows, self.own, self.ended = slice(edges[1]), list[Envs](), list[Episode]()
        self.workers = [Worker(slice(start, end)) for start, end in pairwise(edges[1:])]
        try:
            self.own = [kind([first, *(make() for _ in range(edges[1] - 1))], args)] if edges[1] else []
            self.launch(kind, make, args)
        except BaseException:
            self.close()
            raise
        if not self.own:
            first.close()

    def launch(self, kind: type[Envs], make: Callable, args: Args) -> None:
        """In turn, handing the random streams on, so that each env is made as it would be in one process."""
        files = {name: file for name, x in list(sys.modules.items()) if (file := vars(x or sys).get("__file__"))}
        files = {name: file for name, file in files.items() if name != "__main__" and is_local(Path(file))}
        script, specs = sys.modules[kind.__module__], specs_for_workers(args.env_id)
        cloudpickle.register_pickle_by_value(script)  # as it is now, should a program have changed its `make_env`
        try:
            for worker in self.workers:
                state = get_random_state(CPU)

                def start(_: None, rows: slice = worker.rows, state: RandomState = state) -> Envs:
                    register(specs, args.env_id)
                    set_random_state(state, CPU)
                    return kind([make() for _ in range(rows.start, rows.stop)], args)

                worker.send((sys.path, files, quieting.has_warned))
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
        results: list = []
        for fetch in [*(lambda x=x: function(x, self.own_rows) for x in self.own), *(x.receive for x in self.workers)]:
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
        self.obs, self.offered, self.starting = self.joined(attrgetter("obs")), None, [True] * self.num_envs

    def masks(self) -> list | None:
        shares = self.offered or self.each(lambda envs, rows: envs.masks())
        return None if shares[0] is None else list(chain.from_iterable(shares))

    def step(self, actions: Rows, *playing: list[bool]) -> tuple:
        for worker in self.workers:
            worker.send((actions[worker.rows], *(x[worker.rows] for x in playing)))
        shares, own_infos = [], []
        for envs in self.own:
            *outcome, own_infos = envs.step(actions[self.own_rows], *(x[self.own_rows] for x in playing))
            shares.append(pack_step(envs, *outcome))
        infos = Infos(own_infos, self.workers)
        for worker in self.workers:
            shares.append(cast(tuple, worker.receive()))
            worker.unread = infos

        rewards, stacks, terminations, truncations, lives, others, self.offered, ends = zip(*shares, strict=True)
        live = list(chain(*([True] * len(r) if x is True else x for x, r in zip(lives, rewards, strict=True))))
        self.global_step += sum(live)
        flags = zip(chain(*terminations), chain(*truncations), live, strict=True)
        self.starting = [terminated or truncated or not is_live for terminated, truncated, is_live in flags]
        self.obs = [x.get(i, obs) for x, stack in zip(others, stacks, strict=True) for i, obs in enumerate(stack)]
        self.ended += [episode | {"step": self.global_step} for episode in chain(*ends)]
        return (
            *(list(chain(*column)) for column in (rewards, stacks, terminations, truncations)),
            all(live) or live,
            infos,
        )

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
        require(
            len(each) == self.num_envs, f"set_attr takes one value, or a list of {self.num_envs}: one for each env."
        )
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
