"""The probability of every count equals teacher forcing, and its scores equal SciPy's."""

from contextlib import nullcontext
from dataclasses import replace
from string import digits

import numpy as np
import pytest
import torch
from scipy import stats

from eval import check_runs, compare, report, reweighted, reweighting
from eval.engine.types import Alternatives, GenerationRequest, RequestOutput
from eval.metrics.probabilities import PROBABILITIES, summarise_probabilities
from eval.models.chat import FOLLOW_UP_CUE
from eval.reports.summary import format_run_summary
from eval.runs import plan
from eval.runs.count_probabilities import build_count_alternatives, resolve_max_count, sum_over_spellings
from eval.scoring.parser import Parser
from tests.helpers.engine import (
    QUESTIONS,
    append_reply_tokens,
    build_reference_inputs,
    create_jobs,
    create_test_engine,
    open_image,
)
from tests.helpers.simulated_runs import build_grid_rows, store_run
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.errors import UserError

TEXTS = ("0", "1", "7", "10", "12", "17", "100")


@torch.no_grad()
def compute_reference_log_prob(model, processor, job, request, start, tokens):
    inputs = append_reply_tokens(
        model, build_reference_inputs(processor, open_image(job.image), request.question), [*start, *tokens]
    )
    probabilities = model(**inputs).logits[0, -len(tokens) - 1 :].double().softmax(dim=-1)
    digit_ids = [index for index in range(len(processor.tokenizer)) if processor.decode([index])[:1] in list(digits)]
    return float(probabilities[range(len(tokens)), tokens].log().sum() + (1 - probabilities[-1, digit_ids].sum()).log())


def add_alternatives(jobs, alternatives, **fields):
    return [
        replace(job, requests=[replace(request, alternatives=alternatives, **fields) for request in job.requests])
        for job in jobs
    ]


@pytest.mark.parametrize(
    ("family", "cache_mode", "numbers", "spec"),
    [
        ("qwen2_5_vl", "prefix", [], None),
        ("qwen2_5_vl", "prefix", ["12", "100", "99"], "amplify:factor=5"),
        ("gemma3", "prefix", [], None),
        ("qwen3_5", "prefix", ["12"], None),
        ("paligemma", "image", [], None),
        ("llava", "nothing", [], "amplify:factor=5"),
    ],
)
@pytest.mark.slow
def test_alternatives_equal_teacher_forcing(family, cache_mode, numbers, spec):
    model, processor = create_tiny_model(family)
    processor.tokenizer.add_tokens(numbers)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    # A character index cannot address a token boundary inside a multi-byte character.
    non_ascii_ids = [index for index in range(len(processor.tokenizer)) if not processor.decode([index]).isascii()]
    model.lm_head.weight.data[non_ascii_ids] = 0
    engine = create_test_engine(model, processor, share=cache_mode)

    def get_prefix_length(request):
        return 0 if request.question == QUESTIONS[0] else 2

    def build_alternatives(result):
        return Alternatives(
            len(engine.stop_criteria.decode_tokens(result.tokens[: get_prefix_length(result.request)])),
            False,
            TEXTS,
            digits,
        )

    jobs = add_alternatives(
        create_jobs([(170, 90), (60, 150)], QUESTIONS[:2], [spec and reweighting(spec)]), build_alternatives
    )
    results = {result.request: result for result in engine.run_jobs(jobs)}
    spellings = [processor.tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
    assert (len(spellings[4]) == 1) == ("12" in numbers)
    for request in jobs[1].requests:
        start = results[request].tokens[: get_prefix_length(request)]
        with reweighted(model, spec) if spec else nullcontext():
            expected = [
                compute_reference_log_prob(model, processor, jobs[1], request, start, tokens) for tokens in spellings
            ]
        assert results[request].alternative_log_probs == pytest.approx(expected, abs=1e-3)


def test_follow_up_alternatives_start_after_cue():
    model, processor = create_tiny_model("qwen2_5_vl")
    engine, jobs = create_test_engine(model, processor), create_jobs([(170, 90)], QUESTIONS[:1])
    [first_output] = engine.run_jobs(jobs)
    engine.stop_criteria.end_ids.add(first_output.tokens[2])
    [job] = add_alternatives(jobs, lambda _: Alternatives(1, True, TEXTS, digits), needs_follow_up=lambda _: True)
    [result] = engine.run_jobs([job])
    start = [*result.tokens, *processor.tokenizer.encode(FOLLOW_UP_CUE, add_special_tokens=False)]
    spellings = [processor.tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
    expected = [
        compute_reference_log_prob(model, processor, job, job.requests[0], start, tokens) for tokens in spellings
    ]
    assert result.alternative_log_probs == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_run_stores_probabilities_with_same_replies(evaluate, dataset):
    [stored], [baseline] = evaluate(probabilities=True, max_count=60, limit=10), evaluate(limit=10)
    rows = stored.predictions
    assert list(rows["reply"]) == list(baseline.predictions["reply"])
    assert list(rows[PROBABILITIES].notna()) == list(rows["status"] != "cut_off")
    table = np.stack(rows[PROBABILITIES].dropna())
    assert (table.shape[1], (table >= 0).all(), table.sum(axis=1).max() <= 1 + 1e-5) == (61, True, True)
    assert stored.run.probabilities.statistics["count_mass"].value == pytest.approx(table.sum(axis=1).mean(), abs=1e-6)
    assert check_runs(stored.folder, dataset) == {stored.folder: []}


@pytest.mark.parametrize(
    ("max_count", "largest_true_count", "expected"),
    [(None, 50, 100), (None, 200, 400), (None, 900, 1000), (20, 20, 20)],
)
def test_max_count_covers_true_counts(max_count, largest_true_count, expected):
    assert resolve_max_count(max_count, largest_true_count) == expected


@pytest.mark.parametrize(
    ("max_count", "largest_true_count", "message"),
    [(100, 200, "--max-count 100 is below the largest true count, 200"), (None, 1500, "counts up to 1000")],
)
def test_max_count_below_true_count_fails(max_count, largest_true_count, message):
    with pytest.raises(UserError, match=message):
        resolve_max_count(max_count, largest_true_count)


@pytest.mark.parametrize(
    ("reply", "start", "probabilities", "expected"),
    [
        ("There are 7 dots. {7}", 10, {"7": 0.5, "seven": 0.2, "12": 0.1}, {7: 0.5, 12: 0.1}),
        ("There are seven dots. {7}", 10, {"7": 0.1, "seven": 0.6, "12": 0.2}, {7: 0.7, 12: 0.2}),
        ("Twenty-one dots. {21}", 0, {"Twenty-one": 0.6, "twenty": 0.1, "100": 0.2}, {21: 0.6, 100: 0.2}),
    ],
)
def test_number_words_are_summed_with_digits(reply, start, probabilities, expected):
    alternatives = build_count_alternatives(
        100, Parser(), RequestOutput(GenerationRequest("row", "How many dots?"), reply)
    )
    summed = sum_over_spellings(np.log([probabilities.get(text, 1e-30) for text in alternatives.texts]), 100)
    assert alternatives.start == start
    assert list(summed) == pytest.approx([expected.get(count, 0) for count in range(101)])


def test_run_rejects_low_max_count(evaluate):
    with pytest.raises(UserError, match="--max-count 1 is below the largest true count"):
        evaluate(probabilities=True, max_count=1)


@pytest.mark.parametrize(
    ("options", "is_reused"), [({"probabilities": True}, False), ({"record_attention": True}, False), ({}, True)]
)
@pytest.mark.slow
def test_old_answer_position_is_not_reused(evaluate, monkeypatch, options, is_reused):
    with monkeypatch.context() as patched:
        patched.setattr(plan, "ANSWER_POSITION_VERSION", 1)
        [earlier] = evaluate(limit=2, **options)
    [current] = evaluate(limit=2, **options)
    assert (current.run.run_id == earlier.run.run_id) == is_reused


def test_server_backend_rejects_probabilities(evaluate_served):
    with pytest.raises(UserError, match="--probabilities cannot be used with --base-url: it needs the weights"):
        evaluate_served(probabilities=True)


def test_statistics_match_their_definitions():
    rows, random = build_grid_rows(range(1, 21)), np.random.default_rng(0)
    counts = rows["count"].to_numpy()
    table = 0.8 * stats.poisson.pmf(np.arange(41), (counts * random.uniform(0.5, 1.5, len(rows)))[:, None])
    statistics = summarise_probabilities(rows.assign(**{PROBABILITIES: list(table)}), True).statistics
    expected = table @ np.arange(41) / table.sum(axis=1)
    confidence, is_true = table.max(axis=1) / table.sum(axis=1), table.argmax(axis=1) == counts
    bins = [(confidence >= low) & (confidence < low + 0.1) for low in np.arange(10) / 10]
    assert {name: estimate.value for name, estimate in statistics.items()} == pytest.approx(
        {
            "count_mass": table.sum(axis=1).mean(),
            "true_probability": table[range(len(rows)), counts].mean(),
            "expected_count": expected.mean(),
            "expected_mrce": np.mean(np.abs(expected - counts) / counts),
            "rank_correlation": stats.spearmanr(expected, counts).statistic,
            "calibration_error": sum(abs((confidence - is_true)[in_bin].sum()) for in_bin in bins) / len(rows),
        }
    )
    assert all(estimate.interval[0] < estimate.value < estimate.interval[1] for estimate in statistics.values())


def test_paired_test_detects_probability_shift(tmp_path):
    rows = build_grid_rows(range(1, 21))

    def store_shifted_run(shift, **options):
        table = stats.poisson.pmf(np.arange(61), 1.5 * rows["count"].to_numpy()[:, None] - shift)
        with_table = rows.assign(**{PROBABILITIES: list(table)})
        return store_run(tmp_path, with_table, rows["count"] + 1, **options)

    baseline = store_shifted_run(0)
    store_shifted_run(0.01, reweight="amplify", baseline=baseline)
    comparison = compare(tmp_path)
    overall = comparison.frame.query("comparison == 'baseline' and factor.isna()").set_index("metric")
    assert overall.loc["mrce", "value"] == 0
    assert overall.loc["expected_mrce", "value"] == pytest.approx(np.mean(-0.01 / rows["count"]), rel=0.01)
    assert (overall.loc["expected_mrce", "p"] < 0.001, "in probabilities" in comparison) == (True, True)
    by_count = report(baseline.folder, by="count", metrics="expected_count").frame
    assert list(by_count["value"]) == pytest.approx(1.5 * by_count["count"], abs=1e-3)
    assert "rank_correlation" in format_run_summary(baseline.run)
