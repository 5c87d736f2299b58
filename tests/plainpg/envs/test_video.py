"""Filming evaluation episodes."""

import sys
from ctypes.util import find_library
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import actions_for, flags, metrics, python, small, weights
from toy_envs import Torchy

import ppo_continuous


def motion(path):
    frames = np.array(imageio.mimread(path, memtest=False), float)
    return np.abs(frames[-1] - frames[0]).max()


def test_video_shows_motion_and_leaves_training_alone(script):
    script.train(small(script, run_dir="plain", max_episode_steps=8))
    script.train(small(script, capture_video=True, eval_every=70, max_episode_steps=8))
    clips = sorted(Path("run/videos").iterdir())
    assert [int(clip.stem[5:]) for clip in clips] == [0] + [row["global_step"] for row in metrics()]
    assert len(clips) == 3 and min(map(motion, clips)) > 50 and weights("plain") == weights("run")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "linux" and not find_library("EGL"), reason="no EGL")
def test_mujoco_video_needs_no_display():
    options = {"env_id": "Hopper-v5", "env_kwargs": {"width": 96, "height": 96}, "max_episode_steps": 30}
    python("-m", "ppo_continuous", *flags(ppo_continuous, capture_video=True, eval_every=64, **options))
    clips = list(Path("run/videos").iterdir())
    assert len(clips) == 3 and min(map(motion, clips)) > 20


def test_a_rendering_failure_costs_only_the_video(script, capsys):
    class Unfilmable(gym.Wrapper):
        def render(self):
            raise RuntimeError("no graphics card")

    script.train(
        small(script, capture_video=True), lambda: Unfilmable(gym.make(small(script).env_id, render_mode="rgb_array"))
    )
    assert "no graphics card" in capsys.readouterr().out and script.load("run").global_step >= 128


def test_a_vector_env_that_draws_one_picture_of_all_its_envs(script):
    class Drawn(Torchy):
        render_mode = "rgb_array"

        def render(self):
            return np.zeros((32, 64, 3), np.uint8)

    script.train(small(script, capture_video=True), lambda: Drawn(2, actions_for(script)))
    assert imageio.mimread(max(Path("run/videos").iterdir()))[0].shape == (32, 64, 3)
