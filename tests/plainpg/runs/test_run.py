"""A run's life: extending it, its best policy, starting from it, and sharing its directory with people and W&B."""

import errno
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    actions_for,
    checkpoint,
    count,
    episodes,
    flags,
    metrics,
    read_json,
    small,
    snapshot,
    stop_at,
    weights,
    with_reinforce,
)
from pytest import approx
from toy_envs import Count

import plainpg
from plainpg.runs.format import setting_hash


def stopped(script, at=64, **changes):
    with pytest.raises(SystemExit):
        script.main(flags(script, **changes), on_iteration=stop_at(at))


@pytest.mark.slow
@pytest.mark.parametrize("finished", [False, True])
@with_reinforce
def test_an_extended_run_equals_an_unbroken_one(script, finished):
    options = {"anneal_lr": False, "max_episode_steps": 20}
    script.main(flags(script, total_timesteps=320, run_dir="unbroken", **options))
    script.main(flags(script, **options)) if finished else stopped(script, 1, **options)
    with pytest.raises(KeyboardInterrupt):  # as a kill, before the extension's first periodic checkpoint
        args = script.Args(resume="run", total_timesteps=320)
        script.train(args, on_iteration=lambda *_: signal.default_int_handler(2, None))
    assert not Path("run/summary.json").exists()
    script.main(["--resume", "run"])
    assert weights("run") == weights("unbroken") and episodes("run") == episodes("unbroken")
    assert (
        len({setting_hash(read_json(f"{run}/config.json") | {"on_iteration": None}) for run in ("run", "unbroken")})
        == 1
    )
    assert read_json("run/summary.json")["eval_return"] == read_json("unbroken/summary.json")["eval_return"]


def test_an_extension_moves_the_rate_to_the_longer_schedule_and_says_so(script, capsys):
    script.train(small(script, total_timesteps=64, learning_rate=0.4, log_every=1), count(script, 16))
    script.train(script.Args(resume="run", total_timesteps=128), count(script, 16))
    assert [row["charts/learning_rate"] for row in metrics()] == approx([0.4, 0.2, 0.2, 0.1])
    assert "annealed rate" in capsys.readouterr().out and read_json("run/config.json")["extended_from"] == [64]


def test_the_best_policy_is_kept_across_a_resume(script, capsys):
    pay = {"now": 1}

    class Paid(Count):
        reward = property(lambda self: pay["now"], lambda self, value: None)

    def set_pay(agent, row):
        pay["now"] = {32: 3, 64: 2, 96: 1, 128: 0}[agent.global_step]
        if agent.global_step == 64:
            signal.raise_signal(signal.SIGTERM)

    functions = {
        "env_fn": count(script, 16),
        "eval_env_fn": lambda: Paid(1, actions_for(script)),
        "on_iteration": set_pay,
    }
    with pytest.raises(SystemExit):
        script.train(small(script, eval_every=1), **functions)
    at_64 = script.load("run").model.state_dict()
    script.train(script.Args(resume="run"), **functions)
    torch.testing.assert_close(script.load("run/best.pt").model.state_dict(), at_64)
    assert read_json("run/summary.json")["eval_return"] == 1
    script.main(["--evaluate", "run/best.pt"], **functions)
    assert capsys.readouterr().out.splitlines()[-1].startswith("step 64: evaluation")
    with pytest.raises(SystemExit, match="takes a run's directory"):
        script.main(["--resume", "run/best.pt"], **functions)


def test_a_second_writer_is_refused(script):
    def intrude(agent, row):
        before = snapshot("run").get(Path("run/episodes.csv"))
        with pytest.raises(ValueError, match="already running"):
            script.train(script.Args(resume="run"))
        assert Path("run/episodes.csv").read_bytes() == before

    script.train(small(script, run_dir="alone"))
    script.train(small(script), on_iteration=intrude)
    assert episodes("run") == episodes("alone")


EDITS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "no last newline": bytes.rstrip,
    "deleted": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_logs_survive_being_opened_and_saved(script, edit):
    options = {"total_timesteps": 256, "log_every": 1, "max_episode_steps": 12}
    script.main(flags(script, run_dir="unbroken", **options))
    stopped(script, 100, **options)
    counts = len(episodes()), len(metrics())
    for path in (Path("run/episodes.csv"), Path("run/metrics.jsonl")):
        path.write_bytes(EDITS[edit](path.read_bytes())) if EDITS[edit] else path.unlink()
    script.main(["--resume", "run"])
    for read, saved in zip((episodes, lambda run: [row["global_step"] for row in metrics(run)]), counts, strict=True):
        lost = saved if edit == "deleted" else 0
        assert read("run") == read("unbroken")[: saved - lost] + read("unbroken")[saved:]


def test_a_run_killed_before_its_first_checkpoint_can_be_started_again(script, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", lambda *_: signal.default_int_handler(2, None))
        script.train(small(script))
    assert script.train(small(script)).global_step >= 128


@pytest.mark.parametrize("name", ["config.json", "episodes.csv", "source/mine.py", "best.pt", "metrics.jsonl"])
def test_someone_elses_file_is_not_overwritten(script, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("{}")
    with pytest.raises(ValueError, match="--run-dir"):
        script.train(small(script))
    assert snapshot("run") == {Path("run", name): b"{}"}


def test_an_extension_keeps_the_finished_policy_and_its_summary(script):
    finished, summary = script.train(small(script)), read_json("run/summary.json")
    script.train(script.Args(resume="run", total_timesteps=256))
    torch.testing.assert_close(script.load("run/checkpoint-128.pt").model.state_dict(), finished.model.state_dict())
    assert read_json("run/summary-128.json") == summary != read_json("run/summary.json")


def test_a_schedule_that_has_ended_is_not_extended(script):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 4)

    script.train(small(script), agent_fn=Agent)
    before = snapshot("run")
    with pytest.raises(ValueError, match="agent.scheduler .* --init-from"):
        script.train(script.Args(resume="run", total_timesteps=256), agent_fn=Agent)
    assert snapshot("run") == before


def test_changing_the_agents_args_leaves_the_callers_alone_and_resumes(script):
    def decay(agent, row):
        agent.args.ent_coef /= 2
        if agent.run_dir.name == "run" and agent.global_step == 64:
            raise plainpg.Stop

    args = small(script, ent_coef=0.16)
    script.train(replace(args, run_dir="unbroken"), on_iteration=decay)
    script.train(args, on_iteration=decay)
    assert args == small(script, ent_coef=0.16)
    assert script.train(replace(args, resume="run"), on_iteration=decay).args.ent_coef == 0.01
    assert weights() == weights("unbroken")


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_filesystem_without_locks(script, number, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(number, "no locks")))
    stopped(script)
    assert script.train(script.Args(resume="run")).global_step == 128


def test_a_log_whose_columns_were_reordered_is_refused_and_kept(script):
    stopped(script, max_episode_steps=7)
    path = Path("run/episodes.csv")
    path.write_text("".join(",".join(line.split(",")[::-1]) + "\n" for line in path.read_text().splitlines()))
    before = snapshot("run")
    with pytest.raises(SystemExit, match="no longer has the columns"):
        script.main(["--resume", "run"])
    assert snapshot("run") == before


@pytest.mark.slow
def test_a_flag_that_is_typed_as_its_default_is_honoured_on_resume(script):
    stopped(script, async_envs=True, cuda=True)
    assert read_json("run/config.json")["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(SystemExit):
        argv = ["--resume", "run", "--total-timesteps", "5e5", "--no-cuda", "--no-async-envs"]
        script.main(argv, on_iteration=stop_at(1))
    saved = checkpoint()["config"]
    assert (saved["total_timesteps"], saved["cuda"], saved["async_envs"]) == (script.Args.total_timesteps, False, False)


def test_a_directory_that_cannot_be_written_to_is_refused(script, monkeypatch):
    stopped(script)
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write anywhere
    with pytest.raises(SystemExit, match="Cannot write to run"):
        script.main(["--resume", "run"])


def test_the_resume_hint_is_absolute_where_no_relative_path_exists(script, monkeypatch, capsys):
    def across_drives(path):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    monkeypatch.setattr("os.path.relpath", across_drives)
    monkeypatch.delattr("__main__.__file__", raising=False)
    stopped(script)
    assert f"python {script.__file__} --resume run" in capsys.readouterr().out
