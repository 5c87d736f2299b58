"""--evaluate: scores a saved policy, and with --run-dir keeps the result where benchmark.compare finds it."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import cast

from .. import secrets
from ..console import say
from ..errors import flag, require
from ..protocols import Args, Functions, Metrics, Run
from ..runs.checkpoints.migration import Saved
from ..runs.evaluations import Evaluator, for_summary
from ..runs.format import changed_fields
from ..runs.identity.functions import describe_functions
from ..runs.supervision import supervise
from .completing import check_continuation, check_machine, require_heard

FREE = """evaluate typed run_dir exp_name cuda device compile async_envs num_workers render capture_video eval_episodes
    seed eval_deterministic eval_envs max_episode_steps native_envs env_id env_kwargs env_wrappers log_info""".split()
OF_THE_ENV = ["env_id", "env_kwargs", "env_wrappers", "max_episode_steps", "native_envs"]


def evaluate(
    given: Args, keywords: dict, read_checkpoint: Callable[[str], dict], make_agent: Callable, make_run: Callable
) -> None:
    """The last three are the script's own, so an edit to its `Run.evaluate` counts here too."""
    functions = dict.fromkeys(["env_fn", "model_fn", "agent_fn", "eval_env_fn"]) | keywords
    with supervise(given, functions) as supervisor:
        saved = cast(Saved, read_checkpoint(str(given.evaluate)))
        supervisor.saved = saved
        args = merged(given, saved)
        out = Path(given.run_dir or saved.path.parent)
        keeps = out.resolve() != saved.path.parent.resolve()
        require(not (keeps and any(out.glob("*"))), f"{out} is not empty. Give another --run-dir.")
        needed = ["model_fn", "agent_fn"]
        if "env_id" not in given.typed and not functions["eval_env_fn"]:  # then the env must be the run's own
            needed.append("eval_env_fn" if "eval_env_fn" in saved["config"] else "env_fn")
        agent = make_agent(saved["spaces"], args, {name: functions[name] for name in needed}, saved)
        run: Run = make_run(agent, functions, {})
        changed = [name for name in given.typed if getattr(args, name, None) != saved["config"].get(name)]
        require_heard(run.eval_env_fn, args, [x for x in changed if x in ("env_id", "env_kwargs", "eval_envs")])

        evaluator = Evaluator(run, supervisor)
        metrics = evaluator.score_all(sampled_too=keeps)
        if args.capture_video and (path := evaluator.film(out)):
            say(f"Wrote {path}")
        if keeps:
            keep(out, args, functions, saved, metrics)


def merged(given: Args, saved: Saved) -> Args:
    args = copy.deepcopy(given)
    named = [*given.typed, *changed_fields(given)]
    config = saved["config"]
    off = {"capture_video": False, "compile": False, "async_envs": False, "resume": None, "render": False, "typed": ()}
    for name, now in asdict(given).items():
        if name not in named:
            setattr(args, name, (config | off).get(name, now))
        elif name not in FREE:
            is_same = secrets.hide({name: now})[name] == config.get(name, now)
            require(is_same, f"{flag(name)} contradicts the saved run's {config.get(name)}. Leave it out.")
    if args.env_id == config["env_id"]:
        args.env_kwargs = config["env_kwargs"] | args.env_kwargs
    require(args.eval_episodes, "--eval-episodes must be at least 1.")
    check_continuation(args, named, saved)
    secrets.check_wrappers(args.env_wrappers)
    check_machine(args)
    return args


def keep(out: Path, args: Args, functions: Functions, saved: Saved, metrics: Metrics) -> None:
    """As a run of no training. Its seed is the policy's, so that the policies of one setting are its seeds."""
    before = saved["config"]
    step = saved["global_step"]
    config = before | secrets.hide(asdict(args)) | {"seed": before["seed"], "run_id": os.urandom(4).hex()}
    config["evaluated"] = saved.which_policy().lstrip("/") or "final"
    config["trained_on"] = {name: before.get(name) for name in (*OF_THE_ENV, "env_fn")}  # part of the setting
    config |= describe_functions({name: functions[name] for name in ("env_fn", "eval_env_fn")}, args)
    summary = {"global_step": step, "eval_seed": args.seed, "warnings": []} | for_summary(metrics)
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config, indent=2))
    (out / "metrics.jsonl").write_text(json.dumps({"global_step": step} | metrics) + "\n")
    (out / "summary.json").write_text(json.dumps(summary, indent=2))
