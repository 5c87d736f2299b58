"""A change in the course of a run, or between runs, counts or is refused."""

import copy
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import (
    ROOT,
    count,
    edited,
    flags,
    import_copy,
    metrics,
    read_json,
    settings,
    small,
    warnings,
    weights,
    without_package,
)
from pytest import approx
from toy_envs import Count

import ppo_continuous
import ppo_discrete
from plainpg.runs.checkpoints import restoring


@pytest.fixture(params=["package", "alone"])
def either(request, script):
    return without_package(script) if request.param == "alone" else script


def train(either, script, changes=None, **functions):
    return either.train(either.Args(**settings(script, **changes or {})), **functions)


def at(step, change):
    return lambda agent, row: agent.global_step == step and change(agent)


def with_optimiser(base, make):
    class Agent(base.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.optimizer = make(self)

    return Agent


only_continuous = pytest.mark.parametrize("script", ["ppo_continuous"], indirect=True)
only_discrete = pytest.mark.parametrize("script", ["ppo_discrete"], indirect=True)


@only_continuous
@pytest.mark.parametrize("rate", [3e-4, 1e-3])  # the second is also AdamW's own default
def test_a_rate_that_the_groups_would_outrank_is_refused(script, either, rate):
    kind = with_optimiser(either, lambda agent: torch.optim.AdamW(agent.groups(), lr=rate))
    with pytest.raises(either.UserError, match="outranks.*--learning-rate"):
        train(either, script, agent_fn=kind)
    train(either, script, {"learning_rate": rate, "run_dir": "agreed", "log_every": 1}, agent_fn=kind)
    assert metrics("agreed")[0]["charts/learning_rate"] == rate


@pytest.mark.parametrize("name", ["soap", "adamw"])
def test_one_rate_sets_the_whole_model_and_only_soap_gives_the_std_a_share(name):
    agent = ppo_continuous.Agent(Count(1, None).observation_space, gym.spaces.Box(-1, 1, (1,)), ppo_continuous.Args())
    if name == "adamw":
        agent.optimizer = torch.optim.AdamW(agent.groups(), weight_decay=0)
    (group,) = agent.optimizer.param_groups
    group["lr"] = 0.1
    for p in agent.model.parameters():
        p.grad = torch.ones_like(p)
    agent.optimizer.step()
    assert agent.model.actor[0].bias[0].item() == approx(-0.1)
    assert agent.model.head.log_std.item() == approx(-0.7 - (0.04 if name == "soap" else 0.1))


@only_discrete
@pytest.mark.parametrize(
    "change", [{"learning_rate": 0.5}, {"num_envs": 4}, {"norm_obs": False}, {"env_id": "Acrobot-v1"}, {"seed": 3}]
)
def test_a_field_that_is_read_once_is_refused_and_the_run_can_go_on(script, either, change):
    with pytest.raises(either.UserError, match=f"agent.args.{[*change][0]} is read only once"):
        train(either, script, {"checkpoint_every": 1}, on_iteration=at(64, lambda x: vars(x.args).update(change)))
    assert either.train(either.Args(resume="run")).global_step == 128


@pytest.mark.parametrize("how", ["the setter", "a group"])
def test_one_line_says_that_annealing_has_handed_the_rate_over(script, either, how, capsys):
    def set_rate(agent, row):
        if agent.global_step >= 64 and how == "a group":
            agent.optimizer.param_groups[0]["lr"] = 0.1
        elif agent.global_step >= 64:
            agent.learning_rate = 0.1

    changes = {"log_every": 1, "total_timesteps": 192, "learning_rate": 0.06}
    train(either, script, changes, env_fn=count(script, 16), on_iteration=set_rate)
    assert [row["charts/learning_rate"] for row in metrics()] == approx([0.06, 0.05, 0.1, 0.1, 0.1, 0.1])
    assert capsys.readouterr().out.count("--anneal-lr leaves") == 1


@pytest.mark.parametrize("part", ["actor", "critic"])
@pytest.mark.parametrize("step", [160, 640])
def test_a_fresh_network_that_no_optimiser_holds_is_refused_whenever_it_is_put_in(part, step):
    def put_in(agent):
        setattr(agent.model, part, copy.deepcopy(getattr(agent.model, part)))

    with pytest.raises(ValueError, match=f"No optimiser holds agent.model.{part}.*To reset a network"):
        ppo_discrete.train(small(ppo_discrete, total_timesteps=704), on_iteration=at(step, put_in))
    assert not Path("run/summary.json").exists()


def test_a_new_optimiser_that_leaves_a_network_out_is_refused():
    def replace(agent):
        agent.optimizer = torch.optim.Adam(agent.model.actor.parameters())

    with pytest.raises(ValueError, match="No optimiser holds agent.model.critic"):
        ppo_discrete.train(small(ppo_discrete), on_iteration=at(64, replace))


@only_discrete
def test_a_critic_that_parts_from_forward_later_on_is_refused(script, either):
    class Agent(either.Agent):
        def values(self, batch):
            return super().values(batch) + (self.global_step > 64)

    with pytest.raises(either.UserError, match="`values` does not give"):
        train(either, script, agent_fn=Agent)


def test_a_policy_that_parts_from_forward_later_on_is_named():
    class Agent(ppo_discrete.Agent):
        def policy(self, step, training):
            logits = super().policy(step, training).logits
            return ppo_discrete.Categorical(logits + (self.global_step > 64) * torch.tensor([0, 1]))

    ppo_discrete.train(small(ppo_discrete), agent_fn=Agent)
    assert any("different distributions" in x for x in warnings())


def test_a_model_fn_that_gives_the_usual_model_gives_the_usual_run(script, either):
    train(either, script, {"run_dir": "usual"})
    train(either, script, model_fn=either.ActorCritic)
    assert weights() == weights("usual")


@only_discrete
def test_an_agent_that_has_trained_is_refused(script, either):
    trained = train(either, script)
    with pytest.raises(either.UserError, match="new agent.*--resume or --init-from"):
        train(either, script, {"run_dir": "again"}, agent_fn=lambda *_: trained)
    assert not Path("again").exists() and trained.run_dir == Path("run")


class Growing(Count):
    def __init__(self, resets=1):
        super().__init__(3, Discrete(5))
        self.resets = resets

    def reset(self, **options):
        self.resets -= 1
        self.action_space = Discrete(5 if self.resets > 0 else 9)
        return super().reset(**options)


@only_discrete
def test_an_action_space_that_grows_at_the_first_reset_is_refused(script, either):
    with pytest.raises(either.UserError, match="changed the action space"):
        train(either, script, env_fn=Growing)


@pytest.mark.parametrize("env_fn", [lambda: Growing(3), lambda: gym.vector.SyncVectorEnv([Growing] * 2)])
def test_so_is_one_that_grows_later_or_in_a_vector_env(env_fn):
    with pytest.raises(ValueError, match="changed the action space"):
        ppo_discrete.train(small(ppo_discrete, eval_episodes=0), env_fn)


def test_a_frozen_normaliser_keeps_the_policy_at_a_rate_of_zero(capsys):
    ppo_continuous.main(flags(ppo_continuous, run_dir="parent"))
    for name, is_frozen in {"frozen": True, "adapting": False}.items():
        other = {"env_kwargs": {"g": 50}, "init_from": "parent", "learning_rate": 0, "freeze_obs_norm": is_frozen}
        child = ppo_continuous.train(small(ppo_continuous, run_dir=name, **other))
        assert (child.predict([1, 0, 3]) == ppo_continuous.load("parent").predict([1, 0, 3])) == is_frozen
        assert f"normaliser {name}" in capsys.readouterr().out


def test_it_evaluates_on_another_env_id():
    gym.register("Heavy-v0", gym.spec("Pendulum-v1").entry_point, kwargs={"g": 50})
    named = {"by_id": {"env_id": "Heavy-v0"}, "by_kwargs": {"g": 50}, "both": {"env_id": "Heavy-v0", "g": 2}}
    ppo_continuous.train(small(ppo_continuous, env_kwargs={"g": 2}, eval_envs=named))
    row = metrics()[-1]
    assert row["eval/by_id/return"] == row["eval/by_kwargs/return"] != row["eval/return"] == row["eval/both/return"]
    with pytest.raises(ValueError, match="spaces"):
        ppo_continuous.train(small(ppo_continuous, eval_envs={"x": {"env_id": "CartPole-v1"}}, run_dir="unfit"))


def lone_copy(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "plainpg", None)
        return import_copy("mine", text)


def test_a_lone_copy_keeps_its_text_and_opens_its_runs_while_it_computes_the_same(script):
    text = Path(script.__file__).read_text()
    with pytest.raises(ZeroDivisionError):
        train(lone_copy(text), script, {"checkpoint_every": 1}, on_iteration=lambda x, _: x.global_step > 60 and 1 / 0)
    commented = lone_copy(f"{text}# One more comment.\n")
    assert commented.train(commented.Args(resume="run")).global_step >= 128 <= script.load("run").global_step
    assert Path("run/source/mine.py").read_text() == text


@pytest.mark.parametrize(
    "edit",
    [
        ('"tanh": nn.Tanh', '"tanh": nn.Softsign'),
        ("[inputs, *args.actor_layers]", "[inputs, 3]"),
        ("self.critic(self.features(obs)).flatten()", "2 * self.critic(self.features(obs)).flatten()"),
        (".reshape(-1, *self.shape).to(self.dtype)", ".reshape(-1, *self.shape).to(self.dtype).cos()"),
    ],
)
@only_continuous
def test_a_lone_copy_that_computes_otherwise_names_the_text_that_was_kept(script, edit):
    train(lone_copy(Path(script.__file__).read_text()), script)
    for opener in (lone_copy(edited(script, *edit)), import_copy("with_package", edited(script, *edit))):
        with pytest.raises(ValueError, match="source/mine.py"):
            opener.load("run")


def test_the_package_and_a_script_know_weights_by_the_same_outputs(script):
    agent = script.train(small(script))
    obs = [agent.observation_space.sample() for _ in range(3)]
    torch.testing.assert_close(script.probe(agent, obs)["outputs"], restoring.outputs(agent, obs), atol=0, rtol=0)


class Scheduled(ppo_continuous.Agent):
    """As the fixture's."""

    def __init__(self, *given):
        super().__init__(*given)
        self.extra = self.learn(torch.nn.Linear(3, 1), 0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 5)

    def loss(self, batch):
        loss, parts = super().loss(batch)
        return loss + self.extra(batch.obs).square().mean(), parts

    def update(self):
        row = super().update()
        self.scheduler.step()
        return row


@pytest.mark.parametrize("name", ["4/soap", "4/soap-alone", "4/soap-scheduled", "5/soap", "5/soap-alone"])
def test_a_kept_soap_run_acts_as_it_did_and_resumes_as_its_own_script_resumed_it(name):
    shutil.copytree(ROOT / f"tests/fixtures/format-{name}", "run")
    functions = {"agent_fn": Scheduled} if "scheduled" in name else {}
    expected, agent = read_json("run/expected.json"), ppo_continuous.load("run", **functions)
    assert agent.value(expected["obs"]) == approx(expected["value"], rel=1e-4)
    assert agent.predict(expected["obs"]) == approx(expected["action"], rel=1e-4)
    ppo_continuous.train(ppo_continuous.Args(resume="run"), **functions)
    for key, values in expected["resumed"].items():
        torch.testing.assert_close(torch.tensor(weights()[key]), torch.tensor(values), atol=1e-4, rtol=1e-3)
    assert ppo_continuous.load("run", **functions).global_step == 160


@pytest.mark.slow
def test_the_defaults_learn_the_weights_that_0_2_0_did():
    frozen = import_copy("frozen", (ROOT / "tests/fixtures/script-0.2.0/ppo_continuous.txt").read_text())
    options = {"env_id": "Pendulum-v1", "total_timesteps": 6144, "gamma": 0.994, "eval_episodes": 0}
    before, now = (x.train(x.Args(**options)).model.state_dict() for x in (frozen, ppo_continuous))
    torch.testing.assert_close(now, before, atol=1e-4, rtol=1e-3)
