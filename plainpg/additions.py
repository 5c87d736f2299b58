"""All that a script calls of the package. `protocols.py` has all that the package touches of a script.

Researchers keep their copies for years, so both are frozen: add to them, and never change them.
"""

from functools import partial
from typing import TypeVar, cast

from .cli.evaluating import evaluate
from .cli.flags import Flags
from .compiling import compiled, traced
from .envs.making import make_envs
from .errors import UserError
from .observations.batches import read_info
from .observations.images import encoder
from .protocols import Args, EnvFn, Envs, NewEnv
from .runs.checkpoints.migration import migrate
from .runs.checkpoints.packing import pack, unpack
from .runs.checkpoints.restoring import restore
from .runs.extras import Extras
from .runs.supervision import supervise, supervisor

__all__ = ["Flags", "UserError", "supervise", "envs", "encoder", "read_info", "compiled", "Extras", "evaluate"]
__all__ += ["migrate", "restore", "pack", "unpack", "traced"]
Kind = TypeVar("Kind")


def envs(kind: type[Kind], new_env: NewEnv, env_fn: EnvFn, args: Args, training: bool) -> Kind:
    """`kind` is the script's `Envs`. This gives one of those, or workers or a vector env behind its interface."""
    run = supervisor.get()
    seen = run.saved["spaces"][0] if run and run.saved else None
    make = partial(make_envs, cast(type[Envs], kind), new_env, env_fn, args, training, seen)
    if run is None or not (env_fn is None or callable(env_fn)):  # an env that is already made stays its owner's
        return cast(Kind, make())
    return cast(Kind, run.lender.for_training(make, env_fn) if training else run.lender.lend(make, env_fn, args))
