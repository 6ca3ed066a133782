"""Measure the coverage and width of the 95% intervals on simulated observers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import typer
from tabulate import tabulate

from eval.metrics.core import INTERVALS, score_predictions
from eval.metrics.flags import SMALL_SAMPLE_FLAG, is_small_sample
from eval.stats.clusters import Clusters, ClusterSums, collapse_strata
from eval.stats.intervals import Interval
from eval.stats.permutation import SignFlipTest

MIN_COVERAGE, MAX_WIDTH = 0.93, 1.5
MIN_TRUTH_SAMPLES = 4_000
PAIRED_METRICS = ("mrce", "capped_mrce", "accuracy")

# Maps the true count, and standard normal noise per layout and per row, to a prediction.
Observer = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
OBSERVERS: dict[str, Observer] = {
    "noisy": lambda count, layout, row: count * np.exp(0.15 * layout + 0.1 * row),
    "undercounting": lambda count, layout, row: count**0.8 * np.exp(0.1 * layout + 0.1 * row),
    "anchored": lambda count, layout, row: np.where(layout + row > 0.5, 10, count * np.exp(0.15 * layout)),
    "anchored by layout": lambda count, layout, row: np.where(layout > -0.2, 10, count * np.exp(0.1 * row)),
}
PAIRS = [("noisy", "noisy"), ("anchored", "anchored"), ("noisy", "undercounting"), ("undercounting", "anchored")]


@dataclass(frozen=True)
class SamplingDesign:
    """The true counts and cluster sizes of a simulated dataset."""

    counts: range
    layout_count: int
    rows_per_layout: int
    is_stratified: bool  # every count has the same number of layouts; otherwise each layout's count is random

    def sample_counts(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        """Draw true counts of shape [`samples`, layouts] with `rng`."""
        if self.is_stratified:
            return np.tile(np.repeat(self.counts, self.layout_count // len(self.counts)), (samples, 1))
        return rng.choice(self.counts, (samples, self.layout_count))


DESIGNS = {
    "drawn, 1 layout a count": SamplingDesign(range(1, 51), 50, 5, is_stratified=True),
    "drawn, 5 layouts a count": SamplingDesign(range(1, 51), 250, 5, is_stratified=True),
    "drawn, counts 1 to 9": SamplingDesign(range(1, 10), 9, 5, is_stratified=True),
    "custom, 50 images": SamplingDesign(range(1, 51), 50, 1, is_stratified=False),
    "custom, 500 images": SamplingDesign(range(1, 51), 500, 1, is_stratified=False),
    "custom, 500 of counts 2 to 10": SamplingDesign(range(2, 11), 500, 1, is_stratified=False),
}


@dataclass(frozen=True)
class CoverageResult:
    """The coverage and relative width of one interval method. It prints in bold if it misses the target."""

    coverage: float  # a sample that gets no interval counts as a miss
    width: float  # the mean width, relative to the range of the central 95% of the estimates

    def __str__(self) -> str:
        meets_target = round(self.coverage, 2) >= MIN_COVERAGE and round(self.width, 1) <= MAX_WIDTH
        text = f"{self.coverage:.0%}, {self.width:.1f}×"
        return text if meets_target else f"**{text}**"


def simulate_coverage(
    design: SamplingDesign, observer: str, samples: int, reference: str | None = None
) -> dict[str, CoverageResult]:
    """Simulate `samples` datasets of `design`, and return the result for each metric of `observer`.

    If `reference` names another observer, the intervals are those of the paired difference from it.
    """
    rng = np.random.default_rng(0)
    counts = design.sample_counts(max(samples, MIN_TRUTH_SAMPLES), rng)
    sums = _simulate_layout_sums(design, observer, counts, rng)
    sizes = np.full(design.layout_count, design.rows_per_layout)
    strata = collapse_strata(counts[0]) if design.is_stratified else None
    if reference:
        reference_sums = _simulate_layout_sums(design, reference, counts, rng)
        sums = {name: sums[name] - reference_sums[name] for name in PAIRED_METRICS}
    results = {}
    for name, table in sums.items():
        compute_interval = _compute_paired_interval if reference else INTERVALS[name]
        intervals = [compute_interval(ClusterSums(sample, sizes, strata)) for sample in table[:samples]]
        results[name] = _summarize_intervals(intervals, table.sum(axis=1) / sizes.sum())
    return results


def measure_flagged_fraction(design: SamplingDesign, samples: int) -> float:
    """Return the fraction of `samples` random datasets of `design` whose MRCE gets the small-sample flag."""
    if design.is_stratified:
        return 0.0
    layouts = Clusters(np.arange(design.layout_count))
    sampled_counts = design.sample_counts(samples, np.random.default_rng(0))
    return float(np.mean([is_small_sample(counts, layouts) for counts in sampled_counts]))


def _simulate_layout_sums(
    design: SamplingDesign, observer: str, counts: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    true_counts = counts[..., None].astype(float)
    noise = rng.normal(size=true_counts.shape), rng.normal(size=(*counts.shape, design.rows_per_layout))
    scores = score_predictions(np.rint(OBSERVERS[observer](true_counts, *noise)), true_counts)
    return {name: scores[name].sum(axis=-1) for name in INTERVALS}


def _compute_paired_interval(differences: ClusterSums) -> Interval | None:
    test = SignFlipTest.from_cluster_sums(differences)
    return test.compute_interval() if test else None


def _summarize_intervals(intervals: list[Interval | None], estimates: np.ndarray) -> CoverageResult:
    low, high = np.array([interval for interval in intervals if interval]).T
    truth, ideal_width = estimates.mean(), np.ptp(np.quantile(estimates, [0.025, 0.975]))
    return CoverageResult(np.sum((low <= truth) & (truth <= high)) / len(intervals), np.mean(high - low) / ideal_width)


def _iter_tables(samples: int) -> Iterator[list[dict[str, object]]]:
    yield [
        {"rows": title, "observer": observer, **simulate_coverage(design, observer, samples)}
        for title, design in DESIGNS.items()
        for observer in OBSERVERS
    ]
    yield [
        {
            "rows": title,
            "change": f"{observer} − {reference}",
            **simulate_coverage(design, observer, samples, reference),
        }
        for title, design in DESIGNS.items()
        for observer, reference in PAIRS
    ]
    yield [
        {"rows": title, f"MRCE flagged {SMALL_SAMPLE_FLAG.symbol}": f"{measure_flagged_fraction(design, samples):.0%}"}
        for title, design in DESIGNS.items()
    ]


def main(samples: int = 2000) -> None:
    """Print coverage and width as Markdown tables. Figures that miss the target are bold."""
    for table in _iter_tables(samples):
        print(tabulate(table, "keys", tablefmt="github"), end="\n\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
