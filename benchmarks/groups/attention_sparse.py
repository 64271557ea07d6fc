"""DeepSeek-V3.2's attention: latent keys by `indices`, and caches of 656-byte fp8 records.

Each query names 2,048 keys at random. The peer gathers them from a 16-bit copy, then runs two
cuBLAS products and a softmax. The prefill with max logits is `flash_mla_sparse_fwd`.
"""

from dataclasses import replace

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.groups.attention_latent import DIM, V_DIM, products
from benchmarks.row import Row, normal, sampled
from cute_kernels.integrations.flash_mla import flash_mla_sparse_fwd
from cute_kernels.runtime.timing import Inputs

NAMED, RECORD_BYTES = 2048, 656


def as_records(kv: Tensor) -> tuple[Tensor, Tensor]:
    """And the 16-bit keys that they stand for."""
    blocks = kv[..., :V_DIM].unflatten(3, (4, -1))
    scales = (blocks.abs().amax(4, keepdim=True) / 448).float()
    codes, tail = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn), kv[..., V_DIM:]
    fields = codes.flatten(3), scales.flatten(3), tail
    keys = torch.cat([(codes.to(kv.dtype) * scales.to(kv.dtype)).flatten(3), tail], 3)
    return torch.cat([x.contiguous().view(torch.uint8) for x in fields], 3), keys


def ours(q: Tensor, cache: Tensor, indices: Tensor, lengths: Tensor, _: Tensor) -> Tensor:
    return ck.flash_attention_kvcache(q, cache, cache[..., :V_DIM], lengths, indices=indices)


def with_max_logits(q: Tensor, cache: Tensor, indices: Tensor, *others: Tensor) -> Tensor:
    return flash_mla_sparse_fwd(q[0], cache[0], indices.transpose(0, 1), DIM**-0.5)[0][None]


def gathered(q: Tensor, indices: Tensor, keys: Tensor) -> Tensor:
    sequences = torch.arange(len(q), device=q.device)[:, None, None]
    named = keys[:, :, 0][sequences, indices].to(q.dtype)
    return products(q.flatten(0, 1)[:, None], named.flatten(0, 1)).view(*q.shape[:3], V_DIM)


def sparse_row(batch: int, queries: int, keys: int, heads: int, records: bool = False) -> Row:
    some = sampled(queries)

    def make_inputs() -> Inputs:
        q, kv = normal(batch, queries, heads, DIM), normal(batch, keys, 1, DIM)
        cache, kv = as_records(kv) if records else (kv, kv)
        indices = torch.rand(batch, queries, keys, device=q.device).argsort()[..., :NAMED].int()
        return q, cache, indices, indices.new_full((batch,), keys), kv

    read = min(queries * NAMED, keys) * (RECORD_BYTES if records else 2 * DIM)
    return Row(
        name=f"b{batch} q{queries} k{keys} h{heads}" + " fp8" * records,
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={"cublas": lambda q, cache, indices, lengths, kv: gathered(q, indices, kv)},
        expected=lambda q, cache, indices, lengths, kv: gathered(
            q[:, some].float(), indices[:, some], kv
        ),
        sample=lambda out: out[:, some],
        flops=2 * batch * queries * heads * NAMED * (DIM + V_DIM),
        bytes=batch * (read + 2 * queries * heads * (DIM + V_DIM)),
        least_sets=2,
    )


PREFILL = sparse_row(1, 2048, 8192, 128)
ROWS = [
    PREFILL,
    replace(PREFILL, name=f"{PREFILL.name} max logits", ours={"ours": with_max_logits}),
    sparse_row(128, 2, 8192, 128),
    sparse_row(128, 2, 8192, 128, records=True),
    sparse_row(128, 1, 8192, 16, records=True),
]
