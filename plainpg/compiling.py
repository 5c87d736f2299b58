"""--compile: a script's own `loss`, and so its gradient, through torch.compile."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .console import say
from .protocols import Agent, Batch

Loss = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]


@dataclass
class Compilation:
    function: Callable | None  # None once the compiler has failed
    seconds: float = 0.0
    sizes: set[int] = field(default_factory=set)  # torch compiles for the first size of batch, then once for all others


compilations: WeakKeyDictionary[object, Compilation] = WeakKeyDictionary()  # by agent
watched: set[object] = set()  # the agents whose next loss a health check is to see, operation by operation


def compiled(loss: Loss, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """What an agent's `loss` gives for a batch."""
    agent, function = getattr(loss, "__self__", loss), getattr(loss, "__func__", None)
    if agent not in compilations:
        began = time.perf_counter()  # this loads the compiler
        compilations[agent] = Compilation(function and torch.compile(function), time.perf_counter() - began)
    compilation = compilations[agent]
    if compilation.function is None or agent in watched:
        return loss(batch)
    is_new, began = len(compilation.sizes) < 2 and len(batch.obs) not in compilation.sizes, time.perf_counter()
    compilation.sizes.add(len(batch.obs))
    try:
        total, parts = compilation.function(agent, batch)
    except Exception as error:
        compilation.function, (total, parts) = None, loss(batch)  # a fault in the loss itself is raised here
        say(f"--compile failed ({type(error).__name__}), so training is eager. It needs a C++ compiler, or Triton.")

    def count_time(gradient: Tensor) -> None:
        """It ends only now, because the gradient is compiled when it is first asked for."""
        compilation.seconds += time.perf_counter() - began
        hook.remove()

    if is_new:
        weights = [p for p in cast(Agent, agent).model.parameters() if p.requires_grad]
        hook = torch.autograd.graph.register_multi_grad_hook(weights, count_time, mode="any")
    return total, parts
