"""The op `flash_attention_backward`: its kernels, in order, and the memory that they pass on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import heuristics, to_reference
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.block_mask.api import transposed_bits
from cute_kernels.attention.kernels.config import (
    STATISTICS_OVERRUN,
    BackwardKernel,
    PrePostKernel,
    padded_dim,
)
from cute_kernels.attention.kernels.params import PLAIN, Features, Options
from cute_kernels.attention.options import SCHEMA, default_scale, key_of
from cute_kernels.attention.repack import for_kernels, staged, stand_ins
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import no_second_derivative
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import dense_like
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of


def has_no_scores(q: Tensor, k: Tensor, options: Options) -> bool:
    no_sequences = options.cu_seqlens_q is not None and len(options.cu_seqlens_q) == 1
    return 0 in q.shape[:3] or k.shape[1] == 0 or no_sequences


def _key(*arguments: Any) -> Hashable:
    wants_dbias, mask, scale, deterministic, *rest = arguments[7:]
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    choices = key_of(mask, scale, deterministic, *rest), deterministic, wants_dbias
    return *map(signature, arguments[:5]), choices


def _check(*arguments: Any) -> list[Result | None]:
    """The gradients of q, k and v, and of the bias and the sinks or None."""
    wants_dbias, options = arguments[7], Options(*arguments[8:])
    others = options.bias if wants_dbias else None, options.sinks
    return [
        *[Result.of(dense_like(layout_of(x)), x.dtype) for x in arguments[:3]],
        *[None if x is None else Result(tuple(x.shape), x.dtype) for x in others],
    ]


def _constant(q: Tensor, k: Tensor, *rest: Any) -> list[float] | None:
    return [0] * 5 if has_no_scores(q, k, Options(*rest[6:])) else None


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    (q, k, v), wants_dbias, options = values[5:8], values[12], Options(*values[13:])
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    default, convert = default_scale(q), for_kernels(options)
    kernels = prepare_kernels(gpu, *stand_ins(q, k, v), options, wants_dbias)
    no_dlse = q.new_empty((0, 0, 0), dtype=torch.float32)

    def launch(*values: Any) -> None:
        lse, dlse, fields = _packed(values[10]), values[11], values[13:]
        inputs = *values[5:10], lse, no_dlse if dlse is None else _packed(dlse)
        kernels(
            inputs,
            values[:5],
            default if fields[1] is None else fields[1],
            convert and convert(fields),
        )

    return staged(launch, dict(enumerate(values[:3])), dict(enumerate(values[5:10], 5)))


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and has_usable_pointer(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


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
    complete: Callable[[Options], Options]


@dataclass(frozen=True)
class Kernels:
    numbers: tuple[Any, ...]
    passes: list[Pass]
    preprocess: Callable[..., None]
    postprocess: Callable[..., None] | None  # if dQ comes as sums
    sum_groups: Callable[..., None] | None
    parts: int  # of each group of query heads
    statistics_shape: tuple[int, ...]
    sums_shape: tuple[int, ...]
    dbias_shape: tuple[int, ...] | None  # of its fp32 sums

    def __call__(
        self, inputs: tuple[Tensor, ...], gradients: Any, scale: float, options: Any
    ) -> None:
        """`dlse` is empty for zeros, and `options` is None if it has none of the table's."""
        (q, k, v, out, dout, lse, dlse), (dq, dk, dv, dbias, dsinks) = inputs, gradients
        options = by_keys = options or _NO_OPTIONS
        if options.mask_bits is not None:
            bits = transposed_bits(options.mask_bits, options.mask_cells, q.shape[1], k.shape[1])
            by_keys = options._replace(mask_bits=bits, mask_cells=options.mask_cells.mT)
        offsets, sinks = options.cu_seqlens_q, options.sinks
        statistics, sums = lse.new_empty(self.statistics_shape), lse.new_empty(self.sums_shape)
        strips = (*statistics.shape[:2], statistics.shape[2] // 16)
        sink_terms = None if sinks is None else lse.new_empty(strips)
        bias_sums = self.dbias_shape and lse.new_zeros(self.dbias_shape)
        results = [sums if self.postprocess else dq, self._in_parts(dk), self._in_parts(dv)]

        self.preprocess(out, (dout, lse, dlse, statistics, sums, sinks, sink_terms), offsets)
        for each in self.passes:
            config = each.config
            written: list[Any] = [
                x if wanted else None for x, wanted in zip(results, config.writes, strict=True)
            ]
            if config.gradients == "b":
                written[0] = bias_sums
            aux = config.features.pick(each.complete(by_keys if config.holds_keys else options))
            each.kernel((q, k, v, dout), statistics, tuple(written), scale, *self.numbers, aux)
        if self.postprocess:
            self.postprocess(sums, (dq, scale), offsets)
        if self.sum_groups:
            self.sum_groups(results[1], (dk,), None)
            self.sum_groups(results[2], (dv,), None)
        if isinstance(bias_sums, Tensor):
            dbias.copy_(bias_sums.sum_to_size(dbias.shape))
        if sink_terms is not None:
            torch.sum(sink_terms, (0, 2), out=dsinks)

    def _in_parts(self, gradient: Tensor) -> Tensor:
        batch, length, heads, dim = gradient.shape
        return (
            gradient.new_empty(batch, length, heads * self.parts, dim)
            if self.parts > 1
            else gradient
        )


_NO_OPTIONS = Options()


def prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options, wants_dbias: bool
) -> Kernels:
    """For addressable tensors of these shapes, and options of these kinds."""
    window, deterministic = options.window, options.deterministic
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    dtype, features = dtype_name(q.dtype), lists.features_of(gpu, options)
    sequences = None if options.cu_seqlens_q is None else len(options.cu_seqlens_q) - 1
    lengths = q_len // (sequences or 1), k_len // (sequences or 1)
    separate_dq = deterministic or heuristics.rows_are_short(gpu, dim, *lengths, window)
    long_work = heuristics.work_is_long(*lengths, window)
    configs = kernels(gpu, dtype, dim, v_dim, separate_dq, features, wants_dbias, long_work)
    fused, group = configs[0].gradients == "qkv", heads // kv_heads
    key_tiles = batch * kv_heads * ceil_div(k_len, configs[0].tile.held)
    # A work tile has one list of blocks, so it cannot go through heads with different masks.
    parts = (
        group if lists.mask_heads(options) > 1 else heuristics.group_parts(gpu, key_tiles, group)
    )

    def main(config: BackwardKernel) -> Pass:
        tile = config.tile.held, config.tile.passing
        complete = lists.prepare(gpu, q, k, options, tile, config.holds_keys)
        return Pass(config, compiler.load(config, gpu.target), complete)

    def side(step: str, *names: str) -> Callable[..., None]:
        return compiler.load(
            PrePostKernel(step, dtype, gpu.arch, features.only(*names)), gpu.target
        )

    def strips(gap: int) -> int:
        """As `Sequence.in_workspace` places them."""
        if sequences is None:
            return ceil_div(q_len + gap, 16)
        return q_len // 16 + (sequences + 2) * (1 + gap // 16)

    dbias_shape = None
    if wants_dbias:  # atomic sums over a broadcast dimension have no fixed order
        dbias_shape = (batch, heads, q_len, k_len) if deterministic else tuple(options.bias.shape)
    return Kernels(
        numbers=(tuple(window), gpu.sm_count),
        passes=list(map(main, configs)),
        preprocess=side("Preprocess", "cu_seqlens_q", "sinks"),
        postprocess=side("Postprocess", "cu_seqlens_q") if fused else None,
        sum_groups=side("SumGroups") if parts > 1 else None,
        parts=parts,
        statistics_shape=(batch, heads, 16 * strips(STATISTICS_OVERRUN), 2),
        sums_shape=(batch, heads, ceil_div(dim, 16) * fused, 256 * strips(0)),
        dbias_shape=dbias_shape,
    )


# The last two results, the gradients of `bias` and `sinks`, may be None.
op = define_op(
    "flash_attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor dout, Tensor lse, Tensor? dlse, "
    f"bool wants_dbias, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    key=_key,
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=to_reference.gradients,
    backward=no_second_derivative("flash_attention"),
)
