"""EnvPool, where it is installed."""

import json

import pytest
from helpers import episodes, flags, read_json, scores, small, with_reinforce

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.slow


@with_reinforce
def test_its_seeds_are_the_runs_and_its_scores_are_sums(script):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        script.main(
            flags(script, env_id="plainpg.envpool:envpool/CartPole-v1", native_envs=True, seed=seed, run_dir=name)
        )
    assert episodes("a") == episodes("b") != episodes("c") and all(x == n for _, x, n in episodes("a"))
    script.main(["--evaluate", "a", "--run-dir", "again"])
    assert read_json("again/summary.json")["eval_return"] == read_json("a/summary.json")["eval_return"]


def test_a_pool_from_an_env_fn_starts_elsewhere_for_each_seed(script):
    starts, env_fn = [], lambda: envpool.make_gymnasium("MountainCar-v0", num_envs=2, max_episode_steps=9)
    for seed in (1, 2):
        args = small(script, seed=seed, run_dir=str(seed))
        script.train(args, env_fn, on_iteration=lambda agent, _: starts.append(agent.latest.obs[0, :, 0].tolist()))
        assert scores(str(seed)) == ({(-9, 9)}, -9)
    assert len({*starts[0], *starts[4]}) == 4


def test_atari_is_scored_by_whole_games_unclipped(script):
    kwargs, seen = {"episodic_life": True, "reward_clip": True, "img_height": 36, "img_width": 36}, []
    options = {"total_timesteps": 1600, "num_steps": 400, "update_epochs": 1, "norm_reward": False}
    argv = flags(
        script, env_id="plainpg.envpool:envpool/Asterix-v5", native_envs=True, env_kwargs=json.dumps(kwargs), **options
    )
    script.main(argv, on_iteration=lambda agent, _: seen.append(agent.latest))
    lives, paid = (sum(getattr(x, name)[x.live].sum() for x in seen) for name in ("done", "reward"))
    assert 3 * len(episodes()) <= lives < 3 * (len(episodes()) + 2) and max(x.reward.max() for x in seen) == 1
    assert 0 < sum(x for _, x, _ in episodes()) <= 50 * paid and all(x % 50 == 0 for _, x, _ in episodes())
    assert read_json("run/summary.json")["eval_return"] % 25 == 0


@pytest.mark.parametrize(("task", "limit"), [("Breakout-v5", 27_000), ("CliffWalking-v0", None)])
def test_a_pools_time_limit_is_its_own(script, task, limit):
    args = small(script, env_id=f"plainpg.envpool:envpool/{task}", native_envs=True)
    for env_fn in (None, lambda: envpool.make_gymnasium(task, num_envs=2)):
        envs = script.make_envs(env_fn, args, training=False)
        assert (envs.limit, envs.longest) == (limit, limit or 10_000)
        envs.close()


def test_a_pool_with_no_limit_is_evaluated_up_to_the_cap(script, monkeypatch):
    monkeypatch.setattr(script.Envs, "step_cap", 20)
    script.main(flags(script, env_id="plainpg.envpool:envpool/CliffWalking-v0", native_envs=True, learning_rate=0))
    assert read_json("run/summary.json")["eval_return"] in (-20, -2000)


def test_a_pool_that_was_made_with_a_seed_for_each_env_obeys_the_runs(script):
    for seed in (1, 2):
        args = small(script, seed=seed, run_dir=str(seed))
        envs = script.make_envs(lambda: envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=[5, 6]), args)
        envs.reset([seed, 9])
        assert envs.obs.tolist() == envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=seed).reset()[0].tolist()


def test_a_task_with_a_slash_is_told_its_id(script):
    with pytest.raises(SystemExit, match="as plainpg.envpool:envpool/phys2d.CartPole-v0"):
        script.main(flags(script, env_id="plainpg.envpool:envpool/phys2d/CartPole-v0", native_envs=True))
    script.main(flags(script, env_id="plainpg.envpool:envpool/phys2d.CartPole-v0", native_envs=True))
    assert episodes()
