"""The examples, on toy envs whose answer is known."""

import ast
import shutil
from pathlib import Path

import pytest
import torch
from example_helpers import NARROW, agent_fn_of, script_of, train
from helpers import ROOT, episodes, metrics, python, stop_at, weights

import plainpg
from benchmark.compare import read_runs
from examples import (
    distill,
    export,
    grpo,
    mappo,
    ppg,
    ppo_bounded,
    ppo_lagrangian,
    ppo_mixed_actions,
    ppo_privileged,
    ppo_recurrent,
    ppo_rnd,
    ppo_symmetry,
    ppo_transformer,
    ppo_warm_start,
    trpo,
)
from plainpg import toolkit

EXAMPLES = [ppo_recurrent, ppo_rnd, ppo_lagrangian, ppo_mixed_actions, ppo_privileged, ppo_warm_start]
EXAMPLES += [ppo_bounded, ppo_transformer, trpo, grpo, ppg, distill, ppo_symmetry]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_resumes_exactly_and_evaluates(example, capsys):
    train(example, run_dir="unbroken", log_every=1)
    with pytest.raises(SystemExit):
        train(example, on_iteration=stop_at(30), eval_every=1, log_every=1)
    functions = {"agent_fn": agent_fn_of(example), "env_fn": getattr(example, "env_fn", None)}
    for option in ("--resume", "--evaluate"):
        script_of(example).main([option, "run"], example.Args, **functions)
    assert weights("run") == weights("unbroken") and episodes("run") == episodes("unbroken")
    clock = {"charts/SPS": 0, "charts/train_seconds": 0}
    assert metrics("run")[-1] | clock == metrics("unbroken")[-1] | clock
    assert (
        len(
            {
                line
                for line in capsys.readouterr().out.splitlines()
                if line.startswith(f"step {metrics()[-1]['global_step']}: eval")
            }
        )
        == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("example", [ppo_bounded, ppo_transformer, trpo, grpo, ppg, distill, ppo_symmetry])
def test_an_example_is_exported(example):
    agent = train(example)
    export.main(["run", "policy.pt2"])  # which holds it to `predict`
    obs = torch.randn(3, *agent.observation_space.shape)
    memory = {"memory": torch.zeros(3, agent.model.memory_width)} if example is ppo_transformer else {}
    found = torch.export.load("policy.pt2").module()(obs, **memory)
    torch.testing.assert_close(found[0] if memory else found, agent.predict_batch(obs, first=True))


@pytest.mark.slow
def test_an_example_runs_in_a_sweep_with_wandb_beside_a_copy_of_its_script():
    for name in ("examples/ppo_rnd.py", "ppo_discrete.py"):
        shutil.copy(ROOT / name, ".")
    sweep = ["--scripts", "ppo_rnd", "--env-ids", "CartPole-v1", "--seeds", "1", "--out", "out", "--track"]
    python("-m", "benchmark.sweep", *sweep, "--grid", "bonus-coef=0.5", "--", "--total-timesteps=64", "--num-steps=4")
    for folder in ("out/scripts/*", "out/*/*/seed-1/source"):
        assert {path.name for path in Path().glob(f"{folder}/*.py")} == {"ppo_rnd.py", "ppo_discrete.py"}


def test_examples_import_only_what_is_public_of_the_package():
    public = {"plainpg": plainpg.__all__, "plainpg.envs": plainpg.envs.__all__, "plainpg.toolkit": toolkit.__all__}
    for path in ROOT.glob("examples/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("plainpg"):
                assert {alias.name for alias in node.names} <= set(public.get(node.module, ())), path


@pytest.mark.parametrize("example", [*EXAMPLES, mappo])
@pytest.mark.slow
def test_the_seeds_of_an_example_are_one_setting(example):
    for seed in (1, 2):
        train(example, seed=seed, run_dir=f"runs/{seed}", **NARROW)
    assert read_runs("runs").groupby("setting").size().tolist() == [2]
