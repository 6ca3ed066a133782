"""Run vision-language models on vlm-count, and score them."""

import lazy_loader

from vlm_count.logs import configure_package_logger

configure_package_logger(__name__)

# The names in `__init__.pyi` are imported on first use, which keeps `--help` quick and the leaderboard free of torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
