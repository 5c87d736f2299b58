"""What is measured, and how one run of it is. It needs only what training needs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..sweep.code import find_script
from ..sweep.jobs import ONE_THREAD
from . import launcher

ONE_JAX_THREAD = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}


class Work(NamedTuple):
    script: str
    steps: int
    settings: dict  # for every side; each keeps its own defaults for the rest
    sides: dict[str, dict]  # what each adds. Ratios are to the first


def batches(envs: int, steps: int, minibatches: int, epochs: int) -> dict:
    return {"num_envs": envs, "num_steps": steps, "num_minibatches": minibatches, "update_epochs": epochs}


EQUAL = {"learning_rate": 3e-4, "anneal_lr": False, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.0}
A2C: dict = EQUAL | {"critic_norm": False, "critic_layers": [64, 64]}
PPO = A2C | {"recompute_advantages": False, "target_kl": None, "min_adv_std": 0}
CARTPOLE = {"env_id": "CartPole-v1", "norm_obs": False, "norm_reward": False}
CHEETAH = {"env_id": "HalfCheetah-v5"}
ADAM = {"optimizer": "adam"}
PIXELS = CARTPOLE | {"env_id": f"{__package__}.peers:Pixels-v0", "actor_layers": [], "critic_layers": []}
LSTM = CARTPOLE | {"actor_layers": [64], "critic_layers": [64], "memory_size": 64, "sequence_length": 64}
PAIR: dict[str, dict] = {"sb3": {}, "ours": {}}
ALL = {"sb3": {}, "sbx": {}, "ours": {}, "compiled": {"compile": True}}
POOLS: dict = {"in one process": {}, "with workers": {"async_envs": True}}
ROBOT = {"env_id": f"{__package__}.robots:Drift", "num_envs": 4096, "num_steps": 24}
ROBOT |= {"actor_layers": [128, 128], "critic_layers": [128, 128], "critic_norm": False}
POOLED = {"env_id": "plainpg.envpool:envpool/HalfCheetah-v5", "native_envs": True}
KINDS: dict = {"separate": {}, "native": {"native_envs": True}}
WORKS = {
    "ppo-cartpole": Work("ppo_discrete", 40_960, PPO | CARTPOLE | batches(4, 128, 4, 4), ALL),  # CleanRL's two shapes
    "ppo-cheetah": Work("ppo_continuous", 16_384, PPO | ADAM | CHEETAH | batches(1, 2048, 32, 10), ALL),
    "wide-cartpole": Work("ppo_discrete", 49_152, PPO | CARTPOLE | batches(16, 128, 8, 10), ALL),  # and ours
    "wide-cheetah": Work("ppo_continuous", 40_960, PPO | ADAM | CHEETAH | batches(16, 128, 8, 10), ALL),
    "reinforce": Work("pg_reinforce", 40_960, {"env_id": "CartPole-v1"}, {"ours": {}}),
    "a2c-cartpole": Work("pg_a2c", 40_960, A2C | CARTPOLE | {"num_envs": 8, "num_steps": 5, "norm_adv": False}, PAIR),
    "defaults": Work("ppo_continuous", 16_384, CHEETAH, PAIR | {"compiled": {"compile": True}}),
    "defaults-hopper": Work("ppo_continuous", 16_384, {"env_id": "Hopper-v5"}, PAIR),
    "ppo-pixels": Work("ppo_discrete", 4096, PPO | PIXELS | batches(8, 128, 4, 4), PAIR),
    "recurrent": Work("examples.ppo_recurrent", 8192, PPO | ADAM | LSTM | batches(8, 64, 4, 10), PAIR),
    "workers": Work("ppo_continuous", 32_768, {"env_id": "Humanoid-v5"}, POOLS),
    "robot": Work("examples.ppo_robot", 491_520, ROBOT, {"rsl-rl": {}, "ours": {}}),
    "envpool": Work("ppo_continuous", 65_536, CHEETAH, {"separate": {}, "envpool": POOLED}),
    "native": Work("ppo_discrete", 262_144, CARTPOLE | batches(1024, 32, 1, 1), KINDS),
}


def command(side: str, script: str, settings: dict) -> list[str]:
    peers = {x: ["-m", f"{__package__}.peers", f"--algorithm={script}", f"--library={x}"] for x in ("sb3", "sbx")}
    peers["rsl-rl"] = ["-m", f"{__package__}.robots"]
    program = peers.get(side) or [str(find_script(script))]
    return [sys.executable, *program, *(f"--{name}={value}" for name, value in settings.items())]


def measure(side: str, script: str, settings: dict, most_seconds: int = 0) -> dict[str, float]:
    imports = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]  # for an example
    env = os.environ | ONE_THREAD | ONE_JAX_THREAD | {"PYTHONPATH": os.pathsep.join(imports)}

    def pin() -> None:
        if side == "sbx" and hasattr(os, "sched_setaffinity"):  # JAX starts threads whatever it is told
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    with tempfile.TemporaryDirectory() as folder:
        argv = command(side, script, {"eval_every": 0, "eval_episodes": 0, "run_dir": folder} | settings)
        argv = [sys.executable, launcher.__file__, str(most_seconds), *argv]
        run = subprocess.run(argv, capture_output=True, text=True, env=env, preexec_fn=pin, check=False)
        if "training is eager" in run.stderr or run.returncode:
            raise ValueError(f"{side} failed on {settings['env_id']}:\n{run.stderr[-2000:]}")
        summary = json.loads(Path(folder, "summary.json").read_text())
    speed = summary["global_step"] / summary["train_seconds"]
    return {"steps/s": speed, "compile s": summary.get("compile_seconds", 0), "peak MiB": float(run.stdout)}
