"""The sign-flip permutation test of a paired difference, which swaps the two sides at random within each cluster."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from scipy import special

from eval.stats.clusters import MIN_CLUSTER_COUNT, ClusterSums, assign_random_blocks
from eval.stats.intervals import TAIL_PROBABILITY, Interval

PERMUTATION_COUNT = 10_000
TILTED_PERMUTATION_COUNT = 4_000
MIN_MONTE_CARLO_P = 0.02  # below it, too few uniform permutations are as extreme as the data to estimate p
MAX_PERMUTATION_BLOCKS = 500  # more clusters swap in this many blocks, which keeps the test valid and its cost fixed
TIE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class SignFlipTest:
    """The test of the per-cluster `sums` of differences, over `sizes` rows per cluster."""

    sums: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_cluster_sums(cls, differences: ClusterSums) -> Self | None:
        """Create the test of `differences`, or return None with fewer than `MIN_CLUSTER_COUNT` scored clusters."""
        if differences.scored_cluster_count < MIN_CLUSTER_COUNT:
            return None
        is_scored = differences.sizes > 0
        sums, sizes = differences.sums[is_scored], differences.sizes[is_scored]
        sums = np.where(np.abs(sums) > TIE_TOLERANCE * sizes, sums, 0.0)
        if len(sums) > MAX_PERMUTATION_BLOCKS:
            blocks = assign_random_blocks(len(sums), MAX_PERMUTATION_BLOCKS)
            sums, sizes = np.bincount(blocks, sums), np.bincount(blocks, sizes)
        return cls(sums, sizes)

    def compute_p_value(self) -> float:
        """Return the two-sided p-value."""
        return self._monte_carlo_p if self._monte_carlo_p >= MIN_MONTE_CARLO_P else self._estimate_small_p()

    def is_significant(self, level: float) -> bool:
        """Return whether the p-value is below `level`, with importance sampling only if that `level` needs it."""
        return (self._monte_carlo_p if level > MIN_MONTE_CARLO_P else self.compute_p_value()) < level

    def compute_interval(self) -> Interval | None:
        """Return Hartigan's interval: the mean differences that the test does not reject at 5%.

        Return None if all sums are 0, which gives no information about the variance.
        """
        if not self.sums.any():
            return None
        sizes = _draw_swaps(len(self.sums)) @ self.sizes
        means = self._swapped_sums[sizes > 0] / sizes[sizes > 0]
        # A draw that swaps nothing is as extreme as the data, whatever the change, so it counts in both tails.
        tail_index = int(TAIL_PROBABILITY * (PERMUTATION_COUNT + 1)) - 1 - (PERMUTATION_COUNT - len(means))
        sorted_means = np.sort(means)
        return float(sorted_means[tail_index]), float(sorted_means[-1 - tail_index])

    @cached_property
    def _swapped_sums(self) -> np.ndarray:
        return _draw_swaps(len(self.sums)) @ self.sums

    @cached_property
    def _monte_carlo_p(self) -> float:
        total, tolerance = self.sums.sum(), TIE_TOLERANCE * np.abs(self.sums).sum()
        if abs(total) <= tolerance:
            return 1.0
        # A swap increases the magnitude of `total` if the sum of the swapped clusters has the opposite sign.
        extreme_count = int(np.count_nonzero(np.sign(total) * self._swapped_sums <= tolerance))
        return min(1.0, 2 * (extreme_count + 1) / (PERMUTATION_COUNT + 1))

    def _estimate_small_p(self) -> float:
        """Estimate p by importance sampling: draw signs that favour extreme totals, and reweight them to uniform."""
        magnitudes = np.abs(self.sums[self.sums != 0])
        opposing_sum = min(self.sums[self.sums > 0].sum(), -self.sums[self.sums < 0].sum())
        if not opposing_sum:
            return 2.0 ** (1 - len(magnitudes))
        tilt = _find_tilt(magnitudes, opposing_sum)
        sampled_sums = (
            _draw_uniforms(len(self.sums))[:, : len(magnitudes)] < special.expit(-tilt * magnitudes)
        ) @ magnitudes
        extreme_sums = sampled_sums[sampled_sums <= opposing_sum * (1 + 1e-9)]
        log_weights = tilt * extreme_sums + np.log((1 + np.exp(-tilt * magnitudes)) / 2).sum()
        return float(2 * np.exp(log_weights).sum() / TILTED_PERMUTATION_COUNT)


def _find_tilt(magnitudes: np.ndarray, opposing_sum: float) -> float:
    """Find the tilt at which the expected sum of the flipped `magnitudes` equals `opposing_sum`."""
    low, high = -40.0, 40.0  # bounds of log(tilt). Any tilt gives an unbiased p, so a coarse bisection suffices.
    for _ in range(14):
        middle = (low + high) / 2
        if magnitudes @ special.expit(-np.exp(middle) * magnitudes) > opposing_sum:
            low = middle
        else:
            high = middle
    return float(np.exp(high))


# Sampling costs far more than the test, and a table has many tests of equal size.
@lru_cache(maxsize=4)
def _draw_swaps(cluster_count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, size=(PERMUTATION_COUNT, cluster_count), dtype=np.uint8).astype(float)


@lru_cache(maxsize=4)
def _draw_uniforms(cluster_count: int) -> np.ndarray:
    return np.random.default_rng(1).random((TILTED_PERMUTATION_COUNT, cluster_count))
