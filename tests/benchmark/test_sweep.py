"""benchmark.sweep, on this machine."""

import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import (
    ROOT,
    checkpoint,
    flags,
    python,
    read_json,
    snapshot,
    wait_for,
    weights,
)

import ppo_discrete
from benchmark.compare import read_runs
from benchmark.logs.own import read_archive
from benchmark.logs.runs import EVALUATION, TRAINING
from benchmark.results import classic, suite
from benchmark.sweep import command as sweep
from benchmark.sweep import slurm

# Stands in for a script where only the sweep's own logic is under test, and starts a hundred times faster.
STUB = """
import json, os, pathlib, sys
import sibling
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])
run = pathlib.Path(flags.get("resume") or flags["run-dir"])
run.mkdir(parents=True, exist_ok="resume" in flags)
with open("calls", "a") as calls:
    calls.write(json.dumps(flags | {"threads": os.environ["OMP_NUM_THREADS"]}) + "\\n")
if flags["seed"] == "2" and not os.path.exists("mended"):
    sys.exit("seed 2 is cursed")
(run / "summary.json").write_text("{}")
"""
STUB_SWEEP = ["--scripts", "my folder/my $ppo.py", "--env-ids", "a:b/C-v0", "--out", "out put", "--workers", "2"]


@pytest.fixture
def stub():
    Path("my folder").mkdir()
    Path("my folder/sibling.py").touch()
    Path("my folder/my $ppo.py").write_text(STUB)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield Path("my folder/my $ppo.py")
    for number, handler in handlers.items():
        signal.signal(number, handler)


def new_calls():
    calls = [json.loads(line) for line in Path("calls").read_text().splitlines()]
    Path("calls").write_text("")
    return calls


def test_a_failed_run_is_listed_and_only_it_is_run_again(stub, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert sweep.main(STUB_SWEEP) == 1
    assert sorted((call["seed"], call["threads"]) for call in new_calls()) == [("1", "1"), ("2", "1"), ("3", "1")]
    assert "FAILED my $ppo.py on a:b/C-v0, seed 2: seed 2 is cursed" in capsys.readouterr().out
    Path("mended").touch()
    assert sweep.main(STUB_SWEEP) == 0 and [call["seed"] for call in new_calls()] == ["2"]
    assert sweep.main(STUB_SWEEP) == 0 and new_calls() == []


def test_other_flags_or_an_edit_make_new_runs(stub):
    command = [*STUB_SWEEP, "--seeds", "1", "1"]
    sweep.main(command)
    sweep.main([*command, "--track", "--", "--gamma=0.5"])
    stub.write_text(STUB + "# edited")
    sweep.main(command)
    calls = new_calls()
    assert len({call["run-dir"] for call in calls}) == len(calls) == 3 and "track" in calls[1]


def test_a_grid_runs_every_combination_and_text_stays_text(stub, capsys):
    grid = ["--grid", "actor_layers=[64, 64],[8]", "init-log-std=-1,0"]
    command = [*STUB_SWEEP, "--seeds", "1", *grid, "--", "--exp-name=$(touch ran) 'a' | \"b\""]
    before = snapshot(".")
    assert sweep.main(["--dry-run", *command]) == 0 and snapshot(".") == before
    for line in capsys.readouterr().out.splitlines():
        subprocess.run(line, shell=True, check=True)
    calls = new_calls()
    expected = [("[64, 64]", "-1"), ("[64, 64]", "0"), ("[8]", "-1"), ("[8]", "0")]
    assert [(call["actor-layers"], call["init-log-std"]) for call in calls] == expected
    assert {call["exp-name"] for call in calls} == {"$(touch ran) 'a' | \"b\""} and not Path("ran").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--scripts", "absent"], "no script `absent`"),
        (["--", "--seed", "4"], "--seeds"),
        (["--grid", "gamma"], "FLAG=A,B"),
        (["--grid", "gamma=0,1", "--", "--gamma", "1"], "given twice"),
        (["--workers", "0"], "--workers"),
        (["--partition", "gpu"], "needs --slurm"),
        (["--slurm"], "sbatch"),
    ],
)
def test_bad_input_is_refused(stub, capsys, monkeypatch, argv, message):
    monkeypatch.setenv("PATH", "")
    assert sweep.main([*STUB_SWEEP, *argv]) == 2
    assert message in capsys.readouterr().err and not Path("out put").exists()


@pytest.mark.slow
def test_ctrl_c_leaves_checkpoints_and_no_orphans_and_the_sweep_then_resumes():
    flags = shlex.split("--total-timesteps 4096 --num-envs 2 --num-steps 32 --update-epochs 1 --eval-episodes 1")
    command = shlex.split("-m benchmark.sweep --scripts ppo_discrete --seeds 1 2 --workers 2")
    command += ["--env-ids", "toy_envs:Gated-v0", "--out", "out", "--", *flags]
    process = subprocess.Popen([sys.executable, *command], start_new_session=True)
    wait_for(Path("reached").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 130
    assert subprocess.run(["pgrep", "-s", str(process.pid)], capture_output=True).stdout == b""
    assert any(0 < checkpoint(path.parent)["global_step"] < 4096 for path in Path().glob("out/*/*/*/checkpoint.pt"))

    Path("open").touch()
    assert "2 of 2 runs finished" in python(*command).stdout
    assert any("Resuming" in path.read_text() for path in Path().glob("out/*/*/*.log"))
    for seed in (1, 2):
        ppo_discrete.main([*flags, "--seed", str(seed), "--run-dir", str(seed)])
        assert weights(*Path().glob(f"out/*/*/seed-{seed}")) == weights(str(seed))


def test_a_run_that_outlived_its_sweep_is_waited_for(stub, capsys, monkeypatch):
    stub.write_text(f"import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n{STUB}")
    (job,) = sweep.plan(sweep.make_parser().parse_args([*STUB_SWEEP, "--seeds", "1"]), [])
    job.freeze()
    process, start = job.start(), type(job).start

    def start_and_release(self):
        try:
            return start(self)
        finally:
            Path("go").touch()

    monkeypatch.setattr(type(job), "start", start_and_release)
    assert sweep.main([*STUB_SWEEP, "--seeds", "1"]) == 0 and "Waiting for it" in capsys.readouterr().out
    assert process.wait() == 0 and len(new_calls()) == 1


def test_a_run_that_ignores_slurms_warning_is_killed_in_time_for_the_requeue(stub, monkeypatch):
    stub.write_text("import signal, time; signal.signal(15, signal.SIG_IGN); open('deaf', 'w'); time.sleep(1000)")
    (job,) = sweep.plan(sweep.make_parser().parse_args([*STUB_SWEEP, "--seeds", "1"]), [])
    job.freeze()
    task, process = slurm.Task(job), job.start()
    task.pid = process.pid
    wait_for(Path("deaf").exists)
    monkeypatch.setattr(slurm, "SAVING_SECONDS", 0.2)
    assert task.checkpoint().function.job == job
    with pytest.raises(ProcessLookupError):
        os.kill(process.pid, 0)


@pytest.mark.slow
def test_the_command_that_a_wandb_agent_builds_runs():
    config = yaml.safe_load((ROOT / "benchmark/wandb_sweep.yaml").read_text())
    drawn = {name: x.get("value", x.get("values", [x.get("min")])[-1]) for name, x in config["parameters"].items()}
    drawn["total_timesteps"] = 2048
    macros = {
        "${env}": ["/usr/bin/env"],
        "${interpreter}": [sys.executable],
        "${program}": [str(ROOT / config["program"])],
        "${args}": [f"--{name}={value}" for name, value in drawn.items()],
    }
    short = ["--max-episode-steps=50", "--run-dir=run"]
    subprocess.run([word for part in config["command"] for word in macros.get(part, [part])] + short, check=True)
    assert drawn.items() <= read_json("run/config.json").items() and list(Path("wandb").glob("offline-run-*"))
    assert config["metric"]["name"] in Path("run/metrics.jsonl").read_text()


def test_an_edit_to_a_script_that_is_imported_through_an_example_makes_new_runs_and_jobs_get_frozen_code(stub):
    Path("recipes").mkdir()
    Path("recipes/__init__.py").touch()
    Path("recipes/unused.py").touch()
    Path("recipes/idea.py").write_text("import base")
    Path("base.py").write_text("ALGORITHM = 'base'")
    stub.write_text(f"from recipes import idea, unused\nassert 'scripts' in idea.base.__file__\n{STUB}")
    for calls, edit in ((1, ""), (0, ""), (1, "  # edited")):
        Path("base.py").write_text(f"ALGORITHM = 'base'{edit}")
        assert sweep.main([*STUB_SWEEP, "--seeds", "1"]) == 0 and len(new_calls()) == calls


@pytest.mark.slow
def test_the_suite_keeps_each_sides_runs_and_does_not_repeat_them(stub, monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(suite, "SEEDS", {"ours": [31], "sb3": [31], "zoo": [31]})
    monkeypatch.setattr(suite, "ENVS", {"ppo_discrete": ["Taxi-v4"]})
    argv = ["--archive", "kept.jsonl", "--scale", "0.014"]
    assert suite.main([*argv, "--sides", "zoo"]) == 0 and not Path("kept.jsonl").exists()  # it has nothing for Taxi
    monkeypatch.setattr(suite, "UNTUNED", [])
    assert suite.main([*argv, "--out", "first"]) == suite.main([*argv, "--out", "second"]) == 0
    runs = read_archive(Path("kept.jsonl"), [])
    assert [run.name for run in runs] == ["ppo_discrete", "SB3 PPO", "Zoo PPO"] and not Path("second").exists()
    assert runs[0].config["action_masks"] is False  # as on the other sides
    assert all(run.score(EVALUATION) < 0 and len(run.curve(TRAINING)) for run in runs)


@pytest.mark.parametrize("module", ["a.py", "maps.py", "wrapping.py", "my folder/sibling.py"])
def test_an_edit_to_any_local_module_makes_new_runs(stub, module):
    Path("a.py").write_text("import maps")
    Path("maps.py").touch(), Path("wrapping.py").touch()
    for calls, edit in ((1, ""), (0, ""), (1, "  # edited")):
        Path(module).write_text(Path(module).read_text() + edit)
        assert sweep.main([*STUB_SWEEP, "--seeds", "1", "--", "--env-wrappers=wrapping:Mine(2)"]) == 0
        assert len(new_calls()) == calls


def test_a_queued_run_does_not_start_on_an_env_that_was_edited_meanwhile(stub, capsys):
    stub.write_text(STUB + "open('a.py', 'w').write('# edited')")
    assert sweep.main([*STUB_SWEEP, "--seeds", "1", "3", "--workers", "1"]) == 1
    assert len(new_calls()) == 1 and "seed 3: A local module was edited" in capsys.readouterr().out


def test_a_secret_does_not_become_the_name_of_a_folder(stub, capsys):
    assert sweep.main([*STUB_SWEEP, "--grid", 'env-kwargs={"token": "hunter2"},{}']) == 2
    assert "hunter2" not in "".join(capsys.readouterr()) and not Path("out put").exists()


@pytest.mark.slow
def test_each_seed_starts_from_its_own_parent():
    for seed in (1, 2):
        ppo_discrete.main(flags(ppo_discrete, seed=seed, run_dir=f"parents/{seed}"))
    own = [x for x in flags(ppo_discrete, init_from="parents/{seed}", learning_rate=0) if "run_dir" not in x]
    argv = ["--scripts", "ppo_discrete", "--env-ids", "CartPole-v1", "--seeds", "1", "2", "--workers", "2"]
    python("-m", "benchmark.sweep", *argv, "--out", "out", "--", *own)
    for seed in (1, 2):
        (child,) = Path("out").glob(f"*/*/seed-{seed}")
        assert weights(child)["actor.0.weight"] == weights(f"parents/{seed}")["actor.0.weight"]
    assert read_runs("out")["setting"].nunique() == 1


def test_on_windows_it_says_what_it_needs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    runpy.run_module("benchmark.sweep.jobs")  # it can be imported
    assert sweep.main(["--scripts", "ppo_discrete", "--env-ids", "CartPole-v1", "--out", "out"]) == 2
    assert "Linux or macOS" in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.slow
def test_cleanrls_table_keeps_both_sides_and_does_not_repeat_them(monkeypatch):
    monkeypatch.setattr(classic, "SEEDS", [1])
    argv = ["--archive", "kept.jsonl", "--scale", "0.005", "--env-ids", "CartPole-v1"]
    assert classic.main([*argv, "--out", "first"]) == classic.main([*argv, "--out", "second"]) == 0
    assert [run.config["num_envs"] for run in read_archive(Path("kept.jsonl"), [])] == [4, 16]
    assert not Path("second").exists()
