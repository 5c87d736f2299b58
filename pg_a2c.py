# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.4,<2", "numpy>=2", "tensorboard>=2.21", "torch>=2.11",
#                 "tqdm>=4.66", "tyro>=1", "wandb>=0.32"]
# ///
"""Advantage actor-critic (A2C) for Discrete and Box actions.

REINFORCE waits for an episode's end to learn its return. A2C learns after a few steps, and lets a critic stand in
for the rest of the return. That gives many more updates and far less noise, at the price of the critic's errors.
Mnih et al. (2016), https://arxiv.org/abs/1602.01783

    python pg_a2c.py --env-id CartPole-v1

Shapes: T steps in a rollout, N envs, B samples in a batch, A dimensions in an action, K options in a Discrete one.
"""

import copy
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from hashlib import sha256
from itertools import pairwise, zip_longest
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Literal, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import Space, spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

try:
    import plainpg  # Optional. It adds to this file, at the calls that name it, and replaces none of it.
except ModuleNotFoundError as missing:
    if missing.name != "plainpg":
        raise
    plainpg = None  # type: ignore[assignment]

UserError: type[ValueError] = plainpg.UserError if plainpg else type("UserError", (ValueError,), {})  # for bad input
ALGORITHM = "pg_a2c"  # marks its checkpoints

# ---- Arguments ----
@dataclass
class Args:
    # Algorithm
    total_timesteps: int = 500_000  # env steps to train for, summed over the envs
    learning_rate: float = 3e-3  # Adam's step size
    critic_learning_rate: float | None = None  # the critic's, if it should differ
    anneal_lr: bool = True  # lower the step sizes linearly to zero
    num_envs: int = 4  # envs stepped side by side
    num_steps: int = 64  # steps of each env in a rollout
    gamma: float = 0.995  # discount factor
    gae_lambda: float = 1.0  # 0 gives one-step advantages, 1 gives n-step ones
    norm_adv: bool = True  # standardise advantages across the batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float | None = 0.5  # scale the gradient down to this norm

    # Networks
    actor_layers: tuple[int, ...] = (64, 64)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (64, 64)  # widths of the critic's hidden layers
    shared_layers: tuple[int, ...] = ()  # widths of hidden layers that feed both
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    critic_norm: bool = True  # apply LayerNorm in the critic's hidden layers
    norm_activation: Literal["tanh", "relu"] = "tanh"  # follows each LayerNorm
    init_log_std: float = -0.7  # the Gaussian's first log std, where the action bounds are -1 and 1
    action_limit: float = 1e5  # action bounds of this size or more stand for none

    # Environment
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports your module first
    env_kwargs: dict = field(default_factory=dict)  # for gym.make, as JSON
    env_wrappers: tuple[str, ...] = ()  # each like 'module:Name(size=4)', innermost first
    max_episode_steps: int | None = None  # a time limit to replace the env's own
    native_envs: bool = False  # use the env's own vector implementation
    async_envs: bool = False  # share the envs with other processes
    num_workers: int | None = None  # how many; by default one for each spare core
    obs_encoding: Literal["auto", "flat", "image"] = "auto"  # whether to read a Box as an image
    norm_obs: bool = True  # standardise observations, other than large images
    norm_reward: bool = True  # scale returns to a size of 1; logs keep the env's units
    action_masks: bool = True  # if the env offers a mask of discrete actions, take only those that it allows

    # Run
    exp_name: str = Path(__file__).stem  # names the run
    seed: int = 1  # every random stream derives from it
    torch_deterministic: bool = True  # use cuDNN's repeatable kernels
    cuda: bool = False  # use the GPU, if any; small networks are faster on the CPU
    device: str | None = None  # use exactly this device, such as cuda:1
    compile: bool = False  # compile the loss; needs a C++ compiler
    run_dir: str | None = None  # by default a new folder in runs/
    save_model: bool = True  # write checkpoints
    checkpoint_every: int = 100_000  # env steps between checkpoints; 0: at the end
    log_every: int = 5_000  # env steps between rows of metrics; 0: at the end
    eval_every: int = 100_000  # env steps between evaluations; 0: at the end
    eval_episodes: int = 10  # episodes in an evaluation
    eval_deterministic: bool = True  # evaluate the most likely actions, not samples
    eval_envs: dict = field(default_factory=dict)  # also evaluate with these env kwargs: {"heavy": {"g": 15}}
    capture_video: bool = False  # film an episode at each evaluation
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = field(default_factory=lambda: os.getenv("WANDB_PROJECT", "plainpg"))  # its project
    wandb_entity: str | None = None  # the W&B user or team
    wandb_group: str | None = None  # by default one for each setting
    log_info: tuple[str, ...] = ()  # info keys to sum over each episode
    resume: str | None = None  # continue this run; --total-timesteps extends it
    init_from: str | None = None  # start from this run's weights
    evaluate: str | None = None  # score this run, or its best.pt
    render: bool = False  # with --evaluate, show the episodes

    def __post_init__(self) -> None:
        self.typed: list[str] = []  # the fields that the command line named
        if plainpg:
            plainpg.check_args(self)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def total_steps(self) -> int:
        return int(self.total_timesteps // self.batch_size * self.batch_size)  # whole batches

def make_env(args: Args, training: bool = True) -> gym.Env | gym.vector.VectorEnv:
    """Wrappers of your own go here. `training` is False for evaluation and video."""
    if args.native_envs:
        return gym.make_vec(args.env_id, args.num_envs, "vector_entry_point", **args.env_kwargs)
    return gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs)

# ---- The algorithm ----
Rows = Sequence | np.ndarray | Tensor | dict  # an entry for each env, in a list or a vector env's batch
Extra = Rows | None
Metrics = dict[str, float]
Function = Callable | None

def train(
    args: Args,
    env_fn: Function = None,
    model_fn: Callable[..., "ActorCritic"] | None = None,
    on_iteration: Callable[["Agent", Metrics], object] | None = None,
    agent_fn: Callable[..., "Agent"] | None = None,
    eval_env_fn: Callable | dict[str, Callable] | None = None,
) -> "Agent":
    """Train an agent. The functions replace the env, the networks or the agent."""
    functions = dict(env_fn=env_fn, model_fn=model_fn, agent_fn=agent_fn, eval_env_fn=eval_env_fn)
    with plainpg.guarded(args) if plainpg else ExitStack() as cleanup:
        args, saved = settle_args(args, functions)  # a resumed run brings its own
        cleanup.enter_context(own_streams(derive_seed(args.seed, "globals"), torch.device("cpu")))
        envs = cleanup.enter_context(closing(make_envs(env_fn, args)))
        agent = make_agent(args, functions, saved, envs)
        run = Run(agent, functions | {"on_iteration": on_iteration}, saved if args.resume else {}, cleanup)
        while agent.global_step < args.total_steps:
            if args.anneal_lr:
                agent.anneal(agent.global_step / args.total_steps)
            collect(agent, envs)
            run.record(agent.update())  # logs, evaluates and saves, when due
        run.finish()
    return agent

def collect(agent: "Agent", envs: "Envs") -> None:
    """Play one rollout. T is `num_steps`, or more if envs spend steps on resets."""
    goal = (agent.global_step // agent.args.batch_size + 1) * agent.args.batch_size
    while agent.global_step < goal:
        actions = agent.act(envs.obs, envs.masks())
        reward, next_obs, terminated, truncated, live, infos = envs.step(actions)
        agent.observe(reward, next_obs, terminated, truncated, live, infos)

class Batch(SimpleNamespace):
    """Named tensors that share their first axes: a `step` is (N, ...), `steps` are (T, N, ...), a `batch` (B, ...)."""

    def __getitem__(self, index: object) -> "Batch":
        return self.map(lambda x: x[index])

    def map(self, function: Callable) -> "Batch":
        return Batch(**{name: function(x) for name, x in vars(self).items()})

def compute_gae(steps: Batch, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), (T, N).

    Only termination makes the future worthless, so a time limit still bootstraps from the last observation.
    Either ending cuts the trace, because the step after it belongs to another episode.
    """
    td_error = steps.reward + gamma * next_value * ~steps.terminated - value
    decay = gamma * lam * ~steps.done
    return running_sums(td_error.flip(0), decay.flip(0)).flip(0)

def running_sums(x: Tensor, decay: Tensor, start: Tensor | None = None) -> Tensor:
    """sums[t] = x[t] + decay[t] * sums[t - 1]"""
    sums = [torch.zeros_like(x[0]) if start is None else start]
    for x_t, decay_t in zip(x, decay, strict=True):
        sums.append(x_t.addcmul(decay_t, sums[-1]))
    return torch.stack(sums[1:])

def compute_loss(policy: "Policy", value: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and its parts for the logs."""
    # A rollout gets one gradient step, taken at the very policy that collected it. The probability ratio that PPO
    # clips is 1 there, and the value has not moved yet, so clipping either would change nothing.
    policy_loss = -(policy.log_prob(batch.action) * batch.advantage).mean()
    value_loss = 0.5 * (value - batch.target).square().mean()

    entropy = policy.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    return loss, {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}

class Agent:
    """Call `act` and `observe` in turn, and `update` now and then. Whatever you set on it is saved with it."""

    UNSAVED = tuple("observation_space action_space args device encode envs run_dir rollout awaiting latest".split())
    envs: "Envs"  # those that `train` steps
    run_dir: Path

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: "ActorCritic | None" = None):
        self.observation_space, self.action_space, self.args = observation_space, action_space, args
        self.device = torch.device(args.device or ("cuda" if args.cuda and torch.cuda.is_available() else "cpu"))
        self.encode = make_encoder(observation_space, args)
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(derive_seed(args.seed, "agent"))
        self.model = (model or ActorCritic(observation_space, action_space, args)).to(self.device)
        self.added = nn.ModuleList()  # by `learn`
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(self.groups(), eps=1e-5, fused=True)
        self.global_step, self.uses_masks = 0, False
        self.rollout: list[Batch] = []  # the steps since the last update
        self.awaiting = Batch()  # what `act` did, until `observe` learns the outcome
        self.latest = SimpleNamespace()  # the `steps` of the last update, and the `episodes` of the last evaluation
        self.starting = torch.zeros(0, dtype=torch.bool)  # which envs' next observation begins an episode
        self.running_return = torch.zeros((), device=self.device)  # of each env's episode so far, discounted

    def act(self, obs: Rows, masks: Extra = None) -> Rows:
        """Sample an action for each of N envs. A step stays on the device where the envs made it, until the update."""
        require(not self.rollout or self.uses_masks == (masks is not None), "Give masks at every step, or at none.")
        step = self.new_step(obs, masks)
        if len(self.starting) == len(step.obs):
            step.first = self.starting.to(step.obs.device)
        with torch.inference_mode():
            step.action = self.policy(step, training=True).sample()  # kept as sampled, not as fitted to the env
        self.awaiting, self.uses_masks = step, masks is not None
        return in_kind(self.model.head.to_env(step.action), obs)

    def new_step(self, obs: Rows, masks: Extra) -> Batch:
        step = Batch(obs=self.encode(obs))
        step.first = step.obs.new_ones(len(step.obs), dtype=torch.bool)
        if masks is not None:
            step.allowed = read_masks(masks, self.model.head.options.to(step.obs.device))  # type: ignore
        return step

    def policy(self, step: Batch, training: bool) -> "Policy":
        return masked(self.model.policy(self.tensor(step.obs)), step)  # only the actor need run

    def observe(
        self, reward: Rows, next_obs: Rows, terminated: Rows, truncated: Rows, live: object = True, infos: Extra = None
    ) -> None:
        """Note what the last actions led to. Envs that are not `live` only reset or waited, and teach nothing."""
        require(vars(self.awaiting), "Call act() before each observe().")
        step, n, self.awaiting = self.awaiting, len(self.awaiting.obs), Batch()
        require(not self.rollout or n == len(self.starting), f"This agent drives {len(self.starting)} envs, not {n}.")
        step.live = torch.ones_like(step.first) if live is True else as_tensor(live).bool().expand(n)
        self.global_step += n if live is True else int(step.live.sum())
        step.reward = as_tensor(reward).float().reshape(n)
        step.next_obs = self.encode(next_obs)  # the true successor, from before any reset
        step.terminated = as_tensor(terminated).bool()
        step.done = step.terminated.logical_or(as_tensor(truncated))
        self.starting = step.done if live is True else step.done | ~step.live
        self.store(step, infos)

    def store(self, step: Batch, infos: Extra) -> None:
        """Any tensor set on `step`, such as `read_info(infos, "cost")`, reaches the loss under its name."""
        self.rollout.append(step)

    def update(self) -> Metrics:
        """Learn from the steps since the last update."""
        if not any(step.live.any() for step in self.rollout):
            return {}
        steps, self.rollout = stack(self.rollout).map(self.tensor), []
        steps.reward = self.rewards(steps)
        steps.old_value = self.scan(lambda batch: self.model.value(batch.obs), steps)
        self.estimate(steps, steps.old_value)
        return self.conclude(steps, [self.gradient_step(steps[steps.live])])

    def rewards(self, steps: Batch) -> Tensor:
        """The rewards to learn from, divided by the return's size so that one learning rate suits any env."""
        normaliser, reward = self.model.return_normaliser, steps.reward
        if self.args.norm_reward:
            reward = normaliser.limit(reward, 0, normaliser.rms())
            start = self.running_return if self.running_return.shape == reward[0].shape else None
            returns = running_sums(reward, self.args.gamma * ~steps.first, start)
            self.running_return = returns[-1]
            normaliser.update(returns[steps.live])
        return reward / normaliser.rms()

    def estimate(self, steps: Batch, value: Tensor) -> None:
        """Set each step's `advantage`, and the critic's `target`."""
        next_value = self.next_values(steps, value, self.model.value)
        advantage = compute_gae(steps, value, next_value, self.args.gamma, self.args.gae_lambda)
        steps.target = value + advantage
        steps.advantage = standardise(advantage, steps.live) if self.args.norm_adv else advantage

    def next_values(self, steps: Batch, value: Tensor, critic: Callable[[Tensor], Tensor]) -> Tensor:
        """The values of `steps.next_obs`. Most are the following step's `obs`, and have been valued already."""
        unseen = torch.ones_like(steps.done)
        unseen[:-1] = steps.done[:-1] | (steps.next_obs[:-1] != steps.obs[1:]).flatten(2).any(2)
        next_value = value.roll(-1, dims=0)
        next_value[unseen] = self.scan(lambda batch: critic(batch.obs), Batch(obs=steps.next_obs[None, unseen]))[0]
        return next_value

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        loss, parts = package("--compile").compiled(self.loss, batch) if self.args.compile else self.loss(batch)
        loss.backward()
        parts["losses/grad_norm"] = self.clip_gradients()
        self.optimizer.step()
        return {name: self.tensor(x).detach() for name, x in parts.items()}

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        policy, value = self.forward(batch)
        return compute_loss(policy, value, batch, self.args)

    def forward(self, batch: Batch) -> tuple["Policy", Tensor]:
        policy, value = self.model(batch.obs)
        return masked(policy, batch), value

    def clip_gradients(self) -> Tensor:
        """Clip each added network's gradient apart from the model's, so neither shrinks the other."""
        limit, own = self.args.max_grad_norm or math.inf, []
        for i, group in enumerate(self.optimizer.param_groups):
            if i > 0 and set(group["params"]).isdisjoint(self.model.parameters()):
                nn.utils.clip_grad_norm_(group["params"], limit)
            else:
                own += group["params"]
        return nn.utils.clip_grad_norm_(own, limit)

    def conclude(self, steps: Batch, history: list[dict[str, Tensor]]) -> Metrics:
        """Gives the update's metrics. They leave the device only now, so that no gradient step waits."""
        self.latest.steps, target = steps, steps.target[steps.live]
        if self.model.obs_normaliser:  # only now: the update had to see the observations as the acting policy did
            self.model.obs_normaliser.update(steps.obs[steps.live])
        names = {name: None for parts in history for name in parts}
        metrics = {name: torch.stack([x[name] for x in history if name in x]).float().mean().item() for name in names}
        require(math.isfinite(sum(metrics.values())), f"NaN or infinite loss or gradient at step {self.global_step}.")
        spread, error = (x.var(correction=0).item() for x in (target, target - steps.old_value[steps.live]))
        metrics |= {"losses/explained_variance": 1 - error / spread} if spread > 0 else {}
        if isinstance(log_std := getattr(self.model.head, "log_std", None), Tensor):
            metrics["charts/policy_std"] = log_std.exp().mean().item()
        return metrics | {"charts/learning_rate": self.learning_rate}

    @torch.no_grad()
    def predict_batch(self, obs: Rows, deterministic: bool = True, masks: Extra = None, first: object = False) -> Rows:
        """The most likely actions, or samples, without learning. `first` marks the starts of episodes."""
        require(masks is not None or not self.uses_masks, "This agent learnt with action masks. Give it the `mask`.")
        step = self.new_step(obs, masks)
        step.first &= as_tensor(first).to(step.obs.device)
        with self.eval_mode():
            policy = self.policy(step, training=False)
        return in_kind(self.model.head.to_env(policy.mode() if deterministic else policy.sample()), obs)

    def predict(self, obs: object, deterministic: bool = True, mask: object = None, first: bool = False) -> np.ndarray:
        return cast(np.ndarray, self.predict_batch([obs], deterministic, None if mask is None else [mask], first))[0]

    def value(self, obs: object) -> float:
        """The discounted return the critic expects, in the env's reward units."""
        with self.eval_mode():
            return (self.model.value(self.tensor(self.encode([obs]))) * self.model.return_normaliser.rms()).item()

    def learn(self, module: nn.Module, lr: float | None = None) -> nn.Module:
        """Move a network of your own to the device, train it, and save it."""
        self.added.append(module.to(self.device))
        rate = self.args.learning_rate if lr is None else lr
        self.optimizer.add_param_group({"params": module.parameters(), "lr": rate})
        return module

    def groups(self) -> list[dict]:
        """The model's parameters and their rates, as any optimiser takes them."""
        trained = [p for p in self.model.parameters() if p.requires_grad]
        apart = set() if self.args.critic_learning_rate is None else set(self.model.critic.parameters())
        others = {"params": [p for p in trained if p not in apart], "lr": self.args.learning_rate}
        critic = {"params": [p for p in trained if p in apart], "lr": self.args.critic_learning_rate}
        return [others, critic] if apart else [others]

    def anneal(self, progress: float) -> None:
        """Lower the rates linearly to zero. One that anything else has set, a scheduler say, is left to it."""
        for group in self.optimizer.param_groups:
            if group["lr"] == group.get("annealed_lr", group["lr"]):
                group["lr"] = group["annealed_lr"] = group.setdefault("initial_lr", group["lr"]) * (1 - progress)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        """Other groups, such as the critic's, keep their proportion to the first."""
        initial = [group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups]
        rates = [rate, *(x * rate / initial[0] if initial[0] else x for x in initial[1:])]
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group.update(lr=float(lr), annealed_lr=None)

    def state_dict(self) -> dict:
        return {name: pack(x) for name, x in vars(self).items() if name not in self.UNSAVED}

    def load_state_dict(self, state: dict) -> None:
        for name, packed in state.items():
            setattr(self, name, unpack(packed, getattr(self, name, None), self.device))

    def eval_mode(self) -> ExitStack:
        """Turns dropout and batch statistics off, until it is left. What was off already stays so."""
        restore = ExitStack()
        for module in [part for x in vars(self).values() if isinstance(x, nn.Module) for part in x.modules()]:
            restore.callback(vars(module).update, training=module.training)
            vars(module).update(training=False)
        return restore

    def tensor(self, x: Rows | float) -> Tensor:
        return torch.as_tensor(x, device=self.device)

    @torch.no_grad()
    def scan(self, function: Callable[[Batch], Tensor], steps: Batch) -> Tensor:
        """Apply a function from B samples to (..., B) to a whole rollout, in pieces, and give (..., T, N)."""
        samples, size = steps.map(lambda x: x.flatten(0, 1)), 4096 if isinstance(self.encode, Encoder) else 256
        outputs = [function(samples[i : i + size]) for i in range(0, len(samples.obs), size)]
        return torch.cat(outputs, -1).unflatten(-1, steps.obs.shape[:2])

# ---- Networks ----
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}

class ActorCritic(nn.Module):
    """observation -> normaliser -> trunk -> (actor -> head -> policy, critic -> value)"""

    def __init__(self, observation_space: Space, action_space: Space, args: Args, head: "Head | None" = None):
        super().__init__()
        encoder = make_encoder(observation_space, args)
        self.obs_normaliser = Normaliser(encoder.shape, encoder.dtype == torch.double) if encoder.standardised else None
        self.return_normaliser = Normaliser(())
        self.head = head or make_head(action_space, args)
        cnn: list = [] if isinstance(encoder, Encoder) else [encoder.cnn(self.obs_normaliser, layer_init)]
        shared = [cnn[0].num_features if cnn else encoder.shape[0], *args.shared_layers]
        self.trunk, self.num_features = nn.Sequential(*cnn, *mlp(shared, args.activation)), shared[-1]
        self.make_outputs(self.num_features, args)

    def make_outputs(self, inputs: int, args: Args) -> None:
        actor, critic = [inputs, *args.actor_layers], [inputs, *args.critic_layers]
        actor_output = layer_init(nn.Linear(actor[-1], self.head.num_inputs), gain=0.01)  # so all states start alike
        self.actor = nn.Sequential(*mlp(actor, args.activation), actor_output)
        critic_hidden = mlp(critic, args.activation, args.critic_norm, args.norm_activation)
        self.critic = nn.Sequential(*critic_hidden, layer_init(nn.Linear(critic[-1], 1), gain=1))

    def features(self, obs: Tensor) -> Tensor:
        if obs.ndim == 2 and self.obs_normaliser:  # a lone image is left for its CNN to scale
            obs = self.obs_normaliser(obs)
        return self.trunk(obs) if self.trunk else obs

    def policy(self, obs: Tensor) -> "Policy":
        return self.head(self.actor(self.features(obs)))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.features(obs)).flatten()  # (B,)

    def forward(self, obs: Tensor) -> tuple["Policy", Tensor]:
        features = self.features(obs)
        return self.head(self.actor(features)), self.critic(features).flatten()

def mlp(widths: list[int], activation: str, norm: bool = False, after_norm: str = "relu") -> list[nn.Module]:
    """Hidden layers from widths[0] inputs to widths[-1] features."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers.append(layer_init(nn.Linear(inputs, outputs)))
        layers += [nn.LayerNorm(outputs), ACTIVATIONS[after_norm]()] if norm else [ACTIVATIONS[activation]()]
    return layers

def layer_init(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer

class Normaliser(nn.Module):
    """Standardises by the mean and std of all that `update` has seen. Both are saved with the weights."""

    def __init__(self, shape: tuple[int, ...], double: bool = False) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64 if double else torch.float32))
        self.std: Tensor = nn.Buffer(torch.ones_like(self.mean))
        self.count: Tensor = nn.Buffer(torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        std = self.std.masked_fill(self.std.logical_not(), 0.1)  # for an input that has never varied
        return (x - self.mean).div_(std).clamp_(-10, 10).float()

    def update(self, x: Tensor) -> None:
        x = self.limit(x.to(self.mean.dtype), self.mean, self.std)
        share, mean = len(x) / int(self.count.add_(len(x))), x.mean(0)
        shift = mean - self.mean
        earlier_variance = self.std.square().addcmul(shift, shift, value=share)
        std = earlier_variance.lerp(x.sub_(mean).square_().mean(0), share).sqrt()
        self.mean.add_(shift, alpha=share)
        self.std.copy_(std * (std > 10 * torch.finfo(x.dtype).eps * self.mean.abs()))  # less is only rounding

    def limit(self, x: Tensor, centre: Tensor | float, size: Tensor) -> Tensor:
        """To within 100 sizes, once there is a size. Otherwise one freak value would set the scale for good."""
        reach = torch.where((self.count > 0) & (size > 1e-12), 100 * size, math.inf)
        return x.clamp(centre - reach, centre + reach)

    def rms(self) -> Tensor:
        """The root mean square: unlike the std, it gives a size to what never varies."""
        return torch.hypot(self.mean, self.std).clamp(min=1e-12)

@dataclass
class Categorical:
    """Independent choices. torch.distributions is too slow for the step loop."""

    logits: Tensor  # (B, A, K)

    @property
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    def sample(self) -> Tensor:
        exponential = torch.empty_like(self.logits).uniform_(1e-20, 1).log_().neg_()
        return (self.logits - exponential.log_()).argmax(-1)  # Gumbel-max: each wins with its softmax probability

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.reshape(*self.logits.shape[:-1], 1)).flatten(1).sum(1)

    def entropy(self) -> Tensor:
        log_probs = self.logits.log_softmax(-1).clamp(min=-1e9)  # with -inf it would be NaN
        return -(log_probs.exp() * log_probs).flatten(1).sum(1)

    def only(self, allowed: Tensor) -> "Categorical":
        return Categorical(self.logits.where(allowed, -1e9))

class CategoricalHead(nn.Module):
    """Makes the actor's output the logits of one choice."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.start, self.num_inputs, self.options = int(space.start), int(space.n), torch.ones(1, int(space.n)) > 0

    def forward(self, output: Tensor) -> Categorical:
        return Categorical(output.unsqueeze(1))

    def to_env(self, action: Tensor) -> Tensor:
        return action[:, 0] + self.start

@dataclass
class Gaussian:
    """Independent normal distributions. torch.distributions is too slow for the step loop."""

    mean: Tensor  # (B, A)
    log_std: Tensor  # (A,), or any shape that broadcasts with the mean

    def sample(self) -> Tensor:
        mean, std = torch.broadcast_tensors(self.mean, self.log_std.exp())
        return torch.addcmul(mean, std, torch.randn_like(mean))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return (-0.5 * z.square() - (self.log_std + 0.5 * math.log(2 * math.pi))).sum(-1)

    def entropy(self) -> Tensor:
        return torch.broadcast_tensors(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean)[0].sum(-1)

class GaussianHead(nn.Module):
    """Makes the actor's output the mean of a Gaussian, and maps actions from [-1, 1] onto the env's bounds."""

    def __init__(self, space: spaces.Box, args: Args) -> None:
        super().__init__()
        self.shape, self.dtype, self.num_inputs = space.shape, getattr(torch, str(space.dtype)), math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.num_inputs,), float(args.init_log_std)))
        # Where a bound is missing, or is so large that it stands for none, the policy's units are the env's.
        low, high = space.low.astype(float), space.high.astype(float)
        has_low, has_high = low > -args.action_limit, high < args.action_limit
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        scales = torch.tensor(np.array([(high + low) / 2, (high - low) / 2, space.low, space.high]))
        self.scales = nn.Buffer(scales.float() if "mps" in str(args.device) else scales, persistent=False)

    def forward(self, output: Tensor) -> Gaussian:
        return Gaussian(output, self.log_std)

    def to_env(self, action: Tensor) -> Tensor:
        centre, radius, low, high = self.scales.unbind()
        action = centre + radius * action.reshape(-1, *self.shape)
        return (action if self.dtype.is_floating_point else action.round()).clamp(low, high).to(self.dtype)

Policy = Categorical | Gaussian
Head = CategoricalHead | GaussianHead

def make_head(space: Space, args: Args) -> Head:
    if isinstance(space, spaces.Discrete):
        return CategoricalHead(space)
    if isinstance(space, spaces.Box):
        return GaussianHead(space, args)
    fix = "examples/ppo_mixed_actions.py" if isinstance(space, spaces.Dict | spaces.Tuple) else "ppo_discrete.py"
    raise UserError(f"This script does not take {type(space).__name__} actions. Use {fix}.")

def read_masks(masks: Rows, options: Tensor) -> Tensor:
    """(N, A, K), from each env's mask, which lists the options of all choices in turn."""
    if not isinstance(masks, Tensor):
        masks = [np.hstack(mask) if np.ndim(mask[0]) else mask for mask in masks]
        is_right = all(len(mask) == options.sum() and set(mask) <= {0, 1} for mask in masks)
        require(is_right, f"An action mask must have {options.sum()} entries: booleans, or 0 and 1.")
    allowed = options.expand(len(masks), -1, -1).masked_scatter(options, as_tensor(masks).bool())
    require(not allowed.is_cpu or allowed.any(-1).all(), "An action mask allows no action. End the episode there.")
    return allowed

def masked(policy: Policy, step: Batch) -> Policy:
    return policy.only(step.allowed.to(policy.logits.device)) if hasattr(step, "allowed") else policy  # type: ignore

# ---- Environments ----
class Encoder:
    """Makes a batch of observations one (N, D) tensor, with discrete parts one-hot."""

    def __init__(self, space: Space, args: Args) -> None:
        self.space, self.standardised, self.shape = space, args.norm_obs, (spaces.flatdim(space),)
        is_fine = args.norm_obs and any(not np.can_cast(box.dtype, np.float32) for box in boxes(space))  # as 1.7e9 + 1
        self.dtype = torch.float64 if is_fine and "mps" not in str(args.device) else torch.float32

    def __call__(self, batch: Rows) -> Tensor:
        is_box = isinstance(self.space, spaces.Box)
        if not is_box and isinstance(batch, dict | tuple | Tensor):
            return package("A vector env's batch").flatten_batch(self.space, batch, self.dtype)
        x = as_tensor(batch if is_box else [spaces.flatten(self.space, obs) for obs in batch])
        require(not is_box or x.shape[1:] == self.space.shape, "Expected a batch of observations of the space's shape.")
        return x.reshape(-1, *self.shape).to(self.dtype)

def make_encoder(space: Space, args: Args) -> Encoder:
    images = [box for box in boxes(space) if is_image(box, args.obs_encoding)]
    return package("An image").ImageEncoder(Encoder(space, args), images, args) if images else Encoder(space, args)

def is_image(box: spaces.Box, encoding: str) -> bool:
    side = max((min(pair) for pair in pairwise(box.shape)), default=0)
    is_table = len(box.shape) == 2 or (side < 36 and not 0 < box.high.max() < 1e18)  # no channels, or no bound
    has_pixels = side >= 8 and (box.dtype in (np.uint8, bool) or not is_table)
    return has_pixels if encoding == "auto" else encoding != "flat" and side > 0

class Envs:
    """Steps envs in turn, and resets each as its episode ends. `obs` and `infos` are those to act on next."""

    call, get_attr, set_attr = SyncVectorEnv.call, SyncVectorEnv.get_attr, SyncVectorEnv.set_attr

    def __init__(self, envs: list[gym.Env], args: Args, must_end: bool = False) -> None:
        self.envs, self.num_envs, self.args, self.ended = [], len(envs), args, list[dict]()
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        for env in envs:
            if args.max_episode_steps or (must_end and not getattr(env.spec, "max_episode_steps", None)):
                env = wrappers.TimeLimit(env, args.max_episode_steps or 10_000)
            if plainpg or re.search("<(Normalize|Monitor)", str(env)):
                env = package("This wrapper").Recorder(env, args)  # it also checks the env, and can replay it
            self.envs.append(env if env.has_wrapper_attr("episode_lengths") else wrappers.RecordEpisodeStatistics(env))

    def reset(self, seeds: list[int], global_step: int = 0) -> None:
        starts = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=True)]
        self.obs, self.infos = map(list, zip(*starts, strict=True))
        self.starting, self.global_step = [True] * self.num_envs, global_step

    def masks(self) -> Extra:
        if not self.args.action_masks or isinstance(self.action_space, spaces.Box):
            return None
        for source in (self.infos, self.obs):
            if isinstance(source[0], dict) and "action_mask" in source[0]:
                return [entry.get("action_mask", [None]) for entry in source]
        return self.call("action_masks") if self.envs[0].has_wrapper_attr("action_masks") else None  # type: ignore

    def step(self, actions: Rows) -> tuple:
        self.global_step += self.num_envs
        outcomes = [self.step_one(i, action) for i, action in enumerate(actions)]
        reward, next_obs, terminated, truncated, infos = map(list, zip(*outcomes, strict=True))
        return reward, next_obs, terminated, truncated, True, infos  # as `Agent.observe` takes them

    def step_one(self, i: int, action: object) -> tuple:
        env = self.envs[i]
        obs, reward, terminated, truncated, info = env.step(action)
        self.obs[i], self.infos[i], self.starting[i] = obs, info, terminated or truncated
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), dict(info)  # the reset may write over them
            total, length = env.get_wrapper_attr("episode_returns"), env.get_wrapper_attr("episode_lengths")
            self.obs[i], self.infos[i] = env.reset()
            if env.get_wrapper_attr("episode_lengths") < length:  # if not, only a life was lost, and the game goes on
                self.ended.append({"step": self.global_step, "return": float(total), "length": length, "info": info})
        return reward, obs, terminated, truncated, info

    def close(self) -> None:
        self.call("close")  # type: ignore

def new_env(env_fn: Function, args: Args, training: bool) -> gym.Env:
    if plainpg:
        return cast(gym.Env, plainpg.call_and_wrap(env_fn, make_env, args, training))  # with --env-wrappers
    return cast(gym.Env, env_fn() if env_fn else make_env(args, training))  # or a batch of them

def make_envs(env_fn: Function, args: Args) -> Envs:
    make = partial(new_env, env_fn, args, training=True)
    if hasattr(first := make(), "num_envs"):
        return package("A vector env").batched(first, args)
    if args.async_envs:
        return package("--async-envs").Workers(Envs, first, make, args)  # each steps an Envs of this file
    if env_fn and not plainpg and args.env_id == Args.env_id:  # do not file the run under an env that it never saw
        args.env_id = getattr(first.spec, "id", type(first.unwrapped).__name__)
    return Envs([first, *(make() for _ in range(args.num_envs - 1))], args)

def evaluate(agent: Agent, env: gym.Env, episodes: int, seed: int, deterministic: bool = True) -> list[float]:
    """The returns of some episodes. It has its own random numbers, so it never changes training."""
    args, is_batched = agent.args, hasattr(env, "num_envs")
    with own_streams(int(seed), agent.device):
        envs = package("A vector env").batched(env, args, episodes) if is_batched else Envs([env], args, must_end=True)
        fits = (envs.observation_space, envs.action_space) == (agent.observation_space, agent.action_space)
        require(fits, "The env's spaces or their bounds are not those that the policy was made for. Use its own env.")
        envs.reset([int(seed)])
        while len(envs.ended) < episodes:
            envs.step(agent.predict_batch(envs.obs, deterministic, envs.masks(), envs.starting))
    agent.latest.episodes = envs.ended
    return [episode["return"] for episode in envs.ended]

# ---- Logs and checkpoints ----
SCRIPT = {"script": Path(__file__).name, "script_hash": sha256(Path(__file__).read_bytes()).hexdigest()}
FREE = "resume run_dir cuda device compile async_envs num_workers track".split()  # a resumed run may change these
NEED_PACKAGE = "init_from evaluate render capture_video compile log_info env_wrappers eval_envs".split()
SPACES = {"Box": ["low", "high", "dtype"], "Discrete": ["n", "start", "dtype"], "MultiBinary": ["n"]}  # what makes each
SPACES |= {"MultiDiscrete": ["nvec", "start", "dtype"], "Dict": ["spaces"], "Tuple": ["spaces"]}

class Run:
    """A run's directory. After each update it logs, evaluates and saves, if that is due."""

    def __init__(self, agent: Agent, functions: dict, saved: dict, cleanup: ExitStack) -> None:
        self.agent, self.args, self.functions, self.last_step = agent, agent.args, functions, agent.global_step
        args, step = agent.args, agent.global_step
        origin = SCRIPT | {name: str(x).split(" at 0x")[0] for name, x in functions.items() if x}
        self.config = saved.get("config", origin | {"format_version": 3, "run_id": os.urandom(4).hex()}) | asdict(args)
        name = re.sub(r"[^\w.-]", "-", "{env_id}__{exp_name}__{seed}__{run_id}".format(**self.config))
        self.dir = agent.run_dir = Path(args.resume or args.run_dir or f"runs/{name}")
        found = [path.name for path in self.dir.glob("*") if path.suffix in (".pt", ".json", ".jsonl")]
        require(args.resume or not found, f"{self.dir} already holds {found}. Give --resume, or another --run-dir.")
        blank = {"seconds": 0.0, "episodes": 0, "rows": 0, "recent": [], "unlogged": [], "summary": {"warnings": []}}
        self.progress = SimpleNamespace(**saved.get("progress", blank))  # so a resumed run logs as an unbroken one
        if step >= args.total_steps:
            return print(f"{self.dir} is already finished. To extend it, give a larger --total-timesteps.")

        agent.envs.reset([derive_seed(args.seed, f"env {i} {step or ''}".strip()) for i in range(args.num_envs)], step)
        self.extras = plainpg.extras(self, saved, cleanup, new_env, evaluate) if plainpg else []  # type: ignore
        if saved and not (plainpg and plainpg.restore_surroundings(self, saved)):  # type: ignore
            agent.starting = torch.ones(args.num_envs, dtype=torch.bool)
            self.progress.summary["warnings"].append(f"The resume at step {step} is not exact: it has fresh episodes.")
        self.wandb = self.track(name, cleanup) if args.track else None

        self.dir.mkdir(parents=True, exist_ok=True)
        if "summary.json" in found:  # an extension keeps the policy and the results of the shorter run
            self.write(f"checkpoint-{step}.pt", (self.dir / "checkpoint.pt").read_bytes())
            (self.dir / "summary.json").replace(self.dir / f"summary-{step}.json")
        self.save("checkpoint.pt")
        self.write("config.json", json.dumps(self.config, indent=2, default=str).encode())
        rows = (self.dir / "metrics.jsonl").read_bytes().splitlines() if "metrics.jsonl" in found else []
        self.write("metrics.jsonl", b"".join(row + b"\n" for row in rows[: self.progress.rows]))  # to the checkpoint
        self.board = cleanup.enter_context(SummaryWriter(self.dir, purge_step=step + 1))
        self.bar = cleanup.enter_context(tqdm(total=args.total_steps, initial=step, disable=None if plainpg else False))
        self.began = time.perf_counter() - self.progress.seconds
        for extra in self.extras:
            extra.start()

    def record(self, metrics: Metrics) -> None:
        args, progress, episodes = self.args, self.progress, self.agent.envs.ended
        returns, self.agent.envs.ended = [episode["return"] for episode in episodes], []
        progress.episodes += len(returns)
        progress.recent, progress.unlogged = (progress.recent + returns)[-100:], progress.unlogged + returns
        means = {"charts/episodic_return": progress.unlogged, "charts/episodic_return_100": progress.recent}
        metrics = {key: np.mean(x) for key, x in means.items() if x} | {"charts/episodes": progress.episodes} | metrics
        if evaluating := args.eval_episodes and self.due(args.eval_every):
            metrics |= self.evaluate()
        news, names = [extra.record(metrics, episodes) for extra in self.extras], set(metrics)
        if self.functions["on_iteration"]:
            self.functions["on_iteration"](self.agent, metrics)
        progress.seconds = time.perf_counter() - self.began
        row = self.log(metrics) if evaluating or any(news) or set(metrics) - names or self.due(args.log_every) else {}
        if self.due(args.checkpoint_every):
            self.save("checkpoint.pt")
        if row and self.wandb:
            self.wandb.log(row, self.agent.global_step)
        for extra in self.extras:
            extra.report(row)
        self.bar.update(self.agent.global_step - self.last_step)
        self.last_step, self.agent.latest.steps = self.agent.global_step, None  # the next rollout needs the memory

    def due(self, every: int) -> bool:
        step = self.agent.global_step
        return step >= self.args.total_steps or (every > 0 and step // every > self.last_step // every)

    def evaluate(self) -> Metrics:
        args, began, seed, metrics = self.args, time.perf_counter(), derive_seed(self.args.seed, "evaluation"), {}
        env_fn = self.functions["eval_env_fn"] or self.functions["env_fn"]
        at_end = {"eval/return_sampled": False} if self.due(0) else {}  # the most likely action alone can get stuck
        for name, deterministic in (at_end | {"eval/return": args.eval_deterministic}).items():
            with own_streams(seed, self.agent.device), closing(new_env(env_fn, args, training=False)) as env:
                metrics[name] = float(np.mean(evaluate(self.agent, env, args.eval_episodes, seed, deterministic)))
        self.began += time.perf_counter() - began  # off the training clock
        return metrics

    def log(self, metrics: Metrics) -> Metrics:
        progress, step = self.progress, self.agent.global_step
        row = {"global_step": step, "charts/SPS": step / progress.seconds, "charts/train_seconds": progress.seconds}
        row |= {name: float(x) for name, x in metrics.items()}
        with (self.dir / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        for name in row.keys() - {"global_step"}:
            self.board.add_scalar(name, row[name], step)
        returns = {"train_return": row.get("charts/episodic_return_100"), "eval_return": row.get("eval/return")}
        progress.summary |= returns | {"eval_return_sampled": row.get("eval/return_sampled"), "global_step": step}
        progress.summary["train_seconds"], progress.rows, progress.unlogged = progress.seconds, progress.rows + 1, []
        self.bar.set_postfix(returns, refresh=False)
        return row

    def save(self, name: str) -> None:
        saved = {"format_version": 3, "algorithm": ALGORITHM, "config": self.config, "progress": vars(self.progress)}
        saved["spaces"] = self.agent.observation_space, self.agent.action_space
        saved |= {"global_step": self.agent.global_step, "extras": {x.name: x.state_dict() for x in self.extras}}
        if self.args.save_model:
            self.write(name, cast(dict, pack(saved)) | {"agent": self.agent.state_dict()})

    def finish(self) -> None:
        if not (self.dir / "summary.json").exists():
            self.write("summary.json", json.dumps(self.progress.summary, indent=2).encode())

    def write(self, name: str, content: bytes | dict) -> None:
        with open(draft := self.dir / f"{name}.tmp", "wb") as file:
            file.write(content) if isinstance(content, bytes) else torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.dir / name)  # at once, so a kill leaves the earlier file whole

    def track(self, name: str, cleanup: ExitStack) -> "plainpg.Tracker":
        args, setting = self.args, {key: x for key, x in self.config.items() if key not in (*FREE, "seed", "run_id")}
        group = args.wandb_group or f"{args.env_id} {args.exp_name} {sha256(str(setting).encode()).hexdigest()[:8]}"
        place = {"entity": args.wandb_entity, "project": args.wandb_project_name, "id": self.config["run_id"]}
        start = partial(plainpg.Tracker, self) if plainpg else __import__("wandb").init  # type: ignore
        return cleanup.enter_context(start(**place, group=group, name=name, config=self.config, resume="allow"))

def settle_args(given: Args, functions: dict) -> tuple[Args, dict]:
    """A copy of the arguments, with a resumed run's for those that were not given; and the checkpoint to start from."""
    args, saved = copy.deepcopy(given), read_checkpoint(origin) if (origin := given.resume or given.init_from) else {}
    for name, default in asdict(type(args)()).items():
        before, now, flag = saved.get("config", {}).get(name, default), getattr(args, name), name.replace("_", "-")
        if args.resume and now == default and name not in given.typed:
            setattr(args, name, before)
        elif args.resume and now != before and name not in FREE and "<secret>" not in str(before):
            require(name == "total_timesteps" and now > before, f"--{flag} contradicts the saved run's {before}.")
            saved["config"].setdefault("extended_from", []).append(before)
        if name in NEED_PACKAGE and getattr(args, name):
            package(f"--{flag}")
    if plainpg or re.search("(?i)(token|secret|password|api.?key)", str(args.env_kwargs)):
        package("Keeping a secret out of the logs").complete_args(args, given, functions, saved)
    return args, saved

def make_agent(args: Args, functions: dict, saved: dict, envs: Envs | None = None) -> Agent:
    """A new agent for the envs, or the saved one."""
    missing = [name for name in functions if name in saved.get("config", ()) and not functions[name]]
    require(not missing, f"This run was given {missing}. Use its own program, or pass the same again from Python.")
    torch.set_num_threads(int(os.getenv("OMP_NUM_THREADS", 1)))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    given: tuple[Space, Space] = (envs.observation_space, envs.action_space) if envs else saved["spaces"]
    model = functions["model_fn"](*given, args) if functions["model_fn"] else None
    agent = (functions["agent_fn"] or Agent)(*given, args, model)
    agent.envs, agent.run_dir = cast(Envs, envs), saved.get("dir", Path())
    if saved:
        agent.load_state_dict(plainpg.state_for(agent, saved) if plainpg else saved["agent"])  # type: ignore
        if plainpg or all(saved["config"][key] != ours for key, ours in SCRIPT.items()):
            package("Opening another script's run").check_fit(agent, saved, SCRIPT)  # by its outputs on saved inputs
    return agent

def read_checkpoint(run: str | Path) -> dict:
    path = Path(run, "checkpoint.pt") if Path(run).is_dir() else Path(run)
    saved = plainpg.read_and_migrate(path) if plainpg else torch.load(path, "cpu", weights_only=True)
    require(saved.get("format_version") == 3, f"{path} has an earlier format, which needs the plainpg package.")
    require(saved["algorithm"] == ALGORITHM, f"{run} was written by {saved['algorithm']}.py. Open it with that.")
    return saved | {"dir": path.parent, "spaces": unpack(saved["spaces"]), "extras": unpack(saved["extras"])}

def load(run_dir: str | Path, model_fn: Function = None, device: str = "cpu", agent_fn: Function = None) -> Agent:
    saved, args = read_checkpoint(run_dir), Args()
    vars(args).update(saved["config"], device=device, compile=False)
    with own_streams(args.seed, torch.device(device)):
        return make_agent(args, {"model_fn": model_fn, "agent_fn": agent_fn}, saved)

def pack(x: object) -> object:
    """As tensors and plain data, which load without running any code."""
    if hasattr(x, "state_dict"):
        return {"<state>": pack(x.state_dict())}
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf":
        return {"<array>": torch.tensor(x.copy())} if isinstance(x, np.ndarray) else x.item()
    if isinstance(x, Space):
        kind = next(kind for kind in SPACES if isinstance(x, getattr(spaces, kind)))
        return {"<space>": kind, **{name: pack((vars(x) | {"dtype": str(x.dtype)})[name]) for name in SPACES[kind]}}
    if isinstance(x, dict) and not hasattr(x, "__missing__"):
        return {pack(key): pack(value) for key, value in x.items()}
    if isinstance(x, list | tuple) and type(x) in (list, tuple):
        return type(x)(map(pack, x))
    if isinstance(x, Tensor) or type(x) in (bool, int, float, str, bytes, type(None)):
        return x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x
    return plainpg.pack_other(x, pack) if plainpg else {"<other>": None}

def unpack(saved: object, current: object = None, device: str | torch.device = "cpu") -> object:
    """Undo `pack`. A module or a parameter is filled in place, because an optimiser refers to it."""
    match saved:
        case {"<state>": state}:
            cast(nn.Module, current).load_state_dict(cast(dict, unpack(state)))  # or an optimiser, say
            return current
        case {"<array>": array}:
            return array.numpy().copy()
        case {"<space>": kind, **given}:
            return getattr(spaces, kind)(**cast(dict, unpack(given)) | ({"sort_keys": False} if kind == "Dict" else {}))
        case {"<other>": _}:
            return plainpg.unpack_other(saved, current, partial(unpack, device=device), Batch) if plainpg else current
        case Tensor() if isinstance(current, Tensor) and current.requires_grad:
            current.data.copy_(saved)
            return current
        case dict():
            return {key: unpack(x, cast(dict, current or {}).get(key), device) for key, x in saved.items()}
        case list() | tuple():
            return type(saved)(unpack(*x, device) for x in zip_longest(saved, cast(list, current or [])[: len(saved)]))
    return saved.to(getattr(current, "device", device), copy=True) if isinstance(saved, Tensor) else saved

# ---- Helpers ----
def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)

def package(feature: str) -> ModuleType:
    require(plainpg, f"{feature} needs the plainpg package: `pip install .` in its repository.")
    return plainpg

def as_tensor(x: object) -> Tensor:
    """Always a copy, because envs may write each step into the same buffers."""
    return x.detach().clone() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))

def in_kind(actions: Tensor, obs: Rows) -> Rows:
    while isinstance(obs, dict):
        obs = next(iter(obs.values()))
    return actions.to(obs.device) if isinstance(obs, Tensor) else actions.numpy(force=True)

def stack(steps: list[Batch]) -> Batch:
    return Batch(**{name: torch.stack([torch.as_tensor(vars(x)[name]) for x in steps]) for name in vars(steps[0])})

def standardise(x: Tensor, live: Tensor) -> Tensor:
    return (x - x[live].mean()) / (x[live].std(correction=0) + 1e-8)

def read_info(infos: Extra, *keys: str) -> Tensor:
    """Each env's info[key][key]..., or NaN if there is none."""
    if isinstance(infos, dict):
        return package("A vector env's infos").read_batched_info(infos, keys)
    for key in keys:
        infos = [info.get(key) if isinstance(info, dict) else None for info in infos or ()]
    return torch.tensor(np.array(infos, np.float32))

def boxes(space: Space) -> list[spaces.Box]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [box for part in (space.values() if isinstance(space, spaces.Dict) else space) for box in boxes(part)]
    return [space] if isinstance(space, spaces.Box) else []

def derive_seed(seed: int, purpose: str) -> int:
    """An independent seed for each purpose. With seed + i, runs 1 and 2 would share most of their envs."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode())).generate_state(1)[0])

def own_streams(seed: int, device: torch.device) -> ExitStack:
    """Seeds Python, NumPy and torch. When it is left, they go on from where they were."""
    restore = ExitStack()
    restore.callback(random.setstate, random.getstate())
    restore.callback(np.random.set_state, np.random.get_state())
    restore.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)  # a CPU run touches no GPU
    return restore

def main(argv: list | None = None, args_type: type = Args, train: Callable = train, **functions: Callable) -> None:
    words, types = sys.argv[1:] if argv is None else argv, ConstructorRegistry()  # a count may be 1e5, a dict JSON
    count = PrimitiveConstructorSpec(1, "INT", lambda x: int(f"{float(x[0]):.17g}"), np.isscalar, lambda x: [str(x)])
    table = PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), lambda x: True, lambda x: [str(x)])
    types.primitive_rule(lambda field: {int: count, dict: table}.get(getattr(field.type, "__origin__", field.type)))
    try:
        args: Args = tyro.cli(args_type, args=plainpg.respell(words, args_type) if plainpg else words, registry=types)
        args.typed = [re.sub("^--(no[-_])?|=.*", "", word).replace("-", "_") for word in words if word[:2] == "--"]
        if args.evaluate and plainpg:
            return plainpg.evaluate_saved(args, functions, read_checkpoint, make_agent, new_env, evaluate)
        train(args, **functions)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None

if __name__ == "__main__":
    main()
