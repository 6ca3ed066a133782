"""Names and limits that commands need before any heavy import."""

DEFAULT_DIRECTORY = "vlm-count"
WORK_DIRECTORY = ".vlm-count"  # identifies the builder's output; `datasets` ignores hidden directories
DEFAULT_SEED = 0
MAIN = "main"
ALL = "all"  # selects every config
SPLIT, TRAIN = "test", "train"
SPLITS = (SPLIT, TRAIN)
MAX_LAYOUTS_PER_COUNT = 1000  # ten million rows
MAX_IMAGES = 2_000_000  # in a split of a design: as many as `main` can have
