"""Exception summaries."""

import pytest

from vlm_count.errors import UserError, summarize_exception


def attach_cause(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "summary"),
    [
        (
            ValueError("Error(s) in loading:\n\tsize mismatch for lm_head"),
            "Error(s) in loading: size mismatch for lm_head",
        ),
        (ImportError("\nIt requires the\nav library.\n"), "It requires the av library."),
        (
            attach_cause(ImportError("Could not import X."), OSError("libfoo is missing")),
            "Could not import X. (libfoo is missing)",
        ),
        (attach_cause(OSError("Cannot open it: disk full"), OSError("disk full")), "Cannot open it: disk full"),
        (attach_cause(UserError("Explained."), KeyError("x")), "Explained."),
        (TimeoutError(), "TimeoutError"),
    ],
)
def test_summary_is_one_line_with_cause(error, summary):
    assert summarize_exception(error) == summary


def test_truncation_never_splits_secret():
    for padding in range(160, 180):
        summary = summarize_exception(ValueError("a " * padding + "sk-secret-key " + "b " * 500))
        assert len(summary) <= 350
        assert "sk" not in summary.replace("sk-secret-key", "***")
