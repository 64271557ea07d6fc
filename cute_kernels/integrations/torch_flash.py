"""This package's kernels as an implementation of PyTorch's own flash attention operators.

The operators run below autograd, so they go straight to the plans. Their arguments have the names
and the order of aten's schemas.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from cute_kernels.attention import backward, forward
from cute_kernels.attention.kernels.params import FIRST_FUNCTION, Options
from cute_kernels.attention.options import MASKS, check_offsets, probability
from cute_kernels.integrations.conventions import as_window, refuse
from cute_kernels.reference.dropout import draw_seed
from cute_kernels.runtime import torch_internals
from cute_kernels.runtime.staging import layout_of

NAME = "cute_kernels"


def register() -> None:
    """Makes `torch.nn.attention.activate_flash_attention_impl("cute_kernels")` work."""
    register_flash_attention_impl(NAME, register_fn=lambda: override("CUDA"))


@dataclass(frozen=True)
class Handle:
    library: torch.library.Library

    def remove(self) -> None:
        torch_internals.unregister(self.library)


def override(dispatch_key: str) -> Handle:
    library = torch.library.Library("aten", "IMPL", dispatch_key)
    library.impl(torch_internals.FLASH_FORWARD, _forward)
    library.impl(torch_internals.FLASH_BACKWARD, _backward)
    library.impl(torch_internals.FLASH_SDPA_FORWARD, _sdpa_forward)
    library.impl(torch_internals.FLASH_SDPA_BACKWARD, _sdpa_backward)
    if hasattr(torch.ops.aten, torch_internals.FLASH_FORWARD_INTO):
        library.impl(torch_internals.FLASH_FORWARD_INTO, _forward_into)
    return Handle(library)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,  # a hint for speed; here the split follows the lengths
    **scores: Any,
) -> tuple[Tensor, ...]:
    """On (batch, seq, heads, dim), or with offsets (tokens, heads, dim)."""
    refuse("no weight is ever stored", return_debug_mask=return_debug_mask)
    refuse("use cute_kernels.flash_attention", alibi_slopes=alibi_slopes)
    refuse("use cute_kernels.flash_attention_kvcache", seqused_k=seqused_k, block_table=block_table)
    # Only the backward reads the generator's state, so it may hold our seed.
    state = draw_seed(query.device).repeat(2) if dropout_p else query.new_empty(2, dtype=torch.long)
    state = state.view(torch.uint64)
    fields = _fields(query, cum_seq_q, cum_seq_k, dropout_p, is_causal, state, **scores)
    if cum_seq_q is None:
        out, lse = forward.op.run(query, key, value, *fields)
    else:
        out, lse = (x[0] for x in forward.op.run(query[None], key[None], value[None], *fields))
    return _laid_out_like(out, query), lse, state, state.new_empty(()), query.new_empty(0)


def _forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, lse, *_ = _forward(*args, **kwargs)
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **scores: Any,
) -> tuple[Tensor, ...]:
    fields = _fields(query, cum_seq_q, cum_seq_k, dropout_p, is_causal, rng_state, **scores)
    packed = cum_seq_q is not None
    tensors = [x[None] if packed else x for x in (query, key, value, out, grad_out, logsumexp)]
    q, k, v, out, dout, lse = tensors
    dlse = grad_logsumexp[None] if packed and grad_logsumexp is not None else grad_logsumexp
    gradients = backward.op.run(q, k, v, out, dout, lse, dlse, False, *fields)[:3]
    gradients = [x[0] for x in gradients] if packed else gradients
    return tuple(map(_laid_out_like, gradients, (query, key, value)))


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """On (batch, heads, seq, dim)."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    sizes = None, None, q.shape[1], k.shape[1]
    out, lse, *rest = _forward(
        q, k, v, *sizes, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return _laid_out_like(out.transpose(1, 2), query), lse, *sizes, *rest


def _sdpa_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """The arguments of `_backward`, with the first five as (batch, heads, seq, dim)."""
    tensors = [x.transpose(1, 2) for x in args[:5]]
    gradients = [x.transpose(1, 2) for x in _backward(*tensors, *args[5:], scale=scale)]
    return tuple(map(_laid_out_like, gradients, args[1:4]))


def _fields(
    query: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Any, ...]:
    """These operators align a causal mask with the last key, unlike SDPA itself."""
    given: dict[str, Any] = {}
    if cum_seq_q is not None or cum_seq_k is not None:
        check_offsets(query, cum_seq_q, cum_seq_k)
        given = {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k}
        given = {name: offsets.int() for name, offsets in given.items()}
    if dropout_p:
        given |= {
            "dropout_p": probability("dropout_p", dropout_p),
            "seed": state.view(torch.long)[:1],
        }
    left, right = as_window((window_size_left, window_size_right)) or (None, None)
    return Options(MASKS[is_causal], scale, False, left, right, **given)[:FIRST_FUNCTION]


def _laid_out_like(result: Tensor, tensor: Tensor) -> Tensor:
    """Compiled graphs count on the strides that `empty_like` gives."""
    if result.stride() == tensor.stride() or result.shape != tensor.shape:
        return result
    if layout_of(result).same_as(layout_of(torch.empty_like(tensor, device="meta"))):
        return result
    return torch.empty_like(tensor).copy_(result)
