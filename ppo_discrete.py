# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4,<2", "numpy>=2", "tensorboard>=2.21", "torch>=2.11", "tqdm>=4.66", "tyro>=1", "wandb>=0.22",
# ]
# ///
"""Proximal Policy Optimization (PPO) for Discrete, MultiDiscrete and MultiBinary actions.

PPO takes many gradient steps on each rollout. After the first one the data comes from an older policy, so the
loss weights each action by a probability ratio, and clips that ratio to keep the new policy near the old one.
Schulman et al. (2017), https://arxiv.org/abs/1707.06347

    python ppo_discrete.py --env-id CartPole-v1

Shapes: T steps in a rollout, N envs, B samples in a batch, A choices in an action, K options in a choice.
"""

import copy
import json
import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import Space, spaces
from numpy import ndarray as Array
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

ALGORITHM = "ppo_discrete"  # marks its checkpoints

# ---- Arguments ----


@dataclass
class Args:
    # Algorithm
    total_timesteps: int = 500_000  # env steps to train for, summed over the envs
    learning_rate: float = 1e-3  # Adam's step size
    critic_learning_rate: float | None = None  # the critic's, if it should differ
    anneal_lr: bool = True  # lower the step sizes linearly to zero
    num_envs: int = 16  # envs stepped side by side
    num_steps: int = 128  # steps of each env in a rollout
    gamma: float = 0.995  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    num_minibatches: int = 8  # gradient steps in an epoch
    update_epochs: int = 10  # passes over each rollout
    recompute_advantages: bool = True  # with the newer critic, before each epoch
    clip_coef: float = 0.2  # how far the probability ratio may move from 1 and still gain
    clip_vloss: bool = False  # likewise limit how far the value moves
    target_kl: float | None = None  # skip the remaining epochs once the policy has moved this far
    norm_adv: bool = True  # standardise advantages across the batch
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float | None = 0.5  # scale the gradient down to this norm

    # Networks
    actor_layers: tuple[int, ...] = (64, 64)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (64, 64)  # widths of the critic's hidden layers
    shared_layers: tuple[int, ...] = ()  # widths of hidden layers that feed both
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    critic_norm: bool = True  # apply LayerNorm in the critic's hidden layers
    norm_activation: Literal["tanh", "relu"] = "relu"  # follows each LayerNorm

    # Environment
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports your module first
    env_kwargs: dict = field(default_factory=dict)  # for gym.make, as JSON
    env_wrappers: tuple[str, ...] = ()  # each like 'module:Name(size=4)', innermost first
    max_episode_steps: int | None = None  # a time limit to replace the env's own
    native_envs: bool = False  # use the env's own vector implementation
    async_envs: bool = False  # step the envs in other processes
    num_workers: int | None = None  # how many; by default one for each env
    obs_encoding: Literal["auto", "flat", "image", "legacy"] = "auto"  # legacy is format 1's guess
    norm_obs: bool = True  # standardise observations, other than large images
    norm_reward: bool = True  # scale returns to a size of 1; logs keep the env's units
    action_masks: bool = False  # take only the actions that the env's mask allows

    # Run
    exp_name: str = Path(__file__).stem  # names the run
    seed: int = 1  # every random stream derives from it
    torch_deterministic: bool = True  # use cuDNN's repeatable kernels
    cuda: bool = False  # use the GPU, if any; small networks are faster on the CPU
    device: str | None = None  # use exactly this device, such as cuda:1
    compile: bool = False  # compile the gradient step; needs a C++ compiler
    run_dir: str | None = None  # by default a new folder in runs/
    save_model: bool = True  # write checkpoints
    checkpoint_every: int = 100_000  # env steps between checkpoints; 0: at the end
    log_every: int = 5_000  # env steps between rows of metrics; 0: at the end
    eval_every: int = 100_000  # env steps between evaluations; 0: at the end
    eval_episodes: int = 10  # episodes in an evaluation
    eval_deterministic: bool = True  # evaluate the most likely actions, not samples
    capture_video: bool = False  # film an episode at each evaluation
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = field(default_factory=lambda: os.getenv("WANDB_PROJECT", "plainpg"))  # its project
    wandb_entity: str | None = None  # the W&B user or team
    wandb_group: str | None = None  # by default one for each setting
    log_info: tuple[str, ...] = ()  # info keys to sum over each episode

    # Saved runs
    resume: str | None = None  # continue this run; --total-timesteps extends it
    init_from: str | None = None  # start from this run's weights
    evaluate: str | None = None  # score this run, or its best.pt
    render: bool = False  # with --evaluate, show the episodes

    def __post_init__(self) -> None:
        check_args(self)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def total_steps(self) -> int:
        """The budget, rounded down to whole batches."""
        return int(self.total_timesteps // self.batch_size * self.batch_size)


def make_env(args: Args) -> gym.Env | gym.vector.VectorEnv:
    """Wrappers of your own go here."""
    if args.native_envs:
        return gym.make_vec(args.env_id, args.num_envs, "vector_entry_point", **args.env_kwargs)
    return gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs)


# ---- The algorithm ----

Rows = Sequence | Array | dict  # an entry for each env, in a list or a vector env's batch
Flags = Rows | bool
Extra = Rows | None


def train(
    args: Args,
    env_fn: Callable | None = None,
    model_fn: Callable[..., "ActorCritic"] | None = None,
    on_iteration: Callable[["Agent", dict[str, float]], object] | None = None,
    agent_fn: Callable[..., "Agent"] | None = None,
    eval_env_fn: Callable | None = None,
) -> "Agent":
    """Train an agent. The functions replace the env, the networks or the agent."""
    with Run(args, on_iteration, env_fn=env_fn, model_fn=model_fn, agent_fn=agent_fn, eval_env_fn=eval_env_fn) as run:
        agent, args = run.agent, run.args  # a resumed run brings its own
        while agent.global_step < args.total_steps:
            if args.anneal_lr:
                agent.anneal(agent.global_step / args.total_steps)
            collect(agent, run.envs)
            metrics = agent.update()
            run.record(metrics)  # logs, evaluates and saves, when due
    return agent


def collect(agent: "Agent", envs: "Envs") -> None:
    """Play one rollout. T is `num_steps`, or more if envs spend steps on resets."""
    goal = (agent.global_step // agent.args.batch_size + 1) * agent.args.batch_size
    while agent.global_step < goal:
        actions = agent.act(envs.obs, envs.masks())
        reward, next_obs, terminated, truncated, live, infos = envs.step(actions)
        agent.observe(reward, next_obs, terminated, truncated, live, infos)


class Batch(SimpleNamespace):
    """Named arrays that share their first axes: a `step` is (N, ...), `steps` are (T, N, ...), a `batch` (B, ...)."""

    __slots__ = ("_sent",)  # for Agent.samples

    def __getitem__(self, index: object) -> "Batch":
        return Batch(**{name: x[index] for name, x in vars(self).items()})


def compute_gae(steps: Batch, value: Array, next_value: Array, gamma: float, lam: float) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016), (T, N).

    Only termination makes the future worthless, so a time limit still bootstraps from the last observation.
    Either ending cuts the trace, because the step after it belongs to another episode.
    """
    advantage = steps.reward + gamma * next_value * ~steps.terminated - value  # the TD errors, to begin with
    decay = gamma * lam * ~steps.done
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def compute_loss(policy: "Policy", value: Tensor, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and its parts for the logs."""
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
    if args.ent_coef:
        loss = loss - args.ent_coef * entropy

    parts = {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}
    with torch.no_grad():  # how far the policy has moved: two estimates of KL(old, new), and the share clipped
        parts["losses/approx_kl"] = (ratio - 1 - log_ratio).mean()
        parts["losses/old_approx_kl"] = -log_ratio.mean()
        parts["losses/clipfrac"] = (ratio != clipped_ratio).float().mean()
    return loss, parts


class Agent:
    """Call `act` and `observe` in turn, and `update` now and then. Whatever you set on it is saved with it."""

    rollout: list[Batch]  # the steps since the last update
    awaiting: Batch | None  # what `act` did, until `observe` learns the outcome
    starting: Array  # which envs' next observation begins an episode
    running_return: Array  # of each env's episode so far, discounted
    global_step: int
    UNSAVED = ("observation_space", "action_space", "args", "device", "encode", "run_dir", "rollout", "awaiting")

    def update(self) -> dict[str, float]:
        """Learn from the steps since the last update."""
        if not any(step.live.any() for step in self.rollout):
            return {}
        steps, self.rollout = stack(self.rollout), []
        steps.reward = self.rewards(steps)
        steps.old_log_prob, steps.old_value = self.scan(self.assess, steps)

        history = []
        for epoch in range(self.args.update_epochs):
            if epoch == 0 or self.args.recompute_advantages:
                self.estimate(steps, steps.old_value if epoch == 0 else self.scan(self.revalue, steps))
            for batch in self.minibatches(self.samples(steps), steps):
                history.append(self.gradient_step(batch))
            if self.args.target_kl is not None and history[-1]["losses/approx_kl"] > self.args.target_kl:
                break

        if self.model.obs_normaliser:  # only now: the update had to see the observations as the acting policy did
            self.model.obs_normaliser.update(self.samples(steps).obs[np.flatnonzero(steps.live)])
        return self.report(history, steps.old_value[steps.live], steps.target[steps.live])

    def rewards(self, steps: Batch) -> Array:
        """The rewards to learn from, divided by the return's size so that one rate suits any env."""
        if self.args.norm_reward:
            returns, running = np.empty_like(steps.reward), np.resize(self.running_return, steps.reward.shape[1])
            for t, (reward, continuing) in enumerate(zip(steps.reward, ~steps.first, strict=True)):
                returns[t] = running = self.args.gamma * running * continuing + reward
            self.running_return = running
            self.model.return_normaliser.update(self.tensor(returns[steps.live].astype(np.float32)))
        return steps.reward / self.model.return_normaliser.rms().item()

    def estimate(self, steps: Batch, value: Array) -> None:
        """Set each step's `advantage`, and the critic's `target`."""
        next_value = self.next_values(steps, value, self.model.value)
        advantage = compute_gae(steps, value, next_value, self.args.gamma, self.args.gae_lambda)
        steps.target = value + advantage
        steps.advantage = standardise(advantage, steps.live) if self.args.norm_adv else advantage

    def next_values(self, steps: Batch, value: Array, critic: Callable[[Tensor], Tensor]) -> Array:
        """The values of `steps.next_obs`. Most are the following step's `obs`, and have been valued already."""
        unseen = np.ones_like(steps.done)
        unseen[:-1] = steps.done[:-1] | (steps.next_obs[:-1] != steps.obs[1:]).any(tuple(range(2, steps.obs.ndim)))
        next_value = np.roll(value, -1, axis=0)
        next_value[unseen] = self.scan(lambda batch: critic(batch.obs), Batch(obs=steps.next_obs[unseen][None]))[0]
        return next_value

    def minibatches(self, samples: Batch, steps: Batch) -> Iterator[Batch]:
        """Every live sample once, shuffled, in near-equal parts of at least two."""
        rows = self.tensor(np.flatnonzero(steps.live))
        order = rows[torch.randperm(len(rows), device=self.device)]
        for part in order.tensor_split(max(1, min(self.args.num_minibatches, len(rows) // 2))):
            yield samples[part]

    def gradient_step(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        loss, parts = self.loss(batch)
        loss.backward()
        parts["losses/grad_norm"] = self.clip_gradients()
        self.optimizer.step()
        return {name: torch.as_tensor(x, device=self.device).detach() for name, x in parts.items()}

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        policy, value = self.forward(batch)
        return compute_loss(policy, value, batch, self.args)

    def forward(self, batch: Batch) -> tuple["Policy", Tensor]:
        policy, value = self.model(batch.obs)
        return policy.only(batch.allowed) if hasattr(batch, "allowed") else policy, value

    def assess(self, batch: Batch) -> Tensor:
        """The log-probability of each action, and the value of each observation, (2, B)."""
        policy, value = self.forward(batch)
        return torch.stack([policy.log_prob(batch.action), value])

    def revalue(self, batch: Batch) -> Tensor:
        """Skips the actor, unless a subclass's `forward` may need more than `obs`."""
        return self.model.value(batch.obs) if type(self).forward is Agent.forward else self.forward(batch)[1]

    def clip_gradients(self) -> Tensor:
        """Clip each added network's gradient apart from the model's, so neither shrinks the other."""
        limit, (first, *others) = self.args.max_grad_norm or math.inf, self.optimizer.param_groups
        own = list(first["params"])
        for group in others:
            if "added" not in group and set(group["params"]) <= set(self.model.parameters()):
                own += group["params"]
            else:
                nn.utils.clip_grad_norm_(group["params"], limit)
        return nn.utils.clip_grad_norm_(own, limit)

    def report(self, history: list[dict[str, Tensor]], value: Array, target: Array) -> dict[str, float]:
        """The losses leave the device only now, so that no gradient step waits."""
        names = np.array([name for parts in history for name in parts])
        numbers = torch.stack([x for parts in history for x in parts.values()]).cpu().numpy()
        finite(numbers, "loss or gradient", self.global_step)
        metrics = {name: float(numbers[names == name].mean()) for name in dict.fromkeys(names.tolist())}
        if (spread := target.var()) > 0:
            metrics["losses/explained_variance"] = float(1 - (target - value).var() / spread)
        return metrics | self.model.head.metrics() | {"charts/learning_rate": self.learning_rate}

    def act(self, obs: Rows, masks: Extra = None) -> Array:
        """Sample an action for each of N envs. Only the actor need run."""
        mixed = self.rollout and hasattr(self.rollout[0], "allowed") == (masks is None)
        require(not mixed, "Give `masks` at every step of a rollout, or at none.")
        step = self.new_step(obs, masks)
        step.first = self.starting if len(self.starting) == len(step.obs) else np.ones(len(step.obs), bool)
        with torch.inference_mode():
            step.action = self.policy(step, training=True).sample().cpu().numpy()  # as sampled, not fitted to the env
        self.awaiting = step
        return self.model.head.to_env(step.action)

    def new_step(self, obs: Rows, masks: Extra) -> Batch:
        step = Batch(obs=self.encode(obs, self.global_step))
        if masks is not None:
            step.allowed = self.model.head.allowed(masks, len(step.obs))
        return step

    def policy(self, step: Batch, training: bool) -> "Policy":
        policy = self.model.policy(self.tensor(step.obs))
        return policy.only(self.tensor(step.allowed)) if hasattr(step, "allowed") else policy

    def observe(
        self, reward: Rows, next_obs: Rows, terminated: Rows, truncated: Rows, live: Flags = True, infos: Extra = None
    ) -> None:
        """Note what the last actions led to. Envs that are not `live` only reset or waited, and teach nothing."""
        step, self.awaiting = self.awaiting, None
        if step is None:
            raise UserError("Call act() before each observe().")
        n = len(step.obs)
        require(not self.rollout or n == len(self.starting), f"This agent drives {len(self.starting)} envs, not {n}.")
        step.live = np.full(n, live, bool)
        self.global_step += int(np.count_nonzero(step.live))
        step.reward = finite(np.array(reward, float).reshape(n), "reward", self.global_step)
        step.next_obs = self.encode(next_obs, self.global_step)  # the true successor, from before any reset
        step.terminated, truncated = np.array([terminated, truncated], bool).reshape(2, n)
        step.done = step.terminated | truncated
        self.starting = step.done | ~step.live
        self.store(step, infos)

    def store(self, step: Batch, infos: Extra) -> None:
        """Any array set on `step`, such as `read_info(infos, "cost")`, reaches the loss under its name."""
        self.rollout.append(step)

    @torch.inference_mode()
    def predict_batch(self, obs: Rows, deterministic: bool = True, masks: Extra = None, first: Flags = False) -> Array:
        """The most likely actions, or samples, without learning. `first` marks the starts of episodes."""
        require(masks is not None or not self.args.action_masks, "This agent learnt with --action-masks. Give `mask`.")
        step = self.new_step(obs, masks)
        step.first = np.full(len(step.obs), first)
        policy = self.policy(step, training=False)
        return self.model.head.to_env((policy.mode() if deterministic else policy.sample()).cpu().numpy())

    def predict(self, obs: object, deterministic: bool = True, mask: object = None, first: bool = False) -> Array:
        return self.predict_batch([obs], deterministic, None if mask is None else [mask], first)[0]

    @torch.inference_mode()
    def value(self, obs: object) -> float:
        """The discounted return the critic expects, in the env's reward units."""
        value = self.model.value(self.tensor(self.encode([obs], self.global_step)))
        return (value * self.model.return_normaliser.rms()).item()

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: "ActorCritic | None" = None):
        torch.manual_seed(derive_seed(args.seed, "agent"))
        self.observation_space, self.action_space, self.args = observation_space, action_space, args
        self.device = torch.device(args.device or ("cuda" if args.cuda and torch.cuda.is_available() else "cpu"))
        self.encode = Encoder(observation_space, args)
        self.model = (model or ActorCritic(observation_space, action_space, args)).to(self.device)
        self.added = nn.ModuleList()  # by `learn`
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(self.groups(), eps=1e-5, fused=True)
        self.rollout, self.awaiting, self.global_step = [], None, 0
        self.starting, self.running_return = np.zeros(0, bool), np.zeros(())
        self.run_dir: Path | None = None

    def learn(self, module: nn.Module, lr: float | None = None) -> nn.Module:
        """Move a network of your own to the device, train it, and save it."""
        self.added.append(module.to(self.device))
        rate = self.args.learning_rate if lr is None else lr
        self.optimizer.add_param_group({"params": module.parameters(), "lr": rate, "added": True})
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
        require(rate >= 0, f"The learning rate must be at least 0, not {rate}.")
        initial = [group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups]
        rates = [rate, *(x * rate / initial[0] if initial[0] else x for x in initial[1:])]
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group.update(lr=float(lr), annealed_lr=None)

    def state_dict(self) -> dict:
        return get_state(self)

    def load_state_dict(self, state: dict) -> None:
        set_state(self, state)

    def tensor(self, x: Array) -> Tensor:
        return torch.from_numpy(x).to(self.device)

    def samples(self, steps: Batch) -> Batch:
        """(T, N, ...) arrays as (T * N, ...) tensors. Each goes to the device once, unless it changes."""
        sent = steps._sent = getattr(steps, "_sent", {})
        for name, x in vars(steps).items():
            is_obs = name in ("obs", "next_obs")  # too large to compare, and alone in keeping double precision
            version = id(x) if is_obs else x.tobytes()
            if name not in sent or sent[name].version != version:
                flat = (x.astype(np.float32) if x.dtype == float and not is_obs else x).reshape(-1, *x.shape[2:])
                sent[name] = SimpleNamespace(array=x, version=version, tensor=self.tensor(flat))
        return Batch(**{name: sent[name].tensor for name in vars(steps)})

    @torch.no_grad()
    def scan(self, function: Callable[[Batch], Tensor], steps: Batch) -> Array:
        """Apply a function from B samples to (..., B) to a whole rollout, in pieces, and give (..., T, N)."""
        samples, size = self.samples(steps), 256 if self.encode.has_image else 4096
        outputs = torch.cat([function(samples[i : i + size]) for i in range(0, len(samples.obs), size)], -1)
        return outputs.cpu().numpy().reshape(*outputs.shape[:-1], *steps.obs.shape[:2])


# ---- Networks ----

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


class ActorCritic(nn.Module):
    """observation -> normaliser -> trunk -> (actor -> head -> policy, critic -> value)"""

    def __init__(self, observation_space: Space, action_space: Space, args: Args, head: "Head | None" = None):
        super().__init__()
        encoder = Encoder(observation_space, args)
        self.obs_normaliser = Normaliser(encoder.shape, encoder.dtype == float) if encoder.standardised else None
        self.return_normaliser = Normaliser(())
        self.head = head or make_head(action_space, args)
        cnn = [encoder.cnn(self.obs_normaliser, layer_init)] if encoder.has_image else []  # type: ignore
        shared = [cnn[0].num_features if cnn else encoder.shape[0], *args.shared_layers]
        self.trunk, self.num_features = nn.Sequential(*cnn, *mlp(shared, args.activation)), shared[-1]
        self.make_outputs(self.num_features, args)

    def make_outputs(self, inputs: int, args: Args) -> None:
        actor, critic = [inputs, *args.actor_layers], [inputs, *args.critic_layers]
        # The small gain makes the first policy alike in all states.
        actor_output = layer_init(nn.Linear(actor[-1], self.head.num_inputs), gain=0.01)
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
        x = x.to(self.mean.dtype)
        self.count += len(x)
        share, mean = len(x) / self.count, x.mean(0)
        shift = mean - self.mean
        std = ((1 - share) * (self.std**2 + share * shift**2) + share * (x - mean).square().mean(0)).sqrt()
        self.mean += share * shift
        self.std.copy_(std * (std > 10 * torch.finfo(x.dtype).eps * self.mean.abs()))  # less is only rounding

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
    """Makes the actor's output the logits of A choices, each padded to the K options of the largest."""

    def __init__(self, space: Space, sizes: Array, start: Array | int) -> None:
        super().__init__()
        self.space, self.start = space, start
        self.options = np.arange(sizes.max()) < sizes.reshape(-1, 1)  # (A, K), False in the padding
        self.real = nn.Buffer(torch.tensor(self.options), persistent=False)  # on the device
        self.num_inputs, self.is_padded = self.options.size, not self.options.all()

    def forward(self, output: Tensor) -> Categorical:
        policy = Categorical(output.reshape(-1, *self.options.shape))
        return policy.only(self.real) if self.is_padded else policy

    def to_env(self, action: Array) -> Array:
        return (action.reshape(-1, *self.space.shape or ()) + self.start).astype(self.space.dtype)

    def allowed(self, masks: Rows, num_envs: int) -> Array:
        """(N, A, K), from each env's mask, which lists the options of all choices in turn."""
        allowed, size = np.zeros((num_envs, *self.options.shape), bool), self.options.sum()
        try:
            flat = masks if np.ndim(masks[0][0]) == 0 else [np.concatenate(mask, axis=None) for mask in masks]
            allowed[:, self.options] = np.array(flat).reshape(num_envs, size)
        except (ValueError, TypeError, IndexError):
            raise UserError(f'Each env must give an info["action_mask"] with {size} entries.') from None
        require(allowed.any(-1).all(), "An action mask allows no action. Have the env end the episode there.")
        return allowed

    def metrics(self) -> dict[str, float]:
        return {}


Policy = Categorical
Head = CategoricalHead


def make_head(space: Space, args: Args) -> Head:
    if isinstance(space, spaces.Discrete):
        return CategoricalHead(space, np.array(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return CategoricalHead(space, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return CategoricalHead(space, np.full(space.shape, 2), 0)
    fix = "ppo_continuous.py" if isinstance(space, spaces.Box) else "examples/ppo_mixed_actions.py"
    raise UserError(f"This script does not take {type(space).__name__} actions. Use {fix}.")


# ---- Helpers ----


def stack(rollout: list[Batch]) -> Batch:
    return Batch(**{name: np.array([getattr(step, name) for step in rollout]) for name in vars(rollout[0])})


def standardise(x: Array, live: Array) -> Array:
    return (x - x[live].mean()) / (x[live].std() + 1e-8)


def derive_seed(seed: int, purpose: str) -> int:
    """An independent seed for each purpose. With seed + i, runs 1 and 2 would share most of their envs."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode())).generate_state(1)[0])


def finite(x: Array, source: str, step: int) -> Array:
    if np.count_nonzero(np.isfinite(x)) < x.size:  # faster than .all()
        fix = "Try a lower --learning-rate." if source.startswith("loss") else "Check the env."
        raise UserError(f"NaN or infinite {source} at step {step}. {fix} Any checkpoint is intact.")
    return x


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


# ---- Running alone ----
# Plain versions of what the algorithm needs. NOT used where plainpg is installed: see the file's end.


class UserError(ValueError):
    """A fault that the user can mend."""


def refuse(condition: object, what: str) -> None:
    require(not condition, f"{what} needs the plainpg package: `pip install .` in its repository.")


def check_args(args: Args) -> None:
    require(args.total_steps > 0, "--total-timesteps must be at least one batch.")


class Encoder:
    """Makes observations one (N, D) array, with discrete parts one-hot."""

    def __init__(self, space: Space, args: Args) -> None:
        self.space, self.standardised, self.has_image = space, args.norm_obs, False
        self.shape, self.dtype = (spaces.flatdim(space),), np.dtype(np.float32)
        for box in boxes(space):
            side = max(map(min, pairwise(box.shape)), default=0)
            pixels = box.dtype in (np.uint8, bool) or (box.low.ndim > 2 and (box.high.max() < 1e18 or side >= 36))
            refuse(pixels and side >= 8 if args.obs_encoding == "auto" else args.obs_encoding != "flat", "An image")
            if args.norm_obs and args.device != "mps":  # in single precision, 1.7e9 + 10 would be 1.7e9
                self.dtype = np.promote_types(self.dtype, box.dtype)

    def __call__(self, batch: Rows, step: int = 0) -> Array:
        refuse(isinstance(batch, dict | tuple), "A vector env's batch")
        return finite(np.array([spaces.flatten(self.space, x) for x in batch], self.dtype), "observation", step)


def boxes(space: Space) -> list[spaces.Box]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [box for part in (space.values() if isinstance(space, spaces.Dict) else space) for box in boxes(part)]
    return [space] if isinstance(space, spaces.Box) else []


class Envs:
    """Steps envs in turn, and resets each as its episode ends."""

    def __init__(self, envs: list, seeds: list[int], args: Args, limit: int | None) -> None:
        refuse(not isinstance(envs[0], gym.Env) or "<Normalize" in str(envs[0]), "This kind of env")
        envs = [gym.wrappers.TimeLimit(env, limit) if limit else env for env in envs]
        self.envs = [env if "<RecordEp" in str(env) else gym.wrappers.RecordEpisodeStatistics(env) for env in envs]
        starts = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=True)]
        self.obs, self.infos = map(list, zip(*starts, strict=True))
        self.args, self.returns = args, list[float]()  # of the episodes that have ended

    def masks(self) -> list | None:
        return [info.get("action_mask") for info in self.infos] if self.args.action_masks else None

    def step(self, actions: Array) -> list[list]:
        outcomes = []
        for i, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[i])
            outcomes.append((reward, copy.deepcopy(obs), terminated, truncated, True, dict(info)))
            if terminated or truncated:
                refuse("episode" not in info, "Scoring a cut episode")
                self.returns.append(float(info["episode"]["r"]))
                obs, info = env.reset()
            self.obs[i], self.infos[i] = obs, info
        return [list(column) for column in zip(*outcomes, strict=True)]


class Run(AbstractContextManager):
    """Makes the envs and the agent, logs, and at the end saves and evaluates."""

    def __init__(self, args: Args, on_iteration: Callable | None, **functions: Callable | None) -> None:
        names = "resume init_from evaluate render capture_video compile log_info env_wrappers native_envs async_envs"
        for name in names.split():
            refuse(getattr(args, name), "--" + name.replace("_", "-"))
        refuse({args.eval_every, args.checkpoint_every} - {0, 100_000}, "Evaluating or saving on the way")
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.set_num_threads(int(os.getenv("OMP_NUM_THREADS", 1)))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(derive_seed(args.seed, "globals"))
        self.args, self.on_iteration, self.env_fn = args, on_iteration, functions["env_fn"] or partial(make_env, args)
        self.eval_env_fn: Callable = functions["eval_env_fn"] or self.env_fn
        seeds = [derive_seed(args.seed, f"env {i}") for i in range(args.num_envs)]
        self.envs = Envs([self.env_fn() for _ in seeds], seeds, args, args.max_episode_steps)
        env = self.envs.envs[0]
        self.spaces = env.observation_space, env.action_space
        model = functions["model_fn"] and functions["model_fn"](*self.spaces, args)
        self.agent = (functions["agent_fn"] or Agent)(*self.spaces, args, model)

        self.config = asdict(args) | {name: str(x).split(" at 0x")[0] for name, x in functions.items() if x}
        if functions["env_fn"]:
            self.config["env_id"] = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.config["script_hash"] = sha256(Path(__file__).read_bytes()).hexdigest()
        name = f"{self.config['env_id']}__{args.exp_name}__{args.seed}__{time.time_ns()}"
        self.dir = self.agent.run_dir = Path(args.run_dir or f"runs/{name}")
        require(not any(self.dir.glob("*")), f"{self.dir} is not empty. Give another --run-dir.")
        self.board = SummaryWriter(self.dir)
        self.write("config.json", self.config)
        if args.track:
            import wandb

            place = args.wandb_entity, args.wandb_project_name
            self.wandb = wandb.init(*place, group=args.wandb_group, name=name, config=self.config)
        device = "no GPU, so cpu" if args.cuda and self.agent.device.type == "cpu" else self.agent.device
        print(f"Without plainpg, so saving only at the end | {device} | {self.dir}")
        self.bar, self.start, self.logged = tqdm(total=args.total_steps), time.perf_counter(), 0

    def record(self, metrics: dict[str, float]) -> None:
        agent, args, step, returns = self.agent, self.args, self.agent.global_step, self.envs.returns
        seconds, last = time.perf_counter() - self.start, step >= args.total_steps
        metrics["charts/SPS"] = step / seconds
        if len(returns) > self.logged:
            metrics["charts/episodic_return"] = fmean(returns[self.logged :])
            metrics["charts/episodic_return_100"] = recent = fmean(returns[-100:])
            self.bar.set_postfix(refresh=False, mean_return=recent)
        ours = len(metrics)
        if self.on_iteration:
            self.on_iteration(agent, metrics)
        if last:
            self.finish(metrics, seconds)
        if last or len(metrics) > ours or (args.log_every and step // args.log_every > self.bar.n // args.log_every):
            self.logged, row = len(returns), metrics | {"global_step": step}
            self.write("metrics.jsonl", row)
            for name, x in metrics.items():
                self.board.add_scalar(name, x, step)
            if args.track:
                self.wandb.log(row, step)
        self.bar.update(step - self.bar.n)

    def finish(self, metrics: dict[str, float], seconds: float) -> None:
        agent, args, returns = self.agent, self.args, self.envs.returns
        summary = {"global_step": agent.global_step, "train_seconds": seconds}
        if args.save_model:
            saved: dict = {"algorithm": ALGORITHM, "config": json.dumps(self.config, default=str)}
            saved["modules"] = {name: x.state_dict() for name, x in vars(agent).items() if hasattr(x, "state_dict")}
            torch.save(saved | summary | {"spaces": [*map(pack_space, self.spaces)]}, self.dir / "checkpoint.pt")
        if args.eval_episodes:
            seed = derive_seed(args.seed, "evaluation")
            mean = fmean(evaluate(agent, self.eval_env_fn(), args.eval_episodes, seed, args.eval_deterministic))
            summary["eval_return"] = metrics["eval/return"] = mean
            tqdm.write(f"evaluation return {mean:,.2f}")
        self.write("summary.json", summary | {"train_return": fmean(returns[-100:]) if returns else None})

    def write(self, name: str, content: dict) -> None:
        with (self.dir / name).open("a") as file:
            print(json.dumps(content, default=str), file=file)

    def __exit__(self, *error: object) -> None:
        for opened in (self.bar, self.board, *self.envs.envs):
            opened.close()
        if self.args.track:
            self.wandb.finish(int(any(error)))


def evaluate(agent: Agent, env: gym.Env, episodes: int, seed: int, deterministic: bool = True) -> list[float]:
    limit = agent.args.max_episode_steps or (env.spec and env.spec.max_episode_steps) or 10_000  # some never end
    envs, first = Envs([env], [seed], agent.args, limit), True
    agent.model.eval()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        while len(envs.returns) < episodes:
            outcome = envs.step(agent.predict_batch(envs.obs, deterministic, envs.masks(), first))
            first = outcome[2][0] or outcome[3][0]  # terminated or truncated
    agent.model.train()
    return envs.returns


def load(
    run_dir: str | Path, model_fn: Callable | None = None, device: str = "cpu", agent_fn: Callable | None = None
) -> Agent:
    saved = torch.load(Path(run_dir, "checkpoint.pt"), map_location="cpu", weights_only=True)
    refuse("modules" not in saved, "This checkpoint")
    config = json.loads(saved["config"]) | {"device": device}
    for name, function in {"model_fn": model_fn, "agent_fn": agent_fn}.items():
        require(function or name not in config, f"This run needs its {name}.")
    args = Args(norm_activation="relu")  # for runs older than that flag
    vars(args).update(config)
    given = unpack_space(*saved["spaces"][0]), unpack_space(*saved["spaces"][1]), args
    with torch.random.fork_rng():
        agent = (agent_fn or Agent)(*given, model_fn and model_fn(*given))
    for name, state in saved["modules"].items():
        getattr(agent, name).load_state_dict(state)
    agent.global_step = saved["global_step"]
    return agent


def pack_space(space: Space) -> tuple:
    """As plain data, which loads without running any code."""
    if isinstance(space, spaces.Dict):
        return "Dict", [(key, pack_space(part)) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return "Tuple", [pack_space(part) for part in space]
    sizes = [getattr(space, name) for name in ("low", "high", "nvec", "n", "start") if hasattr(space, name)]
    return type(space).__name__, *(np.array(x).tolist() for x in sizes), str(space.dtype)


def unpack_space(kind: str, *x: list) -> Space:
    if kind == "Dict":
        return spaces.Dict([(key, unpack_space(*part)) for key, part in x[0]])
    if kind == "Tuple":
        return spaces.Tuple(unpack_space(*part) for part in x[0])
    if kind == "Box":
        return spaces.Box(*(np.array(y, x[2]) for y in x[:2]), dtype=x[2])  # type: ignore
    return spaces.MultiBinary(x[0]) if kind == "MultiBinary" else getattr(spaces, kind)(x[0], start=x[1], dtype=x[2])


def get_state(agent: Agent) -> dict:
    return copy.deepcopy({name: x for name, x in vars(agent).items() if name not in agent.UNSAVED})


def set_state(agent: Agent, state: dict) -> None:
    vars(agent).update(copy.deepcopy(state))


def read_info(infos: Extra, *keys: str) -> Array:
    """Each env's info[key][key]..., or NaN if there is none."""
    for key in keys:
        infos = [info.get(key) if isinstance(info, dict) else None for info in infos or ()]
    return np.array(infos, float)


def main(argv: list[str] | None = None, args_type: type[Args] = Args, **train_keywords: Callable) -> None:
    registry = ConstructorRegistry()  # so that a count may be 1e5, and a dict JSON
    count = PrimitiveConstructorSpec(1, "INT", lambda x: int(f"{float(x[0]):.17g}"), np.isscalar, lambda x: [str(x)])
    table = PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), lambda x: True, lambda x: [str(x)])
    registry.primitive_rule(lambda field: {int: count, dict: table}.get(field.type))
    try:
        train(tyro.cli(args_type, args=argv, registry=registry), **train_keywords)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None


# ---- Hand-over: where plainpg is installed, it replaces "Running alone". Delete this block to undo that. ----

with suppress(ImportError):
    from plainpg.script import stand_ins

    globals().update(stand_ins(globals(), checksum="bfa240cd"))

if __name__ == "__main__":
    main()
