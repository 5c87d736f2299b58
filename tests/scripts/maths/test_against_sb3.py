"""From Stable-Baselines3's weights and its own rollouts, our updates end where its do.

Where the two differ by design, the test converts:
- Our value loss is half the mean squared error and theirs is all of it, so our --vf-coef is twice theirs.
- They standardise advantages in each minibatch, by the sample std, and we once for the batch, by the population std.
  So that is compared on one minibatch, with our advantages scaled by sqrt((B - 1) / B).
- They train the clipped value alone. We take the larger of its error and the unclipped one, as CleanRL does. So
  their loss is given that maximum, and clips with its own code.
- They add the bootstrap at a time limit to the stored reward. So we are given the env's own rewards.
- Each side shuffles with its own generator. So we are given their orders.
"""

import importlib
import math
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import edited, import_copy
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

ENVS, STEPS, UPDATES = 3, 16, 3
SHARED = {"learning_rate": 0.003, "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.03, "max_grad_norm": 0.5}
PLAIN = {"norm_obs": False, "norm_reward": False, "critic_norm": False, "critic_layers": (64, 64)}
BOX, DISCRETE, MULTI = spaces.Box(-2, 2, (2,)), spaces.Discrete(3), spaces.MultiDiscrete([3, 2])
CASES = {
    "discrete": ("ppo_discrete", DISCRETE),
    "continuous": ("ppo_continuous", BOX),
    "multi-discrete": ("ppo_discrete", MULTI),
    "masks": ("ppo_discrete", DISCRETE),
    "multi-discrete masks": ("ppo_discrete", MULTI),
    "discrete, clipped value": ("ppo_discrete", DISCRETE),
    "continuous, clipped value": ("ppo_continuous", BOX),
    "standardised": ("ppo_continuous", BOX),
    "a2c discrete": ("pg_a2c", DISCRETE),
    "a2c continuous": ("pg_a2c", BOX),
}


class Wander(gym.Env):
    """It ends by chance or at 6 steps, and keeps all that it has given."""

    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space):
        self.action_space = action_space
        self.history = []

    def draw(self):
        self.obs = self.np_random.normal(size=3).astype(np.float32)
        sizes = getattr(self.action_space, "nvec", [3])
        self.mask = np.concatenate([np.arange(n) != self.np_random.integers(n + 1) for n in sizes])
        return self.obs

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        obs, mask = self.obs, self.mask
        self.t += 1
        reward = 1 + float(obs[0] * np.sum(action))
        outcome = (self.draw(), reward, self.np_random.random() < 0.1, self.t == 6)
        self.history.append((obs, mask, *outcome))
        return *outcome, {}


def their_model(case, envs):
    vector = DummyVecEnv([lambda env=env: env for env in envs])
    options = SHARED | {"n_steps": STEPS, "vf_coef": 0.3, "seed": 0, "device": "cpu"}
    options["normalize_advantage"] = case == "standardised"
    if "a2c" in case:
        return A2C("MlpPolicy", vector, use_rms_prop=False, **options)
    options |= {"n_epochs": 4, "batch_size": ENVS * STEPS // minibatches(case), "clip_range": 0.1}
    options["clip_range_vf"] = 0.1 if "clipped" in case else None
    return (MaskablePPO if "masks" in case else PPO)("MlpPolicy", vector, **options)


def minibatches(case):
    return 1 if case == "standardised" else 3


def our_agent(script, case, action_space):
    class Agent(script.Agent):
        def estimate(self, steps, value):
            super().estimate(steps, value)
            if self.args.norm_adv:
                steps.advantage = steps.advantage * math.sqrt(1 - 1 / (ENVS * STEPS))

    options = SHARED | PLAIN | {"vf_coef": 0.6, "norm_adv": case == "standardised"}
    if "a2c" not in case:
        options |= {"classic": True, "update_epochs": 4, "num_minibatches": minibatches(case), "clip_coef": 0.1}
        options["clip_vloss"] = "clipped" in case
    return Agent(Wander.observation_space, action_space, script.Args(**options))


def pairs(ours, theirs):
    """Each of our weights beside theirs. We pad the choices to one size, so our last row has no counterpart."""
    actor = [*theirs.mlp_extractor.policy_net.parameters(), *theirs.action_net.parameters()]
    critic = [*theirs.mlp_extractor.value_net.parameters(), *theirs.value_net.parameters()]
    found = [*zip(ours.actor.parameters(), actor, strict=True), *zip(ours.critic.parameters(), critic, strict=True)]
    found += [(ours.head.log_std, theirs.log_std)] if hasattr(theirs, "log_std") else []
    return [(x.data[: len(y)], y.data) for x, y in found]


def train_theirs(model):
    """Gives each rollout's actions, unclipped, and each epoch's order, as our rows count."""
    actions, orders, values = [], [], []
    train, evaluate, permutation = model.train, model.policy.evaluate_actions, np.random.permutation

    def noting_actions():
        actions.extend(model.rollout_buffer.actions.copy())
        train()

    def noting_order(size):
        order = permutation(size)
        orders.append(torch.tensor(order % STEPS * ENVS + order // STEPS))
        return order

    def noting_values(*given, **masks):
        found = evaluate(*given, **masks)
        values.append(found[0].flatten())
        return found

    def larger_error(target, clipped):
        return torch.max((target - clipped) ** 2, (target - values[-1]) ** 2).mean()

    model.train, model.policy.evaluate_actions = noting_actions, noting_values
    loss = larger_error if getattr(model, "clip_range_vf", None) else torch.nn.functional.mse_loss
    with patch("numpy.random.permutation", noting_order), patch("torch.nn.functional.mse_loss", loss):
        model.learn(UPDATES * STEPS * ENVS)
    return actions, orders


def gap_and_movement(script, case):
    action_space = CASES[case][1]
    envs = [Wander(action_space) for _ in range(ENVS)]
    model, agent = their_model(case, envs), our_agent(script, case, action_space)
    weights = pairs(agent.model, model.policy)
    for ours, theirs in weights:
        ours.copy_(theirs)
    start = [theirs.clone() for _, theirs in weights]
    actions, orders = train_theirs(model)

    steps = [[np.array(x) for x in zip(*rows, strict=True)] for rows in zip(*(x.history for x in envs), strict=True)]
    assert any((truncated & ~terminated).any() for *_, terminated, truncated in steps)
    for t, (obs, masks, next_obs, reward, terminated, truncated) in enumerate(steps):
        agent.act(obs, list(masks) if "masks" in case else None)
        agent.awaiting.action = torch.as_tensor(actions[t]).to(agent.awaiting.action.dtype)
        agent.observe(reward, next_obs, terminated, truncated)
        if (t + 1) % STEPS == 0:
            with patch("torch.randperm", lambda *_, **__: orders.pop(0)):
                agent.update()
    gap = max(float((ours - theirs).abs().max()) for ours, theirs in weights)
    return gap, min(float((theirs - x).abs().max()) for (_, theirs), x in zip(weights, start, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_three_updates_end_where_theirs_do(case):
    gap, movement = gap_and_movement(importlib.import_module(CASES[case][0]), case)
    assert gap < 1e-5 and movement > 1e-3


BREAKS = [
    ("discrete", "next_value * ~steps.terminated", "next_value * ~steps.done"),
    ("continuous", "gamma * lam * ~steps.done", "gamma * lam * ~steps.terminated"),
    ("continuous", "-torch.min(ratio", "-torch.max(ratio"),
    ("multi-discrete", "policy.only(self.real) if self.is_padded else policy", "policy"),
    ("masks", "return masked(policy, batch), value", "return policy, value"),
    ("multi-discrete masks", "log_probs).flatten(1).sum(1)", "log_probs).flatten(1).mean(1)"),
    ("discrete, clipped value", "torch.max(squared_error,", "torch.min(squared_error,"),
    ("continuous, clipped value", "batch.old_value - args.clip_coef", "batch.old_value - 9"),
    ("standardised", "(x - x[live].mean())", "x"),
    ("a2c discrete", "batch.advantage).mean()", "batch.advantage).sum()"),
    ("a2c continuous", "next_value * ~steps.terminated", "next_value"),
]


@pytest.mark.parametrize(("case", "old", "new"), BREAKS)
def test_broken_maths_does_not(case, old, new):
    script = importlib.import_module(CASES[case][0])
    assert gap_and_movement(import_copy("broken", edited(script, old, new)), case)[0] > 1e-4
