"""Means, interquartile means and probabilities of improvement, with 95% intervals (Agarwal et al., 2021)."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

MIN_SEEDS = 3  # for an interval
RESAMPLES = 2000


class Estimate(NamedTuple):
    value: Any
    low: Any = None  # None with too few seeds
    high: Any = None


def mean(scores: np.ndarray) -> Estimate:
    """Along the first axis, with Student's t interval: with a few seeds, a bootstrap's would be too narrow."""
    centre = scores.mean(axis=0)
    if len(scores) < MIN_SEEDS:
        return Estimate(centre)
    radius = stats.t.ppf(0.975, len(scores) - 1) * scores.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return Estimate(centre, centre - radius, centre + radius)


def iqm(*scores: np.ndarray, axis: int = -1) -> Any:
    """The mean of all scores but the lowest and the highest quarter, each rounded down."""
    return stats.trim_mean(np.concatenate(scores, axis=axis), 0.25, axis=axis)


def stratified_bootstrap(statistic: Callable[..., Any], strata: Sequence[np.ndarray]) -> Estimate:
    """A percentile interval, from resampling the seeds of each stratum apart."""
    value = float(statistic(*strata, axis=-1))
    if min(map(len, strata)) < MIN_SEEDS:
        return Estimate(value)
    with warnings.catch_warnings(action="ignore"):  # equal scores are no fault
        result = stats.bootstrap(strata, statistic, n_resamples=RESAMPLES, vectorized=True, method="percentile", rng=0)
    return Estimate(value, *map(float, result.confidence_interval))


def aggregate_iqm(scores_by_env: Sequence[np.ndarray]) -> Estimate:
    return stratified_bootstrap(iqm, scores_by_env)


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that one of our runs beats one of theirs, on an env picked at random. A tie counts as half."""

    def statistic(*scores: np.ndarray, axis: int) -> Any:
        chances = []
        for x, y in zip(scores[: len(ours)], scores[len(ours) :], strict=True):
            n, m = x.shape[-1], y.shape[-1]
            ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
            chances.append(
                (ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m)
            )  # Mann and Whitney's U, as a share
        return np.mean(chances, axis=0)

    return stratified_bootstrap(statistic, [*ours, *theirs])
