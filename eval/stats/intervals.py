"""95% confidence intervals of a mean over clustered rows.

The methods come from survey sampling, and docs/reference/scores.md cites them.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from eval.stats.clusters import MIN_CLUSTER_COUNT, ClusterSums

Interval = tuple[float, float]

TAIL_PROBABILITY = 0.025
UNBOUNDED = (-math.inf, math.inf)
VARIANCE_TOLERANCE = 1e-24  # a smaller variance is rounding error
MAX_EFFECTIVE_SAMPLE_SIZE = 1e12  # beyond it the beta distribution's quantiles lose their precision


@dataclass(frozen=True)
class VarianceEstimate:
    """The sampling variance of an estimate, with its degrees of freedom."""

    variance: float
    degrees_of_freedom: int

    @property
    def t_critical(self) -> float:
        """Return the two-sided 95% critical value of Student's t."""
        return float(special.stdtrit(self.degrees_of_freedom, 1 - TAIL_PROBABILITY))


def estimate_linearised_variance(
    influences: np.ndarray, is_scored: np.ndarray, strata: np.ndarray | None
) -> VarianceEstimate | None:
    """Estimate the variance from per-cluster `influences`, stratified by `strata`.

    Return None if fewer than `MIN_CLUSTER_COUNT` entries of `is_scored` are true.
    """
    if is_scored.sum() < MIN_CLUSTER_COUNT:
        return None
    strata = np.zeros(len(influences), dtype=int) if strata is None else strata
    sizes = np.bincount(strata)
    deviations = influences - (np.bincount(strata, influences) / sizes)[strata]
    variance = float(np.bincount(strata, deviations**2) @ (sizes / (sizes - 1)))
    degrees_of_freedom = int(is_scored.sum()) - np.count_nonzero(np.bincount(strata, is_scored))
    return VarianceEstimate(variance if variance > VARIANCE_TOLERANCE else 0.0, max(1, int(degrees_of_freedom)))


def _estimate_mean_and_variance(clusters: ClusterSums) -> tuple[float, VarianceEstimate | None]:
    if (mean := clusters.mean) is None:
        return math.nan, None
    influences = (clusters.sums - mean * clusters.sizes) / clusters.sizes.sum()
    return mean, estimate_linearised_variance(influences, clusters.sizes > 0, clusters.strata)


def compute_t_bounds(
    estimate: float, variance_estimate: VarianceEstimate | None, limits: Interval = UNBOUNDED
) -> Interval | None:
    """Return Student's interval around `estimate`, clipped to `limits`.

    Return None if `variance_estimate` is None or 0: equal clusters give no information about the variance.
    """
    if variance_estimate is None or not variance_estimate.variance:
        return None
    margin = variance_estimate.t_critical * math.sqrt(variance_estimate.variance)
    return max(limits[0], estimate - margin), min(limits[1], estimate + margin)


def compute_t_interval(clusters: ClusterSums, limits: Interval = UNBOUNDED) -> Interval | None:
    """Return Student's interval for the mean of `clusters`, clipped to `limits`."""
    return compute_t_bounds(*_estimate_mean_and_variance(clusters), limits)


def compute_beta_interval(clusters: ClusterSums, is_binary: bool = True) -> Interval | None:
    """Return Korn and Graubard's interval for the mean of `clusters`, whose scores are from 0 to 1.

    It is the Clopper-Pearson interval at the effective sample size. Set `is_binary` if every score is 0 or 1.
    """
    mean, variance_estimate = _estimate_mean_and_variance(clusters)
    if variance_estimate is None:
        return None
    row_count = clusters.sizes.sum()
    effective_size = (
        mean * (1 - mean) / variance_estimate.variance if variance_estimate.variance else clusters.scored_cluster_count
    )
    effective_size *= (special.stdtrit(row_count - 1, 1 - TAIL_PROBABILITY) / variance_estimate.t_critical) ** 2
    # Continuous scores vary less than Bernoulli trials, so their effective size can exceed `row_count`.
    effective_size = min(effective_size, row_count if is_binary else MAX_EFFECTIVE_SAMPLE_SIZE)
    successes, failures = mean * effective_size, (1 - mean) * effective_size
    low = special.betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 0 else 0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 0 else 1
    return float(low), float(high)


def compute_gamma_interval(clusters: ClusterSums) -> Interval | None:
    """Return Fay and Feuer's interval for the mean of `clusters`, a sum of rare terms of unequal weight.

    Return None if the mean is 0, because no term then gives a weight.
    """
    mean, variance_estimate = _estimate_mean_and_variance(clusters)
    if variance_estimate is None or not mean:
        return None
    variance = variance_estimate.variance * (variance_estimate.t_critical / special.ndtri(1 - TAIL_PROBABILITY)) ** 2
    max_weight = clusters.sums.max() / clusters.sizes.sum()
    low = _compute_gamma_quantile(TAIL_PROBABILITY, mean, variance) if variance else mean
    return low, _compute_gamma_quantile(1 - TAIL_PROBABILITY, mean + max_weight, variance + max_weight**2)


def _compute_gamma_quantile(probability: float, mean: float, variance: float) -> float:
    return float(special.gammaincinv(mean**2 / variance, probability) * variance / mean)
