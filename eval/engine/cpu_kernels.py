"""Faster CPU kernels for linear layers and attention, where torch's defaults are far below the CPU's peak rate."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from eval.compat import apply_mkldnn_linear, get_half_precision_checks

MIN_SCORES_FOR_PER_HEAD_ATTENTION = 512 * 512  # for each key head; with fewer, the fused kernel is as fast
ROWS_PER_BLOCK = 1024  # of scores, which then stay in the CPU cache
CAUSAL_QUERIES_PER_BLOCK = 384  # smaller blocks skip more of the masked keys
MIN_ROWS_TO_REPACK = 16  # with fewer, repacking the weights costs more than it saves
MIN_ROWS_TO_UPCAST = 8  # likewise
MIN_AVX2_WEIGHT_COUNT = 500_000  # of a layer; there oneDNN gains with any number of rows, and below it MKL is faster
MAX_THREADS_FOR_PER_HEAD_ATTENTION = 8  # one head is too little work for more
ONEDNN_DTYPES = (torch.float32, torch.bfloat16)
MATMUL_FUNCTIONS = (functional.linear, functional.scaled_dot_product_attention, torch.conv2d, torch.conv3d)


def enable_fast_kernels(model: Any) -> AbstractContextManager[Any]:
    """Return a context manager that selects the fastest kernels for the device and dtype of `model`."""
    if model.device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return nullcontext()
    native_checks = get_half_precision_checks()
    if model.dtype in native_checks and not native_checks[model.dtype]():
        return _Float32MatmulMode(model.dtype)
    instruction_set, is_amd = torch.backends.cpu.get_cpu_capability(), get_cpu_vendor() == "AMD"
    if instruction_set == "AVX512":
        return _OneDnnMode(with_attention=is_amd and torch.get_num_threads() <= MAX_THREADS_FOR_PER_HEAD_ATTENTION)
    # A mode slows every other operator a little, so it needs a layer that gains.
    if instruction_set == "AVX2" and is_amd and _has_large_layer(model):
        return _OneDnnMode(with_attention=False, min_rows=1, min_weight_count=MIN_AVX2_WEIGHT_COUNT)
    return nullcontext()


def _has_large_layer(model: Any) -> bool:
    return any(weight.numel() >= MIN_AVX2_WEIGHT_COUNT for weight in model.parameters())


@cache
def get_cpu_vendor() -> str:
    """Return the first word of the CPU's name, such as "AMD". With the instruction set, it selects the kernels."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # absent in older releases
    return str(capabilities.get("cpu_name", "")).partition(" ")[0]


def should_attend_per_head(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> bool:
    """Return whether `attend_per_head` beats SDPA on `query`, `key`, `value`, `attn_mask` and `options`."""
    if options.get("dropout_p") or query.ndim != 4 or len(query) != len(key):
        return False
    if attn_mask is None and query.shape[2] != key.shape[2]:
        return False
    return query.shape[1] // key.shape[1] * query.shape[2] * key.shape[2] >= MIN_SCORES_FOR_PER_HEAD_ATTENTION


def attend_per_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Compute SDPA with oneDNN, for one key head and one block of its queries at a time.

    `query`, `key`, `value`, `attn_mask`, `is_causal` and `scale` are as for `scaled_dot_product_attention`.
    A vision tower's scores keep the model's dtype, as in eager attention. A decoder's can be too large for that.
    """
    is_masked = is_causal or attn_mask is not None
    dtype = torch.float32 if is_masked else query.dtype
    batch_size, head_count, length, width = query.shape
    group_size = head_count // key.shape[1]
    queries = query.to(dtype) * (width**-0.5 if scale is None else scale)
    keys, values = key.to(dtype).contiguous(), value.transpose(2, 3)
    output = value.new_empty(batch_size, length, head_count, value.shape[-1]).transpose(1, 2)  # as callers reshape it
    block_size = max(1, min(ROWS_PER_BLOCK // group_size, CAUSAL_QUERIES_PER_BLOCK if is_masked else length))
    for start in range(0, length, block_size):
        block = slice(start, min(start + block_size, length))
        bias = (
            _build_block_bias(attn_mask, block, (batch_size, head_count, length, key.shape[2])) if is_masked else None
        )
        key_range = slice(None if bias is None else bias.shape[-1])
        block_values = values[..., key_range].contiguous()
        for row, key_head in product(range(batch_size), range(key.shape[1])):
            head_index = row, slice(key_head * group_size, (key_head + 1) * group_size)
            scores = apply_mkldnn_linear(
                queries[(*head_index, block)], keys[row, key_head, key_range]
            )  # [group, block, keys]
            if bias is not None:
                scores += bias[head_index]
            output[(*head_index, block)] = apply_mkldnn_linear(
                scores.softmax(dim=-1).to(value.dtype), block_values[row, key_head]
            )
    if (
        attn_mask is not None
        and (is_fully_masked := _to_additive_mask(attn_mask.amax(dim=-1, keepdim=True)).isinf()).any()
    ):
        output.masked_fill_(is_fully_masked, 0)  # as the fused kernel does for padding, where softmax gives NaN
    return output


def _build_block_bias(mask: Tensor | None, block: slice, shape: tuple[int, int, int, int]) -> Tensor:
    """Return [batch, heads, block, keys up to the last that is visible to the block]. A None `mask` means causal."""
    if mask is None:
        bias = torch.full((block.stop - block.start, block.stop), -torch.inf).triu_(block.start + 1)
    else:
        bias = _to_additive_mask(mask.expand(*mask.shape[:-2], *shape[2:])[..., block, :])
        is_visible = bias.flatten(0, -2).amax(dim=0) > -torch.inf
        bias = bias[..., : len(is_visible) - int(is_visible.flip(0).byte().argmax())]
    return bias.expand(*shape[:2], -1, -1)


def _to_additive_mask(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()


class _OneDnnMode(TorchFunctionMode):
    """torch sends float32 layers and fused attention to MKL, which is slower than oneDNN on AMD CPUs.

    A linear layer goes to oneDNN if it has `min_weight_count` weights and its input has `min_rows` rows. With
    `with_attention`, so do large attention calls.
    """

    def __init__(self, with_attention: bool, min_rows: int = MIN_ROWS_TO_REPACK, min_weight_count: int = 0) -> None:
        super().__init__()
        self.with_attention, self.min_rows, self.min_weight_count = with_attention, min_rows, min_weight_count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, needs_gradient = kwargs or {}, torch.is_grad_enabled()
        if func is functional.linear and len(args) == 3 and self._should_repack_weights(args[0], args[1]):
            if not needs_gradient:
                return apply_mkldnn_linear(*args)
            if not any(tensor is not None and tensor.requires_grad for tensor in args[1:]):
                return _FrozenLinear.apply(*args)
        if func is functional.scaled_dot_product_attention and self.with_attention and not needs_gradient:
            is_supported = len(args) == 3 and args[0].is_cpu and args[0].dtype in ONEDNN_DTYPES
            if is_supported and should_attend_per_head(*args, **kwargs):
                return attend_per_head(*args, **kwargs)
        return func(*args, **kwargs)

    def _should_repack_weights(self, inputs: Tensor, weight: Tensor) -> bool:
        is_large = weight.numel() >= self.min_weight_count
        return (
            is_large
            and inputs.dtype in ONEDNN_DTYPES
            and _is_large_cpu_linear(inputs, weight, inputs.dtype, self.min_rows)
        )


class _FrozenLinear(torch.autograd.Function):
    """Adds the gradient of the inputs, but not of the weights, to oneDNN's linear operator, which has neither."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        """Apply `weight` and `bias` to `inputs`, and save the weight in `context`."""
        context.save_for_backward(weight)
        return apply_mkldnn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Propagate `gradient` to the inputs, with the weight saved in `context`."""
        return apply_mkldnn_linear(gradient, context.saved_tensors[0].T), None, None


class _Float32MatmulMode(TorchFunctionMode):
    """A CPU with no half-precision instructions emulates them, several times slower than float32.

    Half-precision kernels also accumulate in float32 and round the result once, so this is the same arithmetic.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in MATMUL_FUNCTIONS or len(args) < 2 or not args[0].is_cpu or args[0].dtype != self.dtype:
            return func(*args, **kwargs)
        if func is functional.linear and not _is_large_cpu_linear(args[0], args[1], self.dtype, MIN_ROWS_TO_UPCAST):
            return func(*args, **kwargs)
        result = func(
            *map(self._upcast_value, args), **{name: self._upcast_value(value) for name, value in kwargs.items()}
        )
        return result.to(self.dtype)

    def _upcast_value(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == self.dtype else value


def _is_large_cpu_linear(inputs: Tensor, weight: Tensor, dtype: torch.dtype, min_rows: int) -> bool:
    is_supported = type(weight) is torch.nn.Parameter and inputs.is_cpu and inputs.dtype == weight.dtype == dtype
    return is_supported and inputs.numel() >= min_rows * inputs.shape[-1]
