"""Importing this registers EnvPool's tasks, for `--env-id plainpg.envpool:envpool/Hopper-v5 --native-envs`."""

from functools import partial

import gymnasium as gym

from .envs.batched.pool import Pool, registered_id
from .errors import UserError

try:
    import envpool
except ModuleNotFoundError:
    raise UserError("These envs need EnvPool: pip install envpool") from None


def make(task: str, num_envs: int, **options: object) -> Pool:
    return Pool(envpool.make_gymnasium(task, num_envs=num_envs, **options), task)


def refuse(**options: object) -> gym.Env:
    raise UserError("EnvPool's envs come as one vector env, which does not render. Give --native-envs.")


for task in envpool.list_all_envs():
    gym.register(registered_id(task), refuse, vector_entry_point=partial(make, task))
