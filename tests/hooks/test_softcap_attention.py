"""Decoders whose attention SDPA cannot compute: PaliGemma 2's is supported, and others are rejected early."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma2 import modeling_gemma2

from eval import explain, reweighting
from eval.interventions.spec import check_compatibility
from tests.helpers.engine import (
    assert_same_output,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    generate_reference,
    open_image,
    run_engine,
)
from tests.helpers.tiny_models import create_tiny_model
from vlm_count.errors import UserError


@pytest.mark.parametrize("share", ["image", "nothing"])
def test_paligemma2_intervention_equals_eager_attention(share, monkeypatch):
    model, processor = create_tiny_model("paligemma2")
    jobs = create_jobs([(56, 56)] * 2, reweightings=[reweighting("amplify:factor=3")])
    jobs[1].requests.reverse()  # prompts of different lengths in one batch
    outputs = run_engine(create_test_engine(model, processor, share=share), jobs)
    eager = modeling_gemma2.eager_attention_forward

    def compute_amplified_attention(module, query, key, value, mask, **options):
        weights = eager(module, query, key, value, mask, **options)[1].clone()
        weights[..., :16] *= 3
        weights /= weights.sum(dim=-1, keepdim=True)
        return (weights @ value.repeat_interleave(2, dim=1)).transpose(1, 2).contiguous(), weights

    monkeypatch.setattr(modeling_gemma2, "eager_attention_forward", compute_amplified_attention)
    for job in jobs:
        for request in job.requests:
            assert_same_output(
                outputs[request], generate_reference(model, processor, open_image(job.image), request.question)
            )


def test_paligemma2_can_be_explained(tmp_path):
    model, processor = create_tiny_model("paligemma2")
    create_image((56, 56)).save(tmp_path / "image.png")
    [panel] = explain(model, processor, image=tmp_path / "image.png", question="Count", max_new_tokens=1).panels
    weights = model(**build_reference_inputs(processor, panel.image, panel.question), output_attentions=True).attentions
    torch.testing.assert_close(torch.from_numpy(panel.attention_by_head), torch.cat(weights)[:, :, -1, :16])


def test_other_non_sdpa_decoders_are_rejected():
    with_sinks = AutoConfig.for_model("internvl", text_config={"model_type": "gpt_oss"})
    with pytest.raises(UserError, match="cannot be replaced: it is not scaled dot-product attention"):
        check_compatibility(reweighting("amplify"), with_sinks)
