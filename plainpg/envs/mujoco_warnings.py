"""MuJoCo would repeat its warnings about a model for every copy of the env."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

has_warned = False


@contextmanager
def mujoco_warning_once() -> Iterator[None]:
    global has_warned
    with ExitStack() as restore:
        if has_warned:
            mujoco = importlib.import_module("mujoco")
            restore.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda message: None)
        yield
    has_warned = "mujoco" in sys.modules
