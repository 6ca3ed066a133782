"""A function's digest covers its behaviour, so that a changed function never reuses stored results."""

import sys

import pytest

from eval.plugins import compute_callable_digest


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_digest_ignores_lazy_import_state():
    names = {"__name__": "custom"}
    exec("lazy import math\nlazy from fractions import Fraction\ndef f(x): return math.sqrt(x) * Fraction(1, 2)", names)
    before = compute_callable_digest(names["f"])
    assert names["f"](4) == 1
    assert compute_callable_digest(names["f"]) == before


def test_digest_covers_globals_of_nested_code():
    names = {"__name__": "custom", "SCALE": 1}
    exec("def f(values): return sum(SCALE * value for value in values)", names)
    before = compute_callable_digest(names["f"])
    names["SCALE"] = 2
    assert compute_callable_digest(names["f"]) != before
