"""Means, interquartile means and probabilities of improvement (Agarwal et al., 2021), with 95% intervals.

That paper's bootstrap intervals are far too narrow at a few seeds. benchmark.coverage measures how these hold up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

MIN_SEEDS = 3  # for an interval
ENOUGH_SEEDS = 30  # with fewer, all seeds can miss a rare failure, and no interval of a mean can allow for that


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # None with too few seeds
    high: float | None = None


def mean(scores: np.ndarray) -> Estimate:
    """Along the first axis, with Student's t interval."""
    centre = scores.mean(axis=0)
    if len(scores) < MIN_SEEDS:
        return Estimate(centre)
    radius = stats.t.ppf(0.975, len(scores) - 1) * scores.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return Estimate(centre, centre - radius, centre + radius)


def iqm(*scores: np.ndarray) -> float:
    """The mean of all scores but the lowest and the highest quarter, each rounded down."""
    return float(stats.trim_mean(np.concatenate(scores), 0.25))


def aggregate_iqm(scores_by_env: Sequence[np.ndarray]) -> Estimate:
    """Tukey and McLaughlin's t interval for a trimmed mean, with the variance taken within each env, as Welch's is."""
    value = iqm(*scores_by_env)
    sizes = np.array([len(scores) for scores in scores_by_env])
    if sizes.min() < MIN_SEEDS:
        return Estimate(value)
    ordered = np.sort(np.concatenate(scores_by_env))
    cut = sizes.sum() // 4
    kept = sizes.sum() - 2 * cut
    shares = sizes * [scores.clip(ordered[cut], ordered[-cut - 1]).var(ddof=1) for scores in scores_by_env]
    if not shares.any():
        return Estimate(value, value, value)
    welch_freedom = shares.sum() ** 2 / (shares**2 / (sizes - 1)).sum()
    trimmed_freedom = (sizes - 1).sum() * (kept - 1) / sizes.sum()
    freedom = min(welch_freedom, trimmed_freedom)
    radius = float(stats.t.ppf(0.975, freedom) * np.sqrt(shares.sum()) / kept)
    return Estimate(value, value - radius, value + radius)


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that one of our runs beats one of theirs, on an env picked at random. A tie counts as half.

    The interval holds each chance p that a test would not reject, with the variance that p implies (Newcombe, 2006)
    and a correction for continuity. At p = 1/2 that is the test of Mann and Whitney.
    """
    chances = [(np.sign(x[:, None] - y).mean() + 1) / 2 for x, y in zip(ours, theirs, strict=True)]
    value = float(np.mean(chances))
    n = np.array([len(scores) for scores in ours])
    m = np.array([len(scores) for scores in theirs])
    if min(n.min(), m.min()) < MIN_SEEDS:
        return Estimate(value)
    p = np.linspace(0, 1, 2001)[:, None]
    overlap = (1 - p) / (2 - p) + p / (1 + p)  # of two comparisons that share a run
    variances = p * (1 - p) * (1 + ((n + m) / 2 - 1) * overlap) / (n * m)
    allowed = (1.96 * np.sqrt(variances.sum(axis=1)) + 0.5 / (n * m).min()) / len(n)
    plausible = np.append(p[abs(p[:, 0] - value) <= allowed, 0], value)
    return Estimate(value, float(plausible.min()), float(plausible.max()))
