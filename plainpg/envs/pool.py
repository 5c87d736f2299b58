"""EnvPool's envs, with the run's seeds and true scores."""

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from ..errors import require

TRUE_SCORE = "true_score"  # in the last info of a whole episode
NO_LIMIT = 2**31 - 1


def registered_id(task: str) -> str:
    """A Gymnasium id has room for one slash."""
    return f"envpool/{task.replace('/', '.')}"


def is_pool(env: object) -> bool:
    return any(kind.__name__ == "EnvPoolMixin" for kind in type(env).__mro__)


class Pool(VectorEnv):
    """A pool takes its seed only as it is made, so a reset to a seed makes it again."""

    def __init__(self, pool: VectorEnv, name: str = "EnvPool") -> None:
        self.pool, self.config = pool, dict(pool.config)  # type: ignore[attr-defined]
        is_plain = self.config["batch_size"] == pool.num_envs and self.config["max_num_players"] == 1
        require(is_plain, "EnvPool must step all its envs at once, with one player each. Leave out `batch_size`.")
        self.num_envs, self.metadata = pool.num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.spec = EnvSpec(name)
        steps = self.config["max_episode_steps"]
        self.limit: int | None = None if steps >= NO_LIMIT else steps  # not in the spec, which make_vec replaces
        if "env_seed" in self.config:  # a seed for each env would outrank the run's
            self.config["env_seed"] = []
        self.has_lives = self.config.get("episodic_life", False)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None or self.has_lives:  # its own reset would go on with a game in which a life was lost
            self.config["seed"] = self.config["seed"] + self.num_envs if seed is None else seed
            self.pool.close()
            self.pool = type(self.pool)(type(self.pool.spec)(tuple(self.config.values())))  # type: ignore[call-arg, misc, arg-type]
        self.scores, self.resetting = np.zeros((2, self.num_envs)), np.zeros(self.num_envs, bool)
        return self.pool.reset()[0], {}

    def step(self, actions: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, infos = self.pool.step(actions)
        self.scores += infos["reward"] if self.config.get("reward_clip") else reward, ~self.resetting
        self.resetting = terminated | truncated
        over = self.resetting & ((infos["terminated"] > 0) | truncated) if self.has_lives else self.resetting
        if over.any():
            infos[TRUE_SCORE] = dict(zip("rl", np.where(over, self.scores, np.nan), strict=True))
            self.scores[:, over] = 0
        return obs, reward, terminated, truncated, infos

    def close_extras(self, **options: object) -> None:
        self.pool.close()
