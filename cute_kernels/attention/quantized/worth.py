"""Which calls get the precision that was asked for, on a cache or in a whole model."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.quantized.config import CODES, MAX_DIM
from cute_kernels.attention.quantized.tiles import padded_dim
from cute_kernels.reference.quantized_attention import rounds_on_cache
from cute_kernels.runtime.gpu import Gpu

# By the padded head dim: the keys that each query must see in self-attention, on an H100.
BREAK_EVEN = {64: 6_000, 128: 4_000, 192: 4_000, 256: 4_000}
WITH_BIAS = {128: 20_000, 192: 20_000, 256: 4_000}  # its softmax takes exponentials
LEAST_SCORES = 2**28  # which outlast the host's work


def check_precision(precision: Any) -> None:
    if precision not in (None, *CODES):
        raise ValueError(f'precision is {precision!r}; it must be "int8", "fp8" or None')


def check_cores(gpu: Gpu, precision: Any) -> None:
    if precision == "fp8" and not gpu.fp8_cores:
        raise ValueError('precision is "fp8", which takes an sm_89 or newer GPU; use "int8" here')


def suits_cache(gpu: Gpu, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether a call asks for a precision, and the tensor cores take its cache as it is."""
    has_cores = gpu.fp8_cores or k.dtype == torch.int8
    return has_cores and rounds_on_cache(options.precision, k, v, options.indices)


def gains(q: Tensor, k: Tensor, v: Tensor, others: Any, seen: Any) -> bool:
    """For (..., heads, seq, dim), of which a query sees about `seen` keys."""
    tensors = [x for x in (q, k, v, *others) if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    dims = padded_dim(q.shape[-1]), padded_dim(v.shape[-1])
    has_bias = any(x.is_floating_point() and x.ndim > 1 for x in tensors[3:])
    least = (WITH_BIAS if has_bias else BREAK_EVEN).get(int(min(dims)))
    if max(dims) > MAX_DIM or least is None:
        return False
    queries, keys = math.prod(q.shape[:-1]), math.prod(v.shape[:-1])
    # A key and its value take three times as long to round as a query.
    return bool(queries * seen > max(least * (queries + 3 * keys) // 4, LEAST_SCORES))


def keys_seen(q_len: Any, k_len: Any, causal: Any, window: Any = None) -> Any:
    """By the average query."""
    left, right = window or (None, None)
    if left is not None and (causal or right is not None):
        return min(left + 1 + (0 if causal else right), keys_seen(q_len, k_len, causal))
    if not causal:
        return k_len
    return min(q_len, k_len) // 2 if causal == "top_left" else k_len - min(q_len, k_len) // 2
