"""Phasic Policy Gradient."""

import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import checkpoint, metrics, read_json, stop_at, warnings

from examples import ppg


def after_a_phase(**changes):
    """The auxiliary head's error before and after it, and how far the policy has moved."""
    args = ppg.Args(shared_layers=(32,), aux_epochs=40, aux_batch_size=128, learning_rate=3e-3, **changes)
    agent = ppg.Agent(Box(-9, 9, (3,)), Discrete(3), args)
    torch.nn.init.normal_(agent.model.actor[-1].weight, std=0.3)  # a policy that has something to lose
    batch = ppg.ppo.Batch(obs=torch.randn(512, 3))
    target = batch.obs[:, 0] * batch.obs[:, 1]

    def error():
        return (agent.aux_head(agent.outputs(batch)[2]).flatten() - target).square().mean().item()

    before, old = error(), agent.forward(batch)[0]
    agent.buffer = [{"obs": batch.obs[i::2], "target": target[i::2]} for i in range(2)]
    agent.auxiliary_phase()
    return before, error(), old.kl(agent.forward(batch)[0]).mean().item()


def test_the_auxiliary_phase_fits_the_value_head_while_the_kl_stays_small():
    before, after, kl = after_a_phase()
    assert after < before / 5 and kl < 0.01
    assert after_a_phase(clone_coef=0)[2] > 10 * kl


def test_in_the_policy_phase_the_critic_does_not_reach_the_shared_layers():
    agent = ppg.Agent(Box(-9, 9, (3,)), Discrete(3), ppg.Args(shared_layers=(8,)))
    agent.forward(ppg.ppo.Batch(obs=torch.randn(4, 3)))[1].sum().backward()
    assert agent.model.trunk[0].weight.grad is None and agent.model.critic[0].weight.grad.any()


@pytest.mark.slow
def test_a_checkpoint_holds_the_buffer_and_a_phase_empties_it():
    options = {"phase_updates": 3, "total_timesteps": 224, "log_every": 1, "env_id": "Taxi-v4", "max_episode_steps": 9}
    with pytest.raises(SystemExit):
        train(ppg, on_iteration=stop_at(64), **options)
    assert [len(x["allowed"]) for x in checkpoint()["agent"]["buffer"]] == [32, 32]
    ppg.ppo.main(["--resume", "run"], ppg.Args, agent_fn=ppg.Agent)
    assert [row["global_step"] for row in metrics() if "aux/kl" in row] == [96, 192]
    assert not any("gradient" in x for x in warnings())


@pytest.mark.slow
def test_it_learns_cartpole_with_its_defaults():
    ppg.ppo.main("--total-timesteps 4e4 --run-dir run".split(), ppg.Args, agent_fn=ppg.Agent)
    assert read_json("run/summary.json")["eval_return"] > 200
