"""All that the package touches of a script. It imports none, and a user's copy is as good as ours.

Like `additions.py`, this is frozen: the package may come to use less of it, and never more.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import Field
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar, Protocol, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

AnyEnv = gym.Env | gym.vector.VectorEnv
Rows = Sequence | np.ndarray | Tensor | dict  # an entry for each env, in a list or a vector env's batch
Metrics = dict[str, float]
Functions = dict[str, Callable | None]  # env_fn, model_fn, agent_fn and eval_env_fn
Episode = dict  # its `step`, `return`, `length` and last `info`
EnvFn = Callable | gym.Env | None
NewEnv = Callable[..., AnyEnv]  # a script's `new_env(env_fn, args, training)`


class Args(Protocol):
    """With the fields of `Flags`. A copy may delete any other flag, so those are read with getattr and a default."""

    __dataclass_fields__: ClassVar[dict[str, Field]]
    total_timesteps: int
    num_envs: int
    env_id: str
    env_kwargs: dict
    max_episode_steps: int | None
    seed: int
    cuda: bool
    device: str | None
    run_dir: str | None
    resume: str | None
    eval_episodes: int
    eval_deterministic: bool
    typed: tuple[str, ...]

    env_wrappers: tuple[str, ...]
    async_envs: bool
    num_workers: int | None
    compile: bool
    eval_envs: dict
    capture_video: bool
    log_info: tuple[str, ...]
    init_from: str | None
    evaluate: str | None
    render: bool
    sees_every_group: ClassVar[bool]

    @property
    def total_steps(self) -> int: ...


class Batch(Protocol):
    obs: Tensor
    action: Tensor
    reward: Tensor
    live: Tensor
    advantage: Tensor

    def __getitem__(self, index: object) -> Self: ...


class Policy(Protocol):
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...


class Encoder(Protocol):
    space: gym.Space
    dtype: torch.dtype
    standardised: bool

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __call__(self, batch: Rows) -> Tensor: ...


class Envs(Protocol):
    """A script's own, or the workers or the vector env that stand behind the same interface."""

    whole_episodes: bool
    step_cap: int
    fixed_args: dict
    observation_space: gym.Space
    action_space: gym.Space
    num_envs: int
    global_step: int
    obs: Rows
    infos: Rows
    starting: Rows
    ended: list[Episode]

    def __init__(self, envs: list[gym.Env], args: Args) -> None: ...
    @classmethod
    def prepare(cls, env: gym.Env, args: Args, training: bool) -> gym.Env: ...  # it then has an `episode_score`
    def reset(self, seeds: Sequence[int]) -> None: ...
    def masks(self) -> Rows | None: ...
    def step(self, actions: Rows, *playing: list[bool]) -> tuple: ...
    def call(self, name: str, *args: object, **kwargs: object) -> tuple: ...
    def get_attr(self, name: str) -> tuple: ...
    def set_attr(self, name: str, values: object) -> None: ...
    def close(self) -> None: ...


class Head(Protocol):
    def to_env(self, action: Tensor) -> Tensor: ...


class Model(Protocol):
    head: Head
    obs_normaliser: nn.Module | None  # with a `count` and a `clip`

    def value(self, obs: Tensor) -> Tensor: ...
    def parameters(self) -> Sequence[nn.Parameter]: ...
    def children(self) -> Sequence[nn.Module]: ...
    def state_dict(self) -> dict[str, Tensor]: ...


class Agent(Protocol):
    observation_space: gym.Space
    action_space: gym.Space
    args: Args
    device: torch.device
    encode: Encoder
    model: Model
    envs: Envs
    added: nn.ModuleList
    optimizers: list[torch.optim.Optimizer]
    rollout: list[Batch]
    latest: Batch | None
    global_step: int

    def new_step(self, obs: Rows, masks: Rows | None) -> Batch: ...
    def policy(self, step: Batch, training: bool) -> Policy: ...
    def forward(self, batch: Batch) -> tuple[Policy, Tensor]: ...
    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]: ...
    def eval_mode(self) -> ExitStack: ...
    def state_dict(self) -> dict: ...
    def load_state_dict(self, state: dict) -> None: ...


class Run(Protocol):
    agent: Agent
    saved: dict  # the checkpoint that it resumes, if it does
    on_iteration: Callable | None
    eval_env_fn: Callable | None
    config: dict
    dir: Path
    progress: SimpleNamespace  # with `episodes`, `unlogged` and `summary`
    board: SummaryWriter
    bar: tqdm
    began: float  # the moment from which training's seconds count. Time that is not training's is added to it.

    def evaluate(self, env_fn: Callable | None, args: Args, deterministic: bool) -> float: ...
    def save(self, name: str) -> None: ...
    def write(self, name: str, content: bytes) -> None: ...
