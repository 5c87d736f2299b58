"""What a run says made it."""

import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    actions_for,
    flags,
    new_python,
    python,
    read_json,
    small,
    stop_at,
    warnings,
)
from toy_envs import Count

import ppo_discrete
from benchmark.logs import find
from benchmark.report.groups import group_runs
from plainpg.runs.format import setting_hash
from plainpg.runs.identity.record import describe_functions


def seeds_by_setting(folder):
    return sorted(len(group.runs) for group in group_runs(find.find_runs([Path(folder)], []), []))


@pytest.mark.slow
def test_different_functions_are_different_settings_and_seeds_are_not(script):
    def run(name, seed, n=16, gain=1.0, base=script.Agent):
        args = small(script, run_dir=f"runs/{name}", seed=seed, total_timesteps=32)

        def model_fn(*given):
            model = script.ActorCritic(*given)
            script.layer_init(model.actor[0], gain + 0 * seed * args.seed)
            return model

        script.train(args, lambda: Count(n, actions_for(script)), model_fn, agent_fn=base)

    class Mine(script.Agent):
        pass

    run("a", 1), run("b", 2), run("env", 3, n=8), run("model", 4, gain=2.0), run("agent", 5, base=Mine)
    assert seeds_by_setting("runs") == [1, 1, 1, 2]
    assert len({setting_hash(read_json(path)) for path in Path().glob("runs/*/config.json")}) == 4


@pytest.mark.slow
def test_the_driver_is_kept_and_is_part_of_the_setting():
    import ppo_discrete

    program = "import ppo_discrete as ppo\nppo.main(model_fn=lambda *given: ppo.ActorCritic(*given))\n"
    for seed, text in enumerate([program, program, f"import torch; torch.set_flush_denormal(True)\n{program}"]):
        Path("mine.py").write_text(text)
        new_python("mine.py", *flags(ppo_discrete, seed=seed, run_dir=f"runs/{seed}", total_timesteps=32))
        assert Path(f"runs/{seed}/source/mine.py").read_text() == text
    assert seeds_by_setting("runs") == [1, 2]


@dataclass
class Scaled:
    gain: object

    def __call__(self):
        return self.gain


def capturing(value):
    return lambda: value


def print_of(function, script, seed=1):
    return describe_functions({"env_fn": function}, small(script, seed=seed))


@pytest.mark.parametrize("holder", [Scaled, capturing, lambda x: partial(capturing, x), lambda x: Scaled(x).__call__])
@pytest.mark.parametrize(
    "make",
    [
        float,
        lambda x: np.r_[np.zeros(1000), x, np.zeros(1000)],  # its repr hides the middle
        lambda x: {"a", "b", x},
        lambda x: {"weight": torch.full((3,), 1 + x * 1e-6)},
        lambda x: torch.nn.Dropout(x / 10),
        lambda x: {"track": x},  # named as a flag is, and no flag
        lambda x: [Scaled([Scaled(x)])],
    ],
)
def test_a_functions_identity_takes_in_the_data_that_it_holds(script, holder, make):
    one, same, other = (print_of(holder(make(x)), script) for x in (1, 1, 2))
    assert one == same != other and "undescribed" not in one


def test_what_cannot_be_described_keeps_runs_apart(script):
    lock, notes = threading.Lock(), []
    for seed in (1, 2):
        script.train(small(script, seed=seed, run_dir=f"runs/{seed}"), lambda: lock and Count(3, actions_for(script)))
    assert len(group_runs(find.find_runs([Path("runs")], notes), notes)) == 2
    assert len({setting_hash(read_json(path)) for path in Path().glob("runs/*/config.json")}) == 2
    assert any("env_fn holds a lock" in note and "--exp-name" in note for note in notes)


@pytest.mark.slow
def test_a_seed_under_another_name_and_another_on_iteration_keep_runs_apart(script):
    notes = []
    for s in (1, 2):
        script.train(small(script, seed=s, run_dir=f"a/{s}"), lambda s=s: s and Count(3, actions_for(script)))
        script.train(small(script, seed=s, run_dir=f"b/{s}", exp_name="b"), on_iteration=lambda *_, rate=s: rate)
    assert len(group_runs(find.find_runs([Path()], notes), notes)) == 4
    assert sum("may be a seed" in note and "--group" in note for note in notes) == 2


def test_starting_from_the_best_policy_and_from_the_last_are_two_settings(script):
    script.train(small(script))
    for seed, origin in enumerate(["run", "run/checkpoint.pt", "run/best.pt"]):
        script.train(small(script, init_from=origin, seed=seed, run_dir=f"then/{seed}"))
    assert seeds_by_setting("then") == [1, 2]


@pytest.mark.slow
def test_a_run_resumed_with_another_agent_warns_and_is_kept_apart(script):
    class Mine(script.Agent):
        pass

    class Other(script.Agent):
        def rewards(self, steps):
            return -super().rewards(steps)

    for seed, second in enumerate([Mine, Mine, Other]):
        with pytest.raises(SystemExit):
            script.train(small(script, seed=seed, run_dir=f"runs/{seed}"), agent_fn=Mine, on_iteration=stop_at(1))
        script.train(script.Args(resume=f"runs/{seed}"), agent_fn=second)
        assert any("agent_fn is not the one" in x for x in warnings(f"runs/{seed}")) == (second is Other)
    assert seeds_by_setting("runs") == [1, 2]


@pytest.mark.slow
def test_an_edit_to_a_local_module_keeps_runs_apart_and_the_module_is_kept():
    import ppo_discrete

    register = "gym.register('Mine-v0', gym.spec('CartPole-v1').entry_point, max_episode_steps=limits.STEPS)"
    Path("my_env.py").write_text(f"import gymnasium as gym, limits\n{register}")
    for seed, steps in enumerate([5, 5, 77]):
        Path("limits.py").write_text(f"STEPS = {steps}")
        python("-m", "ppo_discrete", *flags(ppo_discrete, env_id="my_env:Mine-v0", seed=seed, run_dir=f"runs/{seed}"))
        assert Path(f"runs/{seed}/source/limits.py").read_text() == f"STEPS = {steps}"
    assert seeds_by_setting("runs") == [1, 2]


def test_a_global_counts_only_where_it_is_read_and_not_where_an_attribute_has_its_name():
    def described(text, name):
        return describe_functions({"on_iteration": eval(text, {"name": name})}, small(ppo_discrete))

    assert described("lambda x: x.name", 1) == described("lambda x: x.name", 2)
    for text in ("lambda x: x.name + name", "lambda x: [x.name + name for _ in x]", "lambda x: globals()['name']"):
        assert described(text, 1) != described(text, 2)


def test_an_object_that_many_paths_lead_to_is_read_once():
    reads = []

    class Counted(dict):
        def items(self):
            reads.append(1)
            return super().items()

    held = Counted(gain=1)
    for _ in range(5):
        held = [held] * 4
    describe_functions({"env_fn": partial(print, held)}, small(ppo_discrete))
    assert reads == [1]
