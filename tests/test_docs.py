"""The examples in the docs run as they are printed."""

import re
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import (
    ROOT,
    checkpoint,
    flags,
    metrics,
    python,
    read_json,
    settings,
    warnings,
    weights,
)

import ppo_continuous
import ppo_discrete
from benchmark import publish


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


OPTIMISER, EXTRA_LOSS, *PROGRAMS = blocks("modifying.md", "python")
# What the first release's docs showed.
ATARI = """
import ale_py
import gymnasium as gym

from ppo_discrete import Args, train

gym.register_envs(ale_py)

def env_fn():
    env = gym.make("ALE/Pong-v5", frameskip=1, render_mode="rgb_array")
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)

args = Args(total_timesteps=10_000_000, num_envs=8, update_epochs=4, learning_rate=2.5e-4, gamma=0.99, clip_coef=0.1,
            actor_layers=(), critic_layers=(), max_episode_steps=27_000, cuda=True)
train(args, env_fn)
"""


def run_as_main(program, argv, monkeypatch):
    monkeypatch.setattr("sys.argv", ["mine.py", *argv])
    exec(program, {"__name__": "__main__"})


def test_another_optimiser_and_schedule(monkeypatch):
    run_as_main(OPTIMISER, flags(ppo_discrete, log_every=1, learning_rate=0.004), monkeypatch)
    assert [row["charts/learning_rate"] for row in metrics()] == pytest.approx([4e-3, 3.414e-3, 2e-3, 5.86e-4], 1e-3)
    assert "square_avg" in checkpoint()["agent"]["optimizer"]["<state>"]["state"][0]


@pytest.mark.parametrize("released", [False, True])
def test_the_extra_loss_on_a_vector_env_whose_envs_all_reset_at_once(released):
    added = 'self.optimizer.add_param_group({"params": self.speed_head.parameters(), "lr": self.args.learning_rate})'
    by_hand = f"nn.Linear(self.model.num_features, 1).to(self.device)\n        {added}"
    names = {"__name__": "mine"}
    exec(
        EXTRA_LOSS.replace("self.learn(nn.Linear(self.model.num_features, 1))", by_hand) if released else EXTRA_LOSS,
        names,
    )
    args = names["Args"](**settings(ppo_continuous, max_episode_steps=None))
    ppo_continuous.train(args, lambda: gym.make_vec("HalfCheetah-v5", 2, max_episode_steps=5), agent_fn=names["Agent"])
    assert metrics()[-1]["losses/speed_loss"] > 0 and warnings() == []


def test_one_more_quantity_and_loss(monkeypatch):
    options = {"env_id": "HalfCheetah-v5", "total_timesteps": 640, "learning_rate": 0.01, "log_every": 1}
    run_as_main(EXTRA_LOSS, flags(ppo_continuous, **options), monkeypatch)
    losses = [row["losses/speed_loss"] for row in metrics()]
    assert sum(losses[-5:]) < sum(losses[:5]) and "speed_head" in checkpoint()["agent"]


@pytest.mark.slow
@pytest.mark.parametrize("example", PROGRAMS, ids=["control", "network", "loop", "probabilities"])
def test_python_examples(example):
    names = {}
    exec(example, names)
    if "model_fn" in names:
        assert read_json("runs/layer-norm/summary.json")["eval_return"] > 100
    if "stop_when_solved" in names:
        assert 0 < checkpoint(names["agent"].run_dir)["global_step"] == names["agent"].global_step < 100_000
    if "policy" in names:
        assert names["policy"].probs.flatten().tolist() == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.slow
def test_the_changed_loss():
    (edit,) = blocks("modifying.md", "diff")
    old, new = ("".join(line[1:] for line in edit.splitlines(True) if line[0] == sign) for sign in "-+")
    Path("my_ppo.py").write_text((ROOT / "ppo_discrete.py").read_text().replace(old, new))
    python("my_ppo.py", *flags(ppo_discrete, run_dir="mine"))
    ppo_discrete.main(flags(ppo_discrete))
    assert weights("mine") != weights("run")


@pytest.mark.slow
def test_the_first_releases_atari_program(monkeypatch):
    pytest.importorskip("ale_py")
    train = ppo_discrete.train
    brief = {"total_timesteps": 64, "num_steps": 8, "max_episode_steps": 20, "eval_episodes": 1, "run_dir": "run"}
    monkeypatch.setattr(ppo_discrete, "train", lambda args, env_fn: train(replace(args, **brief), env_fn))
    exec(ATARI, {})
    assert ppo_discrete.load("run").encode.shape == (4, 84, 84)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]  # as on GitHub
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_the_pages_show_every_kept_run_and_no_row_mixes_versions_of_a_script():
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert publish.with_tables(pages) == pages, "run python -m benchmark.publish"
    for path in (ROOT / "benchmark/results").glob("*.jsonl"):
        groups = publish.read_suite(path.stem)
        assert publish.table(path.stem) in pages and not any("@" in group.label for group in groups)
        assert sum(len(group.runs) for group in groups) == len(path.read_text().splitlines())


def test_no_published_run_that_learns_gave_a_false_warning():
    groups = [group for path in (ROOT / "benchmark/results").glob("*.jsonl") for group in publish.read_suite(path.stem)]
    learners = [group for group in groups if group.label not in ("ppo_rnd bonus_coef=0", "random policy")]
    summaries = [(x.env_id, run.summary) for x in learners for run in x.runs]
    learnt = [(env_id, x) for env_id, x in summaries if (env_id, x["train_return"]) != ("Acrobot-v1", -500)]  # no goal
    given = {(env_id, text) for env_id, x in learnt for text in x.get("warnings", [])}
    # Taxi's is true: the suite leaves its mask unused, as SB3's PPO cannot take one.
    unused = "The env offers an action mask that is not used, so illegal actions are taken. Give --action-masks."
    assert given == {("Taxi-v4", unused)}


@pytest.mark.parametrize("command", blocks("algorithms.md", "sh")[0].replace("\\\n", "").splitlines())
def test_the_flags_for_cleanrls_settings(command):
    _, name, *argv = command.split()
    args = {"ppo_discrete.py": ppo_discrete, "ppo_continuous.py": ppo_continuous}[name].parse_args(argv)
    assert args.clip_vloss and args.batch_size // args.num_minibatches == (128 if "discrete" in name else 64)
    assert (args.gamma, args.gae_lambda, args.critic_layers, args.critic_norm) == (0.99, 0.95, (64, 64), False)
