"""Checks a run's arguments against the machine and the saved run, and takes from that run what they leave open."""

import copy
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.machinery import all_suffixes
from itertools import product
from pathlib import Path
from typing import cast

import torch

from .. import secrets
from ..console import say, say_once
from ..envs import video
from ..envs.making import takes_args
from ..errors import flag, require
from ..protocols import Args
from ..runs.checkpoints.migration import Saved
from ..runs.format import BOOKKEEPING, MODEL_ARGS, added_fields, changed_fields, setting_hash
from ..runs.identity.functions import describe_functions
from ..runs.supervision import supervised
from ..sources import modules_named_by


def complete(args: Args, given: Args, saved: dict, read_checkpoint: Callable[[str], dict]) -> tuple[Args, dict]:
    """If the run resumes, the script has merged the saved arguments into `args`."""
    require(not args.evaluate, "train() does not take `evaluate`: call load() and evaluate().")
    say_once.cache_clear()
    run = supervised()
    args = copy.deepcopy(args)
    named = [*given.typed, *changed_fields(given)]
    if args.resume:
        run.saved = cast(Saved, saved)
        check_continuation(args, named, run.saved)
        has_env = run.functions["env_fn"] or "env_fn" not in saved["config"]
        require(has_env, "This run was given an env_fn. Use its own program, or pass the same again from Python.")
    elif args.init_from:
        saved = cast(Saved, read_checkpoint(args.init_from))
        run.origin = saved
        run.described["init_setting"] = setting_hash(saved["config"]) + run.origin.which_policy()
        inherit(args, named, saved)
    require_heard(run.functions["env_fn"], args, ["env_kwargs", "native_envs"])
    own = run.functions["eval_env_fn"]
    require_heard(own if callable(own) else run.functions["env_fn"], args, ["eval_envs"])
    secrets.check_wrappers(args.env_wrappers)
    check_machine(args)
    run.described |= describe_functions(run.functions, args)
    return args, saved


def require_heard(env_fn: Callable | None, args: Args, names: list[str]) -> None:
    if not env_fn or takes_args(env_fn):
        return
    for name in names:
        require(not getattr(args, name, None), f"env_fn ignores {flag(name)}. Give it a parameter `args` to read it.")


def check_continuation(args: Args, named: list[str], saved: Saved) -> None:
    """For --resume and --evaluate."""
    config = saved["config"]
    own = asdict(args)
    lacking = sorted(set(config.get("added_args", ())) - own.keys())
    require(not lacking, f"This program lacks the run's arguments {lacking}. Use the one in its source/.")
    for name in own:
        if args.resume and secrets.HIDDEN in str(config.get(name)):  # a secret may have been renewed
            now, before = (re.sub("<secret.*?>", "", str(x)) for x in (secrets.hide(own[name], name), config[name]))
            require(now == before, f"{flag(name)} contradicts the saved run's {config[name]}.")
        require(secrets.HIDDEN not in str(own[name]), f"A run keeps no secrets. Give {flag(name)} {own[name]} again.")
    refuse_modules_within(saved.path.parent, args, named)
    if "device" not in named:
        args.device = None
    if not {"cuda", "device"} & set(named):
        keep_device(args, config.get("device"))


def refuse_modules_within(folder: Path, args: Args, named: list[str]) -> None:
    """A run may have been downloaded, so nothing in its folder is imported on the run's word alone."""
    if Path(sys.argv[0]).resolve().is_relative_to(folder.resolve() / "source"):
        return  # the user has chosen to run its code
    for name, module in modules_named_by(args.env_id, args.env_wrappers):
        is_inside = any(file.resolve().is_relative_to(folder.resolve()) for file in files_for(module))
        fix = f"If you trust it, name it yourself with {flag(name)}."
        require(name in named or not is_inside, f"The run would import `{module}` from its own folder. {fix}")


def files_for(module: str) -> Iterator[Path]:
    """Each that importing it might run, with those of the packages that hold it."""
    parts = module.split(".")
    roots = [os.getcwd(), *sys.path]
    for root, depth, inner, suffix in product(roots, range(1, len(parts) + 1), ("", "/__init__"), all_suffixes()):
        file = Path(f"{Path(root, *parts[:depth])}{inner}{suffix}")
        if file.is_file():
            yield file


def is_available(device: str) -> bool:
    try:
        torch.zeros(1, device=device)
    except Exception:  # torch raises a different type for each kind of device
        return False
    return True


def keep_device(args: Args, used: str | None) -> None:
    """Go on with the kind of device that the run used, if this machine has it."""
    if used and used.startswith("cuda"):  # any GPU will do: Slurm renumbers them
        args.cuda = True
    elif used and is_available(used):
        args.device = None if used == "cpu" and not args.cuda else used
    elif used:
        say(f"The run used {used}, which is not available, so this runs on the CPU.")


def check_machine(args: Args) -> None:
    has_device = not args.device or is_available(args.device)
    require(has_device, f"--device {args.device} is not available. Leave it out to use the CPU.")
    if args.capture_video:
        video.check_writer()


def inherit(args: Args, named: list[str], saved: dict) -> None:
    """For --init-from: take the model's arguments from that run, and those that a copy or a subclass added."""
    before = saved["config"]
    for name in (x for x in (*MODEL_ARGS, *added_fields(args)) if x in before and hasattr(args, x)):
        if getattr(args, name) == before[name] or secrets.HIDDEN in str(before[name]):
            continue
        contradicts = name in named and name in MODEL_ARGS
        require(not contradicts, f"The saved weights do not fit {flag(name)}. Leave it out.")
        if name not in named:
            setattr(args, name, before[name])
            say(f"Taken from {args.init_from}: {flag(name)} {before[name]}")
    now = secrets.hide(asdict(args))
    differing = [name for name in now if name in before and name not in BOOKKEEPING and now[name] != before[name]]
    if changes := [f"{flag(name)} {now[name]} (was {before[name]})" for name in differing]:
        say(f"These differ from {args.init_from}: {', '.join(changes)}")
    saved["config"] = {key: x for key, x in before.items() if key not in ("env_fn", "eval_env_fn", "agent_fn")}
