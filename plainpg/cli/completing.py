"""Checks a run's arguments against the machine and the saved run, and takes from that run what they leave open."""

import os
import sys
from dataclasses import MISSING, asdict, fields
from importlib.machinery import all_suffixes
from pathlib import Path

import torch

from ..console import say, say_once
from ..envs import video
from ..envs.making import takes_args
from ..errors import flag, require
from ..protocols import Args, Functions
from ..runs import identity, secrets
from ..runs.format import BOOKKEEPING, setting_hash
from ..runs.sources import modules_named_by

# Saved weights mean nothing without these.
MODEL_ARGS = """actor_layers critic_layers shared_layers activation critic_norm norm_activation obs_encoding norm_obs
    action_limit""".split()
# With the fields of the protocol, these are all that the four scripts have. A copy or a subclass added any other.
ALGORITHM_ARGS = """critic_learning_rate num_steps gamma gae_lambda num_minibatches update_epochs recompute_advantages
    clip_coef clip_vloss target_kl norm_adv ent_coef vf_coef max_grad_norm baseline init_log_std norm_reward""".split()


def changed_fields(args: Args) -> list[str]:
    defaults = {x.name: x.default if x.default_factory is MISSING else x.default_factory() for x in fields(args)}
    return [name for name, default in defaults.items() if getattr(args, name) != default]


def complete_args(args: Args, given: Args, functions: Functions, saved: dict) -> None:
    """`args` is the run's own copy of those that were `given`. If it resumes, the script has merged the saved ones."""
    require(not args.evaluate, "train() does not take `evaluate`: call load() and evaluate().")
    say_once.cache_clear()
    named = [*given.typed, *changed_fields(given)]
    if args.resume:
        check_continuation(args, named, saved)
        has_env = functions["env_fn"] or "env_fn" not in saved["config"]
        require(has_env, "This run was given an env_fn. Use its own program, or pass the same again from Python.")
        is_same_dir = "run_dir" not in named or Path(str(args.run_dir)).resolve() == saved["dir"].resolve()
        require(is_same_dir, f"--run-dir {args.run_dir} contradicts --resume, which goes on in the run's own.")
    elif args.init_from:
        inherit(args, named, saved)
    env_fn = functions["env_fn"]
    is_heard = not env_fn or takes_args(env_fn) or not (args.env_kwargs or args.native_envs or args.eval_envs)
    require(is_heard, "env_fn ignores env_kwargs, eval_envs and native_envs. Give it a parameter `args` to read them.")
    secrets.check_wrappers(args)
    check_machine(args)
    vars(args)["described"] = identity.describe_functions(functions, args) | vars(args).get("origin", {})


def check_continuation(args: Args, named: list[str], saved: dict) -> None:
    """For --resume and --evaluate."""
    config, own = saved["config"], asdict(args)
    lacking = sorted(set(config.get("added_args", ())) - own.keys())
    require(not lacking, f"This program lacks the run's arguments {lacking}. Use the one in its source/.")
    for name in own:
        if args.resume and secrets.HIDDEN in str(config.get(name)):
            is_same = secrets.hide({name: own[name]})[name] == config[name]
            require(is_same, f"{flag(name)} contradicts the saved run's {config[name]}.")
        require(secrets.HIDDEN not in str(own[name]), f"A run keeps no secrets. Give {flag(name)} {own[name]} again.")
    refuse_modules_within(saved["dir"], args, named)
    if "device" not in named:
        args.device = None
    if not {"cuda", "device"} & set(named):
        keep_device(args, config.get("device"))
    vars(args)["saved_spaces"] = saved["spaces"]


def refuse_modules_within(folder: Path, args: Args, named: list[str]) -> None:
    """A run may have been downloaded, so nothing in its folder is imported on the run's word alone."""
    if Path(sys.argv[0]).resolve().is_relative_to(folder.resolve() / "source"):
        return  # the user has chosen to run its code
    for name, module in modules_named_by(args.env_id, args.env_wrappers):
        parts = module.split(".")
        places = [Path(root, *parts[:n]) for root in (os.getcwd(), *sys.path) for n in range(1, len(parts) + 1)]
        files = [
            Path(f"{place}{name}{end}") for place in places for name in ("", "/__init__") for end in all_suffixes()
        ]
        is_inside = any(file.is_file() and file.resolve().is_relative_to(folder.resolve()) for file in files)
        fix = f"If you trust it, name it yourself with {flag(name)}."
        require(name in named or not is_inside, f"The run would import `{module}` from its own folder. {fix}")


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
    if args.cuda and not (args.device or torch.cuda.is_available()):
        say("--cuda: no GPU is available, so this runs on the CPU.")
    if args.capture_video:
        video.check_writer()


def added_fields(args: Args) -> list[str]:
    return [name for name in asdict(args) if name not in (*Args.__annotations__, *MODEL_ARGS, *ALGORITHM_ARGS)]


def inherit(args: Args, named: list[str], saved: dict) -> None:
    """For --init-from: take the model's arguments from that run, and those that a copy or a subclass added."""
    before = saved["config"]
    for name in (x for x in (*MODEL_ARGS, *added_fields(args)) if x in before and x in vars(args)):
        if getattr(args, name) == before[name] or secrets.HIDDEN in str(before[name]):
            continue
        require(
            name not in named or name not in MODEL_ARGS, f"The saved weights do not fit {flag(name)}. Leave it out."
        )
        if name not in named:
            setattr(args, name, before[name])
            say(f"Taken from {args.init_from}: {flag(name)} {before[name]}")
    now = secrets.hide(asdict(args))
    differing = [name for name in now if name in before and name not in BOOKKEEPING and now[name] != before[name]]
    if changes := [f"{flag(name)} {now[name]} (was {before[name]})" for name in differing]:
        say(f"These differ from {args.init_from}: {', '.join(changes)}")

    vars(args)["origin"] = {"init_setting": f"{setting_hash(before)}{which_policy(Path(str(args.init_from)), saved)}"}
    saved["config"] = {key: x for key, x in before.items() if key not in ("env_fn", "eval_env_fn", "agent_fn")}
    saved["is_origin"] = True


def which_policy(path: Path, saved: dict) -> str:
    """Nothing for a run's final one."""
    if path.is_file() and path.name != "checkpoint.pt":
        return f"/{path.stem}"
    return "" if (saved["dir"] / "summary.json").exists() else f"/step-{saved['global_step']}"
