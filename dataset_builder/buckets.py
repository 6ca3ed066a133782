"""Counts in buckets of ten. The grid's largest count, 50, joins the bucket below it."""


def get_bucket_start(count: int) -> int:
    """Return the lowest count of the bucket of `count`."""
    return 40 if count == 50 else count // 10 * 10


def format_count_bucket(count: int) -> str:
    """Return the label of the bucket of `count`, such as "10-19"."""
    start = get_bucket_start(count)
    return {40: "40-50", 50: "51-59"}.get(start, f"{start}-{start + 9}")
