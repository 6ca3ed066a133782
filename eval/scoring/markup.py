"""The tags that models put around their thinking, answers and points."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_THOUGHT_TAG = r"(?:think(?:ing)?|thoughts?|reasoning)"
THOUGHT_OPENS = re.compile(rf"<{_THOUGHT_TAG}>|<\|begin_of_thought\|>|◁think▷|\[THINK\]|<\|channel>", re.IGNORECASE)
THOUGHT_CLOSES = re.compile(rf"</{_THOUGHT_TAG}>|<\|end_of_thought\|>|◁/think▷|\[/THINK\]|<channel\|>", re.IGNORECASE)
ANSWER_TAGS = {
    "<answer>": "{",
    "</answer>": "}",
    "<|begin_of_box|>": "{",
    "<|end_of_box|>": "}",
    "\\{": "{",
    "\\}": "}",
}
POINTING_TAG = re.compile(r"</?(?:points?|box|ref)\b|<\|(?:box|object_ref|quad)_(?:start|end)\|>")

_THINKING_NAME = re.compile(r"think|thought|reason|analysis", re.IGNORECASE)
_TAG = re.compile(r"<[\w|/:]{1,40}>|\[[A-Z_/]{1,40}\]")
_CLOSING_TO_OPENING = [("/", ""), ("end", "start"), ("end", "begin"), ("END", "START"), ("END", "BEGIN")]


def is_markup(token: str) -> bool:
    """Return whether parsing depends on `token`, which must then stay in a decoded reply even if it is special."""
    return token in ANSWER_TAGS or any(tag.match(token) for tag in (THOUGHT_OPENS, THOUGHT_CLOSES, POINTING_TAG))


def strip_thinking(text: str) -> str:
    """Return `text` after its last thought. The opening tag may be absent, since some chat templates write it."""
    return THOUGHT_CLOSES.split(text)[-1]


def is_mid_thought(text: str) -> bool:
    """Return whether `text` ends inside an unclosed thought."""
    return THOUGHT_OPENS.search(strip_thinking(text)) is not None


@dataclass(frozen=True)
class ThinkingDelimiters:
    """The patterns that open and close one model's thoughts."""

    opens: list[re.Pattern[str]]
    closes: list[re.Pattern[str]]

    def with_standard_tags(self, text: str) -> str:
        """Return `text` with `<think>` and `</think>` around the delimiters.

        Nothing is removed, so the decoded text never gets shorter as tokens are appended.
        """
        for delimiter in self.opens:
            text = delimiter.sub(lambda match: _add_standard_tag(match[0], THOUGHT_OPENS, f"<think>{match[0]}"), text)
        for delimiter in self.closes:
            text = delimiter.sub(lambda match: _add_standard_tag(match[0], THOUGHT_CLOSES, f"{match[0]}</think>"), text)
        return text


def find_thinking_delimiters(tokenizer: Any) -> ThinkingDelimiters:
    """Find the delimiters in the response template of `tokenizer`, or else in its tokens and chat template."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    thoughts = [field for name, field in fields.items() if _THINKING_NAME.search(name)]
    if thoughts:
        with suppress(re.error):  # transformers allows patterns that `re` does not, and the tags may still tell
            return ThinkingDelimiters(_compile_delimiters(thoughts, "open"), _compile_delimiters(thoughts, "close"))
    pairs = sorted({*_iter_special_token_pairs(tokenizer), *_iter_tag_pairs(tokenizer)})
    return ThinkingDelimiters(
        _compile_literals([opens for opens, _ in pairs]), _compile_literals([closes for _, closes in pairs])
    )


def _add_standard_tag(delimiter: str, standard_pattern: re.Pattern[str], with_tag: str) -> str:
    return with_tag if delimiter and not standard_pattern.search(delimiter) else delimiter


def _compile_delimiters(fields: list[dict[str, Any]], side: str) -> list[re.Pattern[str]]:
    """Compile one `side` of each field. A response template gives it as a string, a list of strings or a pattern."""
    patterns = []
    for field in fields:
        literals = field.get(side, [])
        patterns += _compile_literals([literals] if isinstance(literals, str) else literals)
        if pattern := field.get(f"{side}_pattern"):
            patterns.append(re.compile(pattern, re.DOTALL))
    return patterns


def _compile_literals(literals: list[str]) -> list[re.Pattern[str]]:
    longest_first = sorted(literals, key=len, reverse=True)
    return [re.compile("|".join(map(re.escape, longest_first)))] if literals else []


def _iter_special_token_pairs(tokenizer: Any) -> Iterator[tuple[str, str]]:
    named = tokenizer.special_tokens_map
    if "soc_token" in named and "eoc_token" in named:  # the start and end of a channel
        yield named["soc_token"], named["eoc_token"]
    for opens, closes in _iter_delimiter_pairs(set(named)):
        yield named[opens], named[closes]


def _iter_tag_pairs(tokenizer: Any) -> Iterator[tuple[str, str]]:
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    return _iter_delimiter_pairs(added | set(_TAG.findall(str(tokenizer.chat_template))))


def _iter_delimiter_pairs(names: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of `names` that open and close a thought. An unpaired name, such as a switch, is skipped."""
    for closes in filter(_THINKING_NAME.search, names):
        for closing, opening in _CLOSING_TO_OPENING:
            if closing in closes and (opens := closes.replace(closing, opening)) in names:
                yield opens, closes
