"""Each formula against values worked out by hand, or by an independent implementation."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import RAW, make_agent, small
from pytest import approx
from torch import tensor

import pg_reinforce
import ppo_discrete


def random_steps(rng):
    shape = rng.integers(1, 12), rng.integers(1, 4)
    terminated, truncated = tensor(rng.random((2, *shape)) < 0.2)
    return SimpleNamespace(reward=tensor(rng.normal(size=shape)), terminated=terminated, done=terminated | truncated)


def rest_of_episode(steps, t, env):
    for k in range(t, len(steps.reward)):
        yield k
        if steps.done[k, env]:
            return


def test_gae_is_the_weighted_sum_of_td_errors(bootstrapping):
    rng = np.random.default_rng(0)
    for _ in range(200):
        steps, (gamma, lam) = random_steps(rng), rng.choice([0, 0.5, 0.97, 1], 2).tolist()
        value, next_value = tensor(rng.normal(size=(2, *steps.reward.shape)))
        for (t, i), got in np.ndenumerate(bootstrapping.compute_gae(steps, value, next_value, gamma, lam)):
            expected = 0
            for k in rest_of_episode(steps, t, i):
                future = 0 if steps.terminated[k, i] else next_value[k, i]
                expected += (gamma * lam) ** (k - t) * (steps.reward[k, i] + gamma * future - value[k, i])
            assert got == approx(float(expected), abs=1e-5)


def test_returns_are_the_discounted_rewards_to_go():
    rng = np.random.default_rng(1)
    for _ in range(200):
        steps, gamma = random_steps(rng), rng.choice([0, 0.5, 0.97, 1]).item()
        for (t, i), got in np.ndenumerate(pg_reinforce.compute_returns(steps, gamma)):
            expected = sum(gamma ** (k - t) * steps.reward[k, i].item() for k in rest_of_episode(steps, t, i))
            assert got == approx(expected, abs=1e-5)


def test_gae_at_lambda_one_is_the_return_minus_the_value(bootstrapping):
    rng = np.random.default_rng(2)
    for _ in range(50):
        steps = random_steps(rng)
        steps.done[-1] = True
        steps.terminated = steps.done
        values = tensor(rng.normal(size=(len(steps.reward) + 1, steps.reward.shape[1])))
        advantage = bootstrapping.compute_gae(steps, values[:-1], values[1:], 0.9, 1.0)
        torch.testing.assert_close(advantage, pg_reinforce.compute_returns(steps, 0.9) - values[:-1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("gamma", "first"), [(0.5, 2), (0, 1), (1, 5000)])
def test_a_long_episode_has_the_right_return(script, gamma, first):
    done = torch.arange(5000)[:, None] == 4999
    steps, zeros = SimpleNamespace(reward=torch.ones(5000, 1), terminated=done, done=done), torch.zeros(5000, 1)
    if script is pg_reinforce:
        returns = script.compute_returns(steps, gamma)
    else:
        returns = script.compute_gae(steps, zeros, zeros, gamma, 1.0)
    assert returns.isfinite().all() and returns[[0, -1], 0].tolist() == approx((first, 1))


def fixed_outputs(log_prob, value, entropy):
    return SimpleNamespace(log_prob=lambda action: log_prob, entropy=lambda: entropy), value


def batch_of(script, **known):
    return script.Batch(action=None, **known)


@pytest.mark.parametrize(("clip_vloss", "value_loss"), [(False, 0.25), (True, 0.33)])
def test_ppo_loss_by_hand(ppo, clip_vloss, value_loss):
    log_prob = tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    outputs = fixed_outputs(log_prob, value=tensor([1.0, 1, 0, 0]), entropy=tensor([1.0, 2, 3, 2]))
    known = {"old_log_prob": torch.zeros(4), "old_value": torch.zeros(4), "target": tensor([1.0, 0, 1, 0])}
    batch = batch_of(ppo, advantage=tensor([1.0, 1, -2, -2]), **known)
    loss, parts = ppo.compute_loss(*outputs, batch, ppo.Args(clip_coef=0.2, clip_vloss=clip_vloss, ent_coef=0.1))
    # The terms are 1.2 (clipped), 0.5, -3 and -1.6 (clipped). Squared errors: 0 (clipped: 0.64), 1, 1 and 0.
    assert {name[7:]: x.item() for name, x in parts.items()} == approx(
        {
            "policy_loss": 0.725,
            "value_loss": value_loss,
            "entropy": 2,
            "approx_kl": -math.log(0.75) / 2,
            "old_approx_kl": -math.log(0.75) / 2,
            "clipfrac": 1,
        }
    )
    assert loss.item() == approx(0.725 + 0.5 * value_loss - 0.2)
    assert torch.autograd.grad(loss, log_prob)[0].tolist() == approx([0, -0.5 / 4, 3 / 4, 0])


def test_ppo_diagnostics_by_hand(ppo):
    zeros = torch.zeros(2)
    batch = batch_of(ppo, advantage=zeros, old_log_prob=zeros, target=zeros)
    _, parts = ppo.compute_loss(*fixed_outputs(tensor([2, 1.1]).log(), zeros, zeros), batch, ppo.Args())
    assert parts["losses/approx_kl"] == approx((1.1 - math.log(2.2)) / 2)
    assert parts["losses/old_approx_kl"] == approx(-math.log(2.2) / 2)
    assert parts["losses/clipfrac"] == 0.5


@pytest.mark.parametrize(("name", "policy_loss"), [("pg_a2c", -1 / 3), ("pg_reinforce", -1 / 2)])
def test_unclipped_loss_by_hand(name, policy_loss):
    script = __import__(name)
    outputs = fixed_outputs(tensor([-1.0, -2, -3]), value=tensor([1.0, 2, 3]), entropy=tensor([1.0, 2, 3]))
    batch = batch_of(
        script, advantage=tensor([1.0, -1, 0]), target=tensor([1.0, 2, 0]), done=tensor([True, False, True])
    )
    loss, _ = script.compute_loss(*outputs, batch, script.Args(vf_coef=0.5, ent_coef=0.1))
    assert loss.item() == approx(policy_loss + 0.5 * 1.5 - 0.1 * 2)


@pytest.mark.parametrize("mean_shape", [(5, 3), (3, 3), (2, 5, 3), (3,)])
@pytest.mark.parametrize("log_std_shape", [(), (1,), (3,), (1, 3), "per sample", "per state"])
def test_gaussian_agrees_with_torch_for_every_shape(continuous, mean_shape, log_std_shape):
    torch.manual_seed(0)
    log_std_shape = {"per sample": (*mean_shape[:-1], 1), "per state": mean_shape}.get(log_std_shape, log_std_shape)
    mean, log_std, action = torch.randn(mean_shape), torch.randn(log_std_shape), torch.randn(mean_shape)
    ours, theirs = continuous.Gaussian(mean, log_std), torch.distributions.Normal(mean, log_std.exp())
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(-1))
    assert ours.sample().shape == theirs.sample().shape


def test_gaussian_samples_have_its_mean_and_std(continuous):
    torch.manual_seed(0)
    samples = continuous.Gaussian(torch.full((40_000, 1), 3.0), tensor([math.log(2)])).sample()
    assert (samples.mean().item(), samples.std().item()) == approx((3, 2), abs=0.04)


def test_categorical_agrees_with_torch(discrete):
    torch.manual_seed(0)
    logits, action = torch.randn(5, 2, 4), torch.randint(4, (5, 2))
    ours, theirs = discrete.Categorical(logits), torch.distributions.Categorical(logits=logits)
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(-1))
    torch.testing.assert_close(ours.probs, theirs.probs)
    samples = discrete.Categorical(tensor([0.1, 0.3, 0.6]).log().expand(40_000, 1, 3)).sample()
    assert (samples.flatten().bincount() / 40_000).tolist() == approx([0.1, 0.3, 0.6], abs=0.01)


def test_padding_and_masks_take_no_probability():
    head = ppo_discrete.make_head(spaces.MultiDiscrete([2, 3]), ppo_discrete.Args())
    policy = head(torch.zeros(1, head.num_inputs))
    assert policy.entropy().item() == approx(math.log(6))
    for mask in ([1, 1, 0, 1, 1], ([1, 1], [0, 1, 1])):
        masked = policy.only(ppo_discrete.read_masks([mask], head.options))
        assert masked.probs.flatten().tolist() == approx([0.5, 0.5, 0, 0, 0.5, 0.5])
        assert masked.entropy().item() == approx(math.log(4))


def test_normaliser_matches_the_statistics_of_all_its_data(script):
    rng, normaliser = np.random.default_rng(0), script.Normaliser((2,))
    batches = [rng.normal([1000 + size, -3], [5, 0.1], (size, 2)) for size in (1, 7, 300, 2, 40)]
    for batch in batches:
        normaliser.update(tensor(batch, dtype=torch.float32))
    data = np.concatenate(batches)
    assert normaliser.mean.numpy() == approx(data.mean(0), rel=1e-5)
    assert normaliser.std.numpy() == approx(data.std(0), rel=1e-4)
    assert normaliser.rms().numpy() == approx(np.sqrt((data**2).mean(0)), rel=1e-5)
    assert normaliser(normaliser.mean + normaliser.std * tensor([2, -50])).tolist() == approx([2, -10], rel=1e-4)


@pytest.mark.parametrize("max_norm", [0.1, None])
@pytest.mark.parametrize("shape", [(3,), (10, 10, 3)])
def test_the_optimiser_is_torchs_adam_with_clipping(script, max_norm, shape):
    args = small(script, learning_rate=0.002, critic_learning_rate=0.006, max_grad_norm=max_norm)
    args.optimizer = "adam"
    space = spaces.Box(-1, 1, (2,)) if script.__name__ == "ppo_continuous" else spaces.Discrete(2)
    agent = script.Agent(spaces.Box(0, 1, shape), space, args)
    agent.learning_rate = 0.001
    twin = copy.deepcopy(agent.model)
    others = [p for name, p in twin.named_parameters() if not name.startswith("critic")]
    groups = [{"params": others, "lr": 0.001}, {"params": twin.critic.parameters(), "lr": 0.003}]
    reference = torch.optim.Adam(groups, eps=1e-5)

    def loss(model, obs):
        policy, value = model(obs)
        return (value - 3).square().mean() - policy.log_prob(torch.ones_like(policy.mode())).mean()

    for _ in range(4):
        obs = agent.tensor(agent.encode(torch.rand(8, *shape).numpy()))
        agent.loss = lambda batch: (loss(agent.model, batch), {})
        norm = agent.gradient_step(obs)["losses/grad_norm"]
        reference.zero_grad()
        loss(twin, obs).backward()
        expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), max_norm or math.inf)
        assert norm.item() == approx(expected.item(), rel=1e-3)
        reference.step()
    torch.testing.assert_close(agent.model.state_dict(), twin.state_dict(), atol=2e-5, rtol=0)


def test_minibatches_hold_every_sample_once(ppo):
    agent = make_agent(ppo)
    for size in range(2, 40):
        for count in range(1, 9):
            agent.args.num_minibatches, live = count, torch.arange(size + 3)[:, None] < size
            samples = ppo.Batch(obs=torch.arange(size + 3), other=torch.arange(size + 3))
            parts = list(agent.minibatches(samples, ppo.Batch(live=live)))
            sizes = [len(part.obs) for part in parts]
            assert sorted(torch.cat([part.obs for part in parts]).tolist()) == list(range(size))
            assert min(sizes) >= max(2, max(sizes) - 1) and len(parts) == min(count, size // 2)
            assert all(torch.equal(part.other, part.obs) for part in parts)
    assert parts[0].obs.tolist() != list(range(len(parts[0].obs)))


def test_networks_have_the_asked_shape_and_gains(script):
    shape = {"shared_layers": (12,), "actor_layers": (8, 6), "critic_layers": (5,), "activation": "relu"}
    model = make_agent(script, **shape, **RAW, critic_norm=False).model
    gains = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            singular = torch.linalg.svdvals(layer.weight.detach())
            assert singular.min().item() == approx(singular.max().item(), rel=1e-4) and not layer.bias.any()
            gains[name, layer.in_features] = singular.max().item()
    hidden = dict.fromkeys([("trunk.0", 1), ("actor.0", 12), ("actor.2", 8), ("critic.0", 12)], math.sqrt(2))
    assert gains == approx(hidden | {("actor.4", 6): 0.01, ("critic.2", 5): 1}, rel=1e-4)
    assert isinstance(model.actor[1], torch.nn.ReLU)


@pytest.mark.parametrize("name, expected", [("tanh", 2 * math.tanh(1) - math.tanh(1)), ("relu", 2)])
def test_the_critics_layer_normalisation_has_its_own_activation(script, name, expected):
    options = {"critic_layers": (2,), "critic_norm": True, "norm_activation": name, "activation": "elu"}
    model = make_agent(script, **options, **RAW).model
    model.critic[0].weight.data, model.critic[-1].weight.data = tensor([[7.0], [3.0]]), tensor([[2.0, 1.0]])
    assert model.value(tensor([[1.0]])).item() == approx(expected, rel=1e-4)  # 7 and 3 are normalised to 1 and -1
    assert isinstance(model.actor[1], torch.nn.ELU)


def test_an_input_that_has_never_varied_is_not_magnified_and_is_scaled_once_it_does(script):
    normaliser = script.Normaliser((2,))
    normaliser.update(tensor([[0, 0.3]] * 7))
    assert normaliser(tensor([1e-9, 0.3 + 1e-6])).abs().max() < 1e-4
    normaliser.update(tensor([[1e-6, 0.3]] * 7))
    assert normaliser(tensor([1e-6, 0.3])).tolist() == approx([1, 0], abs=1e-4)
