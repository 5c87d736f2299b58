"""A copy of a script, with no package."""

import csv
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers import (
    actions_for,
    count,
    metrics,
    python,
    read_json,
    settings,
    small,
    wandb_records,
    without_package,
)
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import OBSERVATIONS, Cue

import ppo_discrete
from benchmark import compare

NO_PACKAGE = (
    "import runpy, sys; sys.modules['plainpg'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)
SPACES = {name: x for name, x in OBSERVATIONS.items() if "pixels" not in name}
SPACES["table"] = Box(-np.inf, np.inf, (9, 9, 3)), [np.zeros((9, 9, 3), np.float32), np.ones((9, 9, 3), np.float32)]


@pytest.fixture
def lone(script):
    return without_package(script)


def assert_same_learning(script, lone, name, env_fn=None, **changes):
    options = settings(script, total_timesteps=96, **changes)
    ours, theirs = (x.train(x.Args(**options | {"run_dir": f"{x.__name__}/{name}"}), env_fn) for x in (script, lone))
    for agent in (theirs, lone.load(theirs.run_dir), script.load(theirs.run_dir)):
        torch.testing.assert_close(agent.model.state_dict(), ours.model.state_dict(), atol=0, rtol=0)
        assert (agent.observation_space, agent.action_space) == (ours.observation_space, ours.action_space)
    one, other = (read_json(agent.run_dir / "summary.json") for agent in (ours, theirs))
    assert [other[key] for key in other if key != "train_seconds"] == approx(
        [one[key] for key in other if key != "train_seconds"]
    )


@pytest.mark.slow
def test_it_learns_the_same_weights_on_every_kind_of_space(script, lone):
    for name, (space, cues) in SPACES.items():
        assert_same_learning(script, lone, name, partial(Cue, space, cues, actions_for(script), [0, 1]))
    multi = [MultiDiscrete([2, 3], start=[0, -1]), MultiBinary(2)]
    for i, actions in enumerate(multi if script is ppo_discrete else [Box(0, 4, (2, 2))]):
        assert_same_learning(script, lone, i, partial(Cue, Discrete(2), [0, 1], actions, [0, 1]))


@pytest.mark.slow
def test_it_learns_the_same_weights_with_other_flags_and_at_time_limits(script, lone):
    assert_same_learning(script, lone, "registered", max_episode_steps=12, eval_deterministic=False)
    assert_same_learning(script, lone, "reused", count(script, 5, ending="truncated", reuse=True), max_episode_steps=4)
    networks = {"shared_layers": (8,), "activation": "elu", "critic_learning_rate": 0.01, "norm_obs": False}
    assert_same_learning(script, lone, "networks", **networks)
    if script is ppo_discrete:
        assert_same_learning(script, lone, "masks", env_id="Taxi-v4", action_masks=True, max_episode_steps=9)


def test_it_logs_the_score_that_the_env_reports(script, lone):
    def env_fn():
        return gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(count(script, reward=50)()), np.sign)

    lone.train(lone.Args(**settings(script)), env_fn)
    assert (read_json("run/summary.json")["train_return"], read_json("run/config.json")["env_id"]) == (150, "Count")


@pytest.mark.parametrize(
    "argv", ["--resume run", "--evaluate run", "--compile", "--async-envs", "--log-info cost", "--eval-every 5e3"]
)
def test_what_it_cannot_do_is_refused_in_a_line_that_says_how_to_install(lone, argv):
    with pytest.raises(SystemExit, match=r"^error: .* needs the plainpg package: `pip install .*$"):
        lone.main(argv.split())
    assert not Path("runs").exists()


def test_images_vector_envs_and_checkpoints_of_the_package_are_refused(script, lone):
    pixels = [partial(Cue, *OBSERVATIONS[x], actions_for(script), [0, 1]) for x in ("pixels", "pixels in a dict")]
    blank_statistics = lambda: gym.wrappers.NormalizeObservation(count(script)())  # noqa: E731
    for env_fn in (*pixels, partial(gym.vector.SyncVectorEnv, [count(script)]), blank_statistics):
        with pytest.raises(lone.UserError, match="needs the plainpg package"):
            lone.train(lone.Args(**settings(script)), env_fn)
    script.train(small(script))
    with pytest.raises(lone.UserError, match="needs the plainpg package"):
        lone.load("run")


@pytest.mark.slow
def test_its_runs_are_compared_and_the_package_extends_them(script, lone, capsys):
    for seed in (1, 2):
        argv = "--num-envs 2 --total-timesteps 2.56e2 --max-episode-steps 8 --log-every 1e2 --eval-episodes 1".split()
        argv += [] if script.__name__ == "pg_reinforce" else ["--num-steps", "16"]
        lone.main([*argv, "--env-id", small(script).env_id, "--seed", str(seed), "--run-dir", f"runs/{seed}"])
    assert [row["global_step"] // 100 for row in metrics("runs/1")] == [1, 2, 2]
    assert len(EventAccumulator("runs/1").Reload().Scalars("charts/episodic_return")) == 3
    assert compare.main(["runs", "--out", "out"]) == 0
    (row,) = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    scores = [read_json(f"runs/{seed}/summary.json")["eval_return"] for seed in (1, 2)]
    assert (row["seeds"], float(row["mean"])) == ("2", approx(np.mean(scores)))
    script.main(["--resume", "runs/1", "--total-timesteps", "320"])
    assert "not exact" in capsys.readouterr().out and script.load("runs/1").global_step >= 320


def test_it_saves_an_added_network_and_needs_its_agent_again(script, lone):
    class Agent(lone.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.extra = self.learn(torch.nn.Linear(1, 1))

        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss + self.extra.bias.sum(), parts

    agent = lone.train(lone.Args(**settings(script)), agent_fn=Agent)
    spaces = agent.observation_space, agent.action_space
    assert lone.load("run", agent_fn=Agent).extra.bias == agent.extra.bias != Agent(*spaces, agent.args).extra.bias
    with pytest.raises(lone.UserError, match="agent_fn"):
        lone.load("run")


@pytest.mark.slow
def test_a_copy_in_an_empty_folder_solves_cartpole_and_logs_to_wandb():
    shutil.copy(ppo_discrete.__file__, "mine.py")
    argv = "--env-id CartPole-v1 --cuda --total-timesteps 3e4 --track --env-kwargs {} --run-dir run".split()
    result = python("-c", NO_PACKAGE, "mine.py", *argv)
    assert "Without plainpg" in result.stdout and read_json("run/summary.json")["eval_return"] > 475
    history = wandb_records(next(Path("wandb").glob("offline-run-*")))["history"]
    assert [record["item"]["charts/SPS"] for record in history] == [row["charts/SPS"] for row in metrics()]
