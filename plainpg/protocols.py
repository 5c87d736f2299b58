"""All that the package may touch of a script. It imports none, and a user's copy is as good as ours."""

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
Functions = dict[str, Callable | None]  # env_fn, model_fn, agent_fn, eval_env_fn and on_iteration
Episode = dict  # its `step`, `return`, `length` and last `info`


class Args(Protocol):
    """The fields that all four scripts have. Those that only some have are read with getattr."""

    __dataclass_fields__: ClassVar[dict[str, Field]]
    total_timesteps: int
    learning_rate: float
    anneal_lr: bool
    num_envs: int
    actor_layers: tuple[int, ...]
    critic_layers: tuple[int, ...]
    shared_layers: tuple[int, ...]
    env_id: str
    env_kwargs: dict[str, object]
    env_wrappers: tuple[str, ...]
    max_episode_steps: int | None
    native_envs: bool
    async_envs: bool
    num_workers: int | None
    norm_obs: bool
    action_masks: bool
    exp_name: str
    seed: int
    torch_deterministic: bool
    cuda: bool
    device: str | None
    compile: bool
    run_dir: str | None
    save_model: bool
    checkpoint_every: int
    log_every: int
    eval_every: int
    eval_episodes: int
    eval_deterministic: bool
    eval_envs: dict[str, dict]
    capture_video: bool
    track: bool
    wandb_project_name: str
    wandb_entity: str | None
    wandb_group: str | None
    log_info: tuple[str, ...]
    resume: str | None
    init_from: str | None
    evaluate: str | None
    render: bool
    typed: list[str]  # the fields that the command line named

    @property
    def obs_encoding(self) -> str: ...
    @property
    def total_steps(self) -> int: ...


class Batch(Protocol):
    obs: Tensor
    action: Tensor
    reward: Tensor
    live: Tensor
    advantage: Tensor

    def __getitem__(self, index: object) -> Self: ...
    def map(self, function: Callable) -> Self: ...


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

    observation_space: gym.Space
    action_space: gym.Space
    num_envs: int
    obs: Rows
    infos: Rows
    starting: Rows
    ended: list[Episode]

    def reset(self, seeds: list[int], global_step: int = 0) -> None: ...
    def masks(self) -> Rows | None: ...
    def step(self, actions: Rows, *playing: Tensor) -> tuple: ...
    def call(self, name: str, *args: object, **kwargs: object) -> tuple: ...
    def get_attr(self, name: str) -> tuple: ...
    def set_attr(self, name: str, values: object) -> None: ...
    def close(self) -> None: ...


class Head(Protocol):
    def to_env(self, action: Tensor) -> Tensor: ...


class Model(Protocol):
    head: Head
    obs_normaliser: nn.Module | None

    def value(self, obs: Tensor) -> Tensor: ...
    def parameters(self) -> Sequence[nn.Parameter]: ...
    def children(self) -> Sequence[nn.Module]: ...
    def state_dict(self) -> dict[str, Tensor]: ...


class Agent(Protocol):
    UNSAVED: ClassVar[tuple[str, ...]]
    observation_space: gym.Space
    action_space: gym.Space
    args: Args
    device: torch.device
    encode: Encoder
    model: Model
    envs: Envs
    rollout: list[Batch]
    awaiting: SimpleNamespace
    added: nn.ModuleList
    optimizer: torch.optim.Optimizer
    latest: SimpleNamespace
    global_step: int

    def new_step(self, obs: Rows, masks: Rows | None) -> Batch: ...
    def policy(self, step: Batch, training: bool) -> Policy: ...
    def forward(self, batch: Batch) -> tuple[Policy, Tensor]: ...
    def predict_batch(self, obs: Rows, deterministic: bool, masks: Rows | None, first: Rows) -> Rows: ...
    def anneal(self, progress: float) -> None: ...
    def eval_mode(self) -> ExitStack: ...
    def tensor(self, x: Rows) -> Tensor: ...
    def state_dict(self) -> dict: ...


NewEnv = Callable[..., AnyEnv]  # a script's `new_env(env_fn, args, training)`
Evaluate = Callable[..., list[float]]  # and its `evaluate(agent, env, episodes, seed, deterministic)`


class Run(Protocol):
    agent: Agent
    args: Args
    functions: Functions
    config: dict
    dir: Path
    progress: SimpleNamespace
    extras: list["Extra"]
    board: SummaryWriter
    bar: tqdm
    began: float  # the moment from which training's seconds count

    def due(self, every: int) -> bool: ...
    def evaluate(self) -> Metrics: ...
    def save(self, name: str) -> None: ...
    def write(self, name: str, content: bytes) -> None: ...


class Extra:
    """An addition to a script's `Run`, which calls these in this order. It is made before anything is written."""

    name: ClassVar[str]  # of its state in a checkpoint

    def start(self) -> None:
        """Once the directory has its first checkpoint."""

    def record(self, metrics: Metrics, episodes: list[Episode]) -> bool:
        """After each update and any evaluation. It may add metrics, and says whether they need a row now."""
        return False

    def report(self, row: Metrics) -> None:
        """After logging and saving. The row is empty if none was due."""

    def state_dict(self) -> dict:
        return {}
