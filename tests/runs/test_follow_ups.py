"""A finished reply without a count gets one follow-up, and a custom parser can replace the built-in one."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest

from eval import check_runs, compare, find_runs, report, rescore_run
from eval.engine.sequence import MAX_FOLLOW_UP_TOKENS
from eval.models.chat import FOLLOW_UP_CUE, FOLLOW_UP_QUESTION
from eval.reports.summary import format_run_summary
from eval.scoring.parser import parse_replies
from tests.helpers.engine import (
    QUESTIONS,
    append_reply_tokens,
    build_reference_inputs,
    create_jobs,
    create_test_engine,
    open_image,
)
from tests.helpers.fake_server import build_completion, build_error_response, get_request_question
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.errors import UserError


def generate_reference_follow_up(model, inputs, tokens, stop_criteria):
    """Return the text and `cut_off` of the follow-up that `model.generate` writes after the reply `tokens`."""
    inputs = append_reply_tokens(model, inputs, tokens)
    output = model.generate(**inputs, max_new_tokens=MAX_FOLLOW_UP_TOKENS, do_sample=False)
    new_tokens, text = output[0, inputs["input_ids"].shape[1] :].tolist(), ""
    for token_count, token in enumerate(new_tokens, start=1):
        if token in stop_criteria.end_ids:
            return "{" + text, False
        if "}" in (text := stop_criteria.decode_tokens(new_tokens[:token_count])):
            return "{" + text, False
    return "{" + text, True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cache_mode"),
    [("qwen2_5_vl", "prefix"), ("qwen3_5", "prefix"), ("gemma3", "prefix"), ("smolvlm", "image"), ("llava", "nothing")],
)
def test_follow_up_equals_reference_generate(family, cache_mode):
    model, processor = create_tiny_model(family)
    engine = create_test_engine(model, processor, share=cache_mode, max_new_tokens=6)
    jobs = create_jobs([(170, 90), (60, 150)], QUESTIONS[:2])
    first_replies = {reply.request.id: reply for reply in engine.run_jobs(jobs)}
    end_ids = {reply.tokens[3] for reply in list(first_replies.values())[:2]}  # random weights seldom end by themselves
    engine.stop_criteria.end_ids |= end_ids
    jobs = [
        replace(job, requests=[replace(request, needs_follow_up=lambda text: True) for request in job.requests])
        for job in jobs
    ]
    replies = {reply.request: reply for reply in engine.run_jobs(jobs)}
    assert sum(reply.follow_up is not None for reply in replies.values()) >= 2
    assert any(reply.follow_up and reply.follow_up.text != "{" for reply in replies.values())
    cue = processor.tokenizer.encode(FOLLOW_UP_CUE, add_special_tokens=False)
    for job in jobs:
        for request in job.requests:
            reply = replies[request]
            assert list(reply.tokens) == list(first_replies[request.id].tokens[: len(reply.tokens)])
            assert (reply.follow_up is None) == reply.cut_off
            if reply.follow_up:
                inputs = build_reference_inputs(processor, open_image(job.image), request.question)
                expected = generate_reference_follow_up(model, inputs, [*reply.tokens, *cue], engine.stop_criteria)
                assert (reply.follow_up.text, reply.follow_up.cut_off) == expected


def test_follow_up_prompt_has_no_number():
    assert not re.search(r"\d|\b(zero|one|two|ten|no)\b", (FOLLOW_UP_CUE + FOLLOW_UP_QUESTION).lower())


@pytest.mark.parametrize(
    ("reply", "cut_off", "follow_up", "follow_up_cut_off", "expected"),
    [
        ("{4}", False, None, None, (4, "answered", "brackets")),
        ("There are 4 circles.", False, "{9}", False, (4, "answered", "text")),
        ("Lots.", False, "{9}", False, (9, "answered", "follow-up")),
        ("Lots.", False, "{1", True, (None, "no_count", None)),
        ("Lots.", False, "{many}", False, (None, "no_count", None)),
        ("There are 1", True, "{9}", False, (None, "cut_off", None)),
    ],
)
def test_row_is_parsed_from_reply_or_follow_up(reply, cut_off, follow_up, follow_up_cut_off, expected):
    rows = pd.DataFrame(
        [{"reply": reply, "question": "?", "follow_up": follow_up, "follow_up_cut_off": follow_up_cut_off}]
    )
    parsed = parse_replies(rows, [cut_off])[["prediction", "status", "read_from"]].iloc[0]
    assert tuple(None if pd.isna(cell) else cell for cell in parsed) == expected


def reply_without_count(request):
    """Reply 25, the true count of the one image, but for P1 only in the follow-up."""
    if len(request["messages"]) > 1 or "distinct" not in get_request_question(request):
        return build_completion("{25}")
    return build_completion("Quite a few.", reasoning_content="hmm")


def test_server_receives_follow_up_turn(server, evaluate_served):
    server.reply = reply_without_count
    stored = evaluate_served(limit=1)
    assert list(stored.predictions["read_from"]) == ["follow-up", *["brackets"] * 4]
    assert server.requests[1]["messages"][1:] == [
        {"role": "assistant", "content": "Quite a few."},
        {"role": "user", "content": [{"type": "text", "text": FOLLOW_UP_QUESTION}]},
    ]
    metrics = stored.run.metrics
    assert (metrics.mrce, metrics.mrce_without_follow_ups, metrics.follow_up_rate) == (0, 0.2, 0.2)
    assert all("0.200" in text for text in (format_run_summary(stored.run), report(stored.folder)))
    server.requests.clear()
    assert (evaluate_served(limit=1, follow_up=False).run.metrics.mrce, len(server.requests)) == (0.2, 5)


def test_refused_follow_up_leaves_no_count(server, evaluate_served):
    server.reply = lambda request: (
        build_error_response(400) if len(request["messages"]) > 1 else reply_without_count(request)
    )
    stored = evaluate_served(limit=1)
    assert (stored.predictions["status"][0], stored.run.metrics.unasked_rate) == ("no_count", 0)


def test_outdated_run_requests_only_missing_follow_ups(server, evaluate_served):
    server.reply = reply_without_count
    directory = evaluate_served(limit=1).folder
    rows = pd.read_parquet(directory / "predictions.parquet")
    rows.drop(columns=["follow_up", "follow_up_cut_off", "refusal", "read_from"]).to_parquet(
        directory / "predictions.parquet"
    )
    (directory / "run.json").write_text(
        json.dumps(json.loads((directory / "run.json").read_text()) | {"scorer_version": 2})
    )
    assert find_runs(directory)[0].run.metrics.unasked_rate == 0.2
    rescored = rescore_run(find_runs(directory)[0])
    assert (rescored.run.metrics.mrce, rescored.run.metrics.unasked_rate) == (0.2, 0.2)
    assert "no follow-up" in report(directory)
    server.requests.clear()
    completed = evaluate_served(limit=1, assume_same_model=True)
    assert (completed.folder, completed.run.metrics.mrce, len(server.requests)) == (directory, 0, 2)
    pd.testing.assert_frame_equal(completed.predictions, rows, check_like=True)


PARSER = """
def parse_roman(reply):
    return {"XXV": 25}.get(reply)

def echo_reply(reply):
    return reply
"""


def test_custom_parser_is_never_dropped_implicitly(server, evaluate_served, command, dataset, tmp_path):
    (file := tmp_path / "custom.py").write_text(PARSER)
    server.reply = lambda request: build_completion("XXV")
    stored = evaluate_served(limit=1, parser=f"{file}:parse_roman")
    assert (stored.run.metrics.mrce, len(server.requests)) == (0, 5)
    assert set(stored.predictions["read_from"]) == {"own parser"}
    assert "custom.py:parse_roman" in format_run_summary(stored.run)
    assert check_runs(stored.folder, dataset, f"{file}:parse_roman") == {stored.folder: []}
    with pytest.raises(UserError, match="different"):
        compare([stored.folder, evaluate_served(limit=1, name="built-in").folder])
    assert "Give it with --parser" in command("rescore", stored.folder)[2]
    assert (
        "gave 'XXV' for 'XXV', not a whole number"
        in command("rescore", stored.folder, "--parser", f"{file}:echo_reply")[2]
    )
    assert "0.000 → 1.000" in command("rescore", stored.folder, "--parser", "built-in")[1]
    assert rescore_run(stored, lambda reply: 50).run.metrics.bias == 25
