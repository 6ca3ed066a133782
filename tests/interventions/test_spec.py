"""Parsing specs and building sweeps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eval.hooks.tokens import Layer, Tokens
from eval.interventions.spec import build_sweep, reweighting
from eval.models.architectures import REPLY
from vlm_count.errors import UserError


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("amplify", "amplify:factor=2"),
        (" Balance: layers=LATE, target=0.30 ", "balance:target=0.3,layers=late"),
        ("focus:heads=3,0-1,2,7,queries=all", "focus:heads=0-3,7"),
        ("amplify:factor=1e+1..3", "amplify:factor=10..3"),
        ("amplify:layers=even+suppress:layers=odd", "amplify:factor=2,layers=even+suppress:factor=0.5,layers=odd"),
    ],
)
def test_spec_has_canonical_text(spec, expected):
    assert str(reweighting(spec)) == expected


@pytest.mark.parametrize(
    ("name", "layers"),
    [("early", range(10)), ("middle", range(10, 19)), ("late", range(19, 28)), ("odd", range(1, 28, 2))],
)
def test_named_layers(name, layers):
    assert reweighting("focus", layers=name).steps[0].select_layers(28) == list(layers)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("boost", "Unknown reweighting 'boost'"),
        ("amplify:facter=2", "Did you mean 'factor'"),
        ("focus:factor=2", "Unknown key of focus"),
        ("amplify:2", "key=value"),
        ("amplify:factor=2,factor=3", "twice"),
        ("amplify:factor=1,5", "must be a number"),
        *((f"amplify:factor={value}", "factor must be from") for value in ("0", "-1", "nan", "inf", "2..0")),
        *((f"balance:target={value}", "between 0 and 1") for value in ("0", "1", "40")),
        ("amplify:layers=9-3", "smaller number first"),
        ("amplify:layers=0-999999999", "out of range"),
        ("amplify:layers=lat", "Did you mean 'late'"),
        ("amplify:queries=image", "Unknown queries"),
        ("amplify:control=turned", "does not fit"),
        ("nowhere.py:op", "no file nowhere.py"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(UserError, match=message):
        reweighting(spec)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda layer, tokens: 1.0, "must return 19 log-weights"),
        (lambda layer, tokens: tokens.is_image / 0, "NaN or"),
        (lambda layer, tokens: tokens.nothing, "AttributeError"),
        (lambda tokens: torch.zeros(len(tokens)), "TypeError"),
    ],
)
def test_faulty_operation_fails_dry_run(operation, message):
    with pytest.raises(UserError, match=message):
        build_sweep([operation], with_controls=False)


def test_parameter_without_default_is_required():
    def on_reply(layer, tokens, strength):
        return strength * tokens.is_reply

    [step] = reweighting(on_reply, strength=3).steps
    weights = step.compute_bias(Layer(0, 1), Tokens(2)).log_weights
    assert weights.tolist() == [3 * (slot == REPLY) for slot in range(5)]
    with pytest.raises(UserError, match="no default for strength"):
        reweighting(on_reply)


def test_paper_preset_and_controls():
    assert len(build_sweep(["paper"], with_controls=False)) == 5 * 4
    controls = [str(item) for item in build_sweep(["paper"], with_controls=True)[20:] if "layers" not in str(item)]
    assert controls == [
        "amplify:factor=2,control=question",
        "amplify:factor=2,control=random",
        "suppress:factor=0.5,control=question",
        "focus:control=question",
        "balance:target=0.4,control=question",
        *(f"mask:factor=2,background=0.5,control={name}" for name in ("shuffled", "turned", "uniform")),
    ]


SPEC_FRAGMENTS = [
    *("amplify", "mask", "balance", "factor=", "layers=", "heads="),
    *(":", ",", "+", "=", "..", "-", "2", "0.5", "late"),
]


@pytest.mark.slow
@given(st.lists(st.sampled_from(SPEC_FRAGMENTS), max_size=8).map("".join) | st.text(max_size=20))
def test_arbitrary_text_round_trips_or_raises(spec):
    for text in (spec, f"amplify:layers={spec}", f"mask:factor={spec}"):
        try:
            parsed = reweighting(text)
        except UserError:
            continue
        assert reweighting(str(parsed)) == parsed
