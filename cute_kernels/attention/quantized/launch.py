"""An 8-bit call's kernels, and the memory between them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.bias import with_aligned_bias
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.block_mask.evaluate import SharedBits
from cute_kernels.attention.heuristics.common import needs_counter
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.quantized.config import FACTS, EncodeKernel
from cute_kernels.attention.options import check_counts
from cute_kernels.attention.quantized import tiles
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.plans import dtype_name

_ENCODED_WITH = "cu_seqlens_q", "cu_seqlens_k", "kv_valid"


def per_token(scales: Sequence[Any]) -> str:
    """As `EncodeKernel` has it."""
    pairs = zip("kv", scales[1:], strict=True)
    return "".join([name for name, x in pairs if x is not None and x.shape[1] != 1])


def prepare_kernels(
    gpu: Gpu,
    inputs: Sequence[Tensor],
    scales: Sequence[Any],
    precision: str,
    dtype: torch.dtype,
    options: Options,
) -> Callable[..., None]:
    """Gives `launch(inputs, scales, out, lse, scale, options)`, for any near lengths.

    Its tensors are as `EncodeKernel` and `forward.Kernels` take them, and `out` has `dtype`.
    """
    q, k, v = inputs
    if bits := SharedBits.of(gpu, q, k, options):
        inner = prepare_kernels(gpu, inputs, scales, precision, dtype, bits.like(options, q))
        return lambda inputs, *rest: inner(
            inputs, *rest[:-1], bits.apply(rest[-1], inputs[0], inputs[1], False)
        )
    batch, heads, q_len, k_len = len(q), q.shape[2], rounded(q.shape[1]), rounded(k.shape[1])
    shape = batch, heads, q_len, k_len
    check_counts(options, *shape)
    features = lists.features_of(options, k_len)
    dims = tiles.padded_dim(q.shape[3]), tiles.padded_dim(v.shape[3])
    scaled = "".join([name for name, x in zip("qkv", scales, strict=True) if x is not None])
    kinds = scaled, per_token(scales)
    config = tiles.fitted(
        gpu,
        dtype_name(dtype),
        dims,
        features,
        precision,
        "k" in kinds[1],
        1 in (q.itemsize, k.itemsize),
    )
    tile, dtypes = config.tile, tuple(dtype_name(x.dtype) for x in inputs)
    encoding = EncodeKernel(
        dtypes,
        *kinds,
        precision,
        *dims,
        tile.keys,
        gpu.arch,
        gpu.fp8_cores,
        features.only(*_ENCODED_WITH),
        config.in_steps,
    )
    encode, kernel = _prepare_encode(gpu, encoding), compiler.load(config, gpu.target)
    pick = lists.prepare(gpu, shape, options, features, (tile.queries, tile.keys), forward=True)
    planned = tuple(options.window), gpu.sm_count * (1 + (gpu.arch == 80)), 0
    claims = needs_counter(gpu, batch * heads * ceil_div(q_len, tile.queries), features)
    aligns_bias = config.bias_stages or lists.reads_bias(features, k_len)

    def launch(
        inputs: Any, scales: Any, out: Tensor, lse: Tensor, scale: float, options: Any
    ) -> None:
        encoded, (q, k, _) = encode(inputs, scales, scale, options), inputs
        counter = lse.new_empty(2) if claims else None
        numbers = scale, 0 if counter is None else counter.data_ptr(), *planned
        options = with_aligned_bias(options) if aligns_bias else options
        kernel(encoded, out, lse, numbers, options and pick(options, q, q.shape[1], k.shape[1]))

    return launch


def _prepare_encode(gpu: Gpu, config: EncodeKernel) -> Callable[..., tuple[Any, ...]]:
    """Its launch gives the fields of an `Encoded`."""
    kernel, pick = compiler.load(config, gpu.target), config.features.picker
    keys, facts = config.keys, (FACTS, config.width)

    def encode(inputs: Any, scales: Any, scale: float, options: Any) -> tuple[Any, ...]:
        q, k, _ = inputs
        (batch, q_len, heads, _), (_, k_len, kv_heads, _) = q.shape, k.shape
        sequences, slots = batch, ceil_div(k_len, keys)
        if options and options.cu_seqlens_q is not None:  # as `SeqlenInfo.slots` has them
            sequences = len(options.cu_seqlens_q) - 1
            slots = k_len // keys + sequences + 2
        blocks = batch, kv_heads, slots
        encoded = (
            q.new_empty((batch, heads, q_len, config.dim), dtype=torch.uint8),
            q.new_empty((batch, kv_heads, k_len, config.dim), dtype=torch.uint8),
            q.new_empty((*blocks, config.block_bytes), dtype=torch.uint8),
            rows := q.new_empty((batch, heads, q_len, FACTS), dtype=torch.float32),
            rows.new_empty((*blocks, keys)) if "k" in config.per_token else None,
        )
        floats = rows.new_empty((*blocks, *facts)), rows.new_empty((sequences, kv_heads, 1, *facts))
        given = tuple(inputs), tuple(scales) if config.scaled else None
        kernel(*given, encoded, *floats, scale, options and pick(options))
        return encoded

    return encode
