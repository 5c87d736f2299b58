# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.4,<2", "numpy>=2", "tensorboard>=2.21", "torch>=2.11",
#                 "tqdm>=4.66", "tyro>=1", "wandb>=0.32"]
# ///
"""Proximal Policy Optimization (PPO) for Box actions.

PPO takes many gradient steps on each rollout. After the first one the data comes from an older policy, so the
loss weights each action by a probability ratio, and clips that ratio to keep the new policy near the old one.
Schulman et al. (2017), https://arxiv.org/abs/1707.06347

    python ppo_continuous.py --env-id HalfCheetah-v5

Shapes: T steps in a rollout, N envs, B samples in a batch, A dimensions in an action.
"""

import copy
import io
import json
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, fields
from fractions import Fraction
from hashlib import sha256
from importlib import import_module
from inspect import signature
from itertools import pairwise, zip_longest
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Literal, Self, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

try:
    from plainpg import additions  # Optional. It adds to this file where it is named, and replaces none of it.
    from plainpg.additions import Flags, UserError
except ModuleNotFoundError as missing:
    if missing.name != "plainpg":
        raise
    additions = None  # type: ignore[assignment]
    Flags = object  # type: ignore[assignment, misc]
    UserError = type("UserError", (ValueError,), {})  # type: ignore[assignment, misc]

ALGORITHM = "ppo_continuous"  # marks its checkpoints


# ---- Arguments ----
CLASSIC = {  # where the settings of CleanRL's ppo_continuous_action.py differ from ours
    "optimizer": "adam",
    "learning_rate": 3e-4,
    "num_envs": 1,
    "num_steps": 2048,
    "num_minibatches": 32,
    "update_epochs": 10,
    "gae_lambda": 0.95,
    "target_kl": None,
    "gamma": 0.99,
    "recompute_advantages": False,
    "clip_vloss": True,
    "critic_norm": False,
    "critic_layers": (64, 64),
    "init_log_std": 0.0,
}


@dataclass
class Args(Flags):  # the package's flags are for video, workers, wrappers and the like
    # Algorithm
    total_timesteps: int = 1_000_000  # env steps to train for, summed over the envs
    learning_rate: float = 1.4e-3  # the optimiser's step size
    critic_learning_rate: float | None = None  # the critic's, if it should differ
    optimizer: Literal["soap", "adam"] = "soap"  # SOAP is Adam in a basis that follows the gradients
    std_rate: float = 0.4  # under SOAP, the share of the step size that the Gaussian's log std gets
    anneal_lr: bool = True  # lower the step sizes linearly to zero
    num_envs: int = 16  # envs stepped side by side
    num_steps: int = 128  # steps of each env in a rollout
    gamma: float = 0.994  # discount factor
    gae_lambda: float = 0.85  # 0 gives one-step advantages, 1 gives n-step ones
    num_minibatches: int = 8  # gradient steps in an epoch
    update_epochs: int = 4  # passes over each rollout
    recompute_advantages: bool = True  # with the newer critic, before each epoch
    clip_coef: float = 0.2  # how far the probability ratio may move from 1 and still gain
    clip_vloss: bool = False  # likewise limit how far the value moves
    target_kl: float | None = 0.03  # skip the remaining epochs once the policy has moved this far
    min_adv_std: float = 0.0  # skip them too if the advantages vary less than this, where returns have a size of 1
    norm_adv: bool = True  # standardise advantages across the batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float | None = 0.5  # scale the gradient down to this norm
    classic: bool = False  # make CleanRL's settings the defaults; any other flag still counts

    # Networks
    actor_layers: tuple[int, ...] = (64, 64)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (128, 128)  # widths of the critic's hidden layers
    shared_layers: tuple[int, ...] = ()  # widths of hidden layers that feed both
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"  # follows each hidden layer
    critic_norm: bool = True  # apply LayerNorm in the critic's hidden layers
    norm_activation: Literal["tanh", "relu"] = "tanh"  # follows each LayerNorm
    init_log_std: float = -0.7  # the Gaussian's first log std, where the action bounds are -1 and 1
    action_limit: float = 1e5  # action bounds of this size or more stand for none

    # Environment
    env_id: str = "HalfCheetah-v5"  # a Gymnasium id; module:Id imports your module first
    env_kwargs: dict = field(default_factory=dict)  # for gym.make, as JSON
    max_episode_steps: int | None = None  # a time limit to replace the env's own
    native_envs: bool = False  # use the env's own vector implementation
    obs_encoding: Literal["auto", "flat", "image"] = "auto"  # whether to read a Box as an image
    norm_obs: bool = True  # standardise observations, other than large images
    freeze_obs_norm: bool = False  # hold their statistics as they are, as fine-tuning may need
    norm_reward: bool = True  # scale returns to a size of 1; logs keep the env's units
    action_masks: bool = True  # if the env offers a mask of discrete actions, take only those that it allows

    # Run
    exp_name: str = field(default_factory=lambda: program_name())  # names the run
    seed: int = 1  # every random stream derives from it
    torch_deterministic: bool = True  # use cuDNN's repeatable kernels
    cuda: bool = False  # use the GPU, if any; small networks are faster on the CPU
    device: str | None = None  # use exactly this device, such as cuda:1
    run_dir: str | None = None  # by default a new folder in runs/
    resume: str | None = None  # continue this run, with its own arguments
    save_model: bool = True  # write checkpoints
    checkpoint_every: int = 100_000  # env steps between checkpoints; 0: at the end
    log_every: int = 5_000  # env steps between rows of metrics; 0: at the end
    eval_every: int = 100_000  # env steps between evaluations; 0: at the end
    eval_episodes: int = 10  # episodes in an evaluation
    eval_deterministic: bool = True  # evaluate the most likely actions, not samples
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = field(default_factory=lambda: os.getenv("WANDB_PROJECT", "plainpg"))  # its project
    wandb_entity: str | None = None  # the W&B user or team
    wandb_group: str | None = None  # by default one for each setting
    typed: tyro.conf.Suppress[tuple[str, ...]] = ()  # no flag: the fields that the command line named
    preset: tyro.conf.Suppress[dict] = field(default_factory=dict)  # no flag: the defaults that `classic` brought

    def __new__(cls, *_: object, **given: object) -> Self:
        args = super().__new__(cls)
        if given:  # only here can a field that was given be told from one that has its default
            vars(args)["given"] = given
        return args

    def __post_init__(self) -> None:
        given = vars(self).pop("given", ())
        if self.classic:
            vars(self).update({name: x for name, x in CLASSIC.items() if name not in given}, preset=CLASSIC)
        if additions:
            super().__post_init__()  # checks the range of each flag
        require(self.num_envs > 0, "--num-envs must be at least 1.")
        require(0 < self.num_steps <= 1_000_000, "--num-steps must be from 1 to 1,000,000.")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def total_steps(self) -> int:
        return int(self.total_timesteps // self.batch_size * self.batch_size)  # whole batches


def make_env(args: Args, training: bool = True) -> gym.Env | gym.vector.VectorEnv:
    """Wrappers of your own go here. `training` is False for evaluation and video."""
    kwargs = dict(args.env_kwargs)
    if args.max_episode_steps:
        kwargs["max_episode_steps"] = args.max_episode_steps
    if args.native_envs:
        return gym.make_vec(args.env_id, args.num_envs, "vector_entry_point", **kwargs)
    return gym.make(args.env_id, **kwargs)


# ---- The algorithm ----
Rows = Sequence | np.ndarray | Tensor | dict  # an entry for each env, in a list or a vector env's batch
Extra = Rows | None
Metrics = dict[str, float]
Parts = dict[str, Tensor]  # of a loss, for the logs
Function = Callable | None


def train(
    args: Args,
    env_fn: Function = None,
    model_fn: Function = None,
    on_iteration: Function = None,
    agent_fn: Function = None,
    eval_env_fn: Function | dict = None,
) -> "Agent":
    """Train an agent. The functions replace the env, the networks or the agent."""
    functions = dict(env_fn=env_fn, model_fn=model_fn, agent_fn=agent_fn, eval_env_fn=eval_env_fn)
    with additions.supervise(args, functions) if additions else ExitStack() as cleanup:
        args, saved = settle_args(args, functions)  # a resumed run brings its own
        cleanup.enter_context(own_streams(derive_seed(args.seed, "globals")))
        envs = cleanup.enter_context(closing(make_envs(env_fn, args)))
        for name, value in envs.fixed_args.items():
            setattr(args, name, value)
        agent = make_agent((envs.observation_space, envs.action_space), args, functions, saved)
        agent.envs = envs
        run = Run(agent, functions, saved, on_iteration)
        run.start(cleanup)
        while agent.global_step < args.total_steps:
            if args.anneal_lr:
                agent.anneal(agent.global_step / args.total_steps)
            collect(agent, envs)
            run.record(agent.update())  # logs, evaluates and saves, when due
        run.finish()
    return agent


def collect(agent: "Agent", envs: "Envs") -> None:
    """Play one rollout. T is `num_steps`, or more if envs spend steps on resets."""
    agent.before_rollout()
    agent.starting = as_tensor(envs.starting)  # they may have been reset since the last one
    goal = (agent.global_step // agent.args.batch_size + 1) * agent.args.batch_size
    while agent.global_step < goal:
        actions = agent.act(envs.obs, envs.masks())
        reward, next_obs, terminated, truncated, live, infos = envs.step(actions)
        agent.observe(reward, next_obs, terminated, truncated, live, infos)


class Batch(SimpleNamespace):
    """Named tensors that share their first axes: a `step` is (N, ...), `steps` are (T, N, ...), a `batch` (B, ...)."""

    def __getitem__(self, index: object) -> "Batch":
        return self.map(lambda x: x[index])

    def map(self, function: Callable, *inputs: object) -> "Batch":
        return Batch(**{name: function(x, *inputs) for name, x in vars(self).items()})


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


def compute_loss(policy: "Policy", value: Tensor, batch: Batch, args: Args) -> tuple[Tensor, Parts]:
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
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    parts = {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}
    with torch.no_grad():  # how far the policy has moved: two estimates of KL(old, new), and the share clipped
        parts["losses/approx_kl"] = (ratio - 1 - log_ratio).mean()
        parts["losses/old_approx_kl"] = -log_ratio.mean()
        parts["losses/clipfrac"] = (ratio != clipped_ratio).float().mean()
    return loss, parts


class Agent:
    """Call `act` and `observe` in turn, and `update` now and then. Whatever you set on it is saved with it."""

    UNSAVED = tuple(
        "observation_space action_space args first_args device encode envs run_dir rollout awaiting latest".split()
    )
    # These `args` may not change in the course of a run. A change to any other counts from then on.
    READ_ONCE = """learning_rate critic_learning_rate optimizer std_rate num_envs actor_layers critic_layers
        shared_layers activation critic_norm norm_activation init_log_std action_limit env_id env_kwargs env_wrappers
        max_episode_steps native_envs obs_encoding norm_obs seed cuda device classic""".split()
    envs: "Envs"  # those that `train` steps
    run_dir: Path

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: "ActorCritic | None" = None):
        self.observation_space = observation_space
        self.action_space = action_space
        self.args = args
        self.first_args = copy.deepcopy(args)
        self.device = torch.device(args.device or ("cuda" if args.cuda and torch.cuda.is_available() else "cpu"))
        self.encode = make_encoder(observation_space, args)
        seed_torch(derive_seed(args.seed, "agent"), self.device)
        if model is None:
            model = ActorCritic(observation_space, action_space, args)
        torch.set_rng_state(vars(model).pop("random_state", torch.get_rng_state()))  # see `make_agent`
        self.model = model.to(self.device)
        self.added = nn.ModuleList()  # by `learn`
        self.optimizers = [make_optimizer(self.groups(), args)]
        self.global_step = 0
        self.uses_masks = False
        self.awaiting: Batch | None = None  # what `act` did, until `observe` learns the outcome
        self.rollout: list[Batch] = []  # the steps since the last update
        self.latest: Batch | None = None  # the steps of the last update, for checks
        self.starting = torch.zeros(0, dtype=torch.bool)  # which envs' next observation begins an episode
        self.running_return = torch.zeros((), device=self.device)  # of each env's episode so far, discounted

    def before_rollout(self) -> None:
        """`train` calls this. It is the place for `self.envs.reset(seeds)`."""

    def act(self, obs: Rows, masks: Extra = None) -> Rows:
        """Sample an action for each of N envs. A step stays on the device where the envs made it, until the update."""
        require(not self.rollout or self.uses_masks == (masks is not None), "Give masks at every step, or at none.")
        self.uses_masks = masks is not None
        step = self.new_step(obs, masks)
        if self.starting.shape == step.first.shape:
            step.first = self.starting.to(step.obs.device)
        with torch.inference_mode():
            step.action = self.policy(step, training=True).sample()  # kept as sampled, not as fitted to the env
        self.awaiting = step
        return in_kind(self.model.head.to_env(step.action), obs)

    def new_step(self, obs: Rows, masks: Extra) -> Batch:
        step = Batch(obs=self.encode(obs))
        step.first = step.obs.new_ones(step.obs.shape[0], dtype=torch.bool)
        if masks is not None:
            step.allowed = read_masks(masks, self.model.head.options.to(step.obs.device))  # type: ignore[arg-type]
        return step

    def policy(self, step: Batch, training: bool) -> "Policy":
        return masked(self.model.policy(self.tensor(step.obs)), step)  # only the actor need run

    def observe(
        self, reward: Rows, next_obs: Rows, terminated: Rows, truncated: Rows, live: object = True, infos: Extra = None
    ) -> None:
        """Note what the last actions led to. Envs that are not `live` only reset or waited, and teach nothing."""
        step = self.awaiting
        if step is None:
            raise UserError("Call act() before each observe().")
        self.awaiting = None
        n = step.obs.shape[0]
        require(not self.rollout or self.starting.shape == (n,), "Keep to one number of envs until the next update.")
        step.reward = as_tensor(reward).float().reshape(n)
        step.next_obs = self.encode(next_obs)  # the true successor, from before any reset
        step.terminated = as_tensor(terminated).bool()
        step.done = step.terminated.logical_or(as_tensor(truncated))
        if live is True:  # as below, but it need not wait for the device
            step.live = torch.ones_like(step.first)
            self.global_step += n
            self.starting = step.done
        else:
            step.live = as_tensor(live).bool().expand(n)
            self.global_step += int(step.live.sum())
            self.starting = step.done | ~step.live
        self.store(step, infos)

    def store(self, step: Batch, infos: Extra) -> None:
        """Any tensor set on `step`, such as `read_info(infos, "cost")`, reaches the loss under its name."""
        self.rollout.append(step)

    def update(self) -> Metrics:
        """Learn from the steps since the last update."""
        if not any(step.live.any() for step in self.rollout):
            return {}
        steps = self.take_steps()
        epochs = 1 if self.has_little_to_learn(steps) else self.args.update_epochs
        history = []
        for epoch in range(epochs):
            if epoch > 0 and self.args.recompute_advantages:
                self.estimate(steps, self.scan(self.values, steps))
            for batch in self.minibatches(steps.map(torch.flatten, 0, 1), steps):
                history.append(self.gradient_step(batch))
            if self.args.target_kl is not None and history[-1]["losses/approx_kl"] > self.args.target_kl:
                break
        return self.conclude(steps, history) | {"charts/epochs": epoch + 1}

    def take_steps(self) -> Batch:
        """The rollout, on the device, with its advantages."""
        steps = stack(self.rollout).map(self.tensor)
        self.rollout = []
        steps.reward = self.rewards(steps)
        steps.old_log_prob, steps.old_value = self.scan(self.assess, steps)
        self.estimate(steps, steps.old_value)
        return steps

    def has_little_to_learn(self, steps: Batch) -> bool:
        """Once a task is solved, advantages are only the critic's errors, and many steps on those would undo it."""
        raw_advantage = steps.target - steps.old_value  # `steps.advantage` may have been standardised
        return self.args.norm_reward and bool(raw_advantage[steps.live].std(correction=0) < self.args.min_adv_std)

    def rewards(self, steps: Batch) -> Tensor:
        """The rewards to learn from, divided by the return's size so that one learning rate suits any env."""
        normaliser = self.model.return_normaliser
        reward = steps.reward
        if self.args.norm_reward:
            reward = normaliser.limit(reward, 0, normaliser.rms())
            start = self.running_return if self.running_return.shape == reward[0].shape else None
            returns = running_sums(reward, self.args.gamma * ~steps.first, start)
            self.running_return = returns[-1]
            normaliser.update(returns[steps.live])
        return reward / normaliser.rms()

    def assess(self, batch: Batch) -> Tensor:
        """The log-probability of each action, and the value of each observation, (2, B)."""
        policy, value = self.forward(batch)
        return torch.stack([policy.log_prob(batch.action), value])

    def values(self, batch: Batch) -> Tensor:
        """The critic: advantages, bootstraps and `value` all ask it. `forward` must give the same."""
        return self.model.value(batch.obs)

    def estimate(self, steps: Batch, value: Tensor) -> None:
        """Set each step's `advantage`, and the critic's `target`."""
        next_value = self.next_values(steps, value, self.values)
        raw_advantage = compute_gae(steps, value, next_value, self.args.gamma, self.args.gae_lambda)
        steps.target = value + raw_advantage
        steps.advantage = standardise(raw_advantage, steps.live) if self.args.norm_adv else raw_advantage

    def next_values(self, steps: Batch, value: Tensor, critic: Callable[[Batch], Tensor]) -> Tensor:
        """The values of `steps.next_obs`. Most are the following step's `obs`, and have been valued already."""
        differs = (steps.next_obs[:-1] != steps.obs[1:]).flatten(2).any(2)
        unseen = torch.ones_like(steps.done)  # the last step has none to follow it
        unseen[:-1] = steps.done[:-1] | differs
        next_value = torch.empty_like(value)
        next_value[:-1] = value[1:]
        next_value[unseen] = self.scan(critic, Batch(obs=steps.next_obs[None, unseen]))[0]
        return next_value

    def minibatches(self, samples: Batch, steps: Batch) -> Iterator[Batch]:
        """Every live sample once, shuffled, in near-equal parts of at least two."""
        rows = steps.live.flatten().nonzero().flatten()
        order = rows[torch.randperm(len(rows), device=self.device)]
        count = max(1, min(self.args.num_minibatches, len(rows) // 2))
        for part in order.tensor_split(count):
            yield samples.map(torch.index_select, 0, part)  # as samples[part], but faster

    def gradient_step(self, batch: Batch) -> Parts:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        find_gradients = additions.traced(self.find_gradients, self) if additions else self.find_gradients
        parts = find_gradients(self.loss, batch)
        for optimizer in self.optimizers:
            optimizer.step()
        return parts

    def find_gradients(self, loss_fn: Callable, batch: Batch) -> Parts:
        """--compile traces this as it is written. If it cannot, it gives it a compiled `loss_fn`."""
        loss, parts = loss_fn(batch)
        loss.backward()
        parts["losses/grad_norm"] = self.clip_gradients()
        return {name: self.tensor(x).detach() for name, x in parts.items()}

    def loss(self, batch: Batch) -> tuple[Tensor, Parts]:
        policy, value = self.forward(batch)
        loss, parts = compute_loss(policy, value, batch, self.args)
        if hasattr(policy, "log_std"):
            parts["charts/policy_std"] = policy.log_std.detach().exp().mean()
        return loss, parts

    def forward(self, batch: Batch) -> tuple["Policy", Tensor]:
        """The policy and the values that the loss trains, from one pass through any layers that they share."""
        policy, value = self.model(batch.obs)
        return masked(policy, batch), value

    def clip_gradients(self) -> Tensor:
        """Clip each added network's gradient apart from the model's, so neither shrinks the other."""
        limit = self.args.max_grad_norm or math.inf
        foreach = False if torch.compiler.is_compiling() else None  # whichever is faster
        first, *others = self.all_groups()
        own = list(first["params"])
        for group in others:
            of_model = set(self.model.parameters())
            if any(p in of_model for p in group["params"]):
                own += group["params"]
            else:
                nn.utils.clip_grad_norm_(group["params"], limit, foreach=foreach)
        return nn.utils.clip_grad_norm_(own, limit, foreach=foreach)

    def conclude(self, steps: Batch, history: list[Parts]) -> Metrics:
        """Gives the update's metrics. They leave the device only now, so that no gradient step waits."""
        self.latest = steps
        refuse_ignored_changes(self)
        if self.model.obs_normaliser and not self.args.freeze_obs_norm:
            self.model.obs_normaliser.update(steps.obs[steps.live])  # only now, so the update saw them as acting did
        metrics = average(history)
        require(math.isfinite(sum(metrics.values())), f"NaN or infinite loss or gradient at step {self.global_step}.")
        target = steps.target[steps.live]
        error = target - steps.old_value[steps.live]
        if spread := target.var(correction=0).item():
            metrics["losses/explained_variance"] = 1 - error.var(correction=0).item() / spread
        return metrics | {"charts/learning_rate": self.learning_rate}

    @torch.no_grad()
    def predict_batch(self, obs: Rows, deterministic: bool = True, masks: Extra = None, first: object = False) -> Rows:
        """The most likely actions, or samples, without learning. `first` marks the starts of episodes."""
        require(masks is not None or not self.uses_masks, "This agent learnt with action masks. Give it the `mask`.")
        step = self.new_step(obs, masks)
        step.first &= as_tensor(first).to(step.obs.device)
        with self.eval_mode():
            policy = self.policy(step, training=False)
        action = policy.mode() if deterministic else policy.sample()
        return in_kind(self.model.head.to_env(action), obs)

    def predict(self, obs: object, deterministic: bool = True, mask: object = None, first: bool = False) -> np.ndarray:
        masks = None if mask is None else [mask]
        return self.predict_batch([obs], deterministic, masks, first)[0]  # type: ignore[return-value]

    def value(self, obs: object) -> float:
        """The discounted return the critic expects, in the env's reward units."""
        with self.eval_mode():
            scaled = self.values(Batch(obs=self.tensor(self.encode([obs]))))
        return (scaled * self.model.return_normaliser.rms()).item()

    def learn(self, module: nn.Module, lr: float | None = None) -> nn.Module:
        """Move a network of your own to the device, train it, and save it."""
        self.added.append(module.to(self.device))
        rate = self.args.learning_rate if lr is None else lr
        self.optimizer.add_param_group({"params": module.parameters(), "lr": rate})
        return module

    def groups(self) -> list[dict]:
        """The model's parameters and their rates, as any optimiser takes them."""
        for name, p in self.model.named_parameters():
            if name.endswith("log_std") and self.args.optimizer == "soap":
                vars(p)["soap_share"] = self.args.std_rate  # of the rate, or it stops exploring too soon
        trained = [p for p in self.model.parameters() if p.requires_grad]
        trained.sort(key=lambda p: hasattr(p, "soap_share"))  # the std last: its place sets how the clipping rounds
        if self.args.critic_learning_rate is None:
            return [{"params": trained, "lr": self.args.learning_rate}]
        critic = set(self.model.critic.parameters())
        return [
            {"params": [p for p in trained if p not in critic], "lr": self.args.learning_rate},
            {"params": [p for p in trained if p in critic], "lr": self.args.critic_learning_rate},
        ]

    def all_groups(self) -> list[dict]:
        """Through `vars`, because torch would otherwise compile `clip_gradients` anew for each rate."""
        return [group for optimizer in self.optimizers for group in vars(optimizer)["param_groups"]]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[0] = optimizer

    def anneal(self, progress: float) -> None:
        """Lower each group's rate linearly from its `full_lr` to zero, until anything else takes charge of it."""
        scheduled = [x.optimizer for x in vars(self).values() if isinstance(x, torch.optim.lr_scheduler.LRScheduler)]
        news = ""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                our_rate = group.get("annealed_lr", group["lr"])  # as we last set it, or None once it is not ours
                has_scheduler = optimizer in scheduled or "initial_lr" in group  # most leave that mark
                if group["lr"] == our_rate and not has_scheduler:
                    group["lr"] = group.setdefault("full_lr", our_rate) * (1 - progress)
                    group["annealed_lr"] = group["lr"]
                elif our_rate is not None:
                    group["annealed_lr"] = None
                    news = f"From step {self.global_step:,}, --anneal-lr leaves to your code the rate that it sets."
        if news:
            tqdm.write(news)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        """Other groups, such as the critic's, keep their proportion to the first. It ends annealing, which says so."""
        first, *others = self.all_groups()
        for group in (first, *others):
            group.setdefault("full_lr", group["lr"])
            if group.get("annealed_lr", 0) is not None:
                group["annealed_lr"] = math.nan  # equal to no rate, so `anneal` sees a change
        first["lr"] = float(rate)
        if first["full_lr"]:
            for group in others:
                group["lr"] = group["full_lr"] * float(rate) / first["full_lr"]

    def state_dict(self) -> dict:
        return {name: pack(x) for name, x in vars(self).items() if name not in self.UNSAVED}

    def load_state_dict(self, state: dict) -> None:
        for name, packed in state.items():
            setattr(self, name, unpack(packed, getattr(self, name, None), self.device))

    def eval_mode(self) -> ExitStack:
        """Turns dropout and batch statistics off, until it is left. What was off already stays so."""
        restore = ExitStack()
        for network in vars(self).values():
            for module in network.modules() if isinstance(network, nn.Module) else ():
                restore.callback(vars(module).update, training=module.training)
                vars(module).update(training=False)
        return restore

    def tensor(self, x: Rows | float) -> Tensor:
        return torch.as_tensor(x, device=self.device)

    @torch.no_grad()
    def scan(self, function: Callable[[Batch], Tensor], steps: Batch) -> Tensor:
        """Apply a function from B samples to (..., B) to a whole rollout, in pieces, and give (..., T, N)."""
        samples = steps.map(torch.flatten, 0, 1)
        size = self.encode.most_rows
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
        widths = [encoder.num_features, *args.shared_layers]
        self.trunk = nn.Sequential(*encoder.cnns(self.obs_normaliser, layer_init), *mlp(widths, args.activation))
        self.num_features = widths[-1]
        self.make_outputs(self.num_features, args)

    def make_outputs(self, inputs: int, args: Args) -> None:
        widths = [inputs, *args.actor_layers]
        output = layer_init(nn.Linear(widths[-1], self.head.num_inputs), gain=0.01)  # so all states start alike
        self.actor = nn.Sequential(*mlp(widths, args.activation), output)

        widths = [inputs, *args.critic_layers]
        activation = args.norm_activation if args.critic_norm else args.activation
        hidden = mlp(widths, activation, args.critic_norm)
        self.critic = nn.Sequential(*hidden, layer_init(nn.Linear(widths[-1], 1), gain=1))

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


def mlp(widths: list[int], activation: str, norm: bool = False) -> list[nn.Module]:
    """Hidden layers from widths[0] inputs to widths[-1] features."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers.append(layer_init(nn.Linear(inputs, outputs)))
        if norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[activation]())
    return layers


def layer_init(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Normaliser(nn.Module):
    """Standardises by the mean and std of all that `update` has seen. Both are saved with the weights."""

    clip = 10

    def __init__(self, shape: tuple[int, ...], double: bool = False) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64 if double else torch.float32))
        self.std: Tensor = nn.Buffer(torch.ones_like(self.mean))
        self.count: Tensor = nn.Buffer(torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        # An input that has never varied has no std. With 0.1, its rounding stays small and its first change stands out.
        std = self.std.masked_fill(self.std.logical_not(), 0.1)
        return (x - self.mean).div_(std).clamp_(-self.clip, self.clip).float()

    def update(self, x: Tensor) -> None:
        x = self.limit(x.to(self.mean.dtype), self.mean, self.std)
        self.count.add_(len(x))
        share = len(x) / int(self.count)
        mean = x.mean(0)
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
        each, _ = torch.broadcast_tensors(self.log_std + 0.5 * math.log(2 * math.pi * math.e), self.mean)
        return each.sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * (z.square() + torch.expm1(2 * log_ratio)) - log_ratio).sum(-1)


class GaussianHead(nn.Module):
    """Makes the actor's output the mean of a Gaussian, and maps actions from [-1, 1] onto the env's bounds."""

    def __init__(self, space: spaces.Box, args: Args) -> None:
        super().__init__()
        self.shape = space.shape
        self.dtype = getattr(torch, str(space.dtype))
        self.num_inputs = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.num_inputs,), float(args.init_log_std)))

        # Where a bound is missing, or is so large that it stands for none, the policy's units are the env's.
        low = space.low.astype(float)
        high = space.high.astype(float)
        has_high = high < args.action_limit
        low = np.where(low > -args.action_limit, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        scales = torch.tensor(np.array([(high + low) / 2, (high - low) / 2, space.low, space.high]))
        self.scales = nn.Buffer(scales.to(finest_float(args)), persistent=False)

    def forward(self, output: Tensor) -> Gaussian:
        return Gaussian(output, self.log_std.clone())  # a copy, so that an update leaves this policy as it is

    def to_env(self, action: Tensor) -> Tensor:
        centre, radius, low, high = self.scales.unbind()
        action = centre + radius * action.reshape(-1, *self.shape)
        if not self.dtype.is_floating_point:
            action = action.round()
        if action.is_mps:  # which has no float64
            return action.clamp(low, high).cpu().to(self.dtype)
        return action.clamp(low, high).to(self.dtype)


Policy = Gaussian
Head = GaussianHead


def make_head(space: Space, args: Args) -> Head:
    if isinstance(space, spaces.Box):
        return GaussianHead(space, args)
    fix = "examples/ppo_mixed_actions.py" if isinstance(space, spaces.Dict | spaces.Tuple) else "ppo_discrete.py"
    raise UserError(f"This script does not take {type(space).__name__} actions. Use {fix}.")


def read_masks(masks: Rows, options: Tensor) -> Tensor:
    """(N, A, K), from each env's mask, which lists the options of all choices in turn."""
    if not isinstance(masks, Tensor):
        size = int(options.sum())
        masks = [np.hstack(mask) if np.ndim(mask[0]) else np.asarray(mask) for mask in masks]
        is_right = all(len(mask) == size and set(mask.tolist()) <= {0, 1} for mask in masks)
        require(is_right, f"An action mask must have {size} entries: booleans, or 0 and 1.")
    allowed = options.expand(len(masks), -1, -1).masked_scatter(options, as_tensor(masks).bool())
    require(not allowed.is_cpu or allowed.any(-1).all(), "An action mask allows no action. End the episode there.")
    return allowed


def masked(policy: Policy, step: Batch) -> Policy:
    if hasattr(step, "allowed") and hasattr(policy, "only"):
        return policy.only(step.allowed)
    return policy


class Soap(torch.optim.Optimizer):
    """Adam, run for each weight matrix in the eigenbases of its gradients' covariances (Vyas et al., 2024)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,  # decoupled, as in AdamW
        *,
        longest_side: int = 512,  # that is rotated
        refresh_every: int = 40,  # steps between new bases
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options | dict(longest_side=longest_side, refresh_every=refresh_every))

    def add_param_group(self, group: dict) -> None:
        unknown = group.keys() - self.defaults.keys() - {"params", "name", "param_names"}
        require(not unknown, f"Soap has no option {unknown}. It has {list(self.defaults)}.")
        super().add_param_group(group)

    @torch.no_grad()
    def step(self, closure: Function = None) -> object:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    grad = weight.grad.flatten(1) if weight.ndim > 2 else weight.grad  # a convolution's, as a matrix
                    direction = self.direction(grad, self.state[weight], group).view_as(weight)
                    if group["weight_decay"]:
                        direction += group["weight_decay"] * weight
                    share = self.state[weight].setdefault("share", getattr(weight, "soap_share", 1))  # see `groups`
                    weight.sub_(direction, alpha=share * float(group["lr"]))
        return loss

    def direction(self, grad: Tensor, state: dict, group: dict) -> Tensor:
        beta1, beta2 = group["betas"]
        if not state:  # a vector has no bases, and so gets plain Adam; nor has a side that would cost too much
            sides = {i: n for i, n in enumerate(grad.shape) if grad.ndim == 2 and 1 < n <= group["longest_side"]}
            state.update(count=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
            state["covariances"] = {i: grad.new_zeros(n, n) for i, n in sides.items()}
            state["bases"] = {i: torch.eye(n).to(grad) for i, n in sides.items()}
        state["count"] += 1
        bases = state["bases"]
        mean = rotate(state["mean"].lerp_(grad, 1 - beta1), bases)
        square = state["square"].lerp_(rotate(grad, bases).square(), 1 - beta2)
        direction = rotate(mean / square.sqrt().add_(group["eps"]), {i: x.T for i, x in bases.items()})
        direction *= state["mean"].bool()  # rotating would move an entry that gets no gradient, such as a pruned one

        for i, covariance in state["covariances"].items():
            rows = grad.T if i else grad
            covariance.addmm_(rows, rows.T, beta=beta2)
        if state["count"] % group["refresh_every"] == 0 or state["count"] in (1, 5, 15):
            new = {i: eigenvectors(x) for i, x in state["covariances"].items()}
            state["square"] = rotate(square, {i: (bases[i].T @ new[i]).square() for i in new})
            state["bases"] = new
        return direction * (math.sqrt(1 - beta2 ** state["count"]) / (1 - beta1 ** state["count"]))


def rotate(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Into a basis for its rows (0), for its columns (1), or both."""
    for i, basis in bases.items():
        x = x @ basis if i else basis.T @ x
    return x


def eigenvectors(matrix: Tensor) -> Tensor:
    return torch.linalg.eigh(matrix.nan_to_num().cpu().double()).eigenvectors.to(matrix)  # MPS has no float64


def make_optimizer(groups: list[dict], args: Args) -> torch.optim.Optimizer:
    if args.optimizer == "soap":
        return Soap(groups, args.learning_rate)
    return torch.optim.Adam(groups, args.learning_rate, eps=1e-5, fused=True)


# ---- Environments ----
class Encoder:
    """Makes a batch of observations one (N, D) tensor, with discrete parts one-hot."""

    most_rows = 4096  # that `scan` takes at once

    def __init__(self, space: Space, args: Args) -> None:
        self.space = space
        self.standardised = args.norm_obs
        self.num_features = spaces.flatdim(space)
        self.shape = (self.num_features,)
        self.dtype = torch.float32
        if args.norm_obs and not all(np.can_cast(box.dtype, np.float32) for box in boxes(space)):
            self.dtype = finest_float(args)  # or 1.7e9 + 1 would lose its 1 before it is standardised

    def __call__(self, batch: Rows) -> Tensor:
        if not isinstance(self.space, spaces.Box) and not isinstance(batch, Tensor):
            batch = flatten(self.space, batch)
        x = as_tensor(batch)
        require(x.shape[1:].numel() == self.num_features, "Expected a batch of observations of the space's shape.")
        return x.reshape(-1, *self.shape).to(self.dtype)

    def cnns(self, normaliser: Normaliser | None, layer_init: Callable) -> list[nn.Module]:
        return []  # only an encoder of images has any


def flatten(space: Space, batch: Rows) -> np.ndarray:
    """As Gymnasium flattens each observation, but a Dict's Boxes for all envs at once."""
    match space:
        case spaces.Dict():
            return np.hstack([flatten(part, [obs[key] for obs in batch]) for key, part in space.items()])
        case spaces.Box():
            return np.array(batch, space.dtype).reshape(len(batch), -1)
    return np.array([spaces.flatten(space, obs) for obs in batch])


def make_encoder(space: Space, args: Args) -> Encoder:
    images = [box for box in boxes(space) if is_image(box, args.obs_encoding)]
    if additions:
        return additions.encoder(Encoder(space, args), images, args)  # also takes images, and a vector env's batches
    require(not images, f"An image {NEEDS_PACKAGE}")
    return Encoder(space, args)


def is_image(box: spaces.Box, encoding: str, least_side: int = 8, camera_side: int = 36) -> bool:
    """Bytes or bits from `least_side` up. Other numbers need channels, and a bound or the size of a camera's frame."""
    side = max((min(pair) for pair in pairwise(box.shape)), default=0)
    if encoding != "auto":
        return encoding != "flat" and side > 0
    is_bounded = 0 < box.high.max() < 1e18  # a larger bound stands for none
    is_picture = len(box.shape) > 2 and (is_bounded or side >= camera_side)
    return side >= least_side and (box.dtype in (np.uint8, bool) or is_picture)


class Envs:
    """Steps envs in turn, and resets each as its episode ends. `obs` and `infos` are those to act on next."""

    whole_episodes = False  # whether training waits for each episode's end
    step_cap = 10_000  # the longest episode that we wait for, in an env with no time limit
    fixed_args: dict = {}  # the arguments that the envs decide, as a vector env does `num_envs`

    def __init__(self, envs: list[gym.Env], args: Args) -> None:
        self.envs = envs
        self.args = args
        self.num_envs = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.has_mask_method = envs[0].has_wrapper_attr("action_masks")
        self.global_step = 0
        self.ended: list[dict] = []  # the episodes that `Run` has yet to log

    @classmethod
    def prepare(cls, env: gym.Env, args: Args, training: bool) -> gym.Env:
        """Gives an env its time limit and its `Scorer`."""
        must_end = cls.whole_episodes or not training
        has_limit = "<TimeLimit" in lineage(env) or getattr(env.spec, "max_episode_steps", None)
        if args.max_episode_steps or (must_end and not has_limit):
            env = gym.wrappers.TimeLimit(env, args.max_episode_steps or cls.step_cap)
        return env if env.has_wrapper_attr("episode_score") else with_scorer(env)

    def reset(self, seeds: Sequence[int]) -> None:
        starts = [env.reset(seed=int(seed)) for env, seed in zip(self.envs, seeds, strict=True)]
        self.obs = [obs for obs, _ in starts]
        self.infos = [info for _, info in starts]
        self.starting = [True] * self.num_envs
        require(self.envs[0].action_space == self.action_space, "A reset changed the action space. Reset in make_env.")

    def masks(self) -> Extra:
        """The actions that each env allows, if it says."""
        if not self.args.action_masks or isinstance(self.action_space, spaces.Box):
            return None
        for source in (self.infos, self.obs):
            if isinstance(source[0], dict) and "action_mask" in source[0]:
                return [entry.get("action_mask", [None]) for entry in source]
        if self.has_mask_method:
            return [env.get_wrapper_attr("action_masks")() for env in self.envs]
        return None

    def step(self, actions: Rows) -> tuple:
        self.global_step += self.num_envs
        outcomes = [self.step_one(i, action) for i, action in enumerate(actions)]
        reward, next_obs, terminated, truncated, infos = map(list, zip(*outcomes, strict=True))
        return reward, next_obs, terminated, truncated, True, infos  # as `Agent.observe` takes them

    def step_one(self, i: int, action: object) -> tuple:
        env = self.envs[i]
        obs, reward, terminated, truncated, info = env.step(action)
        self.obs[i] = obs
        self.infos[i] = info
        self.starting[i] = bool(terminated or truncated)
        if terminated or truncated:
            obs = copy.deepcopy(obs)  # the reset may write over these
            info = dict(info)
            score = env.get_wrapper_attr("episode_score")
            self.obs[i], self.infos[i] = env.reset()
            # A reset that reaches the Scorer makes a new score. After a lost life, a wrapper keeps it from doing so.
            if env.get_wrapper_attr("episode_score") is not score:
                self.ended.append(score | {"step": self.global_step, "info": info})
        return reward, obs, bool(terminated), bool(truncated), info

    call = gym.vector.SyncVectorEnv.call
    get_attr = gym.vector.SyncVectorEnv.get_attr

    def set_attr(self, name: str, values: object) -> None:
        """One value for all, or a list with one for each env."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        for env, value in zip(self.envs, each, strict=True):
            if not env.set_wrapper_attr(name, value, force=False):
                setattr(env.unwrapped, name, value)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Scorer(gym.Wrapper):
    """Sums an episode's rewards, unless the env ends it with a score of its own in info["episode"]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episode_score: dict = {}
        self.gave_scores: set[bool] = set()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.episode_score = {"return": 0.0, "length": 0}
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        score = self.episode_score
        score["return"] += np.asarray(reward).item()
        score["length"] += 1
        if terminated or truncated:
            own = info.get("episode")
            has_own = isinstance(own, dict) and np.size(own.get("r", ())) == 1
            if has_own:
                score["return"] = np.asarray(info["episode"]["r"], float).item()
                score["length"] = np.asarray(info["episode"].get("l", score["length"]), int).item()
            if not truncated:
                self.gave_scores.add(has_own)
            require(len(self.gave_scores) < 2, 'Give info["episode"] at every end. End a lost life in a wrapper.')
        return obs, reward, terminated, truncated, info


def lineage(env: gym.Env) -> str:
    """As str(env), but it also names each wrapper's base classes."""
    if not isinstance(env, gym.Wrapper):
        return str(env)
    return "".join(f"<{kind.__name__}" for kind in type(env).__mro__) + lineage(env.env)


def with_scorer(env: gym.Env) -> gym.Env:
    """It goes beneath these wrappers, because what lies beneath them is the true env."""
    if isinstance(env, gym.Wrapper) and re.search("<(RecordEpisodeStatistics|Monitor|NormalizeReward)<", lineage(env)):
        env.env = with_scorer(env.env)
        return env
    return Scorer(env)


def new_env(env_fn: Function | gym.Env, args: Args, training: bool) -> gym.Env:
    """An env_fn gets `training` if it has that parameter, and the run's `args` if it requires them."""
    make = env_fn or make_env
    if not callable(make):
        return make
    given: dict = {}
    for name, x in signature(make).parameters.items():
        if name == "training":
            given[name] = training
        if name == "args" and x.default is x.empty and x.kind != x.VAR_POSITIONAL:
            given[name] = copy.deepcopy(args)
    env = cast(gym.Env, make(**given))  # or a batch of them
    require(args.num_envs <= 65_536 or hasattr(env, "num_envs"), "--num-envs: over 65,536 is too many separate envs.")
    if training and "args" not in given and args.env_id == Args.env_id:  # do not name an env that the run never saw
        args.env_id = getattr(getattr(env, "spec", None), "id", type(getattr(env, "unwrapped", env)).__name__)
    return env


def make_envs(env_fn: Function | gym.Env, args: Args, training: bool = True) -> Envs:
    if additions:
        return additions.envs(Envs, new_env, env_fn, args, training)  # also wrappers, replay, workers and vector envs
    envs = []
    for _ in range(args.num_envs if training else 1):
        env = new_env(env_fn, args, training)
        require(not hasattr(env, "num_envs"), f"A vector env {NEEDS_PACKAGE}")
        require("<NormalizeObservation" not in lineage(env), "NormalizeObservation is not saved. Use --norm-obs.")
        envs.append(Envs.prepare(env, args, training))
    require(len({id(env.unwrapped) for env in envs}) == len(envs), "env_fn must make a new env at each call.")
    return Envs(envs, args)


def evaluate(agent: Agent, env: gym.Env | Envs, episodes: int, seed: int, deterministic: bool = True) -> list[float]:
    """The returns of some episodes. It has its own random numbers, so it never changes training."""
    with own_streams(int(seed), agent.device):
        envs = cast(Envs, env) if hasattr(env, "ended") else make_envs(env, agent.args, training=False)
        require_spaces(agent, (envs.observation_space, envs.action_space))
        envs.reset([seed])
        while len(envs.ended) < episodes:
            envs.step(agent.predict_batch(envs.obs, deterministic, envs.masks(), envs.starting))
    return [episode["return"] for episode in envs.ended]


# ---- Logs and checkpoints ----
# This section is bookkeeping, which a reader may skip.
FORMAT_VERSION = 5
SOURCE = Path(__file__).read_bytes()
SCRIPT = {"script": Path(__file__).name, "script_hash": sha256(SOURCE).hexdigest()}
FREE = "resume run_dir typed cuda device track".split()  # these change nothing that is learnt, so a resume may
SECRET = r"""(?xi)
    (token|secret|passw(or)?d|passphrase|credential|auth(orization)?|(api|access|secret|private|license).?keys?
        |(?<!obs)(?<!sort|info|goal)(?<!state|image)(?<!observation)[-_?&]key(?!s))  # such a name,
    (?!(?<=token)s\W+\d)s?  # but not a count such as max_tokens=5,
    (['"]?\s*[=:]|['"],(?=\s*['"][^'"]*['"][])]))\s*  # as in name=, 'name': or the pair ('name', 'value'),
    (?!\s|None|True|False|''|""|\(\)|\[\]|\{\})  # with a value;
    |://[^/\s@]+@  # or a URL with a login
"""


class Run:
    """A run's directory. After each update it evaluates, logs and saves, if that is due."""

    def __init__(self, agent: Agent, functions: dict, saved: dict, on_iteration: Function = None) -> None:
        args = agent.args
        self.agent = agent
        self.on_iteration = on_iteration
        self.eval_env_fn = functions["eval_env_fn"] if callable(functions["eval_env_fn"]) else functions["env_fn"]
        self.saved = saved if args.resume else {}
        self.extras: additions.Extras | None = None  # episodes.csv, best.pt, video, checks and exact resume

        named = functions | {"on_iteration": on_iteration}
        origin = {name: getattr(x, "__name__", type(x).__name__) for name, x in named.items() if x}
        origin |= SCRIPT | {"format_version": FORMAT_VERSION, "run_id": os.urandom(4).hex()}
        self.config = self.saved.get("config", origin) | asdict(args) | {"device": str(agent.device)}
        name = re.sub(r"[^\w.-]", "-", "{env_id}__{exp_name}__{seed}__{run_id}".format(**self.config))
        self.dir = Path(args.resume or args.run_dir or f"runs/{name}")

        blank = dict(seconds=0.0, episodes=0, rows=0, recent=[], unlogged=[], to_evaluate={}, summary={"warnings": []})
        self.progress = SimpleNamespace(**self.saved.get("progress", blank))
        self.last_step = agent.global_step
        self.began = perf_counter()

    def start(self, cleanup: ExitStack) -> None:
        """All that may refuse the run comes before anything is written."""
        args = self.agent.args
        self.agent.run_dir = self.dir
        require(args.batch_size <= args.total_timesteps, f"--total-timesteps must be at least {args.batch_size:,}.")
        if self.last_step >= args.total_steps and not self.progress.to_evaluate:
            print(f"{self.dir} is already finished. To extend it, give a larger --total-timesteps.")
            return
        found = [path.name for path in self.dir.glob("*") if path.suffix in (".pt", ".json", ".jsonl")]
        require(self.saved or not found, f"{self.dir} already holds {found}. Give --resume, or another --run-dir.")
        self.start_envs()
        self.wandb = cleanup.enter_context(self.open_wandb()) if args.track else None

        self.open_logs(cleanup)
        if self.extras:
            self.extras.start()
        self.began = perf_counter() - self.progress.seconds
        if self.progress.to_evaluate:  # it was stopped in the course of that
            self.report(self.progress.to_evaluate)

    def start_envs(self) -> None:
        args = self.agent.args
        step = self.agent.global_step
        seeds = [derive_seed(args.seed, f"env {i} {step or ''}".strip()) for i in range(self.agent.envs.num_envs)]
        self.agent.envs.global_step = step
        self.agent.envs.reset(seeds)
        if additions:
            self.extras = additions.Extras(self, seeds)  # at a resume, it brings the envs back to where they were
            self.config |= self.extras.config
        elif self.saved:
            self.progress.summary["warnings"].append(f"The resume at step {step} is not exact: it has fresh episodes.")

    def open_wandb(self) -> AbstractContextManager:
        args = self.agent.args
        wandb = self.extras.wandb if self.extras else import_module("wandb")  # the former survives a failure of W&B
        label = self.config.get("label", f"{args.env_id} {args.exp_name}")  # the package adds the changed flags
        setting = {name: x for name, x in self.config.items() if name not in (*FREE, "seed", "run_id")}
        setting_id = self.config.get("setting_id", sha256(str(setting).encode()).hexdigest()[:8])
        run = wandb.init(
            entity=args.wandb_entity,
            project=args.wandb_project_name,
            group=args.wandb_group or os.getenv("WANDB_RUN_GROUP") or f"{label[:118]} {setting_id}",
            name=f"{label} seed={args.seed}",
            id=self.config["run_id"],
            config=self.config,
            resume="allow",
        )
        run.define_metric("*", step_metric="global_step")
        return run

    def open_logs(self, cleanup: ExitStack) -> None:
        (self.dir / "source").mkdir(parents=True, exist_ok=True)
        log = self.dir / "metrics.jsonl"
        log.touch(exist_ok=bool(self.saved))  # of two runs that start together, the second fails here
        self.save("checkpoint.pt")
        if not self.saved:
            self.write(f"source/{SCRIPT['script']}", SOURCE)
        self.write("config.json", json.dumps(self.config, indent=2, default=str).encode())
        rows = log.read_bytes().splitlines()[: self.progress.rows]  # a killed run may have logged past its checkpoint
        self.write(log.name, b"".join(row + b"\n" for row in rows))
        unlogged = self.last_step if self.progress.to_evaluate else self.last_step + 1
        self.board = cleanup.enter_context(SummaryWriter(self.dir, purge_step=unlogged))
        bar = tqdm(total=self.agent.args.total_steps, initial=self.last_step, disable=None if additions else False)
        self.bar = cleanup.enter_context(bar)

    def record(self, metrics: Metrics) -> None:
        agent = self.agent
        if agent.latest and (self.last_step == 0 or self.due(agent.args.log_every)):
            require_one_critic(agent, agent.latest[0])
        episodes = agent.envs.ended
        agent.envs.ended = []
        metrics = self.describe(episodes) | metrics
        has_news = self.extras is not None and self.extras.record(metrics, episodes)
        if agent.args.eval_episodes and self.due(agent.args.eval_every):
            self.progress.to_evaluate = metrics
            self.progress.seconds = perf_counter() - self.began
            self.save("checkpoint.pt")  # first, because the evaluation env may fail
        self.report(metrics, has_news)
        agent.latest = None  # the next rollout needs the memory

    def describe(self, episodes: list[dict]) -> Metrics:
        progress = self.progress
        returns = [episode["return"] for episode in episodes]
        progress.episodes += len(returns)
        progress.unlogged += returns
        progress.recent = (progress.recent + returns)[-100:]
        metrics = {"charts/episodes": progress.episodes}
        if progress.unlogged:
            metrics["charts/episodic_return"] = sum(progress.unlogged) / len(progress.unlogged)
        if progress.recent:
            metrics["charts/episodic_return_100"] = sum(progress.recent) / len(progress.recent)
        return metrics

    def report(self, metrics: Metrics, has_news: bool = False) -> None:
        args = self.agent.args
        names = set(metrics)
        if self.progress.to_evaluate:
            if self.agent.global_step >= args.total_steps:  # at the end, as the most likely action alone can get stuck
                metrics["eval/return_sampled"] = self.evaluate(self.eval_env_fn, args, deterministic=False)
            metrics["eval/return"] = self.evaluate(self.eval_env_fn, args, args.eval_deterministic)
            self.progress.to_evaluate = {}
        with self.extras.reviewing(metrics) if self.extras else ExitStack():  # holds an exception until we have saved
            if self.on_iteration:
                self.on_iteration(self.agent, metrics)
        self.progress.seconds = perf_counter() - self.began
        row = {}
        if has_news or set(metrics) != names or self.due(args.log_every):  # a new name is a result that cannot wait
            row = self.log(metrics)
        if self.due(args.checkpoint_every):
            self.save("checkpoint.pt")
        if row and self.wandb:
            self.wandb.log(row)
        if self.extras:
            self.extras.report(row)
        self.bar.update(self.agent.global_step - self.last_step)
        self.last_step = self.agent.global_step

    def due(self, every: int) -> bool:
        """At each multiple of `every`, and at the end."""
        step = self.agent.global_step
        return step >= self.agent.args.total_steps or (every > 0 and step // every > self.last_step // every)

    def evaluate(self, env_fn: Function, args: Args, deterministic: bool) -> float:
        began = perf_counter()
        seed = derive_seed(args.seed, "evaluation")
        with own_streams(seed, self.agent.device), closing(make_envs(env_fn, args, training=False)) as envs:
            returns = evaluate(self.agent, envs, args.eval_episodes, seed, deterministic)
        self.began += perf_counter() - began  # off the training clock
        return float(np.mean(returns))

    def log(self, metrics: Metrics) -> Metrics:
        progress = self.progress
        step = self.agent.global_step
        row = {"global_step": step, "charts/SPS": step / progress.seconds, "charts/train_seconds": progress.seconds}
        row |= {name: float(x) for name, x in metrics.items()}
        with (self.dir / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        for name in row.keys() - {"global_step"}:
            self.board.add_scalar(name, row[name], step)
        progress.rows += 1
        progress.unlogged = []
        progress.summary.update(
            self.extras.summary if self.extras else {},
            global_step=step,
            train_seconds=progress.seconds,
            train_return=row.get("charts/episodic_return_100"),
            eval_return=row.get("eval/return"),
            eval_return_sampled=row.get("eval/return_sampled"),
        )
        self.bar.set_postfix({"return": row.get("charts/episodic_return_100")}, refresh=False)
        return row

    def save(self, name: str) -> None:
        if not self.agent.args.save_model:
            return
        extras = self.extras.states() if self.extras else {"probe": probe(self.agent, self.agent.envs.obs[:4])}
        checkpoint = {
            "format_version": FORMAT_VERSION,
            "algorithm": ALGORITHM,
            "global_step": self.agent.global_step,
            "extras": pack(extras),
            "config": pack(self.config),
            "progress": pack(vars(self.progress)),
            "spaces": pack((self.agent.observation_space, self.agent.action_space)),
            "agent": self.agent.state_dict(),
        }
        content = io.BytesIO()
        torch.save(checkpoint, content)
        self.write(name, content.getvalue())

    def finish(self) -> None:
        if not (self.dir / "summary.json").exists():
            self.write("summary.json", json.dumps(self.progress.summary, indent=2).encode())

    def write(self, name: str, content: bytes) -> None:
        draft = self.dir / f"{name}.tmp"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.dir / name)  # at once, so a kill leaves the earlier file whole


def settle_args(given: Args, functions: dict) -> tuple[Args, dict]:
    """The run's own copy of the arguments, and the checkpoint to start from, if any."""
    args = copy.deepcopy(given)
    saved = {}
    if args.resume:
        saved = read_checkpoint(args.resume)
        is_same_dir = Path(args.run_dir or args.resume).resolve() == Path(args.resume).resolve()
        require(is_same_dir, f"--run-dir {args.run_dir} contradicts --resume, which goes on in the run's own.")
        take_saved_args(args, saved["config"])
    if additions:
        return args.completed(given, saved, read_checkpoint)  # with --init-from, and checked against this machine
    require("surroundings" not in saved.get("extras", ()), f"Resuming a run that had the package {NEEDS_PACKAGE}")
    require(not isinstance(functions["eval_env_fn"], dict), f"A dict as eval_env_fn {NEEDS_PACKAGE}")
    require(not re.search(SECRET, str(asdict(args))), f"Keeping a flag's secret out of the logs {NEEDS_PACKAGE}")
    return args, saved


def take_saved_args(args: Args, config: dict) -> None:
    """An argument that was not given takes the run's value. One that was must agree with it."""
    device = args.device
    for name, default in asdict(type(args)()).items():
        now = getattr(args, name)
        before = config.get(name, default)
        if now == default and name not in (*args.typed, "typed"):
            setattr(args, name, before)
        elif name == "total_timesteps" and now > before:
            require(additions, f"Extending a run {NEEDS_PACKAGE}")
        elif name not in FREE and not (additions and args.may_change(name, before)):
            require(now == before, f"--{name.replace('_', '-')} contradicts the saved run's {before}.")
    if args.cuda or config["cuda"]:  # the run saved what --cuda found on its machine
        args.device = device


def make_agent(given: tuple[Space, Space], args: Args, functions: dict, saved: dict) -> Agent:
    """A new agent for these spaces, or the saved one."""
    missing = [name for name in functions if name in saved.get("config", ()) and not functions[name]]
    require(not missing, f"This run was given {missing}. Use its own program, or pass the same again from Python.")
    torch.set_num_threads(int(os.getenv("OMP_NUM_THREADS", 1)))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    model = None
    if functions["model_fn"]:
        seed_torch(derive_seed(args.seed, "agent"), CPU)
        model = functions["model_fn"](*given, args)
        model.random_state = torch.get_rng_state()  # the agent goes on from it, as after making the model itself
    agent = (functions["agent_fn"] or Agent)(*given, args, model)
    require(not agent.global_step, "agent_fn must make a new agent. To go on from a run, give --resume or --init-from.")
    if args.cuda and not args.device and not torch.cuda.is_available():
        print("--cuda: no GPU is available, so this runs on the CPU.")
    if saved:
        require_spaces(agent, saved["spaces"])
        if additions:
            additions.restore(agent, saved, SCRIPT)  # if the weights compute here what they did in training
        else:
            restore(agent, saved)
    return agent


def restore(agent: Agent, saved: dict) -> None:
    before = saved["extras"]["probe"]
    try:
        agent.load_state_dict(saved["agent"])
        torch.testing.assert_close(probe(agent, before["obs"])["outputs"], before["outputs"], rtol=1e-3, atol=1e-3)
    except (AssertionError, AttributeError, RuntimeError):
        raise UserError(f"This run's weights do not fit. Open it with its source/{saved['config']['script']}") from None


@torch.no_grad()
def probe(agent: Agent, obs: list) -> dict:
    """What the weights compute for some observations. A checkpoint holds no code, so it knows its script by this."""
    with own_streams(0, agent.device), agent.eval_mode():
        step = agent.new_step(obs, None)
        policy = agent.policy(step, training=False)
        mode = policy.mode()
        action = mode if mode.is_floating_point() else 0 * mode  # a tie between discrete ones may go either way
        outputs = [policy.log_prob(action), agent.model.head.to_env(action)]
        with suppress(RuntimeError):  # a critic of your own may need more than the observation
            outputs.append(agent.model.value(agent.tensor(step.obs)))
    return {"obs": obs, "outputs": [x.cpu().double() for x in outputs]}


def require_spaces(agent: Agent, given: Sequence[Space]) -> None:
    own = (agent.observation_space, agent.action_space)
    fits = own == tuple(given) and str(own) == str(tuple(given))  # a Dict's keys must be in the same order too
    require(fits, "The env's spaces or their bounds are not those that the policy was made for. Use its own env.")


def refuse_ignored_changes(agent: Agent) -> None:
    for name in agent.READ_ONCE:
        if getattr(agent.args, name, None) != getattr(agent.first_args, name, None):
            raise UserError(f"agent.args.{name} is read only once. Give it at the start, or set agent.learning_rate.")
    for optimizer in agent.optimizers:  # a group's own rate would outrank the one in AdamW(agent.groups(), lr=...)
        group = optimizer.param_groups[0]
        rate = optimizer.defaults.get("lr", agent.args.learning_rate)
        first_rate = group.get("initial_lr", group.get("full_lr", group["lr"]))
        is_outranked = first_rate == agent.args.learning_rate != rate
        is_given = all(rate is not default for default in type(optimizer).__init__.__defaults__ or ())  # not left out
        require(not (is_outranked and is_given), "agent.groups() outranks the optimiser's `lr`. Give --learning-rate.")


@torch.no_grad()
def require_one_critic(agent: Agent, step: Batch) -> None:
    with own_streams(0, agent.device), agent.eval_mode():
        gap = (agent.values(step) - agent.forward(step)[1]).abs().max()
    require(not gap > 1e-3, "`values` does not give the values that `forward` does. Change both.")


def read_checkpoint(run: str | Path) -> dict:
    path = Path(run, "checkpoint.pt") if Path(run).is_dir() else Path(run)
    require(path.is_file(), f"{path} is missing. Give a run that has saved, or start it again with --run-dir.")
    if additions:
        saved = additions.migrate(path, FORMAT_VERSION)
    else:
        saved = torch.load(path, "cpu", weights_only=True)
    require(saved.get("format_version") == FORMAT_VERSION, f"The format of {path} {NEEDS_PACKAGE}")
    require(saved["algorithm"] == ALGORITHM, f"{run} was written by {saved['algorithm']}.py. Open it with that.")
    for key in ("spaces", "extras"):
        saved[key] = unpack(saved[key])
    return saved


def load(run_dir: str | Path, model_fn: Function = None, device: str = "cpu", agent_fn: Function = None) -> Agent:
    saved = read_checkpoint(run_dir)
    args = Args()
    for name, value in (saved["config"] | {"device": device, "compile": False}).items():
        setattr(args, name, value)  # with any that a subclass added
    with own_streams(0, torch.device(device)):
        return make_agent(saved["spaces"], args, {"model_fn": model_fn, "agent_fn": agent_fn}, saved)


SPACE_ARGUMENTS = {
    "Box": "low high dtype",
    "Discrete": "n start dtype",
    "MultiDiscrete": "nvec start dtype",
    "MultiBinary": "n",
    "Dict": "spaces",
    "Tuple": "spaces",
}


def pack(x: object) -> object:
    """As tensors and plain data, which load without running any code."""
    match x:
        case _ if hasattr(x, "state_dict"):
            return {"<state>": pack(x.state_dict())}
        case Space():
            kind = next(kind for kind in SPACE_ARGUMENTS if isinstance(x, getattr(spaces, kind)))
            values = vars(x) | {"dtype": str(x.dtype)}
            return {"<space>": kind} | {name: pack(values[name]) for name in SPACE_ARGUMENTS[kind].split()}
        case Tensor():
            return x.detach().to("cpu", copy=True)
        case np.ndarray() if x.dtype.kind in "biuf":
            return {"<array>": torch.tensor(x.copy())}
        case np.generic():
            return x.item()
        case dict() if not hasattr(x, "__missing__"):
            return {pack(key): pack(value) for key, value in x.items()}
        case list() | tuple() if type(x) in (list, tuple):
            return type(x)(map(pack, x))
        case _ if type(x) in (bool, int, float, str, bytes, type(None)):
            return x
    if additions:
        return additions.pack(x, pack)
    require(callable(x), f"Unless it is in Agent.UNSAVED, saving a {type(x).__name__} {NEEDS_PACKAGE}")
    return {"<other>": None}


def unpack(saved: object, current: object = None, device: str | torch.device = "cpu") -> object:
    """Undo `pack`. A module or a parameter is filled in place, because an optimiser refers to it."""
    match saved:
        case {"<state>": state}:
            current.load_state_dict(unpack(state))  # type: ignore[attr-defined]
            return current
        case {"<space>": "Dict", "spaces": parts}:
            return spaces.Dict(unpack(parts), sort_keys=False)  # type: ignore[arg-type]
        case {"<space>": kind, **arguments}:
            return getattr(spaces, kind)(**unpack(arguments))  # type: ignore[arg-type]
        case Tensor() if isinstance(current, Tensor) and current.requires_grad:
            current.data.copy_(saved)
            return current
        case Tensor():
            return saved.to(getattr(current, "device", device), copy=True)
        case {"<array>": array}:
            return array.numpy().copy()
        case {"<other>": kind}:
            return additions.unpack(saved, current, device, unpack, Batch) if additions and kind else current
        case dict():
            return {key: unpack(x, cast(dict, current or {}).get(key), device) for key, x in saved.items()}
        case list() | tuple():
            pairs = zip_longest(saved, cast(list, current or [])[: len(saved)])
            return type(saved)(unpack(x, now, device) for x, now in pairs)
    return saved


# ---- Helpers ----
NEEDS_PACKAGE = "needs the plainpg package: `pip install .` in its repository."
CPU = torch.device("cpu")


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def as_tensor(x: object) -> Tensor:
    """Always a copy, because envs may write each step into the same buffers."""
    return x.detach().clone() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def in_kind(actions: Tensor, obs: Rows) -> Rows:
    """As a tensor on the observations' device, or as an array."""
    while isinstance(obs, dict):
        obs = next(iter(obs.values()))
    return actions.to(obs.device) if isinstance(obs, Tensor) else actions.numpy(force=True)


def stack(steps: list[Batch]) -> Batch:
    return Batch(**{name: torch.stack([torch.as_tensor(vars(x)[name]) for x in steps]) for name in vars(steps[0])})


def standardise(x: Tensor, live: Tensor) -> Tensor:
    return (x - x[live].mean()) / (x[live].std(correction=0) + 1e-8)


def average(history: list[Parts]) -> Metrics:
    """Each part's mean, over the gradient steps that gave it."""
    names = dict.fromkeys(name for parts in history for name in parts)
    return {name: torch.stack([x[name] for x in history if name in x]).float().mean().item() for name in names}


def read_info(infos: Extra, *keys: str) -> Tensor:
    """Each env's info[key][key]..., or NaN if there is none."""
    if isinstance(infos, dict):
        require(additions, f"Reading a vector env's infos {NEEDS_PACKAGE}")
        return additions.read_info(infos, keys)
    for key in keys:
        infos = [info.get(key) if isinstance(info, dict) else None for info in infos or ()]
    return torch.tensor(np.array(infos, np.float32))


def boxes(space: Space) -> list[spaces.Box]:
    if isinstance(space, spaces.Box):
        return [space]
    parts = space.values() if isinstance(space, spaces.Dict) else getattr(space, "spaces", ())  # or a Tuple's
    return [box for part in parts for box in boxes(part)]


def finest_float(args: Args) -> torch.dtype:
    return torch.float32 if "mps" in str(args.device) else torch.float64


def derive_seed(seed: int, purpose: str) -> int:
    """An independent seed for each purpose. With seed + i, runs 1 and 2 would share most of their envs."""
    return int(np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode())).generate_state(1)[0])


def seed_torch(seed: int, device: torch.device) -> None:
    if device == CPU:
        torch.default_generator.manual_seed(seed)  # which touches no GPU
    else:
        torch.manual_seed(seed)


def own_streams(seed: int, device: torch.device = CPU) -> ExitStack:
    """Seeds Python, NumPy and torch. When it is left, they go on from where they were."""
    restore = ExitStack()
    restore.callback(random.setstate, random.getstate())
    restore.callback(np.random.set_state, np.random.get_state())
    restore.enter_context(torch.random.fork_rng([] if device == CPU else [device], device_type=device.type))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)
    return restore


def program_name() -> str:
    """That of the file that was run, or in a notebook that of this one."""
    path = Path(getattr(sys.modules["__main__"], "__file__", ""))
    is_own = path.suffix == ".py" and path.stem != "__main__" and "site-packages" not in path.parts
    return path.stem if is_own else Path(__file__).stem


def parse_args(words: list[str], args_type: type[Args]) -> Args:
    """A count may be written as 1e5, and a dict as JSON."""
    count = PrimitiveConstructorSpec(1, "INT", lambda x: int(str(Fraction(x[0]))), np.isscalar, lambda x: [str(x)])
    table = PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), lambda x: True, lambda x: [str(x)])
    types = ConstructorRegistry()
    types.primitive_rule(lambda field: {int: count, dict: table}.get(getattr(field.type, "__origin__", field.type)))
    if additions:
        args = tyro.cli(args_type, args=args_type.respell(words), registry=types)  # such as --cuda true
    else:
        args, unknown = tyro.cli(args_type, args=words, registry=types, return_unknown_args=True)
        require(not unknown, f"{''.join(unknown[:1])} is mistyped, or {NEEDS_PACKAGE}")
    require(isinstance(args.env_kwargs, dict), """--env-kwargs takes a JSON dict, such as '{"g": 15}'.""")
    flags = [word for word in words if word.startswith("--")]
    args.typed = tuple(re.sub("^--(no[-_])?|=.*", "", flag).replace("-", "_") for flag in flags)
    if args.classic:  # tyro gives every field, so make them again without those that were not typed
        untyped = CLASSIC.keys() - args.typed
        return args_type(**{x.name: getattr(args, x.name) for x in fields(args) if x.name not in untyped})
    return args


def main(argv: list | None = None, args_type: type = Args, train: Callable = train, **functions: Callable) -> None:
    plain_errors = (UserError,) if additions else (UserError, gym.error.Error, OSError, ModuleNotFoundError)
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv, args_type)
        if additions and args.evaluate:
            additions.evaluate(args, functions, read_checkpoint, make_agent, Run)
        else:
            train(args, **functions)
    except plain_errors as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
