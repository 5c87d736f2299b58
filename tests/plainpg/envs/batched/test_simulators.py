"""Simulators that hold their envs in tensors."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from helpers import RAW, episodes, metrics, read_json, scores, small, stop_at, warnings
from toy_simulators import LIMIT, SECRET, Isaac, ManiSkill, Mjlab, Physics, VecEnv

import ppo_continuous

FAMILIES = {
    "mjlab": Mjlab,
    "mjlab, reset by hand": partial(Mjlab, auto_reset=False),
    "isaac": partial(gym.make, "Isaac-v0"),
    "isaac, with final observations": partial(gym.make, "Isaac-v0", compute_final_obs=True),
    "rsl-rl": VecEnv,
    "maniskill": ManiSkill,
}
HAVE_THE_LAST = ["mjlab, reset by hand", "isaac, with final observations", "maniskill"]


def train(script, env_fn, **changes):
    """Gives the agent, and the steps of each update."""
    seen, args = [], small(script, **RAW | {"total_timesteps": 256, "num_steps": 8, "eval_episodes": 11} | changes)
    args.max_episode_steps = None
    return script.train(args, env_fn, on_iteration=lambda agent, _: seen.append(agent.latest)), seen


@pytest.mark.parametrize("family", FAMILIES)
def test_one_simulator_is_made_and_only_whole_episodes_are_scored(continuous, family):
    Physics.made = 0
    agent, seen = train(continuous, FAMILIES[family], eval_every=1)
    assert Physics.made == 1 and read_json("run/config.json")["num_envs"] == 8
    assert scores() == ({(LIMIT, LIMIT)}, LIMIT) and len(episodes()) > 30
    assert agent.observation_space.shape == (1,) and all(steps.obs.max() < SECRET for steps in seen)


@pytest.mark.parametrize("family", FAMILIES)
def test_starts_are_staggered_and_time_outs_bootstrap_from_no_stale_observation(family):
    _, seen = train(ppo_continuous, FAMILIES[family])
    assert len(set(seen[0].done.int().argmax(0).tolist())) > 2
    for steps in seen:
        ahead = (steps.next_obs - steps.obs)[..., 0]
        assert not steps.terminated.any() and (ahead[~steps.done] == 1).all()
        assert set(ahead[steps.done].tolist()) == {int(family in HAVE_THE_LAST)}


def test_a_finite_horizon_does_not_bootstrap():
    _, seen = train(ppo_continuous, partial(Isaac, is_finite_horizon=True))
    assert all(steps.done.any() and steps.terminated.equal(steps.done) for steps in seen)


@pytest.mark.parametrize("simulator", [Mjlab, Isaac, VecEnv])
def test_the_simulators_own_log_is_logged(simulator):
    train(ppo_continuous, simulator)
    assert (metrics()[-1]["Episode_Reward/alive"], metrics()[-1]["deep/er"]) == (2, 3)


def test_nothing_of_a_step_becomes_a_numpy_array(monkeypatch):
    collect = ppo_continuous.collect

    def without_numpy(agent, envs):
        with monkeypatch.context() as patch:
            for owner, name in ((torch.Tensor, "numpy"), (torch.Tensor, "__array__"), (torch, "from_numpy")):
                patch.setattr(owner, name, lambda *_, **__: pytest.fail("it went through NumPy"))
            collect(agent, envs)

    monkeypatch.setattr(ppo_continuous, "collect", without_numpy)
    for family, env_fn in FAMILIES.items():
        assert train(ppo_continuous, env_fn, run_dir=family)[0].global_step == 256


def test_a_simulators_curriculum_comes_back_at_a_resume():
    def promote(agent, row):
        agent.envs.set_attr("level", 3)
        stop_at(1)(agent, row)

    with pytest.raises(SystemExit):
        ppo_continuous.train(small(ppo_continuous, max_episode_steps=None, total_timesteps=384), Mjlab, None, promote)
    agent = ppo_continuous.train(ppo_continuous.Args(resume="run"), Mjlab)
    assert agent.envs.get_attr("level") == (3,) and scores() == ({(LIMIT, LIMIT)}, LIMIT)
    assert any("not exact" in x for x in warnings())


def test_a_batch_of_no_known_kind_is_refused_by_name():
    class Homemade(gym.Env):
        num_envs = 16

    with pytest.raises(ValueError, match="Homemade is a batch of envs of no known kind"):
        train(ppo_continuous, Homemade)


def test_a_log_that_is_written_only_at_resets_counts_once_each_time():
    class Sparing(VecEnv):
        calls = 0

        def step(self, actions):
            kept, self.calls = self.extras.get("log"), self.calls + 1
            *outcome, extras = super().step(actions)
            self.extras["log"] = {1: {"score": 1.0}, 2: {"score": 0.0}}.get(self.calls % 8, kept)
            return *outcome, extras | {"log": self.extras["log"]}

    train(ppo_continuous, Sparing, log_every=1)
    assert [row["env/score"] for row in metrics()] == [0.5] * 4


def test_maniskills_attributes_are_reached():
    agent, _ = train(ppo_continuous, ManiSkill)
    agent.envs.set_attr("level", 3)
    assert agent.envs.get_attr("level") == (3,) and list(agent.envs.call("groups")[0]) == ["actor", "critic"]


def test_an_actor_of_several_groups_is_refused_by_the_flag_that_names_them():
    class Lift(Isaac):
        def groups(self):
            return super().groups() | {"joints": self.state}

    with pytest.raises(ValueError, match="joints.*--actor-keys"):
        train(ppo_continuous, Lift)
