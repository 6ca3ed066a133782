"""Servers that mislabel replies, limit the request rate, or ignore request fields."""

import itertools
import json
import time
from email.utils import formatdate

import pytest

from eval.runs.schema import compute_run_id
from tests.helpers.fake_server import build_completion, build_error_response, reply_in_sequence, with_usage
from vlm_count.errors import UserError


@pytest.fixture
def delays(monkeypatch):
    """The seconds of each retry's sleep, which is skipped."""
    recorded = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": recorded.append}))
    return recorded


def build_gemini_error(status, message, retry_delay=None):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": retry_delay}] if retry_delay else []
    return status, [{"error": {"code": status, "message": message, "details": details}}], {}


def build_sampler():
    numbers = itertools.count()
    return lambda request: build_completion(f"White {next(numbers)}")


def test_stop_at_budget_is_cut_off(server, evaluate_served):
    reply = build_completion("The count is 1")
    server.reply = reply_in_sequence(
        with_usage(reply, completion_tokens=5),
        with_usage(reply, completion_tokens=4),
        with_usage(reply, completion_tokens=2, prompt_tokens=100, total_tokens=105),  # 3 hidden reasoning tokens
        with_usage(reply, completion_tokens=9),  # the server did not apply the budget
        with_usage(reply, completion_tokens=None),
    )
    rows = evaluate_served(limit=1, max_new_tokens=5).predictions
    assert list(rows["status"]) == ["cut_off", "answered", "cut_off", "answered", "answered"]


def test_missed_cut_off_prevents_reuse(server, evaluate_served):
    server.reply = lambda request: build_completion("The count is 1")
    assert evaluate_served(limit=1, max_new_tokens=5).run.metrics.answer_rate == 1
    server.reply = lambda request: with_usage(build_completion("The count is 1"), completion_tokens=5)
    assert evaluate_served(limit=1, max_new_tokens=5).run.metrics.cut_off_rate == 1


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_only_server_is_parsed(server, evaluate_served, capsys, field):
    server.check = lambda request: build_completion(None, **{field: "White"})
    server.reply = lambda request: build_completion("", **{field: "There are 12."})
    assert list(evaluate_served(limit=1, follow_up=False).predictions["prediction"]) == [12] * 5
    assert "returns finished replies as reasoning" in capsys.readouterr().err


def test_empty_content_gets_follow_up(server, evaluate_served, capsys):
    server.reply = reply_in_sequence(
        build_completion(None, reasoning="It wants a form like {10}"), build_completion(None, reasoning="{12}")
    )
    row = evaluate_served(limit=1).predictions.iloc[0]
    assert (row["prediction"], row["read_from"]) == (12, "follow-up")
    assert f"{row['id']} has reasoning but empty content" in capsys.readouterr().err


@pytest.mark.parametrize("tag", ["thought", "reasoning"])
def test_inline_thought_is_not_parsed(server, evaluate_served, tag):
    server.check = lambda request: build_completion(f"<{tag}>I cannot see a red or blue tint.</{tag}>Pale")
    server.reply = lambda request: build_completion(f"<{tag}>A form like {{10}}</{tag}>There are 12")
    assert list(evaluate_served(limit=1).predictions["prediction"]) == [12] * 5


def test_rate_limit_uses_body_delay(server, evaluate_served, delays, capsys):
    server.reply = reply_in_sequence(
        *[build_gemini_error(429, "Quota exceeded", "37.5s")] * 10, build_error_response(503)
    )
    assert evaluate_served(limit=1).run.metrics.answer_rate == 1
    assert delays == [37.5] * 10 + [0.001]
    assert capsys.readouterr().err.count("rate limit") == 1


def test_rate_limit_uses_header_or_backoff(server, evaluate_served, delays):
    server.reply = reply_in_sequence(
        (*build_error_response(429), {}),
        (200, {"error": {"code": 429, "message": "The provider is busy"}}),
        (*build_error_response(429), {"Retry-After": formatdate(time.time() + 600, usegmt=True)}),
        (*build_error_response(429), {"Retry-After": 200}),
    )
    assert evaluate_served(limit=1).run.metrics.answer_rate == 1
    assert delays == [pytest.approx(1.5, abs=0.5), pytest.approx(2.5, abs=0.5), pytest.approx(570, abs=30), 200]


@pytest.mark.parametrize(
    "response",
    [
        build_gemini_error(429, "No quota left", "40000s"),
        (429, {"error": {"message": "No quota left", "code": "insufficient_quota"}}),
    ],
)
def test_exhausted_quota_stops_immediately(server, evaluate_served, delays, response):
    server.reply = lambda request: response
    with pytest.raises(UserError, match=r"429 - No quota left.*resumes"):
        evaluate_served(limit=1)
    assert delays == []


def test_endless_rate_limit_stops_run(server, evaluate_served, monkeypatch):
    monkeypatch.setattr("eval.engine.openai_client.RATE_LIMIT_TIMEOUT_SECONDS", 0.2)
    server.reply = lambda request: build_error_response(429, "Slow down")
    with pytest.raises(UserError, match=r"429 - Slow down.*resumes"):
        evaluate_served(limit=1)


@pytest.mark.parametrize(
    "response",
    [
        build_gemini_error(400, "Bad model name"),
        (200, [{"error": {"code": 400, "message": "Bad model name"}}]),
        (422, {"detail": [{"msg": "Bad model name"}]}),
        (400, {"error": "Bad model name"}),
        (404, b"Bad model name"),
    ],
)
def test_error_body_is_shown(server, evaluate_served, response):
    server.check = lambda request: response
    with pytest.raises(UserError, match="Bad model name"):
        evaluate_served()


def test_ignored_temperature_is_not_greedy(server, evaluate_served, capsys):
    greedy = evaluate_served(limit=1).run
    server.check = build_sampler()
    sampled = evaluate_served(limit=1, assume_same_model=True).run
    assert (greedy.label, sampled.label) == ("org/served", "org/served [not greedy]")
    assert "different replies to a repeated request" in capsys.readouterr().err
    assert evaluate_served(limit=1, assume_same_model=True).run == sampled


def test_sampling_is_detected_despite_hidden_reasoning(server, evaluate_served):
    sample = build_sampler()
    server.check = lambda request: sample(request) if request["max_tokens"] > 100 else build_completion(None, "length")
    assert not evaluate_served(limit=1).run.setup.is_greedy
    assert server.requests[-1]["max_tokens"] == 8192


def test_varying_sampling_probe_allows_reuse(server, evaluate_served):
    first = evaluate_served(limit=1).run
    server.check = build_sampler()
    assert evaluate_served(limit=1).run == first


def test_ignored_template_argument_is_rejected(server, evaluate_served):
    server.check = lambda request: build_completion("White", reasoning="It looks white.")
    with pytest.raises(UserError, match="ignores --template-arg enable_thinking=false: its reply still holds"):
        evaluate_served(template_args={"enable_thinking": False})
    server.check = lambda request: with_usage(build_completion("White"), prompt_tokens=90)
    with pytest.raises(UserError, match="ignores --template-arg enable_thinking=true: true and false"):
        evaluate_served(template_args={"enable_thinking": True})


def test_applied_template_argument_is_accepted(server, evaluate_served, capsys):
    server.check = lambda request: with_usage(
        build_completion("White"), prompt_tokens=90 + request["chat_template_kwargs"]["enable_thinking"]
    )
    arguments = {"enable_thinking": False, "style": "plain"}
    evaluate_served(limit=1, template_args=arguments)
    assert all(request["chat_template_kwargs"] == arguments for request in server.requests)
    messages = capsys.readouterr().err
    assert 'style="plain" had no visible effect' in messages
    assert "enable_thinking" not in messages


def test_request_args_are_sent_and_hashed(server, evaluate_served):
    baseline = evaluate_served(limit=1).run
    arguments = {"reasoning_effort": "low", "stop": ("END",)}
    run = evaluate_served(limit=1, request_args=arguments, assume_same_model=True).run
    assert run.setup.request == baseline.setup.request | json.loads(json.dumps(arguments))
    assert server.requests[-1]["reasoning_effort"] == "low"
    same_weights = run.setup.model_copy(update={"weights": baseline.setup.weights})
    assert compute_run_id(same_weights, run.dataset, None, []) != baseline.run_id
    assert evaluate_served(limit=1, request_args=arguments).run == run


def test_request_args_override_defaults(server, evaluate_served):
    server.check = lambda request: (
        build_error_response(400) if "repeat_penalty" in request else build_completion("White")
    )
    run = evaluate_served(limit=1, request_args={"temperature": 0.6}).run
    assert (server.requests[-1]["temperature"], run.setup.is_greedy) == (0.6, False)
    with pytest.raises(UserError, match="held --request-arg repeat_penalty"):
        evaluate_served(request_args={"repeat_penalty": 1.1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"max_tokens": 5}, "use --max-new-tokens"), ({"stream": True}, "cannot set stream"), ({"a": {1}}, "JSON value")],
)
def test_invalid_request_args_are_rejected(evaluate_served, arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate_served(request_args=arguments)
