"""The README's table sets like against like."""

from pathlib import Path

from benchmark import publish
from benchmark.logs.runs import EVALUATION, Run
from benchmark.report.groups import Group


def group(env_id, label, scores):
    summaries = [{"eval_return": score, "train_return": score - 100} for score in scores]
    return Group(env_id, label, [Run(Path(), {"total_timesteps": 1000}, x, {}) for x in summaries], EVALUATION)


def test_each_row_pairs_the_two_ppos_on_one_env():
    groups = [
        group("A", "SB3 PPO", [200, 300, 400]),
        group("A", "pg_a2c", [0, 0, 0]),
        group("A", "SB3 A2C", [900, 900, 900]),
        group("A", "ppo_discrete", [500, 600, 700]),
        group("only ours", "ppo_continuous", [900, 900, 900]),
        group("only theirs", "SB3 PPO", [900, 900, 900]),
        group("B", "ppo_continuous", [500, 500, 500]),
        group("B", "SB3 PPO", [500, 500, 500]),
    ]
    _, _, *rows, _, verdict = publish.beside_sb3(groups).splitlines()
    # Three seeds with a std of 100 give 4.303 * 100 / sqrt(3) = 248.
    assert rows == [
        "| A | 1,000 | 600 ± 248 | 300 ± 248 | 500 ± 248 | 200 ± 248 |",
        "| B | 1,000 | 500 ± 0 | 500 ± 0 | 400 ± 0 | 400 ± 0 |",
    ]
    assert "probability 0.75 (" in verdict  # every pair is won on A, and tied on B
