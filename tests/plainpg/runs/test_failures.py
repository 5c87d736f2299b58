"""No failure around a run loses its work, mixes it with another's, or writes a secret down."""

import json
import shutil
import traceback
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.spaces import Discrete
from helpers import (
    checkpoint,
    count,
    flags,
    metrics,
    read_json,
    settings,
    small,
    snapshot,
    stop_at,
    warnings,
    weights,
    without_package,
)
from toy_envs import Count

from benchmark.logs.find import find_runs
from benchmark.report.groups import group_runs
from plainpg.runs.identity.record import Identity


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("every", [64, 0])
def test_an_evaluation_env_that_raises_loses_no_step_and_no_evaluation(script, alone, every):
    class Fragile(Count):
        def step(self, action):
            assert not (self.t and Path("broken").exists())
            return super().step(action)

    either = without_package(script) if alone else script
    functions = {"env_fn": count(script, 16), "eval_env_fn": partial(Fragile, 5, Discrete(2))}
    either.train(either.Args(**settings(script, eval_every=every, run_dir="unbroken")), **functions)
    with pytest.raises(AssertionError):
        args = either.Args(**settings(script, eval_every=every))
        either.train(args, on_iteration=lambda *_: Path("broken").touch(), **functions)
    assert checkpoint()["global_step"] == (every or 128)
    Path("broken").unlink()
    either.train(either.Args(resume="run"), **functions)
    rows = [
        [(x["global_step"], x["eval/return"], x["charts/episodes"]) for x in metrics(run)]
        for run in ("run", "unbroken")
    ]
    assert rows[0] == rows[1] and read_json("run/summary.json")["eval_return"] == 5
    assert alone or weights() == weights("unbroken")


@pytest.mark.parametrize("alone", [False, True])
def test_of_two_runs_that_start_together_the_second_writes_nothing(script, alone, monkeypatch):
    either = without_package(script) if alone else script
    open_logs, seen = either.Run.open_logs, []

    def overtaken(run, cleanup):
        if run.agent.args.seed == 2:  # it has found the folder empty
            either.train(either.Args(**settings(script, seed=1)))
            seen.append(snapshot("run"))
        open_logs(run, cleanup)

    monkeypatch.setattr(either.Run, "open_logs", overtaken)
    with pytest.raises(FileExistsError if alone else script.UserError, match="run"):
        either.train(either.Args(**settings(script, seed=2)))
    assert [snapshot("run")] == seen and read_json("run/config.json")["seed"] == 1


def test_a_kill_before_the_source_or_the_best_policy_is_made_good(script, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Identity, "start", kill)
        script.train(small(script))
    shutil.rmtree("run/source")
    write = script.Run.write
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script.Run, "write", lambda run, name, x: (kill if name == "best.pt" else write)(run, name, x))
        script.train(script.Args(resume="run"))
    script.train(script.Args(resume="run"))
    assert script.load("run/best.pt").global_step == 128 and Path("run/source/ppo_discrete.py").exists()


class Client(Count):
    def __init__(self, fail=False, **given):
        super().__init__(3, Discrete(2))
        self.given = given
        if fail:
            raise TypeError("no such level")

    def reset(self, **options):
        self.url = f"https://host/{self.given}"
        return super().reset(**options)


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setitem(gym.registry, "Client-v0", gym.envs.registration.EnvSpec("Client-v0", Client))


@pytest.mark.parametrize("kwargs", [{"password": 86753091}, {"url": "redis://me:86753091@db"}, {"api_key": "86753091"}])
def test_a_secret_of_any_kind_is_written_nowhere(script, client, kwargs):
    argv = flags(script, env_id="Client-v0", env_kwargs=json.dumps(kwargs))
    with pytest.raises(SystemExit):
        script.main(argv, on_iteration=stop_at(1))
    script.main(["--resume", "run", "--env-kwargs", json.dumps(kwargs)])
    assert "86753091" not in str([checkpoint(), read_json("run/config.json")]) and not any(
        "exact" in x for x in warnings()
    )
    with pytest.raises(TypeError, match="no such level") as raised:
        script.train(small(script, env_id="Client-v0", env_kwargs=kwargs | {"fail": True}, run_dir="other"))
    assert "86753091" not in "".join(traceback.format_exception(raised.value))


def settings_under(folder):
    return sorted(len(group.runs) for group in group_runs(find_runs([Path(folder)], []), []))


@pytest.mark.slow
def test_values_that_were_taken_for_secrets_still_tell_settings_apart(script, client):
    for seed, token in enumerate("XXO"):
        script.train(
            small(script, env_id="Client-v0", env_kwargs={"player_token": token}, seed=seed, run_dir=f"r/{seed}")
        )
    assert settings_under("r") == [1, 2]


def test_a_function_that_a_program_has_replaced_is_another_setting(script, monkeypatch):
    loss = script.compute_loss
    for seed in range(3):
        script.train(small(script, seed=seed, run_dir=f"r/{seed}"))
        if seed == 1:
            monkeypatch.setattr(script, "compute_loss", lambda *given: loss(*given))
    assert settings_under("r") == [1, 2] and read_json("r/2/config.json")["replaced"].startswith("compute_loss@")


def test_a_run_records_its_commit(script):
    script.train(small(script))
    config = read_json("run/config.json")
    is_a_clone = Path(script.__file__).with_name(".git").exists()
    assert (len(config.get("git_commit", "")) == 40 and config["git_is_clean"] in (True, False)) == is_a_clone
