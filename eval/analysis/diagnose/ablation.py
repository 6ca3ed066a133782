"""Ablations: of attention heads (ranked by gradient on train images, ablated on test images), and of the image."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from more_itertools import map_reduce
from torch import Tensor

from eval.analysis.common import (
    Arrays,
    build_interval_columns,
    create_blank_image,
    format_estimate_columns,
    parse_output_count,
)
from eval.analysis.diagnose.data import Stimuli, Stimulus, build_stimulus_table
from eval.analysis.diagnose.estimates import CAPPED_MRCE, SectionResult, estimate_errors, has_lower_error, is_below_zero
from eval.analysis.diagnose.runner import MAX_COUNT_TOKENS, DiagnosisRunner, parse_leading_count, record_activations
from eval.engine import Request
from eval.hooks.context import AttentionOutput
from eval.interventions.activation_patching import ablate_heads
from eval.stats.clusters import Clusters
from eval.stats.intervals import compute_t_interval
from vlm_count.hashing import compute_digest
from vlm_count.pixels import encode_png

MAX_ABLATED_HEAD_FRACTION = 0.03  # of all heads, in the larger ablation
FOIL_SHIFT_FRACTION = 0.2  # of the sorted counts; at this cyclic shift a count and its foil are nearly uncorrelated
TOP, RANDOM, NONE = "top", "random", "none"
Head = tuple[int, int]  # layer index and head index
Ablation = tuple[str, int]  # TOP, RANDOM or NONE, and the number of heads


def run_head_ablation(runner: DiagnosisRunner, stimuli: Stimuli) -> SectionResult:
    """Rank the heads of the model of `runner` on the train `stimuli`, and ablate the top ones on the test stimuli."""
    train, test = stimuli.train, stimuli.test
    if not (train and test):
        return SectionResult(["Heads are ranked and tested on counts from 1 to 999, and these rows have too few."], {})
    gradients = runner.load_or_compute("head gradients", train, partial(_compute_attributions, runner), runner.counts)
    ranking = _rank_heads(runner, np.stack([entry["attribution"] for entry in gradients]), train)
    ranked_heads = list(zip(ranking["layer"], ranking["head"], strict=True))
    sizes = sorted({1, math.ceil(MAX_ABLATED_HEAD_FRACTION * len(ranked_heads))})
    ablations = [(NONE, 0), *((kind, size) for size in sizes for kind in (TOP, RANDOM))]

    foil_indices = _assign_foils(test)
    foil_counts = {stimulus: test[index].count for stimulus, index in zip(test, foil_indices, strict=True)}
    compute = partial(_score_ablations, runner, ranked_heads, ablations, foil_counts)
    shared_inputs = [ranked_heads, {stimulus.id: count for stimulus, count in foil_counts.items()}]
    entries = runner.load_or_compute("knockouts", test, compute, shared_inputs)
    log_probs, foil_log_probs, answers = (  # each is [rows, ablations]
        np.stack([entry[name] for entry in entries]) for name in ("log_probs", "foil_log_probs", "answers")
    )
    # The evidence for a count is its log-probability on its image, minus that on the image whose foil it is.
    # A head that only favours frequent counts, whatever the image shows, does not contribute to it.
    evidence = log_probs - foil_log_probs[np.argsort(foil_indices)]

    rows = build_stimulus_table(test)
    table = _build_ablation_table(ranked_heads, ablations, log_probs, answers, rows)
    finding = _describe_ablations(ranked_heads, evidence, log_probs, table, Clusters.from_rows(rows))
    return SectionResult([finding], {"heads": ranking, "knockouts": table})


def compute_head_attribution(runner: DiagnosisRunner, stimulus: Stimulus) -> np.ndarray:
    """Return each head's first-order contribution to the logit margin of the true count of `stimulus`.

    The margin is over the other counts of `runner`, summed over the count's tokens and its terminating token.
    The result is [layers, heads], with NaN in layers without attention.
    """
    position = runner.position
    attribution = np.full((len(runner.decoder.layer_types), runner.decoder.heads), np.nan)

    def observe_attention(attention: AttentionOutput) -> Callable[[Tensor], None]:
        output = attention.output.detach()  # [1, positions, heads, head width]

        def store_attribution(gradient: Tensor) -> None:
            attribution[attention.layer] = (gradient.float() * output.float()).sum(dim=(0, 1, 3)).cpu().numpy()

        return store_attribution

    image = runner.prepare_answer_input(stimulus, stimulus.count)
    position_count = len(position.spellings[stimulus.count]) + 1
    with runner.engine.forward_with_grad(image, observe_attention, position_count) as logits:
        decisions = position.list_decisions(stimulus.count, runner.counts, logits)
        margins = [
            step_logits[token] - step_logits[options].mean()
            for step_logits, (token, options) in zip(logits.float(), decisions, strict=True)
        ]
        torch.stack(margins).sum().backward()
    return attribution


def _compute_attributions(runner: DiagnosisRunner, stimuli: list[Stimulus]) -> Iterator[tuple[Stimulus, Arrays]]:
    for stimulus in stimuli:
        yield stimulus, {"attribution": compute_head_attribution(runner, stimulus)}


def _rank_heads(runner: DiagnosisRunner, attributions: np.ndarray, stimuli: list[Stimulus]) -> pd.DataFrame:
    clusters, records = Clusters.from_rows(build_stimulus_table(stimuli)), []
    for layer in runner.decoder.attention_layers:
        for head in range(runner.decoder.heads):
            sums = clusters.sum_scores(attributions[:, layer, head])
            estimate = build_interval_columns("attribution", sums.mean, compute_t_interval(sums))
            records.append({"layer": layer, "head": head, **estimate})
    ranking = pd.DataFrame(records).sort_values("attribution", ascending=False, kind="stable", ignore_index=True)
    return ranking.assign(rank=ranking.index + 1)


def _select_heads(ranked_heads: list[Head], ablation: Ablation, stimulus: Stimulus) -> list[Head]:
    """Each `stimulus` gets its own random heads, so the control averages over many sets at the cost of one."""
    kind, size = ablation
    if kind != RANDOM:
        return ranked_heads[:size]
    rng = np.random.RandomState(int(compute_digest([stimulus.id, size])[:8], 16))
    return _sample_layer_matched_heads(ranked_heads[:size], ranked_heads[size:], rng)


def _sample_layer_matched_heads(
    top_heads: list[Head], candidates: list[Head], rng: np.random.RandomState
) -> list[Head]:
    """Draw one of `candidates` for each of `top_heads`, from the same layer or the nearest one that has any left."""
    remaining, matched = [candidates[index] for index in rng.permutation(len(candidates))], []
    for layer, _ in top_heads:
        matched.append(remaining.pop(int(np.argmin([abs(other_layer - layer) for other_layer, _ in remaining]))))
    return matched


def _assign_foils(stimuli: list[Stimulus]) -> np.ndarray:
    """Return a permutation: for each of `stimuli`, one with the same label whose count is also scored on its image."""
    foil_indices = np.arange(len(stimuli))
    for indices in map_reduce(range(len(stimuli)), lambda index: stimuli[index].columns.get("label")).values():
        indices.sort(key=lambda index: stimuli[index].count)
        foil_indices[indices] = np.roll(indices, -math.ceil(FOIL_SHIFT_FRACTION * len(indices)))
    return foil_indices


def _score_ablations(
    runner: DiagnosisRunner,
    ranked_heads: list[Head],
    ablations: list[Ablation],
    foil_counts: dict[Stimulus, int],
    stimuli: list[Stimulus],
) -> Iterator[tuple[Stimulus, Arrays]]:
    def build_requests(stimulus: Stimulus) -> list[Request]:
        counts = [stimulus.count, foil_counts[stimulus]]
        interventions = [
            ablate_heads(map_reduce(heads, lambda head: int(head[0]), lambda head: int(head[1]))) if heads else None
            for heads in (_select_heads(ranked_heads, ablation, stimulus) for ablation in ablations)
        ]
        return [
            *(runner.build_score_request(stimulus, counts, intervention) for intervention in interventions),
            *(runner.build_answer_request(stimulus, intervention, MAX_COUNT_TOKENS) for intervention in interventions),
        ]

    for stimulus, outputs in runner.run_requests(stimuli, build_requests):
        log_probs, foil_log_probs = np.array([output.log_probs for output in outputs[: len(ablations)]]).T
        answers = np.array([parse_leading_count(output.text) for output in outputs[len(ablations) :]], dtype=float)
        yield stimulus, {"log_probs": log_probs, "foil_log_probs": foil_log_probs, "answers": answers}


def _build_ablation_table(
    ranked_heads: list[Head], ablations: list[Ablation], log_probs: np.ndarray, answers: np.ndarray, rows: pd.DataFrame
) -> pd.DataFrame:
    clusters, records = Clusters.from_rows(rows), []
    for index, (kind, size) in enumerate(ablations):
        heads = ranked_heads[:size] if kind == TOP else []
        change = clusters.sum_scores(log_probs[:, index] - log_probs[:, 0])
        records.append(
            {"knocked_out": kind, "size": size, "heads": " ".join(f"{layer}.{head}" for layer, head in heads)}
            | build_interval_columns("log_prob_change", change.mean, compute_t_interval(change))
            | estimate_errors(answers[:, index], rows["count"].to_numpy(dtype=float), clusters)
        )
    return pd.DataFrame(records)


def _describe_ablations(
    ranked_heads: list[Head], evidence: np.ndarray, log_probs: np.ndarray, table: pd.DataFrame, clusters: Clusters
) -> str:
    if not is_below_zero(-evidence[:, 0], clusters):
        return "The model's probabilities are not shown to follow the count, so no heads can be said to carry it."
    # Each top ablation is followed by its random control.
    top_indices = [
        index
        for index in table.index[table["knocked_out"] == TOP]
        if is_below_zero(log_probs[:, index] - log_probs[:, index + 1], clusters)
    ]
    if not top_indices:
        return "Knocking out the top-ranked heads cannot be told from knocking out as many random ones."
    for index in top_indices:
        if is_below_zero(evidence[:, index] - evidence[:, index + 1], clusters):
            return _describe_log_prob_changes(ranked_heads, table, index)
    return (
        "No heads are shown to carry the count. The top-ranked ones make the true count likelier than random ones do, "
        "but they are not shown to pass on more of what the image adds, so they may only favour common answers."
    )


def _describe_log_prob_changes(ranked_heads: list[Head], table: pd.DataFrame, top_index: int) -> str:
    size, (layer, head) = table["size"][top_index], ranked_heads[0]
    scope = "head," if size == 1 else f"{size} of {len(ranked_heads)} heads, led by"
    top_change, random_change = (
        format_estimate_columns(table.loc[index], "log_prob_change", "+z.2f") for index in (top_index, top_index + 1)
    )
    return (
        f"Knocking out the top {scope} head {head} of layer {layer}, changes the log-probability of the true "
        f"count by {top_change}. As many random heads of the same layers change it by {random_change}."
    )


def run_image_ablation(runner: DiagnosisRunner, stimuli: list[Stimulus], fixed_counts: bool) -> SectionResult:
    """Compare the answers of `runner` on `stimuli` with its answers on an empty image and without an image.

    `fixed_counts` is as in `Clusters.from_rows`.
    """
    rows, blank_image = record_activations(runner, stimuli).rows, encode_png(create_blank_image())
    blanks = {stimulus.question: replace(stimulus, image=blank_image) for stimulus in stimuli}
    empty_outputs = runner.run_requests(list(blanks.values()), lambda blank: [runner.build_reply_request(blank)])
    outputs_by_condition = {
        "an empty picture": {blank.question: output for blank, [output] in empty_outputs},
        "no picture": {
            question: runner.engine.generate_text_only(runner.build_reply_request(blank))
            for question, blank in blanks.items()
        },
    }
    answers, replies = {"the picture": rows["answer"].to_numpy()}, {"the picture": ""}
    for condition, outputs in outputs_by_condition.items():
        answers[condition] = np.array([parse_output_count(outputs[stimulus.question]) for stimulus in stimuli])
        replies[condition] = " | ".join(dict.fromkeys(outputs[question].text for question in blanks))

    clusters, counts = Clusters.from_rows(rows, fixed_counts), rows["count"].to_numpy(dtype=float)
    table = pd.DataFrame(
        {"shown": condition, "reply": replies[condition], **estimate_errors(predictions, counts, clusters)}
        for condition, predictions in answers.items()
    )
    image_answers, empty_answers, text_only_answers = answers.values()
    uses_image = all(has_lower_error(image_answers, other, rows) for other in (empty_answers, text_only_answers))
    finding = (
        f"Shown an empty picture the model {_describe_answers(empty_answers)}, "
        f"and with none it {_describe_answers(text_only_answers)}. "
        f"Those answers would score a capped MRCE of {table[CAPPED_MRCE][1]:.2f} and {table[CAPPED_MRCE][2]:.2f}; "
        f"with the pictures it scores {format_estimate_columns(table.loc[0], CAPPED_MRCE)}, "
        f"which {'is better than both' if uses_image else 'is not shown to be better than both'}."
    )
    return SectionResult([finding], {"blind": table})


def _describe_answers(answers: np.ndarray) -> str:
    counts = np.unique(answers[~np.isnan(answers)])
    if len(counts) > 1:
        return f"answers from {counts[0]:.0f} to {counts[-1]:.0f}, depending on the question"
    return f"answers {counts[0]:.0f}" if len(counts) else "gives no count"
