"""The runs of every release open, act alike and resume."""

import importlib
import shutil

import pytest
import torch
from helpers import (
    NAMES,
    ROOT,
    episodes,
    metrics,
    model_state,
    read_json,
    warnings,
    weights,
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
    assert not read_json("run/config.json")["action_masks"]  # it keeps the settings that it had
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


@pytest.mark.parametrize(
    ("name", "script"), [("format-2/alone", "ppo_continuous"), ("alone-7aa8323", "ppo_discrete")], indirect=["script"]
)
def test_a_run_of_a_lone_script_opens_acts_as_it_did_and_goes_on(name, script):
    shutil.copytree(ROOT / "tests/fixtures" / name, "run")
    expected, agent, rows = read_json("run/expected.json"), script.load("run"), metrics()
    assert agent.value(expected["obs"]) == approx(expected["value"], rel=1e-4)
    assert agent.predict(expected["obs"]) == approx(expected["action"], rel=1e-4)
    longer = 2 * agent.global_step
    assert script.train(script.Args(resume="run", total_timesteps=longer)).global_step == longer
    assert metrics()[: len(rows)] == rows and script.load(f"run/checkpoint-{agent.global_step}.pt").value(
        expected["obs"]
    ) == agent.value(expected["obs"])


@pytest.mark.parametrize("name", ["ppo_lagrangian", "ppo_recurrent", "ppo_rnd"])
def test_a_released_run_of_an_example_opens_and_resumes(name):
    example = importlib.import_module(f"examples.{name}")
    shutil.copytree(ROOT / "tests/fixtures/format-2" / name, "run")
    saved, agent = model_state(), example.ppo.load("run", agent_fn=example.Agent)
    torch.testing.assert_close(agent.model.state_dict(), saved, atol=0, rtol=0)
    example.ppo.main(["--resume", "run"], example.Args, agent_fn=example.Agent)
    assert read_json("run/summary.json")["global_step"] > agent.global_step


@pytest.mark.parametrize("name", [*NAMES, "alone", "ppo_recurrent"])
def test_format_3_acts_as_it_did_and_resumes_as_its_own_script_resumed_it(name):
    program = importlib.import_module({"alone": "ppo_discrete", "ppo_recurrent": f"examples.{name}"}.get(name, name))
    script, functions = getattr(program, "ppo", program), {"agent_fn": program.Agent} if "recurrent" in name else {}
    shutil.copytree(ROOT / "tests/fixtures/format-3" / name, "run")
    expected, agent = read_json("run/expected.json"), script.load("run", **functions)
    assert agent.value(expected["obs"]) == approx(expected["value"], rel=1e-4)
    assert agent.predict(expected["obs"]) == approx(expected["action"], rel=1e-4)
    script.train(program.Args(resume="run"), **functions)
    assert any("not exact" in x for x in warnings()) == (name == "alone")
    for key, values in expected["resumed"].items():
        torch.testing.assert_close(torch.tensor(weights()[key]), torch.tensor(values), atol=1e-5, rtol=1e-4)
