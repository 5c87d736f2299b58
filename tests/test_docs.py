"""The examples in the docs run as they are printed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, flags, python, read_json, weights

import ppo_discrete
from benchmark import runs, stats


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("example", blocks("modifying.md", "python"), ids=["network", "loop", "probabilities"])
def test_python_examples(example):
    names = {}
    exec(example, names)
    if "model_fn" in names:
        assert read_json("runs/layer-norm/summary.json")["eval_return"] > 100
    if "policy" in names:
        assert names["policy"].probs.flatten().tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_changed_loss():
    (edit,) = blocks("modifying.md", "diff")
    old, new = ("".join(line[1:] for line in edit.splitlines(True) if line[0] == sign) for sign in "-+")
    Path("my_ppo.py").write_text((ROOT / "ppo_discrete.py").read_text().replace(old, new))
    python("my_ppo.py", *flags(ppo_discrete, run_dir="mine"))
    ppo_discrete.main(flags(ppo_discrete))
    assert weights("mine") != weights("run")


def test_the_atari_example(monkeypatch):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    train = ppo_discrete.train
    brief = {"total_timesteps": 2048, "max_episode_steps": 100, "eval_episodes": 1, "run_dir": "run"}
    monkeypatch.setattr(ppo_discrete, "train", lambda args, env_fn: train(replace(args, **brief), env_fn))
    exec(*blocks("environments.md", "python"), {})
    assert ppo_discrete.load("run").encode.shape == (4, 84, 84)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                assert anchor in re.findall(r"#-(.*)", target.read_text().lower().replace(" ", "-"))


def rounded(x):
    return f"{x:,.0f}" if abs(x) >= 200 else f"{x:.1f}"


@pytest.mark.parametrize("folder", ["mujoco", "small", "ablation"])
def test_the_results_page_shows_every_kept_run(folder):
    page, kept = (ROOT / "docs/results.md").read_text(), runs.find_runs([ROOT / "benchmark/results" / folder], [])
    groups = runs.group_runs(runs.merge_versions(kept, []), [])
    assert sum(len(group.results()) for group in groups) == len(kept) > 0
    for group in groups:
        group.runs.sort(key=lambda run: run.config["seed"])
        mean, low, high = map(rounded, stats.mean(group.results()))
        each = ", ".join(f"{x:.0f}" for x in group.results())
        training, minutes = group.results("train_return").mean(), group.results("train_seconds").mean() / 60
        assert f"| {mean} ({low} to {high}) | {each} | {rounded(training)} | {minutes:.1f} |" in page
