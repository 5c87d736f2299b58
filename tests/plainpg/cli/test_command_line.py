"""What people type."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    actions_for,
    checkpoint,
    flags,
    parse,
    python,
    read_json,
    small,
    snapshot,
    stop_at,
    with_reinforce,
)
from toy_envs import Count

import pg_a2c
import ppo_continuous
import ppo_discrete


@pytest.fixture
def refusal(capsys):
    """Run a command that must be refused before it writes anything, and give its message."""

    def run(script, *argv):
        before = snapshot("."), sorted(Path().rglob("*"))
        with pytest.raises(SystemExit) as stop:
            script.main(list(argv))
        assert stop.value.code not in (0, None) and (snapshot("."), sorted(Path().rglob("*"))) == before
        return " ".join(f"{stop.value.code} {capsys.readouterr().err}".replace("│", " ").split())

    return run


@pytest.mark.parametrize(
    ("argv", "name", "value"),
    [
        (["--total-timesteps", "1e6"], "total_timesteps", 1_000_000),
        (["--total-timesteps=2.5e5"], "total_timesteps", 250_000),
        (["--total-timesteps", "1_000_000"], "total_timesteps", 1_000_000),
        (["--max-episode-steps", "1e3"], "max_episode_steps", 1000),
        (["--seed", "9007199254740993"], "seed", 9007199254740993),
        (["--env_id", "a_b:C-v0"], "env_id", "a_b:C-v0"),
        (["--cuda"], "cuda", True),
        (["--no-cuda"], "cuda", False),
        (["--cuda", "true"], "cuda", True),
        (["--anneal_lr=False"], "anneal_lr", False),
        (["--actor_layers=[32, 8]"], "actor_layers", (32, 8)),
        (["--actor-layers", "32", "8", "--seed", "2"], "actor_layers", (32, 8)),
        (["--actor_layers=[]"], "actor_layers", ()),
        (["--max_grad_norm=None"], "max_grad_norm", None),
        (["--exp-name=-1e3=true"], "exp_name", "-1e3=true"),
        (["--exp-name", "1e3"], "exp_name", "1e3"),
        (["--env-kwargs", '{"is_slippery": false}'], "env_kwargs", {"is_slippery": False}),
        (["--env-kwargs", "{'is_slippery': False}"], "env_kwargs", {"is_slippery": False}),
    ],
)
def test_spellings(script, argv, name, value):
    assert getattr(parse(script, argv), name) == value


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--env-id", "Cartpole-v1"], "CartPole"),
        (["--env-id", "Elsewhere/Maze-v0"], "name its module"),
        (["--env-id", "nowhere:Maze-v0"], "no module `nowhere`"),
        (["--env-kwargs", '{"colour": 1}'], "colour"),
        (["--env-kwargs", "colour=1"], "JSON or Python dict"),
        (["--env-kwargs", "[1]"], "--env-kwargs"),
        (["--gamma", "1.5"], "--gamma"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--learning-rate", "-1"], "--learning-rate"),
        (["--ent-coef", "inf"], "--ent-coef"),
        (["--num-envs", "0"], "--num-envs"),
        (["--num-envs", "2.5"], "--num-envs"),
        (["--actor-layers", "0"], "--actor-layers"),
        (["--total-timesteps", "1"], "--total-timesteps"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--render"], "--evaluate"),
        (["--num-envs", "1e11", "--total-timesteps", "1e15"], "too many separate envs"),
        (["--resume", "absent"], "missing"),
        (["--actor-layers", "1e7", "1e7"], "Out of memory"),
        (["--native-envs", "--num-envs", "1e13", "--total-timesteps", "1e16"], "Out of memory"),
        (["--num-envs", "1e6", "--total-timesteps", "1e9", "--max-episode-steps", "1"], "--num-envs"),
        (["--log-info", "length"], "overwrite"),
        (["--env-id", "toy_game"], "ppo_multi_agent"),
        (["--init-from", "absent"], "missing"),
    ],
)
@with_reinforce
def test_bad_input_is_refused(script, refusal, argv, message):
    assert message in refusal(script, "--env-id", small(script).env_id, *argv)


@pytest.mark.slow
def test_a_refusal_has_no_traceback(script):
    result = python("-m", script.__name__, "--env-id", "Cartpole-v1", check=False)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1


def test_an_endless_rollout_is_refused(bootstrapping, refusal):
    assert "1,000,000" in refusal(bootstrapping, "--num-steps", "1e9", "--total-timesteps", "1e12")


def test_more_minibatches_than_samples_are_refused(ppo, refusal):
    assert "--num-minibatches" in refusal(ppo, *flags(ppo, num_minibatches=33))


def test_the_wrong_ppo_script_names_the_right_one(refusal):
    assert "Use ppo_continuous.py" in refusal(ppo_discrete, "--env-id", "Pendulum-v1")
    assert "Use ppo_discrete.py" in refusal(ppo_continuous, "--env-id", "CartPole-v1")


def test_masks_need_an_env_that_gives_them(refusal):
    assert 'info["action_mask"]' in refusal(ppo_discrete, "--action-masks")


def test_a_missing_extra_is_refused_with_its_install_command(script, refusal, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert 'pip install "gymnasium[box2d]"' in refusal(script, "--env-id", "LunarLander-v3")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "pip install 'imageio[ffmpeg]'" in refusal(script, *flags(script, capture_video=True))


@pytest.mark.parametrize("installed", [False, True])
def test_track_needs_wandb_and_a_login(script, refusal, monkeypatch, installed):
    class LoggedOut:  # a real login attempt could reach the network
        def init(**options):
            raise RuntimeError("No API key configured")

    monkeypatch.setitem(sys.modules, "wandb", LoggedOut if installed else None)
    message = refusal(script, *flags(script, track=True))
    assert "wandb login" in message and "WANDB_MODE=offline" in message


def test_an_exception_in_the_users_env_keeps_its_traceback(script):
    gym.register("Broken-v0", lambda: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            script.main(flags(script, env_id="Broken-v0"))
    finally:
        del gym.registry["Broken-v0"]


def test_the_start_up_line(bootstrapping, capsys):
    bootstrapping.main(flags(bootstrapping, total_timesteps=100, cuda=True))
    lines = capsys.readouterr().out.splitlines()
    assert ("no GPU" in lines[0]) != torch.cuda.is_available()
    (line,) = [line for line in lines if "parameters" in line]
    assert " 96 steps | run" in line and "Box(" in line and read_json("run/summary.json")["global_step"] == 96


def test_env_kwargs_reach_the_env_and_are_saved(discrete):
    discrete.main(flags(discrete, env_id="FrozenLake-v1", env_kwargs='{"map_name": "8x8"}'))
    assert discrete.load("run").observation_space.n == 64
    assert read_json("run/config.json")["env_kwargs"] == {"map_name": "8x8"}


def test_numpy_numbers_and_paths_in_args_can_be_saved(script):
    changes = {"learning_rate": np.float64(0.01), "seed": np.int64(3), "run_dir": Path("run"), "actor_layers": [8]}
    script.train(small(script, total_timesteps=1e2, **changes))
    assert script.load(Path("run")).args.actor_layers == (8,)


def test_a_directory_that_holds_a_run_is_refused(script, refusal):
    script.main(flags(script))
    assert "--resume" in refusal(script, *flags(script))


@pytest.mark.parametrize("option", ["--resume", "--evaluate", "--init-from"])
def test_bad_checkpoints_are_refused(script, refusal, option):
    script.main(flags(script))
    path, saved = Path("run/checkpoint.pt"), checkpoint()
    whole = path.read_bytes()

    class Code:
        def __reduce__(self):
            return open, ("ran", "w")

    for content, message in [
        (whole[: len(whole) // 2], "cut short"),
        (b"", "cut short"),
        ({"weight": torch.ones(1)}, "not a plainpg checkpoint"),
        (saved | {"extra": Code()}, "not a plainpg checkpoint"),
        (saved | {"algorithm": "pg_other"}, "pg_other.py"),
        (saved | {"format_version": 99}, "newer format"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        others = flags(script, run_dir="new") if option == "--init-from" else []
        assert message in refusal(script, option, "run", *others)


def test_a_flag_that_contradicts_the_saved_run_is_refused(script, refusal):
    script.main(flags(script, seed=5, anneal_lr=False))
    for argv in (["--seed", "1"], ["--anneal-lr"], ["--total-timesteps=96"], ["--run-dir", "other"]):  # defaults too
        assert f"{argv[0].split('=')[0]} " in refusal(script, "--resume", "run", *argv)
    assert "contradicts" in refusal(script, "--evaluate", "run", "--activation", "relu")
    assert "spaces" in refusal(script, "--evaluate", "run", "--env-id", "MountainCarContinuous-v0")
    assert "do not fit" in refusal(script, *flags(script, init_from="run", run_dir="new", activation="relu"))
    assert "do not fit" in refusal(script, *flags(script, init_from="run", run_dir="new", actor_layers=(5,)))
    with pytest.raises(ValueError, match="--gamma"):
        script.train(script.Args(resume="run", gamma=0.5))


def test_a_run_from_python_functions_is_not_opened_without_them(script, refusal):
    def model_fn(*given):
        model = script.ActorCritic(*given)
        model.actor[1] = torch.nn.ReLU()  # the same weights would load into the wrong network
        return model

    agent = script.train(small(script), lambda: Count(3, actions_for(script)), model_fn)
    assert read_json("run/config.json")["env_id"] == "Count" or script is ppo_continuous
    Path("run/summary.json").unlink()
    assert "env_fn" in refusal(script, "--resume", "run") and "env_fn" in refusal(script, "--evaluate", "run")
    with pytest.raises(ValueError, match="model_fn"):
        script.load("run")
    assert script.load("run", model_fn).predict([1]) == agent.predict([1])


@pytest.mark.parametrize(("envs", "budget", "steps"), [(8, 128, 16), (2, 16, 8), (16, 1023, 63), (4, 256, 64)])
def test_a2cs_default_rollout_shrinks_to_a_small_budget(envs, budget, steps, capsys):
    assert pg_a2c.Args(num_envs=envs, total_timesteps=budget).num_steps == steps
    assert (f"--num-steps is {steps}" in capsys.readouterr().out) == (steps < 64)
    for refused in ({"total_timesteps": 8 * envs - 1}, {"total_timesteps": budget, "num_steps": 128}):
        with pytest.raises(ValueError, match="--total-timesteps"):
            pg_a2c.train(pg_a2c.Args(num_envs=envs, **refused))


def test_a_subclass_of_args_gets_the_whole_command_line(script, capsys):
    @dataclass
    class Args(script.Args):
        rounds: int = 1

    class Agent(script.Agent):
        pass

    main = partial(script.main, args_type=Args, agent_fn=Agent)
    with pytest.raises(SystemExit):
        main([*flags(script), "--rounds", "2e3"], on_iteration=stop_at(1))
    with pytest.raises(SystemExit, match="--rounds contradicts"):
        main(["--resume", "run", "--rounds", "3"])
    with pytest.raises(SystemExit, match="lacks the run's arguments"):
        script.main(["--resume", "run"])
    main(["--resume", "run"])
    main(["--evaluate", "run"])
    assert capsys.readouterr().out.count("evaluation return") == 2
    assert script.load("run", agent_fn=Agent).args.rounds == read_json("run/config.json")["rounds"] == 2000
