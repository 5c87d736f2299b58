"""A copy of a script, with no package."""

import csv
import shutil
import sys
from collections import deque
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers import (
    actions_for,
    checkpoint,
    count,
    edited,
    flags,
    import_copy,
    metrics,
    python,
    read_json,
    settings,
    small,
    snapshot,
    wandb_records,
    warnings,
    weights,
    without_package,
)
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import OBSERVATIONS, Count, Cue

import ppo_discrete
from benchmark import compare
from benchmark.logs.find import find_runs
from benchmark.report.groups import group_runs

NO_PACKAGE = (
    "import runpy, sys; sys.modules['plainpg'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)
SPACES = {name: x for name, x in OBSERVATIONS.items() if "pixels" not in name}
SPACES["table"] = Box(-np.inf, np.inf, (9, 9, 3)), [np.zeros((9, 9, 3), np.float32), np.ones((9, 9, 3), np.float32)]


@pytest.fixture
def lone(script):
    return without_package(script)


def assert_same_learning(script, lone, name, env_fn=None, **changes):
    options = settings(script, total_timesteps=96, **changes)
    ours, theirs = (x.train(x.Args(**options | {"run_dir": f"{x.__name__}/{name}"}), env_fn) for x in (script, lone))
    for agent in (theirs, lone.load(theirs.run_dir), lone.load(ours.run_dir), script.load(theirs.run_dir)):
        torch.testing.assert_close(agent.model.state_dict(), ours.model.state_dict(), atol=0, rtol=0)
        assert (agent.observation_space, agent.action_space) == (ours.observation_space, ours.action_space)
    one, other = (read_json(agent.run_dir / "summary.json") for agent in (ours, theirs))
    results = ["global_step", "train_return", "eval_return", "eval_return_sampled"]
    assert [other[key] for key in results] == approx([one[key] for key in results])


@pytest.mark.slow
def test_it_learns_the_same_weights_on_every_kind_of_space(script, lone):
    for name, (space, cues) in SPACES.items():
        assert_same_learning(script, lone, name, partial(Cue, space, cues, actions_for(script), [0, 1]))
    multi = [MultiDiscrete([2, 3], start=[0, -1]), MultiBinary(2)]
    for i, actions in enumerate(multi if script is ppo_discrete else [Box(0, 4, (2, 2))]):
        assert_same_learning(script, lone, i, partial(Cue, Discrete(2), [0, 1], actions, [0, 1]))


@pytest.mark.slow
def test_it_learns_the_same_weights_with_other_flags_and_at_time_limits(script, lone):
    assert_same_learning(script, lone, "registered", max_episode_steps=12, eval_deterministic=False)
    assert_same_learning(script, lone, "reused", count(script, 5, ending="truncated", reuse=True), max_episode_steps=4)
    networks = {"shared_layers": (8,), "activation": "elu", "critic_learning_rate": 0.01, "norm_obs": False}
    assert_same_learning(script, lone, "networks", **networks)
    if script.__name__ != "ppo_continuous":
        assert_same_learning(script, lone, "masks", env_id="Taxi-v4", max_episode_steps=9)


def test_it_logs_the_score_that_the_env_reports(script, lone):
    def env_fn():
        return gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(count(script, reward=50)()), np.sign)

    lone.train(lone.Args(**settings(script, env_id=script.Args.env_id)), env_fn)
    assert (read_json("run/summary.json")["train_return"], read_json("run/config.json")["env_id"]) == (150, "Count")


@pytest.mark.parametrize(
    "argv", ["--evaluate run", "--compile", "--async-envs", "--log-info cost", '--env-kwargs {"token":"a"}']
)
def test_what_it_cannot_do_is_refused_in_a_line_that_says_how_to_install(lone, argv):
    with pytest.raises(SystemExit, match=r"^error: .* needs the plainpg package: `pip install .*$"):
        lone.main(argv.split())
    assert not Path("runs").exists()


def test_images_and_vector_envs_are_refused(script, lone):
    pixels = [partial(Cue, *OBSERVATIONS[x], actions_for(script), [0, 1]) for x in ("pixels", "pixels in a dict")]
    blank_statistics = lambda: gym.wrappers.NormalizeObservation(count(script)())  # noqa: E731
    for env_fn in (*pixels, partial(gym.vector.SyncVectorEnv, [count(script)]), blank_statistics):
        with pytest.raises(lone.UserError, match="--norm-obs" if env_fn is blank_statistics else "needs the plainpg"):
            lone.train(lone.Args(**settings(script)), env_fn)


def test_a_subclass_of_normalize_observation_is_refused(script, lone):
    class Whitened(gym.wrappers.NormalizeObservation):
        pass

    with pytest.raises(lone.UserError, match="--norm-obs"):
        lone.train(lone.Args(**settings(script)), lambda: Whitened(count(script)()))


@pytest.mark.slow
def test_its_runs_are_compared_and_the_package_extends_them(script, lone, tables_only):
    for seed in (1, 2):
        argv = "--num-envs 2 --total-timesteps 2.56e2 --max-episode-steps 8 --log-every 1e2 --eval-episodes 1".split()
        argv += [] if script.__name__ == "pg_reinforce" else ["--num-steps", "16"]
        lone.main([*argv, "--env-id", small(script).env_id, "--seed", str(seed), "--run-dir", f"runs/{seed}"])
    assert [row["global_step"] // 100 for row in metrics("runs/1")] == [1, 2, 2]
    assert len(EventAccumulator("runs/1").Reload().Scalars("charts/episodic_return")) == 3
    assert compare.main(["runs", "--out", "out"]) == 0
    (row,) = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    scores = [read_json(f"runs/{seed}/summary.json")["eval_return"] for seed in (1, 2)]
    assert (row["seeds"], float(row["mean"])) == ("2", approx(np.mean(scores)))
    script.main(["--resume", "runs/1", "--total-timesteps", "320"])
    assert "not exact" in warnings("runs/1")[-1] and script.load("runs/1").global_step >= 320


def test_it_saves_an_added_network_and_needs_its_agent_again(script, lone):
    class Agent(lone.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.extra = self.learn(torch.nn.Linear(1, 1))

        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss + self.extra.bias.sum(), parts

    agent = lone.train(lone.Args(**settings(script)), agent_fn=Agent)
    spaces = agent.observation_space, agent.action_space
    assert lone.load("run", agent_fn=Agent).extra.bias == agent.extra.bias != Agent(*spaces, agent.args).extra.bias
    with pytest.raises(lone.UserError, match="agent_fn"):
        lone.load("run")


@pytest.mark.slow
def test_a_copy_in_an_empty_folder_solves_cartpole_and_logs_to_wandb():
    shutil.copy(ppo_discrete.__file__, "mine.py")
    argv = "--env-id CartPole-v1 --cuda --total-timesteps 3e4 --track --env-kwargs {} --run-dir run".split()
    python("-c", NO_PACKAGE, "mine.py", *argv)
    assert Path("run/source/mine.py").exists() and read_json("run/summary.json")["eval_return"] > 475
    history = wandb_records(next(Path("wandb").glob("offline-run-*")))["history"]
    assert [record["item"]["charts/SPS"] for record in history] == [row["charts/SPS"] for row in metrics()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_copy_that_is_killed_resumes_from_its_last_checkpoint_with_no_doubled_row(name):
    shutil.copy(ppo_discrete.__file__, "mine.py")
    argv = "--env-id toy_envs:Doomed-v0 --num-envs 2 --num-steps 16 --total-timesteps 512 --run-dir run --log-every 1"
    argv += ' --env-kwargs {"inner":"CartPole-v1"} --checkpoint-every 96 --eval-every 128 --eval-episodes 1'
    killed = python("-c", NO_PACKAGE, "mine.py", *argv.split(), env={"DOOM": f"140 {name}"}, check=False)
    assert killed.returncode and checkpoint()["global_step"] == metrics()[-1]["global_step"] == 256
    python("-c", NO_PACKAGE, "mine.py", "--resume", "run")
    assert [row["global_step"] for row in metrics()] == list(range(32, 513, 32))
    assert [row["global_step"] for row in metrics() if "eval/return" in row] == [128, 256, 384, 512]
    assert [x.step for x in EventAccumulator("run").Reload().Scalars("charts/SPS")] == list(range(32, 513, 32))
    assert warnings() == ["The resume at step 256 is not exact: it has fresh episodes."]


def test_the_package_extends_its_run_and_it_opens_the_result(script, lone):
    lone.train(lone.Args(**settings(script, anneal_lr=False)))
    finished = weights()
    script.train(script.Args(resume="run", total_timesteps=256))
    assert lone.load("run").global_step >= 256 and weights() != finished
    (kept,) = Path("run").glob("checkpoint-*.pt")
    assert {name: x.tolist() for name, x in lone.load(kept).model.state_dict().items()} == finished


def test_a_contradiction_and_a_folder_that_holds_a_run_are_refused(script, lone):
    lone.train(lone.Args(**settings(script, seed=4)))
    with pytest.raises(SystemExit, match="--seed contradicts"):
        lone.main(["--resume", "run", "--seed", "1"])
    with pytest.raises(lone.UserError, match="--resume"):
        lone.train(lone.Args(**settings(script)))


def test_a_folders_name_holds_nothing_that_windows_refuses(script, lone):
    env_id = f"gymnasium.envs:{small(script).env_id}"
    assert ":" not in lone.train(lone.Args(**settings(script, env_id=env_id, run_dir=None))).run_dir.name


def test_its_seeds_share_a_group_in_wandb(script, lone, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    for i, changes in enumerate([{"seed": 1}, {"seed": 2}, {"gamma": 0.5}]):
        lone.train(lone.Args(**settings(script, track=True, run_dir=str(i), **changes)))
    one, same, other = (call.kwargs["group"] for call in wandb.init.call_args_list)
    assert one == same != other


@pytest.mark.slow
def test_a_package_that_fails_to_import_is_an_error():
    shutil.copy(ppo_discrete.__file__, "mine.py")
    Path("plainpg.py").write_text("import a_dependency_that_is_missing")
    assert "a_dependency_that_is_missing" in python("mine.py", *flags(ppo_discrete), check=False).stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--total-timesteps 3", "--total-timesteps must be at least"),
        ("--env-id Cartpole-v1", "CartPole"),
        ("--env-id nowhere:Maze-v0", "nowhere"),
        ("--resume absent", "missing"),
        ("--num-envs 1e9 --total-timesteps 1e15", "65,536"),
        ("--env-kwargs [1]", "--env-kwargs"),
        ('--env-kwargs {"access_key":"a"}', "secret"),
        ('--env-kwargs {"credentials":["a"]}', "secret"),
        ('--env-kwargs {"headers":{"Authorization":"a"}}', "secret"),
        ('--env-kwargs {"url":"redis://me:a@db"}', "secret"),
    ],
)
def test_bad_input_gets_one_line(script, lone, argv, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        lone.main(["--env-id", small(script).env_id, *argv.split()])
    assert not Path("runs").exists()


def test_a_full_disk_gets_one_line(script, lone, monkeypatch):
    monkeypatch.setattr("os.fsync", MagicMock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(SystemExit, match="^error: .*No space left on device$"):
        lone.main(["--env-id", small(script).env_id])


class Reporting(Count):
    """It reports a score of its own, in the one info that it has."""

    def __init__(self, actions, max_tokens=0):
        super().__init__(3, actions)
        self.info = {}

    def step(self, action):
        *outcome, _ = super().step(action)
        self.info.update({"episode": {"r": 40 + self.t, "l": self.t}} if outcome[2] else {})
        return *outcome, self.info


def test_an_env_with_a_score_and_one_info_of_its_own(script, lone):
    lone.train(lone.Args(**settings(script)), partial(Reporting, actions_for(script)))
    assert [read_json("run/summary.json")[key] for key in ("train_return", "eval_return")] == [43, 43]


def test_a_time_limit_and_a_count_of_tokens_among_the_env_kwargs(script, lone, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Wordy-v0", partial(Reporting, actions_for(script)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    options = {"env_id": spec.id, "env_kwargs": {"max_episode_steps": 2, "max_tokens": 9}, "max_episode_steps": None}
    lone.train(lone.Args(**settings(script, **options)))
    assert read_json("run/summary.json")["eval_return"] == 2


def test_an_env_fn_is_told_what_its_env_is_for_and_its_secrets_are_not_written(script, lone):
    def env_fn(api_key, training=True):
        return count(script, reward=10 if training else 1)()

    lone.train(lone.Args(**settings(script)), partial(env_fn, api_key="hunter2"))
    assert [read_json("run/summary.json")[key] for key in ("train_return", "eval_return")] == [30, 3]
    assert not any(b"hunter2" in content for content in snapshot("run").values())


def test_what_it_would_get_wrong_is_refused_before_training(script, lone):
    class Agent(lone.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.window = deque()

    shared = count(script)()
    cases = {"eval_env_fn": {"a": count(script)}, "env_fn": lambda: shared, "agent_fn": Agent}
    for (name, given), message in zip(cases.items(), ["dict", "a new env", "deque"], strict=True):
        with pytest.raises(lone.UserError, match=message):
            lone.train(lone.Args(**settings(script)), **{name: given})
        assert not any(snapshot(".").get(path) for path in Path().glob("run/*"))


def interrupt(agent, row):
    if agent.global_step > 200:
        raise KeyboardInterrupt


def test_a_run_is_not_resumed_or_opened_by_an_edit_of_its_script_that_kept_the_name(script, lone):
    Path("edited").mkdir()
    with chdir("edited"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "plainpg", None)
        patch.setitem(sys.modules, script.__name__, script)  # it is put back
        mine = import_copy(script.__name__, edited(script, '"tanh": nn.Tanh', '"tanh": nn.Softsign'))
    with pytest.raises(KeyboardInterrupt):
        mine.train(
            mine.Args(**settings(script, checkpoint_every=1, learning_rate=0.1, total_timesteps=400)),
            on_iteration=interrupt,
        )
    for other in (script, lone):
        for open_it in (partial(other.load, "run"), partial(other.train, other.Args(resume="run"))):
            with pytest.raises(other.UserError, match="weights do not (fit|compute)"):
                open_it()
    assert mine.train(mine.Args(resume="run")).global_step >= 128


def test_it_extends_no_run_and_resumes_none_that_had_the_package_or_into_another_folder(script, lone):
    lone.train(lone.Args(**settings(script)))
    with pytest.raises(KeyboardInterrupt):
        script.train(small(script, run_dir="theirs", total_timesteps=400), on_iteration=interrupt)
    before = snapshot(".")
    cases = {"run --total-timesteps 256": "Extending", "theirs": "had the package", "run --run-dir b": "--run-dir"}
    for argv, message in cases.items():
        with pytest.raises(SystemExit, match=message):
            lone.main(["--resume", *argv.split()])
    assert snapshot(".") == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_said_and_recorded(script, lone, capsys):
    lone.train(lone.Args(**settings(script, cuda=True)))
    assert "no GPU" in capsys.readouterr().out and read_json("run/config.json")["device"] == "cpu"


def test_its_seeds_and_those_of_the_same_file_with_the_package_are_one_setting(script, lone, monkeypatch):
    monkeypatch.setitem(lone.SCRIPT, "script", script.SCRIPT["script"])  # our copy of it has another name
    for seed, either in enumerate([lone, script, lone]):
        either.train(either.Args(**settings(script, seed=seed, run_dir=f"runs/{seed}", exp_name="mine")))
    (group,) = group_runs(find_runs([Path("runs")], []), [])
    assert len(group.runs) == 3 and group.label == "mine"
