"""Recorded attention, maps and relevance equal the reference eager attention and the LPV formula."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.reference import use_eager_attention
from eval import explain, reweighting
from eval.analysis.explain.attribution import compute_agreement, compute_attribution
from eval.config import PromptSettings
from eval.data.images import decode_mask
from eval.hooks.recorders import create_attention_mass_recorder
from eval.metrics.summary import build_attention_columns, summarise_attention
from eval.models.architectures import compute_token_views
from eval.models.geometry import compute_mask_coverage, render_pixel_map
from eval.models.processor import PromptProcessor
from eval.runs.store import rescore_predictions
from eval.scoring.parser import Parser, find_count_span, find_count_tokens
from tests.helpers.engine import (
    QUESTIONS,
    append_reply_tokens,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    get_token_roles,
    open_image,
    run_engine,
)
from tests.helpers.formulas import create_corner_mask, disable_vision_attention, measure_token_changes
from tests.helpers.simulated_runs import build_grid_rows, score_answers
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import WITH_IMAGE_KEYS, create_tiny_model
from vlm_count.errors import UserError

pytestmark = pytest.mark.slow


def compute_reference_attention(model, inputs):
    """Return the weights of transformers' eager attention: [attention layers, heads, queries, keys]."""
    model.set_attn_implementation({"text_config": "eager"})
    with torch.no_grad():
        output = model(**inputs, output_attentions=True, use_cache=False)
    model.set_attn_implementation({"text_config": "sdpa"})
    return torch.cat([layer for layer in output.attentions if layer is not None]).numpy()


@pytest.mark.parametrize(("family", "share"), [*assign_family_tiers(WITH_IMAGE_KEYS, "prefix"), ("gemma3", "nothing")])
def test_recorded_attention_equals_eager_attention(family, share):
    model, processor = create_tiny_model(family)
    engine = create_test_engine(
        model, processor, [create_attention_mass_recorder(with_objects=True)], share=share, max_new_tokens=3
    )
    jobs = create_jobs([(170, 90), (60, 150)], QUESTIONS[:2], mask=create_corner_mask)
    jobs[1].requests.reverse()
    recorded = run_engine(engine, jobs)
    unrecorded = run_engine(create_test_engine(model, processor, share=share, max_new_tokens=3), jobs)
    for job in jobs:
        image_info = engine.prompt_processor.process_image(open_image(job.image), ["?"]).image_info
        _, on_object = compute_mask_coverage(compute_token_views(image_info), decode_mask(job.requests[0].mask))
        for request in job.requests:
            reply, logits = recorded[request]
            assert torch.equal(logits, unrecorded[request][1])
            inputs = build_reference_inputs(processor, open_image(job.image), request.question)
            is_image, is_question = get_token_roles(model, processor, inputs, request.question)
            rows = compute_reference_attention(model, append_reply_tokens(model, inputs, reply.tokens[:2])).mean(axis=1)
            rows = rows[:, len(is_image) - 1 :, : len(is_image)]
            image = rows[..., is_image]
            parts = image.sum(-1), image[..., on_object].sum(-1), image.sum(-1) * on_object.mean()
            expected = np.stack([*parts, rows[..., is_question].sum(-1)], axis=-1)
            masses = reply.arrays["attention_shares"].swapaxes(0, 1)
            np.testing.assert_allclose(masses[~np.isnan(masses[:, 0, 0])], expected, atol=1e-4)


def test_balance_target_is_recorded_at_answer(evaluate):
    baseline, balanced = evaluate(reweight=["balance:target=0.3,layers=late"], record_attention=True, limit=10)
    rows = balanced.predictions
    answered = (rows["status"] == "answered") & rows["follow_up"].isna()
    assert 0 < answered.sum() < len(rows)
    assert list(rows["attention_image"].notna()) == list(answered)
    np.testing.assert_allclose(np.stack(rows["attention_image"][answered])[:, 3], 0.3, atol=1e-5)
    total = sum(np.stack(rows[f"attention_{name}"][answered]) for name in ("image", "question", "rest"))
    np.testing.assert_allclose(total, 1, atol=1e-4)
    assert set(baseline.run.attention.breakdowns) == {"factor", "level", "prompt_level", "count"}
    assert list(baseline.predictions["reply"]) == list(evaluate(limit=10)[0].predictions["reply"])
    assert rescore_predictions(balanced.run, balanced.predictions, Parser())[0] == balanced.run


@pytest.mark.parametrize(
    "annotated_reply",
    [
        "{«12»}",
        "There are «7» circles in 7 rows.",
        "In this 512x512 image there are «12» circles.",
        "1, 2, 3. Total: «3»",
        "<think>maybe {«6»}</think>6",
        "<think>5 or 6</think>«6»",
        "There are «12» circles. {12}",
        "There are **«12»** circles in the image.\n\nThe answer is \\boxed{12}.",
        "I see «seven» dots. {7}",
        "I counted the «7» dots. {7}",
        "There are «7» dots: 3 red and 4 blue. Total: {7}",
        "There are 6 dots. Wait, there are «7» dots. {7}",
        "They lie in 3 rows. There are «3» dots. {3}",
        "1. Look.\n2. Count.\nThere are «2» dots. {2}",
        "Each one is black. {«1»}",
        "A dot is at (2, 40), and another is near it. {«2»}",
        "As in eg.{10}, the count is {«10»}.",
        "I see «twenty-one» dots.",
        "There are «no» circles.",
        "The image contains a «single» object.",
        "There are «4» dots. Yes, 4.",
    ],
)
def test_answer_position_is_first_mention(annotated_reply):
    assert find_count_span(annotated_reply.replace("«", "").replace("»", "")) == (
        annotated_reply.index("«"),
        annotated_reply.index("»") - 1,
    )


def test_count_tokens_are_located():
    assert find_count_tokens("There are {12}.", [5, 9, 11, 12, 13, 15]) == range(3, 5)
    assert find_count_tokens("No idea", [2, 7]) is None


def test_error_correlation_controls_for_count():
    rows = build_grid_rows()
    worse = (rows["factor"] == "object_color").to_numpy()
    rows = score_answers(rows, rows["count"] * (1 + worse) + rows["count"] // 10 * rows["count"])
    # Across counts, more attention goes with more error. At equal count it goes with less.
    image = 0.3 + rows["count"] / 100 - 0.05 * worse
    columns = [build_attention_columns(np.array([[mass, 0.1, 0.1, 0.1]] * 2)) for mass in image]
    summary = summarise_attention(rows.assign(**{name: [row[name] for row in columns] for name in columns[0]}))
    assert summary.overall.error_correlation["image"] == pytest.approx(-1)
    assert summary.overall.error_correlation["question"] is None


@pytest.mark.parametrize(("last_layers", "spec"), [(None, None), (2, "amplify:factor=3")])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3", "kimi_k25", "paligemma"])
def test_maps_equal_reference_and_lpv_formula(family, last_layers, spec):
    model, processor = create_tiny_model(family)
    [job] = create_jobs([(170, 90)], QUESTIONS[1:2], [spec and reweighting(spec)])
    engine, reply, count_start = create_test_engine(model, processor, share="nothing"), [50, 60, 70, 80], 2
    attribution = compute_attribution(
        engine, engine.prepare_job(job), reply, count_start, heads=[1, 2], lpv_layers=last_layers
    )
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())

    inputs, matrices = build_reference_inputs(processor, open_image(job.image), QUESTIONS[1]), {}
    on_image, is_question = (
        torch.from_numpy(np.pad(role, (0, 3))) for role in get_token_roles(model, processor, inputs, QUESTIONS[1])
    )
    answer = inputs["input_ids"].shape[1] - 1 + count_start

    def record_weights(layer, weights):
        weights = weights * torch.where(on_image, 3 if spec else 1, 1)
        matrices[layer] = weights / weights.sum(dim=-1, keepdim=True)
        return matrices[layer]

    with use_eager_attention(model, record_weights):
        logits = model(**append_reply_tokens(model, inputs, reply[:-1]), use_cache=False).logits[0]
    score = logits[answer].log_softmax(-1)[70] + logits[answer + 1].log_softmax(-1)[80]
    product = torch.eye(len(on_image))
    for (layer, weights), gradient in zip(
        matrices.items(), torch.autograd.grad(score, list(matrices.values())), strict=True
    ):
        image_weights = weights[0][..., on_image].detach()
        np.testing.assert_allclose(attribution.attention[layer], image_weights[:, answer], atol=1e-5)
        np.testing.assert_allclose(
            attribution.question_attention[layer], image_weights[1:3, is_question].mean(dim=0), atol=1e-5
        )
        if layer >= 4 - (last_layers or 4):
            mixing = torch.eye(len(on_image)) + (gradient * weights)[0].relu().mean(dim=0).detach()
            product = (mixing / mixing.sum(dim=1, keepdim=True)) @ product
    assert attribution.relevance.max() > 1e-4
    np.testing.assert_allclose(attribution.relevance, product[answer, on_image], rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("family", assign_family_tiers(WITH_IMAGE_KEYS))
def test_token_attention_maps_to_source_pixels(family):
    model, processor = create_tiny_model(family)
    prompt_processor, size, (x, y) = PromptProcessor(processor, model.config, PromptSettings()), (420, 200), (150, 40)
    change = measure_token_changes(
        disable_vision_attention(model), prompt_processor, size, (x - 10, y - 10, x + 10, y + 10)
    )
    attention = (change > 0.5 * change.max()) * 0.25
    pixel_map = render_pixel_map(
        compute_token_views(prompt_processor.process_image(Image.new("RGB", size), ["?"]).image_info),
        attention,
        *size[::-1],
    )
    rows, columns = np.nonzero(pixel_map > 0.99 * pixel_map.max())
    assert pixel_map[y - 10 : y + 10, x - 10 : x + 10].max() == pytest.approx(pixel_map.max())
    assert np.hypot(columns.mean() - x, rows.mean() - y) < 55
    assert pixel_map.mean() == pytest.approx(attention.sum(), rel=0.15)


def test_agreement_and_chance_levels():
    agreement = compute_agreement(np.array([4.0, 3, 2, 1]), np.array([True, False, True, False]))
    assert (agreement.mass_on_objects, agreement.mass_by_chance, agreement.iou) == (0.6, 0.5, 1 / 3)
    assert agreement.iou_by_chance == pytest.approx((1 + 4 / 3 + 0) / 6)


def test_command_writes_figures_and_arrays(command, checkpoint, dataset, tmp_path, forced_count_reply):
    arguments = ["--model", checkpoint, "--dataset", dataset, "--id", "n05-0-object_color-red-P3", "--out", tmp_path]
    code, out, err = command("explain", *arguments, "--reweight", "balance", "--layers", "late")
    assert code == 0, err
    assert "iou by chance" in out
    assert "Choose from: pdf, svg, png" in command("explain", *arguments, "--format", "eps")[2]
    names = {"attention", "relevance", "layers-1", "layers-2", "words-1", "words-2"}
    assert {file.stem for file in tmp_path.glob("*.png")} == names
    arrays, summary = np.load(tmp_path / "arrays.npz"), json.loads((tmp_path / "summary.json").read_text())
    assert arrays["1/attention on picture"].shape == (512, 512)
    assert "1/word 5: red" in arrays
    assert summary["panels"][1]["count"] == 5
    assert (summary["panels"][1]["prediction"], summary["panels"][1]["image_share"]) == (
        12,
        pytest.approx(0.4, abs=1e-4),
    )


@pytest.mark.parametrize(
    ("across", "labels"),
    [
        ("prompt_level", ["P1", "P2", "P3", "P4", "P5"]),
        ("object_shape", ["baseline", "square", "triangle", "hexagon", "star"]),
    ],
)
def test_across_panels_use_one_scale(checkpoint, dataset, across, labels, forced_count_reply):
    result = explain(checkpoint, dataset=dataset, id="n05-0-object_color-red-P3", across=across, layers="0")
    assert [panel.label for panel in result.panels] == labels
    axes = result.figures()["attention"].axes[:5]
    assert len({axis.images[1].get_clim() for axis in axes}) == 1
    assert all("true count: 5" in axis.get_title() for axis in axes)


def test_custom_image_without_count(checkpoint, tmp_path):
    create_image((170, 90)).save(tmp_path / "custom.png")
    result = explain(checkpoint, image=tmp_path / "custom.png", question="Cost in $x^{ or $?", max_new_tokens=1)
    assert (result.panels[0].prediction, result.panels[0].relevance) == (None, None)
    assert [file.suffix for file in result.save(tmp_path / "out")] == [*[".png"] * 4, ".npz", ".json"]
    assert b"/Type3" not in result.save(tmp_path / "out", "pdf")[0].read_bytes()
    with pytest.raises(UserError, match="Give either --id"):
        explain(checkpoint, image=tmp_path / "custom.png")
