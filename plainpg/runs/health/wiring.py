"""Parts of an edited agent that are not connected to anything."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...console import Warnings
from ...errors import require
from ...protocols import Agent, Batch
from ..checkpoints.restoring import undisturbed

TOLERANCE = 1e-3


def holdings(x: object, name: str, depth: int = 2) -> Iterator[tuple[str, object]]:
    """An attribute, or what it holds if it is a list or a dict."""
    if depth and isinstance(x, list | tuple | dict):
        entries = x.items() if isinstance(x, dict) else enumerate(x)
        for key, item in entries:
            yield from holdings(item, f"{name}[{key!r}]", depth - 1)
    else:
        yield name, x


def owned(agent: Agent) -> list[tuple[str, object]]:
    """`added` comes last, so that a network goes by the name that its user gave it."""
    names = sorted(vars(agent), key=lambda name: name == "added")
    return [pair for name in names for pair in holdings(getattr(agent, name), f"agent.{name}")]


def trainable(agent: Agent) -> dict[Tensor, str]:
    """Each parameter that is not frozen, and the name of the network that it is in."""
    networks: dict[Tensor, str] = {}
    for name, x in owned(agent):
        if isinstance(x, nn.Module):
            has_parts = x is agent.model or x is agent.added
            for inner, parameter in x.named_parameters():
                networks.setdefault(
                    parameter, f"{name}.{inner.removeprefix('_orig_mod.').partition('.')[0]}" if has_parts else name
                )
        elif isinstance(x, Tensor) and x.is_leaf:
            networks.setdefault(x, name)
    return {parameter: name for parameter, name in networks.items() if parameter.requires_grad}


def parameters_of(optimisers: list[Optimizer]) -> set[Tensor]:
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    return {p for group in groups for p in group["params"]}


class Weights:
    """Whether each parameter is trained. One that changes is, however that is done."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.sums = {p: p.detach().abs().sum() for p in trainable(agent)}  # at the start
        self.trained: set[Tensor] = set()  # by an optimiser, which must go on holding them

    def check(self, warn: Warnings) -> None:
        optimisers = [x for _, x in owned(self.agent) if isinstance(x, Optimizer)]
        held = parameters_of(optimisers)
        for p in self.trained - held:  # a new optimiser has left it out, or it has been replaced
            self.sums.pop(p, None)
        self.trained &= held
        doubtful = {p: name for p, name in trainable(self.agent).items() if p not in self.trained}
        if not doubtful:
            return
        stepped = set()
        for optimiser in optimisers:
            stepped |= {p for p, state in optimiser.state.items() if state and state.get("step", 1)}
        listed = parameters_of(self.agent.optimizers)
        unheld = set()
        unstepped = set()
        unused = set()
        for p, name in doubtful.items():
            if p in stepped or (p in listed and p.grad is not None):
                self.trained.add(p)
            elif self.has_changed(p):
                continue
            elif p not in held:
                unheld.add(name)
            elif p.grad is not None and p.grad.any():
                unstepped.add(name)
            elif name != "agent.model.critic" or getattr(self.agent.args, "baseline", True):
                unused.add(name)
        fix = "Was it made after the optimiser? Pass it to agent.learn(), or freeze it with requires_grad_(False)."
        fix += " To reset a network, load a fresh one's state_dict() into it."
        require(not unheld, f"No optimiser holds {', '.join(sorted(unheld))}, so it never trains. {fix}")
        fix = "Append it to agent.optimizers."
        require(not unstepped, f"The optimiser of {', '.join(sorted(unstepped))} never steps. {fix}")
        if names := ", ".join(sorted(unused)):
            fix = "Add its term to the loss, or freeze it with requires_grad_(False)."
            warn("unused", f"No gradient reaches {names}. Is it detached, or left out of the loss? {fix}")

    def has_changed(self, p: Tensor) -> bool:
        return p in self.sums and not torch.equal(self.sums[p], p.detach().abs().sum())


def check_policies(agent: Agent, steps: Batch, warn: Warnings) -> None:
    """Sets what `forward` gives at one step against `policy`, which is its shortcut."""
    with suppress(Exception), undisturbed(agent):  # a user's `forward` may need what only a minibatch has
        step = steps[0]
        acting = agent.policy(step, training=True).log_prob(step.action)
        if (acting - agent.forward(step)[0].log_prob(step.action)).abs().max() > TOLERANCE:
            cause = "Was `policy` changed and not `forward`, or has the network dropout?"
            warn("policies", f"Acting and learning use different distributions. {cause} Make both give the same.")
