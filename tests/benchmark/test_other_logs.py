"""benchmark.compare on what others log: Stable-Baselines3, CleanRL, and tables that people save."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import flags, read_json
from pytest import approx
from torch.utils.tensorboard import SummaryWriter

import ppo_discrete
from benchmark import compare
from benchmark.logs import find, runs
from benchmark.report import plots


def results(*argv):
    assert compare.main([*argv, "--out", "out"]) == 0
    with open("out/results.csv", newline="") as file:
        return {row["label"]: row for row in csv.DictReader(file)}


def train_sb3(seed, monitor=None, board=None, evaluate=False):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("CartPole-v1", 2, seed, monitor_dir=monitor)
    model = sb3.PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=seed, tensorboard_log=board)
    callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=64, n_eval_episodes=1) if evaluate else None
    model.learn(256, callback)
    envs.close()
    return np.mean([x["r"] for x in model.ep_info_buffer]), callback and callback.last_mean_reward


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["monitor", "board", "both"])
def test_sb3s_training_return_is_set_against_our_training_return(kind, capsys):
    expected = []
    for seed in (1, 2):
        folder = f"logs/sb3/seed{seed}"
        monitor, board = folder if kind != "board" else None, {"board": "logs/sb3", "both": folder}.get(kind)
        expected.append(train_sb3(seed, monitor, board)[0])
    ppo_discrete.main(flags(ppo_discrete, run_dir="logs/ours"))
    theirs, ours = results("logs").values()
    assert (theirs["env_id"], theirs["seeds"]) == ("CartPole-v1", "2") and theirs["label"].startswith("SB3")
    assert float(theirs["mean"]) == approx(np.mean(expected))
    assert float(ours["mean"]) == read_json("logs/ours/summary.json")["train_return"]
    assert "every run is scored by the training return" in capsys.readouterr().out


def test_sb3s_evaluations_are_set_against_ours():
    _, expected = train_sb3(1, board="logs/sb3", evaluate=True)
    ppo_discrete.main(flags(ppo_discrete, run_dir="logs/ours"))
    theirs, ours = results("logs").values()
    assert (float(theirs["mean"]), theirs["measure"]) == (expected, "evaluation return")
    assert float(ours["mean"]) == read_json("logs/ours/summary.json")["eval_return"]


def test_cleanrls_settings_and_seeds_are_told_apart_and_the_rest_is_named(capsys):
    for seed, gamma, episodes in ((1, 0.9, 150), (2, 0.9, 150), (1, 0.5, 150), (3, 0.9, 20)):
        arguments = {"exp_name": "ppo", "env_id": "A-v0", "seed": seed, "gamma": gamma, "total_timesteps": 1500}
        with SummaryWriter(f"logs/A-v0__ppo__{seed}__{gamma}") as board:
            table = "".join(f"\n|{name}|{value}|" for name, value in arguments.items())
            board.add_text("hyperparameters", f"|param|value|\n|-|-|{table}")
            for t in range(1, episodes + 1):
                board.add_scalar("charts/episodic_return", t + seed, 10 * t)
    with SummaryWriter("logs/classifier") as board:
        board.add_scalar("accuracy", 1, 1)
    Path("logs/notes.csv").write_text("a,b\n1,2\n")
    Path("logs/curves.npz").touch()
    found = {label: (row["seeds"], float(row["mean"])) for label, row in results("logs").items()}
    assert found == {"CleanRL ppo gamma=0.5": ("1", 101.5), "CleanRL ppo gamma=0.9": ("2", 102)}
    output = capsys.readouterr().out
    assert all(x in output for x in ("classifier is skipped", "notes.csv", "curves.npz", "3__0.9 is unfinished"))


TABLE = "env,setting,seed,step,value\nA,paper,1,1000,-2.5\nA,paper,1,2000,1234.5\nA,paper,2,2000,3\n"
SAVED = {
    "clean": TABLE,
    "by Excel": "\ufeff" + TABLE.replace("\n", ",,\r\n") + ",,,,,,\r\n",
    "with semicolons": TABLE.replace(",", ";"),
    "with tabs": TABLE.replace(",", "\t"),
    "with a title": f"Table 2\n\n{TABLE.replace('env,setting', ' Env , Setting')}",
    "typeset": TABLE.replace("-", "−").replace("2000", "2e3"),
    "by pandas": "".join(f"{i or ''},{line}\n" for i, line in enumerate(TABLE.replace(",1,1", ",1.0,1").split())),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(how):
    Path("table.csv").write_bytes(SAVED[how].encode())
    found = {
        run.config["seed"]: run.curve(runs.GIVEN)[:, ::2].tolist() for run in find.find_runs([Path("table.csv")], [])
    }
    assert found == {"1": [[1000, -2.5], [2000, 1234.5]], "2": [[2000, 3]]}


def test_spaces_that_look_alike_are_alike():
    Path("table.csv").write_text(TABLE.replace("paper", "my\xa0 PPO", 1).replace("paper", "my PPO"), encoding="utf-8")
    assert list(results("table.csv")) == ["my PPO"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "A,paper,3,2000,12 ± 3\n", "line 5"),
        (TABLE + "A,paper,2,2000,4\n", "a second value"),
        (TABLE + 'A,"paper,3,2000,4\n', "quote"),
        (TABLE + "A,paper,3,2000,1,5\n", "more cells"),
        ("env;setting;seed;step;value\nA;paper;1;10;1.234\n", "1.234 or 1234"),
        (TABLE.replace(",", ";").replace(".", ","), "line 2: write the value `-2,5` as a number"),
        (TABLE.replace("1234.5", '"1,234"'), "line 3"),
        (TABLE.replace("\n", ",\n") + "A,paper,3,2000,1,5\n", "more cells"),
        ("env,value\nA,1\n", "env,setting,seed,step,value"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(text, message, capsys):
    Path("table.csv").write_text(text, encoding="utf-8")
    assert compare.main(["table.csv", "--out", "out"]) == 2 and message in capsys.readouterr().err


def test_a_table_beside_our_runs_is_flagged(capsys):
    Path("table.csv").write_text(TABLE.replace("A,", "CartPole-v1,"))
    ppo_discrete.main(flags(ppo_discrete))
    assert float(results("run", "table.csv")["paper"]["mean"]) == (1234.5 + 3) / 2
    assert "A table does not say whether it holds a training return" in capsys.readouterr().out


def write_monitor(path, *jobs):
    """Each job is a list of returns, and starts its clock again, as one that appends does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{r},10,{t + 1}\n" for returns in jobs for t, r in enumerate(returns))
    Path(path).write_text('#{"t_start": 100, "env_id": "A-v0"}\nr,l,t\n' + rows)


def means(*argv):
    return {label: (int(row["seeds"]), float(row["mean"])) for label, row in results(*argv).items()}


def test_a_monitor_file_that_a_second_job_appended_to_is_read_in_its_order():
    write_monitor("logs/monitor.csv", [10] * 300, [90] * 150)
    assert means("logs") == {"SB3 logs": (1, 90)}


def test_an_evaluation_envs_monitor_is_not_training(capsys):
    write_monitor("logs/train.monitor.csv", [100] * 50), write_monitor("logs/eval.monitor.csv", [500] * 50)
    assert means("logs") == {"SB3 logs": (1, 100)} and "eval.monitor.csv is skipped" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("logged", [10, 400])
def test_a_board_beside_a_monitor_is_the_same_run_only_if_their_numbers_agree(logged):
    write_monitor("logs/a2c/0.monitor.csv", [10] * 50)
    with SummaryWriter("logs/PPO_1") as board:
        board.add_scalar("rollout/ep_rew_mean", logged, 500)
    assert means("logs") == {"SB3 a2c": (1, 10)} | ({"SB3 PPO": (1, 400)} if logged == 400 else {})


@pytest.mark.slow
def test_numbered_folders_are_seeds_only_if_they_say_so_or_the_user_does(capsys):
    for name, score in {"ppo_batch_16": 1, "ppo_batch_32": 2, "PPO_99": 3, "PPO_100": 5}.items():
        write_monitor(f"logs/{name}/monitor.csv", [score])
    assert means("logs") == {"SB3 PPO": (2, 4), "SB3 ppo_batch_16": (1, 1), "SB3 ppo_batch_32": (1, 2)}
    assert capsys.readouterr().out.count("--group PATH LABEL") == 2
    argv = ["--group", "logs/ppo_batch_*", "mine", "--group", "logs/PPO_99", "old"]
    assert means("logs", *argv) == {"mine": (2, 1.5), "old": (1, 3), "SB3 PPO": (1, 5)}
    assert compare.main(["logs", "--out", "out", "--group", "absent", "x"]) == 2


def test_a_tables_last_value_that_is_missing_is_not_replaced_by_an_earlier_one(capsys):
    Path("table.csv").write_text(TABLE.replace("1234.5", "NaN"))
    assert means("table.csv") == {"paper": (1, 3)} and "NaN" in capsys.readouterr().out


def test_names_that_differ_only_in_their_spelling_are_named(capsys):
    text = TABLE.replace("paper", "Pape\u0301r", 1).replace("paper", "Papér", 1).replace("paper", "papér.")
    Path("table.csv").write_text(text, encoding="utf-8")
    assert means("table.csv") == {"Papér": (1, 1234.5), "papér.": (1, 3)} and "spell them" in capsys.readouterr().out


def test_a_seed_that_stopped_early_is_unfinished_whoever_logged_it(capsys):
    Path("table.csv").write_text("env,setting,seed,step,value\nA,x,1,1e6,500\nA,x,2,999000,500\nA,x,3,1000,20\n")
    assert means("table.csv") == {"x": (2, 500)} and "unfinished" in capsys.readouterr().out
    write_monitor("logs/seed1/monitor.csv", [500] * 200), write_monitor("logs/seed2/monitor.csv", [20] * 3)
    assert means("logs") == {"SB3 logs": (1, 500)}


def test_cleanrls_older_name_for_the_env_does_not_hide_its_arguments():
    for seed, rate, score in ((1, 0.1, 400), (2, 0.2, 20)):
        with SummaryWriter(f"logs/A-v0__ppo__{seed}__0") as board:
            table = f"|param|value|\n|-|-|\n|exp_name|ppo|\n|gym_id|A-v0|\n|seed|{seed}|\n|rate|{rate}|"
            board.add_text("hyperparameters", table)
            board.add_scalar("charts/episodic_return", score, 10)
    assert means("logs") == {"CleanRL ppo rate=0.1": (1, 400), "CleanRL ppo rate=0.2": (1, 20)}


def test_monitor_files_of_different_days_are_different_runs():
    write_monitor("logs/0.monitor.csv", [26] * 50), write_monitor("logs/1.monitor.csv", [90] * 50)
    Path("logs/1.monitor.csv").write_text(Path("logs/1.monitor.csv").read_text().replace("100,", "90000,"))
    assert sorted(means("logs").values()) == [(1, 26), (1, 90)]


def test_envs_that_share_a_monitor_file_share_its_time():
    rows = "".join(f"1,10,{t - lag}\n" for t in range(2, 105) for lag in (0, 0.5, 0.2, 1.5))
    Path("logs").mkdir()
    Path("logs/monitor.csv").write_text('#{"t_start": 100, "env_id": "A-v0"}\nr,l,t\n' + rows)
    assert float(results("logs")["SB3 logs"]["seconds"]) == 104


def test_frames_are_named_as_frames_or_become_the_boards_steps():
    write_monitor("logs/monitor.csv", [1] * 400)
    Path("logs/monitor.csv").write_text(Path("logs/monitor.csv").read_text().replace("A-v0", "PongNoFrameskip-v4"))
    assert list(results("logs")) == ["SB3 logs (frames)"]
    with SummaryWriter("logs") as board:
        for step in range(50, 1001, 50):
            board.add_scalar("rollout/ep_rew_mean", 1, step)
    assert float(results("logs")["SB3 logs"]["steps"]) == 1000


def test_the_env_that_is_given_is_not_guessed_from_a_folders_name():
    for name in ("ppo", "a2c"):
        write_monitor(path := Path(f"logs/{name}-LunarLander-v2_seed1/monitor.csv"), [1])
        path.write_text(path.read_text().replace('"A-v0"', "null"))
    found = results("logs", "--env-id", "LunarLander-v2")
    assert {label: row["env_id"] for label, row in found.items()} == dict.fromkeys(
        ["SB3 a2c", "SB3 ppo"], "LunarLander-v2"
    )


def test_the_env_that_is_given_wins_over_a_folder_that_looks_like_one():
    for seed in (1, 2):
        write_monitor(path := Path(f"my-thesis-v2/ppo/seed{seed}/monitor.csv"), [seed])
        path.write_text(path.read_text().replace('"A-v0"', "null"))
    (row,) = results("my-thesis-v2", "--env-id", "LunarLander-v2").values()
    assert (row["env_id"], row["seeds"]) == ("LunarLander-v2", "2")


def test_a_monitor_file_that_envs_have_written_over_is_refused(capsys):
    from stable_baselines3.common.monitor import Monitor

    envs = [Monitor(gym.make("CartPole-v1"), "logs/all") for _ in range(4)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
        env.action_space.seed(seed)
    for env in envs * 2000:
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    for env in envs:
        env.close()
    assert compare.main(["logs", "--out", "out"]) == 2 and "a file of its own" in capsys.readouterr().err


def test_names_that_differ_only_in_their_case_are_refused(capsys):
    Path("table.csv").write_text(TABLE.replace("paper", "PAPER", 1))
    assert compare.main(["table.csv", "--out", "out"]) == 2 and "`PAPER` and `paper`" in capsys.readouterr().err


def test_runs_with_one_seed_are_repeats_only_if_their_results_agree():
    for name, last in {"a": "1234.5", "b": "1234.5", "c": "7"}.items():
        Path(f"{name}.csv").write_text(TABLE.replace("1234.5", last))
    assert means("a.csv", "b.csv", "c.csv") == {"paper": (3, approx((1234.5 + 3 + 7) / 3))}


def test_read_runs_skips_what_compare_wrote_and_has_its_columns_without_runs():
    Path("empty").mkdir()
    Path("table.csv").write_text(TABLE)
    results("table.csv")
    found, nothing = compare.read_runs("."), compare.read_runs("empty")
    assert len(found) == 2 and not any("out" in note for note in found.attrs["notes"])
    assert nothing.empty and list(nothing) == list(found)[:9]


def test_the_labels_of_a_small_figure_are_whole(monkeypatch):
    Path("table.csv").write_text(TABLE + TABLE.partition("\n")[2].replace("A,", "B,"))
    figures = {}
    monkeypatch.setattr(plots, "save", lambda figure, stem, **_: figures.setdefault(stem.name, figure))
    results("table.csv", "--size", "3.25", "2.2")
    figure = figures["curves_steps"]
    figure.draw_without_rendering()
    first, second = (axes.xaxis.label.get_window_extent() for axes in figure.axes)
    assert first.x0 >= 0 and first.x1 < second.x0 and second.x1 <= figure.bbox.x1
