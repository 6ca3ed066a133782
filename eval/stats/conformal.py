"""Split conformal prediction intervals for counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

COVERAGE = Fraction(9, 10)
MIN_CALIBRATION_SIZE = math.ceil(COVERAGE / (1 - COVERAGE))


@dataclass(frozen=True)
class CountInterval:
    """An interval around a predicted count that contains the true count with a probability of at least `COVERAGE`.

    That holds for any number of calibration pairs, if they are exchangeable with the new image. The nonconformity
    score is the squared error divided by the predicted count plus 1, so the width grows with the square root of the
    count. Scores are exact fractions, because rounding would drop a count on the boundary.
    """

    max_score: Fraction

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[int | None, int]]) -> Self | None:
        """Calibrate on held-out `pairs` of a predicted and a true count, or return None if there are too few.

        A pair without a prediction is skipped, because only a predicted count gets an interval. So is a correct count
        of 0, which can only widen the interval: a class that most images lack would otherwise get a width of 0.
        """
        scores = sorted(
            Fraction((true_count - predicted) ** 2, predicted + 1)
            for predicted, true_count in pairs
            if predicted is not None and (predicted or true_count)
        )
        rank = math.ceil(COVERAGE * (len(scores) + 1))
        return cls(scores[rank - 1]) if rank <= len(scores) else None

    def compute_bounds(self, predicted: int) -> tuple[int, int]:
        """Return the lowest and the highest count of the interval around `predicted`."""
        radius = math.isqrt(math.floor(self.max_score * (predicted + 1)))
        return max(0, predicted - radius), predicted + radius
