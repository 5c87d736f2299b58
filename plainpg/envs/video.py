"""Films evaluation episodes."""

import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..errors import require
from ..protocols import Envs
from .evaluation import separate_envs


def check_writer() -> None:
    found = all(map(importlib.util.find_spec, ["imageio", "imageio_ffmpeg"]))
    require(found, "--capture-video needs a video writer: pip install 'imageio[ffmpeg]'")


class Camera(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.write: Callable[[np.ndarray], None] | None = None  # opened at the first frame
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")

    def add_frame(self, envs: Envs) -> None:
        import imageio.v2 as imageio

        (env,) = separate_envs(envs)
        require(env.render_mode == "rgb_array", "make the env with render_mode='rgb_array'")
        frames = env.render()
        frames = np.asarray(frames.cpu() if hasattr(frames, "cpu") else frames)
        if self.write is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            fps = env.metadata.get("render_fps", 30)
            self.write = self.enter_context(imageio.get_writer(self.path, fps=fps, macro_block_size=2)).append_data
        self.write(frames[0] if frames.ndim > 3 else frames)  # a vector env gives one each, or one of all
