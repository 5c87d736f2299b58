"""The Optuna study."""

from pathlib import Path

import pytest
from helpers import checkpoint, flags, read_json

import ppo_discrete

optuna = pytest.importorskip("optuna")
from examples import search  # noqa: E402

ARGV = [*flags(ppo_discrete, total_timesteps=160, gamma=0.9), "--trials", "7", "--final-seeds", "2"]


@pytest.mark.slow
def test_it_prunes_survives_a_kill_and_scores_its_winner_on_fresh_seeds(monkeypatch):
    report = optuna.Trial.report

    def kill_at_the_second_trial(trial, value, step):
        if trial.number == 1 and step == 64:
            raise SystemExit(137)
        report(trial, value, step)

    monkeypatch.setattr(optuna.Trial, "report", kill_at_the_second_trial)
    with pytest.raises(SystemExit):
        search.main(ARGV)
    begun = read_json("run/trial-1/config.json")
    search.main(["--resume", "run"])

    trials = optuna.load_study(study_name="ppo", storage="sqlite:///run/study.db").trials
    states = [trial.state.name for trial in trials]
    assert states[:3] == ["COMPLETE", "FAIL", "COMPLETE"] and len(states) == 8 and "PRUNED" in states
    assert (
        read_json("run/trial-1/config.json")["run_id"] == begun["run_id"]
        and trials[2].params["learning_rate"] == begun["learning_rate"]
    )
    assert checkpoint(f"run/trial-{states.index('PRUNED')}")["global_step"] < 160

    winner, finals = read_json("run/winner.json"), sorted(Path("run").glob("winner-*"))
    assert winner["score_in_search"] == max(trial.value for trial in trials if trial.state.name == "COMPLETE")
    assert winner["scores"] == [read_json(path / "summary.json")["eval_return"] for path in finals]
    assert not {read_json(path)["seed"] for path in Path("run").glob("trial-*/config.json")} & set(winner["seeds"])
    assert (winner["params"] | {"gamma": 0.9}).items() <= read_json(finals[0] / "config.json").items()
    with pytest.raises(SystemExit, match="other flags"):
        search.main([*ARGV, "--vf-coef", "1"])


@pytest.mark.slow
def test_a_trial_that_ends_in_a_nan_is_marked_as_failed_and_the_search_goes_on(monkeypatch):
    loss = ppo_discrete.Agent.loss

    def spoilt(agent, batch):
        total, parts = loss(agent, batch)
        return total * float("nan" if agent.run_dir.name == "trial-1" else 1), parts

    monkeypatch.setattr(ppo_discrete.Agent, "loss", spoilt)
    search.main([*flags(ppo_discrete), "--trials", "3", "--final-seeds", "1"])
    search.main(["--resume", "run"])
    trials = optuna.load_study(study_name="ppo", storage="sqlite:///run/study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE"]
