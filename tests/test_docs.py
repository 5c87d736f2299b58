"""The examples in the docs run as they are printed."""

import json
import re
import subprocess
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import ROOT, checkpoint, episodes, flags, metrics, parse, python, read_json, settings, warnings, weights

import ppo_continuous
import ppo_discrete
from benchmark import publish


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


OPTIMISER, TWO_OPTIMISERS, CRITIC, EXTRA_LOSS, RESET, TASKS, *PROGRAMS = blocks("modifying.md", "python")


def run_as_main(program, argv, monkeypatch):
    monkeypatch.setattr("sys.argv", ["mine.py", *argv])
    exec(program, {"__name__": "__main__"})


def test_another_optimiser_and_schedule(monkeypatch):
    run_as_main(OPTIMISER, flags(ppo_discrete, log_every=1, learning_rate=0.004), monkeypatch)
    assert [row["charts/learning_rate"] for row in metrics()] == pytest.approx([4e-3, 3.414e-3, 2e-3, 5.86e-4], 1e-3)
    assert "square_avg" in checkpoint()["agent"]["optimizers"][0]["<state>"]["state"][0]


def test_a_second_optimiser(monkeypatch):
    run_as_main(TWO_OPTIMISERS, flags(ppo_discrete, actor_layers=(8, 8), critic_layers=(8, 8)), monkeypatch)
    muon = checkpoint()["agent"]["optimizers"][1]["<state>"]
    assert len(muon["state"]) == 2 and muon["param_groups"][0]["lr"] == pytest.approx(0.005 / 4)


def test_a_new_critic():
    names = {"__name__": "mine"}
    exec(CRITIC, names)
    agent = ppo_continuous.train(ppo_continuous.Args(**settings(ppo_continuous)), agent_fn=names["Agent"])
    obs = torch.zeros(1, *agent.observation_space.shape)
    mean = (agent.model.value(obs) + agent.twin(agent.model.features(obs))).item() / 2
    assert agent.value(obs[0].numpy()) == pytest.approx(mean * agent.model.return_normaliser.rms().item(), 1e-4)
    assert agent.twin[0].weight.grad.any()


def test_resetting_a_network():
    names, seen = {"__name__": "mine"}, {}
    exec(RESET, names)

    def look(agent, row):
        names["reset_critic"](agent, row)
        seen[agent.global_step // 4] = agent.model.critic[0].bias.any().item(), len(agent.optimizer.state)

    options = settings(ppo_continuous, num_steps=2, total_timesteps=208, update_epochs=1, num_minibatches=1)
    ppo_continuous.train(ppo_continuous.Args(**options), on_iteration=look)
    assert [seen[update] for update in (49, 50, 51)] == [(True, 11), (False, 5), (True, 11)]


@pytest.mark.slow
def test_tasks_in_sequence():
    exec(TASKS.replace("100_000", "2048, eval_episodes=1"), {})
    light, heavy = (metrics(f"runs/{name}")[-1] for name in ("light", "heavy"))
    assert light["eval/light/return"] == light["eval/return"] != light["eval/heavy/return"]
    assert heavy["eval/heavy/return"] == heavy["eval/return"] != heavy["eval/light/return"]
    assert weights("runs/light")["obs_normaliser.mean"] == weights("runs/heavy")["obs_normaliser.mean"]


def test_the_readme_says_where_the_algorithm_ends():
    lines = (ROOT / "ppo_discrete.py").read_text().splitlines()
    said = re.findall(r"at line ([\d,]+)\b", (ROOT / "README.md").read_text())
    following = [lines[int(number.replace(",", "")) + 2] for number in said]
    assert following == ["# ---- Networks ----", "# ---- Logs and checkpoints ----"]


def test_carrying_an_edit_to_a_newer_script():
    original = (ROOT / "ppo_discrete.py").read_text()
    edit, news = ("    ratio = log_ratio.exp()", "    ratio = 1 + log_ratio"), ("seed: int = 1", "seed: int = 2")
    Path("original.py").write_text(original)
    Path("my_ppo.py").write_text(original.replace(*edit))
    Path("ppo_discrete.py").write_text(original.replace(*news))
    subprocess.run(blocks("modifying.md", "sh")[0].splitlines()[1].split(), check=True)
    assert edit[1] in (merged := Path("my_ppo.py").read_text()) and news[1] in merged


def test_the_notebooks_table():
    ppo_discrete.main(flags(ppo_discrete, run_dir="sweeps/mine/1"))
    names = {}
    exec(*blocks("comparing.md", "python"), names)
    assert names["runs"]["score"].tolist() == [read_json("sweeps/mine/1/summary.json")["eval_return"]]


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


@pytest.mark.slow
def test_the_real_playground():
    pytest.importorskip("mujoco_playground")
    Path("my_task.py").write_text(blocks("simulators.md", "python")[0])
    task = json.dumps({"task": "CartpoleBalance", "impl": "jax", "episode_length": 10})
    small = ["--num-envs=4", "--num-steps=10", "--total-timesteps=80", "--eval-episodes=4", "--run-dir=run"]
    python("-m", "examples.ppo_robot", "--env-id", "my_task:make", "--env-kwargs", task, *small)
    assert 0 < read_json("run/summary.json")["eval_return"] <= 10 and metrics()[-1]["charts/episodic_length"] == 10


NO_VISUALS = """
import sapien, unittest.mock
sapien.render.RenderMaterial = unittest.mock.MagicMock()
for name in dir(sapien.ActorBuilder):
    if name.startswith("add_") and "visual" in name:
        setattr(sapien.ActorBuilder, name, lambda self, *_, **__: self)
"""


@pytest.mark.slow
def test_the_real_maniskill():
    """On a CPU it has one env. Its visuals need a Vulkan driver even where nothing is drawn, so they are stubbed."""
    pytest.importorskip("mani_skill")
    program = blocks("simulators.md", "python")[1].replace('"state"', '"state", render_backend="none"')
    Path("mine.py").write_text(NO_VISUALS + program)
    small = ["--num-envs=1", "--num-steps=64", "--total-timesteps=192", "--eval-episodes=1", "--run-dir=run"]
    python("mine.py", "--env-id", "PickCube-v1", *small)
    assert metrics()[-1]["charts/episodic_length"] == 50 and "charts/success_rate" in metrics()[-1]
    assert episodes()[0][0] % 50  # the first episode was staggered


def test_links_lead_somewhere():
    for page in {*ROOT.glob("*.md"), *publish.PAGES}:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]  # as on GitHub
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_the_pages_show_every_kept_run_and_no_row_mixes_versions_of_a_script():
    pages = "".join(path.read_text() for path in publish.PAGES)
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
    assert (getattr(args, "optimizer", "adam"), args.min_adv_std) == ("adam", 0)
    assert args.update_epochs == (4 if "discrete" in name else 10)
