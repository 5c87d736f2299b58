"""An edit anywhere in a copy counts, and counts the same alone, with the package, and in workers."""

import sys
from pathlib import Path

import pytest
from helpers import edited, import_copy, metrics, read_json, scores, settings, snapshot, stop_at, weights

STEP = "obs, reward, terminated, truncated, info = env.step(action)\n"
WAYS = ["alone", "package", "workers"]


def copy_of(text, way):
    with pytest.MonkeyPatch.context() as patch:
        if way == "alone":
            patch.setitem(sys.modules, "plainpg", None)
        return import_copy(f"mine_{way}", text)


def train_each_way(script, old, new, ways=WAYS[:2], **changes):
    """Also trains the original, as `run`."""
    script.train(script.Args(**settings(script, **changes)))
    for way in ways:
        copy = copy_of(edited(script, old, new), way)
        copy.train(
            copy.Args(**settings(script, run_dir=way, **changes | ({"async_envs": True} if way == "workers" else {})))
        )


@pytest.mark.slow
def test_an_edit_to_the_env_loop(script):
    train_each_way(script, STEP, f"{STEP}        reward = -reward\n", WAYS)
    assert weights("alone") == weights("package") == weights("workers") != weights("run")


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ppo_discrete"], indirect=True)
def test_episodes_that_restart_from_a_chosen_state(script):
    reset = "            self.obs[i], self.infos[i] = env.reset()\n"
    restart = (
        "            env.unwrapped.state = self.obs[i] = np.float32([2.39, 3, 0, 0])  # about to leave the track\n"
    )
    train_each_way(script, reset, reset + restart, WAYS)
    assert weights("alone") == weights("package") == weights("workers") != weights("run")
    assert (1, 1) in scores("package")[0] and scores("workers") == scores("package")


def test_an_edit_to_the_encoder(script):
    line = "return x.reshape(-1, *self.shape).to(self.dtype)"
    train_each_way(script, line, f"{line}.sin()")
    assert weights("alone") == weights("package") != weights("run")


def test_an_edit_to_the_evaluation(script):
    train_each_way(script, '[episode["return"] for episode in envs.ended]', '[7 - x["return"] for x in envs.ended]')
    plain, alone, package = (read_json(f"{run}/summary.json")["eval_return"] for run in ("run", *WAYS[:2]))
    assert alone == package == pytest.approx(7 - plain)


def test_an_edit_to_the_logger(script):
    train_each_way(script, 'row = {"global_step": step, ', 'row = {"global_step": step, "mine": 2 * step, ')
    assert metrics("alone")[-1]["mine"] == metrics("package")[-1]["mine"] == 2 * metrics()[-1]["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ppo_discrete"], indirect=True)
def test_the_scripts_own_make_env_is_used_everywhere_and_is_told_what_for(script, capsys):
    made = "gym.make(args.env_id, **kwargs)"
    copy = copy_of(edited(script, made, f"gym.wrappers.ClipReward({made}, 0, 0.5 if training else 0.25)"), "workers")
    copy.train(copy.Args(**settings(script, max_episode_steps=4, async_envs=True)))
    copy.main(["--evaluate", "run"])
    assert scores() == ({(2, 4)}, 1) and capsys.readouterr().out.count("evaluation return 1.00") == 2


@pytest.mark.parametrize("way", WAYS[:2])
def test_weights_that_compute_otherwise_here_are_refused_in_the_name_of_their_script(script, way):
    copy = copy_of(edited(script, '"tanh": nn.Tanh', '"tanh": nn.Softsign'), way)
    copy.train(copy.Args(**settings(script)))
    before = snapshot("run")
    for open_it in (
        lambda: script.load("run"),
        lambda: script.main(["--evaluate", "run"]),
        lambda: script.main(["--resume", "run", "--total-timesteps", "256"]),
        lambda: script.train(script.Args(**settings(script, init_from="run", run_dir="new"))),
    ):
        with pytest.raises((SystemExit, script.UserError), match=f"mine_{way}.py"):
            open_it()
    assert snapshot("run") == before and not Path("new").exists() and copy.load("run").global_step >= 128


def test_a_copy_that_computes_the_same_is_accepted(script):
    copy = copy_of(edited(script, "args.vf_coef * value_loss", "2 * args.vf_coef * value_loss"), "package")
    with pytest.raises(SystemExit):
        copy.train(copy.Args(**settings(script)), on_iteration=stop_at(1))
    assert script.train(script.Args(resume="run")).global_step >= 128


def test_a_field_that_a_copy_added_is_inherited(script):
    text = edited(script, "    # Networks\n", "    # Networks\n    width: int = 3\n")
    copy = copy_of(text.replace("[inputs, *args.actor_layers]", "[inputs, args.width]"), "package")
    copy.train(copy.Args(**settings(script, width=5)))
    assert copy.train(copy.Args(**settings(script, init_from="run", run_dir="new"))).model.actor[0].out_features == 5


def test_a_run_records_the_packages_code(script):
    script.train(script.Args(**settings(script)))
    kept = Path("run/source/plainpg/observations/cnn.py").read_bytes()
    assert kept == Path(script.__file__).with_name("plainpg").joinpath("observations/cnn.py").read_bytes()
    assert read_json("run/config.json")["package_hash"] == read_json("run/summary.json")["package_hash"]
