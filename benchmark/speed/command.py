"""Measure our speed beside Stable-Baselines3, SBX and RSL-RL, in turns, on one thread each, on an idle machine."""

import argparse
import importlib.util
import math

import pandas as pd

from ..publish import time_to_return_rows
from ..report.tables import Row, as_markdown
from .calls import time_calls
from .works import WORKS, Work, measure

# The sides that are left out where their module is not installed.
OPTIONAL = {"sbx": "sbx", "envpool": "envpool"}


def spread(values: pd.Series) -> str:
    """The median, then the least and the greatest."""
    digits = 2 if str(values.name).startswith("ratio") else 0
    median, low, high = (f"{x:,.{digits}f}" for x in values.agg(["median", "min", "max"]))
    return median if low == high else f"{median} ({low} to {high})"


def in_turns(work: Work, args: argparse.Namespace) -> list[Row]:
    budget = 2048 * max(1, round(work.steps * args.scale / 2048))
    rows = []
    sides = {side: own for side, own in work.sides.items() if side not in args.without}
    for seed in range(1, args.pairs + 1):
        settings = work.settings | {"total_timesteps": budget, "device": args.device, "seed": seed}
        turn: list[dict] = [{"side": side, **measure(side, work.script, settings | own)} for side, own in sides.items()]
        speeds = {row["side"]: row["steps/s"] for row in turn}
        bases = {"ratio": turn[0]["steps/s"]} | ({"ratio to SBX": speeds["sbx"]} if "sbx" in speeds else {})
        rows += [row | {name: row["steps/s"] / x for name, x in bases.items()} for row in turn]
    return pd.DataFrame(rows).groupby("side", sort=False).agg(spread).reset_index().to_dict("records")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("benchmark.speed", description=__doc__)
    parts = [*WORKS, "calls", "time-to-return"]
    usual = [name for name in WORKS if name != "robot"]
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=usual, help="default: all but robot and the last two"
    )
    parser.add_argument("--pairs", type=int, default=3, help="turns of each side, each on its own seed (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of every run")
    parser.add_argument("--device", default="cpu", help="for both sides")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out the --compile rows")
    parser.add_argument("--without", nargs="+", default=[], metavar="SIDE", help="leave these out, such as sb3")
    args = parser.parse_args(argv)
    args.without += [] if args.compile else ["compiled"]
    for side in (side for side, module in OPTIONAL.items() if not importlib.util.find_spec(module)):
        args.without.append(side)
    if args.pairs < 1 or not 0 < args.scale < math.inf:
        parser.error("--pairs and --scale must be above 0.")
    needs_sb3 = "sb3" not in args.without and any("sb3" in WORKS[name].sides for name in args.parts if name in WORKS)
    if needs_sb3 and not importlib.util.find_spec("sb3_contrib"):
        parser.error("the comparison needs Stable-Baselines3: pip install stable-baselines3 sb3-contrib")
    if "robot" in args.parts and not importlib.util.find_spec("rsl_rl"):
        parser.error("the robot part needs RSL-RL: pip install rsl-rl-lib")
    try:
        for name in args.parts:
            others = {"calls": time_calls, "time-to-return": time_to_return_rows}
            rows = in_turns(WORKS[name], args) if name in WORKS else list(others[name]())
            print(f"## {name}\n\n{as_markdown(rows)}", flush=True)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    return 0
