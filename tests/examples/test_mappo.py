"""MAPPO."""

import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Dict, MultiBinary
from helpers import read_json, stop_at
from toy_game import Game

from examples import export, mappo
from plainpg.envs import from_pettingzoo


class WithSecret(Game):
    def state(self):
        return np.float32([self.t, 77])


def test_the_critic_gets_the_state_or_else_every_agents_observation():
    obs, _ = mappo.WithState(WithSecret()).reset(seed=0)
    assert obs["agent_0"]["state"].tolist() == obs["agent_1"]["state"].tolist() == [0, 77]
    obs, _ = mappo.WithState(Game([(0, 2), (1, 5), (0, 3)])).reset(seed=0)
    assert obs["agent_0"]["state"].tolist() == [*obs["agent_0"]["own"], 0, 0, *obs["agent_2"]["own"]]


def test_no_actor_sees_the_state_and_the_critic_does():
    agent = train(mappo, lambda: from_pettingzoo(lambda: mappo.WithState(WithSecret())), learning_rate=0.01)
    obs = torch.randn(8, 4, requires_grad=True)  # an agent's own two numbers, then the state's
    policy, value = agent.forward(mappo.ppo.Batch(obs=obs / 100))
    by_actor, by_critic = (
        torch.autograd.grad(x.sum(), obs, retain_graph=True)[0] for x in (policy.logits[:, 0], value)
    )
    assert by_actor[:, :2].any() and not by_actor[:, 2:].any() and by_critic[:, 2].any() and by_critic[:, :2].any()


def test_shared_layers_and_other_actor_keys_are_refused():
    for changes in ({"shared_layers": (8,)}, {"actor_keys": ("own", "state")}):
        with pytest.raises(ValueError, match="Leave"):
            train(mappo, **changes)


def test_a_mask_within_an_observation_is_still_used():
    class Masked(Game):
        def observation_space(self, agent):
            return Dict(action_mask=MultiBinary(2), observation=Box(-9, 9, (2,)))

        def see(self, names):
            return {x: {"observation": y, "action_mask": np.int8([0, 1])} for x, y in super().see(names).items()}

        def step(self, actions):
            assert set(actions.values()) == {1}
            return super().step(actions)

    assert train(mappo, lambda: from_pettingzoo(lambda: mappo.WithState(Masked([(0, 3)] * 2)))).uses_masks


def test_it_learns_resumes_evaluates_and_exports_an_actor_that_takes_no_state():
    with pytest.raises(SystemExit):
        train(mappo, total_timesteps=3000, num_envs=15, learning_rate=0.01, on_iteration=stop_at(1))
    for option in ("--resume", "--evaluate"):
        mappo.ppo.main([option, "run"], mappo.Args, env_fn=mappo.env_fn, agent_fn=mappo.Agent)
    assert read_json("run/summary.json")["eval_return"] == 3.5
    export.main(["run", "policy.pt2"])
    cues = torch.tensor([[0.0, 1], [1, 1]])
    assert torch.export.load("policy.pt2").module()({"own": cues}).tolist() == [0, 1]
