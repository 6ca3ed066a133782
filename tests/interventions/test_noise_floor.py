"""`neutral` perturbs rounding as much as a real intervention does, and changes nothing else."""

import copy

import pytest
import torch

from eval import reweighting
from eval.runs.schema import compute_run_id
from tests.helpers.engine import QUESTIONS, create_jobs, create_test_engine, run_engine
from tests.helpers.tiny_models import create_tiny_model


def compute_logit_changes(model, processor, specs, share):
    """Return each spec's change from the baseline's first logits, with shape [questions, vocabulary]."""
    interventions = [None, *map(reweighting, specs)]
    jobs = create_jobs(questions=QUESTIONS[:2], reweightings=interventions)
    outputs = run_engine(create_test_engine(model, processor, share=share, max_new_tokens=1), jobs)
    requests = [request for job in jobs for request in job.requests]
    baseline, *others = (
        torch.stack([outputs[request][1][0].float() for request in requests if request.intervention is intervention])
        for intervention in interventions
    )
    return [logits - baseline for logits in others]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("family", "share"), [("qwen2_5_vl", "prefix"), ("smolvlm", "nothing")])
def test_neutral_matches_rounding_noise(family, share, dtype):
    model, processor = create_tiny_model(family)
    specs = ["neutral", "amplify:factor=1.1"]
    neutral, amplified = compute_logit_changes(model.to(dtype), processor, specs, share)
    exact_neutral, exact_amplified = compute_logit_changes(copy.deepcopy(model).float(), processor, specs, share)
    rounding_noise = (amplified - exact_amplified).std()
    assert neutral.any(dim=1).all()
    assert 0.6 < neutral.std() / rounding_noise < 1.4
    assert exact_neutral.std() < 0.5 * neutral.std(), "rounding must be over three quarters of the variance"


@pytest.mark.slow
def test_neutral_revision_changes_run_id(evaluate):
    _, stored = evaluate(reweight="neutral", limit=1)
    run = stored.run
    assert run.role == "noise floor"
    assert run.run_id != compute_run_id(run.setup, run.dataset, "neutral", sources=[])
