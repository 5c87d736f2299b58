"""Nothing lost: loading, stopping and resuming."""

import errno
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    actions_for,
    checkpoint,
    episodes,
    every_script,
    flags,
    metrics,
    python,
    read_json,
    small,
    snapshot,
    stop_at,
    weights,
)
from pytest import approx
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Count, Noisy

import ppo_discrete


def doomed(script, inner=None, **changes):
    inner = inner or small(script).env_id
    intervals = {"checkpoint_every": 96, "log_every": 50, "eval_every": 150, "total_timesteps": 512}
    env = {"env_id": "toy_envs:Doomed-v0", "env_kwargs": {"inner": inner}, "max_episode_steps": 23}
    return flags(script, **intervals | env | changes)


def assert_same_run(one, other):
    assert weights(one) == weights(other)
    assert Path(one, "episodes.csv").read_bytes() == Path(other, "episodes.csv").read_bytes()
    timings = {"charts/SPS": 0, "charts/train_seconds": 0}
    assert [row | timings for row in metrics(one)] == [row | timings for row in metrics(other)]
    steps = [row["global_step"] for row in metrics(one)]
    assert [event.step for event in EventAccumulator(other).Reload().Scalars("charts/SPS")] == steps
    (servers_own := plugin_event_accumulator.EventAccumulator(other)).Reload()
    assert [event.step for event in servers_own.Tensors("charts/SPS")] == steps


def backdate_events():
    """TensorBoard reads its files in the order of their names, which hold the second that each began in."""
    for i, path in enumerate(sorted(Path("run").glob("events.*"))):
        path.rename(f"run/events.out.tfevents.{i:010d}")


def resume(script, *argv):
    backdate_events()
    script.main(["--resume", "run", *argv])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "async_envs"), [("SIGINT", True), ("SIGTERM", True), ("SIGKILL", False)])
def test_a_signalled_run_resumes_to_the_unbroken_one(script, name, async_envs):
    script.main(doomed(script, run_dir="unbroken"))
    doom = {"DOOM": f"140 {name}", "DOOM_ONCE": "sent"}
    result = python("-m", script.__name__, *doomed(script, async_envs=async_envs), env=doom, check=False)
    assert 0 < checkpoint()["global_step"] < 512 and not Path("run/summary.json").exists()
    if name == "SIGKILL":  # as if it had come in the middle of a row and of a save
        assert result.returncode == -signal.SIGKILL
        for file in ("episodes.csv", "metrics.jsonl", "checkpoint.pt.tmp"):
            with Path("run", file).open("a") as log:
                log.write("12")
    else:
        assert result.returncode == 128 + getattr(signal, name) and "Traceback" not in result.stderr
        assert f"{script.__name__}.py --resume run" in result.stdout
    resume(script)
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_a_killed_mujoco_run_resumes_to_the_unbroken_one(continuous):
    continuous.main(doomed(continuous, "Hopper-v5", run_dir="unbroken"))
    python("-m", continuous.__name__, *doomed(continuous, "Hopper-v5"), env={"DOOM": "140 SIGKILL"}, check=False)
    assert 0 < checkpoint()["global_step"] < 512
    resume(continuous, "--device", "cpu", "--seed", "1")
    assert_same_run("unbroken", "run")


@every_script
def test_a_run_may_be_stopped_after_every_iteration(script):
    script.train(small(script, run_dir="unbroken", log_every=50))
    args, stops = small(script, log_every=50), 0
    while not Path("run/summary.json").exists():
        try:
            script.train(args, on_iteration=stop_at(0))
        except SystemExit:
            backdate_events()
            args, stops = script.Args(resume="run"), stops + 1
    assert stops >= 2 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_same_run("unbroken", "run")


def test_a_second_ctrl_c_stops_at_once(script):
    def twice(agent, row):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    script.train(small(script, run_dir="unbroken"))
    with pytest.raises(KeyboardInterrupt):
        script.train(small(script), on_iteration=twice)
    assert checkpoint()["global_step"] == 0
    resume(script)
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_a_crashed_worker_ends_the_run():
    code = """if True:
        import os, gymnasium as gym, ppo_discrete as ppo
        class Crash(gym.Wrapper):
            def step(self, action): os._exit(1)
        ppo.train(ppo.Args(async_envs=True, num_envs=2), lambda: Crash(gym.make("CartPole-v1")))"""
    assert python("-c", code, check=False, timeout=120).returncode == 1


def test_an_env_that_replay_cannot_restore_starts_afresh(script, capsys):
    def env_fn():
        return Noisy(gym.make(small(script).env_id))

    with pytest.raises(SystemExit):
        script.train(small(script), env_fn, on_iteration=stop_at(1))
    before = episodes()
    script.train(script.Args(resume="run"), env_fn)
    assert "fresh episodes" in capsys.readouterr().out and "not exact" in read_json("run/summary.json")["warnings"][0]
    assert episodes()[: len(before)] == before and read_json("run/summary.json")["global_step"] >= 128


@pytest.mark.parametrize("make_rng", [np.random.RandomState, lambda seed: np.random.Generator(np.random.MT19937(seed))])
def test_an_env_with_another_kind_of_generator_still_saves_and_resumes(script, make_rng):
    class Ported(Count):
        def reset(self, *, seed=None, options=None):
            self.np_random = self.np_random if seed is None else make_rng(seed)
            return super().reset()

    with pytest.raises(SystemExit):
        script.train(small(script), lambda: Ported(3, actions_for(script)), on_iteration=stop_at(1))
    assert script.train(script.Args(resume="run"), lambda: Ported(3, actions_for(script))).global_step >= 128


def test_resuming_a_finished_run_changes_nothing(script, capsys):
    script.main(flags(script))
    before = snapshot(".")
    script.main(["--resume", "run"])
    assert "already finished" in capsys.readouterr().out and snapshot(".") == before


def test_a_run_killed_just_before_its_summary_gets_it(script):
    script.main(flags(script))
    expected = read_json("run/summary.json"), metrics()
    Path("run/summary.json").unlink()
    script.main(["--resume", "run"])
    assert (read_json("run/summary.json"), metrics()) == expected


@pytest.mark.slow
def test_a_new_process_loads_the_same_policy_and_statistics(script):
    script.main(flags(script))
    before, score = snapshot("."), read_json("run/summary.json")
    output = python("-m", script.__name__, "--evaluate", "run").stdout
    assert f"{score['eval_return']:,.2f} ± {score['eval_stderr']:,.2f}" in output and snapshot(".") == before
    agent = script.load("run")
    returns = script.evaluate(agent, script.make_env(agent.args), 2, script.derive_seed(1, "evaluation"))
    assert (np.mean(returns), abs(returns[0] - returns[1]) / 2) == approx((score["eval_return"], score["eval_stderr"]))
    assert {name: x.tolist() for name, x in agent.model.state_dict().items()} == weights()


def test_render_shows_the_episodes(script, monkeypatch):
    script.main(flags(script))
    modes = []
    kind = type(gym.make(small(script).env_id).unwrapped)
    monkeypatch.setattr(kind, "render", lambda env: modes.append(env.render_mode))
    script.main(["--evaluate", "run", "--render", "--eval-episodes", "1"])
    assert len(modes) > 5 and set(modes) == {"human"}


@pytest.mark.parametrize("source", ["observation", "reward"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@every_script
def test_a_nan_from_the_env_stops_the_run(script, source, bad):
    class Spoilt(Count):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            spoil = bad if self.steps_taken == 40 else 0
            return (obs + spoil, reward, *rest) if source == "observation" else (obs, reward + spoil, *rest)

    with pytest.raises(ValueError, match=f"NaN or infinite {source} at step 80"):
        script.train(small(script, checkpoint_every=32), lambda: Spoilt(16, actions_for(script)))
    assert script.load("run").global_step == 64


@every_script
def test_a_nan_loss_stops_the_run(script):
    def spoil(agent, row):
        if agent.global_step == 96:
            agent.model.critic[-1].bias.data.fill_(3e38)

    with pytest.raises(ValueError, match="NaN or infinite loss or gradient at step 128"), np.errstate(all="ignore"):
        script.train(small(script, checkpoint_every=64), lambda: Count(16, actions_for(script)), on_iteration=spoil)
    assert script.load("run").global_step == 64


def test_a_full_disk_keeps_the_earlier_checkpoint(script, monkeypatch):
    sync = os.fsync

    def full(descriptor):
        if Path("run/checkpoint.pt.tmp").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    def fill(agent, row):
        if agent.global_step > 64:
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(ValueError, match="Cannot write to run: No space left"):
        script.train(small(script, checkpoint_every=32), lambda: Count(16, actions_for(script)), on_iteration=fill)
    assert script.load("run").global_step == 64 and not Path("run/checkpoint.pt.tmp").exists()


def test_runs_started_in_the_same_second_get_their_own_directories(script, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    for _ in range(2):
        script.train(small(script, run_dir=None))
    assert len(list(Path("runs").glob("*/summary.json"))) == 2


def test_no_save_model_writes_no_checkpoint(script):
    script.main(flags(script, save_model=False))
    assert Path("run/summary.json").exists() and not Path("run/checkpoint.pt").exists()


def test_a_run_from_a_named_gpu_resumes_without_one():
    with pytest.raises(SystemExit):
        ppo_discrete.train(small(ppo_discrete), on_iteration=stop_at(1))
    saved = checkpoint()
    saved["config"]["device"] = "cuda:7"
    torch.save(saved, "run/checkpoint.pt")
    ppo_discrete.main(["--resume", "run"])
    assert ppo_discrete.load("run").global_step == 128
