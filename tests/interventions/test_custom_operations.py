"""User-defined operations: wrapped built-ins, operations tied to one model's sizes, and those that read a file."""

from functools import partial

import pytest
import torch

from eval import reweighting
from eval.hooks.tokens import Layer, Tokens
from eval.interventions import operations
from eval.interventions.spec import build_sweep
from eval.models.architectures import FIRST_IMAGE
from vlm_count.errors import UserError


def get_replies(stored):
    return list(stored.predictions["reply"])


@pytest.mark.slow
def test_wrapped_balance_matches_builtin(evaluate):
    def wrapped(layer, tokens):
        return operations.balance(layer, tokens, target=0.3)

    _, built_in, custom, focus = evaluate(reweight=[partial(operations.balance, target=0.3), wrapped, "focus"])
    assert built_in.run.reweight == "balance:target=0.3"
    assert get_replies(custom) == get_replies(built_in) != get_replies(focus)
    assert len(custom.run.control_ids) == 1, "a random control would be the same operation"


@pytest.mark.slow
def test_custom_name_never_shadows_builtin(evaluate):
    def neutral(layer, tokens):
        return tokens.is_image * 3.0

    _, stored = evaluate(reweight=neutral, limit=1)
    assert (stored.run.reweight, stored.run.role) == ("own_neutral", "reweighting")


@pytest.mark.slow
def test_dry_run_uses_model_layer_count(evaluate):
    gains = [0.0, 2.0, 0.0, 0.0]
    custom = [lambda layer, tokens: gains[layer.index] * tokens.is_image]
    baseline, stored, built_in = evaluate(reweight=[*custom, f"amplify:factor={torch.e**2},layers=1"])
    assert get_replies(stored) == get_replies(built_in) != get_replies(baseline)
    gains.pop()
    with pytest.raises(UserError, match="IndexError"):
        evaluate(reweight=custom)


def knock_out_every_third(layer, tokens):
    return torch.where(tokens.is_image & (torch.arange(len(tokens)) % 3 == 1), -torch.inf, 0.0)


def knock_out_image(layer, tokens):
    return torch.where(tokens.is_image, -torch.inf, 0.0)


@pytest.mark.slow
def test_knockout_controls_match_strength(evaluate):
    runs = evaluate(reweight=[knock_out_every_third, knock_out_image], controls=True, limit=1)
    assert [stored.run.control_name for stored in runs[3:]] == ["question", "random", "question"]
    real, _, random = (
        item.steps[0].compute_bias(Layer(0, 1), Tokens(30)).log_weights[FIRST_IMAGE:].tolist()
        for item in build_sweep([knock_out_every_third], with_controls=True)
    )
    assert sorted(random) == sorted(real)
    assert random != real


@pytest.mark.slow
def test_data_file_change_changes_run_id(evaluate, tmp_path):
    gain, code = tmp_path / "gain.txt", tmp_path / "ops.py"
    code.write_text(f"def op(layer, tokens):\n    return float(open({str(gain)!r}).read()) * tokens.is_image\n")
    ids = []
    for text in ("1", "2", "1"):
        gain.write_text(text)
        ids.append(evaluate(reweight=f"{code}:op", limit=1)[1].run.run_id)
    assert ids[0] == ids[2] != ids[1]


def test_options_override_partial_keywords():
    assert str(reweighting(partial(operations.amplify, factor=3), layers="late")) == "amplify:factor=3,layers=late"
