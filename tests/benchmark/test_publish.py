"""The published table sets like against like."""

import json
from pathlib import Path

import pytest

from benchmark import publish
from benchmark.logs.runs import EVALUATION, Run
from benchmark.report.groups import Group


def group(env_id, label, scores):
    summaries = [{"eval_return": score, "train_return": score - 100} for score in scores]
    return Group(env_id, label, [Run(Path(), {"total_timesteps": 1000}, x, {}) for x in summaries], EVALUATION)


def test_each_row_and_each_chance_pairs_the_ppos_on_one_env():
    groups = [
        group("A", "SB3 PPO", [200, 300, 400]),
        group("A", "pg_a2c", [0, 0, 0]),
        group("A", "SB3 A2C", [900, 900, 900]),
        group("A", "ppo_discrete", [500, 600, 700]),
        group("Taxi-v4", "ppo_continuous", [900, 900, 900, 900]),
        group("only theirs", "SB3 PPO", [900, 900, 900]),
        group("B", "ppo_continuous", [500, 500, 500]),
        group("B", "SB3 PPO", [500, 500, 500]),
        group("B", "Zoo PPO", [400, 600, 800]),
    ]
    # Three seeds with a std of 100 give 4.303 * 100 / sqrt(3) = 248.
    assert publish.side_by_side(groups).splitlines()[2:] == [
        "| A | 1,000 | 600 ± 248 | 300 ± 248 | not run | 3, 3 |",
        "| Taxi-v4 | 1,000 | 900 ± 0 | not run | it has none | 4 |",
        "| B | 1,000 | 500 ± 0 | 500 ± 0 | 600 ± 497 | 3, 3, 3 |",
    ]
    untuned, tuned = publish.chances(groups).splitlines()
    assert "**0.75**" in untuned and "SB3's defaults, on 2 envs" in untuned  # every pair is won on A, and tied on B
    assert "**0.33**" in tuned and "Zoo's settings, on 1 envs" in tuned


def test_the_last_chance_counts_only_envs_that_the_zoo_tuned_for_our_budget():
    ours = [group(env_id, "ppo_continuous", [2, 4, 6]) for env_id in ("Hopper-v5", "Humanoid-v5")]
    theirs = [group("Hopper-v5", "Zoo PPO", [5, 7, 9]), group("Humanoid-v5", "Zoo PPO", [1, 1, 1])]
    ours.append(group("Swimmer-v5", "ppo_continuous", [2, 4, 6]))
    theirs.append(group("Swimmer-v5", "Zoo PPO", [1]))  # too few seeds to count
    everywhere, same_budget = publish.chances(ours + theirs).splitlines()
    assert "**0.56**" in everywhere and "on 2 envs" in everywhere  # one pair in nine is won on Hopper, all on Humanoid
    assert "**0.11**" in same_budget and "our budget, on 1 envs" in same_budget


def test_cleanrls_figures_stand_beside_each_sides_training_return():
    classic, ours = group("Hopper-v4", "a", [200, 300, 400]), group("Hopper-v4", "b", [600, 600, 600, 600])
    classic.runs[0].config["preset"] = {"gamma": 0.99}
    rows = publish.beside_cleanrl([ours, classic]).splitlines()
    assert "| Hopper-v4 | 1,000,000 | 2,383 | 200 ± 248 (n = 3) | 500 ± 0 (n = 4) |" in rows
    assert "| CartPole-v1 | 500,000 | 490 | not run | not run |" in rows
    with pytest.raises(ValueError, match="Our defaults on Hopper-v4 has runs of 2 settings"):
        publish.beside_cleanrl([ours, ours])


def test_seeds_are_pooled_across_versions_of_the_package_and_not_of_the_script(monkeypatch):
    kept = (publish.RESULTS / "classic.jsonl").read_text().splitlines()[0]
    runs = [json.loads(kept) for _ in range(3)]
    for seed, run in enumerate(runs):
        run["config"] |= {"seed": seed, "package_hash": str(seed)}
    runs[2]["version"] = runs[2]["config"]["script_hash"] = "edited"
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, runs)))
    monkeypatch.setattr(publish, "RESULTS", Path())
    assert sorted(len(x.runs) for x in publish.read_suite("mine")) == [1, 2]
