"""The local engine: caching, scheduling, failures and token budgets."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

from eval import Recorder, reweighting
from eval.config import Settings
from eval.engine import EngineFactory, inputs, local, stop_criteria
from eval.engine.memory import compute_batch_limits
from eval.engine.types import GenerationRequest, Job
from tests.helpers.engine import (
    QUESTIONS,
    SIZES,
    assert_equals_reference,
    assert_same_output,
    create_image,
    create_jobs,
    create_test_engine,
    encode_image,
    generate_reference,
    open_image,
    run_engine,
)
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.errors import UserError


@pytest.fixture
def qwen():
    return create_tiny_model("qwen2_5_vl")


def force_next_tokens(model, select_token):
    """Make `model` predict `select_token(previous token)`."""
    input_ids = []
    model.register_forward_pre_hook(lambda _, args, kwargs: input_ids.append(kwargs["input_ids"]), with_kwargs=True)

    def replace_logits(_, args, output):
        tokens = input_ids[-1][:, -output.shape[1] :].clone().apply_(select_token)
        return torch.nn.functional.one_hot(tokens, output.shape[-1]).float()

    model.lm_head.register_forward_hook(replace_logits)


def test_image_is_prefilled_once(qwen, monkeypatch):
    model, processor = qwen
    engine, counts = create_test_engine(model, processor), {"preprocessed": 0, "encoded": 0, "image tokens": 0}
    preprocess = type(processor.image_processor).preprocess

    def add_count(name, amount):
        counts[name] += int(amount)

    monkeypatch.setattr(
        type(processor.image_processor),
        "preprocess",
        lambda *a, **k: add_count("preprocessed", 1) or preprocess(*a, **k),
    )
    model.model.visual.register_forward_pre_hook(
        lambda _, a, k: add_count("encoded", len(k["grid_thw"])), with_kwargs=True
    )
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: add_count("image tokens", (args[0] == model.config.image_token_id).sum())
    )
    run_engine(engine, create_jobs([(112, 112)] * 3))
    assert counts == {"preprocessed": 3, "encoded": 3, "image tokens": 3 * 16}


@pytest.mark.parametrize("share", ["prefix", "image", "nothing"])
def test_checkpoint_sampling_options_are_ignored(qwen, share):
    model, processor = qwen
    [job] = create_jobs([(112, 112)])
    expected = [
        generate_reference(model, processor, open_image(job.image), request.question, 12) for request in job.requests
    ]
    suppressed_tokens = [int(logits[0].argmax()) for _, logits in expected]
    model.generation_config.update(
        do_sample=True, temperature=3.0, repetition_penalty=9.0, suppress_tokens=suppressed_tokens
    )
    engine = create_test_engine(model, processor, share=share, max_new_tokens=12)
    outputs = run_engine(engine, [job])
    for request, reference in zip(job.requests, expected, strict=True):
        assert_same_output(outputs[request], reference)
    assert engine.cache_mode == share
    assert model.generation_config.repetition_penalty == 9.0


def test_question_first_template_equals_reference(qwen):
    model, processor = qwen
    processor.chat_template = processor.chat_template.replace("in message.content %", "in message.content|reverse %")
    assert_equals_reference(create_test_engine(model, processor), model, processor, create_jobs())


def test_duplicate_and_nested_questions_equal_reference(qwen):
    model, processor = qwen
    job = Job(
        encode_image(create_image((112, 84))),
        [GenerationRequest(str(n), text) for n, text in enumerate(["Count", "Count", "Count the", ""])],
    )
    assert_equals_reference(create_test_engine(model, processor), model, processor, [job])


@pytest.mark.parametrize("share", ["prefix", "nothing"])
@pytest.mark.slow
def test_out_of_memory_halves_batch(qwen, share, capsys):
    model, processor = qwen
    engine, calls = create_test_engine(model, processor, batch_size=12, share=share), []

    def raise_if_too_large(_, args, output):
        calls.append(output.shape[0] * output.shape[1])
        if len(calls) > 7 and calls[-1] > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.lm_head.register_forward_hook(raise_if_too_large)
    assert_equals_reference(engine, model, processor, create_jobs([(112, 112)] * 12))
    assert "going on with 3 questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [(torch.OutOfMemoryError(), UserError, "single question"), (RuntimeError("a bug"), RuntimeError, "a bug")],
)
def test_failure_raises_without_output(qwen, fault, raised, message):
    model, processor = qwen
    engine = create_test_engine(model, processor, batch_size=4)

    def raise_fault(*_):
        raise fault

    model.lm_head.register_forward_hook(raise_fault)
    with pytest.raises(raised, match=message):
        next(engine.run_jobs(create_jobs()))
    assert model.config.text_config._attn_implementation == "sdpa"


def test_non_finite_logits_stop_run(qwen):
    model, processor = qwen
    engine = create_test_engine(model, processor)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        list(engine.run_jobs(create_jobs()))


def test_batch_size_follows_free_memory(qwen, monkeypatch):
    sizes = []
    for free in (1e5, 1e7, 2e7, 1e12):
        monkeypatch.setattr("eval.engine.memory._get_free_bytes", lambda _, free=free: free)
        sizes.append(compute_batch_limits(qwen[0], 500, None).requests)
    assert sizes == [1, 7, 15, 160]


@pytest.mark.slow
def test_memory_is_bounded_over_images(qwen, monkeypatch):
    engine, alive, alive_counts = create_test_engine(*qwen, batch_size=12, max_new_tokens=2), weakref.WeakSet(), []
    prepare = inputs.prepare_job

    def prepare_and_track(*args):
        image = prepare(*args)
        alive.update([image, *image.requests])
        alive_counts.append(len(alive))
        return image

    monkeypatch.setattr(inputs, "prepare_job", prepare_and_track)
    gc.disable()  # a cycle would keep device memory until the collector happens to run
    try:
        assert len(list(engine.run_jobs(create_jobs([(56, 56)] * 100)))) == 300
    finally:
        gc.enable()
    assert max(alive_counts) <= max(alive_counts[:20]) < 60


@pytest.mark.slow
def test_long_reply_blocks_no_others(qwen):
    model, processor = qwen
    engine, steps = create_test_engine(model, processor, batch_size=6, max_new_tokens=200), []
    jobs = create_jobs([(56, 56)] * 20)
    slow, select_token = jobs[0].requests[0], local.EngineContext.select_tokens

    def end_all_but_slow(self, requests, logits):
        steps.append(len(requests))
        return [
            token if request is slow else 2
            for request, token in zip(requests, select_token(self, requests, logits), strict=True)
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local.EngineContext, "select_tokens", end_all_but_slow)
        engine.stop_criteria.end_ids = {2}
        model.lm_head.weight.data[2] = 0
        replies = list(engine.run_jobs(jobs))
    assert (replies[-1].request, replies[-1].cut_off) == (slow, True)
    assert sum(steps) == 200 + 59


@pytest.mark.parametrize("share", ["prefix", "nothing"])
@pytest.mark.parametrize(
    ("opened_by", "length", "options"),
    [
        ("nobody", 4, {}),
        ("the template", 9, {"template_args": {"enable_thinking": True}}),
        ("the model", 9, {}),
        ("the model", 6, {"max_new_tokens": 6}),
    ],
)
def test_thinking_reply_gets_larger_budget(qwen, monkeypatch, share, opened_by, length, options):
    model, processor = qwen
    monkeypatch.setattr(stop_criteria, "DEFAULT_MAX_NEW_TOKENS", 4)
    monkeypatch.setattr(stop_criteria, "DEFAULT_MAX_THINKING_TOKENS", 9)
    processor.tokenizer.add_tokens(["<think>"], special_tokens=True)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    think, word = processor.tokenizer.convert_tokens_to_ids(["<think>", "a"])
    engine = create_test_engine(model, processor, **{"share": share, "max_new_tokens": None} | options)
    force_next_tokens(model, lambda last: think if opened_by == "the model" and last not in (think, word) else word)
    [reply] = engine.run_jobs(create_jobs([(56, 56)], QUESTIONS[:1]))
    assert reply.cut_off
    assert reply.text == ("<think>" + "a" * (length - 1) if opened_by == "the model" else "a" * length)


def test_training_mode_is_suspended_and_restored(qwen):
    model, processor = qwen
    [job] = create_jobs([(112, 112)])
    expected = generate_reference(model, processor, open_image(job.image), job.requests[0].question)
    for layer in model.model.language_model.layers:
        layer.self_attn.attention_dropout = 0.5
    assert_same_output(run_engine(create_test_engine(model.train(), processor), [job])[job.requests[0]], expected)
    assert all(module.training for module in model.modules())


def test_bypassed_attention_interface_is_rejected(qwen, monkeypatch):
    model, processor = qwen
    monkeypatch.setattr(model, "set_attn_implementation", lambda _: None)
    engine = create_test_engine(model, processor)
    assert engine.cache_mode == "image"
    with pytest.raises(UserError, match="does not use transformers' attention interface"):
        list(engine.run_jobs(create_jobs(reweightings=[reweighting("amplify")])))


def test_batch_size_is_logged_once(qwen, capsys):
    model, processor = qwen
    engine, messages = create_test_engine(model, processor, batch_size=7), []
    list(engine.run_jobs(create_jobs(SIZES[:1], QUESTIONS[:1])))
    assert "Batch" not in capsys.readouterr().err, "neither the check nor the single question of `explain` has a batch"
    model.model.visual.register_forward_pre_hook(lambda *_: messages.append(capsys.readouterr().err))
    list(engine.run_jobs(create_jobs(questions=QUESTIONS[:1])))
    assert messages[0] == "".join(messages) + capsys.readouterr().err == "Batch size: up to 7 questions at a time.\n"


@pytest.mark.parametrize("share", ["prefix", "image", "nothing"])
def test_cudnn_attention_is_disabled_temporarily(qwen, monkeypatch, share):
    model, processor = qwen
    allowed, fused = set(), torch.nn.functional.scaled_dot_product_attention
    enabled = torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: allowed.add(enabled()) or fused(*a, **k)
    )
    assert all(enabled() for _ in create_test_engine(model, processor, share=share).run_jobs(create_jobs()))
    assert allowed == {False}


def test_recorders_apply_to_one_call(qwen):
    engine = create_test_engine(*qwen, [Recorder("default", "logits", "last")], max_new_tokens=1)
    jobs = create_jobs([(56, 56)], QUESTIONS[:1])
    recorder_options = [[Recorder("states", "layer_input", "last")], [], None]
    outputs = [output for recorders in recorder_options for output in engine.run_jobs(jobs, recorders=recorders)]
    assert [list(output.arrays) for output in outputs] == [["states"], [], ["default"]]


def test_factory_limits_cache_mode(qwen):
    factory = EngineFactory(Settings(model="tiny", share="image"), qwen)
    assert factory.cache_modes == ["image", "nothing"]
    assert factory.create_engine().cache_mode == "image"
    assert factory.create_engine(max_cache_mode="nothing").cache_mode == "nothing"


@pytest.mark.acceptance
def test_import_changes_no_global_state():
    script = """
import os, sys
from eval.engine import Job
assert "torch" not in sys.modules
from eval.engine import EngineFactory
from transformers import AttentionInterface, AttentionMaskInterface
assert not [name for name in (*AttentionInterface(), *AttentionMaskInterface()) if "vlm_count" in name]
assert "THP_MEM_ALLOC_ENABLE" not in os.environ
"""
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
