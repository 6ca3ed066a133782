"""The chat messages that local models and servers both receive. This module imports no torch."""

from typing import Any

# Neither text may suggest a number. A server receives the question as a new turn; the cue is appended to a local reply.
FOLLOW_UP_QUESTION = "So what is the count? Reply with only that number, in digits, within curly brackets."
FOLLOW_UP_CUE = "\nSo the count, in digits, is {"


def build_messages(image_part: dict[str, object] | None, question: str, system_prompt: str | None) -> list[Any]:
    """Return the optional `system_prompt`, then a user message with `image_part` and `question`.

    The image precedes the question, so that all questions about one image have a common prefix.
    """
    system = [] if system_prompt is None else [{"role": "system", "content": [{"type": "text", "text": system_prompt}]}]
    text = {"type": "text", "text": question}
    return [*system, {"role": "user", "content": [image_part, text] if image_part else [text]}]
