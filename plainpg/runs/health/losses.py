"""Two faults in an edited loss: shapes that broadcast by mistake, and a sign that is the wrong way round."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ... import compiling
from ...console import Warnings
from ...protocols import Agent, Batch
from ..fitting import undisturbed

ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "min", "max", "minimum", "maximum", "mse_loss"}
UPDATES, MOST_SAMPLES = 8, 1024  # to judge the sign by
MOST_NUMBERS = (
    2**21
)  # of observations, in one pass. All the samples of a CNN at once would be the run's peak of memory.


class Broadcasts(TorchFunctionMode):
    """Watches torch's operations from the run's first forward pass with gradients to its first optimiser step."""

    def __init__(self, agent: Agent, warn: Warnings) -> None:
        super().__init__()
        self.agent, self.warn, self.is_open = agent, warn, False
        # Not a bound method, or a deep copy of the model would copy the whole agent.
        self.module_hooks = [x.register_forward_pre_hook(lambda *_: self.begin()) for x in agent.model.children()]
        self.step_hook = register_optimizer_step_pre_hook(lambda *_: self.stop() if self.is_open else None)
        compiling.watched.add(agent)

    def begin(self) -> None:
        if torch.is_grad_enabled() and self.agent.global_step and self.agent in compiling.watched and not self.is_open:
            self.is_open = True
            self.__enter__()

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if (
            len(args) > 1
            and isinstance(args[0], Tensor)
            and isinstance(args[1], Tensor)
            and args[0].ndim != args[1].ndim
        ):
            short, long = sorted((tuple(args[0].shape), tuple(args[1].shape)), key=len)
            is_in_loss = torch.is_grad_enabled() and (args[0].requires_grad or args[1].requires_grad)
            is_mistake = len(short) == 1 and short[0] > 1 and long == (*short, 1)
            if is_in_loss and is_mistake and getattr(func, "__name__", "").strip("_") in ARITHMETIC:
                symptom = f"In the loss, the shapes {long} and {short} broadcast to {short * 2}"
                self.warn("broadcast", f"{symptom}, which pairs each sample with every other. Flatten the first.")
        return func(*args, **(kwargs or {}))

    def stop(self) -> None:
        if self.is_open:
            self.is_open = False
            self.__exit__(None, None, None)
        compiling.watched.discard(self.agent)
        for hook in self.module_hooks:
            hook.remove()

    def close(self) -> None:
        """Not from the step's hook itself, while torch is going through those."""
        self.stop()
        self.step_hook.remove()


class Direction:
    """An update should make the actions with a higher advantage more likely than it makes the others."""

    def __init__(self, agent: Agent, warn: Warnings) -> None:
        self.agent, self.warn = agent, warn
        self.gains: list[float] = []  # of the objective, at each update
        self.weights = [p.detach().clone() for p in agent.model.parameters()]  # before the next
        self.buffers = {name: x.clone() for name, x in self.statistics().items()}

    def statistics(self) -> dict[str, Tensor]:
        normaliser = self.agent.model.obs_normaliser
        return dict(normaliser.named_buffers()) if normaliser else {}

    def check(self, steps: Batch) -> None:
        if len(self.gains) >= UPDATES:
            return
        with suppress(AttributeError, RuntimeError, ValueError):  # a user's update may keep other things
            self.gains.append(self.gain(steps, steps.live.nonzero()[:MOST_SAMPLES]))
        self.weights = [p.detach().clone() for p in self.agent.model.parameters()]
        self.buffers = {name: x.clone() for name, x in self.statistics().items()}
        is_last = len(self.gains) == UPDATES or self.agent.global_step >= self.agent.args.total_steps
        is_downhill = len(self.gains) > 1 and sum(self.gains) < -0.5 * sum(map(abs, self.gains))
        if is_last and is_downhill and self.gains[0] < 0:  # the first has no momentum, which can carry noise downhill
            symptom = "Updates make the actions with a higher advantage less likely, so the policy is being made worse"
            self.warn("sign", f"{symptom}. Check the sign of the policy loss, which is minimised.")

    def gain(self, steps: Batch, rows: Tensor) -> float:
        """Along the update, at its start: a step that is too large may overshoot, but it sets out uphill."""
        agent, log_probs = self.agent, []
        pieces = rows.split(max(1, MOST_NUMBERS // steps.obs[0, 0].numel()))
        now = [p.detach().clone() for p in agent.model.parameters()]
        with undisturbed(agent), agent.eval_mode():
            for name, x in self.statistics().items():
                x.copy_(self.buffers[name])  # as the update saw the observations
            try:
                for share in (-0.05, 0.05):
                    for p, old, new in zip(agent.model.parameters(), self.weights, now, strict=True):
                        p.copy_(old.lerp(new, share))
                    batches = (steps[piece.unbind(1)] for piece in pieces)
                    log_probs.append(torch.cat([agent.forward(x)[0].log_prob(x.action) for x in batches]))
            finally:
                for p, new in zip(agent.model.parameters(), now, strict=True):
                    p.copy_(new)
        return float(((log_probs[1] - log_probs[0]) * steps.advantage[rows.unbind(1)].flatten()).mean())
