"""The runs of every release open, act alike and resume."""

import shutil

import pytest
import torch
from helpers import (
    ROOT,
    episodes,
    read_json,
    weights,
    without_package,
)
from pytest import approx

import ppo_continuous


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_opens_acts_as_it_did_and_resumes(script, version):
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}" / script.__name__, "run")
    expected, agent, before = read_json("run/expected.json"), script.load("run"), episodes()
    assert agent.value(expected["obs"]) == approx(expected["value"], rel=1e-4)
    assert agent.predict(expected["obs"]) == approx(expected["action"], rel=1e-4)
    script.main(["--resume", "run"])
    assert episodes()[: len(before)] == before and read_json("run/summary.json")["global_step"] >= 128


def test_a_run_that_starts_from_a_released_one_keeps_its_critic():
    folder = ROOT / "tests/fixtures/format-2/ppo_continuous"
    expected, env_id = read_json(folder / "expected.json"), read_json(folder / "config.json")["env_id"]
    frozen = {"learning_rate": 0, "total_timesteps": 8, "num_envs": 2, "num_steps": 4, "num_minibatches": 1}
    agent = ppo_continuous.train(ppo_continuous.Args(env_id=env_id, init_from=str(folder), eval_episodes=0, **frozen))
    obs = torch.tensor([expected["obs"]])
    assert torch.equal(agent.model.critic(obs), ppo_continuous.load(folder).model.critic(obs))


def test_format_1_resumes_as_its_own_script_resumed_it(script):
    """The expected weights were written by the release that wrote the fixture, so Adam's state and rate came over."""
    shutil.copytree(ROOT / "tests/fixtures/format-1" / script.__name__, "run")
    script.main(["--resume", "run"])
    for name, expected in read_json(ROOT / "tests/fixtures/format-1/resumed.json")[script.__name__].items():
        torch.testing.assert_close(torch.tensor(weights()[name]), torch.tensor(expected), atol=1e-5, rtol=1e-4)


def test_format_1_keeps_its_reading_of_images_and_bounds():
    import pg_a2c

    folder = ROOT / "tests/fixtures/format-1/board"
    agent, expected = pg_a2c.load(folder), read_json(folder / "expected.json")
    obs = torch.arange(9 * 7 * 7).reshape(9, 7, 7).remainder(5).byte().numpy()
    assert (agent.value(obs), agent.predict(obs)[0]) == approx((expected["value"], expected["action"]), rel=1e-4)


def test_a_run_of_a_lone_script_opens_acts_as_it_did_and_goes_on():
    shutil.copytree(ROOT / "tests/fixtures/format-2/alone", "run")
    expected = read_json("run/expected.json")
    for agent in (ppo_continuous.load("run"), without_package(ppo_continuous).load("run")):
        found = agent.value(expected["obs"]), *agent.predict(expected["obs"])
        assert found == approx((expected["value"], *expected["action"]), rel=1e-4)
    assert ppo_continuous.train(ppo_continuous.Args(resume="run", total_timesteps=96)).global_step == 96
