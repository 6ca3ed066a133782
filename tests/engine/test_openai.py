"""The server backend, against a mock OpenAI-compatible server."""

import base64
import io
import json
import signal
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from functools import partial

import pytest
from PIL import ExifTags, Image

from eval import compare, report
from eval.data.images import decode_image
from eval.engine.openai_backend import GREEDY_PARAMETERS, NO_KEY, read_api_key
from eval.engine.openai_protocol import build_image_part
from eval.reports.summary import format_run_summary
from eval.runs.checkpoint import read_checkpoint
from space.catalog import Catalog
from space.views.ranking import build_ranking, format_ranking_csv
from tests.helpers.engine import create_image
from tests.helpers.fake_server import (
    build_completion,
    build_error_response,
    get_request_image,
    get_request_question,
    reply_in_sequence,
)
from vlm_count.errors import UserError


def test_requests_are_greedy_and_concurrent(server, evaluate_served):
    active, overlaps, barrier = set(), [], threading.Barrier(2, timeout=20)

    def reply(request):
        overlaps.append(get_request_image(request) in active)
        active.add(get_request_image(request))
        barrier.wait()
        active.remove(get_request_image(request))
        return build_completion("{5}")

    server.reply = reply
    stored = evaluate_served()
    assert (stored.run.metrics.answer_rate, len(server.requests), any(overlaps)) == (1, 10, False)
    request = server.requests[0]
    assert [request[name] for name in ("temperature", "frequency_penalty", "repetition_penalty")] == [0, 0, 1]
    sent = Image.open(io.BytesIO(get_request_image(request)))
    assert (sent.format, sent.size) == ("PNG", (512, 512))


def test_null_content_and_length_stops_parse(server, evaluate_served):
    server.reply = reply_in_sequence(
        build_completion(None),
        build_completion("{7}", reasoning_content="maybe {4}"),
        build_completion(None, "length", reasoning="I see 4"),
        build_completion("1", "length"),
        build_completion(None, "content_filter"),
    )
    rows = evaluate_served(limit=1, follow_up=False).predictions
    assert list(rows["status"]) == ["no_count", "answered", "cut_off", "cut_off", "refused"]
    assert (rows["prediction"][1], rows["reply"][1]) == (7, "<think>maybe {4}</think>{7}")


@pytest.mark.parametrize(
    "fault",
    [
        build_error_response(429),
        build_error_response(500),
        build_error_response(503),
        (200, b"<html>"),
        (200, {"choices": []}),
        build_completion("", "error"),
    ],
)
def test_transient_failure_is_retried(server, evaluate_served, fault, monkeypatch):
    monkeypatch.setattr("eval.engine.openai_client._BACKOFF", lambda _: 0.001)
    server.reply = reply_in_sequence(fault, fault)
    assert (evaluate_served(limit=1).run.metrics.answer_rate, len(server.requests)) == (1, 7)


@pytest.mark.slow
def test_timeout_is_retried(server, evaluate_served, monkeypatch):
    monkeypatch.setattr("eval.engine.openai_backend.REQUEST_TIMEOUT_SECONDS", 0.5)
    server.reply = lambda request: (len(server.requests) == 1 and time.sleep(1)) or build_completion("{5}")
    assert evaluate_served(limit=1).run.metrics.answer_rate == 1


def reply_by_prompt_level(**responses):
    """Return a reply function with these `responses`, by the prompt levels of one image."""
    starts = {"P1": "distinct", "P2": "color objects", "P3": "color circles in this image.", "P5": "solid"}
    return lambda request: next(
        (
            response
            for prompt_level, response in responses.items()
            if starts[prompt_level] in get_request_question(request)
        ),
        build_completion("{5}"),
    )


@pytest.mark.parametrize("status", [500, 503])
def test_failed_request_resumes_unscored(server, evaluate_served, tmp_path, status):
    server.reply = reply_by_prompt_level(P1=build_completion("{1}"), P3=build_error_response(status))
    with pytest.raises(UserError, match=rf"The server failed.*{status}.*resumes"):
        evaluate_served(limit=1)
    assert not list(tmp_path.rglob("run.json"))
    server.reply = reply_by_prompt_level(P1=build_completion("{1}"))
    assert list(evaluate_served(limit=1).predictions["prediction"]) == [1, 5, 5, 5, 5]
    assert len(list(tmp_path.glob("*/*"))) == 1


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(400, "Your image was flagged"),
        build_error_response(413),
        (200, {"error": {"code": 400, "message": "The context is too long"}}),
        build_completion("There are 1", "content_filter"),
        build_completion("There are 1", "SAFETY"),
        build_completion(None, refusal="I will not."),
    ],
)
def test_refused_row_is_reported(server, evaluate_served, capsys, response):
    server.reply = reply_by_prompt_level(P2=response)
    rows = evaluate_served(limit=1).predictions
    assert list(rows["status"]) == ["answered", "refused", "answered", "answered", "answered"]
    assert (rows["prediction"].isna().sum(), rows["refusal"].notna().sum()) == (1, 1)
    assert f"refused 1 rows, which score as unanswered: {rows['id'][1]}" in capsys.readouterr().err


def test_crashing_row_is_refused_on_retry(server, evaluate_served):
    server.reply = reply_by_prompt_level(P2=build_error_response(500))
    with pytest.raises(UserError, match=r"-P2: .*fails again is then recorded as refused"):
        evaluate_served(limit=1)
    assert list(evaluate_served(limit=1).predictions["status"]).count("refused") == 1


def test_widespread_refusal_stops_run(server, evaluate_served):
    server.reply = lambda request: (200, {"error": {"code": 400, "message": "The image is too large"}})
    for _ in range(2):
        with pytest.raises(UserError, match=r"failed on most rows.*The image is too large"):
            evaluate_served()
    server.reply = reply_in_sequence()
    assert evaluate_served().run.metrics.answer_rate == 1


def test_exhausted_credit_stops_run(server, evaluate_served):
    def exhaust_credit(request):
        if len(server.requests) == 5:
            server.check = server.reply = lambda request: build_error_response(400, "Your credit is used up")
            return server.reply(request)
        return build_completion("{5}")

    server.reply = exhaust_credit
    with pytest.raises(UserError, match="credit is used up"):
        evaluate_served(limit=1)


def test_content_parts_are_joined(server, evaluate_served):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "maybe {4}"}]}
    server.reply = reply_in_sequence(
        build_completion([thought, {"type": "text", "text": "{1"}, {"type": "text", "text": "2}"}])
    )
    assert evaluate_served(limit=1).predictions["reply"][0] == "<think>maybe {4}</think>{12}"


def test_error_inside_200_is_shown(server, evaluate_served):
    server.check = lambda request: (200, {"error": {"message": "Provider ran out of replicas", "code": 502}})
    with pytest.raises(UserError, match="Provider ran out of replicas"):
        evaluate_served()


def reply_with_word_count(request):
    status, body = build_completion("White")
    texts = [part for part in json.dumps(request["messages"]).split() if "base64" not in part]
    return status, body | {"usage": {"prompt_tokens": sum(text.strip('"?.').isalpha() for text in texts)}}


@pytest.mark.parametrize(
    "check",
    [lambda _: build_completion("I cannot see any image."), lambda _: build_completion("Blue."), reply_with_word_count],
    ids=["says so", "guesses", "uses no tokens"],
)
def test_server_without_vision_is_rejected(server, evaluate_served, check):
    server.check = check
    with pytest.raises(UserError, match="does not see images"):
        evaluate_served()
    assert not server.requests


def test_only_refused_field_is_dropped(server, evaluate_served):
    allowed = "Unknown field. Allowed: temperature, max_tokens, frequency_penalty, presence_penalty, repetition_penalty"
    server.check = lambda request: (
        build_error_response(400, allowed) if "repeat_penalty" in request else build_completion("white")
    )
    run = evaluate_served().run
    assert run.setup.request == {
        name: value for name, value in GREEDY_PARAMETERS.items() if name != "repeat_penalty"
    } | {"max_tokens": 8192}
    assert run.label == "org/served"


def test_sampled_run_is_flagged_everywhere(server, evaluate_served, tmp_path):
    evaluate_served(name="greedy")
    server.check = lambda request: build_error_response(400) if "temperature" in request else build_completion("white")
    sampled = evaluate_served()
    [board] = Catalog(str(tmp_path)).refresh_snapshot().boards.values()
    texts = [format_run_summary(sampled.run), report(sampled.folder), report(tmp_path), compare(tmp_path)]
    assert all("[not greedy]" in text for text in [*texts, format_ranking_csv(build_ranking(board)), str(board.labels)])


def create_model_replies(model):
    """Return a reply function whose count depends on `model` and on the request."""
    return lambda request: build_completion(
        f"{{{zlib.crc32(get_request_image(request) + get_request_question(request).encode(), model) % 50}}}"
    )


@pytest.mark.parametrize("stopped", [False, True])
def test_changed_weights_start_new_run(server, evaluate_served, tmp_path, capsys, stopped):
    server.reply = lambda request: (
        build_error_response(401) if stopped and len(server.requests) > 6 else create_model_replies(1)(request)
    )
    with suppress(UserError):
        evaluate_served()
    server.reply = create_model_replies(2)
    new = evaluate_served()
    assert "Not reusing" in capsys.readouterr().err
    assert list(new.predictions["reply"]) == list(evaluate_served(output_dir=tmp_path / "fresh").predictions["reply"])
    assert len(list(tmp_path.glob("org--served/*"))) == 2
    assert evaluate_served().run == new.run


def test_same_model_is_recognized_across_aliases(server, evaluate_served, monkeypatch):
    monkeypatch.setattr("eval.runs.preflight.IDENTITY_CHECK_ROW_COUNT", 4)
    server.reply = create_model_replies(1)
    first, request_count = evaluate_served(), len(server.requests)
    assert evaluate_served(base_url=server.url.replace("127.0.0.1", "localhost")).run == first.run
    assert len(server.requests) == request_count + 4
    server.reply = lambda request: (
        build_completion("{99}") if len(server.requests) == request_count + 5 else create_model_replies(1)(request)
    )
    assert evaluate_served().run == first.run, "one reply that rounding flipped"
    server.reply = create_model_replies(2)
    assert evaluate_served(assume_same_model=True, revision="other").run == first.run


def test_image_is_sent_without_metadata():
    def encode_and_send(image_format, mode="RGB", **tags):
        exif, stored = Image.Exif(), io.BytesIO()
        exif.update({getattr(ExifTags.Base, name): value for name, value in tags.items()})
        create_image((64, 48)).convert(mode).save(stored, image_format, **({"exif": exif} if tags else {}))
        content = base64.b64decode(build_image_part(stored.getvalue())["image_url"]["url"].partition(",")[2])
        assert Image.open(io.BytesIO(content)).convert("RGB").tobytes() == decode_image(stored.getvalue()).tobytes()
        return stored.getvalue(), content

    for image_format in ("JPEG", "PNG"):
        original, content = encode_and_send(image_format)
        assert content == original == encode_and_send(image_format, Artist="Ada")[1]
    assert all(
        content.startswith(b"\x89PNG")
        for _, content in [
            encode_and_send("JPEG", Orientation=6),
            encode_and_send("JPEG", "CMYK"),
            encode_and_send("TIFF"),
        ]
    )


@pytest.mark.acceptance
def test_interrupt_skips_pending_replies(server, dataset, tmp_path):
    released = threading.Event()
    server.reply = lambda request: (len(server.requests) > 2 and released.wait(60)) or build_completion("{5}")
    options = ["--model", "m", "--base-url", server.url, "--dataset", dataset, "--limit", 1, "--output-dir", tmp_path]
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen([sys.executable, "-m", "eval", *map(str, options)], preexec_fn=restore) as process:
        while process.poll() is None and (
            len(server.requests) < 3 or len(read_checkpoint(next(tmp_path.glob("*/*")))) < 2
        ):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(30) == 130
        finally:
            released.set()


def test_refused_options_are_dropped_and_stored(server, evaluate_served):
    def reject_options(request):
        if "repetition_penalty" in request:
            return build_error_response(422, "Extra inputs are not permitted")
        if "temperature" in request:
            return build_error_response(400, "Unsupported value: 'temperature'")
        if "max_tokens" in request:
            return build_error_response(
                400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            )
        return (
            build_completion("white")
            if request["max_completion_tokens"] < 4096
            else build_error_response(400, "The context is 4096")
        )

    server.check = reject_options
    assert evaluate_served().run.setup.request == {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repeat_penalty": 1,
        "max_completion_tokens": 2048,
    }


def test_api_keys_are_never_leaked(server, evaluate_served, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "HF_TOKEN"):
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-gateway")
    evaluate_served(limit=1)
    assert "secret" not in str(server.headers)
    assert read_api_key("api.openai.com", None) == "secret-OPENAI_API_KEY"
    assert read_api_key("router.huggingface.co", None) == "secret-HF_TOKEN"
    assert read_api_key("api.openai.com.example.org", None) == NO_KEY
    monkeypatch.setenv("MY_KEY", "secret-mine")
    evaluate_served(api_key_env="MY_KEY")
    assert "Bearer secret-mine" in server.headers[-1].values()
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*.*"))
    server.check = lambda request: build_error_response(401, "Incorrect key: secret-mine")
    with pytest.raises(UserError, match=r"Incorrect key: \*\*\*.*--api-key-env"):
        evaluate_served(api_key_env="MY_KEY")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reweight": ["amplify"]}, "--reweight cannot be used with --base-url: it needs the weights"),
        ({"record_attention": True}, "it needs the weights"),
        ({"processor_args": {"a": 1}}, "--processor-arg .* the server decides"),
        ({"base_url": "localhost:8000"}, "looks like http://"),
    ],
)
def test_local_options_are_rejected(evaluate_served, options, message):
    with pytest.raises(UserError, match=message):
        evaluate_served(**options)


@pytest.mark.acceptance
def test_server_backend_does_not_import_torch(server, dataset, tmp_path):
    arguments = [
        "--model",
        "m",
        "--base-url",
        server.url,
        "--dataset",
        dataset,
        "--limit",
        "1",
        "--output-dir",
        tmp_path,
    ]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "eval", *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "openai" in imported
    assert not imported & {"torch", "transformers"}
