"""Run the suite: our defaults beside Stable-Baselines3's, and its PPO as RL Baselines3 Zoo tunes it for each env.

All have the same budgets and the same evaluation.
Each finished run is added to benchmark/results/suite.jsonl, and those that are there are not run again. So the work,
about two days of one core, can be stopped, or shared between machines.
"""

import argparse
import itertools
import sys
from pathlib import Path

from .. import sweep
from ..logs.own import read_archive, read_run, write_archive
from ..speed import peers

ARCHIVE = Path(__file__).with_name("suite.jsonl")
CURVE_WINDOW = 20  # episodes; 100 of MuJoCo's are a tenth of a run
LONG = "HalfCheetah-v5 Hopper-v5 Walker2d-v5 Ant-v5 Humanoid-v5 Swimmer-v5 BipedalWalker-v3".split()
CONTINUOUS = (
    "InvertedDoublePendulum-v5 Reacher-v5 Pendulum-v1 MountainCarContinuous-v0 LunarLanderContinuous-v3".split()
)
DISCRETE = "LunarLander-v3 CartPole-v1 Acrobot-v1 MountainCar-v0 Taxi-v4".split()
FEW = "InvertedDoublePendulum-v5 LunarLander-v3 CartPole-v1 Acrobot-v1".split()
UNTUNED = ["Ant-v5", "Taxi-v4"]  # the Zoo leaves these at SB3's defaults, so it has no side there
SAME_BUDGET = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5"]  # it has tuned these for our budget
ENVS = {"ppo_continuous": LONG + CONTINUOUS, "ppo_discrete": DISCRETE, "pg_a2c": FEW, "pg_reinforce": FEW}
NAMES = {
    "ours": {script: script for script in ENVS},
    "sb3": {"ppo_continuous": "SB3 PPO", "ppo_discrete": "SB3 PPO", "pg_a2c": "SB3 A2C"},
    "zoo": {"ppo_continuous": "Zoo PPO", "ppo_discrete": "Zoo PPO"},
}
SEEDS = {"ours": range(91, 101), "sb3": range(31, 41), "zoo": range(31, 41)}
ALL_SEEDS = {"ours": [*SAME_BUDGET, "Ant-v5"], "sb3": [], "zoo": SAME_BUDGET}  # other envs get the first three


def budget(env_id: str) -> int:
    return 1_000_000 if env_id in LONG else 300_000


def seeds_of(side: str, env_id: str) -> range:
    return SEEDS[side] if env_id in ALL_SEEDS[side] else SEEDS[side][:3]


def program(side: str, script: str) -> tuple[str, list[str]]:
    if side == "ours":
        return script, ["--eval-every=0", "--no-action-masks"]  # SB3's PPO cannot take a mask
    flags = [f"--algorithm={script}", "--device=cpu", "--validate=false"]
    return peers.__file__, [*flags, "--zoo=true"] if side == "zoo" else flags


def make_parser(
    description: str | None, env_ids: list[str], sides: list[str], archive: Path
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--env-ids", nargs="+", choices=env_ids, default=env_ids, help="default: all")
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("sweeps", archive.stem), help="for the runs themselves")
    parser.add_argument("--archive", type=Path, default=archive)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each budget, for a trial")
    return parser


def run_and_keep(command: list[str], seeds: list[int], flags: list[str], out: Path, archive: Path) -> int:
    """One sweep, whose finished runs join the archive. Gives its exit status."""
    if not seeds:
        return 0
    status = sweep.main([*command, "--out", str(out), "--seeds", *map(str, seeds), "--", *flags])
    runs = [read_run(x.parent, [], CURVE_WINDOW) for x in sorted(out.glob("*/*/*/summary.json"))]
    write_archive([run for run in runs if run and run.config["seed"] in seeds], archive, None)
    return status


def main(argv: list[str]) -> int:
    parser = make_parser(__doc__, LONG + CONTINUOUS + DISCRETE, list(SEEDS), ARCHIVE)
    args, for_the_sweep = parser.parse_known_args(argv)  # such as --workers, --slurm or --dry-run
    done = {(x.name, x.config["env_id"], x.config["seed"]) for x in read_archive(args.archive, [])}
    for side, script, env_id in itertools.product(args.sides, ENVS, args.env_ids):
        is_untuned = side == "zoo" and env_id in UNTUNED
        if script not in NAMES[side] or env_id not in ENVS[script] or is_untuned:
            continue
        name = NAMES[side][script]
        path, flags = program(side, script)
        flags += [f"--total-timesteps={round(args.scale * budget(env_id))}", f"--exp-name={name}"]
        seeds = [seed for seed in seeds_of(side, env_id) if (name, env_id, seed) not in done]
        command = ["--scripts", path, "--env-ids", env_id, *for_the_sweep]
        if status := run_and_keep(command, seeds, flags, args.out / f"{name} {env_id}", args.archive):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
