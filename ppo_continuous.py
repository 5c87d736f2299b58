# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium[classic-control,mujoco]>=1.4,<2", "imageio[ffmpeg]>=2.34", "numpy>=2", "tensorboard>=2.18",
#     "torch>=2.11", "tqdm>=4.66", "tyro>=1", "wandb>=0.22",
# ]
# ///
"""Proximal Policy Optimization (PPO) for Box actions.

PPO takes many gradient steps on each rollout. After the first one the data comes from an older policy, so the
loss weights each action by a probability ratio, and clips that ratio to keep the new policy near the old one.
Schulman et al. (2017), https://arxiv.org/abs/1707.06347

    python ppo_continuous.py --env-id HalfCheetah-v5
    python ppo_continuous.py --resume runs/NAME
    python ppo_continuous.py --evaluate runs/NAME --render

The algorithm runs from here to the end of `train`; the rest is plumbing.
Shapes: T steps in a rollout, N envs, B samples in a batch, A dimensions in an action.
"""

import ast
import hashlib
import importlib.util
import io
import json
import math
import os
import pickle
import random
import re
import secrets
import shlex
import shutil
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.tensorboard import SummaryWriter, summary
from tqdm import tqdm

ALGORITHM = "ppo_continuous"  # a script opens only the checkpoints that carry its ALGORITHM

# ── Arguments ────────────────────────────────────────────────────────────────────────────────────────────────────────


@dataclass
class Args:
    # Algorithm
    total_timesteps: int = 1_000_000  # env steps to train for, summed over the envs
    learning_rate: float = 5e-4  # Adam's step size
    critic_learning_rate: float | None = None  # the critic's own step size, if it should differ
    anneal_lr: bool = True  # lower the step sizes linearly to zero
    num_envs: int = 16  # envs stepped side by side
    num_steps: int = 128  # steps of each env in a rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step returns minus the value
    num_minibatches: int = 8  # gradient steps in an epoch
    update_epochs: int = 6  # passes over each rollout
    recompute_advantages: bool = True  # estimate advantages again, with the newer critic, before each epoch
    clip_coef: float = 0.2  # how far the probability ratio may move from 1 and still gain
    clip_vloss: bool = False  # likewise limit how far the value moves
    target_kl: float | None = None  # skip the remaining epochs once the policy has moved this far
    norm_adv: bool = True  # standardise advantages across the batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float | None = 0.5  # scale the gradient down to this norm

    # Networks
    actor_layers: tuple[int, ...] = (64, 64)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (64, 64)  # widths of the critic's hidden layers
    shared_layers: tuple[int, ...] = ()  # widths of hidden layers that feed both
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    init_log_std: float = -0.7  # the Gaussian's first log std, where the action bounds are -1 and 1

    # Environment
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id; module:Id imports your module first
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # passed to gym.make, such as '{"is_slippery": false}'
    max_episode_steps: int | None = None  # a time limit to replace the env's own
    async_envs: bool = False  # step each env in a process of its own
    norm_obs: bool = True  # standardise observations, other than images
    norm_reward: bool = True  # scale rewards so that returns are of size 1; logs keep the env's units

    # Run
    exp_name: str = Path(__file__).stem  # names the run
    seed: int = 1  # every random stream derives from it
    torch_deterministic: bool = True  # use cuDNN's repeatable kernels
    cuda: bool = False  # use the GPU if there is one; small networks are faster on the CPU
    device: str | None = None  # use exactly this device, such as cuda:1
    compile: bool = False  # compile the gradient step; needs a C++ compiler
    run_dir: str | None = None  # where the run is written; by default a new folder in runs/
    save_model: bool = True  # write checkpoint.pt
    checkpoint_every: int = 100_000  # env steps between checkpoints; 0 saves at the start and the end
    log_every: int = 5_000  # env steps between rows of metrics; 0 logs at the end
    eval_every: int = 100_000  # env steps between evaluations; 0 evaluates at the end
    eval_episodes: int = 10  # episodes in an evaluation
    capture_video: bool = False  # film an episode before training and at each evaluation
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "plainpg"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team
    wandb_group: str | None = None  # the W&B group; by default the seeds of one setting share one

    # Saved runs
    resume: str | None = None  # continue the run in this directory
    init_from: str | None = None  # start a new run from the weights in this directory
    evaluate: str | None = None  # score the policy in this directory, without training
    render: bool = False  # with --evaluate, show the episodes in a window

    def __post_init__(self) -> None:
        check_args(self)
        check_range(self, ["gamma", "gae_lambda"], 0, 1)
        check_range(self, ["num_steps", "num_minibatches", "update_epochs"], 1)
        check_range(self, ["clip_coef", "target_kl"], 0)
        check_range(self, ["init_log_std"], -20, 20)
        if not (self.resume or self.evaluate):  # a saved run brings its own batch size
            batch = f"one batch, which is --num-envs x --num-steps = {self.batch_size:,}"
            require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}.")
            require(self.num_minibatches <= self.batch_size, f"--num-minibatches must be at most {batch}.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def total_steps(self) -> int:
        """The budget, rounded down to whole batches."""
        return int(self.total_timesteps // self.batch_size * self.batch_size)


# ── Networks ─────────────────────────────────────────────────────────────────────────────────────────────────────────

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


def layer_init(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(widths: list[int], activation: str) -> list[nn.Module]:
    """Hidden layers from widths[0] inputs to widths[-1] features."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [layer_init(nn.Linear(inputs, outputs)), ACTIVATIONS[activation]()]
    return layers


class CNN(nn.Module):
    """The network of Mnih et al. (2015), or a smaller one for images that are too small for it."""

    def __init__(self, shape: tuple[int, ...], brightest: float) -> None:
        super().__init__()
        large = min(shape[1:]) >= 36
        self.brightest, self.num_features = brightest, 512 if large else 128
        self.layers, channels = nn.Sequential(), shape[0]
        for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]:
            self.layers.extend([layer_init(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()])
            channels = filters
        size = self.layers(torch.zeros(1, *shape)).numel()
        self.layers.extend([nn.Flatten(), layer_init(nn.Linear(size, self.num_features)), nn.ReLU()])

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.to(torch.float32, memory_format=torch.channels_last, copy=True)  # convolutions are faster so
        return self.layers(x.div_(self.brightest))


class Normaliser(nn.Module):
    """Standardises by the mean and std of all that `update` has seen. They are buffers, so are saved as weights are."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(shape))
        self.std: Tensor = nn.Buffer(torch.ones(shape))
        self.count: Tensor = nn.Buffer(torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.std).clamp_(-10, 10)

    def update(self, x: Tensor) -> None:
        self.count += len(x)
        share, mean = len(x) / self.count, x.mean(0)
        shift = mean - self.mean
        variance = (1 - share) * (self.std**2 + share * shift**2) + share * (x - mean).square().mean(0)
        self.mean += share * shift
        self.std.copy_(variance.sqrt().clamp(min=1e-4))

    def rms(self) -> Tensor:
        """The root mean square. Unlike the std, it gives the size of a quantity that never varies too."""
        return torch.hypot(self.mean, self.std)


@dataclass
class Gaussian:
    """Independent normal distributions. torch.distributions does the same, but too slowly for the step loop."""

    mean: Tensor  # (B, A)
    log_std: Tensor  # (A,)

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return -0.5 * z.square().sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum()

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(len(self.mean))


class GaussianHead(nn.Module):
    """Makes the actor's output the mean of a Gaussian, and maps actions from [-1, 1] onto the env's bounds."""

    def __init__(self, space: spaces.Box, init_log_std: float) -> None:
        super().__init__()
        self.space, self.num_inputs = space, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.num_inputs,), float(init_log_std)))
        # Where a bound is missing, or is as good as infinite, the policy's units are the env's.
        low, high = space.low.astype(float), space.high.astype(float)
        low = np.where(low > -1e18, low, np.where(high < 1e18, high - 2, -1))
        high = np.where(high < 1e18, high, low + 2)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def forward(self, output: Tensor) -> Gaussian:
        return Gaussian(output, self.log_std)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        action = self.centre + self.radius * action.reshape(-1, *self.space.shape)
        if self.space.low.dtype.kind != "f":
            action = action.round()
        return action.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def metrics(self) -> dict[str, float]:
        return {"charts/policy_std": self.log_std.exp().mean().item()}


Policy = Gaussian


def make_head(space: spaces.Space, args: Args) -> GaussianHead:
    if isinstance(space, spaces.Box):
        return GaussianHead(space, args.init_log_std)
    raise unsupported_actions(space)


class ActorCritic(nn.Module):
    """observation -> normaliser -> trunk -> (actor -> head -> policy, critic -> value)"""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, args: Args) -> None:
        super().__init__()
        encoder = Encoder(observation_space)
        cnn = [CNN(encoder.shape, encoder.brightest)] if encoder.is_image else []
        shared = [cnn[0].num_features if cnn else encoder.shape[0], *args.shared_layers]
        actor, critic = [shared[-1], *args.actor_layers], [shared[-1], *args.critic_layers]
        self.num_features = shared[-1]
        self.obs_normaliser = Normaliser(encoder.shape) if args.norm_obs and not cnn else None
        self.return_normaliser = Normaliser(())
        self.head = make_head(action_space, args)
        self.trunk = nn.Sequential(*cnn, *mlp(shared, args.activation))
        # The small gain makes the first policy nearly the same in every state.
        actor_output = layer_init(nn.Linear(actor[-1], self.head.num_inputs), gain=0.01)
        self.actor = nn.Sequential(*mlp(actor, args.activation), actor_output)
        self.critic = nn.Sequential(*mlp(critic, args.activation), layer_init(nn.Linear(critic[-1], 1), gain=1))

    def features(self, obs: Tensor) -> Tensor:
        for part in (self.obs_normaliser, self.trunk):
            obs = part(obs) if part else obs  # even a call to an empty trunk slows the step loop
        return obs

    def policy(self, obs: Tensor) -> Policy:
        return self.head(self.actor(self.features(obs)))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.features(obs)).flatten()  # (B,)

    def forward(self, obs: Tensor) -> tuple[Policy, Tensor]:
        features = self.features(obs)
        return self.head(self.actor(features)), self.critic(features).flatten()


# ── Maths ────────────────────────────────────────────────────────────────────────────────────────────────────────────


class Transition(NamedTuple):
    """One step of N envs, (N, ...), or a rollout of them, (T, N, ...)."""

    obs: np.ndarray
    action: np.ndarray  # as sampled, before it is fitted to the env
    reward: np.ndarray
    next_obs: np.ndarray  # the true successor: never the first observation of the next episode
    terminated: np.ndarray  # the episode reached a state from which no reward can follow
    done: np.ndarray  # the episode ended, by termination or at a time limit


class Batch(NamedTuple):
    """What the loss needs to know of B samples."""

    obs: Tensor
    action: Tensor
    advantage: Tensor
    target: Tensor  # the return that the critic should have predicted
    old_log_prob: Tensor  # under the policy that collected the sample
    old_value: Tensor


def compute_gae(steps: Transition, value: np.ndarray, next_value: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al., 2016), (T, N).

    Only termination makes the future worthless, so a time limit still bootstraps from the last observation.
    Either ending cuts the trace, because the step after it belongs to another episode.
    """
    advantage = steps.reward + gamma * next_value * ~steps.terminated - value  # the TD errors, to begin with
    decay = gamma * lam * ~steps.done
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def standardise(x: np.ndarray) -> np.ndarray:
    return (x - x.mean()) / (x.std() + 1e-8)


def compute_loss(model: ActorCritic, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and its parts for the logs."""
    policy, value = model(batch.obs)

    # The lesser of the two terms gives no gain for pushing the ratio outside 1 ± clip_coef.
    log_ratio = policy.log_prob(batch.action) - batch.old_log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()

    squared_error = (value - batch.target).square()
    if args.clip_vloss:
        clipped_value = value.clamp(batch.old_value - args.clip_coef, batch.old_value + args.clip_coef)
        squared_error = torch.max(squared_error, (clipped_value - batch.target).square())
    value_loss = 0.5 * squared_error.mean()

    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss
    if args.ent_coef:  # spares the backward pass a term that is zero
        loss = loss - args.ent_coef * entropy

    parts = {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}
    with torch.no_grad():  # how far the policy has moved: two estimates of KL(old, new), and the share clipped
        parts["losses/approx_kl"] = (ratio - 1 - log_ratio).mean()
        parts["losses/old_approx_kl"] = -log_ratio.mean()
        parts["losses/clipfrac"] = (ratio != clipped_ratio).float().mean()
    return loss, parts


# ── Agent ────────────────────────────────────────────────────────────────────────────────────────────────────────────


class Agent:
    """Call `act` and `observe` in turn, and `update` now and then. Making one seeds torch from `args.seed`."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, args: Args, model: ActorCritic | None = None
    ) -> None:
        torch.manual_seed(derive_seed(args.seed, "agent"))
        self.observation_space, self.action_space, self.args = observation_space, action_space, args
        self.device = pick_device(args)
        self.encode = Encoder(observation_space)
        self.model = (ActorCritic(observation_space, action_space, args) if model is None else model).to(self.device)
        self.optimizer = Adam(self.model, args)
        self.gradient_step = make_gradient_step(self, dynamic=False)
        self.rollout = Rollout()
        self.awaiting: tuple[np.ndarray, ...] = ()  # what `act` did, until `observe` learns the outcome
        self.running_return = np.zeros(())  # of each env's episode so far, discounted
        self.global_step = 0

    def act(self, obs: Any) -> np.ndarray:
        """Sample an action for each of N envs. The critic is not needed yet, so only the actor runs."""
        obs = self.encode(obs, self.global_step)
        with torch.inference_mode():
            action = self.model.policy(self.tensor(obs)).sample().cpu().numpy()
        self.awaiting = (obs, action)
        return self.model.head.to_env(action)

    def observe(self, reward: Any, next_obs: Any, terminated: Any, truncated: Any) -> None:
        """Store what the last actions led to. Where an episode ended, `next_obs` is its last observation."""
        require(self.awaiting, "Call act() before each observe().")
        (obs, action), self.awaiting = self.awaiting, ()
        step = self.global_step + len(obs)
        reward = finite(np.array(reward, float).reshape(len(obs)), "reward", step)
        terminated, truncated = np.array([terminated, truncated], bool).reshape(2, len(obs))
        next_obs = self.encode(next_obs, step)
        self.rollout.add(Transition(obs, action, reward, next_obs, terminated, done=terminated | truncated))
        self.global_step = step

    def update(self) -> dict[str, float]:
        """Learn from all that was observed since the last update."""
        if not self.rollout.steps:
            return {}
        args, model = self.args, self.model
        steps = self.scale_rewards(self.rollout.take())
        obs, action = self.samples(steps.obs, steps.action)
        value, advantage, target = self.estimate(steps, obs)
        old_log_prob = in_chunks(lambda x, a: model.policy(x).log_prob(a), obs, action)
        batch = Batch(obs, action, advantage, target, old_log_prob, value)

        history = []
        for epoch in range(args.update_epochs):
            if epoch > 0 and args.recompute_advantages:
                _, new_advantage, new_target = self.estimate(steps, obs)
                batch = batch._replace(advantage=new_advantage, target=new_target)
            history += [self.gradient_step(minibatch) for minibatch in minibatches(batch, args.num_minibatches)]
            if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
                break

        if model.obs_normaliser:  # only now: the update had to see the observations as the acting policy did
            model.obs_normaliser.update(obs)
        return report(self, history, value, target)

    def estimate(self, steps: Transition, obs: Tensor) -> list[Tensor]:
        """The value, advantage and critic's target of each sample."""
        value, next_value = critic_values(self, steps, obs)
        advantage = compute_gae(steps, value, next_value, self.args.gamma, self.args.gae_lambda)
        target = value + advantage
        if self.args.norm_adv:
            advantage = standardise(advantage)
        return self.samples(value, advantage, target)

    def scale_rewards(self, steps: Transition) -> Transition:
        """Divide rewards by the size of the discounted return, so that one learning rate suits any env."""
        if not self.args.norm_reward:
            return steps
        returns = np.empty_like(steps.reward)
        for t, (reward, done) in enumerate(zip(steps.reward, steps.done, strict=True)):
            returns[t] = self.args.gamma * self.running_return + reward
            self.running_return = returns[t] * ~done
        self.model.return_normaliser.update(*self.samples(returns))
        return steps._replace(reward=steps.reward / self.model.return_normaliser.rms().item())

    @torch.inference_mode()
    def predict(self, obs: Any, deterministic: bool = True) -> Any:
        """An action for one observation: the most likely one, or a sample. Nothing is stored or learnt."""
        policy = self.model.policy(self.tensor(self.encode([obs], self.global_step)))
        action = policy.mode() if deterministic else policy.sample()
        return self.model.head.to_env(action.cpu().numpy())[0]

    @torch.inference_mode()
    def value(self, obs: Any) -> float:
        """The discounted return that the critic expects from one observation, in the env's own reward units."""
        value = self.model.value(self.tensor(self.encode([obs], self.global_step)))
        return (value * self.model.return_normaliser.rms()).item()

    @property
    def learning_rate(self) -> float:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.optimizer.set_learning_rate(rate)

    def tensor(self, x: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(x.astype(np.float32) if x.dtype == float else x)
        return tensor if tensor.device == self.device else tensor.to(self.device, non_blocking=True)

    def samples(self, *arrays: np.ndarray) -> list[Tensor]:
        """(T, N, ...) arrays as (B, ...) tensors."""
        return [self.tensor(x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])) for x in arrays]


def minibatches(batch: Batch, count: int) -> Iterator[Batch]:
    """Every sample once, shuffled, in near-equal parts of at least two."""
    order = torch.randperm(len(batch.obs), device=batch.obs.device)
    count = max(1, min(count, len(order) // 2))
    return map(Batch, *(x[order].tensor_split(count) for x in batch))


# ── Training ─────────────────────────────────────────────────────────────────────────────────────────────────────────

EnvFn = Callable[[], gym.Env]
ModelFn = Callable[[spaces.Space, spaces.Space, Args], ActorCritic]
Envs = gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv


class Episode(NamedTuple):
    global_step: int  # at its end
    total: float
    length: int


def collect(agent: Agent, envs: Envs) -> list[Episode]:
    """Play one rollout, and return the episodes that ended in it."""
    episodes: list[Episode] = []
    obs: Any = list(envs.get_attr("obs"))
    for _ in range(agent.args.num_steps):
        obs, reward, terminated, truncated, _ = envs.step(agent.act(obs))
        agent.observe(reward, obs, terminated, truncated)
        if any(terminated) or any(truncated):  # reset only now that the agent has seen the last observations
            episodes += [Episode(agent.global_step, *score) for score in envs.call("score_and_reset") if score]
            obs = list(envs.get_attr("obs"))
    return episodes


def train(
    args: Args,
    env_fn: EnvFn | None = None,
    model_fn: ModelFn | None = None,
    on_iteration: Callable[[Agent, dict[str, float]], object] | None = None,
) -> Agent:
    """Train an agent, and write its run directory. `env_fn` replaces `args.env_id`, and `model_fn` the networks."""
    if run_dir := args.resume:
        args = merge_with_saved(args, run_dir, changed_fields(args))
        if is_finished(run_dir):
            return load(run_dir, model_fn)

    with ExitStack() as cleanup:
        run = Run(args, env_fn, model_fn, cleanup)
        agent = run.agent
        while agent.global_step < args.total_steps:
            if args.anneal_lr:
                agent.learning_rate = args.learning_rate * (1 - agent.global_step / args.total_steps)
            episodes = collect(agent, run.envs)
            metrics = agent.update()
            if on_iteration:
                on_iteration(agent, metrics)
            run.record(episodes, metrics)  # logs, evaluates and saves, each when it is due
        run.finish()
    return agent


# That was the whole algorithm. What follows stores, steps, saves and logs.

# ── Storage and optimiser ────────────────────────────────────────────────────────────────────────────────────────────


class Rollout:
    """The transitions since the last update. Stacking them at the end is faster than copying each into place."""

    def __init__(self) -> None:
        self.steps: list[Transition] = []
        self.num_envs = 0

    def add(self, step: Transition) -> None:
        self.num_envs = self.num_envs or len(step.obs)
        if len(step.obs) != self.num_envs:
            raise UserError(f"Got a batch of {len(step.obs)}, but this agent drives {self.num_envs} envs.")
        self.steps.append(step)

    def take(self) -> Transition:
        """All that was added since the last call, as (T, N, ...) arrays."""
        steps, self.steps = self.steps, []
        return Transition(*map(np.array, zip(*steps, strict=True)))


class Adam:
    """Gradient clipping and torch's Adam. Unlike torch.optim.Adam, it compiles into one graph with the loss."""

    OPTIONS: dict[str, Any] = dict(beta1=0.9, beta2=0.999, eps=1e-5, weight_decay=0, amsgrad=False, maximize=False)

    def __init__(self, model: ActorCritic, args: Args) -> None:
        apart = set() if args.critic_learning_rate is None else set(model.critic.parameters())  # at their own rate
        trained = [p for p in model.parameters() if p.requires_grad]
        for p in trained:
            p.data = p.data.contiguous()  # the fused kernel reads each tensor as a flat array
        self.params: list[Tensor] = [*sorted(trained, key=lambda p: p in apart)]
        split = sum(p not in apart for p in trained)
        self.args, self.groups = args, [slice(0, split), slice(split, None)] if apart else [slice(None)]
        self.rates = [trained[0].new_zeros(()) for _ in self.groups]  # tensors, or annealing would recompile
        self.state = {key: [torch.zeros_like(p) for p in self.params] for key in ("exp_avgs", "exp_avg_sqs")}
        self.state["state_steps"] = [p.new_zeros(()) for p in self.params]
        self.set_learning_rate(args.learning_rate)

    def set_learning_rate(self, rate: float) -> None:
        """The critic's rate keeps its proportion to this one."""
        require(rate >= 0, f"The learning rate must be at least 0, not {rate}.")
        self.learning_rate = critic_rate = float(rate)
        if self.args.critic_learning_rate is not None:
            proportion = rate / self.args.learning_rate if self.args.learning_rate else 1
            critic_rate = self.args.critic_learning_rate * proportion
        for tensor, value in zip(self.rates, (rate, critic_rate), strict=False):
            tensor.fill_(value)

    def step(self, loss: Tensor) -> Tensor:
        """Descend the loss, and return the norm of its gradient before clipping."""
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
        with torch.no_grad():
            norm = torch.linalg.vector_norm(torch.cat([grad.flatten() for grad in grads]))
            excess = (norm / (self.args.max_grad_norm or math.inf)).clamp(min=1)
            clipped = [grad.contiguous() for grad in torch._foreach_div(list(grads), excess)]
            kernel: dict[str, Any] = {"fused": not torch.compiler.is_compiling(), "capturable": norm.is_cuda}
            for group, rate in zip(self.groups, self.rates, strict=True):
                means, squares, counts = (tensors[group] for tensors in self.state.values())
                adam(self.params[group], clipped[group], means, squares, [], counts, lr=rate, **kernel, **self.OPTIONS)
        return norm


def make_gradient_step(agent: Agent, dynamic: bool) -> Callable[[Batch], dict[str, Tensor]]:
    """Loss, gradient, clipping and Adam as one function. `dynamic` says that the size of its batch will vary."""

    def step(batch: Batch) -> dict[str, Tensor]:
        loss, parts = compute_loss(agent.model, batch, agent.args)
        return {name: x.detach() for name, x in parts.items()} | {"losses/grad_norm": agent.optimizer.step(loss)}

    if not agent.args.compile:
        return step
    if not shutil.which(os.environ.get("CXX", "g++")):
        say("--compile needs a C++ compiler (g++, or the one that CXX names). There is none, so training is eager.")
        return step
    torch._dynamo.config.trace_autograd_ops = True
    if agent.device.type != "cuda" or dynamic:  # CUDA graphs would be recorded anew for each size
        return torch.compile(step, dynamic=dynamic)
    for tensors in (agent.optimizer.params, agent.optimizer.rates, *agent.optimizer.state.values()):
        for tensor in tensors:  # a CUDA graph may write only to memory that stays in place
            torch._dynamo.mark_static_address(tensor)
    graph = torch.compile(step, dynamic=dynamic, mode="reduce-overhead")
    return lambda batch: {name: x.clone() for name, x in graph(batch).items()}  # the next call reuses the outputs


def compile_seconds(args: Args) -> float:
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"] if args.compile else 0.0


@torch.no_grad()
def in_chunks(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply a network to a whole rollout, without gradients, in pieces small enough for images to fit in memory."""
    if len(inputs[0]) <= 512:
        return function(*inputs)
    return torch.cat(list(map(function, *(x.split(512) for x in inputs))))


def critic_values(agent: Agent, steps: Transition, obs: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The values of `steps.obs` and `steps.next_obs`, (T, N), from one batched pass."""
    following = [*range(1, len(steps.obs)), 0]  # most successors are the following row's obs, and share its value
    unseen = (steps.next_obs != steps.obs[following]).reshape(*steps.reward.shape, -1).any(-1)
    values = in_chunks(agent.model.value, torch.cat([obs, agent.tensor(steps.next_obs[unseen])])).cpu().numpy()
    value = values[: len(obs)].reshape(unseen.shape)
    next_value = value[following]
    next_value[unseen] = values[len(obs) :]
    return value, next_value


def report(agent: Agent, history: list[dict[str, Tensor]], value: Tensor, target: Tensor) -> dict[str, float]:
    """An update's metrics, averaged over its gradient steps. Until now they have stayed on the device."""
    table = torch.stack([x for step in history for x in step.values()]).cpu().numpy().reshape(len(history), -1)
    means = finite(table, "loss or gradient", agent.global_step).mean(0).tolist()
    metrics = dict(zip(history[0], means, strict=True)) | agent.model.head.metrics()
    error, spread = torch.stack([target - value, target]).cpu().double().var(1, correction=0).tolist()
    if spread > 0:
        metrics["losses/explained_variance"] = 1 - error / spread
    return metrics | {"charts/learning_rate": agent.learning_rate}


# ── Environments ─────────────────────────────────────────────────────────────────────────────────────────────────────

STEP_CAP = 10_000  # the longest episode that we replay, or wait for in an env with no time limit


class Encoder:
    """Copies a batch of observations into one array: images as (N, C, H, W) pixels, all else as (N, D) floats."""

    def __init__(self, space: spaces.Space) -> None:
        pack_space(space)  # refuses the spaces that have no fixed size
        self.space, self.batched_space = space, gym.vector.utils.batch_space(space)
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        self.dtype: np.dtype = np.dtype(np.float32)
        self.is_image, self.brightest = False, 1.0
        if isinstance(space, spaces.Box):
            # Height and width are the largest pair of neighbouring axes; any other axis holds channels.
            sides = [min(pair) for pair in pairwise(space.shape)]
            pixels = space.dtype in (np.uint8, np.bool_)
            self.is_image = max(sides, default=0) >= 7 and (pixels or len(space.shape) > 2)
        if isinstance(space, spaces.Box) and self.is_image:
            self.height_axis = sides.index(max(sides))
            height, width = space.shape[self.height_axis : self.height_axis + 2]
            self.shape = (self.shape[0] // (height * width), height, width)
            self.brightest = float(space.high.max()) if 0 < space.high.max() < 1e18 else 1.0
            self.dtype = np.dtype(np.uint8 if pixels else np.float32)

    def __call__(self, batch: Any, step: int = 0) -> np.ndarray:
        """Takes a list of observations, or a batch as a vector env gives it. `step` is for the error message."""
        expected = self.space.shape
        if not isinstance(self.space, spaces.Box):
            if isinstance(batch, dict | tuple):
                batch = gym.vector.utils.iterate(self.batched_space, batch)
            batch, expected = [spaces.flatten(self.space, obs) for obs in batch], self.shape
        x = np.array(batch, self.dtype)
        if x.shape[1:] != expected:
            raise UserError(f"Expected a batch of observations, each of shape {expected}, but got shape {x.shape}.")
        if self.is_image:
            x = np.moveaxis(x, (self.height_axis + 1, self.height_axis + 2), (-2, -1))
        return finite(x, "observation", step).reshape(-1, *self.shape)


class Replayable(gym.Wrapper):
    """Scores episodes, and remembers how the present one came about.

    Pickling loses a simulator's state, so a checkpoint holds the episode's `history`, and resuming replays it.
    Infos stay here, as `envs.get_attr("info")`: batching them at every step is slow.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.start = (seed, self.rng_state())
        self.actions: list[Any] = []
        self.total, self.length, self.ended = 0.0, 0, False
        self.obs, self.info = self.env.reset(seed=seed)
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.length < STEP_CAP:
            self.actions.append(action.tolist())
        self.obs, reward, terminated, truncated, self.info = self.env.step(action)
        reward, terminated, truncated = np.asarray(reward, float).item(), bool(terminated), bool(truncated)
        self.total, self.length, self.ended = self.total + reward, self.length + 1, terminated or truncated
        return self.obs, reward, terminated, truncated, {}

    def score_and_reset(self) -> tuple[float, int] | None:
        """If the episode has ended, start the next one, and give the return and length of the last."""
        if not self.ended:
            return None
        score = (self.total, self.length)
        self.reset()
        return score

    def rng_state(self) -> Any:
        bits = getattr(self.np_random, "bit_generator", None)
        return bits.state if isinstance(bits, np.random.PCG64) else None  # other kinds are not plain data

    @property
    def history(self) -> tuple[Any, ...]:
        """How the episode began, the actions since, and a fingerprint of where they led."""
        obs = np.asarray(spaces.flatten(self.observation_space, self.obs))
        outcome = (hashlib.sha256(obs.tobytes()).hexdigest(), self.total, self.length)
        return self.start, self.actions, outcome, self.rng_state()

    @history.setter
    def history(self, history: tuple[Any, ...]) -> None:
        (seed, state), actions, *_ = history
        with suppress(Exception):  # an env that strays from its past may reject any of this; the fingerprint shows it
            self.np_random.bit_generator.state = state
            self.reset(seed=seed)
            for action in np.array(actions, self.action_space.dtype):
                if not self.ended:
                    self.step(action)


class SyncEnvs(gym.vector.SyncVectorEnv):
    """Returns lists. Batching the results, as Gymnasium does, takes longer than stepping a simple env."""

    def step(self, actions: Any) -> Any:
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        return map(list, zip(*results, strict=True))


def make_env(args: Args, env_fn: EnvFn | None = None, render_mode: str | None = None) -> gym.Env:
    if env_fn:
        require(not args.env_kwargs, "env_kwargs cannot reach an env that env_fn makes: pass them inside env_fn.")
        return gym.wrappers.TimeLimit(env_fn(), args.max_episode_steps) if args.max_episode_steps else env_fn()
    if ":" in args.env_id:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        package = re.split("[.:]", args.env_id)[0]
        found = package in sys.modules or (package and importlib.util.find_spec(package))
        require(found, f"--env-id {args.env_id}: no module `{package}`. Install it, or run from the folder it is in.")
    ours = {"max_episode_steps": args.max_episode_steps, "render_mode": render_mode}
    kwargs: dict[str, Any] = args.env_kwargs | {key: value for key, value in ours.items() if value}
    try:
        return gym.make(args.env_id, **kwargs)
    except gym.error.NamespaceNotFound as error:
        fix = "Install it and name its module: for Atari, `pip install ale-py` and --env-id ale_py:ALE/Pong-v5."
        raise UserError(f"--env-id {args.env_id} belongs to a package that is not imported. {fix}") from error
    except gym.error.Error as error:  # Gymnasium's message names the near match, or the extra to install
        raise UserError(f"--env-id {args.env_id}: {error}") from error
    except TypeError as error:
        if any(f"unexpected keyword argument '{key}'" in str(error) for key in args.env_kwargs):
            raise UserError(f"--env-kwargs: {error}") from error
        raise


def make_envs(args: Args, env_fn: EnvFn | None, cleanup: ExitStack) -> Envs:
    """The training envs, reset. After that, `collect` resets each when its episode ends."""
    seeds, parent = [derive_seed(args.seed, f"env {i}") for i in range(args.num_envs)], os.getpid()

    def make(seed: int) -> gym.Env:
        if os.getpid() != parent:  # a worker has its own random numbers, and lives on while the parent saves
            seed_globals(seed)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return Replayable(make_env(args, env_fn))

    vectorise = gym.vector.AsyncVectorEnv if args.async_envs else SyncEnvs
    envs = vectorise([partial(make, s) for s in seeds], copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    for worker in getattr(envs, "processes", []):
        cleanup.callback(worker.kill)
    cleanup.callback(envs.close, timeout=2)
    envs.reset(seed=list(seeds))
    return envs


def step_limit(env: gym.Env, args: Args) -> int:
    return args.max_episode_steps or (env.spec and env.spec.max_episode_steps) or STEP_CAP


def evaluate(agent: Agent, env: gym.Env, episodes: int, seed: int, deterministic: bool = True) -> list[float]:
    """The returns of some episodes in one env. The random numbers that training draws on are left as they were."""
    returns, limit, cut = [], step_limit(env, agent.args), 0
    with separate_rng(seed), ExitStack() as restore:
        restore.callback(agent.model.train, agent.model.training)
        agent.model.eval()  # for a model of your own with dropout or batch normalisation
        for episode in range(episodes):
            obs, _ = env.reset(seed=None if episode else int(seed))
            total = 0.0
            for _ in range(limit):
                obs, reward, terminated, truncated, _ = env.step(agent.predict(obs, deterministic))
                total += np.asarray(reward, float).item()
                if terminated or truncated:
                    break
            else:
                cut += 1
            returns.append(finite(total, "evaluation reward", agent.global_step))
    if cut:
        say(f"{cut} evaluation episodes had not ended at the cap of {limit:,} steps, which --max-episode-steps sets.")
    return returns


def score(agent: Agent, env: gym.Env) -> dict[str, float]:
    """Evaluate the most likely actions, always on the same seed, and print the result."""
    returns = evaluate(agent, env, agent.args.eval_episodes, derive_seed(agent.args.seed, "evaluation"))
    metrics = {"eval/return": float(np.mean(returns))}
    if len(returns) > 1:
        metrics["eval/stderr"] = float(np.std(returns, ddof=1) / math.sqrt(len(returns)))
    result = " ± ".join(f"{x:,.2f}" for x in metrics.values())
    say(f"step {agent.global_step:,}: evaluation return {result} over {len(returns)} episodes")
    return metrics


def record_video(agent: Agent, env_fn: EnvFn | None, run_dir: Path) -> Path | None:
    """Film one evaluation episode. A failure is reported, and training goes on."""
    import imageio.v2 as imageio

    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    path, seed = run_dir / "videos" / f"step-{agent.global_step:09d}.mp4", derive_seed(agent.args.seed, "evaluation")
    try:
        path.parent.mkdir(exist_ok=True)
        with separate_rng(seed), closing(make_env(agent.args, env_fn, "rgb_array")) as env:
            require(env.render_mode == "rgb_array", "make the env with render_mode='rgb_array'")
            with imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:

                def film(obs: Any) -> Any:
                    video.append_data(np.asarray(env.render()))
                    return obs

                evaluate(agent, gym.wrappers.TransformObservation(env, film, None), 1, seed)
    except Exception as error:
        say(f"No video at step {agent.global_step:,}: {type(error).__name__}: {error}")
        return None
    return path


# ── Random numbers ───────────────────────────────────────────────────────────────────────────────────────────────────


def derive_seed(seed: int, purpose: str) -> int:
    """An independent seed for each purpose. With seed + i, runs 1 and 2 would share all but one of their envs."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode())).generate_state(1)[0])


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_rng_state() -> tuple[Any, ...]:
    numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), tuple(numpy_state), torch.get_rng_state(), cuda_states


def set_rng_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    torch.cuda.set_rng_state_all(state[3][: torch.cuda.device_count()])


@contextmanager
def separate_rng(seed: int) -> Iterator[None]:
    state = get_rng_state()
    seed_globals(int(seed))
    try:
        yield
    finally:
        set_rng_state(state)


# ── Checkpoints ──────────────────────────────────────────────────────────────────────────────────────────────────────

FORMAT_VERSION = 1


def pack_space(space: spaces.Space) -> tuple[Any, ...]:
    """A space as plain data, so that loading a checkpoint needs neither pickled code nor the env."""
    match space:
        case spaces.Box():
            return "Box", space.low.tolist(), space.high.tolist(), str(space.dtype)
        case spaces.Discrete():
            return "Discrete", int(space.n), int(space.start), str(space.dtype)
        case spaces.MultiDiscrete():
            return "MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)
        case spaces.MultiBinary():
            return "MultiBinary", np.asarray(space.n).tolist()
        case spaces.Tuple():
            return "Tuple", [pack_space(part) for part in space.spaces]
        case spaces.Dict():
            return "Dict", [(key, pack_space(part)) for key, part in space.items()]
    raise UserError(f"{type(space).__name__} observations are not supported: wrap the env to give fixed-size arrays.")


def unpack_space(packed: tuple[Any, ...]) -> spaces.Space:
    match packed:
        case "Box", low, high, dtype:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case "Discrete" | "MultiDiscrete" as kind, n, start, dtype:
            return getattr(spaces, kind)(n, start=start, dtype=dtype)
        case "Tuple", parts:
            return spaces.Tuple(map(unpack_space, parts))
        case "Dict", parts:
            return spaces.Dict([(key, unpack_space(part)) for key, part in parts])
    return spaces.MultiBinary(packed[1])


def write_atomically(path: Path, data: bytes) -> None:
    """A kill or a full disk leaves either the earlier file or the new one, whole."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "checkpoint.pt")
    require(path.is_file(), f"{path} is missing. Give the directory of a run that was trained with --save-model.")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    except Exception as error:
        raise UserError(f"{path} is cut short, damaged or unreadable. Restore it from a copy.") from error
    ours = isinstance(saved, dict) and {"format_version", "algorithm"} <= saved.keys()
    require(ours, f"{path} is not a plainpg checkpoint. Give the directory of a run of this script.")
    version, algorithm = saved["format_version"], saved["algorithm"]
    require(version <= FORMAT_VERSION, f"{path} has a newer format ({version}) than this script reads. Update plainpg.")
    require(algorithm == ALGORITHM, f"{path} was written by {algorithm}.py. Open it with that script.")
    return saved


def saved_args(saved: dict[str, Any]) -> Args:
    unknown = saved["args"].keys() - {f.name for f in fields(Args)}
    require(not unknown, f"This script lacks the run's arguments {sorted(unknown)}. Use the one in its source/.")
    return Args(**saved["args"])


def load_weights(agent: Agent, saved: dict[str, Any], model_fn: ModelFn | None) -> None:
    require(model_fn or not saved["has_model_fn"], "This run had a model_fn. Pass it again, from Python.")
    before, now = ({k: v.shape for k, v in weights.items()} for weights in (saved["model"], agent.model.state_dict()))
    fits = before == now and saved["args"]["activation"] == agent.args.activation
    require(fits, "The saved weights do not fit. Use that run's spaces, layers, --activation and --norm-obs.")
    agent.model.load_state_dict(saved["model"])


def restore_agent(saved: dict[str, Any], args: Args, model_fn: ModelFn | None) -> Agent:
    observation_space, action_space = map(unpack_space, saved["spaces"])
    agent = make_agent(observation_space, action_space, args, model_fn)
    load_weights(agent, saved, model_fn)
    for key, tensors in agent.optimizer.state.items():
        for tensor, saved_tensor in zip(tensors, saved["optimizer"][key], strict=True):
            tensor.copy_(saved_tensor)
    agent.global_step, agent.learning_rate = saved["global_step"], saved["learning_rate"]
    return agent


def make_agent(observation_space: Any, action_space: Any, args: Args, model_fn: ModelFn | None) -> Agent:
    """Also picks the thread count, unless OMP_NUM_THREADS does: more than one only slows an MLP down."""
    if "OMP_NUM_THREADS" not in os.environ and not Encoder(observation_space).is_image:
        torch.set_num_threads(1)
    model = model_fn(observation_space, action_space, args) if model_fn else None
    return Agent(observation_space, action_space, args, model)


def load(run_dir: str | Path, model_fn: ModelFn | None = None, device: str = "cpu") -> Agent:
    """The agent of a run's last checkpoint, with the observation and reward statistics that it had."""
    saved = read_checkpoint(run_dir)
    args = replace(saved_args(saved), device=device, compile=False)
    with separate_rng(args.seed):
        return restore_agent(saved, args, model_fn)


def is_finished(run_dir: str) -> bool:
    finished = Path(run_dir, "summary.json").exists()
    if finished:
        say(f"{run_dir} is already finished. To train its policy further, use --init-from.")
    return finished


# ── Logging ──────────────────────────────────────────────────────────────────────────────────────────────────────────

# These say where and how a run is kept, not what it learns. Runs that differ in nothing else are one setting.
BOOKKEEPING = """seed run_dir run_id versions cuda device compile async_envs torch_deterministic save_model
    checkpoint_every log_every eval_every eval_episodes capture_video track wandb_project_name wandb_entity wandb_group
    resume evaluate render""".split()


def say(message: str) -> None:
    try:
        tqdm.write(message)  # keeps clear of the progress bar
        sys.stdout.flush()
    except BrokenPipeError:
        raise UserError("The program reading this one's output has closed the pipe. Send it to a file.") from None


def start_wandb(args: Args, config: dict[str, Any], name: str) -> Any:
    setting = json.dumps({key: value for key, value in config.items() if key not in BOOKKEEPING}, sort_keys=True)
    group = f"{args.env_id[:50]}__{args.exp_name[:50]}__{hashlib.sha256(setting.encode()).hexdigest()[:8]}"
    try:
        import wandb

        where: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": name}
        run = wandb.init(**where, group=args.wandb_group or group, id=config["run_id"], resume="allow", config=config)
    except Exception as error:
        fix = "It needs `pip install wandb`, then `wandb login`, or WANDB_MODE=offline to log without an account."
        raise UserError(f"--track could not start Weights & Biases ({error}). {fix}") from error
    run.define_metric("*", step_metric="global_step")
    return run


@dataclass
class Progress:
    """What the logs have seen so far. A checkpoint holds it, so that a resumed run logs as an unbroken one."""

    train_seconds: float = 0.0
    episodes: int = 0
    last_100_returns: list[float] = field(default_factory=list)
    unlogged: list[tuple[Any, ...]] = field(default_factory=list)  # since the last row of metrics
    last_row: dict[str, float] = field(default_factory=dict)
    file_sizes: dict[str, int] = field(default_factory=lambda: {"episodes.csv": 0, "metrics.jsonl": 0})


class Logger:
    """Sends one dict of metrics to the terminal, metrics.jsonl, TensorBoard and W&B."""

    def __init__(self, run: "Run", wandb_run: Any, cleanup: ExitStack) -> None:
        self.progress, self.wandb_run, step = run.progress, wandb_run, run.agent.global_step
        self.files = {name: (run.dir / name).open("ab") for name in run.progress.file_sizes}
        self.board = SummaryWriter(str(run.dir), purge_step=step + 1 if run.args.resume else None)
        cleanup.callback(self.close)
        for name, size in run.progress.file_sizes.items():  # forget what was logged after the checkpoint
            self.files[name].truncate(min(size, self.files[name].tell()))
        if step == 0 and not run.progress.file_sizes["episodes.csv"]:
            self.files["episodes.csv"].write(b"global_step,return,length\n")

        settings = {key: x if isinstance(x, int | float | str) else json.dumps(x) for key, x in run.config.items()}
        for record in summary.hparams(settings, {"eval/return": 0, "charts/episodic_return_100": 0}):
            self.board._get_file_writer().add_summary(record)
        self.board.add_text("hyperparameters", "    " + json.dumps(run.config, indent=4).replace("\n", "\n    "), 0)
        if wandb_run:
            wandb_run.log_code(str(run.dir / "source"), name=f"source-{run.config['script_hash'][:8]}")

        self.total, self.printed = run.args.total_steps, time.monotonic()
        self.bar = cleanup.enter_context(tqdm(total=self.total, initial=step, unit=" steps", disable=None, leave=False))

    def add_episodes(self, episodes: list[Episode]) -> None:
        self.files["episodes.csv"].writelines(f"{step},{total},{length}\n".encode() for step, total, length in episodes)
        self.progress.episodes += len(episodes)
        self.progress.unlogged += map(tuple, episodes)
        self.progress.last_100_returns = (self.progress.last_100_returns + [total for _, total, _ in episodes])[-100:]

    def log(self, step: int, metrics: dict[str, float]) -> None:
        progress, seconds = self.progress, self.progress.train_seconds
        row = {"charts/SPS": step / seconds, "charts/train_seconds": seconds, "charts/episodes": progress.episodes}
        if progress.unlogged:
            _, returns, lengths = np.array(progress.unlogged).T
            row["charts/episodic_return"], row["charts/episodic_length"] = returns.mean(), lengths.mean()
            row["charts/episodic_return_max"], row["charts/episodic_return_std"] = returns.max(), returns.std()
        if progress.last_100_returns:
            row["charts/episodic_return_100"] = statistics.fmean(progress.last_100_returns)
        row = {name: float(x) for name, x in (row | metrics).items()}
        progress.unlogged, progress.last_row = [], row

        self.files["metrics.jsonl"].write(json.dumps({"global_step": step, **row}).encode() + b"\n")
        for file in self.files.values():
            file.flush()
        for name, x in row.items():
            self.board.add_scalar(name, x, step)
        if self.wandb_run:
            self.wandb_run.log({"global_step": step, **row})

        recent = f"return {row['charts/episodic_return_100']:,.1f}" if progress.episodes else "no episode yet"
        self.bar.set_postfix_str(recent, refresh=False)
        if self.bar.disable and (time.monotonic() > self.printed + 10 or step >= self.total):  # not on a terminal
            self.printed, left = time.monotonic(), tqdm.format_interval(max(0, self.total - step) * seconds / step)
            say(f"step {step:,} of {self.total:,}: {recent}, {step / seconds:,.0f} steps/s, {left} left")

    def sync(self) -> None:
        """Put the logs on disk, and note how long they are."""
        self.board.flush()
        for name, file in self.files.items():
            file.flush()
            os.fsync(file.fileno())
            self.progress.file_sizes[name] = os.fstat(file.fileno()).st_size

    def close(self) -> None:
        for close in (self.board.close, *(file.close for file in self.files.values())):
            with suppress(OSError):  # a full disk has been reported already
                close()


# ── Runs ─────────────────────────────────────────────────────────────────────────────────────────────────────────────


class Run:
    """Sets up or resumes the agent, the envs and the run directory, and keeps that directory up to date."""

    def __init__(self, args: Args, env_fn: EnvFn | None, model_fn: ModelFn | None, cleanup: ExitStack) -> None:
        # All that can be refused comes first, while nothing has been written.
        require(not args.evaluate, "train() does not take `evaluate`: call load() and evaluate().")
        saved = read_checkpoint(args.resume) if args.resume else {}
        require(env_fn or not saved.get("has_env_fn"), "This run had an env_fn. Pass it again, from Python.")
        torch.backends.cudnn.deterministic = args.torch_deterministic
        seed_globals(derive_seed(args.seed, "globals"))
        self.eval_env = env = cleanup.enter_context(closing(make_env(args, env_fn)))
        if env_fn and args.env_id == Args.env_id:  # do not file the run under an env that it never saw
            args = replace(args, env_id=env.spec.id if env.spec else type(env.unwrapped).__name__)
        self.args, self.env_fn, self.model_fn = args, env_fn, model_fn
        if saved:
            self.agent = restore_agent(saved, args, model_fn)
        else:
            self.agent = make_agent(env.observation_space, env.action_space, args, model_fn)
        if args.init_from and not saved:
            load_weights(self.agent, read_checkpoint(args.init_from), model_fn)
        check_fit(self.agent, env)
        self.envs = make_envs(args, env_fn, cleanup)
        self.source = Path(__file__).read_bytes()
        self.script_hash = hashlib.sha256(self.source).hexdigest()
        self.config = saved.get("config") or self.describe()
        self.dir = self.choose_dir()
        wandb_run = cleanup.enter_context(start_wandb(args, self.config, self.dir.name)) if args.track else None

        self.signal = 0
        self.catch_signals(cleanup)
        self.progress = Progress(**saved.get("progress", {}))
        size = sum(p.numel() for p in self.agent.model.parameters())
        kinds = (f"{type(space).__name__}{space.shape or ''}" for space in (env.observation_space, env.action_space))
        parts = [args.env_id, str(self.agent.device), " -> ".join(kinds), f"{size:,} parameters"]
        say(" | ".join([*parts, f"{args.total_steps:,} steps", str(self.dir)]))
        if saved:
            self.resume(saved)
        with writing_to(self.dir):
            if not saved:
                self.create_dir()
            self.logger = Logger(self, wandb_run, cleanup)
        self.last_step = self.agent.global_step
        if not saved:
            self.save()
        if self.last_step == 0:
            self.film()
        self.clock, self.compiled_before = self.now(), compile_seconds(args)

    def describe(self) -> dict[str, Any]:
        versions = {module.__name__: str(module.__version__) for module in (torch, gym, np)}
        return asdict(self.args) | {
            "script": Path(__file__).name,
            "script_hash": self.script_hash,
            "run_id": secrets.token_hex(4),
            "versions": versions | {"python": sys.version.split()[0]},
            "format_version": FORMAT_VERSION,
        }

    def choose_dir(self) -> Path:
        args = self.args
        if args.resume:
            return Path(args.resume)
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{self.config['run_id']}"
        path = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        taken = any((path / file).exists() for file in ("config.json", "checkpoint.pt", *Progress().file_sizes))
        require(not taken, f"{path} already holds a run. Continue it with --resume, or give another --run-dir.")
        return path

    def create_dir(self) -> None:
        (self.dir / "source").mkdir(parents=True, exist_ok=True)
        with (self.dir / "config.json").open("x") as file:  # fails if another run got here first
            json.dump(self.config, file, indent=2)
        (self.dir / "source" / self.config["script"]).write_bytes(self.source)

    def catch_signals(self, cleanup: ExitStack) -> None:
        """Ctrl-C and SIGTERM wait for the end of the iteration. A second Ctrl-C does not."""

        def note(number: int, frame: object) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, note))

    def resume(self, saved: dict[str, Any]) -> None:
        step = self.agent.global_step
        say(f"Resuming at step {step:,}.")
        if self.script_hash != self.config["script_hash"]:
            say(f"This script has changed since the run began. The original is in {self.dir / 'source'}.")
        self.envs.set_attr("history", saved["histories"])
        if self.envs.get_attr("history") == saved["histories"]:
            self.agent.running_return = np.array(saved["running_return"])
        else:
            say("Replay could not restore the envs, so they start fresh episodes. This resume is not exact.")
            self.envs.reset(seed=[derive_seed(self.args.seed, f"env {i} {step}") for i in range(self.args.num_envs)])
        set_rng_state(saved["rng"])

    def now(self) -> float:
        """A clock that stands still while torch compiles."""
        return time.perf_counter() - compile_seconds(self.args)

    def record(self, episodes: list[Episode], metrics: dict[str, float]) -> None:
        """Close an iteration: log, evaluate and save whatever is due, and stop if a signal came."""
        args, before, step = self.args, self.last_step, self.agent.global_step
        self.last_step, last = step, step >= args.total_steps

        def due(every: int) -> bool:
            return last or (every > 0 and step // every > before // every)

        self.progress.train_seconds += self.now() - self.clock
        if due(args.eval_every) and args.eval_episodes:
            metrics = metrics | score(self.agent, self.eval_env)
        self.clock = self.now()
        with writing_to(self.dir):
            self.logger.add_episodes(episodes)
            self.logger.bar.update(step - before)
            if due(args.log_every) or due(args.eval_every):
                self.logger.log(step, metrics)
        stopping = self.signal and not last
        if due(args.checkpoint_every) or stopping or (due(args.eval_every) and args.capture_video):
            self.save()  # before filming, because a graphics driver can take the process down with it
        if due(args.eval_every) and not last:
            self.film()
        if stopping:
            command = shlex.join(["python", os.path.relpath(__file__), "--resume", str(self.dir)])
            say(f"Stopped at step {step:,}. " + (f"Continue with: {command}" if args.save_model else "Nothing saved."))
            raise SystemExit(128 + self.signal)

    def save(self) -> None:
        if not self.args.save_model:
            return
        agent, data = self.agent, io.BytesIO()
        for weights in agent.model.state_dict().values():
            finite(weights.cpu().numpy(), "weight or statistic", agent.global_step)
        with writing_to(self.dir):
            self.logger.sync()
            saved = {
                "format_version": FORMAT_VERSION,
                "algorithm": ALGORITHM,
                "args": asdict(replace(self.args, resume=None)),
                "config": self.config,
                "has_env_fn": self.env_fn is not None,
                "has_model_fn": self.model_fn is not None,
                "spaces": [pack_space(agent.observation_space), pack_space(agent.action_space)],
                "model": agent.model.state_dict(),
                "optimizer": agent.optimizer.state,
                "learning_rate": agent.learning_rate,
                "global_step": agent.global_step,
                "running_return": agent.running_return.tolist(),
                "histories": self.envs.get_attr("history"),
                "rng": get_rng_state(),
                "progress": asdict(self.progress),
            }
            torch.save(saved, data)
            write_atomically(self.dir / "checkpoint.pt", data.getvalue())

    def film(self) -> None:
        if self.args.capture_video:
            path = record_video(self.agent, self.env_fn, self.dir)
            if path and self.logger.wandb_run:
                video = sys.modules["wandb"].Video(str(path), format="mp4")
                self.logger.wandb_run.log({"global_step": self.agent.global_step, "eval/video": video})
            self.clock = self.now()

    def finish(self) -> None:
        self.film()
        row = self.progress.last_row
        results = {
            "global_step": self.agent.global_step,
            "train_seconds": self.progress.train_seconds,
            "compile_seconds": compile_seconds(self.args) - self.compiled_before,
            "train_return": row.get("charts/episodic_return_100"),
            "eval_return": row.get("eval/return"),
            "eval_stderr": row.get("eval/stderr"),
            "script_hash": self.script_hash,
        }
        with writing_to(self.dir):
            self.logger.sync()
            write_atomically(self.dir / "summary.json", json.dumps(results, indent=2).encode())


# ── Checks ───────────────────────────────────────────────────────────────────────────────────────────────────────────


class UserError(ValueError):
    """A fault that the user can mend. The command line prints its message, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def finite(x: Any, source: str, step: int) -> Any:
    if np.count_nonzero(~np.isfinite(x)):  # faster than .all()
        fix = "Try a lower --learning-rate." if source.startswith(("loss", "weight")) else "Check the env."
        raise UserError(f"NaN or infinite {source} at step {step}. {fix} The last checkpoint, if any, is intact.")
    return x


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "The last checkpoint, if any, is intact: make room, then --resume, or give another --run-dir."
        raise UserError(f"Cannot write to {run_dir}: {error.strerror or error}. {fix}") from error


def plain(x: Any) -> Any:
    """An argument as the plain data that a checkpoint can hold."""
    if isinstance(x, dict):
        return {plain(key): plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [*map(plain, x)] if isinstance(x, list) else tuple(map(plain, x))
    x = x.item() if isinstance(x, np.generic) else str(x) if isinstance(x, Path) else x
    require(type(x) in (bool, int, float, str, type(None)), f"{x!r} cannot be saved in Args. Pass it inside env_fn.")
    return x


def check_range(args: Args, names: list[str], low: float, high: float = math.inf) -> None:
    bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    for name in names:
        value = getattr(args, name)
        require(value is None or all(low <= x <= high for x in np.ravel(value)), f"{flag(name)} must be {bounds}.")


def check_args(args: Args) -> None:
    """The checks that do not depend on the algorithm."""
    for f in fields(args):
        value = plain(getattr(args, f.name))
        setattr(args, f.name, tuple(value) if f.type == tuple[int, ...] else value)
    check_range(args, ["total_timesteps", "num_envs", "max_episode_steps"], 1)
    check_range(args, ["actor_layers", "critic_layers", "shared_layers"], 1)
    check_range(args, ["learning_rate", "critic_learning_rate", "vf_coef"], 0, 1_000_000)
    check_range(args, ["ent_coef"], -1_000_000, 1_000_000)
    check_range(args, ["max_grad_norm"], 1e-12)
    check_range(args, ["seed", "checkpoint_every", "log_every", "eval_every", "eval_episodes"], 0)
    require(args.activation in ACTIVATIONS, f"--activation must be one of {', '.join(ACTIVATIONS)}.")
    require(args.evaluate or not args.render, "--render needs --evaluate DIR. To watch training, use --capture-video.")
    require(not (args.resume and args.evaluate), "Give --resume or --evaluate, not both.")


def check_fit(agent: Agent, env: gym.Env) -> None:
    """Refuse what would fail later: an env that the agent was not made for, or a machine that cannot hold the run."""
    args = agent.args
    expected, found = ((x.observation_space, x.action_space) for x in (agent, env))
    same = [*map(pack_space, expected)] == [*map(pack_space, found)]
    require(same, "The env's spaces are not those that the saved policy was trained on. Use that run's env.")
    if args.capture_video:
        found_writer = all(map(importlib.util.find_spec, ["imageio", "imageio_ffmpeg"]))
        require(found_writer, "--capture-video needs a video writer: pip install 'imageio[ffmpeg]'")
    if not args.evaluate:
        check_rollout(agent, env)


def check_rollout(agent: Agent, env: gym.Env) -> None:
    # Each observation and its successor, and one copy of them for the critic.
    check_memory(agent, 4 * agent.args.batch_size, fix="Lower --num-envs or --num-steps.")


def check_memory(agent: Agent, observations: int, fix: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    needed = observations * (math.prod(agent.encode.shape) * agent.encode.dtype.itemsize + 8)
    require(
        needed < memory, f"A rollout needs {needed / 2**30:,.1f} GiB of this machine's {memory / 2**30:,.1f}. {fix}"
    )


def unsupported_actions(space: spaces.Space) -> UserError:
    kind, scripts = type(space).__name__, {"Box": "ppo_continuous.py"}
    scripts |= dict.fromkeys(["Discrete", "MultiDiscrete", "MultiBinary"], "ppo_discrete.py")
    fix = f"Use {scripts[kind]}." if kind in scripts else "Wrap the env to take Box or (Multi)Discrete actions."
    return UserError(f"{Path(__file__).name} does not take {kind} actions. {fix}")


def pick_device(args: Args) -> torch.device:
    if args.device:
        try:
            return torch.zeros(1, device=args.device).device
        except Exception as error:  # torch raises a different type for each kind of device
            raise UserError(f"--device {args.device} is not available. Leave it out to use the CPU.") from error
    if args.cuda and not torch.cuda.is_available():
        say("--cuda: no GPU is available, so this runs on the CPU.")
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


# ── Command line ─────────────────────────────────────────────────────────────────────────────────────────────────────


def parse_dict(words: list[str]) -> dict[str, Any]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(parsed := parse(words[0]), dict):
                return parsed
    raise UserError("""expected a JSON or Python dict, such as '{"is_slippery": false}'""")


def dict_flag(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    spec = tyro.constructors.PrimitiveConstructorSpec(1, "DICT", parse_dict, lambda x: True, lambda x: [repr(x)])
    return spec if info.type == dict[str, Any] else None


def respell(argv: list[str]) -> list[str]:
    """Rewrite what people and W&B sweeps type (--cuda true, 1e6, --actor_layers=[64, 64]) as tyro expects it."""
    types = {flag(f.name): f.type for f in fields(Args)}
    words: list[str] = []
    kind = None
    for word in argv:
        if word.startswith("--"):
            name, equals, word = word.partition("=")
            words.append(name.replace("_", "-"))
            kind = types.get(words[-1])
            if not equals or word.startswith("-"):  # on its own, such a value would pass for a flag
                words[-1] += equals + word
                continue
        if kind is bool and word.lower() in ("true", "false"):
            words[-1] = words[-1] if word.lower() == "true" else "--no-" + words[-1][2:]
        elif kind == tuple[int, ...]:
            words += re.findall(r"[^][(),\s]+", word)
        elif kind in (int, int | None) and re.fullmatch(r"\d+\.?\d*([eE]\+?\d\d?)?", word) and Fraction(word) % 1 == 0:
            words.append(str(Fraction(word)))
        else:
            words.append(word)
    return words


def changed_fields(args: Args) -> list[str]:
    return [name for name, default in asdict(Args()).items() if getattr(args, name) != default]


def merge_with_saved(args: Args, run_dir: str, given: Collection[str]) -> Args:
    """A saved run's arguments, with those `given` now. One that contradicts the run is refused."""
    saved = saved_args(read_checkpoint(run_dir))
    # A run that used some GPU asks for any GPU, so that it also opens on a machine with none.
    saved.cuda, saved.device = saved.device.startswith("cuda") if saved.device else saved.cuda, None
    free = ["resume", "evaluate", "cuda", "device", "compile", "async_envs"]
    if args.evaluate:
        saved.capture_video = saved.compile = False
        free += ["render", "capture_video", "eval_episodes", "seed", "env_id", "env_kwargs", "max_episode_steps"]
    if args.run_dir and Path(args.run_dir).resolve() == Path(run_dir).resolve():
        free.append("run_dir")
    for name in given:
        then, now = getattr(saved, name), getattr(args, name)
        fix = "Leave it out, or start a new run with --init-from."
        require(name in free or now == then, f"{flag(name)} {now} contradicts the saved run's {then}. {fix}")
    return replace(saved, **{name: getattr(args, name) for name in given})


def parse_args(argv: list[str]) -> Args:
    words, registry = respell(argv), tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(dict_flag)
    args = tyro.cli(Args, args=words, registry=registry, description=__doc__.splitlines()[0])
    flags = {word.partition("=")[0] for word in words}
    given = [f.name for f in fields(Args) if {flag(f.name), flag(f"no_{f.name}")} & flags]
    run_dir = args.resume or args.evaluate
    return merge_with_saved(args, run_dir, given) if run_dir else args


def evaluate_saved(args: Args, run_dir: str) -> None:
    saved = read_checkpoint(run_dir)
    require(not saved["has_env_fn"], "This run had an env_fn. Use load() and evaluate(), from Python.")
    check_range(args, ["eval_episodes"], 1)
    agent = restore_agent(saved, args, model_fn=None)
    with closing(make_env(args, render_mode="human" if args.render else None)) as env:
        check_fit(agent, env)
        score(agent, env)
    if args.capture_video and (path := record_video(agent, None, Path(run_dir))):
        say(f"Wrote {path}")


def main(argv: list[str] | None = None) -> None:
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        if args.evaluate:
            evaluate_saved(args, args.evaluate)
        else:
            train(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
