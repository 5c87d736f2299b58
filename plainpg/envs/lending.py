"""Lends a run the envs for its evaluations, because some are slow to make, and a simulator is made only once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from ..protocols import Args, EnvFn, Envs, Rows
from .making import require_distinct
from .vector import Rounds, VectorEnvs


class Lent:
    """The envs, but for their `close`."""

    def __init__(self, envs: Envs, watch: Callable[[Envs], None] | None) -> None:
        self.lent, self.watch = envs, watch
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
        """New ones each time, as --evaluate has: a wrapper's reset may not undo an evaluation."""
        kwargs = {name: x for name, x in args.env_kwargs.items() if name != "render_mode"}
        key = (id(env_fn), args.env_id, repr(args.env_kwargs))
        plain = self.made.get((id(env_fn), args.env_id, repr(kwargs)))
        envs = last = plain if isinstance(plain, VectorEnvs) and plain.has_tensors else self.made.get(key)
        if self.simulator and self.simulator[0] is env_fn:
            own = self.simulator[1]
            envs = cast(Envs, Rounds(own.env, own.kind, args, False, own.observation_space))
        elif last is None:
            envs = self.made[key] = make()
            require_distinct([*self.training, *separate_envs(envs)])
        elif not (isinstance(last, VectorEnvs) and last.is_native):
            with suppress(Exception):  # it may allow only one instance
                envs = self.made[key] = make()
            if separate_envs(envs)[0].unwrapped is not separate_envs(last)[0].unwrapped:
                last.close()
        self.latest = envs
        return cast(Envs, Lent(cast(Envs, envs), self.watch))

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
