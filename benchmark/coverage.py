"""Measure by simulation how often each of compare's 95% intervals holds the true value."""

import argparse
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

from .report import stats
from .report.tables import Row, as_markdown

Draw = Callable[[np.random.Generator, int], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(sigma=0.75, size=n),
    "one seed in five fails": lambda rng, n: rng.normal(size=n) * 0.4 - 2.5 * (rng.random(n) < 0.2),
}
OFFSETS = [0.0, 0.5, 1.0]  # of three envs' scores


def measure(shape: str, seeds: int, trials: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    draw = SHAPES[shape]
    many = draw(rng, 400_000)
    others = draw(rng, 400_000)
    true_iqm = stats.iqm(*(many + x for x in OFFSETS))
    true_chance = np.mean(many + 0.5 > others)

    def holds(estimate: stats.Estimate, truth: float | np.floating) -> bool:
        return estimate.low is not None and estimate.high is not None and estimate.low <= float(truth) <= estimate.high

    outcomes = []
    for _ in range(trials):
        ours, theirs = ([draw(rng, seeds) + x for x in OFFSETS] for _ in range(2))
        outcome = {"mean": holds(stats.mean(ours[0]), many.mean()), "IQM": holds(stats.aggregate_iqm(ours), true_iqm)}
        outcome["improvement"] = holds(stats.probability_of_improvement([x + 0.5 for x in ours], theirs), true_chance)
        for name, envs in (("false alarms, 1 env", 1), ("false alarms, 3 envs", 3)):
            outcome[name] = not holds(stats.probability_of_improvement(ours[:envs], theirs[:envs]), 0.5)
        outcomes.append(outcome)
    return pd.DataFrame(outcomes).mean().to_dict()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="default: 2000")
    trials = max(1, parser.parse_args(argv).trials)
    rows: list[Row] = [{"scores": shape, "seeds": seeds} for shape in SHAPES for seeds in (3, 5, 10)]
    for row in rows:
        row |= {name: f"{rate:.1%}" for name, rate in measure(row["scores"], row["seeds"], trials).items()}
    print(as_markdown(rows))


if __name__ == "__main__":
    main(sys.argv[1:])
