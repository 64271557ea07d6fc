"""PyTorch's `flex_attention`, by `flash_attention`."""

from typing import Any

from torch import Tensor

from cute_kernels.attention.api import flash_attention, operands
from cute_kernels.attention.block_mask.flex import FlexBlockMask, check_fit
from cute_kernels.attention.forward import check_qkv
from cute_kernels.reference.attention import flex_results
from cute_kernels.reference.block_mask import is_flex
from cute_kernels.reference.pointwise import ScoreMod
from cute_kernels.runtime.checks import check_tensors


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: FlexBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with or without `torch.compile`.

    Args:
        query, key, value: (batch, heads, seq, dim), fp16 or bf16. `key` and `value` may have a
            batch of 1.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives each scaled score's replacement.
        block_mask: PyTorch's `BlockMask`, at any block size.
        enable_gqa: lets `key` and `value` have any divisor of `query`'s heads.
        return_lse: also return each row's log-sum-exp, (batch, heads, q_len) in fp32.
        kernel_options: these tune PyTorch's kernels, and are not read.
        return_aux: an `AuxRequest`, which may ask for `lse`. The second result is an `AuxOutput`.
    """
    check_tensors(query=query, key=key, value=value)
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux are both given; pass only one of them")
    if return_aux is not None and return_aux.max_scores:
        raise ValueError(
            "return_aux asks for max_scores, which is not computed; it may ask for lse"
        )
    q, k, v = operands(query, key, value)
    if q.ndim == k.ndim == v.ndim == 4 and k.shape[0] == v.shape[0] == 1 != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    check_qkv(q, k, v, heads_first=True)
    if k.shape[1] != q.shape[1] and not enable_gqa:
        raise ValueError(
            f"query has {q.shape[1]} heads and key {k.shape[1]}; grouped heads need enable_gqa=True"
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if block_mask is not None:
        if not is_flex(block_mask):
            kind = type(block_mask).__name__
            raise TypeError(f"block_mask must be FlexAttention's BlockMask, got {kind}")
        check_fit("block_mask", block_mask, q, k.shape[1])
    out, lse = flash_attention(
        q, k, v, scale=scale, attn_mask=block_mask, score_mod=score_mod, return_lse=True
    )
    return flex_results(out, lse, return_lse, return_aux)
