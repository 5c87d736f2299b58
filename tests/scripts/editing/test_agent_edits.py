"""The edits that the docs describe give right numbers, alone and with the package."""

import copy
import re
import sys
from dataclasses import fields
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import (
    RAW,
    count,
    edited,
    episodes,
    flags,
    import_copy,
    make_agent,
    metrics,
    read_json,
    settings,
    small,
    stop_at,
    weights,
    without_package,
)
from pytest import approx
from torch import nn
from torch.optim import lr_scheduler
from toy_envs import Count

import ppo_discrete


@pytest.fixture(params=["package", "alone"])
def either(request, script):
    return without_package(script) if request.param == "alone" else script


def train(either, script, env_fn=None, agent_fn=None, on_iteration=None, **changes):
    return either.train(either.Args(**settings(script, **changes)), env_fn, None, on_iteration, agent_fn)


def with_critic(script, base, in_forward=True, in_values=True):
    """A critic that says 7, whatever it sees."""

    class Agent(base.Agent):
        def forward(self, batch):
            policy, value = super().forward(batch)
            return policy, 0 * value + 7 if in_forward else value

        def values(self, batch):
            return 0 * super().values(batch) + 7 if in_values else super().values(batch)

    return Agent


def test_a_new_critic_gives_the_advantages_the_bootstraps_and_the_value(script, either):
    seen = []
    options = RAW | {"gamma": 0.5, "gae_lambda": 0}
    env_fn, kind = count(script, 4, ending="truncated"), with_critic(script, either)
    agent = train(either, script, env_fn, kind, lambda agent, _: seen.append(agent.latest), **options)
    returns = [1.875, 1.75, 1.5, 1] if script.__name__ == "pg_reinforce" else [1 + 0.5 * 7] * 4
    assert seen[0].advantage[:4, 0].tolist() == approx([x - 7 for x in returns]) and agent.value([0]) == 7


@pytest.mark.parametrize("changed", ["in_forward", "in_values"])
def test_a_critic_that_is_changed_in_one_place_only_is_refused(script, either, changed):
    with pytest.raises(either.UserError, match="`values` does not give"):
        train(either, script, agent_fn=with_critic(script, either, **{changed: False}))


SCHEDULES = {
    "warm-up": (lambda x: lr_scheduler.LinearLR(x, 0.1, total_iters=2), [0.1, 0.55, 1, 1]),
    "steps": (lambda x: lr_scheduler.StepLR(x, 2, 0.5), [1, 1, 0.5, 0.5]),
    "plateau": (lambda x: lr_scheduler.ReduceLROnPlateau(x, factor=0.5, patience=1), [1, 1, 1, 0.5]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedulers_rate_is_left_to_it(script, either, name):
    class Agent(either.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.scheduler = SCHEDULES[name][0](self.optimizer)

        def update(self):
            row = super().update()
            self.scheduler.step(*[1.0] * (name == "plateau"))
            return row

    train(either, script, count(script, 16), Agent, learning_rate=0.01, log_every=1)
    assert [row["charts/learning_rate"] / 0.01 for row in metrics()] == approx(SCHEDULES[name][1])


def with_two_optimisers(base, is_listed=True):
    class Agent(base.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            hidden = self.model.actor[0].weight
            self.optimizer = torch.optim.Adam([p for p in self.model.parameters() if p is not hidden], 0.01)
            self.second = torch.optim.SGD([hidden], 0.4, momentum=0.9)
            self.optimizers += [self.second] * is_listed

    return Agent


def test_a_second_optimiser_is_zeroed_clipped_stepped_and_annealed(script, either):
    seen = []

    def look(agent, row):
        norm = nn.utils.get_total_norm([p.grad for p in agent.model.parameters()])
        seen.append((agent.second.param_groups[0]["lr"], float(norm), agent.model.actor[0].weight.sum().item()))

    train(either, script, count(script, 16), with_two_optimisers(either), look, max_grad_norm=0.01)
    rates, norms, sums = zip(*seen, strict=True)
    assert rates == approx([0.4, 0.3, 0.2, 0.1]) and norms == approx([0.01] * 4, rel=1e-3) and len(set(sums)) == 4


def test_a_second_optimiser_resumes_and_one_that_never_steps_stops_the_run(script):
    kind = with_two_optimisers(script)
    train(script, script, agent_fn=kind, run_dir="unbroken")
    with pytest.raises(SystemExit):
        train(script, script, agent_fn=kind, on_iteration=stop_at(1))
    script.train(script.Args(resume="run"), agent_fn=kind)
    assert weights() == weights("unbroken")
    with pytest.raises(script.UserError, match="agent.model.actor never steps"):
        train(script, script, agent_fn=with_two_optimisers(script, is_listed=False), run_dir="idle")


def test_a_policy_does_not_move_once_made_and_its_kl_is_torchs(script):
    agent, obs = make_agent(script), torch.randn(5, 1)
    with torch.no_grad():
        old = agent.model.policy(obs)
        kept = copy.deepcopy(old)
        for p in agent.model.parameters():
            p.add_(torch.randn_like(p) / 3)
        new = agent.model.policy(obs)
    if hasattr(old, "mean"):
        theirs = [torch.distributions.Normal(x.mean, x.log_std.exp()) for x in (kept, new)]
    else:
        theirs = [torch.distributions.Categorical(logits=x.logits) for x in (kept, new)]
    torch.testing.assert_close(old.kl(new), torch.distributions.kl_divergence(*theirs).sum(1))
    assert old.kl(new).min() > 0 == old.kl(old).abs().max()


def test_the_kl_of_masked_policies_leaves_out_what_is_masked(discrete):
    allowed = torch.tensor([[[True, True, False]]])
    one, other = (discrete.Categorical(torch.tensor([[x]]).log()).only(allowed) for x in ([1.0, 1, 5], [1.0, 3, 9]))
    assert one.kl(other).item() == approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))


def test_the_logged_std_is_the_policys(continuous):
    class Head(continuous.GaussianHead):
        def forward(self, output):
            return continuous.Gaussian(output, 0 * self.log_std + torch.full_like(output, np.log(0.125)))

    def model_fn(observation_space, action_space, args):
        return continuous.ActorCritic(observation_space, action_space, args, Head(action_space, args))

    continuous.train(small(continuous), lambda: Count(3, Box(-1, 1, (1,))), model_fn)
    assert metrics()[-1]["charts/policy_std"] == approx(0.125)


@pytest.mark.parametrize("workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_reset_keeps_the_logs_clock_and_begins_new_episodes(script, workers):
    firsts = []

    def reset(agent, row):
        firsts.append(agent.latest.first[0].tolist())
        agent.envs.reset(np.array([5, 5]))

    train(script, script, count(script, 5), None, reset, async_envs=workers, total_timesteps=64)
    expected = range(10, 71, 10) if script.__name__ == "pg_reinforce" else [10, 20, 30, 42, 52, 62]
    assert [step for step, *_ in episodes()[::2]] == list(expected) and all(map(all, firsts))


def test_the_name_and_the_group_that_a_copy_gives_wandb_count(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock(run=None))
    wandb.init.return_value.settings.mode = "disabled"
    text = re.sub(r"(?m)^( {12})(group|name)=.*$", r'\1\2="my \2",', Path(ppo_discrete.__file__).read_text())
    import_copy("mine", text).main(flags(ppo_discrete, track=True))
    assert {"name": "my name", "group": "my group"}.items() <= wandb.init.call_args.kwargs.items()


def test_an_edit_to_the_runs_evaluation_counts_under_evaluate():
    mine = import_copy("mine", edited(ppo_discrete, "np.mean(returns)", "np.min(returns)"))
    agent = mine.train(mine.Args(**settings(ppo_discrete, eval_episodes=9)))
    mine.main(["--evaluate", "run", "--run-dir", "again"])
    returns = mine.evaluate(agent, mine.make_env(agent.args), 9, mine.derive_seed(1, "evaluation"))
    assert read_json("again/summary.json")["eval_return"] == min(returns) < np.mean(returns)


NEEDED = "total_timesteps num_envs env_id env_kwargs max_episode_steps seed cuda device run_dir resume typed".split()
NEEDED += ["eval_episodes", "eval_deterministic", "exp_name"]


def test_a_copy_trains_and_resumes_with_every_flag_deleted_that_the_package_does_not_need():
    text, args = Path(ppo_discrete.__file__).read_text(), small(ppo_discrete)
    for name in (x.name for x in fields(args) if x.name not in NEEDED):
        text, is_own = re.subn(rf"(?m)^    {name}: .*\n", "", text)
        if is_own:
            text = re.sub(
                rf"\b(self\.)?(agent\.)?(args|self)\.{name}\b(?<!self.learning_rate)",
                f"({getattr(args, name)!r})",
                text,
            )
    mine = import_copy("mine", text)
    with pytest.raises(SystemExit):
        mine.main("--total-timesteps 128 --num-envs 2 --run-dir run".split(), on_iteration=stop_at(1))
    mine.main(["--resume", "run"])
    mine.main(["--evaluate", "run"])
    assert "gamma" not in read_json("run/config.json") and read_json("run/summary.json")["global_step"] == 128


@pytest.mark.parametrize(("value", "error"), [(13, 2.8**2), (7, 2.8**2), (10.1, 0.1**2)])
def test_value_clipping_is_around_the_old_value_on_both_sides(ppo, value, error):
    """The old value is 10. Where the new one has reached a target of 13 or 7, the clipped one is 2.8 short."""
    target = value if value != 10.1 else 10.0
    batch = ppo.Batch(**dict.fromkeys(["old_log_prob", "advantage"], torch.zeros(1)))
    batch.old_value, batch.target, batch.action = torch.tensor([10.0]), torch.tensor([target * 1.0]), None
    policy = MagicMock(**{"log_prob.return_value": torch.zeros(1), "entropy.return_value": torch.zeros(1)})
    _, parts = ppo.compute_loss(policy, torch.tensor([value * 1.0]), batch, ppo.Args(clip_vloss=True))
    assert parts["losses/value_loss"].item() == approx(0.5 * error, rel=1e-4)
