"""--compile: traces a script's own `gradient_step`, from the loss to the optimiser's step, as one graph."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.adam import adam

from .console import say_once
from .protocols import Agent, Args, Batch

GradientStep = Callable[[Agent, Batch], dict[str, Tensor]]


class TracedAdam:
    """Stands in for torch's Adam while tracing, and takes its step on that optimiser's own state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        # A rate that is a number would be a constant of the graph, which annealing would have compiled again.
        self.rates = [torch.tensor(float(group["lr"])) for group in self.param_groups]
        self.moments = [[self.moments_of(p) for p in group["params"]] for group in self.param_groups]

    def moments_of(self, p: Tensor) -> dict[str, Tensor]:
        state = self.state[p]
        if not state:
            state.update(step=p.new_zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        return state

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None

    def step(self) -> None:
        for group, rate, moments in zip(self.param_groups, self.rates, self.moments, strict=True):
            trained = [(p, state) for p, state in zip(group["params"], moments, strict=True) if p.grad is not None]
            if not trained:
                continue
            with torch.no_grad():
                adam(
                    params=[p for p, _ in trained],
                    grads=[p.grad for p, _ in trained],
                    exp_avgs=[state["exp_avg"] for _, state in trained],
                    exp_avg_sqs=[state["exp_avg_sq"] for _, state in trained],
                    max_exp_avg_sqs=[],
                    state_steps=[state["step"] for _, state in trained],
                    foreach=False,
                    capturable=torch.compiler.is_compiling(),  # the form that keeps the count and the rate tensors
                    amsgrad=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    lr=rate,
                    weight_decay=0,
                    eps=group["eps"],
                    maximize=False,
                )


def is_traceable(optimizer: Optimizer) -> bool:
    """Only the scripts' own kind of Adam is, and only while no hook or scheduler is waiting on its step."""
    if type(optimizer) is not Adam or "step" in vars(optimizer):
        return False
    for group in optimizer.param_groups:  # the traced step divides by the rate
        if not (group["fused"] and group["lr"] > 0) or group["weight_decay"] or group["amsgrad"] or group["maximize"]:
            return False
    return not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


@cache
def has_compiler(named: str | None) -> bool:
    """Whether there is the C++ compiler that CXX names, or else the one that torch picks on this system."""
    if named:
        return shutil.which(named) is not None
    from torch._inductor import cpp_builder

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except RuntimeError:
        return False


def will_compile(args: Args) -> bool:
    if args.compile and not has_compiler(os.environ.get("CXX")):
        say_once("--compile needs a C++ compiler, which CXX may name. There is none, so training is eager.")
        return False
    return args.compile


@cache
def compiled(function: Callable, *, whole: bool) -> Callable:
    """With `whole`, code that does not trace as one graph raises an error. Otherwise it is split into several."""
    torch._dynamo.config.trace_autograd_ops = True
    return torch.compile(function, fullgraph=whole)


def compilable(gradient_step: GradientStep) -> GradientStep:
    """The same method, which is compiled for agents whose arguments ask for that.

    It is one graph or none, because torch mixes up the gradients where a graph that takes them is broken. Failing that,
    only the loss is compiled.
    """
    untraceable: WeakSet[Agent] = WeakSet()

    @wraps(gradient_step)
    def step(agent: Agent, batch: Batch) -> dict[str, Tensor]:
        if not will_compile(agent.args):
            return gradient_step(agent, batch)
        if agent not in untraceable and is_traceable(agent.optimizer):
            try:
                with replaced(agent, "optimizer", TracedAdam(agent.optimizer)):
                    return compiled(gradient_step, whole=True)(agent, batch)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
                untraceable.add(agent)  # tracing failed, so nothing has run
        loss = vars(agent).get("loss") or partial(compiled(type(agent).loss, whole=False), agent)
        with replaced(agent, "loss", loss):
            return gradient_step(agent, batch)

    return step


@contextmanager
def replaced(agent: Agent, name: str, value: object) -> Iterator[None]:
    own = vars(agent)
    before, own[name] = own.get(name), value
    try:
        yield
    finally:
        if before is None:
            del own[name]
        else:
            own[name] = before


def compile_seconds(args: Args) -> float:
    """All the time that this process has spent compiling. The first call finds the compiler, before any clock runs."""
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"] if will_compile(args) else 0.0
