"""--classic."""

import json
import shutil
from dataclasses import asdict, dataclass, replace

import pytest
from helpers import flags, parse, read_json, stop_at, weights, without_package

from benchmark.compare import read_runs

# The defaults of CleanRL's ppo.py and ppo_continuous_action.py, with what their networks and wrappers fix.
BOTH = {"gamma": 0.99, "gae_lambda": 0.95, "anneal_lr": True, "norm_adv": True, "clip_coef": 0.2, "clip_vloss": True}
BOTH |= {"vf_coef": 0.5, "max_grad_norm": 0.5, "target_kl": None, "recompute_advantages": False, "min_adv_std": 0}
BOTH |= {"actor_layers": (64, 64), "critic_layers": (64, 64), "critic_norm": False, "activation": "tanh"}
NAMES = "total_timesteps learning_rate num_envs num_steps num_minibatches update_epochs ent_coef norm_obs norm_reward"
CLEANRL = {
    "ppo_discrete": BOTH | dict(zip(NAMES.split(), [5e5, 2.5e-4, 4, 128, 4, 4, 0.01, False, False], strict=True)),
    "ppo_continuous": BOTH | dict(zip(NAMES.split(), [1e6, 3e-4, 1, 2048, 32, 10, 0, True, True], strict=True)),
}
CLEANRL["ppo_continuous"] |= {"optimizer": "adam", "init_log_std": 0}


@pytest.fixture(params=["package", "alone"])
def either(request, ppo):
    return without_package(ppo) if request.param == "alone" else ppo


def test_it_gives_cleanrls_settings(ppo, either):
    for args in (either.Args(classic=True), parse(either, ["--classic"])):
        assert CLEANRL[ppo.__name__].items() <= asdict(args).items()
    assert vars(either.Args(classic=True)).keys() == asdict(either.Args()).keys()
    assert either.Args().num_envs == parse(either, []).num_envs == 16


def test_any_other_flag_counts_even_at_our_own_default(either):
    typed = parse(either, ["--num-envs", "16", "--classic", "--critic-norm", "--gamma=0.5"])
    given = either.Args(num_envs=16, classic=True, critic_norm=True, gamma=0.5)
    for args in (typed, given, replace(given, seed=2)):
        assert (args.num_envs, args.critic_norm, args.gamma, args.clip_vloss) == (16, True, 0.5, True)


def test_a_subclass_gets_it(either):
    @dataclass
    class Mine(either.Args):
        gamma: float = 0.5
        bonus: float = 1

    found = []
    either.main(["--classic", "--bonus", "2"], Mine, train=found.append)
    assert (found[0].gamma, found[0].bonus, Mine(classic=True).gamma, Mine().gamma) == (0.99, 2, 0.99, 0.5)


@pytest.mark.slow
def test_the_config_holds_the_real_values_and_a_resume_keeps_them(ppo):
    ppo.main([*flags(ppo, run_dir="unbroken"), "--classic"])
    with pytest.raises(SystemExit):
        ppo.main([*flags(ppo), "--classic"], on_iteration=stop_at(1))
    ppo.main(["--resume", "run"])
    ppo.main(["--evaluate", "run"])
    config = read_json("run/config.json")
    assert weights() == weights("unbroken") and (config["gamma"], config["num_envs"]) == (0.99, 2)
    assert "classic=True" in config["label"] and "gamma" not in config["label"]


def test_compare_calls_it_classic_and_names_what_departs_from_it(ppo, either):
    argv = ["--env-id", "CartPole-v1" if "discrete" in ppo.__name__ else "Pendulum-v1", "--total-timesteps", "2048"]
    for name, more in {"ours": [], "classic": ["--classic"]}.items():
        either.main([*argv, *more, "--exp-name", "ppo", "--eval-episodes", "1", "--run-dir", f"runs/{name}"])
    assert sorted(read_runs("runs")["setting"]) == ["ppo", "ppo classic"]
    shutil.copytree("runs/classic", "other")
    with open("other/config.json", "w") as file:
        json.dump(read_json("runs/classic/config.json") | {"gamma": ppo.Args.gamma}, file)
    assert sorted(read_runs("runs/ours", "other")["setting"]) == ["ppo", f"ppo classic gamma={ppo.Args.gamma}"]
