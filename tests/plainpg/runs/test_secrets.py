"""What must not leave the machine, and what must not run on it."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import checkpoint, flags, python, snapshot, stop_at, weights

import ppo_discrete

KWARGS = {"inner": "CartPole-v1", "server": {"api_token": "hunter2", "max_tokens": 5}}
ENV = {"env_id": "toy_envs:Remote-v0", "env_kwargs": json.dumps(KWARGS)}


def leaks():
    return [path for path, content in snapshot(".").items() if b"hunter2" in content or "hunter2" in str(path)]


@pytest.mark.slow
def test_a_secret_reaches_no_file_and_no_name():
    result = python("-m", "ppo_discrete", *flags(ppo_discrete, track=True, **ENV))
    python("-m", "benchmark.compare", "run", "--out", "out", "--archive", "kept.jsonl")
    assert leaks() == [] and "hunter2" not in result.stdout + result.stderr and list(Path("wandb").glob("*/*.wandb"))
    kept = checkpoint()["config"]["env_kwargs"]["server"]
    assert kept["api_token"].startswith("<secret ") and kept["max_tokens"] == 5


def test_resume_and_evaluate_ask_for_it_again(script):
    script.main(flags(script, run_dir="unbroken", **ENV))
    with pytest.raises(SystemExit):
        script.main(flags(script, **ENV), on_iteration=stop_at(1))
    for option in ("--resume", "--evaluate"):
        with pytest.raises(SystemExit, match="Give --env-kwargs .* again"):
            script.main([option, "run"])
        script.main([option, "run", "--env-kwargs", ENV["env_kwargs"]])
    assert weights() == weights("unbroken") and leaks() == []


def test_a_secret_among_a_wrappers_arguments_is_refused(script):
    with pytest.raises(SystemExit, match="os.environ"):
        script.main([*flags(script), "--env-wrappers", "mine:Login(password='hunter2')"])
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_downloaded_run_does_not_get_its_own_module_run_unless_the_user_names_it():
    module = "import pathlib; pathlib.Path('ran').touch()"
    Path("download").mkdir()
    Path("download/theirs.py").write_text(module)
    python("-m", "ppo_discrete", *flags(ppo_discrete, env_id="download.theirs:CartPole-v1"))
    shutil.copytree("run", "download", dirs_exist_ok=True)
    Path("ran").unlink()
    with pytest.raises(SystemExit, match="from its own folder.*--env-id"):
        ppo_discrete.main(["--evaluate", "download"])
    assert not Path("ran").exists()
    python("-m", "ppo_discrete", "--evaluate", "download", "--env-id", "download.theirs:CartPole-v1")
    assert Path("ran").exists()
