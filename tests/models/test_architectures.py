"""The engine gives the logits and replies of transformers' `generate` on every model family."""

from functools import cache

import pytest

from tests.helpers.engine import (
    assert_same_output,
    create_jobs,
    create_test_engine,
    generate_reference,
    open_image,
    run_engine,
)
from tests.helpers.tiny_models import BUILDERS, MAX_CACHE_MODES, create_tiny_model

pytestmark = pytest.mark.slow


def create_model(family, has_many_eos_ids=False):
    model, processor = create_tiny_model(family)
    if has_many_eos_ids:
        model.generation_config.eos_token_id = list(range(2, len(processor.tokenizer), 9))
    return model, processor


@cache
def generate_references(family, max_new_tokens, has_many_eos_ids):
    """Return the reference output of each request of `create_jobs`, by image and question."""
    model, processor = create_model(family, has_many_eos_ids)
    return {
        (job.image, request.question): generate_reference(
            model, processor, open_image(job.image), request.question, max_new_tokens
        )
        for job in create_jobs()
        for request in job.requests
    }


def assert_matches_references(engine, jobs, family, max_new_tokens=5, has_many_eos_ids=False):
    references, outputs = generate_references(family, max_new_tokens, has_many_eos_ids), run_engine(engine, jobs)
    for job in jobs:
        for request in job.requests:
            assert_same_output(outputs[request], references[job.image, request.question])
    return outputs


@pytest.mark.parametrize("family", BUILDERS)
def test_default_cache_mode_matches_reference(family):
    engine = create_test_engine(*create_model(family))
    assert engine.cache_mode == MAX_CACHE_MODES.get(family, "prefix")
    outputs = assert_matches_references(engine, create_jobs(), family)
    first_logits = {tuple(logits[0].round(decimals=2).tolist()) for _, logits in outputs.values()}
    assert len(first_logits) == len(outputs), "each image and prompt must give distinct logits"


@pytest.mark.parametrize("share", ["image", "nothing"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm", "llava_next", "gemma4", "molmo2"])
def test_lower_cache_modes_match_reference(family, share):
    engine = create_test_engine(*create_model(family), share=share)
    assert engine.cache_mode == share
    jobs = create_jobs()
    jobs[1].requests.reverse()  # prompts of different lengths in one batch
    assert_matches_references(engine, jobs, family)


@pytest.mark.parametrize("batch_size", [1, 2, 7, None])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3"])
def test_uneven_reply_lengths_match_reference(family, batch_size):
    engine = create_test_engine(*create_model(family, has_many_eos_ids=True), batch_size=batch_size, max_new_tokens=30)
    outputs = assert_matches_references(engine, create_jobs(), family, max_new_tokens=30, has_many_eos_ids=True)
    assert len({len(logits) for _, logits in outputs.values()}) > 3
