"""The split of an expensive test of every model family between `make test` and `make acceptance`."""

import pytest

# These cover mRoPE, features added in later layers, recurrent layers, sliding windows, shared keys and tiles.
CORE_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "smolvlm", "llava_next")


def assign_family_tiers(families, *other_values):
    """Return the parameters (family, *other_values) of each of `families`. Only core ones run in `make test`."""
    return [
        pytest.param(family, *other_values, marks=() if family in CORE_FAMILIES else pytest.mark.acceptance)
        for family in families
    ]
