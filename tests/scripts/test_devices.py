"""A simulated second device, and CUDA."""

import warnings

import pytest
import torch
from helpers import (
    NAMES,
    ROOT,
    actions_for,
    episodes,
    flags,
    new_python,
    python,
    small,
)
from toy_envs import Count

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.slow
@pytest.mark.parametrize("checks", [*NAMES, "examples", "planted"])
def test_on_a_simulated_device(checks):
    assert python(ROOT / "tests/device_checks.py", "gpu", checks).returncode == 0


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("checks", [*NAMES, "examples"])
def test_on_a_gpu(checks):
    assert new_python(ROOT / "tests/device_checks.py", "cuda", checks).returncode == 0


@needs_gpu
def test_a_gpu_run_repeats_and_opens_on_a_cpu(script):
    for run_dir in ("run", "again"):
        script.main(flags(script, cuda=True, run_dir=run_dir, eval_every=64 if run_dir == "again" else 0))
    assert episodes("run") == episodes("again")
    result = new_python("-m", script.__name__, "--evaluate", "run", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in result.stdout and "evaluation return" in result.stdout


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_rate_of_zero_is_finite_on_a_gpu(script, compile):
    agent = script.train(small(script, cuda=True, compile=compile, learning_rate=0))
    assert all(p.isfinite().all() for p in agent.model.parameters())


@needs_gpu
def test_the_gpu_is_not_synced_for_each_minibatch(ppo):
    def syncs(minibatches):
        args = small(ppo, cuda=True, num_minibatches=minibatches, run_dir=str(minibatches))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ppo.train(args, lambda: Count(5, actions_for(ppo)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    assert 0 < syncs(8) <= syncs(1)
