"""Start-up of a server backend: validation of its settings, and probes of what the server accepts and applies."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import openai
from huggingface_hub import get_token
from more_itertools import all_equal

from eval.compat import clear_custom_headers
from eval.config import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MAX_THINKING_TOKENS, SERVER_CONCURRENCY, Settings, get_cli_flag
from eval.engine.openai_client import (
    MAX_TOKENS_PARAMETER_NAMES,
    PROBE_QUESTION,
    REQUEST_ERRORS,
    ServerEngine,
    is_refusal,
)
from eval.engine.openai_protocol import Completion
from eval.engine.types import ENGINE_VERSION, Backend
from eval.metadata import SERVER, ModelInfo, RunSettings
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest
from vlm_count.names import get_public_name

logger = logging.getLogger(__name__)

# Servers name the penalty differently, and apply the checkpoint's if a request omits it.
GREEDY_PARAMETERS = {
    "temperature": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
}
MAX_TOKENS_CANDIDATES = (DEFAULT_MAX_THINKING_TOKENS, DEFAULT_MAX_THINKING_TOKENS // 4, DEFAULT_MAX_NEW_TOKENS)
# An ambiguous colour and an open question, so that two sampled replies are unlikely to be equal.
SAMPLING_PROBE = ("#8a9a8f", f"{PROBE_QUESTION} Then write five random words.")
SAMPLING_PROBE_REPEATS = 3
MAX_SAMPLING_PROBE_TOKENS = 64  # small models can loop on an open question
TEMPLATE_FIELD = "chat_template_kwargs"
THINKING_SWITCHES = ("enable_thinking", "thinking")
_NO_IMAGE_PATTERN = re.compile(
    r"\b(?:can ?not|can['’]t|unable to|not able to|don['’]t|do not)\b"
    r"[^.]{0,30}\b(?:see|view|access|process|analy[sz]e)\b"
    r"|\bno (?:image|picture)\b|\b(?:provide|upload|attach|share)\b[^.]{0,20}\b(?:image|picture)",
    re.IGNORECASE,
)
_OTHER_COLOR_PATTERN = re.compile(r"\b(?:black|blue|brown|green|orange|pink|purple|red|yellow)\b", re.IGNORECASE)
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0")
REQUEST_TIMEOUT_SECONDS = 600.0
NO_KEY = "no-key-given"  # the client requires a key
LOCAL_ONLY_OPTIONS = ("reweight", "controls", "record_attention", "record", "probabilities")
SERVER_SIDE_OPTIONS = ("processor", "processor_args", "device", "dtype", "share", "trust_remote_code")
RESERVED_REQUEST_FIELDS = {
    "model": "use --model",
    "messages": "use --system-prompt or --prompts",
    "chat_template_kwargs": "use --template-arg",
    **dict.fromkeys(MAX_TOKENS_PARAMETER_NAMES, "use --max-new-tokens"),
    **dict.fromkeys(("n", "stream"), "each request must return one whole reply"),
}


def create_server_backend(settings: Settings) -> Backend:
    """Validate `settings` for a server, probe the server, and describe its run."""
    for names, reason in (
        (LOCAL_ONLY_OPTIONS, "it needs the weights"),
        (SERVER_SIDE_OPTIONS, "the server decides that"),
    ):
        for name in names:
            if getattr(settings, name) != Settings.model_fields[name].default:
                raise UserError(f"{get_cli_flag(name)} cannot be used with --base-url: {reason}.")
    _check_request_args(settings.request_args)
    url = str(settings.base_url).rstrip("/").removesuffix("/chat/completions")
    engine = ServerEngine(
        _create_client(url, settings), settings.model, settings.system_prompt, settings.batch_size or SERVER_CONCURRENCY
    )
    is_repeatable = probe_server(engine, settings)
    addresses = tuple(compute_digest([alias, settings.model, settings.revision]) for alias in _list_url_aliases(url))
    run_settings = RunSettings(
        weights=f"{addresses[0]}-{uuid.uuid4().hex[:8]}",  # new, until it is shown to be a stored run's model
        processor=SERVER,
        processor_args={},
        template_args=settings.template_args,
        system_prompt=settings.system_prompt,
        max_new_tokens=settings.max_new_tokens,
        request=json.loads(json.dumps(engine.request_fields)),  # as a stored run returns it, with lists for tuples
        is_repeatable=is_repeatable,
        dtype="unknown",
        device=SERVER,
        engine_path=engine.cache_mode,
        engine_version=ENGINE_VERSION,
        libraries={},
    )
    name = get_public_name(settings.model)
    model_info = ModelInfo(
        model=name, revision=settings.revision, commit=None, processor=SERVER, trust_remote_code=False
    )
    return Backend(model_info, {engine.cache_mode: run_settings}, [], lambda: engine, addresses=addresses)


def _check_request_args(request_args: dict[str, Any]) -> None:
    for name, value in request_args.items():
        if name in RESERVED_REQUEST_FIELDS:
            raise UserError(f"--request-arg cannot set {name}: {RESERVED_REQUEST_FIELDS[name]}.")
        try:
            json.dumps(value, allow_nan=False)
        except TypeError, ValueError:
            raise UserError(f"--request-arg {name} must be a JSON value, not {value!r}.") from None


def _list_url_aliases(url: str) -> list[str]:
    host = next((host for host in LOOPBACK_HOSTS if re.match(rf"https?://{re.escape(host)}([:/]|$)", url)), None)
    return [url.replace(host, other, 1) for other in LOOPBACK_HOSTS] if host else [url]


def _create_client(url: str, settings: Settings) -> openai.OpenAI:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        # The value is not quoted, since it may contain a key.
        raise UserError("--base-url looks like http://localhost:8000/v1, with no key in it.")
    host = parts.hostname if parts.scheme == "https" else ""
    client = openai.OpenAI(
        base_url=url, api_key=read_api_key(host, settings.api_key_env), max_retries=0, timeout=REQUEST_TIMEOUT_SECONDS
    )
    if host != "api.openai.com":  # the client takes these from the environment, where they are meant for OpenAI
        client.organization = client.project = None
        clear_custom_headers(client)
    return client


def read_api_key(secure_host: str, variable: str | None) -> str:
    """Read the API key from the environment `variable`, or if that is None, from the default variables.

    A provider's variable is used only if `secure_host`, the host of an HTTPS URL, is that provider's.
    """
    if variable:
        if not os.environ.get(variable):
            raise UserError("The variable that --api-key-env names is not set. Give its name, not the key.")
        return os.environ[variable].strip()
    key = os.environ.get("VLM_COUNT_API_KEY")
    if secure_host == "api.openai.com":
        key = key or os.environ.get("OPENAI_API_KEY")
    elif secure_host == "router.huggingface.co":
        key = key or get_token()
    return (key or NO_KEY).strip()


def probe_server(engine: ServerEngine, settings: Settings) -> bool:
    """Set the request fields of `engine` from `settings`, and check that the server applies them.

    Returns:
        False if the server accepted temperature 0 and still gave different replies to one request.
    """
    try:
        white_reply = _negotiate_request_fields(engine, settings)
        if white_reply.has_only_reasoning:
            engine.replies_in_reasoning, white_reply = True, white_reply.move_reasoning_to_content()
            logger.warning(
                "The server returns finished replies as reasoning, with empty content. They are read from there."
            )
        if not _can_see_images(engine, white_reply):
            raise UserError(
                f"The server does not see images: it described a white image as {white_reply.answer[:80]!r}. "
                "Serve a vision model with its image encoder (for llama.cpp, --mmproj)."
            )
        has_zero_temperature = engine.request_fields.get("temperature") == 0
        is_greedy = has_zero_temperature and _is_reply_repeatable(engine)
        for name in settings.template_args:
            _check_template_arg(engine, name, white_reply, is_greedy)
    except REQUEST_ERRORS as error:
        names = ", ".join(settings.request_args)
        hint = f" The request held --request-arg {names}." if names and is_refusal(error) else ""
        raise UserError(engine.describe_error(error) + hint) from None
    if not is_greedy:
        logger.warning("%s. The run is flagged as not greedy.", _describe_sampling(engine, settings))
    return is_greedy or not has_zero_temperature


def _describe_sampling(engine: ServerEngine, settings: Settings) -> str:
    if engine.request_fields.get("temperature") == 0:
        return "The server accepts temperature 0, but gave different replies to a repeated request"
    if "temperature" in settings.request_args:
        return f"--request-arg sets temperature={settings.request_args['temperature']}"
    return "The server refuses temperature 0, so its replies are sampled"


@contextmanager
def _override_fields(engine: ServerEngine, fields: dict[str, Any]) -> Iterator[None]:
    original_fields, engine.request_fields = engine.request_fields, engine.request_fields | fields
    try:
        yield
    finally:
        engine.request_fields = original_fields


def _is_reply_repeatable(engine: ServerEngine) -> bool:
    budget_fields = {
        name: min(size, MAX_SAMPLING_PROBE_TOKENS)
        for name, size in engine.request_fields.items()
        if name in MAX_TOKENS_PARAMETER_NAMES
    }
    # The first reply is not compared, since a prefix cache miss rounds differently from a hit.
    first_reply = _probe_with_fields(engine, budget_fields, *SAMPLING_PROBE)
    fits_budget = first_reply and first_reply.text.strip()  # hidden reasoning may use all of it
    with _override_fields(engine, budget_fields if fits_budget else {}):
        return all_equal(engine.request_color_probe(*SAMPLING_PROBE).text for _ in range(SAMPLING_PROBE_REPEATS))


def _probe_with_fields(
    engine: ServerEngine, fields: dict[str, Any], color: str, question: str = PROBE_QUESTION
) -> Completion | None:
    try:
        with _override_fields(engine, fields):
            return engine.request_color_probe(color, question)
    except REQUEST_ERRORS as error:
        if not is_refusal(error):
            raise
        return None


def _check_template_arg(engine: ServerEngine, name: str, white_reply: Completion, is_greedy: bool) -> None:
    """Compare `white_reply` with the reply when the argument `name` is negated or, if not a boolean, omitted."""
    arguments = dict(engine.request_fields[TEMPLATE_FIELD])
    value = arguments.pop(name)
    is_boolean = isinstance(value, bool)
    option = f"--template-arg {name}={json.dumps(value)}"
    advice = "Remove it, or set the server's own field with --request-arg, as in reasoning_effort=none."
    if name in THINKING_SWITCHES and value is False and white_reply.has_thought:
        raise UserError(f"The server ignores {option}: its reply still holds a thought. {advice}")
    changed_arguments = arguments | ({name: not value} if is_boolean else {})
    changed_reply = _probe_with_fields(engine, {TEMPLATE_FIELD: changed_arguments}, "white")
    if changed_reply is None:  # so the server reads the argument
        return
    has_other_reply = (
        changed_reply.text != white_reply.text if is_greedy else changed_reply.has_thought != white_reply.has_thought
    )
    if has_other_reply or changed_reply.prompt_tokens != white_reply.prompt_tokens:
        return
    if is_boolean and white_reply.prompt_tokens:
        raise UserError(f"The server ignores {option}: true and false give the same prompt length and reply. {advice}")
    logger.warning("%s had no visible effect on a test request. It is the default, or the server ignores it.", option)


def _negotiate_request_fields(engine: ServerEngine, settings: Settings) -> Completion:
    """Try each field, since an error message may name the allowed fields as well as the refused one."""
    template = {TEMPLATE_FIELD: settings.template_args} if settings.template_args else {}
    required_fields = template | settings.request_args
    token_budgets = [settings.max_new_tokens] if settings.max_new_tokens else MAX_TOKENS_CANDIDATES
    candidates: list[dict[str, Any]] = [
        {name: size} | required_fields for size in token_budgets for name in MAX_TOKENS_PARAMETER_NAMES
    ]
    refusals = []

    def try_fields(fields: dict[str, Any]) -> Completion | None:
        previous_fields, engine.request_fields = engine.request_fields, fields
        try:
            return engine.request_color_probe("white")
        except REQUEST_ERRORS as error:
            if not is_refusal(error):
                raise
            refusals.append(error)
            engine.request_fields = previous_fields
            return None

    if reply := try_fields(GREEDY_PARAMETERS | candidates[0]):
        return reply
    if (reply := next(filter(None, map(try_fields, candidates)), None)) is None:
        raise refusals[1]  # that of the minimal request
    for name, value in GREEDY_PARAMETERS.items():
        reply = try_fields({name: value} | engine.request_fields) or reply
    return reply


def _can_see_images(engine: ServerEngine, white_reply: Completion) -> bool:
    """Return False only on positive evidence: a model tuned to count may answer any question with a number."""
    if _NO_IMAGE_PATTERN.search(white_reply.answer) and "white" not in white_reply.answer.lower():
        return False
    if engine.request_color_probe("red").answer != white_reply.answer:
        return True
    return not _OTHER_COLOR_PATTERN.search(white_reply.answer) and not _is_dropping_images(engine, white_reply)


def _is_dropping_images(engine: ServerEngine, white_reply: Completion) -> bool:
    """Return whether the image adds fewer tokens to a prompt than a second copy of the question does."""
    if white_reply.prompt_tokens:
        system = [{"role": "system", "content": engine.system_prompt}] if engine.system_prompt else []
        with suppress(*REQUEST_ERRORS):
            text_only = engine.request_completion(
                [*system, {"role": "user", "content": f"{PROBE_QUESTION} {PROBE_QUESTION}"}]
            )
            return (text_only.prompt_tokens or 0) > white_reply.prompt_tokens
    return False
