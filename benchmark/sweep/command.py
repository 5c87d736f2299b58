"""Train scripts on envs and seeds. Run it again to skip the finished runs and resume the broken ones.

Flags after -- go to every script. In them, {seed} stands for each run's seed.
"""

import argparse
import importlib.util
import itertools
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from plainpg.secrets import without_secrets

from .code import find_script, imported_code
from .jobs import Job, hash_others
from .local import run_locally

SET_BY_THE_SWEEP = {"env-id", "seed", "run-dir", "resume", "evaluate"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchmark.sweep", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--scripts", nargs="+", required=True, help="names such as ppo_discrete, or paths to your copies")
    add("--env-ids", nargs="+", required=True)
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="default: 1 2 3")
    add("--out", type=Path, required=True, help="the folder for the runs and their logs")
    add("--grid", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="try every combination of these")
    add("--workers", type=int, help="runs at a time (default: 1 locally, 256 on Slurm)")
    add("--track", action="store_true", help="log to Weights & Biases, grouped by setting")
    add("--dry-run", action="store_true", help="print the commands, and write nothing")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit the runs as a job array")
    add("--partition")
    add("--gpus", type=int, help="for each run; also pass --cuda after --")
    add("--time-limit", type=int, metavar="MINUTES", help="before a run is requeued to resume (default: 60)")
    add("--sbatch", nargs="+", metavar="OPTION=VALUE", help="such as mem=8G account=lab cpus-per-task=4")
    return parser


def flag_name(word: str) -> str:
    return word.partition("=")[0].removeprefix("--").replace("_", "-").removeprefix("no-")


def grid_axis(text: str) -> list[str]:
    """`actor-layers=[64,64],[32]` as two flags. Commas inside brackets do not separate values."""
    name, _, rest = text.partition("=")
    values = [""]
    depth = 0
    for character in rest:
        depth += (character in "[{(") - (character in "]})")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    if not re.fullmatch(r"\w[\w-]*", name) or not all(map(str.strip, values)) or depth:
        raise ValueError(f"--grid takes FLAG=A,B, such as learning-rate=1e-3,3e-4, not `{text}`.")
    return [f"--{name.replace('_', '-')}={value.strip()}" for value in values]


def plan(args: argparse.Namespace, flags: list[str]) -> list[Job]:
    axes = [grid_axis(text) for text in args.grid]
    flags = [*flags, "--track"] if args.track else flags
    names = [flag_name(word) for word in [*(axis[0] for axis in axes), *flags] if word.startswith("--")]
    for name in names:
        if name in SET_BY_THE_SWEEP:
            raise ValueError(f"the sweep sets --{name} itself. Use --env-ids, --seeds and --out.")
        if names.count(name) > 1:
            raise ValueError(f"--{name} is given twice. Keep one.")
    written = [*itertools.chain(*axes), *(flags if args.slurm or args.dry_run else [])]
    if without_secrets(written) != written:
        raise ValueError(
            "--grid, --slurm and --dry-run write the flags down. Have the env read secrets from os.environ."
        )
    sources = {path: {path.name: path.read_bytes()} | imported_code(path) for path in map(find_script, args.scripts)}
    # Seeds vary slowest, so that a sweep that is cut short has something of every setting.
    combinations = itertools.product(args.seeds, args.env_ids, sources, itertools.product(*axes))
    out = args.out.resolve()
    others = cache(hash_others)
    jobs = [
        Job(path, sources[path], env_id, seed, grid, tuple(flags), out, others(path, env_id, (*grid, *flags)))
        for seed, env_id, path, grid in combinations
    ]
    return list({job.run_dir: job for job in jobs}.values())


def check(args: argparse.Namespace) -> None:
    if not args.dry_run and not importlib.util.find_spec("fcntl"):
        raise ValueError(
            "a sweep needs Linux or macOS. On Windows, use WSL, or run the commands that --dry-run prints."
        )
    if args.workers is not None and args.workers < 1:
        raise ValueError("--workers must be at least 1.")
    for name in ("partition", "gpus", "time_limit", "sbatch"):
        if getattr(args, name) is not None and not args.slurm:
            raise ValueError(f"--{name.replace('_', '-')} needs --slurm.")
    if args.time_limit is not None and args.time_limit < 2:
        raise ValueError("--time-limit must be at least 2, because a run saves and stops in its last minute.")
    if not all(re.fullmatch(r"\w[\w-]*=.+", option) for option in args.sbatch or []):
        raise ValueError("--sbatch takes OPTION=VALUE, such as mem=8G.")
    if args.slurm and not args.dry_run and not shutil.which("sbatch"):
        raise ValueError("--slurm needs sbatch, which is not on the PATH. Run this on a login node.")


def run(jobs: list[Job], args: argparse.Namespace, signals: list[int]) -> None:
    for job in jobs:
        job.freeze()
    if not args.slurm:
        return run_locally(jobs, args.workers or 1, signals)
    try:
        from .slurm import run_on_slurm
    except ImportError as error:
        raise ValueError("--slurm needs submitit: pip install submitit") from error
    parameters = {
        "timeout_min": args.time_limit or 60,
        "slurm_array_parallelism": args.workers or 256,
        "slurm_partition": args.partition,
        "slurm_gres": f"gpu:{args.gpus}" if args.gpus else None,
        "slurm_additional_parameters": {"requeue": True} | dict(x.split("=", 1) for x in args.sbatch or []),
    }
    run_on_slurm(jobs, {name: value for name, value in parameters.items() if value is not None}, signals)


@contextmanager
def noting(signals: list[int], hangup: bool) -> Iterator[None]:
    """Within this, a signal to stop is only added to the list."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hangup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as cleanup:
        for number in numbers:
            before = signal.signal(number, lambda number, frame: signals.append(number))
            cleanup.callback(signal.signal, number, before)
        yield


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    args = make_parser().parse_args(argv[:split])
    signals: list[int] = []
    try:
        check(args)
        jobs = plan(args, argv[split + 1 :])
        todo = [job for job in jobs if not job.is_finished]
        resuming = sum(job.can_resume for job in todo)
        print(f"# {len(jobs)} runs: {len(jobs) - len(todo)} finished, {resuming} to resume", flush=True)
        if args.dry_run:
            print(*(shlex.join(job.command(job.script)) for job in todo), sep="\n")
            return 0
        if todo:
            with noting(signals, hangup=not args.slurm):
                run(todo, args, signals)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    unfinished = [job for job in jobs if not job.is_finished]
    if signals and unfinished:
        print(f"Stopped with {len(unfinished)} runs unfinished. The same command continues them.")
        return 128 + signals[0]
    for job in unfinished:
        print(f"FAILED {job.script.name} on {job.env_id}, seed {job.seed}: {job.last_words()}\n  see {job.log}")
    print(f"{len(jobs) - len(unfinished)} of {len(jobs)} runs finished.")
    package = __name__.partition(".")[0]  # it has another name once installed
    print("Compare them:", shlex.join(["python", "-m", f"{package}.compare", str(args.out), "--out", "figures"]))
    return 1 if unfinished else 0
