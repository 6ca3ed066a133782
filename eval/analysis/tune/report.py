"""Replies to held-out questions, their scores, and the findings about the gains and their controls."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

from eval.analysis.common import (
    Arrays,
    EstimateColumns,
    build_interval_columns,
    format_estimate_columns,
    load_or_compute,
    parse_output_count,
    run_jobs_by_item,
)
from eval.analysis.tune.data import BINDING, BUILT_IN_SUFFIX, NOT_NUMBER, HeldOutImage, HeldOutQuestion
from eval.analysis.tune.side_effects import get_base_name
from eval.analysis.tune.trainer import RANDOM, TOP
from eval.engine import GenerationRequest, Job, LocalEngine
from eval.interventions.gains import OUTPUT_CONTROL, QUESTION_CONTROL
from eval.interventions.intervention import Intervention
from eval.metrics.core import INTERVALS, score_predictions
from eval.metrics.flags import SMALL_SAMPLE_FLAG, is_small_sample
from eval.metrics.paired import PairedDifference, get_significant_sign
from eval.reports.format import format_metric_title
from eval.scoring.parser import Parser
from eval.stats.clusters import Clusters
from eval.stats.intervals import compute_beta_interval

BASELINE_RUN, TUNED_RUN = "plain", "tuned"
NEARER_TO_TOTAL, GIVES_NUMBER = "nearer_to_total", "gives_a_number"
COUNT_METRICS = ("mrce", "capped_mrce", "accuracy", "answer_rate")
# Optional columns of a table of replies. Where one has a value, its metric scores that in place of `prediction`.
METRIC_PREDICTION_COLUMNS = {metric: f"{metric}_prediction" for metric in ("capped_mrce", "accuracy", "mae")}
SMALL_SAMPLE_COLUMN = "small_sample"
WORD_PATTERNS = {"gray": "gr[ae]y"}
MAJORITY_THRESHOLD = 0.5
BUILT_IN_NOTE = f"The sets marked{BUILT_IN_SUFFIX} are vlm-count's own synthetic images, not images of your dataset."
# For each control: the start of its sentence, and the claim that is unsupported unless the gains beat it.
CONTROL_PHRASES = {
    QUESTION_CONTROL: ("As many gains on the question's tokens score", "more attention to the image is what helps"),
    OUTPUT_CONTROL: ("A refit of the output layer alone scores", "anything more than a better read-out is needed"),
}


def generate_transfer_replies(
    engine: LocalEngine,
    test_images: Sequence[HeldOutImage],
    runs: Mapping[str, Intervention | None],
    cache_directory: Path,
) -> pd.DataFrame:
    """Return a row for each question of `test_images` under each of `runs`, from `cache_directory` or `engine`."""

    def build_job(test_image: HeldOutImage) -> Job:
        pairs = product(runs.values(), test_image.questions)
        return Job(test_image.image(), [_build_request(test_image.id, *pair) for pair in pairs])

    def generate_replies(missing: list[HeldOutImage]) -> Iterator[tuple[HeldOutImage, Arrays]]:
        for test_image, outputs in run_jobs_by_item(engine, missing, build_job):
            predictions = np.array([parse_output_count(output) for output in outputs], dtype=float)
            yield test_image, {"reply": np.array([output.text for output in outputs]), "prediction": predictions}

    run_digests = {name: intervention and intervention.digests for name, intervention in runs.items()}
    entries = load_or_compute(cache_directory, "testing", test_images, generate_replies, run_digests)
    return pd.DataFrame(
        build_reply_record(test_image, question, run, str(reply), prediction)
        for test_image, entry in zip(test_images, entries, strict=True)
        for (run, question), reply, prediction in zip(
            product(runs, test_image.questions), entry["reply"], entry["prediction"], strict=True
        )
    )


def build_reply_record(
    image: HeldOutImage, question: HeldOutQuestion, run: str, reply: str, prediction: float
) -> dict[str, object]:
    """Return the table row in which `run` answers `question` about `image` with `reply` and `prediction`."""
    return {
        "set": question.set_name,
        "run": run,
        "image_id": image.id,
        "layout_id": image.layout_id,
        "question": question.text,
        "truth": question.truth,
        "total_objects": question.total_objects,
        "reply": reply,
        "prediction": prediction,
    }


def _build_request(image_id: str, intervention: Intervention | None, question: HeldOutQuestion) -> GenerationRequest:
    expects_count = get_base_name(question.set_name) != NOT_NUMBER
    needs_follow_up = partial(Parser().has_no_count, question=question.text) if expects_count else None
    return GenerationRequest(image_id, question.text, intervention, needs_follow_up=needs_follow_up)


def build_transfer_table(
    replies: pd.DataFrame, references: Sequence[str] = (BASELINE_RUN, TUNED_RUN), metrics: Sequence[str] = COUNT_METRICS
) -> pd.DataFrame:
    """Score `replies` by set, run and each of `metrics`, with the paired differences from the runs `references`.

    The first reference is compared with no other run. All runs must list the same questions in the same order.
    """
    records = []
    for set_name, set_rows in replies.groupby("set", sort=False):
        base_name = get_base_name(str(set_name))
        scores = {run: _score_replies(base_name, rows, metrics) for run, rows in set_rows.groupby("run", sort=False)}
        baseline_rows = set_rows[set_rows["run"] == references[0]]
        clusters = Clusters.from_rows(baseline_rows)
        is_small = base_name != NOT_NUMBER and is_small_sample(baseline_rows["truth"].to_numpy(dtype=float), clusters)
        for metric, run in product(scores[references[0]], scores):
            sums = clusters.sum_scores(scores[run][metric])
            record = {"set": set_name, "metric": metric, "run": run, "rows": int(sums.sizes.sum())}
            record[SMALL_SAMPLE_COLUMN] = is_small and metric == "mrce"
            record |= build_interval_columns("value", sums.mean, INTERVALS.get(metric, compute_beta_interval)(sums))
            for reference in references:
                if run not in (references[0], reference):
                    differences = scores[run][metric] - scores[reference][metric]
                    record |= _build_difference_columns(f"from_{reference}", differences, clusters)
            records.append(record)
    return pd.DataFrame(records)


def _score_replies(set_name: str, rows: pd.DataFrame, metrics: Sequence[str]) -> dict[str, np.ndarray]:
    predictions = rows["prediction"].to_numpy(dtype=float)
    if set_name == NOT_NUMBER:
        is_correct = [
            bool(re.search(rf"\b{WORD_PATTERNS.get(word, word)}s?\b", reply, re.IGNORECASE))
            for word, reply in zip(rows["truth"], rows["reply"], strict=True)
        ]
        return {"accuracy": np.array(is_correct, dtype=float), GIVES_NUMBER: 1.0 - np.isnan(predictions)}
    counts = rows["truth"].to_numpy(dtype=float)
    scores = {metric: score_predictions(_select_predictions(rows, metric), counts)[metric] for metric in metrics}
    if set_name == BINDING:
        totals = rows["total_objects"].to_numpy(dtype=float)
        scores[NEARER_TO_TOTAL] = (np.abs(predictions - totals) < np.abs(predictions - counts)).astype(float)
    return scores


def _select_predictions(rows: pd.DataFrame, metric: str) -> np.ndarray:
    column = METRIC_PREDICTION_COLUMNS.get(metric, "prediction")
    return rows.get(column, rows["prediction"]).fillna(rows["prediction"]).to_numpy(dtype=float)


def _build_difference_columns(name: str, differences: np.ndarray, clusters: Clusters) -> EstimateColumns:
    difference = PairedDifference.from_cluster_sums(clusters.sum_scores(differences))
    mean, interval, p_value = (difference.mean, difference.interval, difference.p) if difference else (None, None, None)
    return build_interval_columns(name, mean, interval) | {f"{name}_p": p_value}


def select_leading_metric(transfer: pd.DataFrame, set_name: str) -> str:
    """Return the metric of a set's verdicts: the capped MRCE where the sample is too small for MRCE's interval."""
    if get_base_name(set_name) == NOT_NUMBER:
        return "accuracy"
    return "capped_mrce" if transfer.loc[transfer["set"] == set_name, SMALL_SAMPLE_COLUMN].any() else "mrce"


def build_findings(transfer: pd.DataFrame, pruning: pd.DataFrame, head_count: int) -> list[str]:
    """Return the sentences that the tables `transfer` and `pruning` support, for a model with `head_count` heads.

    Every claim rests on a test. The controls are compared on the first set of `transfer`.
    """
    table = transfer.set_index(["set", "metric", "run"])
    main_set, *other_sets = _list_count_sets(transfer)
    metric = select_leading_metric(transfer, main_set)
    findings = [
        _describe_effect(table, main_set, metric),
        *(_describe_control(table.loc[main_set, metric, control], control) for control in CONTROL_PHRASES),
    ]
    if main_set.endswith(BUILT_IN_SUFFIX):
        findings.insert(0, f"No image of your dataset was left for a test, so no score is for it. {BUILT_IN_NOTE}")
    elif any(name.endswith(BUILT_IN_SUFFIX) for name in other_sets):
        findings.append(BUILT_IN_NOTE)
    findings += describe_side_effects(transfer[transfer["set"] != main_set])
    return [*findings, _describe_pruning(pruning, head_count)]


def _list_count_sets(transfer: pd.DataFrame) -> list[str]:
    return [name for name in transfer["set"].unique() if get_base_name(name) != NOT_NUMBER]


def describe_side_effects(transfer: pd.DataFrame) -> list[str]:
    """Return sentences on how the tuned run differs from the baseline in each set of `transfer`."""
    table = transfer.set_index(["set", "metric", "run"])
    set_names = {get_base_name(name): name for name in transfer["set"].unique()}
    findings = [
        _describe_effect(table, name, select_leading_metric(transfer, name)) for name in _list_count_sets(transfer)
    ]
    if set_name := set_names.get(BINDING):
        findings.append(
            f"Among distractors, {_format_rates(table, set_name, NEARER_TO_TOTAL)} of the answers are nearer to "
            "the number of all objects than to that of the targets."
        )
    if set_name := set_names.get(NOT_NUMBER):
        findings.append(
            f"Of the questions about colour and shape, {_format_rates(table, set_name, 'accuracy')} are answered "
            f"rightly, and {_format_rates(table, set_name, GIVES_NUMBER)} get a number."
        )
    return findings


def _describe_effect(table: pd.DataFrame, set_name: str, metric: str) -> str:
    baseline, tuned = (table.loc[set_name, metric, run] for run in (BASELINE_RUN, TUNED_RUN))
    return (
        f"{set_name.capitalize()} ({tuned['rows']:.0f} questions): {format_metric_title(metric)} goes from "
        f"{format_estimate_columns(baseline, 'value')} to {format_estimate_columns(tuned, 'value')}, "
        f"a change of {describe_difference(tuned, 'from_plain')}."
    )


def describe_difference(row: pd.Series, column: str) -> str:
    """Format the paired difference of an error in `column` of `row`, followed by the verdict of its test."""
    sign = get_significant_sign(row[column], row[f"{column}_p"])
    verdict = {-1: "better", 0: "not shown to differ", 1: "worse"}[sign]
    if pd.isna(row[f"{column}_p"]):
        verdict = "from too few images to test"
    return f"{format_estimate_columns(row, column, '+z.2f')}, which is {verdict}"


def _describe_control(row: pd.Series, control: str) -> str:
    opening, claim = CONTROL_PHRASES[control]
    verdict = {
        1: "The gains beat this control.",
        0: f"The gains are not shown to beat this control, so nothing here shows that {claim}.",
        -1: f"This control beats the gains, so nothing here shows that {claim}.",
    }[get_significant_sign(row["from_tuned"], row["from_tuned_p"])]
    difference = format_estimate_columns(row, "from_tuned", "+z.2f")
    return f"{opening} {format_estimate_columns(row, 'value')}, {difference} from the gains. {verdict}"


def _format_rates(table: pd.DataFrame, set_name: str, metric: str) -> str:
    baseline, tuned = (
        format_estimate_columns(table.loc[set_name, metric, run], "value", ".0%") for run in (BASELINE_RUN, TUNED_RUN)
    )
    return f"{tuned} ({BASELINE_RUN}: {baseline})"


def _describe_pruning(pruning: pd.DataFrame, head_count: int) -> str:
    top_rows, random_rows = (pruning[pruning["kept"] == kind].set_index("heads") for kind in (TOP, RANDOM))
    sizes = top_rows.index[top_rows["share_low"].astype(float) > MAJORITY_THRESHOLD]
    if sizes.empty:
        return f"No set of up to {top_rows.index.max()} of the {head_count} heads is shown to carry most of the effect."
    top_fraction, random_fraction = (
        format_estimate_columns(rows.loc[sizes[0]], "share", "z.0%") for rows in (top_rows, random_rows)
    )
    return (
        f"The gains of the top {sizes[0]} of {head_count} heads give {top_fraction} of the fall in validation loss. "
        f"As many random heads give {random_fraction}."
    )


def format_transfer_table(transfer: pd.DataFrame) -> str:
    """Format the leading metric of each set and run of `transfer` as a Markdown table."""
    is_flagged = transfer[SMALL_SAMPLE_COLUMN]
    is_leading = transfer["metric"] == transfer["set"].map(partial(select_leading_metric, transfer))
    labelled = transfer.assign(metric=transfer["metric"].mask(is_flagged, f"mrce {SMALL_SAMPLE_FLAG.symbol}"))
    records = [
        {"held-out questions": set_name, "metric": metric}
        | {row["run"]: format_estimate_columns(row, "value") for _, row in metric_rows.iterrows()}
        for set_name, set_rows in labelled[is_leading | is_flagged].groupby("set", sort=False)
        for metric, metric_rows in set_rows.groupby("metric")  # capped_mrce sorts first
    ]
    note = f"\n\n{SMALL_SAMPLE_FLAG.symbol} {SMALL_SAMPLE_FLAG.meaning}" if is_flagged.any() else ""
    return tabulate(records, "keys", "github", disable_numparse=True) + note
