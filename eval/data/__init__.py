"""Dataset loading: from a path, a Hub id or a `datasets.Dataset` to the samples of a run."""
