"""Distillation."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, MultiDiscrete
from helpers import read_json, small, stop_at, weights
from toy_envs import Recall

import pg_a2c
import ppo_continuous
import ppo_discrete
from examples import distill, export, ppo_bounded, ppo_mixed_actions, ppo_privileged, ppo_recurrent


class Told(Recall):
    """Also shows the cue throughout, as its second entry."""

    observation_space = Box(-1, 1, (2,))

    def reset(self, **options):
        obs, info = super().reset(**options)
        return np.float32([obs[0], self.cue]), info

    def step(self, action):
        obs, *outcome = super().step(action)
        return np.float32([obs[0], self.cue]), *outcome


gym.register("Told-v0", lambda: Told(Box(-1, 1, (1,))))
HIDE = ("examples.ppo_recurrent:Keep(0)",)


@pytest.mark.slow
def test_a_student_that_sees_less_matches_its_teacher_only_with_a_memory():
    options = {"env_id": "Told-v0", "total_timesteps": 1500, "num_envs": 8, "learning_rate": 0.01, "eval_episodes": 40}
    ppo_continuous.train(small(ppo_continuous, run_dir="teacher", **options))
    for size in (0, 8):
        train(distill, teacher="teacher", env_wrappers=HIDE, memory_size=size, run_dir=str(size), **options)
    teacher, forgetful, student = (read_json(f"{x}/summary.json")["eval_return"] for x in ("teacher", 0, 8))
    assert teacher == student == 1 and forgetful < 0.5


def labels_and_teachers_actions(**changes):
    """Each rollout's labels as the env would get them, and what the teacher does on the same observations."""
    seen = []
    student = train(distill, teacher="teacher", on_iteration=lambda agent, _: seen.append(agent.latest), **changes)
    steps, teacher = seen[0], export.load(Path("teacher"))
    ours = [student.model.head.to_env(label).numpy(force=True) for label in steps.label]
    return ours, [teacher.predict_batch(list(x.obs.numpy()), first=x.first) for x in map(steps.__getitem__, range(16))]


@pytest.mark.parametrize("example", [ppo_bounded, ppo_recurrent, ppo_mixed_actions])
def test_the_labels_are_the_teachers_own_actions_whatever_its_policy(example):
    teacher = train(example, run_dir="teacher", learning_rate=0.05, max_episode_steps=5)
    args = teacher.args
    wrappers = (*args.env_wrappers, "examples.distill:ForTeacher")
    ours, theirs = labels_and_teachers_actions(env_id=args.env_id, env_wrappers=wrappers, max_episode_steps=5)
    flat = [[gym.spaces.flatten(teacher.action_space, x) for step in side for x in step] for side in (ours, theirs)]
    np.testing.assert_allclose(*flat, atol=1e-5)


def test_a_teacher_of_several_choices():
    gym.register("Choices-v0", lambda: Told(MultiDiscrete([2, 3], start=[-1, 4])))
    ppo_discrete.train(small(ppo_discrete, env_id="Choices-v0", run_dir="teacher"))
    np.testing.assert_equal(*labels_and_teachers_actions(env_id="Choices-v0"))


def test_a_student_with_actor_keys_sees_no_other_part_and_is_exported_without_them():
    noisy = {"env_id": "Pendulum-v1", "max_episode_steps": 9}
    train(ppo_privileged, run_dir="teacher", actor_keys=("state",), **noisy)
    wrappers = ("examples.ppo_privileged:Noisy(0.1)", "examples.distill:ForTeacher")
    student = train(distill, teacher="teacher", env_wrappers=wrappers, actor_keys=("sensors",), **noisy)
    one, other = np.float32([1, 0, 0]), np.float32([0, 1, 2])
    action = student.predict({"sensors": one, "state": one})
    assert (
        student.predict({"sensors": one, "state": other}) == action != student.predict({"sensors": other, "state": one})
    )
    export.main(["run", "policy.pt2"])
    assert torch.export.load("policy.pt2").module()({"sensors": torch.tensor(one[None]).repeat(2, 1)})[
        0
    ].item() == pytest.approx(action)


@pytest.mark.slow
def test_a_teacher_with_a_memory_resumes_exactly_and_a_saved_student_needs_none():
    train(ppo_recurrent, run_dir="teacher", learning_rate=0.05, env_id="Pendulum-v1", max_episode_steps=40)
    options = {"teacher": "teacher", "env_id": "Pendulum-v1", "max_episode_steps": 40, "memory_size": 4}
    functions = {"env_fn": distill.env_fn, "agent_fn": distill.agent_fn}
    train(distill, run_dir="unbroken", **options)
    with pytest.raises(SystemExit):
        train(distill, on_iteration=stop_at(1), **options)
    distill.ppo.main(["--resume", "run"], distill.Args, **functions)
    shutil.rmtree("teacher")
    distill.ppo.main(["--evaluate", "run"], distill.Args, **functions)
    assert weights() == weights("unbroken")


def test_a_teacher_that_is_missing_or_of_another_env_is_refused():
    for teacher, message in {None: "Give --teacher", "absent": "is missing"}.items():
        with pytest.raises(ValueError, match=message):
            train(distill, teacher=teacher)
    pg_a2c.train(small(pg_a2c, run_dir="teacher"))
    with pytest.raises(ValueError, match="its own env: CartPole-v1"):
        train(distill, teacher="teacher", env_id="Pendulum-v1")
