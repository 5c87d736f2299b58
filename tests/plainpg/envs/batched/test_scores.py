"""True scores, in training and in evaluation."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from helpers import actions_for, count, flags, metrics, read_json, scores, small, stop_at, warnings, with_reinforce
from toy_envs import Count, Cue


class Lives(gym.Wrapper):
    """Ends an episode at every other step, and resets the game only when it is over."""

    over = True

    def step(self, action):
        self.obs, reward, self.over, truncated, info = self.env.step(action)
        return self.obs, reward, self.over or self.unwrapped.t % 2 == 0, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if self.over or seed is not None else (self.obs, {})


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("lives", [False, True])
@with_reinforce
def test_scores_are_those_that_the_env_reports(script, lives, vector):
    def one():
        env = RecordEpisodeStatistics(count(script, 7, reward=50)())
        return TransformReward(Lives(env) if lives else env, np.sign)

    env_fn = partial(SyncVectorEnv, [one] * 2, autoreset_mode="SameStep") if vector else one
    script.train(small(script, max_episode_steps=None), env_fn)
    assert scores() == ({(350, 7)}, 350)


@with_reinforce
def test_scores_stay_true_when_an_outer_limit_ends_the_episode(script):
    args = small(script, max_episode_steps=4)
    script.train(args, lambda: TransformReward(RecordEpisodeStatistics(count(script, 7, reward=50)()), np.sign))
    assert scores() == ({(200, 4)}, 200)


def test_evaluation_may_have_its_own_env_and_may_sample(script):
    script.train(small(script), count(script), eval_env_fn=count(script, 5))
    assert scores() == ({(3, 3)}, 5)
    env_fn = partial(Cue, Discrete(2), [0, 0], actions_for(script), [1, 1])
    for deterministic in (True, False):
        script.train(
            small(script, eval_deterministic=deterministic, eval_episodes=30, run_dir=str(deterministic)), env_fn
        )
        assert (read_json(f"{deterministic}/summary.json")["eval_stderr"] < 1e-6) == deterministic


def test_the_success_rate(script):
    class Sometimes(Count):
        ends = 0

        def step(self, action):
            *outcome, _ = super().step(action)
            self.ends += outcome[2]
            return *outcome, {"is_success": np.bool_(outcome[2] and self.ends % 4 == 0)}

    script.train(small(script, eval_episodes=8), lambda: Sometimes(2, actions_for(script)))
    assert (metrics()[-1]["charts/success_rate"], metrics()[-1]["eval/success_rate"]) == (0.25, 0.25)


def test_evaluate_repeats_the_final_evaluation_though_a_reset_goes_on_after_a_lost_life(script, capsys):
    class Lucky(Count):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.np_random.normal(), *rest

    class Stubborn(Lives):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed) if self.over else (self.obs, {})

    def env_fn():
        return Stubborn(RecordEpisodeStatistics(Lucky(7, actions_for(script))))

    script.main(flags(script), env_fn=env_fn)
    script.main(["--evaluate", "run"], env_fn=env_fn)
    final, again = (line for line in capsys.readouterr().out.splitlines() if "evaluation return" in line)
    assert final == again


@pytest.mark.parametrize("vector", [False, True])
def test_a_return_of_several_objectives_is_scored_by_the_summed_reward(script, vector):
    class Several(Count):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"episode": {"r": np.array([1.0, 2]), "l": 3}} if outcome[2] else {}

    one = partial(Several, 3, actions_for(script))
    script.train(small(script), partial(SyncVectorEnv, [one] * 2) if vector else one)
    assert scores() == ({(3, 3)}, 3)


class Costly(Count):
    def step(self, action):
        return *super().step(action)[:4], {"cost": self.t + 0.5} | ({"sparse": 2} if self.t == 3 else {})


@pytest.mark.slow
@with_reinforce
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_log_info_sums_each_key_over_each_episode(script, mode):
    one = partial(Costly, 3, actions_for(script))
    env_fn = partial(SyncVectorEnv, [one] * 2, autoreset_mode=mode) if mode else one
    with pytest.raises(SystemExit):  # within an episode
        script.main(
            [*flags(script, log_every=1), "--log-info", "cost", "sparse", "typo"],
            env_fn=env_fn,
            on_iteration=stop_at(1),
        )
    script.main(["--resume", "run"], env_fn=env_fn)
    assert {(row["charts/episodic_cost"], row["charts/episodic_sparse"]) for row in metrics()} == {(7.5, 2)}
    assert (metrics()[-1]["eval/episodic_cost"], metrics()[-1]["eval/episodic_sparse"]) == (7.5, 2)
    assert "charts/episodic_typo" not in metrics()[-1] and any("`typo`" in x for x in warnings())
