"""Attention by indices that also gives each row's largest score, as FlashMLA's prefill does."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention import kvcache_launch
from cute_kernels.attention.forward import results_of
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kvcache_checks import Operands, check_indices, is_latent, validate
from cute_kernels.attention.options import check_scale
from cute_kernels.attention.repack import roughly
from cute_kernels.runtime.checks import as_float, check_operands, check_tensors
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.invariance import MODE, refuse
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, shared, signature


def sparse_with_max_logits(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, scale: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`flash_attention_kvcache`'s results for full 16-bit caches, then the scores like the LSE."""
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache, indices=indices)
    check_indices(indices, q, Options())
    if indices.shape[-1] == 0:
        indices = indices.new_full((*indices.shape[:-1], 1), -1)
    lengths = q.new_full(q.shape[:1], kvcache_launch.MAX_INDEX, dtype=torch.int32)
    indices = kvcache_launch.as_int32(indices)
    return op(q, k_cache, v_cache, lengths, indices, as_float("scale", scale))


def _call(inputs: tuple[Any, ...], max_logits: Tensor | None) -> tuple[Operands, Cache, Options]:
    q, k_cache, v_cache, lengths, indices, scale = inputs
    options = Options(scale=scale, indices=indices, max_logits=max_logits)
    return Operands(q, k_cache, v_cache, None, None), Cache(lengths), options


def _key(*inputs: Any) -> Hashable:
    is_shared = inputs[1].data_ptr() == inputs[2].data_ptr()
    return *map(signature, inputs[:5]), is_shared, math.isfinite(inputs[5])


def _likeness(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, indices: Tensor, _: Any
) -> Hashable:
    tensors = [roughly(x, False) for x in (q, k, v)]
    return *tensors, is_latent(k, v), indices.shape[2], indices.is_neg()


def _check(*inputs: Any) -> list[Result]:
    check_operands(q=inputs[0], k_cache=inputs[1], v_cache=inputs[2])
    validate(*_call(inputs, None))
    check_scale(inputs[5])
    if MODE.is_on:
        refuse("attention with max_logits", "use flash_attention_kvcache with indices")
    out, lse = results_of(inputs[0], inputs[2])
    return [out, lse, lse]


def _prepare(gpu: Gpu, out: Tensor, lse: Tensor, max_logits: Tensor, *inputs: Any) -> Launch:
    attend = kvcache_launch.prepare(gpu, out, *_call(inputs, max_logits))

    def launch(out: Tensor, lse: Tensor, max_logits: Tensor, *inputs: Any) -> None:
        attend(out, lse, *_call(inputs, max_logits.fill_(-math.inf)))

    return shared(launch)


def _reference(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, indices: Tensor, scale: float
) -> tuple[Tensor, ...]:
    out, lse = reference.flash_attention_kvcache(
        q, k_cache, v_cache, lengths, indices=indices, scale=scale, return_lse=True
    )
    named = indices.long().where((indices >= 0) & (indices < k_cache.shape[1]), -1)
    padded = torch.nn.functional.pad(k_cache, (0, 0, 0, 0, 0, 1)).to(lse.dtype)
    keys = padded[torch.arange(len(q))[:, None, None], named]
    groups = q.to(lse.dtype).unflatten(2, (k_cache.shape[2], -1))
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhgd,bqkhd->bhgqk", groups, keys).flatten(1, 2) * scale
    return out, lse, scores.masked_fill(named[:, None] < 0, -math.inf).amax(3)


op = define_op(
    "sparse_with_max_logits",
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor indices, Scalar scale)"
    " -> (Tensor, Tensor, Tensor)",
    key=_key,
    likeness=_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    no_onnx="pass the keys to flash_attention, with an attn_mask",
)
