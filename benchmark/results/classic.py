"""Run --classic, and our defaults, on the envs and budgets of CleanRL's published tables.

Each finished run is added to benchmark/results/classic.jsonl, and those that are there are not run again.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

from ..logs.own import read_archive
from .suite import make_parser, run_and_keep


class Published(NamedTuple):
    script: str  # ours for that env
    steps: int
    train_return: int


# From https://docs.cleanrl.dev/rl-algorithms/ppo/, for its ppo.py and ppo_continuous_action.py.
CLEANRL = {
    "CartPole-v1": Published("ppo_discrete", 500_000, 490),
    "Acrobot-v1": Published("ppo_discrete", 500_000, -86),
    "MountainCar-v0": Published("ppo_discrete", 500_000, -200),
    "Hopper-v4": Published("ppo_continuous", 1_000_000, 2383),
    "Walker2d-v4": Published("ppo_continuous", 1_000_000, 2288),
    "HalfCheetah-v4": Published("ppo_continuous", 1_000_000, 1443),
}
SEEDS = range(101, 111)


def main(argv: list[str]) -> int:
    parser = make_parser(__doc__, list(CLEANRL), ["classic", "ours"], Path(__file__).with_name("classic.jsonl"))
    args, for_the_sweep = parser.parse_known_args(argv)
    done = {(x.config["classic"], x.config["env_id"], x.config["seed"]) for x in read_archive(args.archive, [])}
    for side, env_id in itertools.product(args.sides, args.env_ids):
        is_classic = side == "classic"
        script, steps, _ = CLEANRL[env_id]
        flags = [f"--classic={is_classic}", f"--total-timesteps={round(args.scale * steps)}", "--eval-every=0"]
        seeds = [seed for seed in SEEDS if (is_classic, env_id, seed) not in done]
        command = ["--scripts", script, "--env-ids", env_id, *for_the_sweep]
        if status := run_and_keep(command, seeds, flags, args.out / f"{side} {env_id}", args.archive):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
