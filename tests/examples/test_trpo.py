"""TRPO."""

import copy

import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import metrics, read_json, warnings
from pytest import approx

from examples import trpo


def test_the_fisher_product_is_that_of_the_explicit_matrix():
    """F is the mean, over states and the policy's own actions, of each score times itself."""
    agent = trpo.Agent(Box(-9, 9, (2,)), Discrete(3), trpo.Args(actor_layers=(3,)))
    torch.nn.init.normal_(agent.model.actor[-1].weight)
    obs, weights = torch.randn(5, 2), agent.policy_weights()
    policy = agent.model.policy(obs)
    scores = [(x.exp().item(), trpo.flat_gradient(x, weights)) for x in policy.log_probs.flatten()]
    fisher = sum(chance * torch.outer(score, score) for chance, score in scores) / 5
    product = trpo.fisher_product(type(policy)(policy.logits.detach()).kl(policy).mean(), weights)
    torch.testing.assert_close(torch.stack(list(map(product, torch.eye(len(fisher))))), fisher, atol=1e-5, rtol=1e-4)


def test_conjugate_gradients_solve_a_system_in_as_many_steps_as_it_has_unknowns():
    matrix, b = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 20]]), torch.tensor([1.0, 2, 3])
    torch.testing.assert_close(trpo.conjugate_gradients(matrix.matmul, b, 3), torch.linalg.solve(matrix, b))
    assert not trpo.conjugate_gradients(matrix.matmul, 0 * b, 3).any()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_every_update_keeps_within_its_kl_even_with_shared_layers(env_id):
    kls = []

    class Agent(trpo.Agent):
        def update(self):
            before, row = copy.deepcopy(self.model), super().update()
            obs = self.latest.obs.flatten(0, 1)
            kls.append(before.policy(obs).kl(self.model.policy(obs)).mean().item())
            return row

    options = {"max_kl": 0.3, "damping": 1e-3, "shared_layers": (8,), "norm_obs": False}
    train(trpo, agent_fn=Agent, env_id=env_id, total_timesteps=640, log_every=1, **options)
    assert 0.1 < max(kls) <= 0.3 and kls == approx([row["losses/kl"] for row in metrics()], abs=1e-5)
    assert min(row["charts/step_share"] for row in metrics()) < 1  # the line search had work to do


@pytest.mark.slow
def test_it_learns_cartpole_with_its_defaults():
    trpo.a2c.main("--total-timesteps 4e4 --run-dir run".split(), trpo.Args, agent_fn=trpo.Agent)
    assert read_json("run/summary.json")["eval_return"] > 300 and warnings() == []
