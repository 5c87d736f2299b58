"""--compile: an agent's own `loss` through torch.compile, and while they are unedited its clipping and its step too."""

import ast
import gc
import hashlib
import inspect
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .console import say
from .protocols import Agent, Batch
from .whole_step import Parts, WholeStep, is_plain_adam

STEP = ("gradient_step", "clip_gradients", "all_groups")
# The fingerprint of those methods in each release: they are what `WholeStep` does.
UNEDITED = {"101dfd67ec7f"}


@cache
def fingerprint(*methods: Callable) -> str:
    """It ignores comments and layout."""
    with suppress(OSError, TypeError, SyntaxError):
        trees = [ast.parse(textwrap.dedent(inspect.getsource(x.__code__))) for x in methods if x.__closure__ is None]
        return hashlib.sha256("".join(map(ast.unparse, trees)).encode()).hexdigest()[:12]
    return ""


class Compilation:
    def __init__(self, agent: Agent) -> None:
        began = time.perf_counter()
        self.loss: Callable | None = torch.compile(type(agent).loss)  # None once it has failed
        self.whole: WholeStep | None = WholeStep()  # likewise
        self.seconds = time.perf_counter() - began  # of loading the compiler, so far
        self.sizes: set[int] = set()  # torch compiles for the first size of batch, then once for all others

    def is_new(self, batch: Batch) -> bool:
        is_new = len(self.sizes) < 2 and len(batch.obs) not in self.sizes
        self.sizes.add(len(batch.obs))
        return is_new


class Compiled(NamedTuple):
    agent: Agent
    compilation: Compilation

    @property
    def is_whole(self) -> bool:
        """The first step is the script's own, which gives the optimisers their state."""
        return self.may_be_whole() and all(optimizer.state for optimizer in self.agent.optimizers)

    def may_be_whole(self) -> bool:
        methods = [getattr(getattr(self.agent, name, None), "__func__", None) for name in STEP]
        is_unedited = all(methods) and fingerprint(*methods) in UNEDITED
        return bool(self.compilation.whole and is_unedited and all(map(is_plain_adam, self.agent.optimizers)))

    def gradient_step(self, batch: Batch) -> Parts:
        compilation, began = self.compilation, time.perf_counter()
        is_new = compilation.is_new(batch)
        try:
            return cast(WholeStep, compilation.whole)(self.agent, batch)
        except Exception as error:  # if the loss is at fault, the script's own step will now show it
            say(f"--compile could not make one graph of the step ({type(error).__name__}), so it tries the loss alone.")
            compilation.whole, compilation.sizes, is_new = None, set(), True
        finally:
            if is_new:
                gc.collect()  # the compiler's garbage, which would otherwise stall some later step
                compilation.seconds += time.perf_counter() - began
        return getattr(self.agent, STEP[0])(batch)

    def loss(self, batch: Batch) -> tuple[Tensor, Parts]:
        agent, compilation, began = self.agent, self.compilation, time.perf_counter()
        if compilation.loss is None or agent in watched or self.may_be_whole() or "loss" in vars(agent):
            return agent.loss(batch)
        try:
            total, parts = compilation.loss(agent, batch)
        except Exception as error:
            compilation.loss, (total, parts) = None, agent.loss(batch)  # a fault in the loss itself is raised here
            say(f"--compile failed ({type(error).__name__}), so training is eager. It needs a C++ compiler, or Triton.")

        def count_time(gradient: Tensor) -> None:
            """It ends only now, because the gradient is compiled when it is first asked for."""
            compilation.seconds += time.perf_counter() - began
            hook.remove()

        if compilation.is_new(batch):
            weights = [p for p in agent.model.parameters() if p.requires_grad]
            hook = torch.autograd.graph.register_multi_grad_hook(weights, count_time, mode="any")
        return total, parts


compilations: WeakKeyDictionary[Agent, Compilation] = WeakKeyDictionary()  # a run removes its own at its end
watched: set[object] = set()  # the agents whose next loss a health check is to see, operation by operation


def compiled(own: object) -> Compiled | None:
    """For a script's agent. None without --compile."""
    agent = cast(Agent, own)
    if not getattr(agent.args, "compile", False):
        return None
    if agent not in compilations:
        compilations[agent] = Compilation(agent)
    return Compiled(agent, compilations[agent])
