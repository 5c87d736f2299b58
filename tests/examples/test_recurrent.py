"""Recurrent PPO."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import read_json, scores
from toy_envs import Count, Recall

from examples import ppo_recurrent


@pytest.mark.parametrize("actions", [Discrete(3, start=-1), Box(-1, 1, (1,))])
@pytest.mark.slow
def test_the_recurrent_agent_remembers_a_cue(actions):
    args = ppo_recurrent.Args(total_timesteps=15_000, eval_episodes=20, run_dir="run")
    agent = ppo_recurrent.ppo.train(args, partial(Recall, actions), agent_fn=ppo_recurrent.Agent)
    assert read_json("run/summary.json")["eval_return"] == 1
    for cue in (1, -1, -1, 1):
        answers = [agent.predict([obs], first=t == 0) for t, obs in enumerate([cue, 0, 0])]
        assert np.sign(answers[-1]) == cue


@pytest.mark.parametrize("vector", [False, True])
def test_recurrent_sequences_replay_what_acted_and_bootstrap_from_the_ended_episode(vector):
    checked = []

    class Agent(ppo_recurrent.Agent):
        def estimate(self, steps, value):
            super().estimate(steps, value)
            with torch.no_grad():  # the whole of an episode of Count(7), from an empty memory
                outputs, _ = self.model.unroll(torch.arange(8.0).reshape(8, 1, 1), torch.zeros(1, 128))
                values = self.model.critic(outputs).flatten()
            t = steps.obs[steps.live][:, 0].long()
            assert steps.target[steps.live].allclose(1 + 0.5 * values[t + 1], atol=1e-5) and 6 in t
            assert value[steps.live].allclose(values[t], atol=1e-5)

        def loss(self, batch):
            loss, parts = super().loss(batch)
            checked.append(
                (parts["losses/approx_kl"].item(), parts["losses/old_approx_kl"].item(), int(batch.live.sum()))
            )
            return loss, parts

    one = partial(Count, 7, Discrete(2), ending="truncated")
    fixed = {"learning_rate": 0, "norm_obs": False, "norm_reward": False, "gamma": 0.5, "gae_lambda": 0}
    env_fn = partial(gym.vector.SyncVectorEnv, [one] * 2) if vector else one
    agent = train(ppo_recurrent, env_fn, Agent, **fixed, sequence_length=3, update_epochs=1, eval_every=1)
    kls, old_kls, sizes = np.array(checked).T
    assert abs(np.append(kls, old_kls)).max() < 1e-6 and sizes.sum() == agent.global_step


def test_the_recurrent_agent_takes_only_legal_actions():
    train(ppo_recurrent, env_id="Taxi-v4", max_episode_steps=9)
    assert scores() == ({(-9, 9)}, -9)  # an illegal pick-up or drop-off costs 10
