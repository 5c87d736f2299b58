"""Makes an agent: a new one, a saved one, or a new one from saved weights."""

import os
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import cast

import torch
from gymnasium import Space
from torch import nn

from .. import machine, randomness
from ..console import say
from ..envs.observations import Encoder
from ..envs.spaces import unpack_space
from ..errors import UserError, require
from ..protocols import Agent, Args, Script
from .checkpoints import Checkpoint, read_checkpoint, restore_format_1_adam, saved_args
from .config import changed_functions, describe_functions
from .format import digest
from .functions import Functions
from .packing import attributes

OF_ONE_RUN = ("optimizer", "starting", "running_return", "global_step")


def make_agent(script: Script, spaces: tuple[Space, Space], args: Args, functions: Functions) -> Agent:
    encoder = Encoder(spaces[0], args)
    machine.check_device(args)
    machine.check_network(args, sum(part.num_features for part in encoder.parts))
    if "OMP_NUM_THREADS" not in os.environ and not encoder.has_image:
        torch.set_num_threads(1)  # more only slow an MLP down
    model = functions.model_fn(*spaces, args) if functions.model_fn else None
    make = functions.agent_fn or script.Agent
    agent = make(*spaces, args, model)  # type: ignore[call-arg]
    randomness.devices_in_use.add(agent.device)
    return agent


def require_functions(saved: Checkpoint, functions: Functions, names: list[str]) -> None:
    missing = " and ".join(name for name in saved["functions"] if name in names and name not in functions.given())
    require(not missing, f"This run was given {missing}. Use its own program, or pass the same again from Python.")


def saved_spaces(saved: Checkpoint) -> tuple[Space, Space]:
    return unpack_space(saved["spaces"][0]), unpack_space(saved["spaces"][1])


def load_state(agent: Agent, state: dict[str, object]) -> None:
    try:
        agent.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"The saved weights do not fit this network. {error}") from error


def restore_agent(script: Script, saved: Checkpoint, args: Args, functions: Functions) -> Agent:
    agent = make_agent(script, saved_spaces(saved), args, functions)
    load_state(agent, saved["agent"])
    if saved["format_version"] == 1:
        restore_format_1_adam(agent, saved)
    return agent


def unrestored(agent: Agent, saved: Checkpoint) -> list[str]:
    """The attributes that a resumed agent lacks, or has only as `__init__` left them."""
    names = dict.fromkeys([*attributes(agent), *saved.get("unsaved", [])])
    # Format 1's optimiser is restored apart, and before `learn` there was no `added`.
    return [name for name in names if name not in saved["agent"] and name not in ("optimizer", "added")]


def agent_from_weights(script: Script, saved: Checkpoint, args: Args, functions: Functions) -> Agent:
    """For --init-from: the networks and normalisers carry over, and all else that was saved is named."""
    require_functions(saved, functions, ["model_fn"])
    agent = make_agent(script, saved_spaces(saved), args, functions)
    state = {name: x for name, x in saved["agent"].items() if name not in OF_ONE_RUN}
    if "added" in state and cast(dict, state["added"])["<state>"].keys() != agent.added.state_dict().keys():
        del state["added"]  # those that are also attributes carry over, or are named, as such
    networks = {
        name: x for name, x in state.items() if isinstance(getattr(agent, name, None), nn.Module | nn.Parameter)
    }
    load_state(agent, networks)
    if left := sorted(state.keys() - networks.keys()):
        say(f"--init-from carries over only the networks that this agent has, and so not {', '.join(left)}.")
    for name in networks:
        forget_scales(getattr(agent, name))
    return agent


def forget_scales(network: nn.Module | nn.Parameter) -> None:
    """The new task may pay on another scale, so a normaliser of one number is fitted anew at the first update."""
    for module in network.modules() if isinstance(network, nn.Module) else []:
        buffers = dict(module.named_buffers(recurse=False))
        if buffers.keys() == {"mean", "std", "count"} and buffers["mean"].ndim == 0:
            buffers["count"].zero_()


def open_agent(script: Script, saved: Checkpoint, run: Path, args: Args, functions: Functions) -> Agent:
    """A saved agent, to act with. Weights can fit a network that they were not trained in, so other code is named."""
    folder, config = run if run.is_dir() else run.parent, saved["config"]
    own_script = folder / "source" / str(config.get("script")) if "script" in config else f"{config['exp_name']}.py"
    if config.get("script_hash") != digest(Path(script.__file__).read_bytes()):
        other = f"{Path(script.__file__).name} is not the script that trained this run, which is {own_script}"
        say(f"warning: {other}. If their networks differ, so does the policy: open the run with its own.")
    for name in changed_functions(config, describe_functions(script, args, functions), ["model_fn", "agent_fn"]):
        say(f"warning: This {name} is not the one that trained this run. If their networks differ, so does the policy.")
    agent = restore_agent(script, saved, args, functions)
    agent.run_dir = folder
    return agent


def load(script: Script, run: Path, functions: Functions, device: str) -> Agent:
    saved = read_checkpoint(script, run)
    require_functions(saved, functions, ["model_fn", "agent_fn"])
    added = [(name, object, None) for name in saved.get("added_args", [])]
    args = saved_args(saved, make_dataclass("Args", added, bases=(script.Args,)) if added else script.Args)
    args = replace(args, device=device, compile=False)
    machine.check_device(args)
    with randomness.separate_streams(args.seed, torch.device(device)):
        return open_agent(script, saved, run, args, functions)
