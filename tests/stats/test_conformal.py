import numpy as np
import pytest

from eval.stats.conformal import CountInterval


def is_covered(interval, predicted, true_count):
    low, high = interval.compute_bounds(predicted)
    return low <= true_count <= high


def test_too_few_pairs():
    assert CountInterval.from_pairs([(3, 4)] * 8 + [(None, 4)]) is None
    assert CountInterval.from_pairs([(3, 4)] * 9).compute_bounds(3) == (2, 4)


def test_correct_zeros_do_not_narrow_the_interval():
    assert CountInterval.from_pairs([(3, 4)] * 9 + [(0, 0)] * 200).compute_bounds(3) == (2, 4)


def test_bounds_scale_with_count():
    interval = CountInterval.from_pairs([(3, 7)] * 9)
    assert [interval.compute_bounds(count) for count in (0, 3, 99)] == [(0, 2), (0, 7), (79, 119)]


@pytest.mark.parametrize(("size", "expected"), [(10, 9), (15, 14), (20, 18), (50, 45)])
def test_leave_one_out_coverage_is_exact(size, expected):
    pairs = [(100 + index, 100 + 3 * index) for index in range(size)]  # distinct scores
    intervals = [CountInterval.from_pairs(pairs[:index] + pairs[index + 1 :]) for index in range(size)]
    assert sum(is_covered(interval, *pair) for interval, pair in zip(intervals, pairs, strict=True)) == expected


@pytest.mark.parametrize("max_count", [10, 40, 400])
def test_coverage(max_count):
    generator, covered = np.random.default_rng(0), []
    for _ in range(60):
        counts = generator.integers(1, max_count, 128)
        pairs = list(zip(generator.poisson(counts).tolist(), counts.tolist(), strict=True))
        interval = CountInterval.from_pairs(pairs[:64])
        covered += [is_covered(interval, *pair) for pair in pairs[64:]]
    assert 0.89 < np.mean(covered) < 0.95
