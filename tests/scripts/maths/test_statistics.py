"""The statistics that an update takes of its rollout, by hand."""

import numpy as np
import pytest
import torch
from helpers import RAW, make_agent, spy_on_batches
from pytest import approx


def play_beside_a_waiting_env(agent, rewards):
    """One episode in env 0. Env 1 is never live, and its numbers are absurd."""
    for t, reward in enumerate(rewards):
        agent.act([[t], [99]])
        agent.observe([reward, 1000], [[t + 1], [99]], [t == len(rewards) - 1] * 2, [False] * 2, live=[True, False])


def test_advantages_are_standardised_over_the_live_steps(script):
    agent = make_agent(script, **RAW | {"norm_adv": True}, num_minibatches=1)
    batches = spy_on_batches(agent)
    play_beside_a_waiting_env(agent, [1, 2, 6])
    agent.update()
    assert (batches[0].advantage.mean().item(), batches[0].advantage.std(correction=0).item()) == approx(
        (0, 1), abs=1e-5
    )


def test_rewards_are_scaled_by_the_discounted_returns_of_the_live_steps(script):
    agent = make_agent(script, gamma=0.5)
    play_beside_a_waiting_env(agent, [4, 2])
    agent.update()
    returns = [5, 2] if script.__name__ == "pg_reinforce" else [4, 4]  # to the episode's end, or since its start
    assert agent.model.return_normaliser.rms().item() == approx(np.sqrt(np.mean(np.square(returns))))


def test_explained_variance_ignores_a_constant_error(script):
    agent = make_agent(script, **RAW, gamma=0, critic_layers=())
    torch.nn.init.ones_(agent.model.critic[0].weight)
    play_beside_a_waiting_env(agent, [10, 12, 14])  # the values are 0, 1 and 2, so the errors vary half as much
    assert agent.update()["losses/explained_variance"] == approx(1 - 0.5**2)


def test_recomputed_advantages_use_the_newer_critic_at_every_step(ppo):
    agent = make_agent(ppo, **RAW, gamma=0, critic_layers=(), num_minibatches=1, target_kl=None)
    torch.nn.init.zeros_(agent.model.critic[0].weight)
    advantages = []

    def raise_every_value_by_one(batch):
        advantages.append(sorted(batch.advantage.tolist()))
        agent.model.critic[0].bias.data += 1
        return {"nothing": torch.zeros(())}

    agent.gradient_step = raise_every_value_by_one
    play_beside_a_waiting_env(agent, [1, 2, 6])
    agent.update()
    assert advantages == [[1, 2, 6], [0, 1, 5]]


@pytest.mark.parametrize(("kl", "other_estimate", "epochs"), [(0.2, 0.0, 1), (0.0, 0.2, 2)])
def test_the_kl_stop_reads_the_estimate_that_cannot_be_negative(ppo, kl, other_estimate, epochs):
    agent, steps = make_agent(ppo, target_kl=0.1, num_minibatches=1), []
    parts = {"losses/approx_kl": torch.tensor(kl), "losses/old_approx_kl": torch.tensor(other_estimate)}
    agent.gradient_step = lambda batch: steps.append(batch) or parts
    play_beside_a_waiting_env(agent, [1, 2, 6])
    assert agent.update()["charts/epochs"] == len(steps) == epochs
