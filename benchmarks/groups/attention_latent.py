"""Latent attention (MLA) in decoding: one KV head of 576, whose first 512 columns are the values.

The cache is in shuffled pages of 64, and the mask is causal. The peer is two cuBLAS products and a
softmax, on a copy of the cache that has no pages.
"""

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.attention import window_scores
from benchmarks.row import Row, normal
from cute_kernels.runtime.timing import Inputs

DIM, V_DIM, PAGE = 576, 512, 64


def ours(q: Tensor, paged: Tensor, lengths: Tensor, table: Tensor, *others: Tensor) -> Tensor:
    return ck.flash_attention_kvcache(q, paged, paged[..., :V_DIM], lengths, page_table=table)


def products(q: Tensor, kv: Tensor) -> Tensor:
    """All queries and heads of a sequence are the rows of one product, which also scales them."""
    batch, queries, heads, _ = q.shape
    scores = q.new_empty(batch, queries * heads, kv.shape[1])
    scores.baddbmm_(q.flatten(1, 2), kv.mT, beta=0, alpha=DIM**-0.5)
    for later in range(1, queries):
        scores[:, : (queries - later) * heads, -later].fill_(-torch.inf)
    return (scores.softmax(2) @ kv[..., :V_DIM]).unflatten(1, (queries, heads))


def latent_row(batch: int, queries: int, keys: int, heads: int) -> Row:
    pages = batch * keys // PAGE

    def make_inputs() -> Inputs:
        q, paged = normal(batch, queries, heads, DIM), normal(pages, PAGE, 1, DIM)
        table = torch.randperm(pages).view(batch, -1).to(q.device, torch.int32)
        return q, paged, table.new_full((batch,), keys), table, paged[table].view(batch, keys, DIM)

    return Row(
        name=f"b{batch} q{queries} k{keys} h{heads}",
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={"cublas": lambda q, *caches: products(q, caches[-1])},
        expected=lambda q, *caches: products(q.float(), caches[-1].float()),
        sample=lambda out: out,
        flops=2 * batch * heads * window_scores(keys, queries) * (DIM + V_DIM),
        bytes=2 * batch * (keys * DIM + queries * heads * (DIM + V_DIM)),
        least_sets=2,
    )


ROWS = [
    latent_row(128, 1, 4096, 16),
    latent_row(128, 1, 4096, 128),
    latent_row(64, 2, 8192, 128),
    latent_row(2, 1, 32768, 16),
]
