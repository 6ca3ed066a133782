"""Batch limits from the available memory, and detection of out-of-memory errors."""

import ctypes
import platform
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

CACHE_MEMORY_FRACTION = 0.4  # of free memory; the rest is for activations and for copies while caches are joined
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "alloc_failed", "invalid buffer size")


@dataclass(frozen=True)
class BatchLimits:
    """Upper bounds on the work that runs at once."""

    requests: int  # in flight
    pixel_values: int  # in one pass of the vision tower
    tokens: int  # in one pass over prompts

    def halve(self) -> BatchLimits:
        """Return half of each limit, with at least one request."""
        return BatchLimits(max(1, self.requests // 2), self.pixel_values // 2, self.tokens // 2)


# A CPU reaches full speed at about a thousand tokens per pass, so a larger pass only costs memory.
CPU_LIMITS = BatchLimits(requests=160, pixel_values=3_200_000, tokens=1024)
ACCELERATOR_LIMITS = BatchLimits(requests=640, pixel_values=32_000_000, tokens=8192)


def get_device_limits(model: Any) -> BatchLimits:
    """Return the limits for the device type of `model`, regardless of free memory."""
    return CPU_LIMITS if model.device.type == "cpu" else ACCELERATOR_LIMITS


def compute_batch_limits(model: Any, tokens_per_request: int, batch_size: int | None) -> BatchLimits:
    """Limit the requests to `batch_size`, or if None, to as many caches of `tokens_per_request` as fit for `model`."""
    limits = get_device_limits(model)
    bytes_per_request = tokens_per_request * _compute_cache_bytes_per_token(model)
    max_requests = int(CACHE_MEMORY_FRACTION * _get_free_bytes(model) / bytes_per_request)
    return replace(limits, requests=batch_size or max(1, min(limits.requests, max_requests)))


def keep_freed_memory() -> None:
    """Stop glibc from returning a layer's freed tensors to the system, or the next layer faults the same pages in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum; larger tensors are still returned at once
        mallopt(M_TRIM_THRESHOLD, 1 << 30)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    message = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        text in message for text in OUT_OF_MEMORY_MESSAGES
    )


def _get_free_bytes(model: Any) -> int:
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if not gpus:
        return int(psutil.virtual_memory().available)
    cuda = torch.cuda
    # Layers, and so the cache, are spread evenly: the fullest GPU sets the limit.
    return len(gpus) * min(
        cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu) for gpu in gpus
    )


def _compute_cache_bytes_per_token(model: Any) -> int:
    text_config = model.config.get_text_config(decoder=True)
    # Gemma 4's head size varies by layer, and reading it from the decoder's config raises.
    layer_configs = text_config.per_layer_config if hasattr(text_config, "num_hidden_layers") else [text_config] * 32
    return int(2 * sum(map(_get_key_width, layer_configs)) * model.dtype.itemsize)


def _get_key_width(layer_config: Any) -> int:
    width, head_count = getattr(layer_config, "hidden_size", 4096), getattr(layer_config, "num_attention_heads", 1)
    key_head_count = getattr(layer_config, "num_key_value_heads", None) or head_count
    return int(key_head_count * (getattr(layer_config, "head_dim", 0) or width // head_count))
