"""The built-in operations and their controls, against their formulas on the full attention matrix."""

import math

import numpy as np
import pytest
import torch

from eval import reweighted, reweighting
from eval.engine import prefill
from eval.engine.types import Job
from eval.hooks.tokens import Layer, Tokens
from eval.interventions.spec import build_sweep, check_compatibility
from eval.models.architectures import FIRST_IMAGE, QUESTION, compute_token_views
from eval.models.geometry import Grid
from tests.helpers.engine import (
    QUESTIONS,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    encode_image,
    open_image,
    run_engine,
)
from tests.helpers.formulas import (
    assert_matches_formula,
    compute_formula_logits,
    create_amplify_formula,
    create_balance_formula,
    create_corner_mask,
    create_layer_rule,
    focus_weights,
    scale_weights,
)
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import WITH_IMAGE_KEYS, create_tiny_model
from vlm_count.errors import UserError

ALL_LAYERS = range(4)
RULES = {
    "amplify": create_layer_rule(ALL_LAYERS, create_amplify_formula(2)),
    "suppress:queries=text": create_layer_rule(ALL_LAYERS, create_amplify_formula(0.5), "text"),
    "focus:layers=early": create_layer_rule([0, 1], focus_weights),
    "focus:queries=reply": create_layer_rule(ALL_LAYERS, focus_weights, "reply"),
    "balance": create_layer_rule(ALL_LAYERS, create_balance_formula(0.4)),
    "balance:target=0.7,layers=late,queries=text,heads=1,2": create_layer_rule(
        [3], create_balance_formula(0.7), "text", [1, 2]
    ),
    "amplify:factor=5,heads=0": create_layer_rule(ALL_LAYERS, create_amplify_formula(5), heads=[0]),
    "amplify:factor=1..7,layers=1-3": lambda layer: (
        (layer and (create_amplify_formula(3 * layer - 2), "all", None)) or None
    ),
    "amplify:layers=0-1+suppress:layers=2-3,queries=reply": lambda layer: (
        (create_amplify_formula(2), "all", None) if layer < 2 else (create_amplify_formula(0.5), "reply", None)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "share"),
    [
        *assign_family_tiers(WITH_IMAGE_KEYS, "prefix"),
        *[("gemma3", "nothing"), ("molmo2", "nothing"), ("qwen3_5", "image")],
    ],
)
def test_batched_sweep_matches_formulas(family, share):
    model, processor = create_tiny_model(family)
    rules = {None: lambda layer: None} | {reweighting(text): rule for text, rule in RULES.items()}
    jobs = create_jobs([(170, 90), (170, 90), (60, 150)], QUESTIONS[:2], rules)
    jobs[1].requests[:2] = jobs[1].requests[1::-1]
    jobs[1].requests[2:4] = jobs[1].requests[3:1:-1]  # so that `generate` pads too
    outputs = run_engine(create_test_engine(model, processor, share=share, max_new_tokens=4), jobs)
    for job in jobs[1:]:
        for request in job.requests:
            assert_matches_formula(model, processor, job, request, outputs[request][1], rules[request.intervention])
    baseline, amplified = (outputs[jobs[0].requests[index]][1][0] for index in (0, 2))
    assert not torch.allclose(baseline, amplified, atol=1e-2)


@pytest.mark.parametrize("family", assign_family_tiers(WITH_IMAGE_KEYS))
def test_mask_matches_formula(family):
    model, processor = create_tiny_model(family)
    engine = create_test_engine(model, processor, max_new_tokens=3)
    [job] = create_jobs([(170, 90)], QUESTIONS[:2], [reweighting("mask:factor=3,background=0.25")], create_corner_mask)
    image_info = engine.prompt_processor.process_image(open_image(job.image), ["?"]).image_info
    tokens = Tokens(
        image_info.token_count,
        0,
        np.asarray(open_image(job.requests[0].mask)) > 0,
        lambda: compute_token_views(image_info),
    )
    on_object = tokens.on_object[FIRST_IMAGE:]
    assert 0 < on_object.sum() < len(on_object) / 2

    def apply_mask(weights, image):
        return scale_weights(
            weights, image, torch.ones(len(image)).masked_scatter(image, torch.where(on_object, 3, 0.25))
        )

    for request, (_, logits) in run_engine(engine, [job]).items():
        assert_matches_formula(model, processor, job, request, logits, create_layer_rule(ALL_LAYERS, apply_mask))


@pytest.mark.parametrize(
    ("spec", "formula"), [("amplify:factor=4", create_amplify_formula(4)), ("balance", create_balance_formula(0.4))]
)
def test_question_control_targets_question_tokens(spec, formula):
    model, processor = create_tiny_model("qwen2_5_vl")
    engine = create_test_engine(model, processor)
    [job] = create_jobs([(170, 90)], QUESTIONS, [reweighting(spec, control="question")])
    for request, (_, logits) in run_engine(engine, [job]).items():
        prompt = engine.prompt_processor.process_image(open_image(job.image), [request.question]).prompts[
            request.question
        ]
        assert processor.decode(prompt.ids[prompt.slots == QUESTION]) == request.question
        is_question = torch.from_numpy(np.pad(prompt.slots == QUESTION, (0, len(logits) - 1)))

        def apply_to_question(weights, image, is_question=is_question):
            return torch.where(
                (weights * is_question).sum(dim=-1, keepdim=True) > 0, formula(weights, is_question), weights
            )

        assert_matches_formula(model, processor, job, request, logits, create_layer_rule(ALL_LAYERS, apply_to_question))


def test_unit_factor_matches_baseline():
    model, processor = create_tiny_model("qwen2_5_vl")
    identities = build_sweep(["amplify:factor=1", "suppress:factor=1", "mask:factor=1,background=1"], False)
    [job] = create_jobs([(170, 90)], QUESTIONS[:1], [None, *identities], create_corner_mask)
    baseline, *others = (
        logits for _, logits in map(run_engine(create_test_engine(model, processor), [job]).get, job.requests)
    )
    for logits in others:
        torch.testing.assert_close(logits, baseline, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_controls_are_independent_of_batching():
    model, processor = create_tiny_model("qwen2_5_vl")
    jobs = create_jobs(
        questions=QUESTIONS[:1], reweightings=build_sweep(["amplify", "mask"], True), mask=create_corner_mask
    )
    batched = run_engine(create_test_engine(model, processor), jobs)
    unbatched = run_engine(create_test_engine(model, processor, batch_size=1), jobs[::-1])
    for request, (_, logits) in batched.items():
        torch.testing.assert_close(logits, unbatched[request][1], atol=2e-4, rtol=2e-4)
    assert len({tuple(batched[request][1][0].round(decimals=2).tolist()) for request in jobs[0].requests}) == 7


def test_text_query_interventions_share_prefill(monkeypatch):
    engine, prefills, run_prefixes = create_test_engine(*create_tiny_model("qwen2_5_vl")), [], prefill.run_prefixes
    monkeypatch.setattr(prefill, "run_prefixes", lambda *args: prefills.append(1) or run_prefixes(*args))

    def count_prefills(specs, masks):
        prefills.clear()
        jobs = [create_jobs([(112, 112)], QUESTIONS, [None, *specs], lambda _, m=mask: m)[0] for mask in masks]
        run_engine(engine, [Job(jobs[0].image, [request for job in jobs for request in job.requests])])
        return len(prefills)

    masks = [create_corner_mask((112, 112)), encode_image(open_image(create_corner_mask((112, 112))).rotate(180))]
    assert (
        count_prefills(build_sweep(["amplify:queries=text", "focus:queries=reply", "mask:queries=text"], False), masks)
        == 1
    )
    assert count_prefills(build_sweep(["amplify", "mask"], False), masks) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("family", "share"), [("gemma3", "prefix"), ("qwen2_5_vl", "prefix"), ("llava", "nothing")])
def test_half_precision_logits_are_finite(family, share, dtype):
    model, processor = create_tiny_model(family)
    specs = ["focus", "balance", "amplify:factor=1e10", "mask:background=0", "focus:control=question"]
    jobs = create_jobs([(170, 90), (60, 150)], QUESTIONS[:2], build_sweep(specs, False), create_corner_mask)
    jobs[1].requests.reverse()
    outputs = run_engine(create_test_engine(model.to(dtype), processor, share=share, max_new_tokens=2), jobs)
    assert all(logits.isfinite().all() for _, logits in outputs.values())


def test_controls_match_operation_strength():
    mask = np.zeros((8, 8), dtype=bool)
    mask[0, :3] = True

    def compute_weights(spec, seed=1):
        [step] = reweighting(spec).steps
        tokens = Tokens(64, seed, mask, lambda: [[Grid(8, 8)]])
        return step.compute_bias(Layer(0, 4), tokens).log_weights.exp()

    real = compute_weights("mask")
    assert real.tolist() == [1, 1, 1] + [2] * 3 + [0.5] * 61
    assert compute_weights("mask:control=turned").tolist() == [1, 1, 1] + [0.5] * 61 + [2] * 3
    assert compute_weights("mask:control=uniform").tolist() == pytest.approx([1, 1, 1] + [36.5 / 64] * 64)
    assert sorted(compute_weights("mask:control=shuffled")) == sorted(real)
    assert compute_weights("mask:control=shuffled").tolist() != real.tolist()
    assert compute_weights("amplify:control=question").tolist() == [1, 2, 1] + [1] * 64
    random = compute_weights("amplify:control=random")
    assert (random[:3].tolist(), set(random[3:].tolist())) == ([1, 1, 1], {0.5, 2})
    assert (
        random.tolist()
        == compute_weights("amplify:control=random").tolist()
        != compute_weights("amplify:control=random", 2).tolist()
    )


@pytest.mark.parametrize(
    ("family", "spec", "message"),
    [
        ("mllama", "amplify", "no image tokens in its decoder"),
        ("qwen3_5", "amplify:layers=even", "hits no attention layer"),
        ("vipllava", "mask", "which pixels"),
        ("llava", "amplify:heads=4", "heads 0 to 3"),
        ("llava", "amplify:layers=2-9", "layers 0 to 3"),
        ("llava", "amplify+suppress:layers=odd", "two operations on layer 1, head 0"),
        ("llava", "amplify:heads=0-2+suppress:heads=2-3", "two operations on layer 0, head 2"),
    ],
)
def test_incompatible_model_is_rejected(family, spec, message):
    with pytest.raises(UserError, match=message):
        check_compatibility(reweighting(spec), create_tiny_model(family)[0].config)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "gemma4", "smolvlm"])
def test_reweighted_applies_then_restores_model(family, options):
    model, processor = create_tiny_model(family)
    image = create_image((170, 90))
    inputs = build_reference_inputs(processor, image, QUESTIONS[1])

    def generate_logits():
        output = model.generate(**inputs, **options, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        return torch.cat(output.logits)

    before, hooks = generate_logits(), len(model.base_model._forward_pre_hooks)
    with reweighted(model, "balance:queries=reply"):
        actual, again = generate_logits(), generate_logits()
    rule = create_layer_rule(ALL_LAYERS, create_balance_formula(0.4), "reply")
    expected = compute_formula_logits(model, processor, image, QUESTIONS[1], actual.argmax(dim=-1)[:-1], rule)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=5e-4)
    assert torch.equal(actual, again)
    assert torch.equal(generate_logits(), before)
    assert (model.config.text_config._attn_implementation, len(model.base_model._forward_pre_hooks)) == ("sdpa", hooks)


def test_reweighted_accepts_masks_and_questions():
    model, processor = create_tiny_model("qwen2_5_vl")
    spec = "mask:layers=even+amplify:layers=odd,control=question"
    [job] = create_jobs([(170, 90)], QUESTIONS[:1], [reweighting(spec)], create_corner_mask)
    [(_, expected)] = run_engine(create_test_engine(model, processor), [job]).values()
    with reweighted(model, spec, processor, masks=[open_image(job.requests[0].mask)], questions=QUESTIONS[:1]):
        logits = model(**build_reference_inputs(processor, open_image(job.image), QUESTIONS[0])).logits[0, -1]
    torch.testing.assert_close(logits, expected[0], atol=2e-4, rtol=2e-4)
    with pytest.raises(UserError, match="needs the processor, and masks"), reweighted(model, "mask"):
        pass


@pytest.mark.parametrize("spec", ["amplify", "focus", "balance", "balance:queries=text"])
def test_interventions_preserve_causality(spec):
    model, processor = create_tiny_model("qwen2_5_vl")
    short, long = (
        build_reference_inputs(processor, create_image((170, 90)), text)
        for text in ("Count the", "Count the stars now")
    )
    common = short["input_ids"].shape[1] - 5
    assert torch.equal(short["input_ids"][:, :common], long["input_ids"][:, :common])
    with reweighted(model, spec):
        torch.testing.assert_close(
            model(**short).logits[:, :common], model(**long).logits[:, :common], atol=1e-4, rtol=0
        )


CUSTOM_OPERATIONS_SOURCE = """
import math

def boost(layer, tokens, factor=2.0):
    return tokens.is_image * math.log(factor)

def follow(layer, tokens):
    return tokens.cover * layer.depth
"""


@pytest.mark.slow
def test_custom_file_runs_and_is_hashed(evaluate, tmp_path):
    file = tmp_path / "my_ops.py"
    file.write_text(CUSTOM_OPERATIONS_SOURCE)
    specs = [f"{file}:boost:factor=9,layers=early", "amplify:factor=9,layers=early", f"{file}:follow"]
    baseline, custom, built_in, guided = evaluate(reweight=specs)
    assert (
        list(custom.predictions["reply"]) == list(built_in.predictions["reply"]) != list(baseline.predictions["reply"])
    )
    assert custom.run.reweight == "my_ops.py:boost:factor=9,layers=early"
    assert (custom.run.uses_ground_truth, guided.run.uses_ground_truth) == (False, True)
    file.write_text(CUSTOM_OPERATIONS_SOURCE.replace("math.log", "-math.log"))
    assert evaluate(reweight=specs[:1])[1].run.run_id != custom.run.run_id


@pytest.mark.slow
def test_callable_digest_covers_closure(evaluate):
    def create_operation(factor):
        return lambda layer, tokens: tokens.is_image * math.log(factor)

    first, second = evaluate(reweight=[create_operation(2), create_operation(3), create_operation(2)], limit=1)[1:]
    assert first.run.run_id != second.run.run_id
    assert evaluate(reweight=[create_operation(2)], limit=1)[1].run == first.run
