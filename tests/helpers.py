import copy
import csv
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from subprocess import PIPE
from tempfile import NamedTemporaryFile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import Count

from plainpg import Stop

ROOT = Path(__file__).parent.parent
NAMES = ["pg_reinforce", "pg_a2c", "ppo_discrete", "ppo_continuous"]
RAW = {"norm_obs": False, "norm_reward": False, "norm_adv": False}
# A lone state is standardised to 0, where ReLUs pass no gradient: that critic would learn by its last bias alone.
ONE_STATE = {"critic_norm": False}
SMALL = {
    "total_timesteps": 128,
    "num_envs": 2,
    "num_steps": 16,
    "num_minibatches": 2,
    "update_epochs": 2,
    "actor_layers": (16,),
    "critic_layers": (16,),
    "eval_episodes": 2,
    "run_dir": "run",
}


every_script = pytest.mark.parametrize("script", NAMES, indirect=True)
# For what the package does otherwise for whole episodes.
with_reinforce = pytest.mark.parametrize("script", ["ppo_discrete", "pg_reinforce"], indirect=True)


def settings(script, **changes):
    """A small run's settings, without those that this script's algorithm has no use for."""
    if script.__name__ == "ppo_continuous":
        changes = {"env_id": "Pendulum-v1", "max_episode_steps": 25} | changes
    optional = {"num_steps", "num_minibatches", "update_epochs", "gae_lambda", "init_log_std", "target_kl"}
    unused = optional - {f.name for f in fields(script.Args)}
    return {name: value for name, value in (SMALL | changes).items() if name not in unused}


def small(script, **changes):
    return script.Args(**settings(script, **changes))


def flags(script, **changes):
    return [f"--{name}={value}" for name, value in settings(script, **changes).items()]


def actions_for(script):
    return spaces.Box(-1, 1, (1,)) if script.__name__ == "ppo_continuous" else spaces.Discrete(2)


def count(script, n=3, **options):
    return partial(Count, n, actions_for(script), **options)


def make_agent(script, action_space=None, **changes):
    return script.Agent(
        spaces.Box(-np.inf, np.inf, (1,)), action_space or actions_for(script), small(script, **changes)
    )


def spy_on_batches(agent):
    """The list fills with each batch that the agent takes a gradient step on."""
    batches, step = [], agent.gradient_step
    agent.gradient_step = lambda batch: (batches.append(batch), step(batch))[1]
    return batches


def open_envs(script, agent, env_fn, cleanup):
    """The envs that `train` would give this agent, reset."""
    seed = agent.args.seed
    cleanup.enter_context(script.own_streams(seed, agent.device))
    envs = cleanup.enter_context(closing(script.make_envs(env_fn, copy.deepcopy(agent.args))))
    envs.reset([script.derive_seed(seed, f"env {i}") for i in range(envs.num_envs)])
    return envs


def parse(script, argv):
    """The Args that a command line gives to `train`."""
    parsed = []
    script.main(argv, train=parsed.append)
    return parsed[0]


def stop_at(step):
    return lambda agent, row: agent.global_step >= step and signal.raise_signal(signal.SIGTERM)


def reaches(script, args, least):
    """Whether the mean return of the last 100 training episodes passes that, at which the run stops."""

    def stop_there(agent, row):
        if row["charts/episodes"] >= 100 and row["charts/episodic_return_100"] > least:
            raise Stop

    return script.train(args, on_iteration=stop_there).global_step < args.total_steps


@cache
def fork_server():
    return subprocess.Popen([sys.executable, ROOT / "tests/forks.py"], stdin=PIPE, stdout=PIPE, text=True)


def python(*argv, env=None, check=True, timeout=400):
    """Run a program in a process of its own, which has torch imported already."""
    argv = [str(word) for word in argv]
    server = fork_server()
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        surroundings = {
            "folder": os.getcwd(),
            "environment": os.environ | (env or {}),
            "outputs": [stdout.name, stderr.name],
            "timeout": timeout,
        }
        print(json.dumps([argv, surroundings]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        result = subprocess.CompletedProcess(argv, status, stdout.read(), stderr.read())
    assert status != -signal.SIGALRM, "it ran out of time"
    assert not check or status == 0, result.stdout + result.stderr
    return result


def new_python(*argv, env=None, check=True, **options):
    """For where Python's own start matters: its path, imports, hash seed or streams, or what torch reads then."""
    command = [sys.executable, *map(str, argv)]
    options = {"capture_output": True, "text": True, "start_new_session": True, "timeout": 400} | options
    result = subprocess.run(command, env=os.environ | (env or {}), **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def wandb_records(folder):
    """The records of an offline run, by their type."""
    (path,) = Path(folder).glob("*.wandb")
    records = defaultdict(list)
    for line in python("-m", "wandb", "leet", "inspect", "--json", path).stdout.splitlines():
        record = json.loads(line)
        records[record["type"]].append(record.get(record["type"]))
    return records


def episodes(run="run"):
    with open(Path(run, "episodes.csv"), encoding="utf-8-sig") as file:
        return [(int(r["global_step"]), float(r["return"]), int(r["length"])) for r in csv.DictReader(file)]


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text("utf-8-sig").splitlines()]


def scores(run="run"):
    """The set of the training episodes' returns and lengths, and the final evaluation return."""
    return {row[1:] for row in episodes(run)}, read_json(f"{run}/summary.json")["eval_return"]


def warnings(run="run"):
    return read_json(f"{run}/summary.json")["warnings"]


def import_copy(name, text):
    """Import an edited script from the working directory."""
    path = Path(f"{name}.py").resolve()
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def without_package(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "plainpg", None)
        return import_copy(f"lone_{script.__name__}", Path(script.__file__).read_text())


def edited(script, old, new):
    source = Path(script.__file__).read_text()
    assert old in source, old
    return source.replace(old, new)


def read_json(path):
    return json.loads(Path(path).read_text())


def checkpoint(run="run"):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


def reading(run="run"):
    return checkpoint(run)["extras"]["display"]["reading"]


def model_state(run="run"):
    return checkpoint(run)["agent"]["model"]["<state>"]


def weights(run="run"):
    return {name: x.tolist() for name, x in model_state(run).items()}


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
