"""PPO with a mirror."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box
from helpers import metrics, read_json, weights
from pytest import approx

import ppo_continuous
from examples import ppo_symmetry


def agent_for(env, **changes):
    return ppo_symmetry.Agent(env.observation_space, env.action_space, ppo_symmetry.Args(**changes))


def put_in(env, obs):
    inner = env.unwrapped
    if hasattr(inner, "set_state"):
        inner.set_state(np.append(0, obs[:8]), obs[8:])
    else:
        inner.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]])


@pytest.mark.parametrize(("env_id", "mirror"), [("Pendulum-v1", "pendulum"), ("Walker2d-v5", "walker2d")])
def test_the_mirrors_are_those_of_the_real_dynamics(env_id, mirror):
    env = gym.make(env_id)
    agent = agent_for(env, mirror=mirror)
    env.action_space.seed(0)

    def mirrored(function, x):
        return function(torch.tensor(x)[None])[0].numpy()

    def step(obs, action):
        put_in(env, obs)
        return env.unwrapped.step(action)[:2]

    obs, _ = env.reset(seed=0)
    for _ in range(60):  # long enough for the walker to stand on a foot, and to fall
        action = env.action_space.sample()
        image, image_reward = step(mirrored(agent.mirror_obs, obs), mirrored(agent.mirror_action, action))
        obs, reward = step(obs, action)
        assert image == approx(mirrored(agent.mirror_obs, obs), abs=1e-3) and image_reward == approx(reward, abs=1e-3)
    assert image != approx(obs, abs=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs_mirror": (2, 3, 1), "action_mirror": (-1,)}, "not its own inverse"),
        ({"obs_mirror": (-2, 1, 3), "action_mirror": (-1,)}, "not its own inverse"),
        ({"obs_mirror": (1, 1, 3), "action_mirror": (-1,)}, "each of this env's 3 entries once"),
        ({"obs_mirror": (1, -2, -3)}, "both"),
        ({"mirror": "walker2d"}, "Choose a --mirror"),
    ],
)
def test_a_wrong_mirror_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        agent_for(gym.make("Pendulum-v1"), **changes)


def test_a_mirror_of_your_own_works_in_the_envs_units():
    class Agent(ppo_symmetry.Agent):
        def mirror_action(self, action):
            return 10 - action

    spaces = Box(-1, 1, (3,)), Box(2, 8, (1,))
    assert Agent(*spaces, ppo_symmetry.Args()).mirror_choice(torch.tensor([[0.25]])).item() == approx(-0.25)
    with pytest.raises(ValueError, match="bounds"):
        ppo_symmetry.Agent(*spaces, ppo_symmetry.Args())


def test_the_loss_by_hand():
    """The mean is 0.5 whatever it sees, and the std 1. The old policy was the same, and took the action 1."""
    agent = agent_for(gym.make("Pendulum-v1"), init_log_std=0, vf_coef=0, clip_coef=0.9, mirror_coef=3)
    torch.nn.init.zeros_(agent.model.actor[-1].weight)
    torch.nn.init.constant_(agent.model.actor[-1].bias, 0.5)
    one, obs = torch.ones(1), torch.randn(1, 3)
    batch = ppo_continuous.Batch(obs=obs, mirrored_obs=obs, action=one[None], mirrored_action=-one[None])
    batch.advantage, batch.target = 2 * one, one
    batch.old_log_prob = agent.forward(batch)[0].log_prob(batch.action).detach()
    image_ratio = np.exp(-0.5 * 1.5**2 + 0.5 * 0.5**2)  # against the action that was taken, and not its own image
    loss, parts = agent.loss(batch)
    assert loss.item() == approx(-(2 + 2 * image_ratio) / 2 + 3 * 1**2) and parts["losses/approx_kl"] == 0


def test_observations_are_mirrored_before_the_normaliser_whose_statistics_are_symmetric():
    seen = []
    agent = train(ppo_symmetry, on_iteration=lambda agent, _: seen.append(agent.latest))
    torch.testing.assert_close(seen[-1].mirrored_obs, seen[-1].obs * torch.tensor([1, -1, -1]))
    assert agent.model.obs_normaliser.mean[1:].abs().max() < 1e-5 < agent.model.obs_normaliser.mean[0].abs()


def test_with_neither_use_it_is_ppo_and_the_loss_makes_the_policy_symmetric():
    options = {"augment": False, "total_timesteps": 640, "learning_rate": 0.01, "target_kl": None}
    args = train(ppo_symmetry, mirror_coef=0, run_dir="neither", **options).args
    train(ppo_symmetry, mirror_coef=10, **options)
    plain = {name: getattr(args, name) for name in vars(ppo_continuous.Args())} | {"run_dir": "plain"}
    ppo_continuous.train(ppo_continuous.Args(**plain))
    assert weights("neither") == weights("plain")
    assert metrics()[-1]["losses/asymmetry"] < metrics("neither")[-1]["losses/asymmetry"] / 10


@pytest.mark.slow
def test_it_learns_pendulum_with_its_defaults():
    ppo_continuous.main("--total-timesteps 1e5 --run-dir run".split(), ppo_symmetry.Args, agent_fn=ppo_symmetry.Agent)
    assert read_json("run/summary.json")["eval_return"] > -400
