"""PPO for a task that looks the same in a mirror, for Box actions. The recipe for data of your own in the loss.

The mirror image of a transition is as good a transition, so it can serve as more data. A loss can also ask that the
policy's action in a mirrored state be the mirror of its action. Mittal et al. (2024), https://arxiv.org/abs/2403.04359

    python -m examples.ppo_symmetry --env-id Pendulum-v1 --total-timesteps 1e5
    python -m examples.ppo_symmetry --env-id Walker2d-v5 --mirror walker2d
    python -m examples.ppo_symmetry --env-id InvertedPendulum-v5 --obs-mirror -1 -2 -3 -4 --action-mirror -1

A mirror lists, for each entry, the entry that it is taken from, counted from 1, with a minus if its sign changes.
For a mirror of any other kind, override `mirror_obs` and `mirror_action`. Both work in the env's units.
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import torch
from gymnasium import Space
from torch import Tensor

import ppo_continuous as ppo

MIRRORS = {  # of the observations, and of the actions
    "pendulum": ((1, -2, -3), (-1,)),  # the angle's sine, the speed and the torque change sign
    "walker2d": ((1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11, 15, 16, 17, 12, 13, 14), (4, 5, 6, 1, 2, 3)),  # the legs swap
}


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first
    mirror: Literal["pendulum", "walker2d"] = "pendulum"  # one of ours, unless you give the next two
    obs_mirror: tuple[int, ...] = ()  # your own, such as 1 -2 -3
    action_mirror: tuple[int, ...] = ()  # likewise
    augment: bool = True  # learn from each sample's mirror image too
    mirror_coef: float = 0.0  # weight of the loss that asks for a symmetric policy

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(bool(self.obs_mirror) == bool(self.action_mirror), "Give --obs-mirror and --action-mirror both.")
        ppo.require(0 <= self.mirror_coef < math.inf, "--mirror-coef must be finite, and at least 0.")


def reflect(x: Tensor, mirror: tuple[int, ...]) -> Tensor:
    """For rows (B, D)."""
    if sorted(map(abs, mirror)) != list(range(1, x.shape[1] + 1)):
        fix = "Choose a --mirror, or give --obs-mirror and --action-mirror."
        raise ppo.UserError(f"The mirror {mirror} must name each of this env's {x.shape[1]} entries once. {fix}")
    signs = x.new_tensor([math.copysign(1, entry) for entry in mirror])
    return signs * x[:, [abs(entry) - 1 for entry in mirror]]


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        self.check_mirror()

    def mirror_obs(self, obs: Tensor) -> Tensor:
        return reflect(obs, self.args.obs_mirror or MIRRORS[self.args.mirror][0])

    def mirror_action(self, action: Tensor) -> Tensor:
        return reflect(action, self.args.action_mirror or MIRRORS[self.args.mirror][1])

    def mirror_choice(self, action: Tensor) -> Tensor:
        """Of an action in the policy's units, where the bounds are -1 and 1."""
        centre, radius, *_ = self.model.head.scales.reshape(4, -1)
        mirrored = self.mirror_action(centre + radius * action)
        return ((mirrored - centre) / radius.where(radius > 0, 1)).to(action.dtype)

    def check_mirror(self) -> None:
        ppo.require(len(self.encode.shape) == 1, "A mirror takes flat observations. Give --obs-encoding flat.")
        generator = torch.Generator().manual_seed(0)
        sizes = {"observations": self.encode.shape[0], "actions": self.model.head.num_inputs}
        for (name, size), mirror in zip(sizes.items(), (self.mirror_obs, self.mirror_action), strict=True):
            x = self.tensor(torch.randn(16, size, generator=generator))
            twice = mirror(mirror(x.clone()))
            is_own_inverse = twice.shape == x.shape and torch.allclose(twice, x, atol=1e-4)
            ppo.require(is_own_inverse, f"The mirror of the {name} is not its own inverse. Twice must change nothing.")
        bounds = self.model.head.scales.reshape(4, -1)[2:]
        keeps_bounds = torch.allclose(self.mirror_action(bounds).sort(0).values, bounds)
        ppo.require(keeps_bounds, "The mirror of the actions does not map their bounds onto their bounds. Check it.")

    def take_steps(self) -> ppo.Batch:
        steps = super().take_steps()
        steps.mirrored_obs = self.mirror_obs(steps.obs.flatten(0, 1)).view_as(steps.obs)  # before the normaliser
        steps.mirrored_action = self.mirror_choice(steps.action.flatten(0, 1)).view_as(steps.action)
        return steps

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        policy, value = self.forward(batch)
        loss, parts = ppo.compute_loss(policy, value, batch, self.args)

        # The image keeps the sample's advantage, and its old log-probability too: the chance that the image is in the
        # batch is the chance of the action that was taken, whatever the old policy would have done in the mirror.
        image = copy.copy(batch)
        image.obs = batch.mirrored_obs
        image.action = batch.mirrored_action
        image_policy, image_value = self.forward(image)
        if self.args.augment:
            image_loss, _ = ppo.compute_loss(image_policy, image_value, image, self.args)
            loss = (loss + image_loss) / 2

        asymmetry = (image_policy.mean - self.mirror_choice(policy.mean.detach())).square().mean()
        parts["losses/asymmetry"] = asymmetry
        parts["charts/policy_std"] = policy.log_std.detach().exp().mean()
        return loss + self.args.mirror_coef * asymmetry, parts

    def conclude(self, steps: ppo.Batch, history: list[ppo.Parts]) -> ppo.Metrics:
        """The statistics count the images too. A policy that limps would otherwise put its images out of range."""
        metrics = super().conclude(steps, history)
        is_used = self.args.augment or self.args.mirror_coef
        if is_used and self.model.obs_normaliser and not self.args.freeze_obs_norm:
            self.model.obs_normaliser.update(steps.mirrored_obs[steps.live])
        return metrics


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)
