"""What must not leave the machine, and what must not run on it."""

import json
import random
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import checkpoint, every_script, flags, python, snapshot, stop_at, weights, without_package

import ppo_discrete
from plainpg import secrets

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


SECRETS = [
    {"license_key": "hunter2"},
    {"openai_key": "hunter2"},
    {"apiKey": "hunter2"},
    {"url": "https://host/env?size=3&api_key=hunter2"},
    {"url": "https://host/env?key=hunter2"},
    {"url": "https://hunter2@host/env"},
    {"url": "postgres://me:hunter2@host"},
    {"headers": [["Accept", "text"], ["Authorization", "Bearer hunter2"]]},
    {"headers": [("X-Api-Key", "hunter2")]},
    {"database": "host=h password=hunter2"},
    {"auth": ("me", "hunter2")},
    {"tokens": ["hunter2"]},
    {"credentials": {"name": "me", "word": "hunter2"}},
]
HARMLESS = [
    {"max_tokens": 5},
    {"use_auth": False},
    {"token": None},
    {"password": ""},
    {"obs_key": "state"},
    {"actor_keys": ("policy", "camera")},
    {"has_key": True},
    {"url": "https://host/env?size=3"},
    {"tokenizer": "gpt2", "author": "me", "key": "red", "monkey": "x"},
]


def is_refused_alone(lone, kwargs):
    try:
        lone.settle_args(lone.Args(env_kwargs=kwargs), {"eval_env_fn": None})
    except lone.UserError as error:
        return "secret" in str(error)
    return False


@every_script
def test_a_lone_copy_refuses_just_what_the_package_hides(script):
    lone, rng = without_package(script), random.Random(0)
    assert lone.SECRET == secrets.SECRET
    for kwargs in (*SECRETS, *HARMLESS):
        nested = kwargs
        for _ in range(3):
            hidden = secrets.hide(nested)
            assert is_refused_alone(lone, nested) == (hidden != nested) == (kwargs in SECRETS), nested
            assert "hunter2" not in str(hidden) and secrets.hide(hidden) == hidden
            assert ("hunter2" in secrets.values_in(nested)) == (kwargs in SECRETS), nested
            nested = {"inner": rng.choice([nested, [1, nested], (nested,)])} | rng.choice(HARMLESS)


def test_a_flag_of_a_copys_own_is_held_to_the_same_rule(script):
    for program, run_dir in ((without_package(script), "alone"), (script, "run")):

        @dataclass
        class Args(program.Args):
            hf_token: str | None = None

        with pytest.raises(SystemExit, match="secret") if run_dir == "alone" else nullcontext():
            program.main(["--total-timesteps=2048", f"--run-dir={run_dir}", "--hf-token", "hunter2"], Args)
    assert leaks() == [] and checkpoint()["config"]["hf_token"].startswith("<secret")
    assert secrets.without_secrets(["--hf-token", "hunter2", "--seed", "1", "--hf-token=x"]) == ["--seed", "1"]
