"""Weights & Biases, offline."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
import yaml
from helpers import (
    ROOT,
    checkpoint,
    flags,
    metrics,
    python,
    read_json,
    settings,
    stop_at,
    wandb_records,
    without_package,
)

import ppo_discrete


def offline_runs():
    return [wandb_records(folder) for folder in sorted(Path("wandb").glob("offline-run-*"))]


@pytest.mark.slow
def test_sigterm_to_wandbs_process_too_still_saves():
    code = f"""if True:
        import os, signal, subprocess, time, ppo_discrete as ppo
        def slurm(agent, row):
            if agent.global_step == 64:
                children = subprocess.run(["pgrep", "-P", str(os.getpid())], capture_output=True).stdout.split()
                assert children
                for pid in [*map(int, children), os.getpid()]:
                    os.kill(pid, signal.SIGTERM)
                time.sleep(1)
        ppo.main({flags(ppo_discrete, track=True, log_every=1)}, on_iteration=slurm)"""
    result = python("-c", code, check=False, timeout=120)
    assert result.returncode == 143 and checkpoint()["global_step"] == 64, result.stderr


@pytest.mark.slow
def test_sigterm_marks_a_preemption_and_wandbs_own_variables():
    """A sweep agent gives the run's id in the environment, and is gone when the run resumes."""
    code = "import helpers, ppo_discrete as ppo; ppo.main(on_iteration=helpers.stop_at(1))"
    env = {"WANDB_PROJECT": "mine", "WANDB_RUN_GROUP": "ours", "WANDB_TAGS": "a,b", "WANDB_RUN_ID": "fromagent"}
    result = python("-c", code, *flags(ppo_discrete, track=True), env=env | {"WANDB_SWEEP_ID": "s"}, check=False)
    assert result.returncode == 143 and "Traceback" not in result.stderr
    assert "WANDB_PROJECT" not in os.environ
    python("-m", "ppo_discrete", "--resume", "run")
    first, second = offline_runs()
    assert "preempting" in first and "preempting" not in second and first["run"][0]["tags"] == ["a", "b"]
    places = [[x["run"][0][key] for key in ("run_id", "project", "run_group")] for x in (first, second)]
    assert places == [["fromagent", "mine", "ours"]] * 2


@pytest.mark.slow
def test_wandb_gets_the_whole_run(script, monkeypatch):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    python("-m", script.__name__, *flags(script, track=True, capture_video=True, log_every=1, max_episode_steps=10))
    (folder,) = Path("wandb").glob("offline-run-*")
    records = wandb_records(folder)
    assert read_json("run/config.json").items() <= records["run"][0]["config"]["update"].items()
    assert {"glob_name": "*", "step_metric": "global_step"}.items() <= records["metric"][0].items()
    package, own = ([file["path"] for file in x["manifest"]["contents"]] for x in records["artifact"])
    assert own == [f"{script.__name__}.py"] and "runs/extras.py" in package
    history = [record["item"] for record in records["history"]]
    rows = [{name: x for name, x in row.items() if name[0] != "_"} for row in history if "charts/SPS" in row]
    assert rows == metrics() and len(history) == len(rows) + 2
    assert len(list(folder.glob("files/media/videos/eval/*.mp4"))) == 2


@pytest.mark.slow
def test_wandb_groups_seeds_and_resumes_the_same_run():
    code = f"""if True:
        import contextlib, signal, time, ppo_discrete as ppo
        base = {settings(ppo_discrete, track=True)}
        for name, changes in dict(a={{}}, b=dict(seed=2), c=dict(gamma=0.5)).items():
            stop = lambda agent, _: agent.run_dir.name == "a" and signal.raise_signal(signal.SIGTERM)
            with contextlib.suppress(SystemExit):
                ppo.train(ppo.Args(**base | changes | dict(run_dir=name)), on_iteration=stop)
        time.sleep(1)  # W&B names its folders by the second
        ppo.main(["--resume", "a"])"""
    python("-c", code)
    runs = [wandb_records(folder)["run"][0] for folder in Path("wandb").glob("offline-run-*")]
    c, a, resumed, b = sorted(runs, key=lambda run: ("gamma=0.5" not in run["display_name"], run["display_name"]))
    assert "gamma=0.5" in c["display_name"] and "gamma=0.5" in c["run_group"] and b["display_name"].endswith("seed=2")
    assert a["run_group"] == resumed["run_group"] == b["run_group"] != c["run_group"]
    assert a["run_id"] == resumed["run_id"] != b["run_id"]


def test_a_failure_to_take_the_code_does_not_stop_the_run(script, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    run = Mock(id="a", project="b", entity=None, group="c", **{"log_code.side_effect": OSError("no room")})
    monkeypatch.setitem(sys.modules, "wandb", Mock(run=None, **{"init.return_value": run}))
    script.main(flags(script, track=True))
    assert capsys.readouterr().out.count("W&B has failed (no room)") == 1 and Path("run/summary.json").exists()


@pytest.fixture
def wandb(monkeypatch):
    run = Mock(id="a", project="b", entity=None, group="c")
    monkeypatch.setitem(sys.modules, "wandb", module := Mock(run=None, **{"init.return_value": run}))
    return module


def test_code_stays_here_unless_wandb_is_told_to_take_it(script, wandb):
    script.main(flags(script, track=True))
    assert wandb.init.return_value.log.called and not wandb.init.return_value.log_code.called


@pytest.mark.parametrize("argv", [[], ["--no-track"]])
def test_a_resume_goes_on_without_wandb(script, wandb, argv):
    with pytest.raises(SystemExit):
        script.main(flags(script, track=True), on_iteration=stop_at(1))
    wandb.init.side_effect = RuntimeError("run a was deleted")
    script.main(["--resume", "run", *argv])
    assert read_json("run/summary.json")["global_step"] == 128 and wandb.init.call_count == 2 - len(argv)


@pytest.mark.slow
def test_the_users_own_run_gets_our_config_and_stays_open_and_ours_has_a_time_limit():
    code = f"""if True:
        import wandb, ppo_discrete as ppo
        mine = wandb.init(config={{"theirs": 1}})
        ppo.main({flags(ppo_discrete, track=True)})
        assert wandb.run is mine and mine.config["theirs"] == 1 and mine.config["num_steps"] == 16
        mine.log({{"later": 1}})
        mine.finish()
        limits = []
        note = lambda *_: limits.append(wandb.run.settings.finish_timeout)
        ppo.main({flags(ppo_discrete, track=True, run_dir="other")}, on_iteration=note)
        assert 0 < limits[0] < 1000 and wandb.run is None"""
    assert python("-c", code).returncode == 0


@pytest.mark.slow
def test_nothing_of_a_disabled_run_is_kept():
    python("-m", "ppo_discrete", *flags(ppo_discrete, track=True), env={"WANDB_MODE": "disabled"})
    assert checkpoint()["extras"]["tracking"]["place"] == {} and "dummy" not in str(checkpoint()["config"])


def test_ctrl_c_is_not_finished(script, wandb):
    with pytest.raises(SystemExit):
        script.main(flags(script, track=True), on_iteration=lambda *_: signal.raise_signal(signal.SIGINT))
    assert wandb.init.return_value.finish.call_args.kwargs == {"exit_code": 1}


def test_a_sweeps_run_that_is_started_again_resumes(script, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "s")
    monkeypatch.setenv("WANDB_RUN_ID", "r")
    argv, steps = [x for x in flags(script, track=True) if "run_dir" not in x], []
    with pytest.raises(SystemExit):
        script.main(argv, on_iteration=stop_at(64))
    script.main(argv, on_iteration=lambda agent, _: steps.append(agent.global_step))
    assert steps == [96, 128]
    wandb.init.return_value.resumed = True  # as on a machine that lacks the folder
    with pytest.raises(SystemExit, match="has begun before"):
        script.main([*argv, "--run-dir", "elsewhere"])


def test_a_lone_copy_runs_under_the_sweep_that_we_ship_and_names_the_axis(script, wandb):
    search = yaml.safe_load((ROOT / "benchmark/wandb_sweep.yaml").read_text())["parameters"]
    argv = [f"--{name}={x.get('value', x.get('max'))}" for name, x in search.items()]
    wandb.init.return_value = MagicMock()
    without_package(script).main(["--track", *argv, "--total-timesteps=2048", "--eval-episodes=0"])
    wandb.init.return_value.define_metric.assert_called_with("*", step_metric="global_step")


@pytest.mark.slow
def test_a_run_is_named_after_the_program_and_what_it_changes():
    Path("my_trpo.py").write_text("import ppo_discrete as ppo\nclass Agent(ppo.Agent): pass\nppo.main(agent_fn=Agent)")
    python("my_trpo.py", *"--total-timesteps 2048 --eval-episodes 0 --track".split())
    ((run,),), (folder,) = [x["run"] for x in offline_runs()], Path("runs").iterdir()
    assert run["display_name"] == "CartPole-v1 my_trpo total_timesteps=2048 seed=1" and "__my_trpo__" in folder.name
