"""The kernels of one backward call, in order, and the memory that they pass on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cute_kernels.attention import heuristics, walk_launch
from cute_kernels.attention.kernels.config import (
    STATISTICS_OVERRUN,
    BackwardKernel,
    PrePostKernel,
    padded_dim,
)
from cute_kernels.attention.kernels.params import PLAIN, Extras, Features, Window
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name


def kernels(
    gpu: Gpu,
    dtype: str,
    dim: int,
    v_dim: int,
    separate_dq: bool,
    features: Features = PLAIN,
    wants_dbias: bool = False,
    long_work: bool = False,
) -> list[BackwardKernel]:
    dim, v_dim = (padded_dim(d) if gpu.arch == 90 else round_up(d, 64) for d in (dim, v_dim))
    features = features.without("sinks")  # the LSE holds them
    passes = heuristics.backward_passes(
        gpu, dim, v_dim, separate_dq, features, wants_dbias, long_work
    )
    return [
        BackwardKernel(dtype, dim, v_dim, gradients, tile, features) for gradients, tile in passes
    ]


@dataclass(frozen=True)
class Pass:
    config: BackwardKernel
    kernel: Callable[..., None]
    complete: Callable[[Extras], Extras]


@dataclass(frozen=True)
class Launch:
    """Called as `launch(q, k, v, out, dout, lse, dlse, dq, dk, dv, scale, extras, mask_bits_t)`.

    Returns the fp32 gradients of the bias and the sinks, or None for each.
    """

    numbers: tuple[Any, ...]
    passes: list[Pass]
    begin: Callable[..., None]
    finish: Callable[..., None] | None  # if dQ comes as sums
    sum_groups: Callable[..., None] | None
    parts: int  # of each group of query heads
    statistics_shape: tuple[int, ...]
    sums_shape: tuple[int, ...]
    dbias_shape: tuple[int, ...] | None

    def __call__(self, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
        q, k, v, out, dout, lse, dlse, dq, dk, dv, scale, extras, mask_bits_t = arguments
        extras = extras or Extras()
        offsets, sinks = extras.cu_seqlens_q, extras.sinks
        statistics, sums = lse.new_empty(self.statistics_shape), lse.new_empty(self.sums_shape)
        strips = (*statistics.shape[:2], statistics.shape[2] // 16)
        dsinks = None if sinks is None else lse.new_empty(strips)
        dbias = self.dbias_shape and lse.new_zeros(self.dbias_shape)
        results = [sums if self.finish else dq, self._in_parts(dk), self._in_parts(dv)]

        self.begin(out, (dout, lse, dlse, statistics, sums, sinks, dsinks), offsets)
        for each in self.passes:
            config, seen = each.config, extras
            if config.holds_keys and mask_bits_t is not None:
                seen = extras._replace(mask_bits=mask_bits_t, mask_cells=extras.mask_cells.mT)
            written = [
                t if wanted else None for t, wanted in zip(results, config.writes, strict=True)
            ]
            if config.gradients == "b":
                written[0] = dbias
            aux = config.features.pick(each.complete(seen))
            each.kernel((q, k, v, dout), statistics, tuple(written), scale, *self.numbers, aux)
        if self.finish:
            self.finish(sums, (dq, scale), offsets)
        if self.sum_groups:
            self.sum_groups(results[1], (dk,), None)
            self.sum_groups(results[2], (dv,), None)
        return (
            dbias.sum_to_size(extras.bias.shape) if isinstance(dbias, Tensor) else None,
            None if dsinks is None else dsinks.sum((0, 2)).sum_to_size(sinks.shape),
        )

    def _in_parts(self, gradient: Tensor) -> Tensor:
        batch, length, heads, dim = gradient.shape
        return (
            gradient.new_empty(batch, length, heads * self.parts, dim)
            if self.parts > 1
            else gradient
        )


def prepare(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window,
    extras: Extras,
    deterministic: bool,
    wants_dbias: bool,
) -> Launch:
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    dtype, features = dtype_name(q.dtype), walk_launch.features_of(gpu, extras)
    sequences = None if extras.cu_seqlens_q is None else len(extras.cu_seqlens_q) - 1
    lengths = q_len // (sequences or 1), k_len // (sequences or 1)
    separate_dq = deterministic or heuristics.rows_are_short(gpu, dim, *lengths, window)
    long_work = heuristics.work_is_long(*lengths, window)
    configs = kernels(gpu, dtype, dim, v_dim, separate_dq, features, wants_dbias, long_work)
    fused, group = configs[0].gradients == "qkv", heads // kv_heads
    key_tiles = batch * kv_heads * -(-k_len // configs[0].tile.held)
    # A job has one list of blocks, so it cannot go through heads with different masks.
    parts = (
        group
        if walk_launch.mask_heads(extras) > 1
        else heuristics.group_parts(gpu, key_tiles, group)
    )

    def main(config: BackwardKernel) -> Pass:
        tile = config.tile.held, config.tile.passing
        complete = walk_launch.prepare(gpu, q, k, window, extras, tile, config.holds_keys)
        return Pass(config, compiler.load(config, gpu.target), complete)

    def side(step: str, *names: str) -> Callable[..., None]:
        return compiler.load(
            PrePostKernel(step, dtype, gpu.arch, features.only(*names)), gpu.target
        )

    def strips(gap: int) -> int:
        """As `Span.in_workspace` places them."""
        if sequences is None:
            return -(-(q_len + gap) // 16)
        return q_len // 16 + (sequences + 2) * (1 + gap // 16)

    dbias_shape = None
    if wants_dbias:  # atomic sums over a broadcast dimension have no fixed order
        dbias_shape = (batch, heads, q_len, k_len) if deterministic else tuple(extras.bias.shape)
    return Launch(
        numbers=(tuple(window), gpu.sm_count),
        passes=list(map(main, configs)),
        begin=side("Preprocess", "cu_seqlens_q", "sinks"),
        finish=side("Postprocess", "cu_seqlens_q") if fused else None,
        sum_groups=side("SumGroups") if parts > 1 else None,
        parts=parts,
        statistics_shape=(batch, heads, 16 * strips(STATISTICS_OVERRUN), 2),
        sums_shape=(batch, heads, -(-dim // 16) * fused, 256 * strips(0)),
        dbias_shape=dbias_shape,
    )
