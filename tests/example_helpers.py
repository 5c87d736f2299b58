"""Tiny runs of the examples."""

from pathlib import Path

import numpy as np
from helpers import small

import ppo_discrete

NARROW = {"actor_layers": (16,), "critic_layers": (16,)}  # where nothing need be learnt


def script_of(example):
    return next(x for x in vars(example).values() if hasattr(x, "ALGORITHM"))


def agent_fn_of(example):
    return getattr(example, "agent_fn", example.Agent)


def tiny(example, **changes):
    name = example.__name__.removeprefix("examples.").removeprefix("ppo_")
    own = {
        "lagrangian": {"env_id": "toy_envs:Priced-v0", "cost_limit": 2},
        "mixed_actions": {"env_id": "Pendulum-v1", "env_wrappers": ("examples.ppo_mixed_actions:Signed",)},
        "privileged": {
            "env_id": "Pendulum-v1",
            "env_wrappers": ("examples.ppo_privileged:Noisy(0.1)",),
            "actor_keys": ("sensors",),
        },
        "warm_start": {"demos": "demos.npz", "clone_steps": 5, "warmup_updates": 1},
        "level_replay": {"num_levels": 5},
        "bounded": {"env_id": "Pendulum-v1", "max_episode_steps": 20},
        "atari": {"env_id": "ALE/Pong-v5"},
        "robot": {"env_id": "toy_simulators:Mjlab", "actor_layers": (8,), "critic_layers": (8,)},
        "mappo": {"env_id": "toy_game"},
        "ppg": {"phase_updates": 2, "aux_epochs": 2, "aux_batch_size": 32},
        "symmetry": {"env_id": "Pendulum-v1", "max_episode_steps": 20, "mirror_coef": 1.0},
        "distill": {"teacher": "teacher"},
        "grpo": {"group_size": 2},
        "multi_agent": {"env_id": "toy_game"},
    }.get(name, {})
    if name == "warm_start" and "demos" not in changes:
        np.savez("demos.npz", observations=np.eye(4) / 10, actions=[0, 1, 1, 0])
    if name == "distill" and "teacher" not in changes and not Path("teacher").exists():
        ppo_discrete.train(small(ppo_discrete, run_dir="teacher", eval_episodes=0))
    sizes = {"total_timesteps": 96, "num_envs": 2, "num_steps": 16, "update_epochs": 2, "num_minibatches": 2}
    sizes = {key: x for key, x in sizes.items() if hasattr(example.Args, key)}
    return {"env_id": "CartPole-v1", "eval_episodes": 2, "run_dir": "run"} | sizes | own | changes


def train(example, env_fn=None, agent_fn=None, on_iteration=None, **changes):
    wrappers = {"env_wrappers": ()} if env_fn else {}
    args, env_fn = example.Args(**tiny(example, **wrappers | changes)), env_fn or getattr(example, "env_fn", None)
    return script_of(example).train(args, env_fn, agent_fn=agent_fn or agent_fn_of(example), on_iteration=on_iteration)
