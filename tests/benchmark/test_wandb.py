"""benchmark.compare on runs in Weights & Biases, which a loopback server stands in for."""

import json
import os
import threading
from pathlib import Path

import pandas as pd
import pytest
from fake_wandb import Server
from helpers import flags, metrics, python, read_json

import ppo_discrete
from benchmark import compare

pytestmark = pytest.mark.slow


@pytest.fixture
def server(monkeypatch, tmp_path):
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server
        server.shutdown()


def run(*argv, out="out", check=True):
    """In a process of its own, because the SDK keeps its first server."""
    return python("-m", "benchmark.compare", *argv, "--out", out, check=check, stdin=open(os.devnull))


def add_ours(server):
    for seed in range(5):
        ppo_discrete.main(
            flags(ppo_discrete, seed=seed, gamma=0.9 if seed < 3 else 0.5, log_every=1, run_dir=f"runs/{seed}")
        )
        rows, whole = metrics(f"runs/{seed}"), {"plainpg": Path(f"runs/{seed}/summary.json").read_text()}
        killed = [row | {"charts/episodic_return_100": -1} for row in rows[:3]]
        server.add(read_json(f"runs/{seed}/config.json"), killed + rows[1:], summary=whole if seed else None)


def test_the_same_runs_give_the_same_table_as_from_the_disk_and_are_fetched_once(server):
    add_ours(server)
    server.add(read_json("runs/0/config.json") | {"seed": 8, "run_id": "x"}, metrics("runs/0"), "crashed")
    server.add(read_json("runs/0/config.json") | {"seed": 9, "run_id": "y"}, metrics("runs/0")[:1], "running")
    said = run("wandb:lab/rl")
    assert compare.main(["runs", "--out", "disk"]) == 0
    assert Path("out/results.csv").read_text() == Path("disk/results.csv").read_text()
    assert "(run-5) is crashed" in said.stdout and "(run-6) is running" in said.stdout and "7/7" in said.stderr
    assert server.asked.count("Runs") >= 4 and "RunSampledHistory" not in server.asked
    pages, server.asked = server.asked.count("HistoryPage"), []
    run("wandb:lab/rl")
    assert (pages, server.asked.count("HistoryPage")) == (7, 1)  # the one that is running


def test_cleanrls_and_sb3s_runs_are_scored_on_their_whole_history_and_can_be_filtered(server):
    for seed in (1, 2):
        rows = [{"global_step": t, "charts/episodic_return": t} for t in range(1, 12_001)]
        server.add({"exp_name": "ppo", "gym_id": "A-v0", "seed": seed}, rows, tags=["v1"], group="theirs")
        rows = [{"global_step": t, "rollout/ep_rew_mean": t / 10 + seed} for t in (100, 200)]
        server.add({"algo": "ppo", "env": "A-v0", "seed": seed, "uuid": seed}, rows, tags=["v1"])
    server.add({"exp_name": "other", "env_id": "B-v0", "seed": 1}, [{"global_step": 1, "charts/episodic_return": 1}])
    run("wandb:lab/rl", "--wandb-tag", "v1")
    assert pd.read_csv("out/results.csv")[["label", "seeds", "mean"]].values.tolist() == [
        ["CleanRL ppo", 2, 11950.5],
        ["SB3 ppo", 2, 21.5],
    ]
    run("wandb:lab/rl", "--wandb-group", "theirs", "--wandb-config", "seed=2")
    assert pd.read_csv("out/results.csv")[["label", "seeds"]].values.tolist() == [["CleanRL ppo", 1]]


@pytest.mark.parametrize("message", ["wandb login", "no project lab/absent", "failed to answer"])
def test_each_failure_gets_one_line(server, message, monkeypatch):
    server.is_broken = "failed" in message
    if "login" in message:
        monkeypatch.delenv("WANDB_API_KEY")
    said = run("wandb:lab/absent" if "absent" in message else "wandb:lab/rl", check=False)
    (line,) = said.stderr.splitlines()
    assert said.returncode == 2 and message in line and not Path("out").exists()


def test_a_report_has_the_table_and_for_each_env_the_curves_of_each_setting(server):
    add_ours(server)
    said = run("wandb:lab/rl", "--wandb-report", "lab/rl")
    assert "/lab/rl/reports/" in said.stdout and said.stdout.strip().endswith("view7")
    (spec,) = server.views
    assert any("ci_low" in block.get("content", "") for block in spec["blocks"])
    returns, losses = (block["metadata"] for block in spec["blocks"] if block["type"] == "panel-grid")
    assert [x["name"] for x in returns["runSets"]] == ["ppo_discrete gamma=0.5", "ppo_discrete gamma=0.9"]
    ids = [read_json(f"runs/{seed}/config.json")["run_id"] in json.dumps(returns["runSets"][0]) for seed in range(5)]
    assert ids == [False] * 3 + [True] * 2
    panels = [[x["config"] for x in grid["panelBankSectionConfig"]["panels"]] for grid in (returns, losses)]
    assert [(x["xAxis"], *x["metrics"], x["groupArea"]) for x in panels[0]] == [
        ("global_step", "charts/episodic_return", "minmax"),
        ("charts/train_seconds", "charts/episodic_return", "minmax"),
        ("global_step", "eval/return", "minmax"),
    ]
    assert all(x["metrics"][0].startswith("losses/") for x in panels[1])
