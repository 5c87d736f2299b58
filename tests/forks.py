"""Saves the tests' programs most of their start: this imports torch once, and forks for each line that it is sent.

A fork runs its program as `python` would, and ends as Python does. It has imported nothing of this project.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path
from types import ModuleType

import gymnasium  # noqa: F401
import torch._dynamo  # noqa: F401
import torch.utils.tensorboard  # noqa: F401


def take_over(folder, environment, outputs, timeout):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate([os.devnull, *outputs]):
        with open(path, "r+") as file:
            os.dup2(file.fileno(), number)
    signal.alarm(timeout)


def run(argv):
    sys.orig_argv = [sys.executable, *argv]
    sys.modules["__main__"] = main = ModuleType("__main__")
    match argv:
        case ["-m", module, *words]:
            sys.argv = ["-m", *words]
            sys.path[0] = os.getcwd()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *words]:
            sys.argv = ["-c", *words]
            sys.path[0] = ""
            exec(code, vars(main))
        case [name, *_]:
            path = Path(name).absolute()
            sys.argv = argv
            sys.path[0] = str(path.parent)
            main.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec"), vars(main))


if __name__ == "__main__":
    for line in sys.stdin:
        argv, surroundings = json.loads(line)
        child = os.fork()
        if not child:
            take_over(**surroundings)
            run(argv)
            break
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)
