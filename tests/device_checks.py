"""What test_devices.py runs on a second device: python device_checks.py DEVICE CHECKS.

DEVICE is `cuda`, or `gpu` for the simulated one. CHECKS is a script's name, `examples` or `planted`.
"""

import importlib
import sys
from contextlib import ExitStack, chdir, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import NARROW, tiny
from gymnasium import spaces
from helpers import actions_for, episodes, open_envs, read_json, settings, small, stop_at, weights, without_package
from toy_envs import OBSERVATIONS, Cue, Torchy
from toy_simulators import Isaac, ManiSkill, Mjlab, VecEnv

from plainpg.runs.checkpoints import surroundings

DEVICE, WANTED = sys.argv[1:]
if SIMULATED := DEVICE == "gpu":
    from simulated_device import Mode, backend


def on_device(script, **changes):
    return small(script, **{"device": DEVICE, "total_timesteps": 64, "critic_learning_rate": 0.01} | changes)


def in_new_folder(name):
    Path(name).mkdir()
    return chdir(name)


def check_spaces(script):
    box, multi = [spaces.Box(2, 4, (2, 2))], [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
    actions = {"ppo_discrete": multi, "ppo_continuous": box}.get(script.__name__, box)
    cases = [(*x, actions_for(script)) for x in OBSERVATIONS.values()] + [(*OBSERVATIONS["tuple"], x) for x in actions]
    for i, case in enumerate(cases):
        args = on_device(script, total_timesteps=4, num_steps=2, run_dir=f"space-{i}", eval_episodes=1)
        agent = script.train(args, lambda case=case: Cue(*case, [0, 1]))
        assert {p.device.type for p in agent.model.state_dict().values()} == {DEVICE}
        assert agent.value(case[1][0]) == pytest.approx(script.load(args.run_dir).value(case[1][0]), abs=1e-5)
    args = on_device(script, run_dir="torch", max_episode_steps=None)
    script.train(args, lambda: Torchy(4, actions_for(script), device=DEVICE))
    if script.__name__ == "ppo_discrete":
        script.train(on_device(script, run_dir="masks", env_id="Taxi-v4", action_masks=True, max_episode_steps=3))


def check_resume(script, **functions):
    short = {"max_episode_steps": 10} | functions.pop("changes", {})
    make = functions.pop("make", lambda **changes: on_device(script, **changes))
    script.train(make(run_dir="unbroken", **short), **functions)
    with suppress(SystemExit):
        script.train(make(eval_every=1, eval_deterministic=False, **short), on_iteration=stop_at(1), **functions)
    assert not Path("run/summary.json").exists()
    script.train(type(make())(resume="run", device=DEVICE), **functions)
    assert weights("run") == weights("unbroken") and episodes("run") == episodes("unbroken")


def check_a_cnn_resumes(script):
    with in_new_folder("cnn"):
        check_resume(script, env_fn=partial(Cue, *OBSERVATIONS["pixels"], actions_for(script), [0, 1]))


def check_an_update_matches_the_cpus(script):
    """Each device shuffles in its own way, which with one minibatch changes only rounding."""
    rng, options = np.random.default_rng(0), {"num_minibatches": 1, "update_epochs": 4, "learning_rate": 0.01}
    options |= {"optimizer": "adam"} if script.__name__ == "ppo_continuous" else {}  # SOAP magnifies rounding
    given = spaces.Box(-9, 9, (3,)), actions_for(script)
    on_cpu, other = (script.Agent(*given, on_device(script, device=x, **options)) for x in ("cpu", DEVICE))
    for _ in range(3):
        obs = rng.normal(2, 3, (17, 2, 3)).astype(np.float32)
        for t in range(16):
            on_cpu.act(obs[t])
            other.act(obs[t])
            other.awaiting.action = on_cpu.awaiting.action
            outcome = rng.normal(size=2), obs[t + 1], [t in (5, 15), False], [False, t in (9, 15)]
            on_cpu.observe(*outcome)
            other.observe(*outcome)
        assert other.update() == pytest.approx(on_cpu.update(), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(other.model.cpu().state_dict(), on_cpu.model.state_dict(), atol=1e-4, rtol=1e-3)


def check_a_copy_alone_learns_the_same(script):
    with in_new_folder("alone"):
        lone = without_package(script)
        ours, theirs = (x.train(x.Args(**settings(script, device=DEVICE, run_dir=x.__name__))) for x in (script, lone))
        for model in (theirs.model.cpu(), lone.load(theirs.run_dir).model):
            torch.testing.assert_close(model.state_dict(), ours.model.cpu().state_dict(), atol=0, rtol=0)


def check_crossing(script):
    for first, second in ((DEVICE, "cpu"), ("cpu", DEVICE)):
        with suppress(SystemExit):
            script.train(on_device(script, device=first, run_dir=first, max_episode_steps=10), on_iteration=stop_at(1))
        assert script.train(script.Args(resume=first, device=second)).device.type == second
        env, seed = gym.make(small(script).env_id, max_episode_steps=10), script.derive_seed(1, "evaluation")
        returns = script.evaluate(script.load(first, device=first), env, 2, seed)
        assert np.mean(returns) == pytest.approx(read_json(f"{first}/summary.json")["eval_return"], rel=1e-4)


def check_waits(script):
    """One upload and one wait for each env step, and a few for an update, however many minibatches it has."""
    counts = []
    for minibatches in (1, 8):
        args = on_device(script, num_minibatches=minibatches, target_kl=None)
        args.optimizer = "adam"  # SOAP finds its bases on the host, now and then
        agent = script.Agent(spaces.Box(-9, 9, (1,)), actions_for(script), args)
        backend.waits, backend.sent = 0, []
        for t in range(8):
            agent.act([[t], [t]])
            agent.observe([1, 0], [[t + 1]] * 2, [t == 7] * 2, [False] * 2)
        assert backend.waits == len(backend.sent) == 8
        agent.update()
        counts.append(backend.waits)
    assert 8 < counts[0] == counts[1] < 8 + 40, counts


def check_collecting_from_a_simulator_never_waits(script):
    """But for REINFORCE, which must know when all episodes have ended."""
    simulators = [partial(x, 4, DEVICE) for x in (Isaac, ManiSkill, Mjlab, VecEnv) if script.__name__ != "ppo_discrete"]
    for env_fn in [*simulators, partial(Torchy, 4, actions_for(script), device=DEVICE)]:
        with ExitStack() as cleanup:
            agent = SimpleNamespace(
                args=on_device(script, max_episode_steps=None, total_timesteps=640), device=torch.device(DEVICE)
            )
            envs = open_envs(script, agent, env_fn, cleanup)
            agent = script.Agent(envs.observation_space, envs.action_space, agent.args)
            backend.waits, backend.sent = 0, []
            script.collect(agent, envs)
            assert backend.waits == len(backend.sent) == 0 or script.__name__ == "pg_reinforce", (
                backend.waits,
                backend.sent,
            )
            assert {x.device.type for step in agent.rollout for x in vars(step).values()} == {DEVICE} and envs.ended


def check_copies(script):
    """An update sends each observation and each successor once, and little else, however many epochs it has."""
    args = on_device(script, update_epochs=10, num_minibatches=4, target_kl=None)
    args.optimizer = "adam"
    agent = script.Agent(spaces.Box(-9, 9, (500,)), actions_for(script), args)
    obs = np.random.default_rng(0).normal(size=(129, 2, 500)).astype(np.float32)
    for t in range(128):
        agent.act(obs[t])
        agent.observe([1, 0], obs[t + 1], [t == 127] * 2, [False] * 2)
    backend.sent = []
    agent.update()
    assert obs[1:].nbytes <= sum(backend.sent) < 2.2 * obs.nbytes and len(backend.sent) < 60, backend.sent


def check_load_leaves_the_stream_alone(script):
    script.train(on_device(script, device="cpu", run_dir="on-cpu"))
    script.train(on_device(script, run_dir="quiet"))
    script.train(on_device(script, run_dir="loading"), on_iteration=lambda *_: script.load("on-cpu"))
    assert weights("loading") == weights("quiet")


def check_the_device_is_kept(script):
    with suppress(SystemExit):
        script.train(on_device(script, run_dir="kept", max_episode_steps=10), on_iteration=stop_at(1))
    assert script.train(script.Args(resume="kept")).device.type == read_json("kept/config.json")["device"] == DEVICE


def check_examples():
    for name in (
        "ppo_recurrent",
        "ppo_rnd",
        "ppo_lagrangian",
        "ppo_mixed_actions",
        "ppo_privileged",
        "ppo_warm_start",
        "ppo_level_replay",
    ):
        with in_new_folder(name):
            example = importlib.import_module(f"examples.{name}")
            make = partial(lambda example, **x: example.Args(**tiny(example, device=DEVICE, **NARROW, **x)), example)
            check_resume(example.ppo, make=make, agent_fn=example.Agent, env_fn=getattr(example, "env_fn", None))


def check_planted():
    """Each mix-up of devices is one that the checks catch."""
    import ppo_discrete as script

    step, make_normaliser = script.Agent.gradient_step, script.Normaliser.__init__

    def with_a_std_that_stays_behind(self, shape, double=False):
        make_normaliser(self, shape, double)
        del self.std
        self.std = torch.ones(shape)

    def with_a_wait(self, batch):
        return {name: x for name, x in step(self, batch).items() if x.item() is not None}

    planted = [
        (script.Agent, "tensor", lambda self, x: torch.as_tensor(x), check_waits),
        (script, "in_kind", lambda actions, obs: actions.numpy(), check_waits),
        (
            script.Agent,
            "store",
            lambda self, step, infos: step.done.any().item(),
            check_collecting_from_a_simulator_never_waits,
        ),
        (script.Normaliser, "__init__", with_a_std_that_stays_behind, check_waits),
        (script.Agent, "gradient_step", with_a_wait, check_waits),
        (surroundings, "set_random_state", lambda *_: None, partial(check_resume, changes={"total_timesteps": 128})),
        (script.Agent, "values", lambda self, batch: self.model.value(self.tensor(batch.obs.cpu())), check_copies),
    ]
    for i, (owner, name, wrong, check) in enumerate(planted):
        caught = pytest.raises((AssertionError, RuntimeError, TypeError))
        with in_new_folder(str(i)), patch.object(owner, name, wrong), caught:
            check(script)


CHECKS = (
    [check_waits, check_copies, check_collecting_from_a_simulator_never_waits] if SIMULATED else []
)  # only that device counts them
CHECKS += [check_an_update_matches_the_cpus, check_spaces, check_resume, check_a_cnn_resumes, check_crossing]
CHECKS += [check_a_copy_alone_learns_the_same, check_load_leaves_the_stream_alone, check_the_device_is_kept]

if __name__ == "__main__":
    with Mode() if SIMULATED else nullcontext():
        if WANTED in ("planted", "examples"):
            globals()[f"check_{WANTED}"]()
        else:
            for check in CHECKS:
                check(importlib.import_module(WANTED))
