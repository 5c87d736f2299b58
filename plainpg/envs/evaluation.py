"""Lends a run the envs for its evaluations, because some are slow to make, and a simulator is made only once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from ..protocols import Args, EnvFn, Envs, Rows
from .batched.kinds import Separate
from .batched.vector import Rounds, VectorEnvs
from .making import require_distinct


class Lent:
    """The envs, but for their `close`."""

    def __init__(self, envs: Envs, watch: Callable[[Envs], None] | None) -> None:
        self.lent = envs
        self.watch = watch
        envs.ended = []

    def __getattr__(self, name: str) -> object:
        return getattr(self.lent, name)

    def step(self, actions: Rows) -> tuple:
        if self.watch:
            self.watch(self.lent)
        return self.lent.step(actions)

    def close(self) -> None:
        pass


def separate_envs(envs: object) -> list:
    return [envs.env] if isinstance(envs, VectorEnvs) else getattr(envs, "envs", [])


class Lender:
    def __init__(self, has_own_eval_env: bool) -> None:
        self.has_own_eval_env = has_own_eval_env
        self.training: list = []
        self.simulator: tuple[EnvFn, VectorEnvs] | None = None  # that trains, and at the end evaluates
        self.made: dict[tuple, Envs] = {}  # the last of each kind
        self.latest: Envs | None = None
        self.watch: Callable[[Envs], None] | None = None

    def for_training(self, make: Callable[[], Envs], env_fn: EnvFn) -> Envs:
        envs = make()
        self.training = separate_envs(envs)
        if isinstance(envs, VectorEnvs) and envs.has_tensors and not self.has_own_eval_env:
            self.simulator = env_fn, envs
            envs.fixed_args["eval_every"] = 0  # an evaluation would end the episodes that training is in
        return envs

    def lend(self, make: Callable[[], Envs], env_fn: EnvFn, args: Args) -> Envs:
        if self.simulator and self.simulator[0] is env_fn:
            own = self.simulator[1]
            self.latest = cast(Envs, Rounds(own.env, own.script_envs, args, False, own.observation_space))
        else:
            self.latest = self.find_or_make(make, env_fn, args)
        return cast(Envs, Lent(self.latest, self.watch))

    def find_or_make(self, make: Callable[[], Envs], env_fn: EnvFn, args: Args) -> Envs:
        """New ones each time, as --evaluate has: a wrapper's reset may not undo an evaluation."""
        kwargs = {name: x for name, x in args.env_kwargs.items() if name != "render_mode"}
        unrendered = self.made.get((id(env_fn), args.env_id, repr(kwargs)))
        if isinstance(unrendered, VectorEnvs) and unrendered.has_tensors:  # a simulator is made only once
            return cast(Envs, unrendered)
        key = (id(env_fn), args.env_id, repr(args.env_kwargs))
        last = self.made.get(key)
        if last is None:
            self.made[key] = make()
            require_distinct([*self.training, *separate_envs(self.made[key])])
        elif not isinstance(last, VectorEnvs) or isinstance(last.kind, Separate):
            with suppress(Exception):  # it may allow only one instance
                self.made[key] = make()
            if separate_envs(self.made[key])[0].unwrapped is not separate_envs(last)[0].unwrapped:
                last.close()
        return self.made[key]

    @contextmanager
    def watching(self, watch: Callable[[Envs], None]) -> Iterator[None]:
        """It is called before each step of an evaluation."""
        self.watch = watch
        try:
            yield
        finally:
            self.watch = None

    def close(self) -> None:
        for envs in self.made.values():
            envs.close()
