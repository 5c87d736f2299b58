"""benchmark.compare: its statistics, its grouping and what it writes."""

import csv
import itertools
import json
import re
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from helpers import flags, new_python, read_json, snapshot
from pytest import approx
from scipy.stats import t as student

import ppo_discrete
from benchmark import compare, coverage
from benchmark.logs import find, runs
from benchmark.report import plots, stats
from benchmark.report.groups import group_runs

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


def test_the_iqms_interval_takes_its_variance_within_each_env():
    assert stats.aggregate_iqm([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)  # pooled, it would range from 0 to 1


def test_the_iqms_interval_on_one_env_is_that_of_a_trimmed_mean():
    # Winsorised, these are 2 2 2 3 4 5 5 5, whose variance is 2. Four of the eight are kept.
    value, low, high = stats.aggregate_iqm([np.array([-9.0, 1, 2, 3, 4, 5, 6, 50])])
    assert (value, high - value, value - low) == approx((3.5, *[student.ppf(0.975, 21 / 8) * (8 * 2) ** 0.5 / 4] * 2))


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_intervals_hold_their_level_and_equals_are_rarely_called_different(seeds):
    rates = coverage.measure("normal", seeds, trials=300)
    assert min(rates["mean"], rates["IQM"], rates["improvement"]) > 0.91
    assert max(rates["false alarms, 1 env"], rates["false alarms, 3 envs"]) < 0.08


def test_a_profile_weighs_each_env_alike():
    shares = plots.profile([np.array([0.0, 1]), np.array([0.2, 0.4, 0.6, 0.8])], np.array([-1, 0.3, 0.7, 1]))
    assert shares.tolist() == [1, 0.625, 0.375, 0]


def test_the_probability_of_improvement_counts_pairs():
    rng = np.random.default_rng(0)
    for _ in range(20):
        ours, theirs = ([rng.integers(4, size=rng.integers(1, 6)) for _ in range(3)] for _ in range(2))
        by_env = [np.mean([(a > b) + (a == b) / 2 for a in x for b in y]) for x, y in zip(ours, theirs, strict=True)]
        assert stats.probability_of_improvement(ours, theirs).value == approx(np.mean(by_env))
    value, low, high = stats.probability_of_improvement([np.arange(3) + 5], [np.arange(3)])
    assert (value, high) == (1, 1) and low < 0.5  # three seeds each fall apart like this one time in ten


@pytest.mark.slow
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
    for name in ("curves_steps", "curves_time", "aggregate", "profiles"):
        assert Path(f"out/{name}.png").read_bytes()[1:4] == b"PNG"
        assert Path(f"out/{name}.pdf").read_bytes()[:4] == b"%PDF"


def test_curves_average_seeds_over_the_span_that_all_cover():
    write_run(10), write_run(20), write_run(30, steps=500)
    (group,) = group_runs(find.find_runs([Path("runs")], []), [])
    x, y = plots.mean_curve(group, column=0, band="ci")
    assert (x[0], x[-1]) == (100, 500) and y.value == approx(0.02 * x)
    assert y.high[-1] == approx(10 + 4.3027 * 5 / 3**0.5, abs=1e-3)
    assert plots.mean_curve(group, column=1)[0][-1] == 10


@pytest.mark.slow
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
        write_run(9, format_version=99),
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


@pytest.mark.slow
def test_one_real_run_gives_a_plot_and_its_archive_gives_the_same_table():
    ppo_discrete.main(flags(ppo_discrete, run_dir="runs", log_every=1))
    (row,) = table("results", "--archive", "kept")
    assert float(row["mean"]) == read_json("runs/summary.json")["eval_return"] and Path("out/curves_time.png").exists()
    assert compare.main(["kept", "--out", "out"]) == 0 and read_table("results") == [row]


def test_a_short_run_is_drawn_from_its_episodes_with_the_stated_smoothing(capsys):
    path = write_run(1)
    (path / "episodes.csv").write_text("global_step,return,length\n" + "".join(f"{t},{t},1\n" for t in range(1, 61)))
    (run,) = find.find_runs([path], [], runs.Reading(window=4))
    assert run.curve(runs.TRAINING)[:, 2].tolist() == [1, 1.5, 2, *(t - 1.5 for t in range(4, 61))]
    table("results", "--smoothing", "4")
    assert "mean of the last 4 episodes" in capsys.readouterr().out


def test_any_metric_labels_order_and_choice(capsys):
    for gamma in (0.1, 0.2, 0.3):
        write_run(100 * gamma, steps=500, gamma=gamma)
    argv = ["--label", "*=0.3", "Ours", "--label", "ppo gamma=0.1", "Base_1", "--only", "Ours", "Base_1"]
    rows = table("results", "--metric", "charts/episodic_return", *argv)
    assert [(row["label"], float(row["mean"])) for row in rows] == [("Ours", 15), ("Base_1", 5)]
    assert r"Environment & Ours & Base\_1 \\" in Path("out/results.tex").read_text()
    assert r"A & $15.0$ (1) & $5.00$ (1) \\" in Path("out/results.tex").read_text()
    for bad, message in (
        (["--metric", "no"], "charts/SPS"),
        (["--only", "no"], "=0.2"),
        (["--label", "*", "x"], "two"),
    ):
        assert compare.main(["runs", "--out", "out", *bad]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_reference_scores_normalise(capsys):
    write_run(5, env_id="A"), write_run(-100, env_id="B")
    Path("reference.csv").write_text("env,low,high\nA,0,10\n")
    assert compare.main(["runs", "--out", "out", "--reference", "reference.csv"]) == 2
    assert "no row for B" in capsys.readouterr().err
    Path("reference.csv").write_text("env,low,high\nA,0,10\nB,-500,0\n")
    assert float(table("aggregate", "--reference", "reference.csv")[0]["iqm"]) == approx((0.5 + 0.8) / 2)


def test_runs_behind_a_link_are_read_once_and_a_number_saved_as_text_is_named(capsys):
    write_run(1), write_run(2)
    Path("runs").rename("elsewhere")
    odd = write_run(3, gamma="0.9")
    Path("runs/link").symlink_to("../elsewhere"), Path("runs/again").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../runs")
    assert [row["seeds"] for row in table()] == ["3"] and f"{odd}/config.json has `gamma`" in capsys.readouterr().out


@pytest.mark.slow
def test_compare_needs_no_fcntl():
    write_run(1)
    code = "import sys; sys.modules['fcntl'] = None; from benchmark.compare import main; main(['runs', '--out', 'out'])"
    assert "Wrote" in new_python("-c", code).stdout


@pytest.mark.slow
def test_more_settings_than_a_plot_can_show_all_get_rows(capsys):
    for i in range(30):
        write_run(i, gamma=i)
    assert len(table()) == 30 and "best 21 of 30" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["absent", "."])
def test_no_runs_is_an_error(folder, capsys):
    assert compare.main([folder, "--out", "out"]) == 2 and "error" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_metric_whose_last_value_is_nan_is_missing(capsys):
    write_run(10)
    with (write_run(20) / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 1100, "charts/episodic_return": NaN}\n')
    (row,) = table("results", "--metric", "charts/episodic_return")
    assert (row["seeds"], float(row["mean"])) == ("1", 10) and "NaN" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("window", "final"), [(100, 70.5), (4, 118.5)])
def test_episodes_are_read_by_their_header_and_the_table_and_the_curve_share_a_window(window, final):
    path = write_run(1)
    (path / "summary.json").write_text('{"global_step": 1200, "eval_return": 1, "train_return": 70.5}')
    (path / "episodes.csv").write_text(
        "return,length,global_step\n" + "".join(f"{t},3,{10 * t}\n" for t in range(1, 121))
    )
    (row,) = table("results", "--smoothing", str(window))
    (run,) = find.find_runs([path], [], runs.Reading(window))
    assert run.curve(runs.TRAINING)[-1, ::2].tolist() == [1200, final] and float(row["train_return"]) == final


def test_a_huge_smoothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        compare.main(["runs", "--out", "out", "--smoothing", "9" * 30])
    assert "--smoothing" in capsys.readouterr().err


@pytest.mark.slow
def test_latex_has_the_digits_that_the_interval_needs_and_no_raw_symbol():
    for score in (499.6, 499.7, 499.8):
        write_run(score, exp_name="GAE λ Δ 好")
    table()
    text = Path("out/results.tex").read_text()
    assert r"$499.70 \pm 0.25$ (3)" in text and r"GAE $\lambda$ $\Delta$ (U+597D)" in text and text.isascii()


@pytest.mark.slow
def test_each_run_has_a_row_with_the_arguments_that_vary_and_a_figure_shows_them():
    for rate, layers, seed in itertools.product([1e-4, 1e-2], [[8], [8, 8]], [1, 2]):
        last = write_run(rate * seed, learning_rate=rate, actor_layers=layers, seed=seed, cuda=seed == 1)
    (last / "summary.json").unlink()
    rows = table("runs")
    assert list(rows[0]) == ["env", "setting", "seed", "score", "actor_layers", "learning_rate"] and len(rows) == 8
    assert [(x["actor_layers"], x["learning_rate"]) for x in rows if not x["score"]] == [("[8,8]", "0.01")]
    assert all(float(x["score"]) == float(x["learning_rate"]) * int(x["seed"]) for x in rows if x["score"])
    assert Path("out/arguments.png").exists()


def test_the_user_may_pool_our_runs_and_is_told_what_differs(capsys):
    write_run(1, gamma=0.5), write_run(3, script_hash="b" * 64)
    (row,) = table("results", "--group", "runs", "mine")
    assert (row["label"], row["mean"]) == ("mine", "2.0") and "though they differ in gamma" in capsys.readouterr().out


TABLE = "env,setting,seed,step,value\n"


def crossing_seeds():
    rows = [
        f"A,x,{seed},{step},{y}"
        for seed, ys in enumerate([(0, 100), (50, 50), (100, 0)])
        for step, y in zip((1, 9), ys, strict=True)
    ]
    Path("table.csv").write_text(TABLE + "\n".join(rows))
    return group_runs(find.find_runs([Path("table.csv")], []), [])[0]


@pytest.mark.parametrize(("band", "radius"), [({}, 50), ({"band": "stderr"}, 50 / 3**0.5), ({"band": "ci"}, 124.207)])
def test_bands_stand_at_measured_steps_and_by_default_within_what_was_scored(band, radius):
    x, y = plots.mean_curve(crossing_seeds(), 0, **band)
    assert x.tolist() == [1, 9] and y.value.tolist() == [50, 50]
    assert [*(y.high - 50), *(50 - y.low)] == approx([radius] * 4, abs=1e-3)


def test_a_seed_that_was_measured_elsewhere_gives_only_values_that_it_had():
    Path("table.csv").write_text(
        TABLE + "A,x,1,0,0\nA,x,1,50,7\nA,x,1,100,7\nA,x,2,0,0\nA,x,2,40,4\nA,x,2,60,90\nA,x,2,100,9"
    )
    x, y = plots.mean_curve(group_runs(find.find_runs([Path("table.csv")], []), [])[0], 0)
    assert (x.tolist(), y.low.tolist(), y.high.tolist()) == ([0, 50, 100], [0, 4, 7], [0, 7, 9])


def test_size_labels_and_a_style_file_reach_the_picture(monkeypatch):
    write_run(1)
    Path("dark.mplstyle").write_text("figure.facecolor: red\n")
    figures, save = {}, plots.save
    monkeypatch.setattr(
        plots, "save", lambda x, stem, **options: (figures.update({stem.name: x}), save(x, stem, **options))
    )
    table("results", "--size", "4", "2.5", "--xlabel", "Frames", "--ylabel", "Score", "--style", "dark.mplstyle")
    picture, figure = matplotlib.image.imread("out/curves_steps.png"), figures["curves_steps"]
    assert picture.shape[:2] == (500, 800) and picture[0, 0].tolist() == [1, 0, 0, 1]
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("Frames", "Score")
    assert "not the final evaluation return" in " ".join(figure.get_suptitle().split())


@pytest.mark.parametrize("name", ["results.csv", "results.md", "results.tex", "curves_steps.pdf"])
def test_a_file_that_compare_did_not_write_is_not_replaced(name, capsys):
    crossing_seeds()
    Path(name).write_text(Path("table.csv").read_text())
    before = snapshot(".")
    assert compare.main([name if name.endswith("csv") else "table.csv", "--out", "."]) == 2
    assert name in capsys.readouterr().err and snapshot(".") == before


@pytest.mark.slow
def test_compare_replaces_and_removes_only_what_it_wrote_and_nobody_has_changed():
    write_run(1), write_run(2, exp_name="other")
    Path("out").mkdir()
    Path("out/arguments.pdf").write_text("mine")
    assert len(table("improvement")) == len(table("results", "--only", "ppo")) == 1
    assert not Path("out/improvement.csv").exists() and Path("out/arguments.pdf").read_text() == "mine"
    Path("out/results.tex").write_text("tidied for the paper")
    assert compare.main(["runs", "--out", "out"]) == 2 and Path("out/results.tex").read_text() == "tidied for the paper"


@pytest.mark.slow
def test_an_archive_takes_no_secret_and_replaces_no_other_file():
    log = write_run(1, env_kwargs={"auth": {"api_token": "hunter2"}}) / "metrics.jsonl"
    before = log.read_bytes()
    assert compare.main(["runs", "--out", "out", "--archive", str(log)]) == 2 and log.read_bytes() == before
    table("results", "--archive", "kept.jsonl")
    assert "api_token" in Path("kept.jsonl").read_text() and "hunter2" not in Path("kept.jsonl").read_text()


@pytest.mark.parametrize(
    ("config", "settings"),
    [({"env_fn": "<lambda>"}, 2), ({"env_id": "mine:A"}, 2), ({"env_id": "gymnasium.envs:A"}, 1)],
)
def test_lone_runs_whose_code_is_unknown_are_kept_apart(config, settings):
    write_run(1, **config), write_run(2, **config)
    notes = []
    assert len(group_runs(find.find_runs([Path("runs")], notes), notes)) == settings
    assert any("ran alone" in note and "--group" in note for note in notes) == (settings == 2)


def test_a_label_has_a_hash_only_where_nothing_else_tells_two_apart():
    write_run(1, agent_fn="Agent@1111", gamma=0.1, source_hash="b" * 64)
    write_run(2, agent_fn="Agent@2222", gamma=0.2, source_hash="b" * 64, package_hash="c")
    write_run(3, agent_fn="Agent@3333", gamma=0.2, source_hash="b" * 64, package_hash="c")
    for path in Path().glob("runs/*/*/config.json"):
        path.write_text(json.dumps(read_json(path) | {"package_hash": "c"}))
    labels = ["ppo gamma=0.1", "ppo gamma=0.2 agent_fn=Agent@2222", "ppo gamma=0.2 agent_fn=Agent@3333"]
    assert [row["label"] for row in table()] == labels
    assert compare.swept_arguments(group_runs(find.find_runs([Path("runs")], []), [])) == ["gamma"]


def test_a_new_label_keeps_its_place():
    write_run(1, gamma=0.1), write_run(2, gamma=0.2)
    assert [row["label"] for row in table("results", "--label", "ppo gamma=0.1", "zebra")] == ["zebra", "ppo gamma=0.2"]


@pytest.mark.slow
def test_two_meanings_of_one_named_env_are_two_settings():
    for g in (15, 30):
        path = write_run(1, eval_envs={"heavy": {"g": g}})
        (path / "metrics.jsonl").write_text(json.dumps({"global_step": 1000, "eval/heavy/return": -g}))
    assert len(table()) == 1 and [row["mean"] for row in table("results", "--metric", "eval/heavy/return")] == [
        "-15.0",
        "-30.0",
    ]


@pytest.mark.slow
def test_a_damaged_list_of_what_was_written_is_named(capsys):
    write_run(1), table()
    Path("out/.compare.json").write_text("")
    assert compare.main(["runs", "--out", "out"]) == 2 and ".compare.json" in capsys.readouterr().err


def test_the_default_curve_does_not_lag():
    rows = "".join(f"{t},{t / 100},200\n" for t in range(200, 50_001, 200))
    (write_run(1) / "episodes.csv").write_text(f"global_step,return,length\n{rows}")
    steps, _, values = find.find_runs([Path("runs")], [])[0].curve(runs.TRAINING).T
    assert values == approx(steps / 100, abs=7)  # the mean of the last 100 episodes would be 99 short


def test_runs_as_a_data_frame():
    write_run(1, gamma=0.1), write_run(2, gamma=0.2)
    frame = compare.read_runs("runs")
    assert frame[["setting", "gamma", "score"]].values.tolist() == [
        ["ppo gamma=0.1", 0.1, 1],
        ["ppo gamma=0.2", 0.2, 2],
    ]
