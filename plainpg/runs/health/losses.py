"""Two faults in an edited loss: shapes that broadcast by mistake, and a sign that is the wrong way round.

Both are found by calling the loss on a copy of the agent, so the run itself is not touched.
"""

import copy
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...console import Warnings
from ...protocols import Agent, Batch
from ...randomness import preserved

ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "min", "max", "minimum", "maximum", "mse_loss"}
MOST_SAMPLES = 256
MOST_NUMBERS = 2**20  # of observations. All the samples of a CNN at once would be the run's peak of memory.


class Broadcasts(TorchFunctionMode):
    """Within this, arithmetic on a (B, 1) and a (B,) is warned of."""

    def __init__(self, warn: Warnings) -> None:
        super().__init__()
        self.warn = warn

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        operands = [x for x in args[:2] if isinstance(x, Tensor)]
        is_arithmetic = getattr(func, "__name__", "").strip("_") in ARITHMETIC
        if is_arithmetic and len(operands) == 2 and any(x.requires_grad for x in operands):
            short, long = sorted((tuple(x.shape) for x in operands), key=len)
            if len(short) == 1 and short[0] > 1 and long == (*short, 1):
                symptom = "In the loss, the shapes (B, 1) and (B,) broadcast to (B, B)"
                self.warn("broadcast", f"{symptom}, which pairs each sample with every other. Flatten the first.")
        return func(*args, **(kwargs or {}))


def check_loss(agent: Agent, steps: Batch, warn: Warnings) -> None:
    count = min(MOST_SAMPLES, max(2, MOST_NUMBERS // steps.obs[0, 0].numel()))
    batch = steps[steps.live.nonzero()[-count:].unbind(1)]
    with suppress(Exception), preserved(agent.device):  # a user's loss may need batches of another shape
        twin = copy.deepcopy(agent, {id(agent.envs): agent.envs, id(agent.latest): agent.latest})
        with Broadcasts(warn):
            loss, _ = twin.loss(batch)
        if rewards_the_worse(twin, batch, loss):
            symptom = "Updates make the actions with a higher advantage less likely, so the policy is being made worse"
            warn("sign", f"{symptom}. Check the sign of the policy loss, which is minimised.")


def rewards_the_worse(agent: Agent, batch: Batch, loss: Tensor) -> bool:
    """The loss less that of the opposite advantages is its policy term alone, which should fall as the gain rises."""
    opposite = copy.copy(batch)
    opposite.advantage = -batch.advantage
    policy_term = loss - agent.loss(opposite)[0]
    gain = (agent.forward(batch)[0].log_prob(batch.action) * batch.advantage).mean()
    weights = [p for p in agent.model.parameters() if p.requires_grad]
    return bool(torch.cosine_similarity(gradient(policy_term, weights), gradient(gain, weights), 0) > 0.5)


def gradient(x: Tensor, weights: list[torch.nn.Parameter]) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(x, weights, materialize_grads=True)])
