"""Device selection, and the assignment of a model's weights to GPUs."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from eval.distributed import get_local_rank
from vlm_count.errors import UserError, summarize_exception

logger = logging.getLogger(__name__)

ANY_GPUS = torch.device("cuda")
FIRST_GPU_DEVICE_FILE = Path("/dev/nvidia0")
# Weights may use this fraction of a GPU's free memory, less RESERVED_BYTES. The rest is for caches and activations.
WEIGHTS_MEMORY_FRACTION, RESERVED_BYTES = 0.9, 2 << 30
CUDA_ERRORS = (RuntimeError, AssertionError)  # a torch built without CUDA raises AssertionError


def select_device(name: str) -> torch.device:
    """Return the device for `name`, which is "auto" or a torch device string.

    Raises:
        UserError: The device is unusable, or `name` is "auto" and CUDA fails on a machine with a GPU.
    """
    if name in ("auto", "cuda") and torch.cuda.is_available() and (rank := get_local_rank()) is not None:
        return torch.device("cuda", rank % torch.cuda.device_count())
    if name != "auto":
        try:
            return torch.empty(0, device=name.lower()).device
        except CUDA_ERRORS as error:
            raise UserError(f"The device {name!r} cannot be used: {summarize_exception(error)}") from None
    if torch.cuda.is_available():
        return ANY_GPUS
    # The driver counts GPUs even if CUDA cannot initialize. torch warns only once, so its warning may be lost.
    if torch.cuda.device_count():
        raise _create_unusable_gpu_error(describe_cuda_failure())
    if FIRST_GPU_DEVICE_FILE.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:  # a job scheduler may hide the GPU
        logger.warning(f"Running on the CPU, though this machine has an NVIDIA GPU: {describe_cuda_failure()}")
    return torch.device("mps" if torch.mps.is_available() else "cpu")


def describe_cuda_failure() -> str:
    """Return the reason why CUDA is unavailable."""
    try:
        torch.cuda.init()
    except CUDA_ERRORS as error:
        return summarize_exception(error)
    return "torch finds no CUDA device."


def check_cuda_kernels(device: torch.device) -> None:
    """Raise `UserError` if torch has no kernels for `device`, which would otherwise fail only after loading."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).item()
    except CUDA_ERRORS as error:
        if device == ANY_GPUS and "out of memory" in str(error):  # another GPU may be free
            return
        raise _create_unusable_gpu_error(summarize_exception(error)) from None


def _create_unusable_gpu_error(cause: str) -> UserError:
    return UserError(
        f"This machine has a GPU, but torch {torch.__version__} cannot use it: {cause}\n"
        "Update the driver, or install a torch that is built for this driver and GPU. "
        "To run on the CPU instead, pass --device cpu."
    )


def build_device_arguments(device: torch.device, config: Any, dtype: str, trust_remote_code: bool) -> dict[str, Any]:
    """Return the `device_map` and `max_memory` arguments of `from_pretrained`.

    The GPUs of a sharded model run sequentially, so it gets the fewest GPUs on which its weights fit.

    Args:
        device: The result of `select_device`.
        config: The model's config.
        dtype: The name of the weights' dtype.
        trust_remote_code: Whether the model's class may come from the checkpoint.
    """
    if device != ANY_GPUS:
        return {"device_map": str(device)}
    if torch.cuda.device_count() == 1:
        return {"device_map": "auto"}
    weight_bytes = estimate_weight_bytes(config, dtype, trust_remote_code)
    free_bytes = {}
    for index in range(torch.cuda.device_count()):  # querying a GPU allocates memory on it, so stop at the first fit
        free_bytes[index] = _get_free_bytes(index)
        if _compute_weight_capacity(free_bytes[index]) >= weight_bytes:
            return {"device_map": f"cuda:{index}"}
    max_memory = {}
    for index in sorted(free_bytes, key=free_bytes.__getitem__, reverse=True):
        max_memory[index] = free_bytes[index]
        # The shards are equally large, and this GPU has the least free memory of those selected.
        if len(max_memory) * _compute_weight_capacity(free_bytes[index]) >= weight_bytes:
            return {"device_map": "auto", "max_memory": max_memory}
    return {"device_map": "auto"}


def _get_free_bytes(device_index: int) -> int:
    try:
        return torch.cuda.mem_get_info(device_index)[0]
    except RuntimeError:  # the GPU is full, or in exclusive use by another process
        return 0


def _compute_weight_capacity(free_bytes: int) -> float:
    return WEIGHTS_MEMORY_FRACTION * free_bytes - RESERVED_BYTES


def estimate_weight_bytes(config: Any, dtype: str, trust_remote_code: bool) -> int:
    """Return the size of the weights of `config` in `dtype`, allowing for quantized linear layers.

    The model is built on the meta device, with the checkpoint's code if `trust_remote_code` is true.
    """
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    full_bits = 8 * getattr(torch, dtype).itemsize
    linear_bits, head = _get_quantization_bits(config) or full_bits, model.get_output_embeddings()
    linear_parameter_count = sum(
        layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not head
    )
    return (
        int(linear_parameter_count * linear_bits + (model.num_parameters() - linear_parameter_count) * full_bits) // 8
    )


def _get_quantization_bits(config: Any) -> int | None:
    """Return the bits per quantized weight, or None for an unknown scheme, which then counts at full size."""
    scheme = dict(getattr(config, "quantization_config", None) or {})
    if scheme.get("load_in_4bit"):
        return 4
    return 8 if scheme.get("load_in_8bit") else scheme.get("bits")


def warn_if_offloaded(model: Any) -> None:
    """Log a warning if part of `model` is offloaded to the CPU or to disk."""
    devices = set(getattr(model, "hf_device_map", {}).values())
    if len(devices) > 1 and devices & {"cpu", "disk"}:
        logger.warning(
            "The model does not fit in the free GPU memory. Part of it is copied in for each pass, which is slow."
        )
