"""What a run gives: its directory, the terminal, TensorBoard, W&B and video."""

import hashlib
import os
import pty
import termios
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    episodes,
    every_script,
    flags,
    metrics,
    new_python,
    python,
    read_json,
    small,
)
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_continuous
import ppo_discrete


@every_script
def test_the_run_directory_and_tensorboard(script):
    script.train(small(script, total_timesteps=640, log_every=200, eval_every=400, max_episode_steps=16))
    config, summary, rows = read_json("run/config.json"), read_json("run/summary.json"), metrics()
    source = Path(script.__file__).read_bytes()
    assert {f.name for f in fields(script.Args)} < config.keys() and config["format_version"] == script.FORMAT_VERSION
    assert config["script_hash"] == hashlib.sha256(source).hexdigest() and "torch" in config["versions"]
    assert Path("run/source", config["script"]).read_bytes() == source

    assert [row["global_step"] // 200 for row in rows] == [1, 2, 3, 3]
    assert ["eval/return" in row for row in rows] == [False, True, False, True]
    previous = 0
    for row in rows:
        _, returns, lengths = np.array([x for x in episodes() if previous < x[0] <= row["global_step"]]).T
        logged = [row[f"charts/episodic_{x}"] for x in ("return", "return_max", "return_std", "length")]
        assert logged == approx([returns.mean(), returns.max(), returns.std(), lengths.mean()])
        previous = row["global_step"]
    assert summary["train_return"] == approx(np.mean([x[1] for x in episodes()]))
    assert rows[-1]["charts/episodes"] == len(episodes())
    assert rows[-1]["charts/SPS"] == approx(summary["global_step"] / summary["train_seconds"])
    assert {f"losses/{x}" for x in ("policy_loss", "value_loss", "entropy", "explained_variance")} < rows[-1].keys()
    assert ("charts/policy_std" in rows[-1]) == (script is ppo_continuous)

    board = EventAccumulator("run").Reload()
    for name in rows[-1].keys() - {"global_step"}:
        expected = {row["global_step"]: row[name] for row in rows if name in row}
        assert {event.step: event.value for event in board.Scalars(name)} == approx(expected, rel=1e-5)
    assert b"gamma" in board.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_train_return_is_the_last_100_episodes(script):
    script.train(small(script, max_episode_steps=12, total_timesteps=1600))
    assert len(episodes()) > 100
    assert read_json("run/summary.json")["train_return"] == approx(np.mean([x[1] for x in episodes()[-100:]]))


@pytest.mark.slow
def test_a_bar_on_a_terminal_and_plain_lines_elsewhere():
    code = f"import sys, ppo_discrete; ppo_discrete.main({flags(ppo_discrete)}); assert 'wandb' not in sys.modules"
    piped = python("-c", code)
    assert "steps/s" in piped.stdout and "left" in piped.stdout and piped.stderr == ""
    ours, theirs = pty.openpty()
    options = {"capture_output": False, "stdout": theirs, "stderr": theirs}
    termios.tcsetwinsize(theirs, (24, 100))
    new_python("-m", "ppo_discrete", *flags(ppo_discrete, run_dir="other"), **options)
    assert "%|" in os.read(ours, 100_000).decode()
