"""The examples in the docs run as they are printed."""

import re
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, checkpoint, flags, metrics, parse, python, read_json, settings, warnings, weights

import ppo_continuous
import ppo_discrete
from benchmark import publish


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


OPTIMISER, EXTRA_LOSS, *PROGRAMS = blocks("modifying.md", "python")


def run_as_main(program, argv, monkeypatch):
    monkeypatch.setattr("sys.argv", ["mine.py", *argv])
    exec(program, {"__name__": "__main__"})


def test_another_optimiser_and_schedule(monkeypatch):
    run_as_main(OPTIMISER, flags(ppo_discrete, log_every=1, learning_rate=0.004), monkeypatch)
    assert [row["charts/learning_rate"] for row in metrics()] == pytest.approx([4e-3, 3.414e-3, 2e-3, 5.86e-4], 1e-3)
    assert "square_avg" in checkpoint()["agent"]["optimizers"][0]["<state>"]["state"][0]


def test_the_extra_loss_on_a_vector_env_whose_envs_all_reset_at_once():
    names = {"__name__": "mine"}
    exec(EXTRA_LOSS, names)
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
@pytest.mark.parametrize("edit", blocks("modifying.md", "diff"), ids=["loss", "env loop"])
def test_the_edits_to_a_copy(edit):
    old, new = ("".join(line[1:] for line in edit.splitlines(True) if line[0] != sign) for sign in "+-")
    Path("my_ppo.py").write_text((ROOT / "ppo_discrete.py").read_text().replace(old, new))
    python("my_ppo.py", *flags(ppo_discrete, run_dir="mine"))
    ppo_discrete.main(flags(ppo_discrete))
    assert weights("mine") != weights("run")


def test_the_rising_gravity(monkeypatch):
    (program,) = blocks("curricula.md", "python")
    run_as_main(program, flags(ppo_continuous, log_every=1), monkeypatch)
    assert [row["charts/gravity"] for row in metrics()] == [6.25, 7.5, 8.75, 10]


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


@pytest.mark.parametrize("command", blocks("algorithms.md", "sh")[0].replace("\\\n", "").splitlines())
def test_the_flags_for_cleanrls_settings(command):
    _, name, *argv = command.split()
    args = parse({"ppo_discrete.py": ppo_discrete, "ppo_continuous.py": ppo_continuous}[name], argv)
    assert args.clip_vloss and args.batch_size // args.num_minibatches == (128 if "discrete" in name else 64)
    assert (args.gamma, args.gae_lambda, args.critic_layers, args.critic_norm) == (0.99, 0.95, (64, 64), False)
