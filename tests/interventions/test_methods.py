"""The published methods against their formulas, in the engine and in a user's `generate` call."""

import math
from collections import defaultdict
from dataclasses import replace
from string import digits

import numpy as np
import pytest
import torch

from eval import explain, reweighted, reweighting
from eval.config import PromptSettings
from eval.engine.types import Alternatives, LogprobRequest
from eval.hooks.points import ContrastiveDecoding, add_noise
from eval.interventions.bands import BANDS_INSTRUCTION
from eval.interventions.spec import build_sweep, build_validated_sweep
from eval.interventions.step import BaselineReply
from eval.models.processor import PromptProcessor
from tests.helpers.engine import (
    QUESTIONS,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    open_image,
)
from tests.helpers.published_formulas import ReferenceSequence
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import WITH_IMAGE_KEYS, create_tiny_model
from vlm_count.errors import UserError

FORMULAS = {
    "pai:alpha=0.5,gamma=2": lambda sequence: sequence.compute_pai(0.5, 2),
    "vcd": ReferenceSequence.compute_vcd,
    "scalingvis": ReferenceSequence.compute_scalingvis,
    "adaptvis:threshold=0.03": lambda sequence: sequence.compute_adaptvis(0.03),
    "var:tau=15": lambda sequence: sequence.compute_var(15),
    "lines": ReferenceSequence.compute_lines,
}
VARIANT_FORMULAS = {
    "pai": ReferenceSequence.compute_pai,
    "pai:gamma=1": lambda sequence: sequence.compute_pai(gamma=1),
    "pai:control=question": lambda sequence: sequence.compute_pai(control="question"),
    "scalingvis:control=question": lambda sequence: sequence.compute_scalingvis(control="question"),
    "adaptvis:threshold=0": lambda sequence: sequence.compute_scalingvis(1.5),
    "adaptvis:threshold=1": lambda sequence: sequence.compute_scalingvis(0.5),
    "var:tau=15,control=question": lambda sequence: sequence.compute_var(15, "question"),
    "lines:control=blank": lambda sequence: sequence.compute_lines("blank"),
}


def run_with_log_probs(engine, jobs):
    """Return {request: (result, log-probabilities at each step)}."""
    logits = defaultdict(list)
    results = list(engine.run_jobs(jobs, lambda request, row: logits[request].append(row.clone())))
    assert {result.request for result in results} == {request for job in jobs for request in job.requests}
    return {
        result.request: (result, torch.stack(logits[result.resolved_intervention or result.request]).log_softmax(-1))
        for result in results
    }


def assert_matches_formula(formula, sequence, log_probs, spec):
    torch.testing.assert_close(log_probs, formula(sequence), atol=1e-3, rtol=1e-3, msg=lambda text: f"{spec}: {text}")


def assert_sweep_matches_formulas(family, share, formulas):
    model, processor = create_tiny_model(family)
    formula_by_intervention = {None: ReferenceSequence.run_forward} | {
        reweighting(spec): formula for spec, formula in formulas.items()
    }
    jobs = create_jobs([(170, 90), (170, 90), (60, 150)], QUESTIONS[:2], formula_by_intervention)
    outputs = run_with_log_probs(create_test_engine(model, processor, share=share, max_new_tokens=3), jobs)
    for job, first in ((jobs[1], 0), (jobs[2], 1)):
        for request in job.requests[first::2]:
            log_probs = outputs[request][1]
            reply = log_probs.argmax(dim=-1)[:-1].tolist()
            sequence = ReferenceSequence(model, processor, open_image(job.image), request.question, reply)
            assert_matches_formula(
                formula_by_intervention[request.intervention], sequence, log_probs, request.intervention
            )


@pytest.mark.slow
@pytest.mark.parametrize("family", assign_family_tiers(WITH_IMAGE_KEYS))
def test_methods_match_formulas_in_sweep(family):
    assert_sweep_matches_formulas(family, "prefix", FORMULAS)


@pytest.mark.slow
@pytest.mark.parametrize("share", ["prefix", "nothing"])
def test_variants_and_controls_match_formulas(share):
    assert_sweep_matches_formulas("qwen2_5_vl", share, VARIANT_FORMULAS | ({} if share == "prefix" else FORMULAS))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "gemma4", "molmo2", "qwen3_5", "smolvlm"])
def test_methods_match_formulas_in_generate(family):
    model, processor = create_tiny_model(family)
    image = create_image((170, 90))
    for spec, formula in FORMULAS.items():
        with reweighted(model, spec) as changed:
            inputs = build_reference_inputs(processor, *changed(image, QUESTIONS[1]))
            output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        log_probs = torch.cat(output.logits).log_softmax(dim=-1)
        reply = log_probs.argmax(dim=-1)[:-1].tolist()
        assert_matches_formula(
            formula, ReferenceSequence(model, processor, image, QUESTIONS[1], reply), log_probs, spec
        )
    assert "get_image_features" not in vars(model.base_model)


@pytest.mark.parametrize("spec", ["pai:gamma=2", "adaptvis:threshold=0.03", "var:tau=15"])
def test_padded_batch_matches_single_prompts(spec):
    model, processor = create_tiny_model("qwen2_5_vl")
    prompt_processor = PromptProcessor(processor, model.config, PromptSettings())
    images = [create_image((170, 90)), create_image((60, 150))]

    def generate_logits(rows, **options):
        with reweighted(model, spec):
            inputs = prompt_processor.build_batch(images[rows], QUESTIONS[rows])
            output = model.generate(
                **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options
            )
        return torch.stack(output.logits, dim=1)

    unbatched = torch.cat([generate_logits(slice(0, 1)), generate_logits(slice(1, 2), use_cache=False)])
    torch.testing.assert_close(generate_logits(slice(0, 2)), unbatched, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("lines", {}, "make the inputs inside the block"),
        ("pai", {"num_beams": 2}, "beam search"),
        ("vcd", {"num_beams": 2}, "one reply a prompt"),
        ("adaptvis:at_answer=1", {}, "complete baseline reply"),
    ],
)
def test_unsupported_generate_call_is_rejected(spec, options, message):
    model, processor = create_tiny_model("qwen2_5_vl")
    inputs = build_reference_inputs(processor, create_image((60, 60)), QUESTIONS[1])
    with pytest.raises(UserError, match=message), reweighted(model, spec):
        model.generate(**inputs, max_new_tokens=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_probabilities_match_teacher_forcing(family):
    engine = create_test_engine(*create_tiny_model(family), max_new_tokens=2)
    texts = ("1", "7", "12")
    interventions = [reweighting(spec) for spec in ("vcd:beta=0", "var:tau=15", "adaptvis:threshold=0.03")]
    [job] = create_jobs([(170, 90)], QUESTIONS[:2], interventions)
    requests = [
        replace(request, alternatives=lambda _: Alternatives(0, False, texts, digits)) for request in job.requests
    ]
    for output in list(engine.run_jobs([replace(job, requests=requests)])):
        request, start = output.request, engine.stop_criteria.create_branch_point(output.tokens, 0, texts).reply_start
        forced = LogprobRequest(request.id, request.question, request.intervention, None, start, texts, digits)
        [expected] = engine.run_jobs([replace(job, requests=[forced])])
        np.testing.assert_allclose(output.alternative_log_probs, expected.log_probs, atol=1e-3)


@pytest.mark.parametrize("share", ["prefix", "nothing"])
def test_var_reports_edited_row_fraction(share):
    model, processor = create_tiny_model("qwen2_5_vl")
    [job] = create_jobs([(170, 90)], QUESTIONS, [reweighting("var:tau=15")])
    for request, (result, log_probs) in run_with_log_probs(
        create_test_engine(model, processor, share=share), [job]
    ).items():
        sequence = ReferenceSequence(
            model, processor, open_image(job.image), request.question, log_probs.argmax(-1)[:-1].tolist()
        )
        sequence.compute_var(15)
        assert 0 < result.edit_rate == pytest.approx(np.mean(sequence.rows_changed), abs=1e-6)


def test_sweep_encodes_each_distinct_image_once(monkeypatch):
    model, processor = create_tiny_model("qwen2_5_vl")
    engine, encoded = create_test_engine(model, processor, max_new_tokens=2), []
    model.base_model.visual.register_forward_hook(lambda *_: encoded.append(1))
    list(engine.run_jobs(create_jobs([(170, 90)], QUESTIONS, [None, *build_sweep(["published"], with_controls=True)])))
    assert len(encoded) == 3  # unchanged, with noise, and with lines


def test_methods_have_controls_and_round_trip():
    interventions = build_sweep(["published", "pai:layers=all,gamma=1"], with_controls=True)
    controls = {
        str(intervention).partition(":")[0]: [control.control for control in intervention.build_controls()]
        for intervention in interventions[:6]
    }
    assert controls == {
        "pai": ["question", "noise"],
        "vcd": ["noise"],
        "scalingvis": ["question"],
        "adaptvis": ["question"],
        "var": ["question"],
        "lines": ["blank"],
    }
    assert str(interventions[0]) == "pai:alpha=0.2,gamma=1.1,layers=2-,queries=reply"
    assert [reweighting(str(intervention)) for intervention in interventions] == interventions


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pai:gamma=0.5", "gamma must be from 1 to 100"),
        ("pai:gamma=1..2", "takes one number"),
        ("vcd:layers=late", "key of vcd 'layers'"),
        ("scalingvis:queries=all", "queries of scalingvis"),
        ("var:control=random", "does not fit var"),
        ("pai+vcd", "each need a second pass"),
        ("amplify+tuned", "cannot be joined"),
    ],
)
def test_invalid_method_spec_is_rejected(spec, message):
    with pytest.raises(UserError, match=message):
        reweighting(spec)


def test_adaptvis_reads_confidence_at_count():
    reply = BaselineReply("{12}", [1, 2, 3, 4], np.log([0.99, 0.2, 0.9, 0.9]))
    assert [reweighting(f"adaptvis:at_answer={flag}").adaptation.select_option(reply) for flag in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("family", "spec", "expected"),
    [
        ("qwen2_5_vl", "adaptvis", []),
        ("qwen2_5_vl", "adaptvis:at_answer=1", ["at-answer@2"]),
        ("gemma4", "adaptvis", ["attention-layers@2"]),
        ("gemma4", "adaptvis:at_answer=1", ["attention-layers@2+at-answer@2"]),
    ],
)
def test_at_answer_has_separate_revision(family, spec, expected):
    model, processor = create_tiny_model(family)
    sweep = build_validated_sweep([spec], True, PromptProcessor(processor, model.config, PromptSettings()))
    assert [intervention.digests for intervention in sweep] == [expected, expected]  # the method and its control


def test_vcd_noise_is_scaled_and_deterministic():
    pixels = torch.rand(1, 2, 3, 64, 64) * torch.tensor([1, 0])[:, None, None, None]
    noise = (add_noise(pixels, 0.745) - math.sqrt(0.745) * pixels)[0]
    assert (float(noise[0].std()), float(noise[1].abs().max())) == (pytest.approx(math.sqrt(0.255), rel=0.03), 0)
    assert add_noise(pixels, 0.745).equal(add_noise(pixels.clone(), 0.745))


def test_noise_control_permutes_logit_changes():
    logits, second = torch.randn(2, 1, 50, generator=torch.Generator().manual_seed(0))
    real, control = (
        ContrastiveDecoding(1, 0, None, flag).combine_logits(logits, second) - logits.log_softmax(-1)
        for flag in (False, True)
    )
    assert not torch.allclose(real, control)
    torch.testing.assert_close(real.sort().values, control.sort().values)


@pytest.mark.slow
def test_no_op_method_is_reported(evaluate, capsys):
    specs = ["var:tau=1000", "pai:alpha=0,gamma=1", "vcd:alpha=0", "var:tau=15", "pai:alpha=0"]
    _, *runs = (stored.run for stored in evaluate(reweight=specs, limit=1, run_broken=True))
    assert [run.unchanged is not None for run in runs] == [True, True, True, False, False]
    assert (runs[0].share_changed, runs[1].share_changed, runs[3].share_changed > 0) == (0, None, True)
    assert capsys.readouterr().err.count("changed nothing") == 3


def test_explain_shows_each_method(tmp_path):
    model, processor = create_tiny_model("qwen2_5_vl")
    create_image((170, 90)).save(tmp_path / "image.png")
    baseline, *panels = explain(
        model,
        processor,
        image=tmp_path / "image.png",
        question="How many?",
        reweight=list(FORMULAS),
        max_new_tokens=2,
    ).panels
    moved = [not np.allclose(panel.attention, baseline.attention) for panel in panels]
    assert moved == [True, False, True, True, True, True]  # VCD acts after the pass
    assert panels[-1].question == f"{BANDS_INSTRUCTION} How many?"
    assert panels[-1].image.tobytes() != baseline.image.tobytes()
