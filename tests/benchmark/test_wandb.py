"""benchmark.compare on runs that the real libraries have sent to a loopback server, which stands in for W&B's."""

import copy
import json
import math
import os
import threading
from contextlib import chdir, contextmanager
from pathlib import Path

import pandas as pd
import pytest
import wandb
from fake_wandb import Server
from helpers import flags, new_python, python, read_json

import ppo_discrete
from benchmark import compare
from benchmark.logs import server as asking

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wandb")]

# As in W&B's guide to SB3. W&B waits ten seconds at the end of each of these runs, so they all go side by side.
PEERS = """
import multiprocessing, sys
import gymnasium as gym, rl_zoo3.train, wandb
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from wandb.integration.sb3 import WandbCallback
import torch._dynamo

def sb3(env_name, seed, rate):
    config = {"policy_type": "MlpPolicy", "total_timesteps": 256, "env_name": env_name}
    run = wandb.init(project="rl", config=config, sync_tensorboard=True, tags=["schedule" if rate else "guide"])
    env = DummyVecEnv([lambda: Monitor(gym.make(env_name, max_episode_steps=40))])
    options = {"learning_rate": lambda left: rate * left} if rate else {}
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=seed, tensorboard_log=f"sb3/{run.id}", **options)
    model.learn(256, callback=WandbCallback())
    run.finish()

def zoo(seed):
    flags = "--algo ppo --env CartPole-v1 -n 512 --eval-freq 256 --eval-episodes 2 --hyperparams n_epochs:1"
    flags += f" --seed {seed} --track --wandb-project-name rl -tags zoo --log-folder logs/{seed}"
    sys.argv = sys.orig_argv = ["train", *flags.split()]
    rl_zoo3.train.train()
    wandb.finish()

jobs = [(sb3, ("CartPole-v1", None, 0))] * 3 + [(sb3, ("Acrobot-v1", seed, 0)) for seed in (1, 2, 3)]
jobs += [(sb3, ("CartPole-v1", seed, rate)) for seed, rate in ((1, 0.01), (2, 0.01), (3, 0.02))]
jobs += [(zoo, (seed,)) for seed in (1, 2, 3)]
processes = [multiprocessing.get_context("fork").Process(target=job, args=given) for job, given in jobs]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
"""


@contextmanager
def serving(folder):
    with Server() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        patch.setenv("WANDB_BASE_URL", server.url)
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_API_KEY", "0" * 40)
        patch.setenv("NETRC", str(folder / "netrc"))
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(folder / "wandb-home"))
        wandb.teardown()  # the SDK keeps its first server
        try:
            yield server
        finally:
            server.failures = {}
            server.is_closing.set()
            wandb.teardown()
            server.shutdown()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder of real runs, and what the server has of them."""
    folder = tmp_path_factory.mktemp("tracked")
    with chdir(folder), serving(folder) as server:
        python("-c", PEERS)
        for seed in range(5):
            train_ours(seed=seed, gamma=0.9 if seed < 3 else 0.5, run_dir=f"ours/{seed}")
    return folder, server.runs


@pytest.fixture
def folder(trained, server):
    server.runs = copy.deepcopy(trained[1])
    return trained[0]


def train_ours(**changes):
    ppo_discrete.main(
        flags(ppo_discrete, log_every=1, track=True, wandb_project_name="rl", wandb_group="ours", **changes)
    )


def table(*argv, columns=("env_id", "label", "seeds", "mean", "train_return", "steps", "measure")):
    assert compare.main([*map(str, argv), "--out", "out"]) == 0
    return pd.read_csv("out/results.csv")[list(columns)].round(3).values.tolist()


def seeds(*argv):
    return table(*argv, columns=["env_id", "label", "seeds"])


@pytest.mark.parametrize("has_parquet", [False, True])
def test_each_library_gives_the_same_table_from_the_server_as_from_the_disk(server, folder, has_parquet, tables_only):
    server.has_parquet = has_parquet
    assert table("wandb:lab/rl", "--wandb-group", "ours") == table(folder / "ours")
    assert table("wandb:lab/rl", "--wandb-tag", "guide", "schedule") == table(folder / "sb3")
    assert table("wandb:lab/rl", "--wandb-tag", "zoo") == table(folder / "runs") == table(folder / "logs")


def test_seeds_are_pooled_and_counted_once_whatever_else_a_config_holds(folder, tables_only):
    assert seeds("wandb:lab/rl", "--wandb-tag", "zoo") == [["CartPole-v1", "SB3 ppo", 3]]
    guide = seeds("wandb:lab/rl", "--wandb-tag", "guide")
    assert guide == [["Acrobot-v1", "SB3 PPO", 3], ["CartPole-v1", "SB3 PPO", 3]]
    assert not Path("out/improvement.csv").exists()
    everything = seeds(folder, "wandb:lab/rl")
    assert everything == seeds("wandb:lab/rl") and sum(count for *_, count in everything) == 17


def test_runs_that_differ_in_a_function_are_apart(server, folder):
    assert sorted(count for *_, count in seeds("wandb:lab/rl", "--wandb-tag", "schedule")) == [1, 2]
    for run in server.runs.values():  # now nothing shows what the functions gave
        run.lines = [line.replace("train/learning_rate", "x") for line in [*run.lines, run.lines[-1]]]
    assert [count for *_, count in seeds("wandb:lab/rl", "--wandb-tag", "schedule")] == [1, 1, 1]


def test_runs_of_no_known_env_are_not_ranked_and_what_the_user_says_holds(server, folder, capsys):
    for run in server.runs.values():
        run.config.pop("env_name", None)
    guide = ["wandb:lab/rl", "--wandb-tag", "guide"]
    found = seeds(*guide)
    assert len(found) == 6 and all(env_id == "unknown" and len(label) <= 100 for env_id, label, _ in found)
    assert not Path("out/improvement.csv").exists() and "not ranked" in capsys.readouterr().out
    said = ["--env-id", "Mine-v0", "--group", "wandb:lab/rl", "all", "--label", "all", "mine"]
    assert seeds(*guide, *said) == [["Mine-v0", "mine", 6]]


def test_a_history_is_fetched_once_and_again_when_its_run_has_grown(server, tables_only):
    server.has_parquet = True
    train_ours()
    assert table("wandb:lab/rl", columns=["steps"]) == [[128]]
    server.asked.clear()
    assert table("wandb:lab/rl", columns=["steps"]) == [[128]] and "RunParquetHistory" not in server.asked
    ppo_discrete.main(["--resume", "run", "--total-timesteps", "512"])
    assert compare.read_runs("wandb:lab/rl", metric="charts/episodes")["score"].item() > 10
    assert table("wandb:lab/rl") == table("run")


def test_rows_that_were_logged_twice_count_once_and_unfinished_runs_are_named(server, folder, capsys):
    first, second, third, *_ = (run for run in server.runs.values() if run.group == "ours")
    killed = [row | {"charts/episodic_return_100": -1} for row in first.rows[:3]]
    first.lines = [json.dumps(row | {"_step": i}) for i, row in enumerate(killed + first.rows[1:])]
    first.summary = "{}"
    second.state, third.state = "crashed", "running"
    assert table("wandb:lab/rl", "--wandb-config", "gamma=0.9") == table(folder / "ours/0")
    said = capsys.readouterr()
    assert "is crashed" in said.out and "is running" in said.out and "3/3" in said.err


def test_cleanrls_runs_are_scored_on_their_whole_history_and_one_that_diverged_is_named(server, capsys):
    for seed, last in {1: 12_000, 2: 12_000, 3: -math.inf}.items():
        rows = [{"global_step": t, "charts/episodic_return": t} for t in range(1, 12_000)]
        rows.append({"global_step": 12_000, "charts/episodic_return": last})
        server.add({"exp_name": "ppo", "gym_id": "A-v0", "seed": seed}, rows)
    assert table("wandb:lab/rl", columns=["label", "seeds", "mean"]) == [["CleanRL ppo", 2, 11950.5]]
    assert "r2 has no final training return, or one that is NaN" in capsys.readouterr().out
    assert "RunSampledHistory" not in server.asked


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ({}, "no project lab/absent"),
        ({"Runs": 400}, "failed to answer"),
        ({"Runs": 503}, "HTTP 503"),
        ({"HistoryPage": 429}, "HTTP 429"),
        ({"RunParquetHistory": "silence"}, "does not answer"),
    ],
)
def test_every_wait_ends_in_one_line_that_names_the_cause(server, failures, message, monkeypatch, capsys):
    monkeypatch.setattr(asking, "PATIENCE", 1)
    server.add({"seed": 1}, [{"global_step": 1}])
    server.failures = failures
    assert compare.main([f"wandb:lab/{'rl' if failures else 'absent'}", "--out", "out"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out").exists()


def test_the_command_ends_without_a_key_and_while_the_sdk_is_still_retrying(server, monkeypatch):
    server.add({"seed": 1}, [{"global_step": 1}])
    server.failures = {"HistoryPage": 429}
    program = "from benchmark import compare; from benchmark.logs import server; server.PATIENCE = 1\n"
    program += "raise SystemExit(compare.main(['wandb:lab/rl', '--out', 'out']))"
    for message in ("HTTP 429", "wandb login"):
        with open(os.devnull) as nothing:
            said = new_python("-c", program, check=False, stdin=nothing, timeout=90)
        (line,) = said.stderr.splitlines()
        assert said.returncode == 2 and message in line
        monkeypatch.delenv("WANDB_API_KEY", raising=False)


def grids(server):
    (spec,) = server.views
    assert any("ci_low" in block.get("content", "") for block in spec["blocks"])
    return [block["metadata"] for block in spec["blocks"] if block["type"] == "panel-grid"]


def panels(grid):
    return [x["config"] for x in grid["panelBankSectionConfig"]["panels"]]


def test_a_report_has_the_table_and_for_each_env_the_curves_of_each_setting(server, folder, capsys):
    table("wandb:lab/rl", "--wandb-group", "ours", "--wandb-report", "lab/rl")
    said = capsys.readouterr().out
    assert "/lab/rl/reports/" in said and said.strip().endswith("view7")
    returns, losses = grids(server)
    assert [x["name"] for x in returns["runSets"]] == ["ppo_discrete gamma=0.5", "ppo_discrete gamma=0.9"]
    ids = [read_json(folder / f"ours/{seed}/config.json")["run_id"] for seed in range(5)]
    assert [x in json.dumps(returns["runSets"][0]) for x in ids] == [False] * 3 + [True] * 2
    assert [(x["xAxis"], *x["metrics"], x["groupArea"]) for x in panels(returns)] == [
        ("global_step", "charts/episodic_return", "minmax"),
        ("charts/train_seconds", "charts/episodic_return", "minmax"),
        ("global_step", "eval/return", "minmax"),
    ]
    assert all(x["metrics"][0].startswith("losses/") for x in panels(losses))


def test_a_report_on_a_sweeps_folders_has_their_real_ids(server, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen1")
    monkeypatch.setenv("WANDB_PROJECT", "rl")
    train_ours()
    table("run", "--wandb-report", "lab/rl")
    assert list(server.runs) == ["chosen1"] and "chosen1" in json.dumps(grids(server)[0]["runSets"])


def test_cleanrls_final_episodes_are_scored_and_not_drawn_by_step(server):
    rows = [{"global_step": t, "charts/episodic_return": 1} for t in (500, 1000)]
    rows += [{"global_step": i, "eval/episodic_return": i} for i in range(10)]
    server.add({"exp_name": "ppo", "env_id": "A-v0", "seed": 1}, rows)
    assert table("wandb:lab/rl", "--wandb-report", "lab/rl", columns=["mean"]) == [[4.5]]
    assert "eval/episodic_return" not in json.dumps(panels(grids(server)[0]))
