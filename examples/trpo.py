"""Trust Region Policy Optimization (TRPO), for Discrete and Box actions. The recipe for replacing `update`.

A2C steps along the gradient, as far as its rate says. TRPO steps along the natural gradient, found by conjugate
gradients, as far as a limit on the KL allows. A line search then makes sure of the limit, and of a gain.
Schulman et al. (2015), https://arxiv.org/abs/1502.05477

    python -m examples.trpo --env-id Hopper-v5
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import pg_a2c as a2c


@dataclass
class Args(a2c.Args):
    learning_rate: float = 1e-3  # Adam's step size, for the critic
    num_envs: int = 16  # envs stepped side by side
    num_steps: int = 128  # steps of each env in a rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    init_log_std: float = 0.0  # the Gaussian's first log std; at A2C's, Hopper learns half as fast
    max_kl: float = 0.01  # the most that an update may move the policy: the mean of KL(old, new)
    cg_steps: int = 15  # of conjugate gradients
    damping: float = 0.1  # added to the Fisher matrix's diagonal
    backtracks: int = 10  # steps that the line search tries, each 0.8 of the last
    update_epochs: int = 10  # the critic's passes over each rollout
    num_minibatches: int = 8  # its gradient steps in each

    def __post_init__(self) -> None:
        super().__post_init__()
        a2c.require(self.max_kl > 0, "--max-kl must be > 0.")
        a2c.require(min(self.cg_steps, self.backtracks) > 0, "--cg-steps and --backtracks must be > 0.")
        a2c.require(self.damping >= 0, "--damping must be at least 0.")


def flat_gradient(x: Tensor, weights: list[Tensor], create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(x, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def fisher_product(kl: Tensor, weights: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Where the two policies are equal, the KL's Hessian is the Fisher matrix. This multiplies a vector by it."""
    gradient = flat_gradient(kl, weights, create_graph=True)
    return lambda vector: flat_gradient(gradient @ vector, weights)


def conjugate_gradients(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """The x for which product(x) is nearest to b."""
    x = torch.zeros_like(b)
    residual = b
    direction = b
    for _ in range(steps):
        size = residual @ residual
        if size <= 1e-10 * (b @ b):
            break
        moved = product(direction)
        length = size / (direction @ moved)
        x = x + length * direction
        residual = residual - length * moved
        direction = residual + (residual @ residual) / size * direction
    return x


@torch.no_grad()
def assign(weights: list[Tensor], flat: Tensor) -> None:
    for weight, values in zip(weights, flat.split([x.numel() for x in weights]), strict=True):
        weight.copy_(values.view_as(weight))


class Agent(a2c.Agent):
    args: Args

    def update(self) -> a2c.Metrics:
        steps = self.take_steps()
        samples = steps[steps.live]
        metrics = self.policy_step(samples)
        history = []
        for _ in range(self.args.update_epochs):
            order = torch.randperm(len(samples.obs), device=self.device)
            for part in order.tensor_split(min(self.args.num_minibatches, len(order))):
                history.append(self.gradient_step(samples[part]))
        return self.conclude(steps, history) | metrics

    def loss(self, batch: a2c.Batch) -> tuple[Tensor, a2c.Parts]:
        """The critic's alone. It must not reach any shared layers, or it would move the policy too."""
        value = self.model.critic(self.model.features(batch.obs).detach()).flatten()
        value_loss = 0.5 * (value - batch.target).square().mean()
        return self.args.vf_coef * value_loss, {"losses/value_loss": value_loss}

    def policy_weights(self) -> list[Tensor]:
        critic = set(self.model.critic.parameters())
        return [p for p in self.model.parameters() if p.requires_grad and p not in critic]

    def policy_step(self, batch: a2c.Batch) -> a2c.Metrics:
        args = self.args
        weights = self.policy_weights()
        with torch.no_grad():
            old = self.policy(batch, training=True)
            old_log_prob = old.log_prob(batch.action)

        def objective_and_kl() -> tuple[Tensor, Tensor]:
            policy = self.policy(batch, training=True)
            ratio = (policy.log_prob(batch.action) - old_log_prob).exp()
            objective = (ratio * batch.advantage).mean() + args.ent_coef * policy.entropy().mean()
            return objective, old.kl(policy).mean()  # type: ignore[arg-type]

        before, kl = objective_and_kl()
        gradient = flat_gradient(before, weights)
        fisher = fisher_product(kl, weights)
        direction = conjugate_gradients(lambda x: fisher(x) + args.damping * x, gradient, args.cg_steps)
        curvature = direction @ (fisher(direction) + args.damping * direction)
        reach = (2 * args.max_kl / curvature.clamp(min=1e-20)).sqrt()  # to the limit, if the KL is quadratic
        full_step = reach * direction

        metrics = {"losses/entropy": old.entropy().mean().item()}
        with torch.no_grad():
            start = parameters_to_vector(weights)
            for tries in range(args.backtracks):
                assign(weights, start + 0.8**tries * full_step)
                after, kl = objective_and_kl()
                if kl <= args.max_kl and after > before:
                    gain = (after - before).item()
                    return metrics | {"losses/kl": kl.item(), "losses/gain": gain, "charts/step_share": 0.8**tries}
            assign(weights, start)
        return metrics | {"losses/kl": 0.0, "losses/gain": 0.0, "charts/step_share": 0.0}


if __name__ == "__main__":
    a2c.main(args_type=Args, agent_fn=Agent)
