"""The conclusions from one label's probes: whether the count is in the features, and which fix to try."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from eval.analysis.common import format_estimate_columns
from eval.analysis.diagnose.estimates import (
    BEST_PROBE,
    CAPPED_MRCE,
    MODEL_REPLY,
    PIXEL_CONTROL,
    SHUFFLED_CONTROL,
    estimate_row_errors,
    has_lower_error,
    is_better_than_constant,
    score_best_guesses,
)
from eval.analysis.diagnose.probes import SITE_READERS
from eval.analysis.diagnose.runner import LAST
from eval.metrics.core import find_best_constant
from eval.stats.clusters import MIN_CLUSTER_COUNT

READOUT, GAINS, LORA = "readout", "gains", "lora"  # values of `tune --method`


@dataclass(frozen=True)
class LabelResults:
    """The held-out predictions for the `rows` of one label."""

    rows: pd.DataFrame
    predictions: dict[str, np.ndarray]  # by the value of `read_by`
    layer_predictions: dict[tuple[str, int, str], np.ndarray]  # by site, layer and control
    curve: dict[int, np.ndarray]  # of the best probe, by ascending number of training images: [fits, rows]

    def format_error(self, predictions: np.ndarray) -> str:
        """Format the capped MRCE of `predictions` with its interval."""
        return format_estimate_columns(estimate_row_errors(predictions, self.rows), CAPPED_MRCE)

    def beats(self, reader: str, reference: str) -> bool:
        """Test whether `reader` has a lower error than `reference`. Both are keys of `predictions`."""
        return has_lower_error(self.predictions[reader], self.predictions[reference], self.rows)

    def is_decodable(self, reader: str) -> bool:
        """Test whether the probe `reader` beats both the best constant and the shuffled-label control."""
        return is_better_than_constant(self.predictions[reader], self.rows) and self.beats(reader, SHUFFLED_CONTROL)


@dataclass(frozen=True)
class LabelVerdict:
    """One label's findings, and its row of verdicts.csv."""

    findings: list[str]
    columns: dict[str, object]


def assess_label(results: LabelResults) -> LabelVerdict:
    """Test the hypotheses about one label on its `results`, and word the outcomes."""
    rows, last_probe = results.rows, SITE_READERS[LAST]
    tests = {
        "count_in_features": results.is_decodable(BEST_PROBE),
        "probe_beats_replies": results.beats(BEST_PROBE, MODEL_REPLY),
        "replies_beat_guess": is_better_than_constant(results.predictions[MODEL_REPLY], rows),
        "last_position_beats_replies": results.is_decodable(last_probe) and results.beats(last_probe, MODEL_REPLY),
    }
    errors = (
        f"the replies score a capped MRCE of {results.format_error(results.predictions[MODEL_REPLY])}, the best single "
        f"guess {format_estimate_columns(score_best_guesses(rows), CAPPED_MRCE)}, and the best linear probe "
        f"{results.format_error(results.predictions[BEST_PROBE])}."
    )
    if obstacle := _describe_obstacle(rows[rows["count"] > 0]):
        return LabelVerdict([f"{errors} {obstacle}"], {**tests, "method": "", "reply_method": ""})
    method, reply_method, advice = _select_methods(**tests)
    findings = [f"{errors} {_describe_features(results)}", _describe_curve(results), advice]
    return LabelVerdict(findings, {**tests, "method": method, "reply_method": reply_method})


def _describe_obstacle(scored_rows: pd.DataFrame) -> str | None:
    if (group_count := scored_rows["layout_id"].nunique()) < MIN_CLUSTER_COUNT:
        return (
            f"Only {group_count} groups of images have a true count above 0, and a test needs {MIN_CLUSTER_COUNT}. "
            "Add images or raise --limit."
        )
    guess = find_best_constant(scored_rows["count"].to_numpy(dtype=float), CAPPED_MRCE)
    if (group_count := scored_rows["layout_id"][scored_rows["count"] != guess].nunique()) < MIN_CLUSTER_COUNT:
        return (
            f"The counts vary too little to test a probe: the guess {guess} is wrong in {group_count} groups of "
            f"images, and a test needs {MIN_CLUSTER_COUNT}. Add images with other counts."
        )
    return None


def _describe_features(results: LabelResults) -> str:
    shuffled, pixels = (results.format_error(results.predictions[name]) for name in (SHUFFLED_CONTROL, PIXEL_CONTROL))
    if not results.is_decodable(BEST_PROBE):
        return (
            "The count is not shown to be in the features: the probe is not shown to beat both that guess and a probe "
            f"on shuffled labels, which scores {shuffled}."
        )
    return (
        "The count is in the features: the probe beats both that guess and a probe on shuffled labels, which scores "
        f"{shuffled}. From raw pixels a probe scores {pixels}, which is "
        f"{'worse' if results.beats(BEST_PROBE, PIXEL_CONTROL) else 'not shown to be worse'}."
    )


def _describe_curve(results: LabelResults) -> str:
    curve, rows = results.curve, results.rows
    *smaller_sizes, full_size = curve
    if not smaller_sizes:
        return f"the probe was fitted on {full_size} labelled images, which are too few for a learning curve."
    points = (f"{results.format_error(predictions)} with {size}" for size, predictions in curve.items())
    sentences = [f"by the number of labelled images, the probe scores {', '.join(points)}."]
    sufficient_size = None
    for size in reversed(curve):
        if not is_better_than_constant(curve[size], rows):
            break
        sufficient_size = size
    if sufficient_size:
        sentences.append(f"It beats the guess from {sufficient_size} images on.")
    half_size = min(smaller_sizes, key=lambda size: abs(size - full_size / 2))
    if has_lower_error(curve[full_size], curve[half_size], rows):
        sentences.append(f"It still improves from {half_size} to {full_size}, so more labels are likely to help.")
    else:
        sentences.append(f"No gain is shown from {half_size} to {full_size}.")
    return " ".join(sentences)


def _select_methods(
    count_in_features: bool, probe_beats_replies: bool, replies_beat_guess: bool, last_position_beats_replies: bool
) -> tuple[str, str, str]:
    """Return the tuning method to try first, the one to try for the model's own reply, and the advice in words."""
    reply_method = GAINS if last_position_beats_replies else LORA
    if count_in_features and (probe_beats_replies or not replies_beat_guess):
        reason = "the probe beats the replies" if probe_beats_replies else "the probe beats the guess"
        reply_reason = (
            "the count reaches the last position"
            if last_position_beats_replies
            else "the last position is not shown to hold more than the replies say"
        )
        advice = (
            f"try `tune --method {READOUT}` first, since {reason}. To improve the model's own reply, try "
            f"`tune --method {reply_method}`, since {reply_reason}."
        )
        return READOUT, reply_method, advice
    if replies_beat_guess:
        advice = (
            f"try `tune --method {LORA}`. The replies beat the guess and no probe is shown to beat them, so there is "
            "no sign of an unused count that a read-out or gains could recover."
        )
        return LORA, LORA, advice
    advice = (
        "these images support no fix yet. Label more of them, raise --limit, or give the model a higher resolution. "
        f"`tune --method {READOUT}` is the cheapest next test, since it reads each image patch and not their mean."
    )
    return "", "", advice
