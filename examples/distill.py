"""Distillation: a student that sees less acts in the env, and learns to take the actions that a teacher would.

Robots are often trained on all that a simulator knows, and then distilled to what their sensors give. The student
chooses the states, so it also learns to recover from its own mistakes. The rewards are only logged.
Ross et al. (2011), https://arxiv.org/abs/1011.0686; Lee et al. (2020), https://arxiv.org/abs/2010.11251

    python ppo_continuous.py --env-id Pendulum-v1 --total-timesteps 3e5 --run-dir runs/teacher
    python -m examples.distill --teacher runs/teacher --memory-size 64 \
        --env-wrappers 'examples.ppo_recurrent:Keep(0, 1)'

The teacher sees the env beneath --env-wrappers. If it needs some of those, put examples.distill:ForTeacher after them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

import ppo_continuous as ppo
from examples import export, ppo_recurrent
from examples.ppo_mixed_actions import make_head
from plainpg.toolkit import leaves, pick


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first
    total_timesteps: int = 100_000  # env steps to train for, summed over the envs
    learning_rate: float = 3e-3  # the optimiser's step size
    num_steps: int = 64  # steps of each env in a rollout
    init_log_std: float = -1.5  # the student's noise, which stays as it is
    teacher: str | None = None  # a run of any script or example, or its best.pt
    teacher_program: str | None = None  # the file that made that run, if it is yours and cannot be found
    actor_keys: tuple[str, ...] = ()  # the parts of a Dict observation that the student sees; by default all
    memory_size: int = 0  # width of the student's LSTM; 0: it has none
    sequence_length: int = 16  # the most steps that a gradient flows back through
    sees_every_group: ClassVar[bool] = True  # of a simulator, where a script sees only the actor's

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(self.memory_size >= 0, "--memory-size must be at least 0.")
        ppo.require(self.sequence_length > 0, "--sequence-length must be at least 1.")


class ForTeacher(gym.Wrapper):
    """Passes on, in the info, the observation as it is here."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, info | {"teacher_obs": obs}

    def step(self, action: object) -> tuple:
        obs, *outcome, info = self.env.step(action)
        return obs, *outcome, info | {"teacher_obs": obs}

    def teacher_space(self) -> Space:
        return self.observation_space


def env_fn(args: Args, training: bool = True) -> gym.Env | gym.vector.VectorEnv:
    env = ppo.make_env(args, training)
    if training:
        ppo.require(args.teacher, "Give --teacher RUN, the run whose actions are to be learnt.")
        ppo.require(Path(str(args.teacher)).exists(), f"--teacher {args.teacher} is missing. Give a run's directory.")
    return ForTeacher(env) if isinstance(env, gym.Env) else env


class Agent(ppo.Agent):
    UNSAVED = (*ppo.Agent.UNSAVED, "teacher")  # a saved student acts without it
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        if model is None:
            model = ppo.ActorCritic(observation_space, action_space, args, make_head(action_space, args))
        model.critic.requires_grad_(False)
        model.head.requires_grad_(False)  # so the std is fixed, and a Gaussian's loss is a squared error
        super().__init__(observation_space, action_space, args, model)
        unknown = set(args.actor_keys) - set(observation_space if isinstance(observation_space, spaces.Dict) else ())
        ppo.require(not unknown, f"--actor-keys names {unknown}, which the observations do not have.")
        self.teacher: ppo.Agent | None = None
        self.teacher_memories: dict = {}

    def new_step(self, obs: ppo.Rows, masks: ppo.Extra) -> ppo.Batch:
        if self.args.actor_keys and isinstance(obs, list):  # `predict` needs only what the student sees
            space = cast(spaces.Dict, self.observation_space)
            unseen = {key: part.sample() for key, part in space.items() if key not in self.args.actor_keys}
            obs = [unseen | one for one in obs]
        step = super().new_step(obs, masks)
        if self.args.actor_keys:
            parts = leaves(self.observation_space)
            seen = [keys[0] in self.args.actor_keys for keys, part in parts for _ in range(spaces.flatdim(part))]
            step.obs = step.obs.where(torch.tensor(seen, device=step.obs.device), 0)
        return step

    def load_teacher(self, space: Space) -> ppo.Agent:
        program = Path(self.args.teacher_program) if self.args.teacher_program else None
        teacher = export.load(Path(str(self.args.teacher)), program, str(self.device))
        fits = (teacher.observation_space, teacher.action_space) == (space, self.action_space)
        own = " ".join([teacher.args.env_id, *getattr(teacher.args, "env_wrappers", ())])
        ppo.require(fits, f"The teacher would not get the spaces that it learnt with. Give it its own env: {own}")
        if memories := getattr(teacher, "memories", None):  # the student keeps them, so that a resume has them
            memories.update(self.teacher_memories)
            self.teacher_memories = memories
        return teacher

    def act(self, obs: ppo.Rows, masks: ppo.Extra = None) -> ppo.Rows:
        infos = self.envs.infos
        has_own_view = isinstance(infos, list) and "teacher_obs" in infos[0]
        if self.teacher is None:
            space = self.envs.call("teacher_space")[0] if has_own_view else self.observation_space  # type: ignore[misc]
            self.teacher = self.load_teacher(space)
        actions = super().act(obs, masks)
        step = cast(ppo.Batch, self.awaiting)
        view = [info["teacher_obs"] for info in infos] if has_own_view else obs
        step.label = self.in_policy_units(self.teacher.predict_batch(view, True, masks, step.first)).to(step.action)
        return actions

    def in_policy_units(self, actions: ppo.Rows) -> Tensor:
        """Undo the head's `to_env`, for each part of an action."""
        heads = getattr(self.model.head, "parts", [self.model.head])
        columns = []
        for head, (keys, _) in zip(heads, leaves(self.action_space), strict=True):
            part = np.array([pick(x, keys) for x in actions]) if isinstance(actions, list) else pick(actions, keys)
            x = self.tensor(cast(Tensor, part))
            if isinstance(head, ppo.GaussianHead):
                centre, radius, *_ = head.scales
                x = (x - centre) / radius.where(radius > 0, 1)
            else:
                x = x - head.start
            columns.append(x.reshape(len(x), -1).float())
        return torch.cat(columns, 1)

    def update(self) -> ppo.Metrics:
        steps = ppo.stack(self.rollout).map(self.tensor)
        self.rollout = []
        steps.target = torch.zeros_like(steps.reward)  # there is no critic
        steps.old_value = steps.target
        history: list[ppo.Parts] = []
        for _ in range(self.args.update_epochs):
            history += map(self.gradient_step, self.minibatches(steps.map(torch.flatten, 0, 1), steps))
        return self.conclude(steps, history)

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        policy, _ = self.forward(batch)
        loss = -policy.log_prob(batch.label).mean()
        return loss, {"losses/imitation_loss": loss}


class Remembering(ppo_recurrent.Agent, Agent):  # type: ignore[misc]
    """The recurrent example's memory and sequences, around this one's loss."""


def agent_fn(observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None) -> Agent:
    kind: type[Agent] = Remembering if args.memory_size else Agent
    return kind(observation_space, action_space, args, model)


if __name__ == "__main__":
    ppo.main(args_type=Args, env_fn=env_fn, agent_fn=agent_fn)
