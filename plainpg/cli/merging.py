"""Merges the arguments given now with those of the run that is resumed, evaluated or started from."""

from dataclasses import MISSING, asdict, fields, replace
from pathlib import Path

from .. import machine
from ..console import say, say_once
from ..errors import flag, require
from ..protocols import Args, Script
from ..runs.checkpoints import Checkpoint, read_checkpoint, saved_args
from ..runs.format import BOOKKEEPING

FREE_TO_CHANGE = "resume evaluate cuda device compile async_envs num_workers".split()
FREE_TO_EVALUATE = """render capture_video eval_episodes eval_deterministic seed max_episode_steps native_envs env_id
    env_kwargs env_wrappers log_info""".split()
# Saved weights mean nothing without these.
MODEL_ARGS = """actor_layers critic_layers shared_layers activation critic_norm norm_activation obs_encoding norm_obs
    action_limit""".split()


def changed_fields(args: Args) -> list[str]:
    changed = []
    for field in fields(args):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(args, field.name) != default:
            changed.append(field.name)
    return changed


def merge_with_saved(script: Script, args: Args, typed: list[str] | None = None) -> Args:
    """`typed` names the flags on the command line. From Python, all that we know is which fields are not defaults."""
    given = [*changed_fields(args), *vars(args).get("_typed", [])] if typed is None else typed
    if run := args.resume or args.evaluate:
        merged = continue_run(args, given, Path(run), read_checkpoint(script, Path(run)))
    elif args.init_from:
        merged = inherit(script, args, given, read_checkpoint(script, Path(args.init_from)))
    else:
        return args
    vars(merged)["_typed"] = given  # `train` merges again, and must not forget a flag that was typed as its default
    return merged


def continue_run(args: Args, given: list[str], run: Path, checkpoint: Checkpoint) -> Args:
    """The run's arguments, with those given now. One that contradicts the run is refused."""
    saved, free = saved_args(checkpoint, type(args)), list(FREE_TO_CHANGE)
    if "cuda" in given or "device" in given:
        saved.device = None
    else:
        keep_device(saved, checkpoint.get("device") or saved.device)
    if args.evaluate:
        saved.capture_video = saved.compile = saved.async_envs = False
        free += FREE_TO_EVALUATE
    elif args.total_timesteps > saved.total_timesteps:
        free.append("total_timesteps")
    if args.run_dir and Path(args.run_dir).resolve() == run.resolve():
        free.append("run_dir")
    for name in given:
        then, now = getattr(saved, name), getattr(args, name)
        fix = "Leave it out, or start a new run with --init-from."
        require(name in free or now == then, f"{flag(name)} {now} contradicts the saved run's {then}. {fix}")
    return replace(saved, **{name: getattr(args, name) for name in given})


def keep_device(args: Args, used: str | None) -> None:
    """Go on with the kind of device that the run used, if this machine has it."""
    if used is None:
        return
    if used.startswith("cuda") or (args.device or "").startswith("cuda"):  # any GPU will do: Slurm renumbers them
        args.cuda, args.device = True, None
    elif machine.is_available(used):
        args.device = None if used == "cpu" and not args.cuda else used
    else:
        say(f"The run used {used}, which is not available, so this runs on the CPU.")
        args.cuda, args.device = False, None


def inherit(script: Script, args: Args, given: list[str], checkpoint: Checkpoint) -> Args:
    """For --init-from: take the model's arguments from that run, and those that a subclass added, unless given."""
    before = checkpoint["args"]
    shared = [field.name for field in fields(args) if field.name in before]
    for name in MODEL_ARGS:
        fits = name not in given or name not in before or as_saved(getattr(args, name)) == as_saved(before[name])
        require(fits, f"The saved weights do not fit {flag(name)}. Leave it out.")
    added = [name for name in shared if name not in script.Args.__dataclass_fields__ and name not in given]
    if taken := [f"{flag(name)} {before[name]}" for name in added if getattr(args, name) != before[name]]:
        say_once(f"Taken from {args.init_from}: {', '.join(taken)}")
    args = replace(args, **{name: before[name] for name in shared if name in MODEL_ARGS or name in added})

    now = asdict(args)
    differing = [x for x in shared if x not in BOOKKEEPING and as_saved(now[x]) != as_saved(before[x])]
    if changes := [f"{flag(name)} {now[name]} (was {before[name]})" for name in differing]:
        say_once(f"These differ from {args.init_from}: {', '.join(changes)}")
    return args


def as_saved(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
