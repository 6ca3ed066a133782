"""Inference on a local model or an OpenAI-compatible server."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so the server backend never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
