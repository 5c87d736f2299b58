"""PPO on Atari."""

import importlib
from functools import partial
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Discrete
from helpers import (
    episodes,
)

import ppo_discrete


@pytest.mark.slow
def test_atari_learns_from_clipped_lives_and_logs_whole_games(capsys):
    pytest.importorskip("ale_py")
    atari, stored = importlib.import_module("examples.ppo_atari"), []

    class Agent(atari.Agent):
        def update(self):
            stored.extend(step for step in self.rollout if step.live[0])
            self.rollout = []
            return {}

    argv = "--env-id ALE/SpaceInvaders-v5 --num-envs 1 --total-timesteps 1536 --eval-episodes 0 --run-dir run".split()
    ppo_discrete.main(argv, atari.Args, env_fn=partial(atari.make_env, argv[1], 1, False), agent_fn=Agent)
    _, total, length = episodes()[0]
    game = ppo_discrete.stack(stored[:length])
    assert (
        set(game.reward.flatten().tolist()) == {0, 1} and total >= 5 * game.reward.sum() and game.terminated.sum() == 3
    )

    atari.main("--sticky-actions --bfloat16 --num-steps 2 --total-timesteps 16 --eval-episodes 1 --run-dir b".split())
    atari.main(["--resume", "b", "--total-timesteps", "32"])
    assert capsys.readouterr().out.count("Sticky actions are on") == 2


@pytest.mark.slow
def test_atari_is_filmed_is_shown_and_takes_env_kwargs(monkeypatch):
    pytest.importorskip("ale_py")
    atari, shown = importlib.import_module("examples.ppo_atari"), []
    kwargs = '{"full_action_space": true, "max_num_frames_per_episode": 80}'
    argv = "--num-envs 1 --num-steps 8 --total-timesteps 8 --eval-episodes 1 --run-dir run --capture-video".split()
    atari.main([*argv, "--env-kwargs", kwargs])
    assert ppo_discrete.load("run", agent_fn=atari.Agent).action_space.n == 18
    assert len([path for path in Path("run/videos").iterdir() if path.stat().st_size]) == 2
    monkeypatch.setattr("pygame.display.flip", lambda: shown.append(1))
    atari.main(["--evaluate", "run", "--render"])
    assert len(shown) > 5


def test_a_lost_life_ends_the_return_and_cuts_the_trace():
    pytest.importorskip("ale_py")
    atari = importlib.import_module("examples.ppo_atari")
    agent = atari.Agent(Box(0, 1, (1,)), Discrete(2), atari.Args())
    for lives, reward in ((3, 7), (2, -4), (2, 0)):
        agent.act([[0]])
        agent.observe([reward], [[0]], [False], [False], infos=[{"lives": lives}])
    steps = ppo_discrete.stack(agent.rollout)[:, 0]
    assert steps.terminated.tolist() == steps.done.tolist() == [False, True, False] and steps.reward.tolist() == [
        1,
        -1,
        0,
    ]
