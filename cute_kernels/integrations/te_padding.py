"""TransformerEngine's ways to say where the padding is, as calls of ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

import cute_kernels as ck
from cute_kernels.attention.options import check_kind, check_offsets
from cute_kernels.integrations.conventions import refuse

Hidden = Tensor | Sequence[Tensor] | None
Starts = tuple[Tensor | None, Tensor | None]  # of the queries' sequences, and of the keys'
Group = tuple[Tensor, dict[str, Any]]  # the indices of some sequences, and their options


def has_diagonal(options: dict[str, Any]) -> bool:
    return bool(options["causal"] or options["window"]) or "alibi_slopes" in options


def attend_padded(
    q: Tensor, k: Tensor, v: Tensor, hidden: Hidden, starts: Starts, options: dict[str, Any]
) -> Tensor:
    """On (batch, seq, heads, dim)."""
    out: Tensor
    q_valid, kv_valid = _valid_tokens(q, k, hidden, *starts)
    if q_valid is kv_valid or options["causal"] == "top_left" or not has_diagonal(options):
        out = ck.flash_attention(q, k, v, q_valid=q_valid, kv_valid=kv_valid, **options)
        return out
    # The diagonal follows each sequence's own two lengths, which only packing gives the kernel.
    queries, q_starts, places = ck.pack(q, q_valid)
    (keys, kv_starts, _), (values, _, _) = ck.pack(k, kv_valid), ck.pack(v, kv_valid)
    out = attend_packed(queries, keys, values, (q_starts, kv_starts), (None, None), options)
    return ck.unpack(out, places, *q.shape[:2])


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, starts: Starts, padded: Starts, options: dict[str, Any]
) -> Tensor:
    """On (tokens, heads, dim). `padded` says where the sequences start if there are gaps."""
    (q_starts, kv_starts), (q_padded, kv_padded) = _both(starts), padded
    refuse(
        "'thd' takes none, nor does a bottom-right diagonal under two padding masks",
        core_attention_bias=options.get("bias"),
    )
    q, places = _without_gaps(q, q_starts, q_padded)
    (k, _), (v, _) = _without_gaps(k, kv_starts, kv_padded), _without_gaps(v, kv_starts, kv_padded)
    out: Tensor = ck.flash_attention_varlen(q, k, v, q_starts, kv_starts, **options)
    return out if places is None else ck.unpack(out, places, 1, q.shape[0]).squeeze(0)


def attend_groups(
    q: Tensor, k: Tensor, v: Tensor, starts: Starts, padded: Starts, groups: Sequence[Group]
) -> Tensor:
    """A call for each group, to which the other groups' sequences are gaps, and so give zeros."""
    both = _both(starts)
    check_offsets(q, *both)
    sequences = torch.arange(both[0].shape[0] - 1, device=q.device)
    _check_partition(sequences, [ids for ids, _ in groups])
    q_at, kv_at = (x if gaps is None else gaps for x, gaps in zip(both, padded, strict=True))
    outs = []
    for ids, options in groups:
        chosen = (sequences[:, None] == ids).any(1)
        q_own, kv_own = (pad((x.diff() * chosen).cumsum(0), (1, 0)) for x in both)
        outs.append(attend_packed(q, k, v, (q_own, kv_own), (q_at, kv_at), options))
    return sum(outs[1:], outs[0])


def _check_partition(sequences: Tensor, parts: Sequence[Tensor]) -> None:
    for ids in parts:
        check_kind("sequence_ids", ids, sequences, (torch.int32, torch.int64))
        if ids.ndim != 1:
            raise ValueError(f"sequence_ids has shape {tuple(ids.shape)}; it must be a vector")
    # Reading the indices waits for the device, which no graph can do.
    if is_compiling() or (sequences.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if not torch.equal(torch.cat(list(parts)).long().sort().values, sequences):
        raise ValueError(
            "the sequence_ids of thd_attention_policies must name each of the "
            f"{len(sequences)} sequences once"
        )


def _both(starts: Starts) -> tuple[Tensor, Tensor]:
    q_starts, kv_starts = starts
    if q_starts is None or kv_starts is None:
        raise ValueError("qkv_format 'thd' needs cu_seqlens_q and cu_seqlens_kv")
    return q_starts, kv_starts


def _without_gaps(x: Tensor, starts: Tensor, padded: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The tokens moved together, and the places that they came from."""
    if padded is None or padded is starts:
        return x, None
    tokens = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(padded[1:-1].contiguous(), tokens, right=True)
    valid = (tokens >= padded[0]) & (tokens < (padded[:-1] + starts.diff())[sequence])
    packed, _, places = ck.pack(x.unsqueeze(0), valid.unsqueeze(0))
    return packed, places


def _valid_tokens(
    q: Tensor, k: Tensor, hidden: Hidden, q_starts: Tensor | None, kv_starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """(batch, seq) masks of the queries and of the keys: one object, where one was given."""
    if q_starts is not None and kv_starts is not None:
        q_valid = _right_padded(q, q_starts)
        same = kv_starts is q_starts and q.shape[1] == k.shape[1]
        return q_valid, q_valid if same else _right_padded(k, kv_starts)
    if hidden is None:
        raise ValueError("a padding attn_mask_type needs attention_mask, or both cu_seqlens")
    pair = (hidden, hidden) if isinstance(hidden, Tensor) else hidden
    shapes, wanted = (
        [tuple(x.shape) for x in pair],
        [(x.shape[0], 1, 1, x.shape[1]) for x in (q, k)],
    )
    if shapes != wanted:
        raise ValueError(
            f"attention_mask gives shapes {shapes} for the queries and the keys; "
            f"they must be {wanted}"
        )
    q_valid = pair[0][:, 0, 0] == 0
    return q_valid, q_valid if pair[1] is pair[0] else pair[1][:, 0, 0] == 0


def _right_padded(x: Tensor, starts: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device) < starts.diff()[:, None]
