"""Other people's vector envs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from helpers import RAW, actions_for, count, episodes, every_script, read_json, scores, small, stop_at, with_reinforce
from pytest import approx
from toy_envs import Count, Torchy

import ppo_discrete


def spying(script, batches):
    class Agent(script.Agent):
        def loss(self, batch):
            batches.append(batch)
            return super().loss(batch)

    return Agent


def transitions(batches):
    return {x for b in batches for x in zip(b.obs[:, 0].tolist(), b.reward.tolist(), b.done.tolist(), strict=True)}


@pytest.mark.parametrize("mode", AutoresetMode)
@every_script
def test_every_autoreset_mode_gives_only_real_transitions(script, mode):
    def env_fn():
        return SyncVectorEnv([count(script, n, ending="truncated") for n in (2, 3, 3)], autoreset_mode=mode)

    batches = []
    args = small(script, **RAW | {"norm_obs": True}, num_minibatches=1, update_epochs=1, eval_episodes=6)
    args.max_episode_steps = None
    agent = script.train(args, env_fn, agent_fn=spying(script, batches))
    assert transitions(batches) == {(0, 1, False), (1, 1, False), (1, 1, True), (2, 1, True)}
    assert all((b.next_obs == b.obs + 1).all() for b in batches if hasattr(b, "next_obs"))
    assert agent.global_step == sum(len(b.obs) for b in batches) == agent.model.obs_normaliser.count
    assert scores() == ({(2, 2), (3, 3)}, approx(8 / 3)) and read_json("run/config.json")["num_envs"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("final", ["final_observation", "final_obs", None])
@with_reinforce
def test_a_torch_env_of_4096_copies(script, final, capsys):
    batches, args = [], small(script, **RAW, num_steps=3, total_timesteps=2 * 3 * 4096, update_epochs=1)
    args.max_episode_steps = None
    script.train(args, lambda: Torchy(4096, actions_for(script), final), agent_fn=spying(script, batches))
    assert transitions(batches) == {(0, 1, False), (1, 1, False), (2, 1, True)}
    assert all(set(b.next_obs[b.done, 0].tolist()) == {3 if final else 2} for b in batches if hasattr(b, "next_obs"))
    assert scores() == ({(3, 3)}, 3) and len(episodes()) == 2 * 4096
    assert capsys.readouterr().out.count("no final observation") == (final is None)


@pytest.mark.slow
def test_native_cartpole_is_learnt_and_says_that_its_resume_is_not_exact(capsys):
    args = ppo_discrete.Args(native_envs=True, num_envs=64, num_steps=32, total_timesteps=20_000, run_dir="run")
    with pytest.raises(SystemExit):
        ppo_discrete.train(args, on_iteration=stop_at(4000))
    ppo_discrete.main(["--resume", "run"])
    assert capsys.readouterr().out.count("not exact") == 1
    assert all(total == length for _, total, length in episodes()) and scores()[1] > 200


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari_vector_env(mode):
    pytest.importorskip("ale_py")
    kwargs = {"autoreset_mode": mode, "img_height": 36, "img_width": 36, "max_num_frames_per_episode": 1200}
    options = {"total_timesteps": 640, "num_steps": 160, "update_epochs": 1, "eval_episodes": 1}
    ppo_discrete.train(
        small(ppo_discrete, env_id="ale_py:ALE/Asterix-v5", native_envs=True, env_kwargs=kwargs, **options)
    )
    assert all(total % 50 == 0 for _, total, _ in episodes()) and max(episodes())[1] >= 50  # not clipped to 1


@pytest.mark.slow
def test_masks_from_a_vector_env():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    for mode in AutoresetMode:
        env_fns = [lambda n=n: Strict(gym.make("Taxi-v4", max_episode_steps=n)) for n in (3, 5)]
        args = small(ppo_discrete, action_masks=True, run_dir=mode.value)
        ppo_discrete.train(args, partial(SyncVectorEnv, env_fns, autoreset_mode=mode))
        assert scores(mode.value)[0] == {(-3, 3), (-5, 5)}


@with_reinforce
@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_may_be_a_list(script, mode):
    def env_fn():
        return DictInfoToList(
            SyncVectorEnv([count(script, n, ending="truncated") for n in (2, 3)], autoreset_mode=mode)
        )

    batches = []
    script.train(small(script, **RAW), env_fn, agent_fn=spying(script, batches))
    assert all((b.next_obs == b.obs + 1).all() for b in batches if hasattr(b, "next_obs"))
    assert scores() == ({(2, 2), (3, 3)}, 2.5)


@with_reinforce
def test_a_vector_envs_own_time_limit_outranks_the_registered_one(script):
    script.train(small(script, total_timesteps=608), lambda: gym.make_vec("MountainCar-v0", 2, max_episode_steps=300))
    assert scores() == ({(-300, 300)}, -300)


def test_a_recorder_that_would_miscount_is_refused(script):
    with pytest.raises(ValueError, match="miscounts"):
        inner = partial(SyncVectorEnv, [count(script)] * 2, autoreset_mode="Disabled")
        script.train(small(script), lambda: gym.wrappers.vector.RecordEpisodeStatistics(inner()))


class MaskedByMethod(Count):
    def action_masks(self):
        return np.arange(3) == self.t

    def step(self, action):
        assert action == self.t
        return super().step(action)


class MaskedInObs(gym.ObservationWrapper):
    observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(3))

    def observation(self, obs):
        return {"action_mask": (np.arange(3) == obs).astype(np.int8)}


@pytest.mark.parametrize("kind", ["separate", "async", "vector"])
@pytest.mark.parametrize("wrapper", [gym.Wrapper, MaskedInObs])
@pytest.mark.slow
def test_a_mask_may_come_from_a_method_or_the_observation(script, kind, wrapper):
    def one():
        return wrapper(MaskedByMethod(3, gym.spaces.Discrete(3)))

    args = small(script, action_masks=True, async_envs=kind == "async")
    script.train(args, partial(SyncVectorEnv, [one] * 2) if kind == "vector" else one)
    assert scores() == ({(3, 3)}, 3)


def test_a_vector_env_that_does_not_say_how_it_resets_is_refused(script):
    class Silent(Torchy):
        metadata = {}

    with pytest.raises(ValueError, match="autoreset_mode"):
        script.train(small(script), partial(Silent, 2, actions_for(script), None))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recorder_with_a_key_of_its_own(script, mode):
    def env_fn():
        envs = SyncVectorEnv([count(script, n) for n in (2, 3)], autoreset_mode=mode)
        return gym.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="stats")

    script.train(small(script), env_fn)
    assert scores() == ({(2, 2), (3, 3)}, 2.5) and sum(x[2] for x in episodes()) > 120
