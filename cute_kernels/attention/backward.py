"""The op `flash_attention_backward`: its kernels, in order, and the memory that they pass on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention import heuristics, to_reference
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.block_mask.api import transposed_bits
from cute_kernels.attention.kernels.config import (
    STATISTICS_OVERRUN,
    WIDE,
    BackwardKernel,
    PrePostKernel,
)
from cute_kernels.attention.kernels.params import PLAIN, Features, Options
from cute_kernels.attention.options import SCHEMA, default_scale, key_of, likeness_of
from cute_kernels.attention.repack import dense_result, for_kernels, roughly, staged, stand_ins
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import no_second_derivative
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, shared, signature
from cute_kernels.runtime.staging import has_usable_pointer


def has_no_scores(q: Tensor, k: Tensor, options: Options) -> bool:
    no_sequences = options.cu_seqlens_q is not None and len(options.cu_seqlens_q) == 1
    return 0 in q.shape[:3] or k.shape[1] == 0 or no_sequences


def _key(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    dlse: Any,
    wants_dbias: bool,
    *fields: Any,
) -> Hashable:
    deterministic = fields[2] or torch.are_deterministic_algorithms_enabled()
    tensors = signature(q), signature(k), signature(v), signature(out), signature(dout)
    return tensors, key_of(*fields), deterministic, wants_dbias


def _likeness(*arguments: Any, heads_first: bool = False) -> Hashable:
    choices = arguments[7], arguments[10] or torch.are_deterministic_algorithms_enabled()
    return *[roughly(x, heads_first) for x in arguments[:5]], choices, likeness_of(*arguments[8:])


def _check(*arguments: Any, heads_first: bool = False) -> list[Result | None]:
    """The gradients of q, k and v, and of the bias and the sinks or None."""
    wants_dbias, options = arguments[7], Options(*arguments[8:])
    others = options.bias if wants_dbias else None, options.sinks
    return [
        *[dense_result(tuple(x.shape), x, heads_first) for x in arguments[:3]],
        *[None if x is None else Result(tuple(x.shape), x.dtype) for x in others],
    ]


def _constant(q: Tensor, k: Tensor, *rest: Any) -> list[float] | None:
    return [0] * 5 if has_no_scores(q, k, Options(*rest[6:])) else None


def _prepare(gpu: Gpu, *values: Any, heads_first: bool = False) -> Launch:
    (q, k, v), wants_dbias, options = values[5:8], values[12], Options(*values[13:])
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    default, convert = default_scale(q), for_kernels(options)
    kernels = prepare_kernels(
        gpu, *stand_ins(q, k, v, heads_first), options, wants_dbias, heads_first
    )
    no_dlse = q.new_empty((0, 0, 0), dtype=torch.float32)

    def launch(*values: Any) -> None:
        lse, dlse, fields = _packed(values[10]), values[11], values[13:]
        inputs = *values[5:10], lse, no_dlse if dlse is None else _packed(dlse)
        scale = default if fields[1] is None else fields[1]
        kernels(inputs, values[:5], scale, convert and convert(fields))

    outputs, inputs = dict(enumerate(values[:3])), dict(enumerate(values[5:10], 5))
    return shared(staged(launch, outputs, inputs), when=not wants_dbias)


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and has_usable_pointer(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@cache
def kernels(
    gpu: Gpu,
    dtype: str,
    dim: int,
    v_dim: int,
    separate_dq: bool,
    features: Features = PLAIN,
    wants_dbias: bool = False,
    long_work: bool = False,
) -> tuple[BackwardKernel, ...]:
    step = 128 if max(dim, v_dim) > WIDE else 16 if gpu.arch == 90 else 64
    dim, v_dim = round_up(dim, step), round_up(v_dim, step)
    features = features.without("sinks")  # the LSE holds them
    passes = heuristics.backward_passes(
        gpu, dim, v_dim, separate_dq, features, wants_dbias, long_work
    )
    return tuple(BackwardKernel(dtype, dim, v_dim, name, tile, features) for name, tile in passes)


class Pass(NamedTuple):
    kernel: Callable[..., None]
    pick: Callable[[Options, int, int], Any]
    holds_keys: bool
    written: Callable[[Any], Any]  # from dq or its sums, dk, dv, the sums of dbias, and None


@dataclass(frozen=True, slots=True)
class Kernels:
    planned: tuple[Any, ...]  # the last of `Numbers`
    passes: list[Pass]
    preprocess: Callable[..., None]
    postprocess: Callable[..., None] | None  # if dQ comes as sums
    sum_groups: Callable[..., None] | None
    parts: int  # of each group of query heads
    claims: bool
    statistics_shape: tuple[int, ...]
    sums: tuple[int, ...] | Tensor  # their shape, or an empty tensor
    dbias_shape: tuple[int, ...] | None  # of its fp32 sums

    def __call__(
        self, inputs: tuple[Tensor, ...], gradients: Any, scale: float, options: Any
    ) -> None:
        """`dlse` is empty for zeros, and `options` is None if it has none of the table's."""
        (q, k, v, out, dout, lse, dlse), (dq, dk, dv, dbias, dsinks) = inputs, gradients
        by_keys, offsets, sinks, sink_terms = options, None, None, None
        heads_first, statistics = self.planned[-1], lse.new_empty(self.statistics_shape)
        if options:
            offsets, sinks = options.cu_seqlens_q, options.sinks
            lengths = q.shape[1 + heads_first], k.shape[1 + heads_first]
            by_keys = _by_keys(options, *lengths)
        if sinks is not None:
            sink_terms = lse.new_empty((*statistics.shape[:2], statistics.shape[2] // 16))
        sums = lse.new_empty(self.sums) if isinstance(self.sums, tuple) else self.sums
        bias_sums = None if self.dbias_shape is None else lse.new_zeros(self.dbias_shape)
        parts = [self._in_parts(x) for x in (dk, dv)] if self.sum_groups else (dk, dv)
        results = sums if self.postprocess else dq, *parts, bias_sums, None
        counter = lse.new_empty(2) if self.claims else None  # each pass leaves it as it was
        numbers = scale, 0 if counter is None else counter.data_ptr(), *self.planned

        others = dout, lse, dlse, statistics, sums, sinks, sink_terms
        self.preprocess(out, others, offsets, heads_first)
        for kernel, pick, holds_keys, written in self.passes:
            aux = options and pick(by_keys if holds_keys else options, *lengths)
            kernel((q, k, v, dout), statistics, written(results), numbers, aux)
        if self.postprocess:
            self.postprocess(sums, (dq, scale), offsets, heads_first)
        if self.sum_groups:
            self.sum_groups(parts[0], (dk,), None, heads_first)
            self.sum_groups(parts[1], (dv,), None, heads_first)
        if bias_sums is not None:
            dbias.copy_(bias_sums.sum_to_size(dbias.shape))
        if sink_terms is not None:
            torch.sum(sink_terms, (0, 2), out=dsinks)

    def _in_parts(self, gradient: Tensor) -> Tensor:
        shape = list(gradient.shape)
        shape[2 - self.planned[-1]] *= self.parts
        return gradient.new_empty(shape)


def _by_keys(options: Options, q_len: int, k_len: int) -> Options:
    if options.mask_bits is None:
        return options
    bits = transposed_bits(options.mask_bits, options.mask_cells, q_len, k_len)
    return options._replace(mask_bits=bits, mask_cells=options.mask_cells.mT)


def prepare_kernels(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    wants_dbias: bool,
    heads_first: bool = False,
) -> Kernels:
    """As `forward.prepare_kernels`."""
    window, deterministic = options.window, options.deterministic
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    dtype, features = dtype_name(q.dtype), lists.features_of(options)
    q_len, k_len = rounded(q_len), rounded(k_len)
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
        pick = lists.prepare(gpu, (q_len, k_len), options, config.features, tile, config.holds_keys)
        places = [i if wanted else 4 for i, wanted in enumerate(config.writes)]
        written = itemgetter(3 if config.gradients == "b" else places[0], *places[1:])
        return Pass(compiler.load(config, gpu.target), pick, config.holds_keys, written)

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
        dbias_shape = (
            (batch, heads, q.shape[1], k.shape[1]) if deterministic else tuple(options.bias.shape)
        )
    sums = batch, heads, ceil_div(dim, 16) * fused, 256 * strips(0)
    query_tiles = batch * heads * ceil_div(q_len, configs[-1].tile.held)
    return Kernels(
        planned=(tuple(window), gpu.sm_count, int(heads_first)),
        passes=list(map(main, configs)),
        preprocess=side("Preprocess", "cu_seqlens_q", "sinks"),
        postprocess=side("Postprocess", "cu_seqlens_q") if fused else None,
        sum_groups=side("SumGroups") if parts > 1 else None,
        parts=parts,
        claims=heuristics.claims(gpu, max(key_tiles * parts, query_tiles), features),
        statistics_shape=(batch, heads, 16 * strips(STATISTICS_OVERRUN), 2),
        sums=sums if fused else q.new_empty(sums, dtype=torch.float32),
        dbias_shape=dbias_shape,
    )


# The last two results, the gradients of `bias` and `sinks`, may be None.
op = define_op(
    "flash_attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor dout, Tensor lse, Tensor? dlse, "
    f"bool wants_dbias, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    key=_key,
    likeness=_likeness,
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=to_reference.gradients,
    backward=no_second_derivative("flash_attention"),
)
