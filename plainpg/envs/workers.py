"""--async-envs: the learner steps a share of the envs, and other processes the rest, each with the script's `Envs`."""

import importlib.util
import io
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.machinery import ModuleSpec
from itertools import chain, pairwise
from operator import attrgetter, methodcaller
from pathlib import Path
from types import ModuleType
from typing import IO, cast

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvCreator, EnvSpec, load_env_creator
from torch import Tensor

from ..errors import UserError, require
from ..protocols import Args, Envs, Episode, Rows
from ..randomness import derive_seed, seed_globals
from ..runs.sources import is_local
from . import making

DIED = "An env's process died. To see why, run without --async-envs."
MOST_WORKERS = 1024
MakeEnvs = Callable[[list[gym.Env], Args], Envs]


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, x: object) -> object:
        if isinstance(x, ModuleType) and type(x) is not ModuleType:  # as torch.backends.cudnn is
            return importlib.import_module, (x.__name__,)
        return super().reducer_override(x)


def dumps(x: object) -> bytes:
    """Functions and classes too, such as a lambda, or what a notebook has defined."""
    Pickler(file := io.BytesIO()).dump(x)
    return file.getvalue()


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class FilesByName:
    """Finds the modules that the learner has, even one that it loaded from a path."""

    def __init__(self, files: dict[str, str]) -> None:
        self.files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.files[name]) if name in self.files else None


def serve() -> None:
    """A worker's life. It is a new Python, because a fork would inherit torch's threads and its hold on a GPU."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an env prints must stay out of the replies
    for number in (signal.SIGINT, signal.SIGTERM):  # it must live on while the learner saves
        signal.signal(number, lambda *_: None)
    sys.path[:], files, making.mujoco_has_warned = pickle.load(requests)
    sys.meta_path.insert(0, FilesByName(files))
    envs = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(requests)
            try:
                if isinstance(request, bytes):  # a function of the envs. The first makes them.
                    result = pickle.loads(request)(envs)
                    envs, result = (envs, result) if envs else (result, None)
                    send(replies, dumps(result))
                else:
                    *outcome, infos = cast(Envs, envs).step(*request)
                    send(replies, pack_step(cast(Envs, envs), *outcome))
                    send(replies, pickle.dumps(infos))  # while the learner chooses the next actions
            except Exception as error:
                error.add_note(traceback.format_exc())
                send(replies, Failure(dumps(error)))
    if envs:
        envs.close()


class Failure:
    def __init__(self, error: bytes) -> None:
        self.error = error


def pack_step(envs: Envs, reward: list, next_obs: list, terminated: list, truncated: list, live: list | bool) -> tuple:
    """One array for all the observations, and apart from it only those that a reset has replaced."""
    others = {i: obs for i, obs in enumerate(envs.obs) if obs is not next_obs[i]}
    stacked = np.array(next_obs) if isinstance(envs.observation_space, gym.spaces.Box) else next_obs
    ended, envs.ended = envs.ended, []
    return reward, stacked, terminated, truncated, live, others, envs.masks(), ended


class Worker:
    def __init__(self, rows: slice) -> None:
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.rows = rows
        self.unread: Infos | None = None  # whose share is still in the pipe

    def send(self, message: object) -> None:
        self.read_infos()
        try:
            send(cast(IO[bytes], self.process.stdin), message)
        except OSError:
            raise UserError(DIED) from None

    def receive(self) -> object:
        try:
            reply = pickle.load(cast(IO[bytes], self.process.stdout))
        except (EOFError, pickle.UnpicklingError):
            raise UserError(DIED) from None
        if isinstance(reply, Failure):
            raise pickle.loads(reply.error)
        return reply

    def read_infos(self) -> None:
        if infos := self.unread:
            self.unread = None
            infos.pickled[self] = cast(bytes, self.receive())


class Infos(Sequence):
    """A step's infos. The workers' are unpickled only for those who read them."""

    def __init__(self, own: list[dict], workers: list[Worker]) -> None:
        self.own, self.pickled = own, dict.fromkeys(workers, b"")

    def __bool__(self) -> bool:
        return True

    @cached_property
    def all(self) -> list[dict]:
        for worker in self.pickled:
            worker.read_infos()
        return [*self.own, *chain.from_iterable(map(pickle.loads, self.pickled.values()))]

    def __getitem__(self, index: int) -> dict:  # type: ignore[override]
        return self.all[index]

    def __len__(self) -> int:
        return len(self.all)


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

    def __init__(self, kind: MakeEnvs, first: gym.Env, make: Callable[[], gym.Env], args: Args) -> None:
        """`kind` is the script's `Envs`, and `first` an env that `make` has made."""
        self.num_envs, self.observation_space, self.action_space = (
            args.num_envs,
            first.observation_space,
            first.action_space,
        )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(args.num_workers or max(1, cores - 1), args.num_envs)
        require(count <= MOST_WORKERS, f"{count:,} processes are too many. Set --num-workers to your spare cores.")
        edges = [args.num_envs * i // (count + 1) for i in range(count + 2)]
        self.own_rows, self.own, self.ended = slice(edges[1]), list[Envs](), list[Episode]()
        self.workers = [Worker(slice(start, end)) for start, end in pairwise(edges[1:])]
        try:
            self.launch(kind, make, args)
            self.own = [kind([first, *(make() for _ in range(edges[1] - 1))], args)] if edges[1] else []
            for worker in self.workers:
                worker.receive()
        except BaseException:
            self.close()
            raise
        if not self.own:
            first.close()

    def launch(self, kind: MakeEnvs, make: Callable[[], gym.Env], args: Args) -> None:
        files = {name: file for name, x in list(sys.modules.items()) if (file := vars(x or sys).get("__file__"))}
        files = {name: file for name, file in files.items() if name != "__main__" and is_local(Path(file))}
        script, specs = sys.modules[kind.__module__], specs_for_workers(args.env_id)
        cloudpickle.register_pickle_by_value(script)  # as it is now, should a program have changed its `make_env`
        try:
            for worker in self.workers:

                def start(_: None, rows: slice = worker.rows) -> Envs:
                    register(specs, args.env_id)
                    seed_globals(derive_seed(args.seed, f"env {rows.start}"))
                    return kind([make() for _ in range(rows.start, rows.stop)], args)

                worker.send((sys.path, files, making.mujoco_has_warned))
                worker.send(dumps(start))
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
                results.append(Failure(dumps(error)))
        for failure in (x for x in results if isinstance(x, Failure)):
            raise pickle.loads(failure.error)
        return [*results[: len(self.own)], *map(pickle.loads, results[len(self.own) :])]

    def joined(self, function: Callable[[Envs], Rows]) -> list:
        return list(chain.from_iterable(self.each(lambda envs, rows: function(envs))))

    def reset(self, seeds: list[int], global_step: int = 0) -> None:
        self.each(lambda envs, rows: envs.reset(seeds[rows]))
        self.obs, self.global_step, self.offered = self.joined(attrgetter("obs")), global_step, None

    def masks(self) -> list | None:
        shares = self.offered or self.each(lambda envs, rows: envs.masks())
        return None if shares[0] is None else list(chain.from_iterable(shares))

    def step(self, actions: Rows, *playing: Tensor) -> tuple:
        for worker in self.workers:
            worker.send((actions[worker.rows], *(x[worker.rows].numpy() for x in playing)))
        shares, own_infos = [], []
        for envs in self.own:
            *outcome, own_infos = envs.step(actions[self.own_rows], *(x[self.own_rows] for x in playing))
            shares.append(pack_step(envs, *outcome))
        infos = Infos(own_infos, self.workers)
        for worker in self.workers:
            shares.append(cast(tuple, worker.receive()))
            worker.unread = infos

        rewards, stacks, terminations, truncations, lives, others, self.offered, ends = zip(*shares, strict=True)
        live = True if lives[0] is True else list(chain(*lives))
        self.global_step += self.num_envs if live is True else sum(live)  # type: ignore[arg-type]
        self.obs = [x.get(i, obs) for x, stack in zip(others, stacks, strict=True) for i, obs in enumerate(stack)]
        self.ended += [episode | {"step": self.global_step} for episode in chain(*ends)]
        return *(list(chain(*column)) for column in (rewards, stacks, terminations, truncations)), live, infos

    @property
    def infos(self) -> list[dict]:
        return self.joined(attrgetter("infos"))

    @property
    def starting(self) -> list[bool]:
        return self.joined(attrgetter("starting"))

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
