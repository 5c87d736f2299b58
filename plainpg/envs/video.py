"""Films evaluation episodes."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from ..console import say
from ..errors import require
from ..protocols import AnyEnv

if TYPE_CHECKING:
    from ..runs.evaluations import Evaluator


def check_writer() -> None:
    found = all(map(importlib.util.find_spec, ["imageio", "imageio_ffmpeg"]))
    require(found, "--capture-video needs a video writer: pip install 'imageio[ffmpeg]'")


def filmed(env: AnyEnv, add_frame: Callable[[np.ndarray], None]) -> AnyEnv:
    class Filmed(VectorWrapper if isinstance(env, VectorEnv) else gym.Wrapper):  # type: ignore[misc]
        def step(self, action: object) -> tuple:
            frames = self.render()
            frames = np.asarray(frames.cpu() if hasattr(frames, "cpu") else frames)
            add_frame(frames[0] if frames.ndim > 3 else frames)  # a vector env gives one for each env, or one of all
            return self.env.step(action)

    return Filmed(env)


def record(evaluator: "Evaluator", folder: Path) -> Path | None:
    """Film one episode. A failure is reported, and training goes on."""
    import imageio.v2 as imageio

    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    path = folder / "videos" / f"step-{evaluator.agent.global_step:09d}.mp4"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with evaluator.env_that_renders() as env:
            require(env.render_mode == "rgb_array", "make the env with render_mode='rgb_array'")
            with imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
                evaluator.play(filmed(env, video.append_data), 1)
    except Exception as error:
        say(f"No video at step {evaluator.agent.global_step:,}: {type(error).__name__}: {error}")
        return None
    return path
