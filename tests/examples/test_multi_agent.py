"""Several agents that share a policy."""

from functools import partial

import pytest
from example_helpers import train
from gymnasium.spaces import Discrete
from helpers import RAW, episodes, read_json, small
from toy_game import Game

import ppo_discrete
from examples import ppo_multi_agent
from plainpg.envs import from_pettingzoo


def test_only_agents_that_are_present_teach_and_each_has_its_own_return(discrete):
    seen = set()

    class Agent(discrete.Agent):
        def loss(self, batch):
            seen.update(zip(batch.obs[:, 1].tolist(), batch.done.tolist(), strict=True))
            return super().loss(batch)

    env_fn = partial(from_pettingzoo, partial(Game, [(0, 2), (0, 6), (2, 5)]), copies=2)
    agent = discrete.train(small(discrete, **RAW, total_timesteps=192), env_fn, agent_fn=Agent)
    assert seen == {(age, False) for age in range(5)} | {(1, True), (2, True), (5, True)}
    assert {length for *_, length in episodes()} == {2, 3, 6} and all(x[1] <= x[2] for x in episodes())
    assert 0 <= agent.global_step - sum(length for *_, length in episodes()) <= 2 * (5 + 2)  # those still playing


@pytest.mark.parametrize("box", [False, True])
def test_the_agents_learn_to_name_their_cues(box):
    train(ppo_multi_agent, total_timesteps=3000, num_envs=15, learning_rate=0.01, env_kwargs={"box": box})
    assert read_json("run/summary.json")["eval_return"] == 3.5 and read_json("run/config.json")["num_envs"] == 16


def test_unequal_spaces_are_refused_by_name():
    class Unequal(Game):
        def action_space(self, agent):
            return Discrete(2 + (agent == "agent_1"))

    with pytest.raises(ValueError, match=r"agent_0 has the action space Discrete\(2\), but agent_1 has Discrete\(3\)"):
        from_pettingzoo(Unequal)


def test_a_plain_script_points_here():
    with pytest.raises(ValueError, match="ppo_multi_agent"):
        ppo_discrete.train(small(ppo_discrete), Game)


@pytest.mark.slow
def test_simple_spread_trains_resumes_and_is_filmed(capsys):
    pytest.importorskip("mpe2")
    train(ppo_multi_agent, env_id="mpe2.simple_spread_v4", num_envs=3, capture_video=True)
    main = partial(ppo_discrete.main, args_type=ppo_multi_agent.Args, agent_fn=ppo_multi_agent.Agent)
    main(["--resume", "run", "--total-timesteps", "192"], env_fn=ppo_multi_agent.env_fn)
    assert {length for *_, length in episodes()} == {25} and "No video" not in capsys.readouterr().out
