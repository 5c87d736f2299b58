"""Times what users call besides training, each at a small size and a large one."""

import importlib
import io
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .. import compare
from ..report.tables import Row
from ..sweep.code import find_script


def milliseconds(function: Callable[[], object], times: int = 1) -> float:
    """The least of three."""
    with redirect_stdout(io.StringIO()):
        return 1000 * min(timeit.repeat(function, number=times, repeat=3)) / times


def train(name: str, **changes: object) -> None:
    script = importlib.import_module("ppo_discrete")
    args = script.Args(total_timesteps=2048, update_epochs=1, eval_episodes=0, run_dir=name, **changes)
    with redirect_stdout(io.StringIO()):
        script.train(args)


def of_one_size(size: int) -> Iterator[tuple[str, float]]:
    """Hidden layers of that width, and a sixteenth as many envs, options, keys or runs."""
    script = importlib.import_module("ppo_discrete")
    count = size // 16
    layers = (size, size)
    flags = [f"--num-envs={count}", "--num-steps=2", f"--total-timesteps={2 * count}", "--eval-episodes=0"]
    command = [sys.executable, str(find_script("ppo_discrete")), *flags, f"--actor-layers={size},{size}"]
    yield (
        "Start, one update and the end",
        milliseconds(partial(subprocess.run, command, capture_output=True, check=True)),
    )

    train("run", actor_layers=layers, critic_layers=layers)
    agent = script.load("run")
    env = gym.make("CartPole-v1")
    yield "`load`", milliseconds(partial(script.load, "run"))
    yield "`predict`", milliseconds(partial(agent.predict, env.reset()[0]), 200)
    steps = sum(script.evaluate(agent, env, 10, 0))
    yield "An evaluation, for each step", milliseconds(partial(script.evaluate, agent, env, 10, 0)) / steps
    yield "A checkpoint of the agent", milliseconds(lambda: script.torch.save(agent.state_dict(), "agent.pt"))

    box = spaces.Box(0, 1, (4,))
    masked = script.Agent(box, spaces.Discrete(count), script.Args())
    yield (
        "`act` with masks",
        milliseconds(partial(masked.act, [box.sample()] * count, [np.ones(count, bool)] * count), 20),
    )
    keyed = spaces.Dict({str(i): box for i in range(count)})
    nested = script.Agent(keyed, spaces.Discrete(2), script.Args())
    yield "`act` on Dicts", milliseconds(partial(nested.act, [keyed.sample()] * count), 20)

    for seed in range(count):
        shutil.copytree("run", f"runs-{size}/{seed}", ignore=shutil.ignore_patterns("source", "*.pt"))
        config = Path(f"runs-{size}/{seed}/config.json")
        config.write_text(config.read_text().replace('"seed": 1,', f'"seed": {seed},'))
    argv = [f"runs-{size}", "--out", "out", "--metric", "charts/episodic_return"]
    yield "`benchmark.compare`", milliseconds(partial(compare.main, argv))


def time_calls() -> Iterator[Row]:
    columns = []
    for size in (64, 1024):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            columns.append(dict(of_one_size(size)))
    for name, small in columns[0].items():
        yield {"Call": name, "Small, ms": small, "Large, ms": columns[1][name]}
