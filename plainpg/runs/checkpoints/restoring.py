"""Whether saved weights fit a script. Running them on a few saved observations settles it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ...console import say
from ...errors import UserError, require
from ...observations.spaces import assemble, leaves, map_arrays, pick
from ...protocols import Agent, Rows
from ...randomness import preserved
from ..format import changed_fields
from ..stages import Extra
from ..supervision import supervisor
from . import migration
from .migration import Saved
from .packing import is_left_out

OF_ONE_RUN = ("optimizers", "starting", "running_return", "global_step", "uses_masks")
ENDLESS = lr_scheduler.LambdaLR | lr_scheduler.StepLR | lr_scheduler.ExponentialLR | lr_scheduler.ReduceLROnPlateau


@contextmanager
def undisturbed(agent: Agent) -> Iterator[None]:
    """Puts back the random streams, the buffers, and what a `policy` with a memory sets."""
    before = dict(vars(agent))
    contents = {name: dict(x) for name, x in before.items() if type(x) is dict}
    networks = [x for x in before.values() if isinstance(x, nn.Module)]
    buffers = {x: x.clone() for network in networks for x in network.buffers()}
    try:
        with torch.no_grad(), preserved(agent.device):
            yield
    finally:
        for name, x in before.items():
            if type(x) is dict:
                getattr(agent, name).update(contents[name])
            elif type(x) is not list:
                setattr(agent, name, x)
        for buffer, values in buffers.items():
            buffer.copy_(values)


def outputs(agent: Agent, obs: Rows) -> list[Tensor]:
    with undisturbed(agent), agent.eval_mode():
        step = agent.new_step(obs, None)
        policy = agent.policy(step, training=False)
        mode = policy.mode()
        action = mode if mode.is_floating_point() else torch.zeros_like(mode)  # a tie may fall either way
        found = [policy.log_prob(action)]
        map_arrays(found.append, agent.model.head.to_env(action))
        with suppress(RuntimeError):  # a user's critic may need more than the observation
            found.append(agent.model.value(step.obs.to(agent.device)))
    return [x.cpu().double() for x in found]


def as_arrays(space: Space, obs: object) -> object:
    return assemble(space, (np.array(pick(obs, keys)) for keys, _ in leaves(space)))


class Probe(Extra):
    name = "probe"

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def state_dict(self) -> dict:
        agent = self.agent
        obs = self.agent.envs.obs
        if isinstance(obs, list):  # without whatever else the env has put in them
            obs = [as_arrays(agent.observation_space, x) for x in obs[:4]]
        else:
            obs = map_arrays(lambda x: x[:4], obs)
        for weights in agent.model.state_dict().values():
            fix = "Try a lower --learning-rate. Any checkpoint is intact."
            require(weights.isfinite().all(), f"NaN or infinite weight or statistic at step {agent.global_step}. {fix}")
        return {"obs": obs, "outputs": outputs(agent, obs), "device": agent.device.type}


def own_script(saved: Saved) -> str:
    source = saved.path.parent / "source" / saved["config"]["script"]
    return f"Open the run with its own script, {source if source.exists() else source.name}, and its own functions."


def restore(own: object, checkpoint: dict, script: dict[str, str]) -> None:
    """Load a checkpoint into a new agent. `script` has the name and the hash of the one that made that agent."""
    agent = cast(Agent, own)
    saved = cast(Saved, checkpoint)
    run = supervisor.get()
    is_origin = run is not None and run.origin is saved
    std = {name: x.clone() for name, x in agent.model.state_dict().items() if name.endswith(".log_std")}
    agent.load_state_dict(state_for(agent, saved, is_origin))
    if probe := saved["extras"].get("probe"):
        is_on_cpus = probe.get("device", saved["config"]["device"]) == agent.device.type == "cpu"
        tolerance = 1e-4 if is_on_cpus else 1e-2  # a GPU may round far more
        pairs = zip(outputs(agent, probe["obs"]), probe["outputs"], strict=False)
        fits = all(x.shape == y.shape and torch.allclose(x, y, tolerance, tolerance) for x, y in pairs)
        require(fits, f"The saved weights do not compute here what they did in training. {own_script(saved)}")
    else:
        is_own = migration.is_heir(script, saved)
        require(is_own, f"Another script trained this run, alone, so its weights may not fit. {own_script(saved)}")
    if is_origin and "init_log_std" in (*agent.args.typed, *changed_fields(agent.args)):
        for name, x in std.items():
            agent.model.state_dict()[name].copy_(x)


def state_for(agent: Agent, saved: Saved, is_origin: bool) -> dict:
    state = migration.state_for(agent, saved)
    state = {name: x for name, x in state.items() if not is_left_out(x)}
    if is_origin:
        state = networks_of(agent, state)
    elif agent.args.total_timesteps != saved["config"]["total_timesteps"]:
        for name, x in vars(agent).items():
            has_end = isinstance(x, lr_scheduler.LRScheduler) and not isinstance(x, ENDLESS)
            require(not has_end, f"agent.{name} was planned for the run's first length. Go on with --init-from.")
    for name, packed in state.items():
        network = getattr(agent, name, None)
        weights = isinstance(packed, dict) and packed.get("<state>")
        if weights and not hasattr(network, "load_state_dict"):
            raise UserError(f"The saved agent has `{name}`, which this one's __init__ lacks. {own_script(saved)}")
        if weights and isinstance(network, nn.Module) and shapes(weights) != shapes(network.state_dict()):
            raise UserError(f"The saved weights do not fit agent.{name}. {own_script(saved)}")
    return state


def shapes(state: dict) -> dict:
    return {name: getattr(x, "shape", None) for name, x in state.items()}


def networks_of(agent: Agent, state: dict) -> dict:
    """For --init-from: the networks and normalisers carry over, and all else that was saved is named."""
    state = {name: x for name, x in state.items() if name not in OF_ONE_RUN}
    if "added" in state and state["added"]["<state>"].keys() != agent.added.state_dict().keys():
        del state["added"]  # those that are also attributes carry over, or are named, as such
    kept = {name: x for name, x in state.items() if isinstance(getattr(agent, name, None), nn.Module | nn.Parameter)}
    if left := sorted(state.keys() - kept.keys()):
        say(f"--init-from carries over only the networks that this agent has, and so not {', '.join(left)}.")
    for packed in kept.values():
        if isinstance(packed, dict):
            forget_scales(packed["<state>"])
    return kept


def forget_scales(weights: dict) -> None:
    """A normaliser of one number scales a return. The new task may pay on another scale, which an update then fits."""
    for name, count in weights.items():
        std = weights.get(name.removesuffix("count") + "std")
        if name.rpartition(".")[2] == "count" and getattr(std, "ndim", None) == 0:
            count.zero_()
