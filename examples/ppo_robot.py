"""PPO for a task of mjlab or Isaac Lab, with the recipe that is usual for legged robots.

The actor sees its own group of observations and the critic its own, which may hold what only a simulator knows.
The learning rate is not annealed: it falls when a gradient step finds the policy far from the one that acted, and
rises when it finds it near. Rudin et al. (2022), https://arxiv.org/abs/2109.11978
Two things depart from their recipe: the critic has LayerNorm, and the KL that the rate aims at falls to zero.

    python -m examples.ppo_robot --env-id Mjlab-Velocity-Flat-Unitree-Go1 --cuda

An id such as my_task:make names a function of (num_envs, device) that gives any other simulator, an RSL-RL VecEnv say.
If it has a parameter `seed` it gets the run's, which MuJoCo Playground needs: it can be seeded only as it is made.
"""

import atexit
import importlib.util
import inspect
import pkgutil
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import torch
from gymnasium import Space, spaces
from torch import nn

import ppo_continuous as ppo
from examples import ppo_privileged
from plainpg.toolkit import CRITIC_GROUPS, actor_group


@dataclass
class Args(ppo_privileged.Args):
    env_id: str = "Mjlab-Cartpole-Swingup"  # a task of mjlab or Isaac Lab; --env-kwargs set fields of its config
    total_timesteps: int = 100_000_000  # env steps to train for, summed over the envs
    optimizer: Literal["soap", "adam"] = "adam"  # SOAP is Adam in a basis that follows the gradients
    learning_rate: float = 1e-3  # Adam's first step size
    anneal_lr: bool = False  # lower the step size linearly to zero, instead of adapting it
    desired_kl: float = 0.01  # the step size adapts to keep the KL within a factor of two of this
    anneal_kl: bool = True  # lower that KL linearly to zero, or large last steps may undo the policy
    num_envs: int = 4096  # envs stepped side by side
    num_steps: int = 24  # steps of each env in a rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 5  # passes over each rollout
    recompute_advantages: bool = False  # with the newer critic, before each epoch
    target_kl: float | None = None  # skip the remaining epochs once the policy has moved this far
    ent_coef: float = 0.01  # weight of the entropy bonus
    max_grad_norm: float | None = 1.0  # scale the gradient down to this norm
    actor_layers: tuple[int, ...] = (512, 256, 128)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (512, 256, 128)  # widths of the critic's hidden layers
    activation: Literal["tanh", "relu", "elu", "silu"] = "elu"  # follows each hidden layer
    init_log_std: float = 0.0  # the Gaussian's first log std, in the task's units
    checkpoint_every: int = 5_000_000  # env steps between checkpoints; 0: at the end
    eval_episodes: int = 100  # episodes in an evaluation


def env_fn(args: Args) -> object:
    has_gpu = args.cuda and torch.cuda.is_available()
    device = args.device or ("cuda:0" if has_gpu else "cpu")
    changes = dict(args.env_kwargs)
    render_mode = changes.pop("render_mode", "rgb_array" if args.capture_video else None)
    if re.fullmatch(r"[\w.]+:\w+", args.env_id):
        make = pkgutil.resolve_name(args.env_id)
        seed = {"seed": args.seed} if "seed" in inspect.signature(make).parameters else {}
        env = make(args.num_envs, device, **seed | changes)
        is_playground = type(env).__module__.startswith("mujoco_playground")
        ppo.require(seed or not is_playground, f"Give {args.env_id} a parameter `seed`, or all seeds start alike.")
        return env
    if importlib.util.find_spec("mjlab"):
        import mjlab.tasks  # noqa: F401
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import list_tasks, load_env_cfg

        if args.env_id in list_tasks():
            return ManagerBasedRlEnv(configured(load_env_cfg(args.env_id), args, changes), device, render_mode)
    if importlib.util.find_spec("isaaclab"):
        from isaaclab.app import launch_simulation
        from isaaclab_tasks.utils import parse_env_cfg

        cfg = configured(parse_env_cfg(args.env_id, device=device), args, changes)
        running = ExitStack()
        atexit.register(running.close)  # a process holds one simulation, which must outlive its env
        running.enter_context(launch_simulation(cfg, {"device": device, "enable_cameras": bool(render_mode)}))
        return gym.make(args.env_id, cfg=cfg, render_mode=render_mode)
    raise ppo.UserError(f"--env-id {args.env_id} is no task of an installed mjlab or Isaac Lab. Check both.")


def configured(cfg: object, args: Args, changes: dict) -> object:
    """A change's name may have dots, as `rewards.action_rate.weight` has."""
    for name, value in ({"scene.num_envs": args.num_envs, "seed": args.seed} | changes).items():
        *path, last = name.split(".")
        holder = cfg
        for key in path:
            holder = holder.get(key) if isinstance(holder, dict) else getattr(holder, key, None)
        ppo.require(hasattr(holder, last), f"--env-kwargs: the task's config has no field `{name}`.")
        setattr(holder, last, value)
    return cfg


class Model(ppo_privileged.Model):
    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        args.actor_keys = args.actor_keys or (str(actor_group(observation_space, is_simulator=True)),)
        super().__init__(observation_space, action_space, args)
        groups = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        columns = self.columns(observation_space, args, [x for x in groups if x in CRITIC_GROUPS] or args.actor_keys)
        actor = self.actor
        self.make_outputs(len(columns), args)
        self.critic.insert(0, ppo_privileged.Select(columns))
        self.actor = actor
        for layer in self.modules():
            if isinstance(layer, nn.ELU):
                layer.inplace = True  # at these sizes of batch, it saves much time and memory


class Agent(ppo_privileged.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: Model | None = None) -> None:
        if model is None:
            model = Model(observation_space, action_space, args)
        super().__init__(observation_space, action_space, args, model)

    def gradient_step(self, batch: ppo.Batch) -> ppo.Parts:
        parts = super().gradient_step(batch)
        kl = float(parts["losses/approx_kl"])
        if self.args.anneal_lr or kl < 1e-8:  # an update's first step finds the very policy that acted
            return parts
        desired_kl = self.args.desired_kl
        if self.args.anneal_kl:
            desired_kl *= 1 - self.global_step / self.args.total_steps
        if kl > 2 * desired_kl:
            self.learning_rate = max(1e-5, self.learning_rate / 1.5)
        elif kl < desired_kl / 2:
            self.learning_rate = min(1e-2, self.learning_rate * 1.5)
        return parts


if __name__ == "__main__":
    ppo.main(args_type=Args, env_fn=env_fn, agent_fn=Agent)
