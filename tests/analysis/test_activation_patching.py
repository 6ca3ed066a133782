"""Patches, ablations, gradients and the lens equal forward hooks on the reference implementation."""

import copy
import gc
import weakref
from contextlib import ExitStack
from functools import partial
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from eval import Recorder, patch
from eval.analysis.diagnose.ablation import compute_head_attribution
from eval.analysis.diagnose.activation_patching import (
    GROUPS,
    build_token_group_masks,
    score_checks,
    score_patches,
)
from eval.analysis.diagnose.data import build_grid_stimuli
from eval.analysis.diagnose.lens import REPLY_STATES, build_lens_requests, compute_lens_logits
from eval.analysis.diagnose.pairs import build_grid_pairs
from eval.analysis.diagnose.runner import DiagnosisRunner
from eval.analysis.explain.attribution import compute_attribution
from eval.config import validate_settings
from eval.engine import EngineFactory
from eval.interventions.activation_patching import ablate_heads
from tests.helpers.engine import (
    QUESTIONS,
    append_reply_tokens,
    build_reference_inputs,
    compute_reference_states,
    create_test_engine,
    open_image,
)
from tests.helpers.tiers import assign_family_tiers
from tests.helpers.tiny_models import HEADS, LAYERS, WITH_IMAGE_KEYS, create_tiny_model, save_checkpoint
from vlm_count.errors import UserError

TOLERANCES = {"atol": 5e-4, "rtol": 5e-4}
COUNTS = [2, 27]

pytestmark = pytest.mark.slow


class Case:
    """A tiny model with a runner, one patching pair, and reference computations."""

    def __init__(self, family, directory):
        self.model, self.processor = create_tiny_model(family)
        engine = create_test_engine(self.model, self.processor, max_new_tokens=1)
        self.runner = DiagnosisRunner(engine, COUNTS, build_grid_stimuli(COUNTS, 1, QUESTIONS[1]).train, directory)
        [self.pair] = build_grid_pairs(COUNTS, QUESTIONS[1], 1)
        self.digit_tokens = self.processor.tokenizer.convert_tokens_to_ids(list("0123456789"))

    def get_tokens(self, count):
        return list(self.runner.position.spellings[count])

    def build_inputs(self, stimulus, count):
        inputs = build_reference_inputs(self.processor, open_image(stimulus.load_image()), QUESTIONS[1])
        return append_reply_tokens(self.model, inputs, [*self.runner.position.reply_start, *self.get_tokens(count)])

    def compute_logits(self, stimulus, count, hooks=()):
        """Return the logits that predict each token of `count`, and the token after it."""
        with ExitStack() as stack:
            for module, hook in hooks:
                stack.enter_context(module.register_forward_pre_hook(hook))
            logits = self.model(**self.build_inputs(stimulus, count), use_cache=False).logits
        return logits[0, -len(self.get_tokens(count)) - 1 :]

    @torch.no_grad()
    def compute_log_prob(self, stimulus, count, hooks=()):
        probabilities, tokens = (
            self.compute_logits(stimulus, count, hooks).double().softmax(dim=-1),
            self.get_tokens(count),
        )
        ending = 1 - probabilities[-1, self.digit_tokens].sum()
        return float(probabilities[range(len(tokens)), tokens].log().sum() + ending.log())

    def build_gain_hooks(self, gains):
        """Return hooks that scale each head's output by `gains` of shape [layers, heads]."""
        layers = self.model.get_decoder().layers

        def create_hook(gain):
            return lambda _, args: (args[0].unflatten(-1, (HEADS, -1)) * gain[:, None]).flatten(-2)

        attending = [(layer, gain) for layer, gain in zip(layers, gains, strict=True) if hasattr(layer, "self_attn")]
        return [(layer.self_attn.o_proj, create_hook(gain)) for layer, gain in attending]


@pytest.fixture(scope="module", params=assign_family_tiers(WITH_IMAGE_KEYS))
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


@torch.no_grad()
def test_patches_equal_forward_hooks(case):
    [(_, scores)] = score_patches(case.runner, [case.pair])
    [(_, check_scores)] = score_checks(case.runner, [case.pair])
    donor, recipient, layers = case.pair.donor, case.pair.recipient, case.model.get_decoder().layers
    assert np.abs(scores["donor"] - scores["recipient"]).max() > 10 * TOLERANCES["atol"]
    last_entry = {"qwen3_vl": 2, "qwen3_vl_moe": 2, "gemma4": LAYERS - 1}.get(case.model.config.model_type, 0)
    positions = build_token_group_masks(case.runner, case.pair)

    def create_patch_hook(index, mask, states):
        def replace_states(_, args):
            return torch.where(mask[:, None], states[:, index], args[0]), *args[1:]

        return layers[index], replace_states

    for side, count in enumerate(case.pair.counts):
        np.testing.assert_allclose(check_scores["all"][side], case.compute_log_prob(donor, count), **TOLERANCES)
        np.testing.assert_allclose(check_scores["own"][side], case.compute_log_prob(recipient, count), **TOLERANCES)
        states = torch.tensor(compute_reference_states(case.model, case.build_inputs(donor, count))[0])
        for group, layer in product(GROUPS, range(LAYERS)):
            last = max(layer, last_entry) if group in ("objects", "background") else layer
            mask = torch.tensor([*positions[group].tolist(), *[group == "last"] * len(case.get_tokens(count))])
            hooks = [create_patch_hook(index, mask, states) for index in range(layer, last + 1)]
            expected = case.compute_log_prob(recipient, count, hooks)
            np.testing.assert_allclose(scores[group][layer, side], expected, **TOLERANCES)


def test_attributions_and_ablations_equal_head_gains(case):
    runner, stimulus = case.runner, case.pair.donor
    gains = torch.ones(LAYERS, HEADS, requires_grad=True)
    _, second, _ = case.compute_logits(stimulus, 27, case.build_gain_hooks(gains))
    _, seven = case.get_tokens(27)
    ending = second.index_fill(0, torch.tensor(case.digit_tokens), -torch.inf).max()
    # Both 2 and 27 begin with the same token, so only the second position tells them apart.
    (second[seven] - (second[seven] + ending) / 2).backward()
    np.testing.assert_allclose(np.nan_to_num(compute_head_attribution(runner, stimulus)), gains.grad, **TOLERANCES)
    gains = torch.ones(LAYERS, HEADS)
    gains[1, [0, 2]] = gains[3, 1] = 0
    request = runner.build_score_request(stimulus, COUNTS, ablate_heads({1: [0, 2], 3: [1]}))
    [(_, [result])] = runner.run_requests([stimulus], lambda _: [request])
    expected = [case.compute_log_prob(stimulus, count, case.build_gain_hooks(gains)) for count in COUNTS]
    np.testing.assert_allclose(result.log_probs, expected, **TOLERANCES)


@pytest.mark.parametrize("case", ["qwen3_vl"], indirect=True)
@pytest.mark.parametrize("analysis", ["diagnose", "explain"])
def test_backward_pass_frees_its_activations(case, analysis):
    runner, stimulus, references = case.runner, case.pair.donor, []
    output_layer = runner.engine.model.get_output_embeddings()
    with output_layer.register_forward_pre_hook(lambda _, inputs: references.append(weakref.ref(inputs[0]))):
        if analysis == "diagnose":
            compute_head_attribution(runner, stimulus)
        else:
            compute_attribution(runner.engine, runner.prepare_answer_input(stimulus), case.get_tokens(27), 0, [0], None)
    gc.collect()
    assert [reference() for reference in references] == [None]


@pytest.mark.parametrize("case", ["qwen3_vl"], indirect=True)
def test_layer_step_patches_same_layers(case):
    [(_, scores)], [(_, sampled)] = (score_patches(case.runner, [case.pair], step) for step in (1, 2))
    for group in GROUPS:
        np.testing.assert_allclose(sampled[group], scores[group][::2], **TOLERANCES)


@pytest.mark.parametrize("case", ["qwen3_vl"], indirect=True)
def test_attribution_is_equal_with_feature_cache(case, disk_cache, tmp_path):
    save_checkpoint(tmp_path, "qwen3_vl")
    engine = EngineFactory(validate_settings(model=str(tmp_path), max_new_tokens=1)).create_engine()
    runner = copy.copy(case.runner)
    runner.engine, feature_cache, engine.feature_cache = engine, engine.feature_cache, None
    expected = compute_head_attribution(runner, case.pair.donor)
    engine.feature_cache = feature_cache
    np.testing.assert_allclose(compute_head_attribution(runner, case.pair.donor), expected, **TOLERANCES)
    with engine.model.model.visual.register_forward_pre_hook(Mock(side_effect=AssertionError("cache miss"))):
        np.testing.assert_allclose(compute_head_attribution(runner, case.pair.donor), expected, **TOLERANCES)


def test_final_lens_layer_equals_model_logits(case):
    runner, stimulus = case.runner, case.pair.donor
    [(_, [forced, _])] = runner.run_requests([stimulus], partial(build_lens_requests, runner), [REPLY_STATES])
    logits = compute_lens_logits(runner, forced.arrays[REPLY_STATES.name])[:, -1]
    if cap := getattr(case.model.config.get_text_config(), "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)  # monotonic, so the lens's choices do not depend on it
    np.testing.assert_allclose(logits, case.compute_logits(stimulus, stimulus.count).detach(), **TOLERANCES)


def test_patch_transfers_states_between_rows(evaluate):
    recorders = [Recorder("states", "layer_input", "prompt"), Recorder("logits", "logits", "last")]
    rows = {"limit": None, "filters": ["factor=baseline", "prompt_level=P1"]}
    [donor] = evaluate(record=recorders, **rows | {"filters": [*rows["filters"], "count=9"]})
    [states], [logits] = donor.arrays("states").values(), donor.arrays("logits").values()
    rows["filters"].append("count=2")
    baseline, patched = evaluate(record=recorders[1], reweight=patch(states, layers=0), **rows)
    np.testing.assert_allclose(*patched.arrays("logits").values(), logits, **TOLERANCES)
    assert not np.allclose(*baseline.arrays("logits").values(), logits, **TOLERANCES)
    assert evaluate(record=recorders[1], reweight=patch(2 * states, layers=0), **rows)[1].folder != patched.folder
    with pytest.raises(UserError, match=f"states for {len(states) + 1} positions, and this prompt has {len(states)}"):
        evaluate(reweight=patch(np.concatenate([states, states[:1]]), layers=0), **rows)
    with pytest.raises(UserError, match="can only change positions from"):
        evaluate(reweight=patch(states, layers=0, queries="text"), **rows)
