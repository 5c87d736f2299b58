"""Runs Stable-Baselines3, or SBX, on our flags, given as --name=value, and keeps its defaults for the rest.

It evaluates as our scripts do, on the same seed, and writes a run directory like theirs.
"""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
import torch

from benchmark.speed.runner import evaluation_seed, read_flags, write_run

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


class Pixels(gym.Env):
    """Frames of Atari's size that cost nothing to make, so that the CNN is what is measured."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def __init__(self) -> None:
        self.frames = np.zeros((4, 84, 84), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return self.frames, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.frames, float(action == 0), False, False, {}


gym.register("Pixels-v0", lambda **kwargs: Pixels(), max_episode_steps=200)


def make_sb3(settings: dict) -> "BaseAlgorithm":
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    names = {"num_steps": "n_steps", "update_epochs": "n_epochs", "norm_adv": "normalize_advantage"}
    names |= {name: name for name in ("seed", "device", "learning_rate", "gamma", "gae_lambda", "ent_coef")}
    options = {theirs: settings[ours] for ours, theirs in names.items() if ours in settings}
    if "num_minibatches" in settings:
        options["batch_size"] = settings["num_envs"] * settings["num_steps"] // settings["num_minibatches"]
    envs = make_vec_env(lambda: gym.make(settings["env_id"]), settings.get("num_envs", 1), settings["seed"])
    policy = "CnnPolicy" if len(envs.observation_space.shape or ()) == 3 else "MlpPolicy"
    if settings.get("norm_obs", True):
        envs = VecNormalize(envs, norm_obs=isinstance(envs.observation_space, gym.spaces.Box))  # it takes no other
    if settings["algorithm"] == "pg_a2c":  # given our rate, it gets our optimiser too
        return sb3.A2C(policy, envs, use_rms_prop="learning_rate" not in settings, **options)
    if settings["algorithm"] == "trpo":
        from sb3_contrib import TRPO

        return TRPO(policy, envs, **options)
    if settings.get("library") == "sbx":
        import sbx

        return sbx.PPO(policy, envs, **options)
    if "memory_size" in settings:
        from sb3_contrib import RecurrentPPO

        shape = {"lstm_hidden_size": settings["memory_size"], "net_arch": settings["actor_layers"]}
        one_lstm = {"shared_lstm": True, "enable_critic_lstm": False}
        return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=shape | one_lstm, **options)
    return sb3.PPO(policy, envs, **options)


def make_tuned(settings: dict) -> "BaseAlgorithm":
    """PPO as the Zoo's train.py makes it."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from benchmark.speed.zoo import tuned

    zoo = tuned(settings["env_id"])
    envs = make_vec_env(lambda: gym.make(settings["env_id"]), zoo.num_envs, settings["seed"])
    if zoo.normalise:
        envs = VecNormalize(envs, gamma=zoo.options.get("gamma", 0.99))
    return sb3.PPO("MlpPolicy", envs, seed=settings["seed"], device=settings["device"], **zoo.options)


def evaluate(model: "BaseAlgorithm", settings: dict) -> float:
    env = gym.make(settings["env_id"])
    normaliser = model.get_vec_normalize_env()
    total = 0.0
    for episode in range(settings["eval_episodes"]):
        obs, _ = env.reset(seed=None if episode else evaluation_seed(settings["seed"]))
        over = False
        while not over:
            action, _ = model.predict(normaliser.normalize_obs(obs) if normaliser else obs, deterministic=True)
            obs, reward, terminated, truncated, _ = env.step(action if action.ndim else action.item())
            total = total + float(reward)
            over = terminated or truncated
    return total / settings["eval_episodes"]


def stable_baselines(settings: dict) -> dict:
    torch.distributions.Distribution.set_default_validate_args(settings.get("validate", True))  # changes no number
    model = make_tuned(settings) if settings.get("zoo") else make_sb3(settings)
    episodes: list[tuple] = []

    warm_up = 2 * model.n_envs * model.n_steps if settings.get("library") == "sbx" else 0  # type: ignore[attr-defined]
    start = [0, time.perf_counter()]

    def note(names: dict, _: dict) -> bool:
        if warm_up and model.num_timesteps == warm_up + model.n_envs:  # JAX compiles in its first two updates
            start[:] = model.num_timesteps, time.perf_counter()
        ended = [info["episode"] for info in names["infos"] if "episode" in info]
        episodes.extend((model.num_timesteps, episode["r"], episode["l"]) for episode in ended)
        return True

    model.learn(settings["total_timesteps"] + warm_up, note)
    summary = {"global_step": model.num_timesteps - start[0], "train_seconds": time.perf_counter() - start[1]}
    path = Path(settings["run_dir"], "episodes.csv")
    np.savetxt(path, episodes, "%.10g", ",", header="global_step,return,length", comments="")
    if settings["eval_episodes"]:
        summary["eval_return"] = evaluate(model, settings)
    return summary | {"train_return": np.mean([total for _, total, _ in episodes[-100:]]) if episodes else None}


def main(argv: list[str]) -> None:
    settings = read_flags(argv)
    settings["env_id"] = settings["env_id"].rpartition(":")[2]  # the module that it names is this one
    write_run(Path(settings["run_dir"]), settings, stable_baselines)


if __name__ == "__main__":
    main(sys.argv[1:])
