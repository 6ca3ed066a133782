"""`--filter`, `--limit`, and the cache of image digests."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataset_builder import build_dataset
from eval.config import RowSettings
from eval.data import digests
from eval.data.loader import load_samples, open_source
from eval.data.selection import filter_rows, sample_crossed_design
from tests.conftest import shrink_main
from vlm_count.errors import UserError


@pytest.fixture(scope="module")
def table(dataset):
    return open_source(RowSettings(dataset=str(dataset))).table


def test_crossed_sample_covers_every_factor(table):
    rows = sample_crossed_design(table, 30)
    assert len(rows) == 150
    assert sorted(set(rows["count"])) == [5, 15, 25, 35, 45]
    assert rows.groupby("factor")["level"].nunique().to_dict() == dict.fromkeys(table["factor"], 1)


@pytest.mark.slow
@given(limit=st.integers(1, 2100))
def test_any_limit_gives_crossed_sample(table, limit):
    rows = sample_crossed_design(table, limit)
    images = rows["image_id"].nunique()
    assert 0.66 * min(limit, 2000) <= images <= limit
    assert len(rows) == 5 * images
    assert images == rows["layout_id"].nunique() * rows.groupby(["factor", "level"]).ngroups
    assert "baseline" in set(rows["factor"])


def test_filters_combine_and_normalize_names(table):
    rows = filter_rows(table, ["Level = Light_Gray, red,", "count=3,40", "prompt_level=p2"])
    assert len(rows) == 4 * 2
    assert len(filter_rows(table, [f"question={table['question'][0]}"])) == 2000


@pytest.mark.parametrize(
    ("filters", "counts"),
    [
        ("count=1-3", [1, 2, 3]),
        ("count=0 – 2,7,49-", [1, 2, 7, 49, 50]),
        ("count_bucket=0-9", range(1, 10)),  # a value, though it looks like a range
        ({"count": range(48, 60), "factor": "baseline"}, [48, 49, 50]),
        ({"count": [3, 5]}, [3, 5]),
        ({"count": 4}, [4]),
    ],
)
def test_filters_accept_ranges_and_dicts(table, filters, counts):
    assert set(filter_rows(table, RowSettings(filters=filters).filters)["count"]) == set(counts)


def test_range_filter_parses_text_cells():
    table = pd.DataFrame({"size": ["2", "10", "9.5", None, "large", "100"]})
    assert list(filter_rows(table, ["size=2-10"])["size"]) == ["2", "10", "9.5"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (["count=5-1"], "runs backwards"),
        (["count=60-70"], "No row passes"),
        (["factor=1-5"], "Unknown factor value"),
        (["facter=baseline"], "Did you mean 'factor'"),
        (["level=red,bleu"], "Did you mean 'blue'"),
        (["baseline"], "COLUMN=A,B"),
        (["factor=baseline", "level=red"], "No row passes"),
    ],
)
def test_invalid_filters_name_the_cause(table, filters, message):
    with pytest.raises(UserError, match=message):
        filter_rows(table, filters)


@pytest.mark.slow
def test_digest_cache_follows_file_changes(tmp_path, monkeypatch):
    shrink_main(monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    [first], [second] = (build_dataset(tmp_path / str(seed), seed=seed) for seed in (1, 2))

    def compute_fingerprint(seed, **options):
        return load_samples(RowSettings(dataset=str(tmp_path / str(seed)), **options)).fingerprint

    option_sets = [{}, {"limit": 10}, {"columns": {"image": "mask", "mask": "image"}}]
    uncached, other = [compute_fingerprint(1, **options) for options in option_sets], compute_fingerprint(2)
    monkeypatch.setattr(digests, "MIN_ROWS_TO_CACHE", 1)
    assert [compute_fingerprint(1, **options) for options in option_sets] == uncached
    with monkeypatch.context() as patch:
        patch.delattr(digests, "decode_image")
        assert [compute_fingerprint(1, **options) for options in option_sets] == uncached
    (tmp_path / "1" / first.data_file).write_bytes((tmp_path / "2" / second.data_file).read_bytes())
    assert compute_fingerprint(1) == other != uncached[0]
