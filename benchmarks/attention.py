"""Attention rows and their peers. Every contender takes and returns (batch, seq, heads, dim)."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Inputs


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool
    own_v_dim: int | None = None
    own_keys: int | None = None  # Never with `causal`, which the peers align in different ways.
    dtype: torch.dtype = torch.bfloat16

    @property
    def keys(self) -> int:
        return self.own_keys or self.length

    @property
    def v_dim(self) -> int:
        return self.own_v_dim or self.dim

    @property
    def name(self) -> str:
        return f"b{self.batch} s{self.length} {self._token} {'causal' if self.causal else 'full'}"

    @property
    def long_name(self) -> str:
        notes = " causal" * self.causal + " fp16" * (self.dtype == torch.float16)
        return f"b{self.batch} q{self.length} k{self.keys} {self._token}{notes}"

    @property
    def _token(self) -> str:
        dims = f"{self.dim}/{self.own_v_dim}" if self.own_v_dim else self.dim
        return f"h{self.heads}/{self.kv_heads} d{dims}"

    @property
    def flops(self) -> int:
        scores = self.batch * self.heads * self.length * self.keys
        return (1 if self.causal else 2) * scores * (self.dim + self.v_dim)

    @property
    def bytes(self) -> int:
        """Of q, k, v and the output."""
        rows = self.length * self.heads + self.keys * self.kv_heads
        return 2 * self.batch * rows * (self.dim + self.v_dim)

    def make_inputs(self) -> Inputs:
        q = normal(self.batch, self.length, self.heads, self.dim)
        k, v = (normal(self.batch, self.keys, self.kv_heads, dim) for dim in (self.dim, self.v_dim))
        return q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)


# 16k tokens of a model 2048 wide, then a Llama 3 8B layer and a BERT-base layer.
SHAPES = [
    *(
        Shape(16384 // length, length, 2048 // dim, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ),
    Shape(2, 8192, 32, 8, 128, causal=True),
    Shape(64, 512, 12, 12, 64, causal=False),
]


def uneven_lengths(shape: Shape) -> list[int]:
    """Uniform from an eighth of the shape's length to all of it, and the same in every run."""
    random = Random(0)
    return [random.randint(shape.length // 8, shape.length) for _ in range(shape.batch)]


def uniform_lengths(count: int, shortest: int, longest: int) -> list[int]:
    """The same in every run."""
    generator = torch.Generator().manual_seed(1)
    return torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()


def window_scores(length: int, keys: int) -> int:
    """How many scores a causal window leaves."""
    return length * keys - keys * (keys - 1) // 2


def sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    causal: bool = False,
    backend: SDPBackend,
) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def fa4(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    from flash_attn.cute import flash_attn_func

    out, _lse = flash_attn_func(q, k, v, **options)
    return cast(torch.Tensor, out)


def fa4_varlen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    from flash_attn.cute import flash_attn_varlen_func

    out, _lse = flash_attn_varlen_func(q, k, v, **options)
    return cast(torch.Tensor, out)


def exact(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    causal: bool = False,
    queries: slice = slice(None),
    left: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """In fp32, for the given queries only. `causal` and `left` are for self-attention."""
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q[:, queries].float() / q.shape[3] ** 0.5, k.float())
    position = torch.arange(q.shape[1], device=q.device)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if causal:
        scores = scores.masked_fill(position > position[queries, None], -torch.inf)
    if left is not None:
        scores = scores.masked_fill(position < position[queries, None] - left, -torch.inf)
    if mask is not None:
        scores = scores.where(mask.expand(-1, -1, len(position), -1)[:, :, queries], -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float())


def forward_row(shape: Shape) -> Row:
    causal, queries = shape.causal, sampled(shape.length)
    return Row(
        name=shape.name,
        make_inputs=shape.make_inputs,
        ours={"ours": partial(ck.flash_attention, causal=causal)},
        peers={
            "fa2": partial(sdpa, causal=causal, backend=SDPBackend.FLASH_ATTENTION),
            "cudnn": partial(sdpa, causal=causal, backend=SDPBackend.CUDNN_ATTENTION),
            "fa4": partial(fa4, causal=causal),
        },
        expected=partial(exact, causal=causal, queries=queries),
        sample=lambda out: out[:, queries],
        flops=shape.flops,
        bytes=shape.bytes,
    )
