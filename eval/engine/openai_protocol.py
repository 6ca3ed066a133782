"""The wire format of chat completions: images in requests, and the response variants that servers return."""

import base64
import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from PIL import Image

from eval.data.images import decode_image
from eval.scoring.markup import THOUGHT_CLOSES, strip_thinking
from vlm_count.pixels import encode_png

STOP_FINISH_REASONS = {"stop", "eos", "eos_token", "stop_sequence", "end_turn"}
LENGTH_FINISH_REASONS = {"length", "max_tokens", "model_length"}
FILTER_REASON_PATTERN = re.compile(
    "filter|safety|block|prohibit|recitation|refus|guardrail|sensitive|moderat|policy|spii"
)
REFUSAL_STATUSES = {400, 403, 413, 415, 422, 451}  # the request itself is rejected
JPEG_START, JPEG_END, PNG_START = b"\xff\xd8", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"
START_OF_SCAN = 0xDA
# Application segments and comments, which hold locations and names. JFIF's (E0) and Adobe's (EE) tell how to decode.
JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
PNG_METADATA = {b"eXIf", b"tEXt", b"zTXt", b"iTXt", b"tIME"}


class InvalidResponseError(Exception):
    """A response with status 200 that holds no completion."""


class RequestRefusedError(Exception):
    """A response with status 200 that holds a refusal of the request."""


class EmbeddedRateLimitError(Exception):
    """A response with status 200 that holds an error with code 429, as gateways send it."""


@dataclass(frozen=True)
class Completion:
    """A parsed chat completion."""

    thought: str
    content: str
    cut_off: bool
    filtered: str | None  # the reason, if a content filter ended it
    prompt_tokens: int | None

    @property
    def text(self) -> str:
        """The reply to store, with any separate reasoning between thinking tags."""
        text = f"<think>{self.thought}</think>{self.content}" if self.thought else self.content
        return text.encode(errors="replace").decode()

    @property
    def answer(self) -> str:
        """The content without any thought that it holds between tags."""
        return strip_thinking(self.content)

    @property
    def has_thought(self) -> bool:
        """Whether the model reasoned, in the reasoning field or between tags."""
        return any(part.strip() for part in (self.thought, *THOUGHT_CLOSES.split(self.content)[:-1]))

    @property
    def has_only_reasoning(self) -> bool:
        """Whether the model finished, and the server put all of its text in the reasoning field."""
        return bool(self.thought.strip()) and not (self.content.strip() or self.cut_off or self.filtered)

    def move_reasoning_to_content(self) -> Completion:
        """Return the completion with its reasoning as its content, if it has only reasoning."""
        return replace(self, thought="", content=self.thought) if self.has_only_reasoning else self


def parse_completion(response: Any, token_budget: int | None) -> Completion:
    """Parse the JSON body `response` of a chat completion, whose request set the limit `token_budget`."""
    try:
        if isinstance(response, list):
            _raise_error(response[0].get("error"))
        _raise_error(response.get("error") or (response if response.get("object") == "error" else None))
        choice = response["choices"][0]
        _raise_error(choice.get("error"))
        finish_reason, message = str(choice["finish_reason"]).lower(), choice.get("message") or {}
        content = message.get("content")
        thought = _join_text_parts(message.get("reasoning_content") or message.get("reasoning"))
        thought += "".join(
            _join_text_parts(part["thinking"])
            for part in _list_content_parts(content)
            if part.get("type") == "thinking"
        )
        filtered = (
            f"the reply was ended by {finish_reason}"
            if FILTER_REASON_PATTERN.search(finish_reason)
            else message.get("refusal")
        )
        if not (filtered or finish_reason in STOP_FINISH_REASONS or finish_reason in LENGTH_FINISH_REASONS):
            raise InvalidResponseError(f"a completion ended with {finish_reason!r}")
        usage = response.get("usage") or {}
        cut_off = finish_reason in LENGTH_FINISH_REASONS or token_budget in _count_generated_tokens(usage)
        return Completion(
            thought, _join_text_parts(content), cut_off, filtered and str(filtered), usage.get("prompt_tokens")
        )
    except TypeError, AttributeError, LookupError:
        raise InvalidResponseError(f"its response held no completion: {str(response)[:200]}") from None


def format_error_body(body: Any) -> str:
    """Return the message in an error response's parsed `body`, or all of it if it has no message."""
    match body:
        case [{"error": error}, *_] | {"error": error} if error:  # Gemini wraps its error in a list
            return format_error_body(error)
        case {"message": str(message)} if message:
            return message
        case str():
            return body
    return json.dumps(body, ensure_ascii=False)


def _count_generated_tokens(usage: dict[str, Any]) -> set[int]:
    """Return the counts with and without hidden reasoning, which some servers include only in `total_tokens`.

    Some servers report `stop` at the token limit, so these counts are compared with the budget. A count above the
    budget means that the server did not apply it.
    """
    counts = {usage.get("completion_tokens")}
    if usage.get("total_tokens") and usage.get("prompt_tokens"):
        counts.add(usage["total_tokens"] - usage["prompt_tokens"])
    return {count for count in counts if count}


def _raise_error(error: Any) -> None:
    if error:
        code, text = (error.get("code"), error.get("message", error)) if isinstance(error, dict) else (None, error)
        if str(code) == str(HTTPStatus.TOO_MANY_REQUESTS):
            raise EmbeddedRateLimitError(f"{text} ({code})")
        is_refusal = str(code) in map(str, REFUSAL_STATUSES) or FILTER_REASON_PATTERN.search(str(code).lower())
        raise (RequestRefusedError if is_refusal else InvalidResponseError)(f"{text} ({code})" if code else str(text))


def _list_content_parts(content: Any) -> list[dict[str, Any]]:
    parts = [content] if isinstance(content, str) else content or []
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _join_text_parts(content: Any) -> str:
    return "".join(
        part["text"] for part in _list_content_parts(content) if part.get("type", "text") in ("text", "output_text")
    )


def build_image_part(stored_image: bytes | Path) -> dict[str, object]:
    """Build the message part for `stored_image`, without its metadata.

    The file's bytes are sent if they decode to the expected pixels, and a new PNG otherwise.
    """
    content = stored_image.read_bytes() if isinstance(stored_image, Path) else stored_image
    image = decode_image(content)
    image_format, stripped_content = (
        ("jpeg", _strip_jpeg_metadata(content))
        if content.startswith(JPEG_START)
        else ("png", _strip_png_metadata(content))
    )
    if not _decodes_to_image(stripped_content, image):
        image_format, stripped_content = "png", encode_png(image)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/{image_format};base64,{base64.b64encode(stripped_content).decode()}"},
    }


def _decodes_to_image(content: bytes, image: Image.Image) -> bool:
    """Return whether `content` gives the pixels of `image` on a server that only decodes it."""
    with suppress(OSError, SyntaxError), Image.open(io.BytesIO(content)) as decoded:
        is_opaque_rgb = decoded.mode in ("RGB", "L") and not decoded.has_transparency_data and not decoded.getexif()
        return is_opaque_rgb and decoded.size == image.size and decoded.convert("RGB").tobytes() == image.tobytes()
    return False


def _strip_jpeg_metadata(content: bytes) -> bytes:
    segments, start = [JPEG_START], len(JPEG_START)
    while start + 1 < len(content) and (marker := content[start + 1]) != START_OF_SCAN:
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if marker not in JPEG_METADATA:
            segments.append(content[start:end])
        start = end
    # Phones put previews and videos after the end marker.
    return b"".join([*segments, content[start:].partition(JPEG_END)[0], JPEG_END])


def _strip_png_metadata(content: bytes) -> bytes:
    if not content.startswith(PNG_START):
        return b""
    segments, start = [PNG_START], len(PNG_START)
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])  # a length, a type, the data and a checksum
        if content[start + 4 : start + 8] not in PNG_METADATA:
            segments.append(content[start:end])
        start = end
    return b"".join(segments)
