"""A search for PPO's hyperparameters with Optuna, which stops poor trials early.

Each trial is an ordinary run with a seed of its own. The best of many scores is partly luck, so the winner is trained
again on fresh seeds, and that is the score to report. Flags that you change from their defaults are not searched.
For Box actions, import ppo_continuous in its place.

    python -m examples.search --env-id Acrobot-v1 --total-timesteps 5e4 --trials 20 --run-dir runs/search
    python -m examples.search --resume runs/search    # after a kill; so does the first command
"""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import filelock
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import TrialState

import plainpg
import ppo_discrete as ppo
from plainpg.toolkit import hide, without_secrets

SPACE: dict[str, BaseDistribution] = {
    "learning_rate": FloatDistribution(3e-5, 1e-2, log=True),
    "gamma": FloatDistribution(0.95, 0.999),
    "gae_lambda": FloatDistribution(0.8, 1.0),
    "ent_coef": FloatDistribution(1e-4, 0.1, log=True),
}
FRESH = 1_000_000  # the winner's seeds start this far beyond the trials'


@dataclass
class Args(ppo.Args):
    run_dir: str | None = "runs/search"  # for the study and its runs
    eval_every: int = 0  # env steps between the evaluations that may prune a trial; 0: a fifth of it
    trials: int = 20  # that end, are pruned, or fail with a NaN
    final_seeds: int = 3  # to score the winner on


def score(args: Args, params: dict, seed: int, name: str, trial: optuna.Trial | None = None) -> float | None:
    """Train a run, or go on with it. Gives its final return, or None if it was pruned."""

    def report(agent: ppo.Agent, metrics: dict[str, float]) -> None:
        if trial and "eval/return" in metrics:
            trial.report(metrics["eval/return"], agent.global_step)
            if trial.should_prune():
                raise plainpg.Stop

    folder = Path(str(args.run_dir), name)
    settings = {name: getattr(args, name) for name in asdict(ppo.Args())} | params | {"typed": ()}
    settings |= {"seed": seed, "run_dir": str(folder), "eval_every": args.eval_every or args.total_timesteps // 5}
    has_begun = (folder / "checkpoint.pt").exists()
    resumed = {"resume": str(folder), "env_kwargs": args.env_kwargs}  # which may hold a secret that no run keeps
    agent = ppo.train(ppo.Args(**resumed if has_begun else settings), on_iteration=report)
    summary = Path(str(agent.run_dir), "summary.json")
    return json.loads(summary.read_text())["eval_return"] if summary.exists() else None


def search(args: Args, study: optuna.Study) -> None:
    for killed in study.get_trials(states=[TrialState.RUNNING]):  # its successor takes over its run
        study.tell(killed.number, state=TrialState.FAIL)
        study.enqueue_trial(killed.params, user_attrs=killed.user_attrs)
    space = {name: x for name, x in SPACE.items() if getattr(args, name) == getattr(Args, name)}
    ended = [TrialState.COMPLETE, TrialState.PRUNED]
    while sum(trial.state in ended or "diverged" in trial.user_attrs for trial in study.trials) < args.trials:
        trial = study.ask(space)
        number = trial.user_attrs.get("run", trial.number)
        trial.set_user_attr("run", number)
        try:
            value = score(args, trial.params, args.seed + number, f"trial-{number}", trial)
            study.tell(trial, value, TrialState.PRUNED if value is None else TrialState.COMPLETE)
        except ppo.UserError as error:
            if "NaN or infinite" not in str(error):
                raise
            trial.set_user_attr("diverged", str(error))
            study.tell(trial, state=TrialState.FAIL)

    ppo.require(
        study.get_trials(states=[TrialState.COMPLETE]), "No trial ran to its end. Narrow SPACE, or add --trials."
    )
    best = study.best_trial
    seeds = [args.seed + FRESH + i for i in range(args.final_seeds)]
    scores = [score(args, best.params, seed, f"winner-{best.user_attrs['run']}-seed-{seed}") or 0.0 for seed in seeds]
    winner = {"params": best.params, "score_in_search": best.value, "seeds": seeds, "scores": scores}
    Path(str(args.run_dir), "winner.json").write_text(json.dumps(winner, indent=2))
    print(
        f"The winner, {best.params}, scored {best.value:,.2f} in the search, and {fmean(scores):,.2f} on fresh seeds."
    )


def open_study(args: Args, argv: list[str]) -> None:
    ppo.require(min(args.trials, args.final_seeds, args.eval_episodes) > 0, "A search needs trials, seeds, episodes.")
    folder = Path(str(args.run_dir))
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock", timeout=0):
        storage = f"sqlite:///{folder / 'study.db'}"
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
        study = optuna.create_study(storage=storage, study_name="ppo", direction="maximize", load_if_exists=True)
        settings = json.dumps(
            hide(asdict(args)) | {"typed": None, "trials": None, "final_seeds": None, "run_dir": None}
        )
        began_with = json.loads(study.user_attrs.get("settings", "{}") if any(folder.glob("trial-*")) else "{}")
        is_same = all(json.loads(settings).get(name) == x for name, x in began_with.items())
        ppo.require(is_same, f"{folder} holds a search with other flags. Give them again, or another --run-dir.")
        study.set_user_attr("settings", settings)
        (folder / "command.json").write_text(json.dumps(without_secrets(argv)))
        study.pruner = pruner
        study.sampler = optuna.samplers.TPESampler(seed=args.seed + len(study.trials))
        search(args, study)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--resume", type=Path)
    known, argv = parser.parse_known_args(argv)
    if known.resume:
        ppo.require((known.resume / "command.json").exists(), f"{known.resume} holds no search.")
        argv = [*json.loads((known.resume / "command.json").read_text()), *argv, f"--run-dir={known.resume}"]
    ppo.main(argv, Args, train=lambda args: open_study(args, argv))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ppo.UserError, filelock.Timeout) as error:
        sys.exit(f"error: {error}")
