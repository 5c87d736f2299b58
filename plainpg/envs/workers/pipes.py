"""A worker's process, and what passes between it and the learner."""

import importlib.util
import io
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.machinery import ModuleSpec
from itertools import chain
from types import ModuleType
from typing import IO, NamedTuple, cast

import cloudpickle
import gymnasium as gym
import numpy as np

from ...errors import UserError
from ...protocols import Envs, Episode, Rows
from .. import mujoco_warnings

DIED = "An env's process died. To see why, run without --async-envs."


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
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an env prints must stay out of the replies
    if hasattr(os, "register_at_fork"):  # or a process that an env starts would hide this one's death
        os.register_at_fork(after_in_child=lambda: os.dup2(2, replies.fileno()))
    for number in (signal.SIGINT, signal.SIGTERM):  # it must live on while the learner saves
        signal.signal(number, lambda *_: None)
    sys.path[:], files, mujoco_warnings.has_warned = pickle.load(requests)
    sys.meta_path.insert(0, FilesByName(files))
    envs: Envs | None = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(requests)
            try:
                if envs is None:  # the first request makes them
                    envs = pickle.loads(request)(None)
                    send(replies, dumps(None))
                elif isinstance(request, bytes):  # a function of the envs
                    send(replies, dumps(pickle.loads(request)(envs)))
                else:
                    *results, infos = envs.step(*request)
                    outcome = pack_step(envs, *results)
                    for episode in outcome.ended:
                        episode["info"] = portable(episode["info"])
                    send(replies, outcome)
                    send(replies, pickled(infos))  # while the learner chooses the next actions
            except Exception as error:
                error.add_note(traceback.format_exc())
                send(replies, Failure(error))
    if envs:
        envs.close()


def portable(info: dict) -> dict:
    """With the text of whatever cannot be pickled, such as a lock."""
    kept = {}
    for key, x in info.items():
        try:
            pickle.dumps(x)
            kept[key] = x
        except Exception:
            kept[key] = portable(x) if isinstance(x, dict) else repr(x)
    return kept


def pickled(infos: list[dict]) -> bytes:
    try:
        return pickle.dumps(infos)
    except Exception:
        return pickle.dumps(list(map(portable, infos)))


class Failure:
    def __init__(self, error: Exception) -> None:
        self.text = "".join(traceback.format_exception_only(error))
        self.pickled = b""
        with suppress(Exception):
            self.pickled = dumps(error)

    def error(self) -> Exception:
        """An exception that takes two arguments cannot be made again."""
        try:
            return pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(self.text)


class Outcome(NamedTuple):
    """Of one share's step."""

    reward: list
    next_obs: list | np.ndarray  # one array, where it can be
    terminated: list[bool]
    truncated: list[bool]
    live: list[bool]
    after_resets: dict[int, object]  # only the observations that a reset has replaced
    masks: Rows | None
    ended: list[Episode]


def pack_step(
    envs: Envs, reward: list, next_obs: list, terminated: list, truncated: list, live: list | bool
) -> Outcome:
    after_resets = {i: obs for i, obs in enumerate(envs.obs) if obs is not next_obs[i]}
    stacked = np.array(next_obs) if isinstance(envs.observation_space, gym.spaces.Box) else next_obs
    each_live = [live] * len(reward) if isinstance(live, bool) else live
    ended = envs.ended
    envs.ended = []
    return Outcome(reward, stacked, terminated, truncated, each_live, after_resets, envs.masks(), ended)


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
            raise reply.error()
        return reply

    def read_infos(self) -> None:
        if infos := self.unread:
            self.unread = None
            infos.pickled[self] = cast(bytes, self.receive())


class Infos(Sequence):
    """A step's infos. The workers' are unpickled only for those who read them."""

    def __init__(self, own: list[dict], workers: list[Worker]) -> None:
        self.own = own
        self.pickled = dict.fromkeys(workers, b"")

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
