"""Values that are recorded or edited at each hook point equal those of torch hooks on the reference model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from benchmarks.reference import use_eager_attention
from eval import Recorder, acts_on, find_runs, rescore_run, reweighted, reweighting
from eval.compat import eager_mask
from eval.engine.types import Job, LogprobRequest
from eval.interventions.intervention import Intervention
from eval.interventions.spec import check_compatibility
from eval.runs.checkpoint import CheckpointWriter
from eval.runs.schema import RunHeader
from tests.helpers.engine import (
    QUESTIONS,
    append_reply_tokens,
    build_reference_inputs,
    compute_reference_states,
    create_jobs,
    create_test_engine,
    get_token_roles,
    open_image,
    run_engine,
)
from tests.helpers.formulas import create_corner_mask
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import WITH_IMAGE_KEYS, create_tiny_model
from vlm_count.errors import UserError

TOLERANCES = {"atol": 3e-4, "rtol": 3e-4}
CACHE_MODE_CASES = [("qwen2_5_vl", "prefix"), ("qwen3_vl", "prefix"), ("qwen3_5", "prefix"), ("gemma3", "nothing")]


def create_mixed_jobs(interventions=(None,)):
    jobs = create_jobs([(170, 90), (170, 90), (60, 150)], QUESTIONS[:2], interventions, create_corner_mask)
    jobs[1].requests.reverse()  # so that `generate` pads too
    return jobs


RECORDERS = [
    Recorder("features", "image_features", "image"),
    Recorder("prompt", "layer_input", "prompt"),
    Recorder("image", "layer_input", "image", mean=True),
    Recorder("question", "layer_input", "question", lambda tokens, states: states.norm(dim=-1), True, [1, 4]),
    Recorder("last", "layer_input", "last"),
    Recorder("heads", "head_output", "last", layers=[3]),
    Recorder("logits", "logits", "reply"),
]


@pytest.mark.parametrize(("family", "share"), [*assign_family_tiers(WITH_IMAGE_KEYS, "prefix"), ("gemma3", "nothing")])
def test_recorded_states_equal_forward_hooks(family, share):
    model, processor = create_tiny_model(family)
    jobs = create_mixed_jobs()
    results = run_engine(create_test_engine(model, processor, RECORDERS, share=share, max_new_tokens=3), jobs)
    for job in jobs[1:]:
        for request in job.requests:
            result, inputs = (
                results[request][0],
                build_reference_inputs(processor, open_image(job.image), request.question),
            )
            is_image, is_question = get_token_roles(model, processor, inputs, request.question)
            last, steps = len(is_image) - 1, len(result.log_probs)
            states, logits, heads = compute_reference_states(
                model, append_reply_tokens(model, inputs, result.tokens[: steps - 1])
            )
            prompt = states[: last + 1]
            expected = {
                "features": prompt[is_image, :1],
                "prompt": prompt,
                "image": prompt[is_image].mean(axis=0),
                "question": np.linalg.norm(prompt[is_question][:, [1, 4]], axis=-1).mean(axis=0),
                "last": prompt[last],
                "logits": logits[last:, None],
            }
            if family not in ("qwen3_5", "qwen4"):  # whose output is gated before it is projected
                expected["heads"] = heads[3][last].numpy().reshape(result.arrays["heads"].shape)
            for name, array in expected.items():
                np.testing.assert_allclose(result.arrays[name], array, atol=2e-4 * np.abs(array).max(), err_msg=name)


@acts_on("layer_input")
def damp_states(layer, tokens, states, strength=0.5):
    return states * torch.where(tokens.is_image | tokens.is_reply, strength, 1.0)[:, None]


@acts_on("image_features")
def negate_features(layer, tokens, features):
    return -features


@acts_on("head_output")
def zero_outputs(layer, tokens, outputs):
    return torch.zeros_like(outputs)


@acts_on("attention_scores")
def boost_scores(layer, tokens, scores, alpha=0.5):
    return scores + alpha * scores.abs() * tokens.is_image


@acts_on("attention_weights")
def halve_weights(layer, tokens, weights):
    return torch.where(tokens.is_image, weights / 2, weights)


@acts_on("logits")
def negate_logits(layer, tokens, logits):
    return -logits


def create_state_hook(index, factors):
    def install_hook(model, is_image, is_reply, last):
        hook = model.get_decoder().layers[index].register_forward_pre_hook
        return hook(lambda _, args: (args[0] * factors(is_image, is_reply)[:, None], *args[1:]))

    return install_hook


def create_weight_hook(change):
    def install_hook(model, is_image, is_reply, last):
        return use_eager_attention(
            model, lambda layer, weights: change(weights, is_image, last) if layer == 3 else weights
        )

    return install_hook


def zero_head(weights, is_image, last):
    weights[:, 1] = 0
    return weights


def halve_reply_weights(weights, is_image, last):
    weights[:, 2:, last:, is_image] /= 2
    return weights


def scale_two_heads(weights, is_image, last):
    weights[:, 0, :, is_image] *= 3
    weights[:, 1:3, :, is_image] *= 0.5
    return weights / weights.sum(dim=-1, keepdim=True)


EDITS = {
    "layer_input": (
        reweighting(damp_states, layers=2),
        create_state_hook(2, lambda image, reply: torch.where(image | reply, 0.5, 1)),
    ),
    "image_features": (
        reweighting(negate_features),
        create_state_hook(0, lambda image, reply: torch.where(image, -1, 1)),
    ),
    "head_output": (reweighting(zero_outputs, layers=3, heads=1), create_weight_hook(zero_head)),
    "attention_weights": (
        reweighting(halve_weights, layers=3, heads="2-3", queries="reply"),
        create_weight_hook(halve_reply_weights),
    ),
    "two biases": (
        reweighting("amplify:factor=3,layers=3,heads=0+suppress:layers=3,heads=1-2"),
        create_weight_hook(scale_two_heads),
    ),
    "logits": (
        reweighting(negate_logits),
        lambda model, *_: model.lm_head.register_forward_hook(lambda _, __, logits: -logits),
    ),
}


@pytest.mark.parametrize(("family", "share"), CACHE_MODE_CASES)
@pytest.mark.slow
def test_batched_edits_equal_forward_hooks(family, share, monkeypatch):
    monkeypatch.setattr("eval.engine.prefill.MIN_SHARED_PASS_FRACTION", 0)
    monkeypatch.setattr("eval.hooks.bias.MAX_MASK_ELEMENTS", 2000)
    model, processor = create_tiny_model(family)
    hooks = dict(EDITS.values())
    jobs = create_mixed_jobs([None, *hooks])
    results = run_engine(create_test_engine(model, processor, share=share, max_new_tokens=3), jobs)
    for request in (request for request in jobs[1].requests if request.intervention):
        logits, inputs = (
            results[request][1],
            build_reference_inputs(processor, open_image(jobs[1].image), request.question),
        )
        last, inputs = (
            inputs["input_ids"].shape[1] - 1,
            append_reply_tokens(model, inputs, logits.argmax(dim=-1)[:-1].tolist()),
        )
        ids = inputs["input_ids"][0]
        is_reply = torch.arange(len(ids)) > last
        with (
            torch.no_grad(),
            hooks[request.intervention](model, (ids == model.config.image_token_id) & ~is_reply, is_reply, last),
        ):
            expected = model(**inputs, use_cache=False).logits[0, last:]
        torch.testing.assert_close(
            logits, expected, **TOLERANCES, msg=lambda text, r=request: f"{r.intervention}: {text}"
        )
    first_logits = {tuple(results[request][1][0].round(decimals=2).tolist()) for request in jobs[0].requests[::2]}
    assert len(first_logits) == 1 + len(hooks)


def test_score_edit_equals_formula():
    model, processor = create_tiny_model("qwen2_5_vl")
    [job] = create_jobs(
        [(170, 90)], QUESTIONS[:2], [intervention := reweighting(boost_scores, queries="reply", layers="1-3")]
    )
    inputs = build_reference_inputs(processor, open_image(job.image), QUESTIONS[0])
    is_image = inputs["input_ids"][0] == model.config.image_token_id
    engine_logits = run_engine(create_test_engine(model, processor), [job])[job.requests[0]][1][0]
    with reweighted(model, intervention):
        direct_logits = model(**inputs).logits[0, -1]

    def compute_explicit_attention(module, query, key, value, mask, scaling, **_):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        scores = query @ key.transpose(2, 3) * scaling
        if module.layer_idx > 0:
            scores[:, :, -1, is_image] += 0.5 * scores[:, :, -1, is_image].abs()
        return ((scores + mask).softmax(dim=-1) @ value).transpose(1, 2), None

    AttentionInterface.register("explicit", compute_explicit_attention)
    AttentionMaskInterface.register("explicit", eager_mask)
    baseline_logits = model(**inputs).logits[0, -1]
    model.set_attn_implementation({"text_config": "explicit"})
    expected = model(**inputs).logits[0, -1]
    torch.testing.assert_close([engine_logits, direct_logits], [expected, expected], **TOLERANCES)
    assert not torch.allclose(baseline_logits, expected, atol=1e-2)


def test_recorded_weights_include_edit():
    def sum_image_weights(tokens, weights):
        return (weights * tokens.is_image).sum(dim=-1)

    recorders = [
        Recorder("weights", "attention_weights", "last", sum_image_weights),
        Recorder(
            "scores",
            "attention_scores",
            "last",
            lambda tokens, scores: sum_image_weights(tokens, scores.softmax(dim=-1)),
        ),
    ]
    [job] = create_jobs([(170, 90)], QUESTIONS[:1], [reweighting(halve_weights, layers=3, heads=0)])
    [result] = create_test_engine(*create_tiny_model("qwen2_5_vl"), recorders).run_jobs([job])
    expected = result.arrays["scores"].copy()
    expected[3, 0] /= 2
    np.testing.assert_allclose(result.arrays["weights"], expected, atol=1e-6)


@pytest.mark.parametrize(("family", "share"), [*CACHE_MODE_CASES, ("paligemma", "image")])
def test_log_probs_equal_teacher_forcing(family, share):
    model, processor = create_tiny_model(family)
    continuations = ["12", "{7} circles and more than five tokens", [40]]
    [job] = create_jobs([(170, 90)], QUESTIONS[:1])
    job = replace(job, requests=[*job.requests, LogprobRequest("scored", QUESTIONS[1], continuations=continuations)])
    results = {result.request: result for result in create_test_engine(model, processor, share=share).run_jobs([job])}

    def compute_forced_log_probs(question, tokens):
        inputs = append_reply_tokens(model, build_reference_inputs(processor, open_image(job.image), question), tokens)
        return model(**inputs).logits[0, -len(tokens) - 1 : -1].log_softmax(dim=-1)[range(len(tokens)), tokens]

    reply, scored = map(results.get, job.requests)
    tokens = [processor.tokenizer.encode(text, add_special_tokens=False) for text in continuations[:2]] + [[40]]
    assert scored.log_probs == pytest.approx(
        [compute_forced_log_probs(QUESTIONS[1], token_ids).sum().item() for token_ids in tokens], abs=2e-3
    )
    assert reply.log_probs[: len(reply.tokens)] == pytest.approx(
        compute_forced_log_probs(QUESTIONS[0], reply.tokens).tolist(), abs=1e-3
    )


def test_empty_logprob_request_is_rejected():
    [job] = create_jobs([(56, 56)])
    with pytest.raises(UserError, match="no continuation"):
        list(create_test_engine(*create_tiny_model("llava")).run_jobs([Job(job.image, [LogprobRequest("0", "?")])]))


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        (reweighting(damp_states, heads=1), "no heads"),
        (reweighting(negate_logits, layers=1), "no layers"),
        (reweighting(negate_features, queries="text"), "hold no image token"),
        (
            Intervention((*reweighting(boost_scores).steps, *reweighting("amplify:layers=2").steps)),
            "two operations on layer 2",
        ),
    ],
)
def test_incompatible_edit_is_rejected(intervention, message):
    with pytest.raises(UserError, match=message):
        check_compatibility(intervention, create_tiny_model("llava")[0].config)


@pytest.mark.slow
def test_mask_use_must_be_declared(evaluate):
    def mask_objects(layer, tokens, states):
        return states * tokens.on_object[:, None]

    with pytest.raises(UserError, match="uses_mask=True"):
        evaluate(reweight=acts_on("image_features")(mask_objects), limit=1, record_attention=True)
    _, flagged, control = evaluate(
        reweight=acts_on("image_features", uses_mask=True)(mask_objects), limit=1, controls=True
    )
    assert (flagged.run.uses_ground_truth, flagged.run.steps[0].site, control.run.control_name) == (
        True,
        "image_features",
        "turned",
    )


CUSTOM_RECORDERS = [Recorder("state", "layer_input", "last"), Recorder("at_count", "layer_input", "answer", layers=[4])]


@pytest.mark.slow
def test_recorded_arrays_survive_interruption(evaluate, tmp_path, monkeypatch):
    [fresh], add, written = (
        evaluate(record=CUSTOM_RECORDERS, limit=10, output_dir=tmp_path / "fresh"),
        CheckpointWriter.append_entry,
        [],
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            CheckpointWriter, "append_entry", lambda *entry: written.append(add(*entry)) if len(written) < 20 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            evaluate(record=CUSTOM_RECORDERS, limit=10)
    [checkpoint_file] = (tmp_path / "results").rglob("*.jsonl")
    assert max(map(len, checkpoint_file.read_text().splitlines())) < 500
    stream = checkpoint_file.with_suffix(".arrays")
    stream.write_bytes(stream.read_bytes()[:-10])
    [resumed] = evaluate(record=CUSTOM_RECORDERS, limit=10)
    rows = resumed.predictions
    assert {path.name for path in resumed.folder.glob("[!.]*")} == {"run.json", "predictions.parquet", "arrays.npz"}
    assert list(resumed.arrays("state")) == list(rows["id"])
    assert list(resumed.arrays("at_count")) == list(rows["id"][rows["read_from"].isin(["text", "brackets"])]) != []
    for name in ("state", "at_count"):
        np.testing.assert_allclose(list(resumed.arrays(name).values()), list(fresh.arrays(name).values()), **TOLERANCES)
    assert rescore_run(resumed, lambda reply: 987654).arrays("at_count") == {}


@pytest.mark.parametrize(
    "text", ["focus", "amplify:factor=1e+10..3,layers=0,2-3,queries=text+balance:layers=odd,heads=1,control=question"]
)
def test_released_run_parses_intervention_text(text):
    intervention = reweighting(text)
    [released, *_] = find_runs(Path(__file__).parents[1] / "stored")
    stored = json.loads((released.folder / "run.json").read_text()) | {"reweight": str(intervention)}
    assert RunHeader.model_validate(stored).steps == [step.spec for step in intervention.steps]
