"""--compile: hands torch a script's own method, which finds the loss, its gradients and their clipping.

What cannot be traced whole is run with only its loss compiled, or eagerly. The optimisers always step as they are.
"""

import gc
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .console import say
from .protocols import Agent, Batch

Parts = dict[str, Tensor]
Method = TypeVar("Method", bound=Callable)
MOST_RETRACES = 2  # for one cause, such as a number that keeps changing
# These settings are private, so they hold only within our calls, and one that torch lacks is left out.
SETTINGS = [
    ("_dynamo", "trace_autograd_ops", True),  # `backward` joins the graph
    ("_dynamo", "skip_nnmodule_hook_guards", False),  # or a forward hook that is added later never runs
    ("_dynamo", "specialize_float", True),  # or torch's cache serves the graph of one value of a number for the next
    ("_dynamo", "recompile_limit", 256),  # all the runs of a process share torch's count, so each keeps its own
    (
        "_functorch",
        "force_non_lazy_backward_lowering",
        True,
    ),  # or a lone loss's gradient compiles on the training clock
]
OPTIONS: dict = {"fallback_random": True}  # a loss draws the random numbers that it would eagerly


def call(function: Callable, *inputs: object) -> object:
    """Compiled in the place of a bound method, so that torch sees when another is given."""
    return function(*inputs)


def call_loss(loss: Callable, batch: Batch) -> tuple[Tensor, Parts]:
    return loss(batch)


class Schedules:
    """The arguments that are numbers and have changed. A graph gets them as tensors, so that it need not change too."""

    def __init__(self, fields: dict[str, object]) -> None:
        self.steady = {name: x for name, x in fields.items() if isinstance(x, int | float)}
        self.changing: list[str] = []

    @contextmanager
    def as_tensors(self, agent: Agent) -> Iterator[None]:
        fields = vars(agent.args)
        if not self.steady.items() <= fields.items():
            self.note_changes(fields)
        numbers = {name: fields[name] for name in self.changing if isinstance(fields[name], float)}
        tensors = {name: torch.tensor(x, dtype=torch.float32, device=agent.device) for name, x in numbers.items()}
        fields.update(tensors)
        try:
            yield
        finally:
            for name, tensor in tensors.items():
                is_untouched = fields[name] is tensor and not tensor._version  # the loss itself may have changed it
                fields[name] = numbers[name] if is_untouched else float(fields[name])

    def note_changes(self, fields: dict) -> None:
        for name, before in list(self.steady.items()):
            if fields[name] != before:
                self.changing.append(name)
                del self.steady[name]


class Compilation:
    """One agent's. `whole` and then `loss_alone` become None, as each is given up."""

    def __init__(self, agent: Agent) -> None:
        began = time.perf_counter()
        self.whole: Callable | None = torch.compile(call, fullgraph=True, options=OPTIONS)
        self.loss_alone: Callable | None = torch.compile(call_loss, options=OPTIONS)
        self.schedules = Schedules(vars(agent.args))
        self.retraces = Counter[str]()  # by cause
        self.has_traced = False
        self.seconds = time.perf_counter() - began  # of loading the compiler, so far

    def find_gradients(self, agent: Agent, method: Callable, loss: Callable, batch: Batch) -> Parts:
        if self.whole and has_gradient_hooks(agent):
            self.give_up_whole("would skip a hook on a gradient")
        if self.whole:
            try:
                return cast(Parts, self.run(self.whole, agent, method, loss, batch))
            except torch._dynamo.exc.TorchDynamoException as error:  # which comes before any of the step has run
                if "CxxCompiler" in str(error):
                    self.go_eager("needs a C++ compiler")
                elif self.schedules.changing:  # the step may branch on one of them, so try it on plain numbers
                    self.schedules = Schedules({})
                    return self.find_gradients(agent, method, loss, batch)
                else:
                    self.give_up_whole(f"cannot trace the whole step ({first_line(error)})")
        return method(partial(self.loss, agent, loss), batch)

    def loss(self, agent: Agent, loss: Callable, batch: Batch) -> tuple[Tensor, Parts]:
        if self.loss_alone:
            try:
                return cast(tuple, self.run(self.loss_alone, agent, loss, batch))
            except torch._dynamo.exc.TorchDynamoException as error:
                self.go_eager(f"failed ({first_line(error)})")
        return loss(batch)

    def run(self, compiled: Callable, agent: Agent, *inputs: object) -> object:
        """A call in which torch compiled anything counts as compiling."""
        began = time.perf_counter()
        traces = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.total()
        causes: set[str] = set()
        try:
            with settings(), self.schedules.as_tensors(agent):
                result = compiled(*inputs)
        finally:
            if torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.total() != traces:
                causes = take_causes()
                gc.collect()  # the compiler's garbage, which would otherwise stall some later step
                self.seconds += time.perf_counter() - began
        if causes and self.has_traced:  # the first causes are differences from another run's graphs
            self.count_retraces(causes)
        self.has_traced = True
        return result

    def count_retraces(self, causes: set[str]) -> None:
        self.retraces.update(causes)
        ((cause, count),) = self.retraces.most_common(1)
        if count >= MOST_RETRACES:
            self.go_eager(f"would compile again each time that `{cause}` changes")

    def give_up_whole(self, reason: str) -> None:
        self.whole = None
        self.has_traced = False
        say(f"--compile {reason}, so it compiles the loss alone.")

    def go_eager(self, reason: str) -> None:
        self.whole = None
        self.loss_alone = None
        say(f"--compile {reason}, so training is eager.")


@cache
def known_settings() -> list[tuple[object, str, object]]:
    settings = [(getattr(torch, module).config, name, value) for module, name, value in SETTINGS]
    return [(config, name, value) for config, name, value in settings if hasattr(config, name)]


@contextmanager
def settings() -> Iterator[None]:
    before = [(config, name, getattr(config, name)) for config, name, _ in known_settings()]
    for setting in known_settings():
        setattr(*setting)
    try:
        yield
    finally:
        for setting in before:
            setattr(*setting)


def take_causes() -> set[str]:
    """What made torch leave each function's latest graph, such as `args.clip_coef`, without the values."""
    failures = torch._dynamo.utils.guard_failures
    latest = [reasons[0] for reasons in failures.values() if reasons]
    failures.clear()
    conditions = [re.split(r" == |\. expected| +#|\n", reason.partition(": ")[2])[0] for reason in latest]
    return {re.sub(r"[\w.\[\]]*__self__", "agent", condition) for condition in conditions}


def has_gradient_hooks(agent: Agent) -> bool:
    for optimizer in agent.optimizers:
        for group in optimizer.param_groups:
            if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in group["params"]):
                return True
    return False


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:100]


compilations: WeakKeyDictionary[Agent, Compilation] = WeakKeyDictionary()  # a run removes its own at its end


def compilation_of(agent: Agent) -> Compilation | None:
    if not getattr(agent.args, "compile", False):
        return None
    if agent not in compilations:
        compilations[agent] = Compilation(agent)
    return compilations[agent]


def traced(method: Method, own: object) -> Method:
    """`method` is an agent's `find_gradients(loss, batch)`. Without --compile, it comes back as it is."""
    agent = cast(Agent, own)
    compilation = compilation_of(agent)
    return cast(Method, partial(compilation.find_gradients, agent, method)) if compilation else method


class CompiledLoss(NamedTuple):
    loss: Callable[[Batch], tuple[Tensor, Parts]]
    is_whole: bool = False


def compiled(own: object) -> CompiledLoss | None:
    """For a copy of 0.2.0, which has no `find_gradients`. None without --compile."""
    agent = cast(Agent, own)
    compilation = compilation_of(agent)
    return CompiledLoss(partial(compilation.loss, agent, agent.loss)) if compilation else None
