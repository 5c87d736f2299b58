"""Applying --env-wrappers, and finding those that an env has."""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from typing import TypeVar, cast

import gymnasium as gym

from ..errors import UserError
from ..protocols import AnyEnv

Layer = TypeVar("Layer")
UNSAVED_STATISTICS = (
    "NormalizeObservation's statistics are not saved, so evaluation would start from blank ones. "
    "Leave it out: --norm-obs does the same, and saves them with the weights."
)


def wrap(env: gym.Env, text: str) -> gym.Env:
    """`text` is module:Name or module:Name(...). Its arguments are literals, and are never evaluated."""
    name, bracket, rest = text.partition("(")
    try:
        call = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("it has more than one list of arguments")
        inputs = [ast.literal_eval(x) for x in call.args]
        options = {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
        kind = pkgutil.resolve_name(name)
        if not (inspect.isclass(kind) and issubclass(kind, gym.Wrapper)):
            raise ValueError("it is not a subclass of gym.Wrapper")
        bound = inspect.signature(kind).bind(env, *inputs, **options)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"--env-wrappers {text}: {error}. Write module:Name, with literals for arguments.") from error
    return kind(*bound.args, **bound.kwargs)


def layers(env: AnyEnv) -> Iterator[AnyEnv]:
    """From the outermost wrapper inwards, and on into the first env of a SyncVectorEnv."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, gym.vector.SyncVectorEnv):
        yield from layers(env.envs[0])


def find_layer(env: AnyEnv, kind: type[Layer]) -> Layer | None:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def keeps_statistics(env: AnyEnv) -> bool:
    kinds = gym.wrappers.NormalizeObservation | gym.wrappers.vector.NormalizeObservation
    return any(isinstance(layer, kinds) and layer.update_running_mean for layer in layers(env))


def time_limit(env: object) -> int | None:
    """The least that any layer of an env declares, in its spec or as a TimeLimit does."""
    enforced = []
    declared = []
    for layer in layers(cast(AnyEnv, env)):
        enforced.append(vars(layer).get("_max_episode_steps"))
        if not isinstance(layer, gym.Wrapper):
            declared.append(getattr(layer.spec, "kwargs", {}).get("max_episode_steps"))
            declared.append(getattr(layer.spec, "max_episode_steps", None))
    return min(filter(None, enforced), default=None) or next(filter(None, declared), None)


def set_within(env: gym.Env, name: str, value: object) -> None:
    """Gymnasium would give a new attribute to the outermost wrapper, where the env cannot see it."""
    if not env.set_wrapper_attr(name, value, force=False):
        setattr(env.unwrapped, name, value)
