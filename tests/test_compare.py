"""benchmark.compare: its statistics, its grouping and what it writes."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import flags, read_json
from pytest import approx

import ppo_discrete
from benchmark import compare, plots, runs, stats

SEEDS = itertools.count()


def write_run(score, steps=1000, **config):
    config = {"env_id": "A", "exp_name": "ppo", "script_hash": "a" * 64, "gamma": 0.9, "seed": next(SEEDS)} | config
    path = Path("runs", "deep", f"{next(SEEDS)}")
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config))
    rows = [
        {"global_step": t, "charts/SPS": 50, "charts/episodic_return": score * t / 1000}
        for t in range(100, steps + 1, 100)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (path / "summary.json").write_text(json.dumps({"global_step": steps, "eval_return": score}))
    return path


def table(name="results", *argv):
    assert compare.main(["runs", "--out", "out", *argv]) == 0
    return read_table(name)


def read_table(name):
    with open(f"out/{name}.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_the_mean_has_students_interval():
    assert stats.mean(np.array([1.0, 2, 3, 4, 10])) == approx(
        (4, 4 - 2.7764 * 2.5**0.5, 4 + 2.7764 * 2.5**0.5), abs=1e-3
    )
    assert stats.mean(np.array([1.0, 2])) == (1.5, None, None)


def test_the_iqm_drops_a_quarter_at_each_end():
    assert stats.iqm(np.array([100, 1, 2, 3]), np.array([-50, 4, 9, 0])) == 2.5


def test_the_bootstrap_resamples_within_each_env():
    assert stats.aggregate_iqm([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)  # pooled, it would range from 0 to 1


def test_the_bootstrap_interval_is_that_of_every_possible_resample():
    envs = [np.array([0.0, 1, 5]), np.array([2.0, 3, 9])]
    resamples = itertools.product(*(itertools.product(env, repeat=3) for env in envs))
    every = [np.mean(sorted(a + b)[1:5]) for a, b in resamples]
    value, low, high = stats.aggregate_iqm(envs)
    assert value == 2.75
    assert np.quantile(every, 0.015) <= low <= np.quantile(every, 0.035)
    assert np.quantile(every, 0.965) <= high <= np.quantile(every, 0.985)


def test_the_probability_of_improvement_counts_pairs():
    rng = np.random.default_rng(0)
    for _ in range(20):
        ours, theirs = ([rng.integers(4, size=rng.integers(1, 6)) for _ in range(3)] for _ in range(2))
        by_env = [np.mean([(a > b) + (a == b) / 2 for a in x for b in y]) for x, y in zip(ours, theirs, strict=True)]
        assert stats.probability_of_improvement(ours, theirs).value == approx(np.mean(by_env))
    assert stats.probability_of_improvement([np.arange(3) + 5], [np.arange(4)]) == (1, 1, 1)


def test_tables_across_envs():
    for env_id, scale in (("A", 1), ("B", 100)):
        for gamma, scores in ((0.9, [0, 1, 2, 5]), (0.5, [4, 6, 8, 10])):
            for score in scores:
                write_run(score * scale, env_id=env_id, gamma=gamma, cuda=score > 4, run_dir=str(score))
    rows = [(r["env_id"], r["label"], r["seeds"], float(r["mean"]), float(r["iqm"])) for r in table()]
    assert rows[:2] == [("A", "ppo gamma=0.5", "4", 7, 7), ("A", "ppo gamma=0.9", "4", 2, 1.5)] and len(rows) == 4
    assert [float(row["iqm"]) for row in read_table("aggregate")] == approx([0.7, 0.15])
    (row,) = read_table("improvement")
    assert (row["label"], row["beats"], float(row["probability"])) == ("ppo gamma=0.5", "ppo gamma=0.9", 15 / 16)
    for name in ("curves_steps", "curves_time", "aggregate"):
        assert Path(f"out/{name}.png").read_bytes()[1:4] == b"PNG"
        assert Path(f"out/{name}.pdf").read_bytes()[:4] == b"%PDF"


def test_curves_average_seeds_over_the_span_that_all_cover():
    write_run(10), write_run(20), write_run(30, steps=500)
    (group,) = runs.group_runs(runs.find_runs([Path("runs")], []), [])
    x, y = plots.mean_curve(group, column=0)
    assert (x[0], x[-1]) == (100, 500) and y.value == approx(0.02 * x)
    assert y.high[-1] == approx(10 + 4.3027 * 5 / 3**0.5, abs=1e-3)
    assert plots.mean_curve(group, column=1)[0][-1] == 10


def test_two_versions_of_a_script_merge_only_on_request():
    write_run(1), write_run(2, script_hash="b" * 64)
    edited = write_run(3) / "summary.json"
    edited.write_text(json.dumps(read_json(edited) | {"script_hash": "b" * 64}))
    assert [row["label"] for row in table()] == ["ppo@aaaaaaaa", "ppo@aaaaaaaa+bbbbbbbb", "ppo@bbbbbbbb"]
    write_run(9, gamma=0.5)
    merged = [(row["label"], row["mean"]) for row in table("results", "--merge-versions")]
    assert [(label, float(mean)) for label, mean in merged] == [("ppo gamma=0.5", 9), ("ppo gamma=0.9", 2)]
    assert "3 versions of the script are treated as one" in Path("out/results.md").read_text()


def test_every_flawed_run_is_reported(capsys):
    write_run(1, seed=7)
    twin, unfinished, cut, broken, newer = (
        write_run(1, seed=7),
        write_run(100),
        write_run(3, 500),
        write_run(9),
        write_run(9, format_version=2),
    )
    (unfinished / "summary.json").unlink()
    (broken / "config.json").write_text('{"env_id": ')
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 6')
    (cut / "episodes.csv").write_text("global_step,return,length\n5,")
    (row,) = table()
    assert (row["seeds"], row["mean"], row["ci_low"]) == ("2", "2.0", "")
    output = capsys.readouterr().out
    expected = [f"{unfinished} is unfinished", f"{cut}/metrics.jsonl has 1 cut", f"{cut}/episodes.csv is cut"]
    expected += [f"{broken} is left out", f"{newer} is left out", str(twin), "unequal length", "too few seeds"]
    assert [text for text in expected if text not in output or text not in Path("out/results.md").read_text()] == []


def test_names_stay_text():
    names = ["=1+1", "a | b", r"$\broken{$", "_hidden", 'say "hi", it\'s']
    for name in names:
        write_run(1, exp_name=name, env_id="$x^$")
    assert sorted(row["label"] for row in table()) == sorted(["'=1+1", *names[1:]])
    lines = Path("out/results.md").read_text().split("\n\n")[1].splitlines()
    assert len(lines) == 7 and len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1


def test_one_real_run_gives_a_plot_and_its_archive_gives_the_same_table():
    ppo_discrete.main(flags(ppo_discrete, run_dir="runs", log_every=1))
    (row,) = table("results", "--archive", "kept")
    assert float(row["mean"]) == read_json("runs/summary.json")["eval_return"] and Path("out/curves_time.png").exists()
    assert compare.main(["kept", "--out", "out"]) == 0 and read_table("results") == [row]


def test_more_settings_than_a_plot_can_show_all_get_rows(capsys):
    for i in range(30):
        write_run(i, gamma=i)
    assert len(table()) == 30 and "best 21 of 30" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["absent", "."])
def test_no_runs_is_an_error(folder, capsys):
    assert compare.main([folder, "--out", "out"]) == 2 and "error" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_setting_here_is_a_group_in_wandb(script):
    assert runs.BOOKKEEPING == script.BOOKKEEPING and runs.FORMAT_VERSION == script.FORMAT_VERSION
