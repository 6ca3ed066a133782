"""MRCE for the `evaluate` library: `evaluate.load(eval.MRCE_METRIC)`."""

from typing import Any

import datasets
import evaluate

from eval.metrics.core import mrce


class MRCE(evaluate.Metric):
    """The mean relative count error as an `evaluate` metric."""

    def _info(self) -> Any:
        # Floats, because integer features would truncate fractions and overflow silently.
        number = datasets.Value("float64")
        return evaluate.MetricInfo(
            description="Mean of |predicted − true| / true, over true counts above 0. A missing prediction scores 1.",
            citation="arXiv:2511.17722",
            inputs_description="predictions: counts, or None for no answer. references: true counts.",
            features=datasets.Features({"predictions": number, "references": number}),
        )

    def _compute(self, predictions: list[float | None], references: list[float]) -> dict[str, float | None]:
        return {"mrce": mrce(predictions, references)}
