"""Policies that cannot leave the bounds."""

from functools import partial

import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import read_json
from torch import distributions as d
from toy_envs import Count, Cue

from examples import ppo_bounded as example

MEANS, LOG_STDS = torch.tensor([[0.0, 1], [-3, 0.5]]), torch.tensor([[0.0, -2], [-1, 1]])
ALPHAS, BETAS = torch.tensor([[1.5, 9], [1.01, 3]]), torch.tensor([[1.5, 2], [30, 3]])


def pair(kind, shift=0.0):
    """Ours, torch's on [-1, 1], and what makes our action torch's."""
    if kind == "tanh":
        normal = d.Normal((MEANS + shift).double(), LOG_STDS.exp().double())
        theirs = d.TransformedDistribution(normal, d.TanhTransform())
        return example.Squashed(MEANS + shift, LOG_STDS), theirs, lambda x: x.double().tanh()
    theirs = d.TransformedDistribution(d.Beta(ALPHAS + shift, BETAS), d.AffineTransform(-1, 2))
    return example.Beta(ALPHAS + shift, BETAS), theirs, lambda x: x


@pytest.mark.parametrize("kind", ["tanh", "beta"])
def test_log_probabilities_are_torchs_and_the_entropy_and_the_kl_are_their_means(kind):
    torch.manual_seed(0)
    (ours, theirs, squash), (other, *_) = pair(kind), pair(kind, 0.1)
    actions = torch.stack([ours.sample() for _ in range(20_000)])
    found = ours.log_prob(actions)
    torch.testing.assert_close(found[:50], theirs.log_prob(squash(actions[:50])).sum(-1).float(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(ours.entropy(), -found.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(ours.kl(other), (found - other.log_prob(actions)).mean(0), atol=0.02, rtol=0)


def test_both_are_finite_at_the_bounds():
    far = torch.tensor([[30.0, -30]] * 2)  # tanh rounds these to 1 and -1, where its slope is 4 exp(-60)
    expected = d.Normal(MEANS, LOG_STDS.exp()).log_prob(far).sum(-1) + 2 * (60 - np.log(4))
    torch.testing.assert_close(pair("tanh")[0].log_prob(far), expected)
    alpha = ALPHAS.clone().requires_grad_()
    example.Beta(alpha, BETAS).log_prob(far.tanh()).sum().backward()
    assert alpha.grad.isfinite().all() and alpha.grad[0, 0] > 0 > alpha.grad[0, 1]
    flat = example.Beta(torch.ones(1, 1), torch.ones(1, 1))
    assert flat.mode() == 0 and flat.log_prob(torch.ones(1, 1)).exp() == 0.5


@pytest.mark.parametrize("kind", ["tanh", "beta"])
@pytest.mark.slow
def test_it_learns_an_answer_at_a_bound_and_one_inside(kind):
    env_fn = partial(Cue, Discrete(2), [0, 1], Box(2, 6, (1,)), [6, 3])
    options = {"total_timesteps": 6400, "num_envs": 16, "num_steps": 8, "learning_rate": 0.01, "eval_episodes": 20}
    train(example, env_fn, distribution=kind, **options)
    assert read_json("run/summary.json")["eval_return"] > -0.25  # the first policy scores -1.5


@pytest.mark.parametrize("actions", [Box(0, np.inf, (1,)), Discrete(2)])
def test_actions_without_bounds_are_refused(actions):
    with pytest.raises(ValueError, match="bound|Box"):
        train(example, partial(Count, 3, actions))
