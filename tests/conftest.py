import gc
import importlib
import os
import runpy
import shutil
import signal
import sys

import pytest
import torch
from helpers import NAMES, ROOT

# Subprocesses inherit these. W&B must never reach the network.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", OMP_NUM_THREADS="1")
os.environ.update({f"WANDB_X_DISABLE_{what}": "true" for what in ("META", "STATS", "MACHINE_INFO")})
os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
os.environ.pop("DISPLAY", None)
runpy.run_path(ROOT / "tests/sitecustomize.py")  # this process began without it
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**30:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")  # a disk can take a tenth of the time to delete the runs
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # a run adds its folder, which every later one would search
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


@pytest.fixture
def tables_only(monkeypatch):
    """For a test that reads a comparison's numbers. Most of its time would go on saving the figures."""
    monkeypatch.setattr("benchmark.report.plots.save", lambda *_, **__: None)


def scripts_fixture(names):
    return pytest.fixture(params=names)(lambda request: importlib.import_module(request.param))


script = scripts_fixture(NAMES)
bootstrapping = scripts_fixture(["pg_a2c", "ppo_discrete", "ppo_continuous"])
ppo = scripts_fixture(["ppo_discrete", "ppo_continuous"])
discrete = scripts_fixture(["pg_reinforce", "pg_a2c", "ppo_discrete"])
continuous = scripts_fixture(["pg_reinforce", "pg_a2c", "ppo_continuous"])


def pytest_collection_finish():
    gc.freeze()  # or each graph that is compiled would search every library for garbage


def pytest_itemcollected(item):
    """Beyond the maths, the scripts share their text, so `make check` tries one of them."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("script", "ppo_discrete") != "ppo_discrete" and "maths" not in item.path.parts:
        item.add_marker(pytest.mark.slow)
