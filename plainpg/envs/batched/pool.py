"""EnvPool's envs, with the run's seeds and true scores."""

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from ...errors import require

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
        self.pool = pool
        self.config = dict(pool.config)  # type: ignore[attr-defined]
        is_plain = self.config["batch_size"] == pool.num_envs and self.config["max_num_players"] == 1
        require(is_plain, "EnvPool must step all its envs at once, with one player each. Leave out `batch_size`.")
        self.num_envs = pool.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.spec = EnvSpec(name)
        steps = self.config["max_episode_steps"]
        self.limit: int | None = None if steps >= NO_LIMIT else steps  # not in the spec, which make_vec replaces
        if "env_seed" in self.config:  # a seed for each env would outrank the run's
            self.config["env_seed"] = []
        self.has_lives = self.config.get("episodic_life", False)
        self.returns = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs)
        self.resetting = np.zeros(self.num_envs, bool)  # whose next step is only a reset

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.make_again(seed)
        elif self.has_lives:  # its own reset would go on with a game in which a life was lost
            self.make_again(self.config["seed"] + self.num_envs)
        self.returns.fill(0)
        self.lengths.fill(0)
        self.resetting.fill(False)
        return self.pool.reset()[0], {}

    def make_again(self, seed: int) -> None:
        self.config["seed"] = seed
        self.pool.close()
        spec = type(self.pool.spec)(tuple(self.config.values()))  # type: ignore[call-arg, misc, arg-type]
        self.pool = type(self.pool)(spec)  # type: ignore[call-arg]

    def step(self, actions: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, infos = self.pool.step(actions)
        self.returns += infos["reward"] if self.config.get("reward_clip") else reward
        self.lengths += ~self.resetting
        self.resetting = terminated | truncated
        over = self.resetting
        if self.has_lives:
            over = over & ((infos["terminated"] > 0) | truncated)
        if over.any():
            infos[TRUE_SCORE] = {"r": np.where(over, self.returns, np.nan), "l": np.where(over, self.lengths, np.nan)}
            self.returns[over] = 0
            self.lengths[over] = 0
        return obs, reward, terminated, truncated, infos

    def close_extras(self, **options: object) -> None:
        self.pool.close()
