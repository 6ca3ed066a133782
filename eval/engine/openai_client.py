"""The engine for an OpenAI-compatible server, and its retry policy. It does not import torch."""

import logging
import re
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from itertools import islice
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

import openai
import tenacity
from PIL import Image

from eval.engine.openai_protocol import (
    REFUSAL_STATUSES,
    Completion,
    EmbeddedRateLimitError,
    InvalidResponseError,
    RequestRefusedError,
    build_image_part,
    format_error_body,
    parse_completion,
)
from eval.engine.types import FollowUp, GenerationRequest, Job, Refusal, RequestOutput
from eval.metadata import SERVER
from eval.models.chat import FOLLOW_UP_QUESTION, build_messages
from vlm_count.errors import UserError, summarize_exception
from vlm_count.pixels import encode_png

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 7
MAX_INVALID_RESPONSE_ATTEMPTS = 3
RATE_LIMIT_TIMEOUT_SECONDS = 900.0  # during which no request of any thread succeeds
MIN_REPORTED_DELAY_SECONDS = 5.0
TRANSIENT_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT}
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")  # Google's RetryInfo, which gateways nest in a string
_BACKOFF = tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.5)
_RATE_LIMIT_BACKOFF = tenacity.wait_exponential(max=60) + tenacity.wait_random(0, 1)
MAX_TOKENS_PARAMETER_NAMES = ("max_tokens", "max_completion_tokens")
PROBE_QUESTION = "What colour is this? Answer in one word."

REQUEST_ERRORS = (openai.OpenAIError, InvalidResponseError, RequestRefusedError, EmbeddedRateLimitError)


class RetryPolicy:
    """The retries of one engine's threads. The openai client's retries are off, since they ignore `retryDelay`."""

    def __init__(self) -> None:
        self._last_success = 0.0
        self._has_reported_rate_limit = False

    def send_with_retries(self, send: Callable[[], Completion]) -> Completion:
        """Call `send` until it succeeds, and raise its last error when the retries are used up."""
        # Two loops, so that waiting out a rate limit uses none of the attempts for transient errors.
        retry_transient = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient), wait=_get_delay, stop=_has_no_attempts_left, reraise=True
        )
        retry_rate_limited = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_rate_limit),
            wait=_get_delay,
            stop=self._has_rate_limit_timed_out,
            before_sleep=self._report_rate_limit,
            reraise=True,
        )
        completion = retry_rate_limited(retry_transient, send)
        self._last_success = time.monotonic()
        return completion

    def _has_rate_limit_timed_out(self, state: tenacity.RetryCallState) -> bool:
        """Threads compete for one quota, so any thread's success restarts the timeout."""
        elapsed_seconds = time.monotonic() - max(state.start_time, self._last_success)
        return elapsed_seconds + state.upcoming_sleep > RATE_LIMIT_TIMEOUT_SECONDS

    def _report_rate_limit(self, state: tenacity.RetryCallState) -> None:
        if state.upcoming_sleep >= MIN_REPORTED_DELAY_SECONDS and not self._has_reported_rate_limit:
            self._has_reported_rate_limit = True
            logger.warning(
                "The server's rate limit is reached (429). Waiting %.0f s, and as needed.", state.upcoming_sleep
            )


def is_rate_limit(error: BaseException) -> bool:
    """Return whether `error` is a 429 that waiting can end. OpenAI also sends 429 for an account with no credit."""
    if isinstance(error, openai.RateLimitError):
        return error.code != "insufficient_quota"
    return isinstance(error, EmbeddedRateLimitError)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, openai.APIStatusError):
        return error.status_code in TRANSIENT_STATUSES or error.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, InvalidResponseError | openai.APIConnectionError)


def _get_error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _has_no_attempts_left(state: tenacity.RetryCallState) -> bool:
    max_attempts = (
        MAX_INVALID_RESPONSE_ATTEMPTS if isinstance(_get_error(state), InvalidResponseError) else MAX_ATTEMPTS
    )
    return state.attempt_number >= max_attempts or state.idle_for + state.upcoming_sleep > RATE_LIMIT_TIMEOUT_SECONDS


def _get_delay(state: tenacity.RetryCallState) -> float:
    error = _get_error(state)
    if isinstance(error, openai.APIStatusError) and (delay := _read_requested_delay(error)) > 0:
        return delay
    return (_RATE_LIMIT_BACKOFF if error and is_rate_limit(error) else _BACKOFF)(state)


def _read_requested_delay(error: openai.APIStatusError) -> float:
    """Return the delay in seconds that the response's body or headers request, or 0."""
    if match := _RETRY_DELAY.search(str(error.body)):
        return float(match[1])
    headers = error.response.headers
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0


def is_refusal(error: BaseException) -> bool:
    """Return whether `error` is a rejection of the request, as opposed to a server failure."""
    return isinstance(error, RequestRefusedError) or getattr(error, "status_code", None) in REFUSAL_STATUSES


class ServerEngine:
    """Runs requests for `model` through `client`, with `system_prompt`, on `concurrency` images at a time."""

    cache_mode = SERVER
    parameters = None
    self_check = None

    def __init__(self, client: openai.OpenAI, model: str, system_prompt: str | None, concurrency: int) -> None:
        self.client, self.model, self.system_prompt, self.concurrency = client, model, system_prompt, concurrency
        self.request_fields: dict[str, Any] = {}
        self.replies_in_reasoning = False  # whether the server puts whole replies in the reasoning field
        self._retry_policy = RetryPolicy()
        self._has_reported_empty_content = False

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[RequestOutput]:
        """Run `jobs` concurrently, but each image's requests in sequence, so that the server's prefix cache is hit."""
        events: SimpleQueue[RequestOutput | BaseException | None] = SimpleQueue()
        stop_event, jobs, failure = Event(), iter(jobs), None

        def run_job(job: Job) -> None:
            try:
                image = build_image_part(job.image)
                for request in job.requests:
                    if not isinstance(request, GenerationRequest):
                        raise UserError("A server only generates replies: scoring a continuation needs the weights.")
                    if not stop_event.is_set():
                        events.put(self._generate_reply(image, request))
                events.put(None)
            except BaseException as error:
                events.put(error)

        def start_threads(max_count: int) -> int:
            # Daemons, so that Ctrl-C does not wait for replies that will not be stored.
            threads = [Thread(target=run_job, args=[job], daemon=True) for job in islice(jobs, max_count)]
            for thread in threads:
                thread.start()
            return len(threads)

        try:
            running_count = start_threads(self.concurrency)
            while running_count:
                event = events.get()
                if isinstance(event, RequestOutput):
                    yield event
                    continue
                running_count, failure = running_count - 1, failure or event
                if failure:  # the requests in flight are paid for, so their replies are still kept
                    stop_event.set()
                else:
                    running_count += start_threads(1)
        finally:
            stop_event.set()
        if isinstance(failure, REQUEST_ERRORS):
            raise UserError(
                f"{self.describe_error(failure)} Finished rows are kept, and the same command resumes."
            ) from None
        if failure:
            raise failure

    def request_color_probe(self, color: str, question: str = PROBE_QUESTION) -> Completion:
        """Send `question` about a solid image of `color`: a small request that any working server answers."""
        image = build_image_part(encode_png(Image.new("RGB", (224, 224), color)))
        return self.request_completion(build_messages(image, question, self.system_prompt))

    def request_completion(self, messages: list[Any]) -> Completion:
        """Request a completion of `messages`, with retries on rate limits, timeouts, 5xx and malformed responses."""
        completion = self._retry_policy.send_with_retries(partial(self._send_request, messages))
        return completion.move_reasoning_to_content() if self.replies_in_reasoning else completion

    def _send_request(self, messages: list[Any]) -> Completion:
        token_budget = next(
            (self.request_fields[name] for name in MAX_TOKENS_PARAMETER_NAMES if name in self.request_fields), None
        )
        create = self.client.chat.completions.with_raw_response.create
        response = create(model=self.model, messages=messages, extra_body=self.request_fields).http_response
        try:
            return parse_completion(response.json(), token_budget)
        except ValueError:
            raise InvalidResponseError(f"its response is not JSON: {response.text[:200]}") from None

    def describe_error(self, error: BaseException) -> str:
        """Return a message for the user about the failed request's `error`."""
        needs_key = isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError)
        advice = " Set VLM_COUNT_API_KEY, or name a variable with --api-key-env." if needs_key else ""
        return f"The server failed: {self._format_reason(error)}.{advice}"

    def _format_reason(self, error: BaseException) -> str:
        """Redact the API key, which some servers quote in their errors."""
        text = str(error)
        if isinstance(error, openai.APIStatusError) and error.body:
            text = f"Error code: {error.status_code} - {format_error_body(error.body)}"
        return summarize_exception(Exception(text.replace(self.client.api_key, "***")))[:400].rstrip(".")

    def _generate_reply(self, image: dict[str, object], request: GenerationRequest) -> RequestOutput:
        messages = build_messages(image, request.question, self.system_prompt)
        completion = self._request_completion_or_refusal(messages)
        if isinstance(completion, Refusal):
            return RequestOutput(request, "", cut_off=False, refusal=completion)
        if completion.has_only_reasoning and not self._has_reported_empty_content:
            self._has_reported_empty_content = True
            logger.warning(
                "The reply to %s has reasoning but empty content. A thought is not read as an answer, so "
                "such rows get a count only from a follow-up. Check the server's reasoning parser.",
                request.id,
            )
        refusal = Refusal(completion.filtered) if completion.filtered else None
        reply = RequestOutput(request, completion.text, completion.cut_off, refusal=refusal)
        if reply.cut_off or reply.refusal or not (request.needs_follow_up and request.needs_follow_up(reply.text)):
            return reply
        assistant_message = {
            "role": "assistant",
            "content": completion.content.encode(errors="replace").decode().strip() or "…",
        }
        follow_up_message = {"role": "user", "content": [{"type": "text", "text": FOLLOW_UP_QUESTION}]}
        follow_up = self._request_completion_or_refusal([*messages, assistant_message, follow_up_message])
        if isinstance(follow_up, Refusal):
            if follow_up.is_transient:
                return replace(reply, refusal=follow_up)
            return replace(reply, follow_up=FollowUp("", cut_off=True))
        follow_up = follow_up.move_reasoning_to_content()  # only the number was requested, and no request follows
        return replace(reply, follow_up=FollowUp(follow_up.text, follow_up.cut_off or bool(follow_up.filtered)))

    def _request_completion_or_refusal(self, messages: list[Any]) -> Completion | Refusal:
        try:
            return self.request_completion(messages)
        except REQUEST_ERRORS as error:
            may_be_row_specific = isinstance(error, InvalidResponseError) or getattr(error, "status_code", None) == 500
            if not (is_refusal(error) or may_be_row_specific):
                raise
            self.request_color_probe("white")  # a server that fails this too, as with no credit left, stops the run
            return Refusal(self._format_reason(error), is_transient=not is_refusal(error))
