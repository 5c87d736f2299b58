"""Envs in other processes."""

import enum
import multiprocessing
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from gymnasium.spaces import Discrete
from helpers import (
    flags,
    metrics,
    new_python,
    python,
    small,
    weights,
)
from toy_envs import Count

import ppo_discrete

IMPORTS_THIS = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])}


class Wayward(Count):
    def __init__(self, deed, learner=0):
        super().__init__(3, Discrete(2))
        self.deed, self.learner = deed, learner

    def step(self, action):
        if os.getpid() != self.learner:
            self.deed()
        return super().step(action)


def in_workers(deed):
    return ppo_discrete.train(
        small(ppo_discrete, async_envs=True, eval_episodes=0), partial(Wayward, deed, os.getpid())
    )


@pytest.mark.slow
def test_a_worker_that_dies_or_raises_is_named():
    with pytest.raises(ppo_discrete.UserError, match="process died"):
        in_workers(partial(os._exit, 1))
    Path("run").rename("died")
    with pytest.raises(ZeroDivisionError) as raised:
        in_workers(lambda: 1 / 0)
    assert "in step" in raised.value.__notes__[0]


@pytest.mark.slow
def test_an_env_in_a_worker_may_start_a_process():
    def start_one():
        if not Path("started").exists():
            process = multiprocessing.Process(target=Path("started").touch)
            process.start()
            process.join()

    assert in_workers(start_one).global_step == 128 and Path("started").exists()


def hang():
    for _ in range(2):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(0.5)
    time.sleep(1000)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_a_hung_worker():
    code = "import ppo_discrete as p, test_workers as t; p.main(['--async-envs', '--num-envs=1', '--eval-episodes=0'], "
    result = new_python("-c", code + "env_fn=lambda: t.Wayward(t.hang))", env=IMPORTS_THIS, check=False, timeout=120)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.slow
def test_workers_get_an_env_that_a_notebook_registered_and_learn_the_same():
    code = f"""if True:
        import gymnasium as gym, ppo_discrete as ppo
        class Mine(gym.Wrapper):
            pass
        gym.register("Mine-v0", lambda: Mine(gym.make("CartPole-v1")))
        ppo.main({flags(ppo_discrete, env_id="Mine-v0", async_envs=True, num_workers=1)})"""
    python("-c", code)
    ppo_discrete.train(small(ppo_discrete, run_dir="here"))
    assert weights("run") == weights("here")


@pytest.mark.slow
def test_an_env_that_uses_torch_runs_in_a_worker_after_the_learner_has_used_its_threads():
    code = f"""if True:
        import torch, test_workers as t, ppo_discrete as ppo
        work = lambda: torch.ones(300, 300) @ torch.ones(300, 300)
        work()
        ppo.main({flags(ppo_discrete, async_envs=True)}, env_fn=lambda: t.Wayward(work))"""
    new_python("-c", code, env=IMPORTS_THIS | {"OMP_NUM_THREADS": "2"}, timeout=120)
    assert ppo_discrete.load("run").global_step == 128


def test_by_default_there_is_a_worker_for_each_spare_core_and_the_learner_takes_a_share(monkeypatch):
    class Known(Count):
        def process(self):
            return os.getpid()

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    seen, args = [], small(ppo_discrete, async_envs=True, num_envs=6, total_timesteps=96)
    ppo_discrete.train(
        args, partial(Known, 3, Discrete(2)), on_iteration=lambda x, _: seen.extend(x.envs.call("process"))
    )
    assert seen[:3] == [os.getpid()] * 3 and len(set(seen[3:]) - {os.getpid()}) == 1 and len(seen) == 6


@pytest.mark.slow
def test_a_worker_that_dies_after_its_env_has_started_a_process_is_named():
    def die():
        multiprocessing.Process(target=time.sleep, args=[20]).start()
        os._exit(1)

    with pytest.raises(ppo_discrete.UserError, match="process died"):
        in_workers(die)


class Fussy(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")


@pytest.mark.slow
def test_infos_and_exceptions_that_cannot_be_pickled():
    class Mood(enum.Enum):
        CALM = 1

    class Chatty(Count):
        def step(self, action):
            return *super().step(action)[:4], {"lock": threading.Lock(), "mood": Mood.CALM, "is_success": True}

    def fuss():
        raise Fussy("a jam", "the gate")

    ppo_discrete.train(small(ppo_discrete, async_envs=True, run_dir="chatty"), partial(Chatty, 3, Discrete(2)))
    assert metrics("chatty")[-1]["charts/success_rate"] == 1
    with pytest.raises(RuntimeError, match="Fussy: a jam at the gate"):
        in_workers(fuss)
