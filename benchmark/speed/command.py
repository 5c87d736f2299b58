"""Measure our speed beside Stable-Baselines3's and RSL-RL's, in turns, on one thread each, on an idle machine."""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..publish import time_to_return_rows
from ..report.tables import Row, as_markdown
from ..sweep.code import find_script
from ..sweep.jobs import ONE_THREAD


class Work(NamedTuple):
    script: str
    steps: int
    settings: dict  # for every side; each keeps its own defaults for the rest
    sides: dict[str, dict]  # what each adds. Ratios are to the first


def batches(envs: int, steps: int, minibatches: int, epochs: int) -> dict:
    return {"num_envs": envs, "num_steps": steps, "num_minibatches": minibatches, "update_epochs": epochs}


EQUAL = {"learning_rate": 3e-4, "anneal_lr": False, "gamma": 0.99, "gae_lambda": 0.95, "ent_coef": 0.0}
A2C: dict = EQUAL | {"critic_norm": False, "critic_layers": [64, 64]}
PPO = A2C | {"recompute_advantages": False, "target_kl": None}
CARTPOLE = {"env_id": "CartPole-v1", "norm_obs": False, "norm_reward": False}
CHEETAH = {"env_id": "HalfCheetah-v5"}
PIXELS = CARTPOLE | {"env_id": f"{__package__}.peers:Pixels-v0", "actor_layers": [], "critic_layers": []}
LSTM = CARTPOLE | {"actor_layers": [64], "critic_layers": [64], "memory_size": 64, "sequence_length": 64}
PAIR: dict[str, dict] = {"sb3": {}, "ours": {}}
TRIO = PAIR | {"compiled": {"compile": True}}
POOLS: dict = {"in one process": {}, "with workers": {"async_envs": True}}
ROBOT = {"env_id": f"{__package__}.robots:Drift", "num_envs": 4096, "num_steps": 24}
ROBOT |= {"actor_layers": [128, 128], "critic_layers": [128, 128]}
KINDS: dict = {"separate": {}, "native": {"native_envs": True}}
WORKS = {
    "ppo-cartpole": Work("ppo_discrete", 40_960, PPO | CARTPOLE | batches(4, 128, 4, 4), TRIO),
    "ppo-cheetah": Work("ppo_continuous", 16_384, PPO | CHEETAH | batches(1, 2048, 32, 10), TRIO),
    "a2c-cartpole": Work("pg_a2c", 40_960, A2C | CARTPOLE | {"num_envs": 8, "num_steps": 5, "norm_adv": False}, PAIR),
    "defaults": Work("ppo_continuous", 16_384, CHEETAH, PAIR),
    "defaults-hopper": Work("ppo_continuous", 16_384, {"env_id": "Hopper-v5"}, PAIR),
    "ppo-pixels": Work("ppo_discrete", 4096, PPO | PIXELS | batches(8, 128, 4, 4), PAIR),
    "recurrent": Work("examples.ppo_recurrent", 8192, PPO | LSTM | batches(8, 64, 4, 10), PAIR),
    "workers": Work("ppo_continuous", 32_768, {"env_id": "Humanoid-v5"}, POOLS),
    "robot": Work("examples.ppo_robot", 491_520, ROBOT, {"rsl-rl": {}, "ours": {}}),
    "native": Work("ppo_discrete", 262_144, CARTPOLE | batches(1024, 32, 1, 1), KINDS),
}


def command(side: str, script: str, settings: dict) -> list[str]:
    peers = {"sb3": ["-m", f"{__package__}.peers", f"--algorithm={script}"], "rsl-rl": ["-m", f"{__package__}.robots"]}
    program = peers.get(side) or [str(find_script(script))]
    return [sys.executable, *program, *(f"--{name}={value}" for name, value in settings.items())]


def measure(side: str, script: str, settings: dict) -> dict[str, float]:
    imports = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]  # for an example
    env = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(imports)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        argv = command(side, script, {"eval_every": 0, "eval_episodes": 0, "run_dir": folder} | settings)
        with subprocess.Popen(argv, stdout=log, stderr=log, env=env) as run:
            _, status, usage = os.wait4(run.pid, 0)
        log.seek(0)
        if "training is eager" in (said := log.read()) or status:
            raise ValueError(f"{side} failed on {settings['env_id']}:\n{said[-2000:]}")
        summary = json.loads(Path(folder, "summary.json").read_text())
    speed, peak = summary["global_step"] / summary["train_seconds"], usage.ru_maxrss
    peak_mib = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return {"steps/s": speed, "compile s": summary.get("compile_seconds", 0), "peak MiB": peak_mib}


def spread(values: pd.Series) -> str:
    """The median, then the least and the greatest."""
    digits = 2 if values.name == "ratio" else 0
    median, low, high = (f"{x:,.{digits}f}" for x in values.agg(["median", "min", "max"]))
    return median if low == high else f"{median} ({low} to {high})"


def in_turns(work: Work, args: argparse.Namespace) -> list[Row]:
    budget, rows = 2048 * max(1, round(work.steps * args.scale / 2048)), []
    sides = {side: own for side, own in work.sides.items() if args.compile or side != "compiled"}
    for seed in range(1, args.pairs + 1):
        settings = work.settings | {"total_timesteps": budget, "device": args.device, "seed": seed}
        turn = [{"side": side, **measure(side, work.script, settings | own)} for side, own in sides.items()]
        rows += [row | {"ratio": row["steps/s"] / turn[0]["steps/s"]} for row in turn]  # type: ignore[operator]
    return pd.DataFrame(rows).groupby("side", sort=False).agg(spread).reset_index().to_dict("records")


def main(argv: list[str]) -> int:
    parser, parts = argparse.ArgumentParser("benchmark.speed", description=__doc__), [*WORKS, "time-to-return"]
    usual = [name for name in WORKS if name != "robot"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=usual, help="default: all but robot and the last")
    parser.add_argument("--pairs", type=int, default=3, help="turns of each side, each on its own seed (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of every run")
    parser.add_argument("--device", default="cpu", help="for both sides")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out the --compile rows")
    args = parser.parse_args(argv)
    if args.pairs < 1 or not 0 < args.scale < math.inf:
        parser.error("--pairs and --scale must be above 0.")
    if not importlib.util.find_spec("sb3_contrib") and set(args.parts) - {
        "workers",
        "native",
        "robot",
        "time-to-return",
    }:
        parser.error("the comparison needs Stable-Baselines3: pip install stable-baselines3 sb3-contrib")
    if "robot" in args.parts and not importlib.util.find_spec("rsl_rl"):
        parser.error("the robot part needs RSL-RL: pip install rsl-rl-lib")
    try:
        for name in args.parts:
            rows = in_turns(WORKS[name], args) if name in WORKS else list(time_to_return_rows())
            print(f"## {name}\n\n{as_markdown(rows)}", flush=True)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    return 0
