"""The feature cache: outputs of the vision tower on disk, keyed by everything that they depend on."""

import io
import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import torch
import xxhash
from more_itertools import map_reduce
from torch import Tensor, nn

from eval.compat import get_tensor_version
from eval.engine.cpu_kernels import get_cpu_vendor
from eval.engine.disk_cache import DiskCache
from vlm_count.hashing import compute_digest

FEATURE_VERSION = 1  # increment it when the content or the format of an entry changes
SAMPLES_PER_TENSOR = 16
STOCK_MODULE_PREFIXES = ("torch.nn.", "transformers.")


class FeatureCache:
    """The cached vision features of one model that the engine loaded itself, and which therefore has no user hooks.

    The key contains the tensors outside the decoder, and not the checkpoint. So an adapter or a fine-tuned copy shares
    the entries of its base model exactly if it changes only the decoder.

    Args:
        disk_cache: Stores the entries.
        model: The model.
        weights_digest: Identifies the checkpoint of `model`.
    """

    def __init__(self, disk_cache: DiskCache, model: Any, weights_digest: str) -> None:
        self.disk_cache, self.model, self.weights_digest = disk_cache, model, weights_digest
        self._tensor_stamp: object = None
        self._model_digest = ""

    def compute_keys(self, vision_inputs: list[dict[str, Any]]) -> list[str]:
        """Return a key for each image's `vision_inputs`, which reflect both its pixels and the processor's settings."""
        tensors = dict(_iter_vision_tensors(self.model))
        stamp = _compute_tensor_stamp(tensors)
        if stamp != self._tensor_stamp:  # an adapter may be injected, trained or merged after start-up
            self._tensor_stamp, self._model_digest = stamp, self._compute_model_digest(tensors)
        return [compute_digest([self._model_digest, _hash_values(inputs)]) for inputs in vision_inputs]

    def read_features(self, image_key: str, name: str) -> Any:
        """Return on the CPU what `write_features` stored for `image_key` and `name`, or None."""
        content = self.disk_cache.read_entry(compute_digest([image_key, name]))
        return content and torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def write_features(self, image_key: str, name: str, features: Any) -> None:
        """Store `features`, a tensor or plain containers of tensors, for `image_key` and `name`."""
        buffer = io.BytesIO()
        torch.save(features, buffer)
        self.disk_cache.write_entry(compute_digest([image_key, name]), buffer.getvalue())

    def _compute_model_digest(self, tensors: dict[str, Tensor]) -> str:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        # Tensors do not fully describe adapter layers, quantized layers, remote code or offloaded weights.
        modules = [module for part in list_vision_modules(self.model).values() for module in part.modules()]
        is_stock = all(type(module).__module__.startswith(STOCK_MODULE_PREFIXES) for module in modules)
        loaded_tensors = {name: tensor for name, tensor in tensors.items() if _is_hashable(tensor)}
        checkpoint = None if is_stock and len(loaded_tensors) == len(tensors) else self.weights_digest
        adapter_scales = [repr(module.scaling) for module in modules if hasattr(module, "lora_A")]
        weights = [_hash_values(loaded_tensors), checkpoint, adapter_scales]
        return compute_digest([FEATURE_VERSION, weights, config, describe_runtime(self.model)])


def describe_runtime(model: Any) -> list[str]:
    """Return the dtype, the kind of device and the library versions, which all affect the arithmetic of `model`."""
    device = model.device
    if device.type == "cuda":
        device_kind = torch.cuda.get_device_name(device)
    else:
        device_kind = f"{device.type} {get_cpu_vendor()} {torch.backends.cpu.get_cpu_capability()}"
    backends: Any = torch.backends  # its stubs lack `mkldnn.matmul`
    precision = backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
    return [str(model.dtype), device_kind, *precision, str(torch.__version__), version("transformers")]


def list_vision_modules(model: Any) -> dict[str, nn.Module]:
    """Return by name the parts of `model` other than its decoder and output layer, such as tower and projector."""
    decoder = model.get_decoder()
    return {name: module for name, module in model.base_model.named_children() if module is not decoder}


def _iter_vision_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    yield from model.base_model.named_parameters(recurse=False)  # such as LLaVA-NeXT's `image_newline`
    for name, module in list_vision_modules(model).items():
        yield from module.named_parameters(name)
        yield from module.named_buffers(name)


def _is_hashable(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _compute_tensor_stamp(tensors: dict[str, Tensor]) -> object:
    """Return a cheap value that changes with `tensors`. PEFT merges through `.data`, which only the samples show."""
    versions = [(name, id(tensor), get_tensor_version(tensor)) for name, tensor in tensors.items()]
    samples = [
        tensor.detach().flatten()[:: 1 + tensor.numel() // SAMPLES_PER_TENSOR].float()
        for tensor in filter(_is_hashable, tensors.values())
    ]
    samples_by_device = map_reduce(samples, lambda sample: str(sample.device), reducefunc=torch.cat)
    return versions, _hash_values(samples_by_device)


def _hash_values(values: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_128()
    for name, value in sorted(values.items()):
        if torch.is_tensor(value):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            digest.update(f"{name} {value!r}".encode())
    return digest.hexdigest()
