"""How observations are read, and the broken ones that are refused."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import helpers
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import actions_for, episodes, read_json, small
from toy_envs import NESTED, Count, Cue, images, nested

import pg_a2c
from plainpg.observations.cnn import CNN


@pytest.mark.parametrize(
    ("space", "encoding", "reading"),
    [
        (Box(0, 1, (12, 8, 8)), "auto", "image (12, 8, 8), standardised"),
        (Box(0, 1, (8, 8, 12)), "auto", "image (12, 8, 8), standardised"),
        (Box(0, 1, (12, 8, 8)), "flat", "flat (768,), standardised"),
        (Box(0, 255, (7, 7, 3), np.uint8), "auto", "flat (147,), standardised"),
        (Box(-np.inf, np.inf, (9, 9, 3)), "auto", "flat (243,), standardised"),
        (Box(0, 1, (3, 3)), "image", "image (1, 3, 3), standardised"),
        (Box(0, 255, (40, 36, 3), np.uint8), "auto", "image (3, 40, 36) / 255"),
        (Dict(a=Box(0, 1, (8, 8, 2)), b=Discrete(3)), "auto", "image (2, 8, 8) + flat (3,), standardised"),
        (Dict(a=Box(0, 1, (8, 8, 2)), b=Discrete(3)), "flat", "flat (128,) + flat (3,), standardised"),
    ],
)
def test_the_reading_is_said_and_saved(script, space, encoding, reading, capsys):
    args = small(script, total_timesteps=4, num_steps=2, obs_encoding=encoding)
    agent = script.train(args, partial(Cue, space, [space.sample()] * 2, actions_for(script), [0, 1]))
    assert f" as {reading} -> " in capsys.readouterr().out and reading in helpers.reading()
    assert any(isinstance(module, CNN) for module in agent.model.modules()) == ("image" in reading)


@pytest.mark.slow
def test_raw_frames_get_a_pointer_to_the_atari_example(capsys):
    space = Box(0, 255, (210, 160, 3), np.uint8)
    args = small(pg_a2c, total_timesteps=2, num_steps=1, eval_episodes=0, save_model=False)
    pg_a2c.train(args, partial(Cue, space, [space.low] * 2, Discrete(2), [0, 1]))
    assert "examples/ppo_atari.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (Discrete(3), 3, "observation 3,"),
        (Discrete(3, start=1), 0, "observation 0,"),
        (MultiDiscrete([2, 3]), np.array([2, 0]), "observation 2,"),
        (Discrete(3), 1.5, "observation 1.5,"),
        (Box(0, 9, (2,), np.int32), np.array([1, 2.5]), "observation 2.5,"),
        (Box(0, 255, (2,), np.uint8), np.array([1, 300]), "observation 300,"),
        (Box(0, 1, (2,)), np.zeros(3), "shape"),
        (Box(0, 1, ()), None, "None"),
        (Dict(a=Discrete(2)), {"b": 1}, "missing"),
    ],
)
def test_an_observation_outside_its_space_is_named(script, space, obs, message):
    with pytest.raises(script.UserError, match=message):
        script.train(small(script), partial(Cue, space, [obs] * 2, actions_for(script), [0, 1]))
    assert not Path("run").exists()


FAULTS = {
    "gives 4 values": lambda obs, reward, *rest: (obs, reward, False, {}),
    "one number": lambda obs, reward, *rest: (obs, np.ones(2), *rest),
    "shape": lambda obs, *rest: (np.zeros(2, np.float32), *rest),
    "None": lambda obs, *rest: (None, *rest),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_step_is_named_before_anything_is_written(script, message):
    class Broken(Count):
        def step(self, action):
            return FAULTS[message](*super().step(action))

    with pytest.raises(script.UserError, match=message):
        script.train(small(script, max_episode_steps=9), lambda: Broken(3, actions_for(script)))
    assert not Path("run").exists()


def test_a_dict_batch_from_async_envs_is_encoded_as_a_list_is(script):
    encode, batch = script.make_encoder(NESTED, small(script)), [nested(0), nested(1)]
    stacked = gym.vector.utils.concatenate(NESTED, batch, gym.vector.utils.create_empty_array(NESTED, 2))
    assert encode(stacked).tolist() == encode(batch).tolist()
    assert encode(batch)[1].tolist() == [0, 1, 0, 0, 1, 1, 0, 1, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "encoded"),
    [
        ((10, 10), (1, 10, 10)),
        ((3, 10, 12), (3, 10, 12)),
        ((8, 8, 3), (3, 8, 8)),
        ((84, 84, 1), (1, 84, 84)),
        ((4, 84, 84), (4, 84, 84)),
        ((2, 36, 40, 3), (6, 36, 40)),
    ],
)
def test_images_get_a_cnn_and_stay_bytes(script, shape, encoded):
    space, cues = images(shape)
    args = small(script, total_timesteps=4, num_steps=2)
    agent = script.train(args, lambda: Cue(space, cues, actions_for(script), [0, 1]))
    assert isinstance(agent.model.trunk[0], CNN)
    agent.act(cues[:1] * 2)
    assert (agent.awaiting.obs.dtype, agent.awaiting.obs.shape[1:]) == (torch.uint8, encoded)


def test_channels_last_is_transposed_not_reshaped(script):
    image = np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8)
    np.testing.assert_array_equal(
        script.make_encoder(Box(0, 255, image.shape, np.uint8), small(script))([image])[0], image.transpose(2, 0, 1)
    )


def test_rewards_and_flags_may_be_arrays_of_one(script):
    class Sloppy(Count):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, np.array([reward]), np.array([terminated]), truncated, info

    script.train(small(script), lambda: Sloppy(3, actions_for(script)))
    assert {row[1:] for row in episodes()} == {(3, 3)} and read_json("run/summary.json")["eval_return"] == 3


def test_the_start_up_line_names_a_dicts_keys_in_their_order(script, capsys):
    script.train(small(script), partial(Cue, NESTED, [nested(0)] * 2, actions_for(script), [0, 1]))
    assert "Dict(z.0, z.1, a.bits, a.dice) as flat (2,) + flat (2,)" in capsys.readouterr().out
