"""The work that a sweep skips: layers that interventions have in common, and the rows of a broken one."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from eval import check_runs, compare, report
from eval.engine.local import LocalEngine
from eval.engine.types import RequestOutput
from eval.interventions.spec import build_sweep
from space.catalog import Catalog
from tests.helpers.engine import QUESTIONS, create_jobs, create_test_engine, run_engine
from tests.helpers.formulas import create_corner_mask
from tests.helpers.tiny_models import MAX_CACHE_MODES, WITH_IMAGE_KEYS, create_tiny_model

pytestmark = pytest.mark.slow
SPECS = [
    "amplify:factor=4",
    "amplify:factor=4,layers=0-1",
    "amplify:factor=4,layers=3",
    "balance:layers=1-3",
    "mask:layers=2-3",
    "focus:layers=1-3,queries=text",
    "suppress:layers=3,queries=reply",
]


@pytest.mark.parametrize("family", [name for name in WITH_IMAGE_KEYS if name not in MAX_CACHE_MODES])
def test_layer_cache_changes_no_logit(family, monkeypatch):
    monkeypatch.setattr("eval.engine.prefill.MIN_SHARED_PASS_FRACTION", 0)
    engine = create_test_engine(*create_tiny_model(family), max_new_tokens=2)
    jobs = create_jobs([(170, 90)] * 2, QUESTIONS[:2], [None, *build_sweep(SPECS, False)], create_corner_mask)
    cached_outputs = run_engine(engine, jobs)
    monkeypatch.setattr("eval.engine.prefill._create_layer_cache", lambda *_: None)
    for request, (_, logits) in run_engine(engine, jobs).items():
        torch.testing.assert_close(cached_outputs[request][1], logits, atol=2e-4, rtol=2e-4)


def test_common_layers_run_once(monkeypatch):
    monkeypatch.setattr("eval.engine.prefill.MIN_SHARED_PASS_FRACTION", 0)
    model, processor = create_tiny_model("qwen2_5_vl")
    engine, calls = create_test_engine(model, processor, max_new_tokens=1), Counter()
    for index, layer in enumerate(model.get_decoder().layers):
        layer.input_layernorm.register_forward_hook(lambda *_, index=index: calls.update([index]))
    specs = ["amplify", "amplify:layers=0-1", "amplify:layers=2-3", "amplify:layers=3"]
    run_engine(engine, create_jobs([(112, 112)], QUESTIONS, [None, *build_sweep(specs, False)]))
    assert [calls[index] / 2 for index in range(4)] == [2, 2, 4, 5], "once for the prefix and once for the questions"


@pytest.fixture
def token_usage(monkeypatch):
    """Mock an engine that never ends a reply under `focus`, and is verbose under `suppress`. Return its token use."""
    usage = []

    def run_jobs(self, jobs):
        for request in (request for job in jobs for request in job.requests):
            full_length = {"focus": 512, "suppress": 60}.get(str(request.intervention).partition(":")[0], 5)
            usage.append((str(request.intervention), tokens := min(full_length, request.max_tokens or full_length)))
            complete = RequestOutput(
                request, "I looked at it with some care, and I am quite sure that the count is {5}", False
            )
            truncated = replace(complete, text="blind " * tokens, cut_off=True, stopped_early=tokens < full_length)
            yield truncated if tokens < full_length or full_length == 512 else complete

    monkeypatch.setattr(LocalEngine, "run_jobs", run_jobs)
    return usage


def test_preflight_aborts_broken_intervention(evaluate, token_usage, dataset, tmp_path):
    options = {"reweight": ["focus", "suppress"], "limit": 24, "max_new_tokens": None}
    baseline, broken, verbose = evaluate(**options)
    assert (verbose.run.broken, verbose.run.metrics.answer_rate, verbose.run.metrics.n) == (
        None,
        1,
        baseline.run.metrics.n,
    )
    assert broken.run.broken.startswith(
        "0 of 20 trial replies gave a count within 72 tokens, against the baseline's 20"
    )
    assert sum(tokens for name, tokens in token_usage if name == "focus") == 20 * (48 + 72)
    assert not any(check_runs(tmp_path / "results", dataset).values())
    [board] = Catalog(str(tmp_path / "results")).refresh_snapshot().boards.values()
    assert [run.reweight for run in board.list_broken_runs(board.baseline_runs[0])] == ["focus"]
    for text in (compare(tmp_path / "results"), report(tmp_path / "results")):
        assert "focus is broken: 0 of 20" in text
    token_usage.clear()
    assert (evaluate(**options)[1].run, token_usage) == (broken.run, [])
    complete = evaluate(**options, run_broken=True)[1]
    assert (complete.run.broken, complete.run.metrics.n) == (None, baseline.run.metrics.n)
    assert set(complete.predictions["reply"]) == {"blind " * 512}


def test_request_token_limit_stops_reply():
    engine = create_test_engine(*create_tiny_model("qwen2_5_vl"))
    [job] = create_jobs([(112, 112)], QUESTIONS[:1])
    [complete], [short] = (
        engine.run_jobs([replace(job, requests=[replace(job.requests[0], max_tokens=max_tokens)])])
        for max_tokens in (None, 2)
    )
    assert (short.text, short.stopped_early, complete.stopped_early) == (
        engine.stop_criteria.decode_tokens(complete.tokens[:2]),
        True,
        False,
    )
