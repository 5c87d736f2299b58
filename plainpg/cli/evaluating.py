"""--evaluate: scores a saved policy, and with --run-dir keeps the result where benchmark.compare finds it."""

import copy
import json
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from ..console import say
from ..envs import video
from ..errors import flag, require
from ..protocols import Args, Evaluate, Functions, Metrics, NewEnv
from ..randomness import derive_seed, separate_streams
from ..runs import identity, secrets
from ..runs.evaluations import Evaluator, for_summary
from ..runs.guard import guarded
from .completing import changed_fields, check_continuation, check_machine, which_policy

FREE = """evaluate run_dir exp_name cuda device compile async_envs num_workers render capture_video eval_episodes seed
    eval_deterministic eval_envs max_episode_steps native_envs env_id env_kwargs env_wrappers log_info""".split()


def evaluate_saved(
    given: Args,
    keywords: dict,
    read_checkpoint: Callable[[str], dict],
    make_agent: Callable,
    new_env: NewEnv,
    evaluate: Evaluate,
) -> None:
    """The last four are the script's own."""
    with guarded(given):
        saved = read_checkpoint(str(given.evaluate))
        args, out = merged(given, saved), given.run_dir and Path(given.run_dir)
        keeps = out and out.resolve() != saved["dir"].resolve()
        require(not (out and keeps and any(out.glob("*"))), f"{out} is not empty. Give another --run-dir.")
        functions = dict.fromkeys(["env_fn", "model_fn", "agent_fn", "eval_env_fn"]) | keywords
        needed = ["model_fn", "agent_fn"]
        if "env_id" not in given.typed and not functions["eval_env_fn"]:  # then the env must be the run's own
            needed.append("eval_env_fn" if "eval_env_fn" in saved["config"] else "env_fn")
        agent = make_agent(args, {name: functions[name] for name in needed}, saved)

        seed = derive_seed(args.seed, "evaluation")
        with separate_streams(seed, agent.device), closing(Evaluator(agent, functions, new_env, evaluate)) as evaluator:
            metrics = evaluator.score_all(sampled_too=bool(keeps))
            if args.capture_video and (path := video.record(evaluator, out if out and keeps else saved["dir"])):
                say(f"Wrote {path}")
        if out and keeps:
            keep(out, args, given, functions, saved, metrics)


def merged(given: Args, saved: dict) -> Args:
    args, named, config = copy.deepcopy(given), [*given.typed, *changed_fields(given)], saved["config"]
    off = {"capture_video": False, "compile": False, "async_envs": False, "resume": None, "render": False}
    for name, now in asdict(given).items():
        if name not in named:
            setattr(args, name, (config | off).get(name, now))
        elif name not in FREE:
            is_same = secrets.hide({name: now})[name] == config.get(name, now)
            require(is_same, f"{flag(name)} contradicts the saved run's {config.get(name)}. Leave it out.")
    require(args.eval_episodes, "--eval-episodes must be at least 1.")
    check_continuation(args, named, saved)
    secrets.check_wrappers(args)
    check_machine(args)
    return args


def keep(out: Path, args: Args, given: Args, functions: Functions, saved: dict, metrics: Metrics) -> None:
    """As a run of no training. Its seed is the policy's, so that the policies of one setting are its seeds."""
    before, step = saved["config"], saved["global_step"]
    config = before | secrets.hide(asdict(args)) | {"seed": before["seed"], "run_id": os.urandom(4).hex()}
    config["evaluated"] = which_policy(Path(str(given.evaluate)), saved).lstrip("/") or "final"
    config |= identity.describe_functions({name: functions[name] for name in ("env_fn", "eval_env_fn")}, args)
    summary = {"global_step": step, "eval_seed": args.seed, "warnings": []} | for_summary(metrics)
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config, indent=2))
    (out / "metrics.jsonl").write_text(json.dumps({"global_step": step} | metrics) + "\n")
    (out / "summary.json").write_text(json.dumps(summary, indent=2))
