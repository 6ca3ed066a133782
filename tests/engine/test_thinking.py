"""Scripted replies with thoughts go through the engine, and their stored text is parsed with no tokenizer."""

import pytest

from eval.engine import local, stop_criteria
from eval.scoring.parser import find_count_tokens
from eval.scoring.replies import parse_count
from tests.helpers.engine import QUESTIONS, create_jobs, create_test_engine
from tests.helpers.tiny_models import create_tiny_model

CHANNEL = ["<|channel>", "<channel|>"]


def build_response_template(**thought):
    return {"start_anchor": "assistant\n", "fields": {"reasoning_content": thought, "content": {}}}


@pytest.fixture
def generate_scripted(monkeypatch):
    def generate_reply(text, special, response_template=None, named=None, prompt_ends_with="", in_template=""):
        model, processor = create_tiny_model("qwen2_5_vl")
        tokenizer = processor.tokenizer
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.response_template, tokenizer.chat_template = response_template, in_template
        tokenizer._set_model_specific_special_tokens(named or {})
        processor.chat_template += prompt_ends_with
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        engine = create_test_engine(model, processor, max_new_tokens=None)
        script = iter([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id])
        monkeypatch.setattr(local.EngineContext, "select_tokens", lambda self, requests, logits: [next(script)])
        [reply] = engine.run_jobs(create_jobs([(56, 56)], QUESTIONS[:1]))
        return reply

    return generate_reply


DELIMITER_CASES = {
    "channel": ("<|channel>thought\n", "<channel|>", CHANNEL, {}),
    "channel, declared": (
        "<|channel>thought\n",
        "<channel|>",
        CHANNEL,
        {"response_template": build_response_template(open="<|channel>thought\n", close="<channel|>")},
    ),
    "strings": (
        "<a>",
        "<b>",
        ["<a>", "<b>"],
        {"response_template": build_response_template(open="<a>", close=["<c>", "<b>"])},
    ),
    "patterns over several tokens": (
        "<a>notes",
        "<a>the final part<b>",
        ["<a>", "<b>"],
        {"response_template": build_response_template(open_pattern="<a>notes?", close_pattern=r"<a>the \w+ part<b>")},
    ),
    "named tokens": ("<a>", "<b>", ["<a>", "<b>"], {"named": {"think_start_token": "<a>", "think_end_token": "<b>"}}),
    "named channel": ("<a>", "<b>", ["<a>", "<b>"], {"named": {"soc_token": "<a>", "eoc_token": "<b>"}}),
    "added tokens": ("<|START_THINKING|>", "<|END_THINKING|>", ["<|START_THINKING|>", "<|END_THINKING|>"], {}),
    "chat template": ("<reason>", "</reason>", [], {"in_template": "<reason>{{ thought }}</reason>"}),
}


@pytest.mark.parametrize("case", DELIMITER_CASES)
def test_thought_is_separated_from_answer(generate_scripted, monkeypatch, case):
    open_tag, close_tag, special, tokenizer_options = DELIMITER_CASES[case]
    monkeypatch.setattr(stop_criteria, "DEFAULT_MAX_NEW_TOKENS", 12)
    reply = generate_scripted(f"{open_tag}The answer is 4, or maybe 5{close_tag}5", special, **tokenizer_options)
    assert (parse_count(reply.text), reply.cut_off) == (5, False)
    assert find_count_tokens(reply.text, reply.token_ends) == range(len(reply.tokens) - 1, len(reply.tokens))
    assert list(reply.token_ends) == sorted(reply.token_ends)


@pytest.mark.parametrize("case", DELIMITER_CASES)
def test_unclosed_thought_gives_no_count(generate_scripted, case):
    open_tag, _, special, tokenizer_options = DELIMITER_CASES[case]
    reply = generate_scripted(f"{open_tag}The answer is 4", special, **tokenizer_options)
    assert parse_count(reply.text) is None


@pytest.mark.parametrize(("prompt_ends_with", "cut_off"), [("<a>", False), ("<a><b>", True), ("", True)])
def test_prompt_opens_thought_with_declared_delimiters(generate_scripted, monkeypatch, prompt_ends_with, cut_off):
    monkeypatch.setattr(stop_criteria, "DEFAULT_MAX_NEW_TOKENS", 3)
    tokenizer_options = build_response_template(open="<a>", close="<b>")
    reply = generate_scripted("1 2 3 4<b>5", ["<a>", "<b>"], tokenizer_options, prompt_ends_with=prompt_ends_with)
    assert reply.cut_off == cut_off


def test_unclosed_prompt_thought_gives_no_count(generate_scripted):
    reply = generate_scripted(
        "The answer is 4", ["<a>", "<b>"], build_response_template(open="<a>", close="<b>"), prompt_ends_with="<a>"
    )
    assert (parse_count(reply.text), reply.cut_off) == (None, False)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("5<x>5", 5),
        ("4<x>5", None),
        ("1<x>,000", None),
        ("<x><x>15<x>", 15),
        ("<|think|>15", 15),
        ("3 or 4 <|begin_of_box|>4<|end_of_box|>", 4),
        ("3 or 4 <answer>4</answer>", 4),
        ("<|box_start|>(1,2),(3,4)<|box_end|><|box_start|>(5,6),(7,8)<|box_end|>", 2),
    ],
)
def test_hidden_tokens_never_merge_numbers(generate_scripted, monkeypatch, text, count):
    monkeypatch.setattr(stop_criteria, "DEFAULT_MAX_NEW_TOKENS", 64)
    markup_tokens = ["<|begin_of_box|>", "<|end_of_box|>", "<answer>", "</answer>", "<|box_start|>", "<|box_end|>"]
    reply = generate_scripted(text, ["<x>", "<|think|>", *markup_tokens])
    assert (parse_count(reply.text), reply.cut_off) == (count, False)
    assert "<x>" not in reply.text
