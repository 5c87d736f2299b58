"""Making envs, and wrapping them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    ROOT,
    actions_for,
    count,
    episodes,
    flags,
    parse,
    python,
    read_json,
    scores,
    small,
    stop_at,
    weights,
    with_reinforce,
)
from toy_envs import Count

import pg_reinforce
import ppo_continuous

STACK = "gymnasium.wrappers:FrameStackObservation(stack_size=2)"


def test_wrappers_apply_in_order_and_again_on_resume_and_evaluation(script, capsys):
    argv = ["--env-wrappers", STACK, "gymnasium.wrappers:FlattenObservation", "gymnasium.wrappers:ClipReward(0, 0.5)"]
    script.main(flags(script, run_dir="unbroken", max_episode_steps=20) + argv)
    with pytest.raises(SystemExit):
        script.main(flags(script, max_episode_steps=20) + argv, on_iteration=stop_at(1))
    script.main(["--resume", "run"])
    script.main(["--evaluate", "run"])
    assert weights("run") == weights("unbroken") and script.load("run").observation_space.shape in [(8,), (6,)]
    assert len({line for line in capsys.readouterr().out.splitlines() if "evaluation return" in line}) == 1
    assert all(total == length for _, total, length in episodes())
    assert parse(script, [f"--env_wrappers={argv[1:]}"]).env_wrappers == tuple(argv[1:])


@pytest.mark.parametrize(
    "text",
    [
        "os:mkdir('ran')",
        "gymnasium.wrappers:TimeLimit(__import__('os').mkdir('ran'))",
        "gymnasium.wrappers:TimeLimit(5)(6)",
        "gymnasium.wrappers:TimeLimit(colour=5)",
        "gymnasium.wrappers:TimeLimit(5",
        "gymnasium.wrappers:Absent",
        "absent:Wrapper",
    ],
)
def test_a_wrapper_is_a_wrapper_with_literal_arguments(script, text):
    with pytest.raises(SystemExit, match="--env-wrappers"):
        script.main([*flags(script), "--env-wrappers", text])
    assert not [*Path().iterdir()]


def test_one_object_for_every_env_is_refused(script):
    env = count(script)()
    with pytest.raises(ValueError, match="a new env at each call"):
        script.train(small(script), lambda: gym.Wrapper(env))
    assert not Path("run").exists()


def test_a_simulator_that_allows_one_instance(script):
    only = [count(script)()]
    assert script.train(small(script, num_envs=1, eval_episodes=0), only.pop).global_step >= 128


def test_a_package_that_registers_only_on_request(script):
    Path("shy.py").write_text("def register_envs(): pass")
    with pytest.raises(SystemExit, match="Importing shy does not register it"):
        script.main(flags(script, env_id="shy:Shy/Maze-v0"))


@pytest.mark.slow
@with_reinforce
def test_an_endless_env_is_stopped_at_the_cap(script, capsys):
    script.train(
        small(script, max_episode_steps=None, num_envs=1, eval_episodes=1), lambda: Count(np.inf, actions_for(script))
    )
    assert read_json("run/summary.json")["eval_return"] == 10_000
    output = capsys.readouterr().out
    assert "1 evaluation episodes had not ended at the cap of 10,000 steps" in output
    if script is pg_reinforce:
        assert "cut at a cap of 10,000 steps" in output and {length for *_, length in episodes()} == {10_000}


@with_reinforce
def test_max_episode_steps_replaces_the_envs_limit(script):
    env_id = "Pendulum-v1" if script.__name__ == "ppo_continuous" else "MountainCar-v0"
    script.train(small(script, env_id=env_id, max_episode_steps=208, total_timesteps=416, eval_episodes=0))
    assert [length for *_, length in episodes()] == [208, 208]


@pytest.mark.slow
def test_an_env_from_the_working_directory_with_a_slash_in_its_id(script):
    entry_point = gym.spec(small(script).env_id).entry_point
    Path("my_envs.py").write_text(f"import gymnasium\ngymnasium.register('me/Maze-v0', '{entry_point}')")
    Path("elsewhere").mkdir()
    copied = Path("elsewhere/my_copy.py")
    copied.write_bytes((ROOT / f"{script.__name__}.py").read_bytes())
    python(copied, *flags(script, env_id="my_envs:me/Maze-v0", run_dir=None))
    (run,) = Path("runs").iterdir()
    assert run.name.startswith("my_envs-me-Maze-v0__my_copy__1__") and (run / "summary.json").exists()


def test_wrappers_whose_statistics_are_not_saved_are_refused(script):
    for episodes_each in (0, 2):
        with pytest.raises(SystemExit, match="--norm-obs"):
            script.main(
                flags(script, env_wrappers="gymnasium.wrappers:NormalizeObservation", eval_episodes=episodes_each)
            )
    with pytest.raises(ValueError, match="--norm-obs"):
        script.train(small(script), lambda: gym.wrappers.NormalizeObservation(count(script)()))


@pytest.mark.parametrize("wrapper", ["NormalizeReward", "ClipReward(0, 0.1)"])
def test_a_wrapper_that_changes_rewards_leaves_the_scores_in_the_envs_units(script, wrapper, capsys):
    options = {"env_id": "MountainCar-v0", "max_episode_steps": 20}
    script.main([*flags(script, **options), "--env-wrappers", f"gymnasium.wrappers:{wrapper}"])
    script.main(["--evaluate", "run"])
    assert scores() == ({(-20, 20)}, -20) and capsys.readouterr().out.count("evaluation return -20.00") == 2


@pytest.mark.parametrize("workers", [False, True])
def test_mujoco_warns_of_a_model_once_at_most(workers, capfd):
    ppo_continuous.train(small(ppo_continuous, env_id="HalfCheetah-v5", num_envs=4, async_envs=workers))
    assert "".join(capfd.readouterr()).count("deprecated") <= 1


def test_an_evaluation_env_that_can_be_made_only_once(script):
    only = [count(script, 5)()]
    script.train(small(script, eval_every=1), count(script), eval_env_fn=only.pop)
    assert read_json("run/summary.json")["eval_return"] == 5
