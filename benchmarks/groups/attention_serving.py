"""A server's step: packed queries on a shuffled paged cache that already holds their keys; causal.

The chunk of 1024 has 4096 keys, and the decodes beside it 256 to 8192. Drafts have 1024 to 8192
keys. "One long" is 65,536 keys beside 63 sequences of 128 to 1024.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import cute_kernels as ck
from benchmarks.attention import fa4_varlen, uniform_lengths, window_scores
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Inputs

PAGE_SIZES = 16, 128
FEW_QUERIES = 64  # Up to this many, each is checked.


class Request(NamedTuple):
    queries: int
    keys: int  # Those of the queries included.

    @property
    def checked(self) -> slice:
        return slice(None) if self.queries <= FEW_QUERIES else sampled(self.queries)


def exact(request: Request, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One request's checked queries in fp32. All are (tokens, heads, dim)."""
    position = torch.arange(request.keys, device=q.device)
    hidden = position > position[-request.queries :][request.checked, None]
    groups = q[request.checked].float().unflatten(1, (k.shape[1], -1)) / q.shape[2] ** 0.5
    scores = torch.einsum("qhgd,khd->hgqk", groups, k.float()).masked_fill(hidden, -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v.float()).flatten(1, 2)


def serving_row(
    name: str, requests: list[Request], page: int, heads: int, kv_heads: int, dim: int
) -> Row:
    queries, keys = [x.queries for x in requests], [x.keys for x in requests]
    pages, most_queries, most_keys = [-(-n // page) for n in keys], max(queries), max(keys)

    def make_inputs() -> Inputs:
        q = normal(sum(queries), heads, dim)
        k, v = (normal(sum(pages), page, kv_heads, dim) for _ in range(2))
        table = pad_sequence(list(torch.randperm(sum(pages)).split(pages)), batch_first=True)
        indices = torch.tensor(keys), table, torch.tensor([0, *accumulate(queries)])
        return q, k, v, *(x.to(q.device, torch.int32) for x in indices)

    def ours(*inputs: Tensor) -> Tensor:
        q, k, v, lengths, table, offsets = inputs
        return ck.flash_attention_kvcache(
            q, k, v, lengths, page_table=table, cu_seqlens_q=offsets, max_seqlen_q=most_queries
        )

    def fa4(*inputs: Tensor) -> Tensor:
        """It packs a group's heads by default, and cannot split keys on Hopper."""
        q, k, v, lengths, table, offsets = inputs
        bounds = {"max_seqlen_q": most_queries, "max_seqlen_k": most_keys}
        indices = {"cu_seqlens_q": offsets, "seqused_k": lengths, "page_table": table}
        return fa4_varlen(q, k, v, causal=True, **indices, **bounds)

    def expected(*inputs: Tensor) -> Tensor:
        q, k, v, _, table, _ = inputs
        outs = []
        for request, own_q, row, count in zip(
            requests, q.split(queries), table, pages, strict=True
        ):
            own_kv = (x[row[:count]].flatten(0, 1)[: request.keys] for x in (k, v))
            outs.append(exact(request, own_q, *own_kv))
        return torch.cat(outs)

    def sample(out: Tensor) -> Tensor:
        return torch.cat([x[y.checked] for x, y in zip(out.split(queries), requests, strict=True)])

    return Row(
        name=f"{name} page{page} h{heads}/{kv_heads} d{dim}",
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={"fa4": fa4},
        expected=expected,
        sample=sample,
        flops=4 * heads * dim * sum(window_scores(x.keys, x.queries) for x in requests),
        bytes=4 * dim * (heads * sum(queries) + kv_heads * sum(keys)),
    )


def uneven(count: int, queries: int, shortest: int, longest: int) -> list[Request]:
    return [Request(queries, keys) for keys in uniform_lengths(count, shortest, longest)]


STEPS = {
    "chunk of 2048 on 16384": [Request(2048, 16384)],
    "4 prompts of 2048": [Request(2048, 2048)] * 4,
    "chunk of 1024 and 63 decodes": [Request(1024, 4096), *uneven(63, 1, 256, 8192)],
    "32 drafts of 5": uneven(32, 5, 1024, 8192),
    "16 drafts of 32": uneven(16, 32, 1024, 8192),
    "64 decodes, one long": [Request(1, 65536), *uneven(63, 1, 128, 1024)],
}
ROWS = [serving_row(*step, page, 32, 8, 128) for page in PAGE_SIZES for step in STEPS.items()]
