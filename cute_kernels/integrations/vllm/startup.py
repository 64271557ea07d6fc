"""Building every kernel that a layer's batches can select, before the first request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.integrations.vllm.layer import Cache, Layer, Step


class Limits(NamedTuple):
    """Of a batch."""

    tokens: int
    requests: int
    pages: int  # of each request


class Outline(NamedTuple):
    """A tensor without its memory, so that the layers of a model compare equal."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Outline":
        return Outline(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def stand_in(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


@dataclass(frozen=True)
class Workload:
    """All that decides which kernels a layer needs."""

    layer: Layer
    heads: int
    dtype: torch.dtype
    cache: tuple[Outline, ...]  # of a `Cache`
    limits: Limits
    has_sinks: bool = False
    has_alibi: bool = False

    def store(self) -> None:
        layer, cache = self.layer, self._cache()
        if layer.rank is None:
            heads, dims = cache.pages.shape[1], (layer.dim, cache.pages.shape[3] - layer.dim)
        else:
            heads, dims = 1, (layer.rank, layer.dim - layer.rank)
        k, v = (_empty(self.dtype, 2, heads, dim) for dim in dims)
        layer.store(k, v, cache, _empty(torch.int64, 2))

    def attend(self, batches: Iterable[tuple[int, int]]) -> None:
        """Each batch is its numbers of tokens and of requests."""
        cache, by_head = self._cache(), _empty(torch.float32, self.heads)
        sinks, slopes = (by_head if has else None for has in (self.has_sinks, self.has_alibi))
        for tokens, requests in batches:
            shapes = (requests + 1,), (requests,), (requests, self.limits.pages)
            offsets, lengths, table = (_empty(torch.int32, *shape) for shape in shapes)
            q = _empty(self.dtype, tokens, self.heads, self.layer.dim)
            self.layer.attend(q, cache, Step(offsets, lengths, table), None, sinks, slopes)

    def _cache(self) -> Cache:
        return Cache(*[x.stand_in() for x in self.cache])


def build(workloads: Iterable[Workload], target: str | None = None) -> None:
    """Into the kernel cache, side by side. Without a `target`, for the current GPU."""
    ck.precompile(lambda: rehearse(workloads), target=target)


def rehearse(workloads: Iterable[Workload]) -> None:
    """Makes the calls, on tensors without memory."""
    for workload in workloads:
        workload.store()
        workload.attend(_batches(workload.limits))


def _batches(limits: Limits) -> Iterator[tuple[int, int]]:
    """A kernel follows the number of requests, and the mean number of their tokens."""
    for requests in _ladder(min(limits.requests, limits.tokens)):
        for mean in _ladder(limits.tokens // requests):
            yield requests * mean, requests


def _ladder(most: int) -> Iterator[int]:
    """1 to 8, then four steps to each doubling."""
    size = 1
    while size < most:
        yield size
        size += 1 << max(size.bit_length() - 3, 0)
    yield most


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
