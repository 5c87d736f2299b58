"""A loss, its gradient, the clipping and Adam's step as one graph. It works on the optimisers' own state."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from .protocols import Agent, Batch

Parts = dict[str, Tensor]


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    own_step = vars(optimizer).get("step")  # a scheduler wraps it, only to count the calls
    is_adam = type(optimizer) is torch.optim.Adam and (not own_step or hasattr(own_step, "_wrapped_by_lr_sched"))
    options = (x[name] for x in optimizer.param_groups for name in ("weight_decay", "amsgrad", "maximize"))
    return is_adam and not has_hooks and not any(options)


class Networks(nn.Module):
    """All of an agent's, so that `functional_call` can put other weights in them while it calls `loss`."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.found, self.loss = nn.ModuleList([cast(nn.Module, agent.model), agent.added]), agent.loss

    def forward(self, batch: Batch) -> tuple[Tensor, Parts]:
        return self.loss(batch)


def step(networks: Networks, groups: list[dict], limit: float, batch: Batch) -> Parts:
    def loss(weights: Parts) -> tuple:
        total, parts = torch.func.functional_call(networks, weights, (batch,))
        return total, {name: torch.as_tensor(x, device=total.device) for name, x in parts.items()}

    weights = {name: x for group in groups for name, x in group["weights"].items()}
    grads, parts = torch.func.grad(loss, has_aux=True)(weights)
    with torch.no_grad():
        squares = {name: x.square().sum() for name, x in grads.items()}
        for group in groups:
            norm = torch.stack([squares[name] for name in group["clipped_with"]]).sum().sqrt()
            parts.setdefault("losses/grad_norm", norm)
            shrink, (beta1, beta2) = (limit / (norm + 1e-6)).clamp(max=1), group["betas"]
            for name, state in group["states"].items():
                grad, is_used = grads[name] * shrink, (squares[name] != 0).float()  # torch skips one with no gradient
                count = state["step"].add_(is_used)
                mean = state["exp_avg"].lerp_(grad, is_used * (1 - beta1))
                square = state["exp_avg_sq"].lerp_(grad * grad, is_used * (1 - beta2))
                size = square.sqrt() / (1 - beta2**count).sqrt() + group["eps"]
                weights[name].sub_(is_used * group["rate"] / (1 - beta1**count) * mean / size)
    return {name: x.detach() for name, x in parts.items()}


class WholeStep:
    def __init__(self) -> None:
        self.function: Callable = torch.compile(step, fullgraph=True, options={"cpp_wrapper": True})
        self.layout: list[int] = []

    def lay_out(self, agent: Agent, groups: list[tuple]) -> None:
        self.networks, self.groups, self.rates = Networks(agent), list[dict](), list[float]()
        names, own = {p: name for name, p in self.networks.named_parameters()}, set(agent.model.parameters())
        of_model = [i == 0 or not own.isdisjoint(group["params"]) for i, (group, *_) in enumerate(groups)]
        together = [names[p] for (*_, params), is_own in zip(groups, of_model, strict=True) for p in params if is_own]
        for (group, states, params), is_own in zip(groups, of_model, strict=True):
            self.groups.append(
                {
                    "weights": {names[p]: p.detach() for p in params},
                    "states": {names[p]: states[p] for p in params},
                    "clipped_with": together if is_own else [names[p] for p in params],
                    "rate": torch.zeros((), device=agent.device),
                    "betas": tuple(group["betas"]),
                    "eps": group["eps"],
                }
            )

    def __call__(self, agent: Agent, batch: Batch) -> Parts:
        groups = [(x, optimizer.state) for optimizer in agent.optimizers for x in optimizer.param_groups]
        trained = [
            (x, states, params) for x, states in groups if (params := [p for p in x["params"] if p.requires_grad])
        ]
        layout = [
            hash((id(states), *x["betas"], x["eps"], *map(Tensor.data_ptr, params))) for x, states, params in trained
        ]
        if layout != self.layout:  # a network may be frozen, replaced or loaded at any time
            self.lay_out(agent, trained)
            self.layout = layout
        if (rates := [float(x["lr"]) for x, *_ in trained]) != self.rates:
            self.rates = rates
            for group, rate in zip(self.groups, rates, strict=True):
                group["rate"].fill_(rate)
        return self.function(self.networks, self.groups, getattr(agent.args, "max_grad_norm", None) or math.inf, batch)
