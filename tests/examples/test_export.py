"""Exporting a policy."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import edited, flags, python, small
from pytest import approx
from toy_envs import Cue

import ppo_continuous
import ppo_discrete
from examples import export, ppo_recurrent


@pytest.mark.slow
def test_an_export_equals_predict_in_a_process_with_only_torch(script):
    multi = {"ppo_discrete": MultiDiscrete([[2, 3]], start=[[1, -1]])}.get(script.__name__)
    cases = [
        (Box(-9, 9, (2, 2), np.float64), multi or Box(np.float32([0, 10]), np.float32([1, np.inf]))),
        (
            Box(0, 255, (10, 12, 3), np.uint8),
            Box(0, 9, (1,), int) if script is ppo_continuous else Discrete(3, start=5),
        ),
    ]
    expected = []
    for i, (space, actions) in enumerate(cases):
        cues = [space.sample() for _ in range(5)]
        args = small(script, run_dir=str(i), learning_rate=0.03)
        agent = script.train(args, partial(Cue, space, cues, actions, [actions.sample()] * 2))
        export.main([str(i), f"{i}.pt2"])
        expected.append([torch.tensor(np.array(x)) for x in (cues, [agent.predict(cue) for cue in cues])])
    torch.save(expected, "expected.pt")
    code = """if True:
        import sys, torch
        sys.modules.update({name: None for name in sys.modules if name.startswith("gymnasium")}, plainpg=None)
        for i, (obs, actions) in enumerate(torch.load("expected.pt")):
            program = torch.export.load(f"{i}.pt2").module()
            for size in (1, 5):
                torch.testing.assert_close(program(obs[:size]), actions[:size])"""
    assert python("-c", code).returncode == 0


def onnx_outputs(**inputs):
    export.main(["run", "policy.onnx"])
    return pytest.importorskip("onnxruntime").InferenceSession("policy.onnx").run(None, inputs)


@pytest.mark.slow
def test_onnx_holds_the_normaliser_and_the_bounds(script):
    actions = (
        Box(np.float32([0, 10]), np.float32([1, 20]))
        if script is not ppo_discrete
        else MultiDiscrete([3, 4], start=[5, -1])
    )
    cues = np.float32([[100, -3], [104, -1]])
    agent = script.train(
        small(script, learning_rate=0.1), partial(Cue, Box(-9, 200, (2,)), cues, actions, [[5, 0], [7, 2]])
    )
    obs = np.random.default_rng(0).normal(cues.mean(0), 4, (9, 2)).astype(np.float32)
    (found,) = onnx_outputs(obs=obs)
    assert found == approx(agent.predict_batch(obs), abs=1e-4) and all(map(actions.contains, found))
    assert len(np.unique(found, axis=0)) > 1


@pytest.mark.slow
def test_onnx_takes_a_mask():
    agent = ppo_discrete.train(small(ppo_discrete, env_id="Taxi-v4", max_episode_steps=9))
    masks, obs = np.eye(6, dtype=bool) | np.eye(6, k=1, dtype=bool), np.arange(6) * 70
    assert onnx_outputs(obs=obs, mask=masks)[0].tolist() == agent.predict_batch(obs, masks=masks).tolist()


@pytest.mark.slow
def test_a_recurrent_policy_in_onnx_remembers_as_the_agent_does():
    agent = train(ppo_recurrent, env_id="Pendulum-v1", max_episode_steps=9, learning_rate=0.02)
    export.main(["run", "policy.onnx"])
    session = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx")
    memory, obs, seen = np.zeros((3, 128), np.float32), np.eye(3, dtype=np.float32), []
    for t in range(4):
        actions, memory = session.run(None, {"obs": obs, "memory": memory})
        assert actions == approx(agent.predict_batch(obs, first=t == 0), abs=1e-5)
        seen.append(actions)
    assert abs(seen[0] - seen[-1]).max() > 1e-3  # the observations were the same throughout


def test_what_cannot_be_exported_is_refused():
    class Agent(ppo_discrete.Agent):
        def policy(self, step, training):
            return ppo_discrete.Categorical(-super().policy(step, training).logits)

    agent = ppo_discrete.train(small(ppo_discrete), agent_fn=Agent)
    for run, message in (("run", "agent_fn"), ("absent", "missing")):
        with pytest.raises(SystemExit, match=message):
            export.main([run, "out.pt2"])
    with pytest.raises(ValueError, match="own `policy`"):
        export.export(agent, "out.pt2")
    assert not Path("out.pt2").exists()


SUBCLASS = """
import torch, my_ppo as ppo

class Wide(ppo.Agent):
    def __init__(self, *given):
        super().__init__(*given)
        self.model.actor.append(torch.nn.Softsign())

if __name__ == "__main__":
    ppo.main(agent_fn=Wide)
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["my_ppo.py", "mine.py"])
def test_the_run_of_a_copy_or_a_subclass_is_exported_by_its_own_program(program):
    Path("my_ppo.py").write_text(edited(ppo_continuous, '"tanh": nn.Tanh', '"tanh": nn.Softsign'))
    Path("mine.py").write_text(SUBCLASS)
    python(program, *flags(ppo_continuous))
    python("-m", "examples.export", "run", "here.pt2")
    Path(program).write_text("raise SystemExit('edited since')")
    assert (
        f"run/source/{program}, with --program" in python("-m", "examples.export", "run", "x.pt2", check=False).stderr
    )
    python("-m", "examples.export", "run", "kept.pt2", "--program", f"run/source/{program}")
    assert torch.equal(*(torch.export.load(f"{x}.pt2").module()(torch.ones(2, 3)) for x in ("here", "kept")))
