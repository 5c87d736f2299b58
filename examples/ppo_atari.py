"""PPO on Atari, with the usual preprocessing and settings.

The emulator skips, shrinks and stacks frames, and plays whole games for their raw score. Only the agent clips the
rewards and takes a lost life for an end, so the logs cannot see either.
Schulman et al. (2017), https://arxiv.org/abs/1707.06347; sticky actions: https://arxiv.org/abs/1709.06009

    python -m examples.ppo_atari --env-id ALE/Breakout-v5 --cuda
"""

from dataclasses import dataclass

import ale_py
import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import Space
from torch import Tensor

import ppo_discrete as ppo

gym.register_envs(ale_py)


@dataclass
class Args(ppo.Args):
    env_id: str = "ALE/Breakout-v5"  # only names the game: the flags here set all else
    total_timesteps: int = 10_000_000  # agent steps of four frames, summed over the envs
    learning_rate: float = 2.5e-4  # Adam's step size
    num_envs: int = 8  # envs stepped side by side
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step returns minus the value
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 4  # passes over each rollout
    recompute_advantages: bool = False  # estimate them again, with the newer critic, before each epoch
    clip_coef: float = 0.1  # how far the probability ratio may move from 1 and still gain
    clip_vloss: bool = True  # likewise limit how far the value moves
    actor_layers: tuple[int, ...] = ()  # widths of the actor's hidden layers, after the CNN
    critic_layers: tuple[int, ...] = ()  # widths of the critic's hidden layers, after the CNN
    norm_reward: bool = False  # scale the clipped rewards too
    eval_deterministic: bool = False  # a greedy policy can wait for ever for a ball that it never fires
    eval_every: int = 1_000_000  # env steps between evaluations; 0 evaluates at the end
    sticky_actions: bool = False  # repeat the last action with probability 0.25 at each frame
    bfloat16: bool = False  # run the CNN in bfloat16, which is faster on hardware that has it


class Screen(gym.vector.VectorWrapper):
    """ALE's vector env cannot render, so this shows what the agent sees: each game's newest frame, enlarged."""

    render_mode = "rgb_array"

    def __init__(self, env: AtariVectorEnv) -> None:
        super().__init__(env)
        self.metadata = env.metadata | {"render_modes": ["rgb_array"], "render_fps": 15}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.obs, infos = self.env.reset(seed=seed, options=options)
        return self.obs, infos

    def step(self, actions: np.ndarray) -> tuple:
        self.obs, *outcome = self.env.step(actions)
        return self.obs, *outcome

    def render(self) -> tuple:
        frames = self.obs[:, -1].repeat(4, axis=1).repeat(4, axis=2)
        return tuple(frames if frames.ndim == 4 else np.stack([frames] * 3, axis=-1))


def make_env(env_id: str, num_envs: int, sticky_actions: bool, **options: object) -> gym.vector.VectorEnv:
    render_mode = options.pop("render_mode", None)
    given: dict = {"repeat_action_probability": 0.25 if sticky_actions else 0.0, "reward_clipping": False} | options
    try:
        game = gym.spec(env_id.removeprefix("ale_py:")).kwargs["game"]
        env = AtariVectorEnv(game, 1 if render_mode else num_envs, **given)
    except (gym.error.Error, KeyError) as error:
        raise ppo.UserError(f"--env-id must name an Atari game, such as ALE/Pong-v5. {error}") from error
    except TypeError as error:
        raise ppo.UserError(f"--env-kwargs are for ALE's AtariVectorEnv: {error}") from error
    env.spec = gym.envs.registration.EnvSpec(env_id, max_episode_steps=27_000)  # the emulator's 108,000 frames
    if render_mode == "human":
        return gym.wrappers.vector.HumanRendering(Screen(env))
    return Screen(env) if render_mode else env


def env_fn(args: Args) -> gym.vector.VectorEnv:
    return make_env(args.env_id, args.num_envs, args.sticky_actions, **args.env_kwargs)


class Halved(torch.nn.Sequential):
    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.training):  # evaluation keeps float32
            return super().forward(pixels).float()


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        self.lives = torch.zeros(())
        print(f"Sticky actions are {'on' if args.sticky_actions else 'off'}. Scores are of whole games, unclipped.")
        if args.bfloat16:
            self.model.trunk = Halved(*self.model.trunk)

    def store(self, step: ppo.Batch, infos: ppo.Extra) -> None:
        lives = ppo.read_info(infos, "lives")
        lost = (lives < self.lives) & ~step.first if self.lives.shape == lives.shape else torch.zeros_like(step.first)
        self.lives = lives
        step.reward = step.reward.sign()
        step.terminated = step.terminated | lost
        step.done = step.done | lost
        super().store(step, infos)


def main(argv: list[str] | None = None) -> None:
    ppo.main(argv, Args, env_fn=env_fn, agent_fn=Agent)


if __name__ == "__main__":
    main()
