"""Whether saved weights fit a script. Running them on a few saved observations settles it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..console import say
from ..envs.spaces import assemble, leaves, map_arrays, pick
from ..errors import UserError, require
from ..protocols import Agent, Extra, Rows
from ..randomness import separate_streams
from . import migration
from .packing import OTHER

OF_ONE_RUN = ("optimizer", "starting", "running_return", "global_step", "uses_masks")
ENDLESS = lr_scheduler.LambdaLR | lr_scheduler.StepLR | lr_scheduler.ExponentialLR | lr_scheduler.ReduceLROnPlateau


@contextmanager
def undisturbed(agent: Agent) -> Iterator[None]:
    """Puts back the random streams, the buffers, and what a `policy` with a memory sets."""
    before = {name: copy.copy(x) if type(x) in (dict, list) else x for name, x in vars(agent).items()}
    buffers = {x: x.clone() for net in before.values() if isinstance(net, nn.Module) for x in net.buffers()}
    try:
        with torch.no_grad(), separate_streams(0, agent.device):
            yield
    finally:
        for name, x in before.items():
            if type(x) is dict:
                getattr(agent, name).update(x)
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
            found.append(agent.model.value(agent.tensor(step.obs)))
    return [x.cpu().double() for x in found]


class Probe(Extra):
    name = "probe"

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def state_dict(self) -> dict:
        agent, obs = self.agent, self.agent.envs.obs
        if isinstance(obs, list):  # without whatever else the env has put in them
            space = agent.observation_space
            obs = [assemble(space, (np.array(pick(x, keys)) for keys, _ in leaves(space))) for x in obs[:4]]
        else:
            obs = map_arrays(lambda x: x[:4], obs)
        for weights in agent.model.state_dict().values():
            fix = "Try a lower --learning-rate. Any checkpoint is intact."
            require(weights.isfinite().all(), f"NaN or infinite weight or statistic at step {agent.global_step}. {fix}")
        return {"obs": obs, "outputs": outputs(agent, obs), "device": agent.device.type}


def own_script(saved: dict) -> str:
    source = saved["dir"] / "source" / saved["config"]["script"]
    return f"Open the run with its own script, {source if source.exists() else source.name}, and its own functions."


def check_fit(agent: Agent, saved: dict, script: dict[str, str]) -> None:
    """`script` has the name and the hash of the one that has just loaded the weights."""
    if probe := saved["extras"].get("probe"):
        tolerance = 1e-4 if probe["device"] == agent.device.type == "cpu" else 1e-2  # a GPU may round far more
        pairs = zip(outputs(agent, probe["obs"]), probe["outputs"], strict=False)
        fits = all(x.shape == y.shape and torch.allclose(x, y, tolerance, tolerance) for x, y in pairs)
        require(fits, f"The saved weights do not compute here what they did in training. {own_script(saved)}")
    elif not saved.get("is_migrated"):  # a script that ran alone saved no outputs
        is_own = any(saved["config"][key] == ours for key, ours in script.items())
        require(is_own, f"Another script trained this run, alone, so its weights may not fit. {own_script(saved)}")


def state_for(agent: Agent, saved: dict) -> dict:
    """What a new agent is to load of a checkpoint."""
    state = migration.state_for(agent, saved) if saved.get("is_migrated") else saved["agent"]
    state = {name: x for name, x in state.items() if not (isinstance(x, dict) and x.get(OTHER, True) is None)}
    fits = (agent.observation_space, agent.action_space) == tuple(saved["spaces"])
    require(fits, "The env's spaces or their bounds are not those that the policy was made for. Use its own env.")
    if saved.get("is_origin"):
        state = networks_of(agent, state)
    elif agent.envs and agent.args.total_timesteps != saved["config"]["total_timesteps"]:
        for name, x in vars(agent).items():
            has_end = isinstance(x, lr_scheduler.LRScheduler) and not isinstance(x, ENDLESS)
            require(not has_end, f"agent.{name} was planned for the run's first length. Go on with --init-from.")
    for name, packed in state.items():
        network, weights = getattr(agent, name, None), isinstance(packed, dict) and packed.get("<state>")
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
    for weights in (x["<state>"] for x in kept.values() if isinstance(x, dict)):
        for name in (x for x in weights if x.rpartition(".")[2] == "count"):
            if getattr(weights.get(name.removesuffix("count") + "std"), "ndim", None) == 0:
                weights[name].zero_()  # the new task may pay on another scale, which the first update then fits
    return kept
