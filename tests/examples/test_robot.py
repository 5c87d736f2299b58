"""PPO for robot simulators."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import ROOT, metrics, read_json, scores
from pytest import approx
from toy_simulators import LIMIT

from examples import export, ppo_robot
from plainpg.runs.checkpoints import migration

SIZES = "--num-envs 8 --num-steps 8 --actor-layers 16 --critic-layers 16 --eval-episodes 8 --run-dir run".split()


def main(*argv):
    ppo_robot.ppo.main([*SIZES, *argv], ppo_robot.Args, env_fn=ppo_robot.env_fn, agent_fn=ppo_robot.Agent)
    return ppo_robot.ppo.load("run", agent_fn=ppo_robot.Agent)


@pytest.mark.parametrize("simulator", ["Mjlab", "Isaac", "VecEnv"])
def test_the_actor_and_the_critic_each_see_their_own_group(simulator):
    agent = main("--env-id", f"toy_simulators:{simulator}", "--total-timesteps", "256")
    (group,) = agent.args.actor_keys

    def outputs(actor, critic):
        obs = {group: np.float32([actor]), "critic": np.float32([critic, 77])}
        return agent.predict(obs).item(), agent.value(obs)

    (action, value), other_actor, other_critic = outputs(1, 1), outputs(3, 1), outputs(1, 3)
    assert other_actor[0] != action == other_critic[0] and other_actor[1] == value != other_critic[1]
    assert scores() == ({(LIMIT, LIMIT)}, LIMIT)


@pytest.mark.slow
def test_its_export_takes_the_actors_group_alone():
    agent = main("--env-id", "toy_simulators:Mjlab", "--total-timesteps", "256")
    export.main(["run", "policy.onnx"])
    session = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx")
    assert session.run(None, {"obs.actor": np.float32([[2]])})[0][0] == approx(agent.predict({"actor": [2]}), abs=1e-5)


def rate_after(kl, progress=0, **changes):
    """As a share of the rate before, where the desired KL is 0.01."""
    agent = ppo_robot.Agent(Dict(actor=Box(0, 1, (1,))), Box(-1, 1, (1,)), ppo_robot.Args(**changes))
    agent.global_step = int(progress * agent.args.total_steps)
    agent.loss = lambda batch: (agent.model.head.log_std.sum(), {"losses/approx_kl": torch.tensor(kl)})
    agent.gradient_step(None)
    return agent.learning_rate / agent.args.learning_rate


@pytest.mark.parametrize(("kl", "factor"), [(0.021, 1 / 1.5), (0.01, 1), (0.004, 1.5), (0, 1)])
def test_the_rate_adapts_to_the_kl(kl, factor):
    assert rate_after(kl) == approx(factor)
    assert rate_after(kl / 4, progress=0.75) == approx(factor)
    assert rate_after(kl, progress=0.75, anneal_kl=False) == approx(factor)


@pytest.mark.parametrize(("own", "expected"), [({}, None), ({"desired_kl": 0.01}, False)])
def test_a_run_of_format_3_keeps_its_desired_kl(own, expected):
    saved = torch.load(ROOT / "tests/fixtures/format-3/ppo_continuous/checkpoint.pt")
    saved["config"] |= own
    assert migration.from_format_3(saved)["config"].get("anneal_kl") is expected


def test_a_task_of_no_installed_simulator_is_refused():
    with pytest.raises(SystemExit, match="no task of an installed mjlab or Isaac Lab"):
        main("--env-id", "Absent-Task")


@pytest.mark.slow
def test_the_real_mjlab():
    pytest.importorskip("mjlab")
    main("--env-id", "Mjlab-Cartpole-Balance", "--total-timesteps", "640", "--env-kwargs", '{"episode_length_s": 1}')
    assert 0 < read_json("run/summary.json")["eval_return"] <= 1 and metrics()[-1]["charts/episodic_length"] == 20
    assert "Episode_Reward/smooth_reward" in metrics()[-1]
