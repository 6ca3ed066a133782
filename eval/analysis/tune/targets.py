"""The training targets: the true count in the model's reply template, and the trie of replies that earn credit."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from more_itertools import longest_common_prefix
from torch import Tensor

from eval.analysis.common import Arrays, check_reply_has_no_thought, load_or_compute, run_jobs_by_item
from eval.analysis.tune.data import TuningExample
from eval.engine import GenerationRequest, Job, LocalEngine, StopCriteria, TokenTree
from eval.scoring.parser import contains_number, find_count_span
from eval.scoring.replies import parse_count
from vlm_count.errors import UserError

PREFLIGHT_IMAGE_COUNT = 16  # run first, so that an unsuitable model is rejected before all images are run
MAX_REPLY_TOKENS, MAX_PREFIX_TOKENS = 96, 32
MAX_CACHED_TRIES = 1024
END_TOKEN = -1  # represents any of the tokens that end a reply
MAX_COUNT_DISTANCE = 30  # from the true count; each ten more would add a token to every pass
# The expected error alone has almost no gradient while the model never comes near the true count.
CROSS_ENTROPY_WEIGHT = 0.1
_CLOSING_PUNCTUATION = re.compile(r"\W{0,8}")
_NEXT_WORD_OR_PUNCTUATION = re.compile(r"\s*(?:[^\W\d]+|[^\w\s]+)|\s?")


@dataclass(frozen=True)
class ReplyTemplate:
    """A reply with a slot for the first mention of its count. No other part of it contains a number."""

    before: str = "{"
    after: str = "}"
    ends_reply: bool = True  # otherwise the rest of the reply is not trained
    prefix_tokens: tuple[int, ...] = ()  # the model's tokenization of the start of `before`

    def __str__(self) -> str:
        return f"{self.before}N{self.after}{'' if self.ends_reply else '…'}"

    def tokenize_count(self, count: int, stop_criteria: StopCriteria) -> tuple[int, ...]:
        """Tokenize the reply that states `count`, with the tokenizer of `stop_criteria`."""
        remainder = self.before[len(stop_criteria.decode_tokens(list(self.prefix_tokens))) :]
        [tokens] = stop_criteria.tokenize_continuations(remainder, (f"{count}{self.after}",))
        return (*self.prefix_tokens, *tokens)

    def count_context_tokens(self, stop_criteria: StopCriteria) -> int:
        """Count the tokens of `stop_criteria` before the one that introduces the count, such as its bracket."""
        common_prefix = longest_common_prefix(self.tokenize_count(count, stop_criteria) for count in (1, 2))
        return max(0, len(list(common_prefix)) - 1)


@dataclass(frozen=True)
class ReplyForms:
    """The reply template that is trained for each question."""

    templates: Mapping[tuple[str, str], ReplyTemplate]  # by example id and question

    @cached_property
    def default_template(self) -> ReplyTemplate:
        """The most common template, which is used for a question whose reply had no usable one."""
        return next((template for template, _ in Counter(self.templates.values()).most_common(1)), ReplyTemplate())

    def get_template(self, example: TuningExample, question: str) -> ReplyTemplate:
        """Return the template for `question` on `example`."""
        return self.templates.get((example.id, question)) or self.default_template

    def describe_templates(self) -> str:
        """Return a sentence for the report."""
        template = str(self.default_template)
        if not self.templates:
            return f"No reply of the baseline model gave a usable form, so the form {template!r} is taught."
        return f"The count is taught in the model's own words, most often {template!r}."


def read_reply_forms(engine: LocalEngine, examples: Sequence[TuningExample], cache_directory: Path) -> ReplyForms:
    """Generate the baseline replies of `engine` to `examples`, cached in `cache_directory`, and extract the templates.

    Raises:
        UserError: If a reply contains a thought, or if most replies give their count late or after other numbers.
    """
    _extract_templates(engine, examples[:PREFLIGHT_IMAGE_COUNT], cache_directory)
    return _extract_templates(engine, examples, cache_directory)


def _extract_templates(engine: LocalEngine, examples: Sequence[TuningExample], cache_directory: Path) -> ReplyForms:
    def build_job(example: TuningExample) -> Job:
        requests = [GenerationRequest(example.id, question, max_tokens=MAX_REPLY_TOKENS) for question in example.counts]
        return Job(example.image(), requests)

    def generate_replies(missing: list[TuningExample]) -> Iterator[tuple[TuningExample, Arrays]]:
        for example, outputs in run_jobs_by_item(engine, missing, build_job):
            arrays = {f"tokens_{index}": np.array(output.tokens, dtype=int) for index, output in enumerate(outputs)}
            is_truncated = np.array([output.cut_off or output.stopped_early for output in outputs])
            yield example, arrays | {"truncated": is_truncated}

    templates, late_replies, stop_criteria = {}, [], engine.stop_criteria
    entries = load_or_compute(cache_directory, "reading replies", examples, generate_replies)
    for example, entry in zip(examples, entries, strict=True):
        for index, (question, true_count) in enumerate(example.counts.items()):
            tokens, is_truncated = entry[f"tokens_{index}"].tolist(), bool(entry["truncated"][index])
            reply = stop_criteria.decode_tokens(tokens)
            check_reply_has_no_thought(reply)
            template = extract_template(tokens, is_truncated, question, stop_criteria)
            if template is None:
                if len(tokens) >= MAX_REPLY_TOKENS:
                    late_replies.append(reply)
            elif len(template.prefix_tokens) > MAX_PREFIX_TOKENS or contains_number(template.before):
                late_replies.append(reply)
            elif _is_grammatical(template, reply, question, true_count):
                templates[example.id, question] = template
    question_count = sum(len(example.counts) for example in examples)
    if 2 * len(late_replies) > question_count:
        raise UserError(
            f"Tuning needs the count to be the first number of a reply, within {MAX_PREFIX_TOKENS} tokens of its "
            f"start. It is not in {len(late_replies)} of {question_count} replies, such as {late_replies[0][:120]!r}. "
            'Request a direct answer, as with --instruction "Answer with one number."'
        )
    return ReplyForms(templates)


def extract_template(
    tokens: list[int], is_truncated: bool, question: str, stop_criteria: StopCriteria
) -> ReplyTemplate | None:
    """Return the template of a reply, or None if it states no count.

    Of the text after the count, only closing punctuation or the next word is kept, which shows that the number ends.

    Args:
        tokens: The reply's tokens.
        is_truncated: Whether the reply was stopped before its end.
        question: The question that it answers.
        stop_criteria: Decodes the tokens.
    """
    reply = stop_criteria.decode_tokens(tokens)
    if (span := find_count_span(reply, question)) is None:
        return None
    before, after = reply[: span[0]], reply[span[1] :]
    prefix_tokens = stop_criteria.create_branch_point(tokens, span[0], ()).reply_start
    if not is_truncated and _CLOSING_PUNCTUATION.fullmatch(after):
        return ReplyTemplate(before, after, True, prefix_tokens)
    next_word = _NEXT_WORD_OR_PUNCTUATION.match(after)
    return ReplyTemplate(before, next_word[0], False, prefix_tokens) if next_word and next_word[0] else None


def _is_grammatical(template: ReplyTemplate, reply: str, question: str, true_count: int) -> bool:
    """Check that `template` fits `true_count`: "There is 1 circle" and "no circles" do not fit another number."""
    has_words = any(character.isalpha() for character in template.before + template.after)
    if not has_words or (parse_count(reply, question) or 0) > 1:
        return True
    return reply.startswith(f"{template.before}{true_count}{template.after}")


@dataclass(frozen=True)
class TargetTrie:
    """The replies that earn credit for one true count, which the first of them states. A step is one reply token."""

    tree: TokenTree  # the input tokens, whose logits give the steps' probabilities
    nodes: Tensor  # [steps]
    tokens: Tensor  # [steps]
    membership: Tensor  # [replies, steps]
    credit: Tensor  # [replies]: 1 − relative error
    context_length: int  # the leading steps, common to all replies, on which credit is conditioned

    @classmethod
    def from_count(cls, true_count: int, template: ReplyTemplate, stop_criteria: StopCriteria) -> Self:
        """Build the trie of `template` for the counts near `true_count`, with the tokenizer of `stop_criteria`."""
        radius = min(true_count - 1, MAX_COUNT_DISTANCE)  # beyond true_count − 1, the capped error is 1
        wrong_counts = [count for count in range(true_count - radius, true_count + radius + 1) if count != true_count]
        ending = (END_TOKEN,) if template.ends_reply else ()
        max_digits = max(2, len(str(true_count + radius)))
        replies = [(*template.tokenize_count(true_count, stop_criteria), *ending)]
        for count in wrong_counts:
            # Only a count that another digit could extend is followed past its last digit, which saves most tokens.
            can_be_extended = len(str(count)) < max_digits
            length = len(replace(template, after="").tokenize_count(count, stop_criteria)) + can_be_extended
            replies.append((*template.tokenize_count(count, stop_criteria), *ending)[:length])
        tree = TokenTree.from_continuations(tuple(reply[:-1] for reply in replies))
        steps = [
            (reply_index, tree.paths.index(reply[:position]), token)
            for reply_index, reply in enumerate(replies)
            for position, token in enumerate(reply)
        ]
        reply_indices, nodes, tokens = torch.tensor(steps).T
        credit = torch.tensor([1.0, *(1 - abs(count - true_count) / true_count for count in wrong_counts)])
        membership = torch.nn.functional.one_hot(reply_indices).T.float()
        return cls(tree, nodes, tokens, membership, credit, template.count_context_tokens(stop_criteria))

    def compute_log_probs(self, logits: Tensor, end_tokens: list[int]) -> Tensor:
        """Return each reply's log-probability from `logits` of shape [nodes, vocabulary] and the `end_tokens`."""
        return self.membership.to(logits) @ self._compute_step_log_probs(logits, end_tokens)

    def compute_loss(self, logits: Tensor, end_tokens: list[int]) -> Tensor:
        """Return the expected capped relative error plus a cross-entropy term, from `logits` and the `end_tokens`.

        The reply's opening words enter only the cross-entropy, because a different phrasing is not a counting error.
        """
        step_log_probs = self._compute_step_log_probs(logits, end_tokens)
        log_probs = self.membership.to(logits) @ step_log_probs
        conditional_probs = (log_probs - step_log_probs[: self.context_length].sum()).exp()
        return 1 - conditional_probs @ self.credit.to(logits) - CROSS_ENTROPY_WEIGHT * log_probs[0]

    def _compute_step_log_probs(self, logits: Tensor, end_tokens: list[int]) -> Tensor:
        log_probs = logits.log_softmax(dim=-1)
        end_log_probs = log_probs[:, end_tokens].logsumexp(dim=-1, keepdim=True)
        # END_TOKEN is −1, so it selects the appended column.
        return torch.cat([log_probs, end_log_probs], dim=1)[self.nodes, self.tokens]


class TargetBuilder:
    """Builds target tries in the templates of `forms`, with the tokenizer of `stop_criteria`."""

    def __init__(self, forms: ReplyForms, stop_criteria: StopCriteria) -> None:
        self._forms = forms
        self._build_trie = lru_cache(MAX_CACHED_TRIES)(partial(TargetTrie.from_count, stop_criteria=stop_criteria))

    def get_tries(self, example: TuningExample) -> dict[str, TargetTrie]:
        """Return the target trie of each question of `example`."""
        return {
            question: self._build_trie(count, self._forms.get_template(example, question))
            for question, count in example.counts.items()
        }
