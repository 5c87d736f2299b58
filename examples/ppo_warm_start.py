"""PPO that starts from demonstrations. Takes Discrete and Box actions.

Three things keep PPO from undoing the clone. The normaliser is fitted to the demonstrations first, and then frozen,
since new statistics would make the same weights another policy. The Gaussian keeps its width, which cloning would
shrink to nothing. And the critic learns alone for a while, so that the first advantages are not noise.

    python -m examples.ppo_warm_start --env-id Pendulum-v1 --demos demos.npz --total-timesteps 1e5
"""

import zipfile
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space, spaces

import ppo_continuous as ppo
from examples.ppo_mixed_actions import make_head


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first
    freeze_obs_norm: bool = True  # hold the statistics as the demonstrations gave them
    demos: str | None = None  # an .npz file with the arrays `observations` and `actions`, in the env's units
    clone_steps: int = 2000  # gradient steps of cloning, each on 256 samples
    clone_learning_rate: float = 3e-3  # Adam's first step size in cloning; it falls to zero
    warmup_updates: int = 5  # updates in which only the critic learns


def read_demos(path: str, observation_space: Space, action_space: Space) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(path) as file:
            names = list(file)
            arrays = {name: file[name] for name in ("observations", "actions") if name in file}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        fix = f"Write it with np.savez. {error}"
        raise ppo.UserError(f"--demos {path} is not an .npz file of numbers. {fix}") from error
    for name, space in {"observations": observation_space, "actions": action_space}.items():
        ppo.require(name in arrays, f"{path} has no array `{name}`, only {names}.")
        ppo.require(space.shape is not None, f"An array cannot hold {type(space).__name__} {name}. Flatten them.")
        x = arrays[name]
        shape = (len(np.atleast_1d(arrays["observations"])), *(space.shape or ()))
        is_one_number = shape[1:] == (1,) and x.shape == shape[:1]
        fits = x.size and (x.shape in (shape, (*shape, 1)) or is_one_number)
        ppo.require(fits, f"`{name}` in {path} has the shape {x.shape}, but needs {shape}: a row for each step.")
        is_finite = x.dtype.kind in "biuf" and np.isfinite(x).all()
        ppo.require(is_finite, f"`{name}` in {path} holds NaN, infinity or text. Drop those rows.")
        arrays[name] = x.reshape(shape)
    if isinstance(observation_space, spaces.Box):  # envs stray a little beyond their bounds, but not by their width
        low = observation_space.low.astype(float)
        high = observation_space.high.astype(float)
        is_near = (low - (high - low) <= arrays["observations"]) & (arrays["observations"] <= high + (high - low))
        ppo.require(is_near.all(), f"`observations` in {path} lie far outside {observation_space}. Check their units.")
    return arrays["observations"], arrays["actions"]


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        if model is None:
            model = ppo.ActorCritic(observation_space, action_space, args, make_head(action_space, args))
        super().__init__(observation_space, action_space, args, model)
        self.has_cloned = bool(args.init_from)  # it clones as it first sees a step, so a saved agent needs no file

    def new_step(self, obs: ppo.Rows, masks: ppo.Extra) -> ppo.Batch:
        if not self.has_cloned:
            with torch.enable_grad():
                self.clone()
        return super().new_step(obs, masks)

    def clone(self) -> None:
        args = self.args
        model = self.model
        ppo.require(args.demos, "Give --demos FILE.npz, with the arrays `observations` and `actions`.")
        observations, actions = read_demos(str(args.demos), self.observation_space, self.action_space)
        obs = self.tensor(self.encode(list(observations)))
        action = self.tensor(self.in_policy_units(actions))
        if model.obs_normaliser:
            model.obs_normaliser.update(obs)
        optimizer = torch.optim.Adam([*model.trunk.parameters(), *model.actor.parameters()])
        for step in range(args.clone_steps):
            optimizer.param_groups[0]["lr"] = args.clone_learning_rate * (1 - step / args.clone_steps)
            rows = torch.randint(len(obs), (256,), device=self.device)
            (-model.policy(obs[rows]).log_prob(action[rows]).mean()).backward()
            optimizer.step()
            model.zero_grad()
        self.has_cloned = True

    def in_policy_units(self, actions: np.ndarray) -> np.ndarray:
        """Undo the head's `to_env`."""
        space = self.action_space
        head = self.model.head
        outside = f"`actions` in {self.args.demos} are not all in {space}. Save those that the env took."
        if isinstance(space, spaces.Discrete):
            ppo.require(np.isin(actions - space.start, range(space.n)).all(), outside)
            return (actions - space.start).astype(np.int64)[:, None]
        centre, radius, low, high = head.scales.numpy(force=True)
        ppo.require(np.allclose(actions.clip(low, high), actions, atol=1e-5), outside)
        return ((actions - centre) / np.where(radius > 0, radius, 1)).reshape(len(actions), -1).astype(np.float32)

    def update(self) -> dict[str, float]:
        is_warm = self.global_step // self.args.batch_size > self.args.warmup_updates
        for part in (self.model.trunk, self.model.actor, self.model.head):
            part.requires_grad_(is_warm)
        return super().update()


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)
