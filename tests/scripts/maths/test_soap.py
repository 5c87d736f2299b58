"""SOAP, and keeping what has been learnt."""

from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import actions_for, read_json, small, stop_at, weights
from toy_envs import OBSERVATIONS, Cue

import ppo_continuous as ppo
import ppo_discrete
from examples import ppo_soap


@pytest.mark.parametrize("shape", [(5,), (), (4, 3), (4, 2, 3, 3)])
def test_in_a_fixed_basis_it_is_adam(shape):
    ours, theirs = (torch.ones(shape, requires_grad=True) for _ in range(2))
    optimisers = ppo.Soap([{"params": [ours], "lr": 0.1}], longest_side=0), torch.optim.Adam([theirs], 0.1, (0.9, 0.99))
    for _ in range(50):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_in_a_rotated_basis_it_is_adam_on_the_rotated_weights():
    left, right = (torch.linalg.qr(torch.randn(n, n)).Q for n in (4, 3))
    ours, theirs = (torch.zeros(4, 3, requires_grad=True) for _ in range(2))
    soap, adam = (
        ppo.Soap([{"params": [ours], "lr": 0.1}], refresh_every=999),
        torch.optim.Adam([theirs], 0.1, (0.9, 0.99)),
    )
    ours.grad = theirs.grad = torch.zeros(4, 3)
    for count in range(40):
        if count == 16:  # past its first refreshes
            soap.state[ours]["bases"] = {0: left, 1: right}
        if count >= 16:
            ours.grad = torch.randn(4, 3)
            theirs.grad = left.T @ ours.grad @ right
        soap.step(), adam.step()
    torch.testing.assert_close(left.T @ ours @ right, theirs, atol=1e-4, rtol=1e-4)


def test_it_solves_a_badly_conditioned_quadratic_that_adam_does_not():
    torch.manual_seed(0)
    stretch = torch.linalg.qr(torch.randn(8, 8)).Q * torch.logspace(0, -2, 8)  # a condition number of 10,000
    goal, errors = torch.randn(16, 8), []
    for kind in (ppo.Soap, torch.optim.Adam):
        x = torch.zeros(16, 8, requires_grad=True)
        optimiser = kind([{"params": [x], "lr": 0.03}])
        for step in range(1000):
            optimiser.param_groups[0]["lr"] = 0.03 * (1 - step / 1000)
            optimiser.zero_grad()
            ((x - goal) @ stretch @ torch.randn(8, 32)).square().mean().backward()  # as a layer sees its inputs
            optimiser.step()
        errors.append(((x - goal) @ stretch).square().mean().item())
    assert errors[0] < errors[1] / 10


def test_it_is_made_and_used_as_adamw_is():
    ours, theirs = (torch.nn.LayerNorm(3) for _ in range(2))  # vectors, for which the two are one
    groups = [[{"params": [x.weight]}, {"params": [x.bias], "lr": 0.3, "weight_decay": 0}] for x in (ours, theirs)]
    optimisers = ppo.Soap(groups[0], 0.1, weight_decay=0.5), torch.optim.AdamW(groups[1], 0.1, (0.9, 0.99), 1e-8, 0.5)
    for x in torch.randn(20, 5, 3):
        losses = []
        for model, optimiser in zip((ours, theirs), optimisers, strict=True):

            def closure(model=model, x=x):
                model.zero_grad()
                loss = (model(x) - x).square().mean()
                loss.backward()
                return loss

            losses.append(optimiser.step(closure))
        torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


def test_its_decay_of_a_matrix_is_decoupled():
    weight = torch.ones(3, 4, requires_grad=True)
    weight.grad = torch.zeros(3, 4)
    ppo.Soap([weight], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(weight, torch.full((3, 4), 0.95))


def test_an_option_that_it_does_not_know_is_refused():
    weights = list(torch.nn.Linear(2, 2).parameters())
    with pytest.raises(TypeError, match="amsgrad"):
        ppo.Soap(weights, amsgrad=True)
    with pytest.raises(ValueError, match="momentum"):
        ppo.Soap([{"params": weights, "momentum": 0.9}])


def test_an_entry_that_never_has_a_gradient_does_not_move():
    torch.manual_seed(0)
    table, kept = torch.nn.Embedding(5, 4, padding_idx=0), torch.rand(5, 4) < 0.6
    start, optimiser = table.weight.detach().clone(), ppo.Soap(table.named_parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        (table(torch.arange(5)) * kept * torch.randn(5, 4)).sum().backward()
        optimiser.step()
    kept[0] = False
    assert torch.equal(table.weight != start, kept)


@pytest.mark.slow
def test_a_cnns_long_side_is_left_unrotated_and_it_resumes_exactly():
    env_fn = partial(Cue, *OBSERVATIONS["pixels"], actions_for(ppo), [0, 1])
    agent = ppo.train(small(ppo, run_dir="unbroken"), env_fn)
    with pytest.raises(SystemExit):
        ppo.train(small(ppo), env_fn, on_iteration=stop_at(1))
    ppo.train(ppo.Args(resume="run"), env_fn)
    assert weights() == weights("unbroken") and isinstance(agent.optimizer, ppo.Soap)
    wide = torch.zeros(3, 513, requires_grad=True)
    wide.grad = torch.ones_like(wide)
    (soap := ppo.Soap([{"params": [wide], "lr": 0.1}])).step()
    assert list(soap.state[wide]["bases"]) == [0]


def chances_on_a_bandit(seed, **changes):
    """After each update, the least chance of the right action over three cues."""
    agent = ppo_discrete.Agent(
        Box(0, 1, (3,)), Discrete(3), ppo_discrete.Args(seed=seed, learning_rate=2e-3, **changes)
    )
    rng = np.random.default_rng(seed)
    cues = np.eye(3, dtype=np.float32)
    for _ in range(100):
        for shown in rng.integers(3, size=(6, 32)):
            agent.observe(agent.act(cues[shown]) == shown, cues[shown], np.ones(32, bool), np.zeros(32, bool))
        agent.update()
        yield agent.model.policy(torch.eye(3)).probs[:, 0].diag().min().item()


@pytest.mark.slow
def test_a_solved_task_stays_solved():
    for seed in range(10, 14):
        chances = list(chances_on_a_bandit(seed))
        assert min(chances[25:]) > 0.5 and chances[-1] > 0.99  # the right action is the likeliest throughout
    without_a_floor = [islice(chances_on_a_bandit(seed, min_adv_std=0), 25, None) for seed in range(10, 14)]
    assert any(chance < 0.5 for chance in chain(*without_a_floor))


def test_one_rare_reward_is_enough_for_every_epoch():
    agent, epochs = ppo_discrete.Agent(Box(0, 1, (1,)), Discrete(2), ppo_discrete.Args(critic_norm=False)), []
    for paid in (0, 0, 1e-4):
        reward = np.eye(2048)[0] * paid
        agent.act(np.zeros((2048, 1)))
        agent.observe(reward, np.zeros((2048, 1)), np.ones(2048, bool), np.zeros(2048, bool))
        epochs.append(agent.update()["charts/epochs"])
    assert epochs == [1, 1, 10]


@pytest.mark.slow
def test_the_example_gives_it_to_discrete_actions():
    args = ppo_soap.Args(env_id="CartPole-v1", total_timesteps=20_000, run_dir="run")
    assert isinstance(ppo_soap.ppo.train(args, agent_fn=ppo_soap.Agent).optimizer, ppo.Soap)
    assert read_json("run/summary.json")["eval_return"] > 150
