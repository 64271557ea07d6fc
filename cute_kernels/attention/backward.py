"""The op `flash_attention_backward`: its kernels, in order, and the memory that they pass on."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention import bias, to_reference
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.block_mask.api import transposed_bits
from cute_kernels.attention.block_mask.evaluate import SharedBits
from cute_kernels.attention.heuristics.backward import (
    backward_passes,
    backward_tile,
    bias_gradient_kernel,
    group_parts,
    separates_dq,
    tiny_backward,
    work_is_long,
)
from cute_kernels.attention.heuristics.common import needs_counter, tiny_side, with_bias_stages
from cute_kernels.attention.kernels.backward.config import (
    BYTES_PER_TURN,
    STATISTICS_OVERRUN,
    BackwardKernel,
    PrePostKernel,
    TiesKernel,
    TinyBackwardKernel,
)
from cute_kernels.attention.kernels.config import CELL, WIDE
from cute_kernels.attention.kernels.params import BLOCK_SPARSE, PLAIN, Features, Options, Window
from cute_kernels.attention.options import SCHEMA, default_scale, key_of, likeness_of
from cute_kernels.attention.repack import dense_result, for_kernels, roughly, staged, stand_ins
from cute_kernels.device.program import Scattered
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import no_second_derivative
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, shared, signature
from cute_kernels.runtime.staging import has_usable_pointer

_TIES = "cu_seqlens_q", "cu_seqlens_k", "bias", "softcap", "floors"  # with the masks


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
        lse, dlse, fields = packed(values[10]), values[11], values[13:]
        inputs = *values[5:10], lse, no_dlse if dlse is None else packed(dlse)
        scale = default if fields[1] is None else fields[1]
        kernels(inputs, values[:5], scale, convert and convert(fields))

    outputs, inputs = dict(enumerate(values[:3])), dict(enumerate(values[5:10], 5))
    return shared(staged(launch, outputs, inputs))


def packed(tensor: Tensor) -> Tensor:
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
    long_work: bool = False,
    scattered: Scattered | None = None,
    ordered: bool = False,
) -> tuple[BackwardKernel, ...]:
    step = 128 if max(dim, v_dim) > WIDE else 16 if gpu.arch == 90 else 64
    dim, v_dim = round_up(dim, step), round_up(v_dim, step)
    features = features.without("sinks")  # the LSE holds them
    names = ["b"] if scattered else backward_passes(gpu, dim, v_dim, separate_dq)
    tile = partial(backward_tile, gpu, dim, v_dim, features, long_work)
    configs = (BackwardKernel(dtype, dim, v_dim, x, tile(x), features, scattered) for x in names)
    ordered = ordered and names == ["qkv"]
    return tuple(replace(with_bias_stages(gpu, x), ordered=ordered) for x in configs)


class Pass(NamedTuple):
    kernel: Callable[..., None]
    pick: Callable[[Options, Tensor, int, int], Any]
    holds_keys: bool
    written: Callable[[Any], Any]  # from dq or its sums, dk, dv, None, and dbias


@dataclass(frozen=True, slots=True)
class Kernels:
    planned: tuple[Any, ...]  # the last of `Numbers`
    passes: list[Pass]
    preprocess: Callable[..., None]
    postprocess: Callable[..., None] | None  # if dQ comes as sums
    sum_groups: Callable[..., None] | None
    parts: int  # of each group of query heads
    claims: bool
    turns: int  # the counts that order the additions to the sums
    aligns_bias: bool
    statistics_shape: tuple[int, ...]
    sums: tuple[int, ...] | Tensor  # their shape, or an empty tensor
    count_ties: Callable[..., None] | None  # if rows may have floors
    bias_gradient: Callable[..., None] | None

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
            if self.count_ties:
                options = options._replace(floors=lse.new_empty(self.statistics_shape[:3]))
            if self.aligns_bias:
                options = bias.with_aligned_bias(options)
            by_keys = _by_keys(options, *lengths) if self.passes[0].holds_keys else None
        if sinks is not None:
            sink_terms = lse.new_empty((*statistics.shape[:2], statistics.shape[2] // 16))
        sums = lse.new_empty(self.sums) if isinstance(self.sums, tuple) else self.sums
        parts = [self._in_parts(x) for x in (dk, dv)] if self.sum_groups else (dk, dv)
        results = sums if self.postprocess else dq, *parts, None, dbias
        counter = lse.new_empty(2) if self.claims else None  # each pass leaves it as it was
        if self.turns:  # their counts follow it
            counter = lse.new_zeros(2 + self.turns)
        numbers = scale, 0 if counter is None else counter.data_ptr(), *self.planned

        others = dout, lse, dlse, statistics, self._to_clear(sums, q, k), sinks, sink_terms
        self.preprocess(out, others, offsets, heads_first)
        if self.count_ties:
            self.count_ties(statistics, lengths, numbers, options)
        for kernel, pick, holds_keys, written in self.passes:
            aux = options and pick(by_keys if holds_keys else options, q, *lengths)
            kernel((q, k, v, dout), statistics, written(results), numbers, aux)
        if self.postprocess:
            self.postprocess(sums, (dq, scale), offsets, heads_first)
        if self.sum_groups:
            self.sum_groups(parts[0], (dk,), None, heads_first)
            self.sum_groups(parts[1], (dv,), None, heads_first)
        if self.bias_gradient:
            self.bias_gradient((q, k, v, dout), statistics, dbias, numbers, options)
        if sink_terms is not None:
            torch.sum(sink_terms, (0, 2), out=dsinks)

    def _to_clear(self, sums: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """In turns, the first tile stores its part. Only queries that meet none need zeros."""
        window, _, heads_first = self.planned
        lengths = q.shape[1 + heads_first], k.shape[1 + heads_first]
        return sums[:, :, :0] if self.turns and Window(*window).leaves_all_a_key(*lengths) else sums

    def _in_parts(self, gradient: Tensor) -> Tensor:
        shape = list(gradient.shape)
        shape[2 - self.planned[-1]] *= self.parts
        return gradient.new_empty(shape)


def _by_keys(options: Options, q_len: int, k_len: int) -> Options:
    if options.mask_bits is None:
        return options
    if options.cu_seqlens_q is not None:  # the mask is as large as its caller chose
        q_len, k_len = options.mask_bits.shape[2], CELL * options.mask_cells.shape[3]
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
    scattered: Scattered | None = None,
) -> Callable[[tuple[Tensor, ...], Any, float, Any], None]:
    """As `forward.prepare_kernels`. With `scattered`, it gives only those sums, in `dq`'s place."""
    if bits := SharedBits.of(gpu, q, k, options):
        like = bits.like(options, q)
        inner = prepare_kernels(gpu, q, k, v, like, wants_dbias, heads_first, scattered)
        return lambda inputs, gradients, scale, options: inner(
            inputs, gradients, scale, bits.apply(options, inputs[0], inputs[1], heads_first)
        )
    window = options.window
    (batch, q_len, heads, dim), (_, k_len, kv_heads, v_dim) = q.shape, v.shape
    shape = _, _, q_len, k_len = batch, heads, rounded(q_len), rounded(k_len)
    dtype, features = dtype_name(q.dtype), lists.features_of(options, k_len)
    if "bias" in features and "score_mod" not in features:
        features = features.having("floors")
    sequences = None if options.cu_seqlens_q is None else len(options.cu_seqlens_q) - 1
    lengths = q_len // (sequences or 1), k_len // (sequences or 1)
    configs: tuple[BackwardKernel, ...]
    side, group = (
        tiny_side(gpu, max(dim, v_dim), *lengths, batch * heads, features),
        heads // kv_heads,
    )
    if side and not scattered:
        configs = (tiny_backward(dtype, (dim, v_dim), side, features, wants_dbias),)
    else:
        separate_dq = separates_dq(gpu, dim, (batch * heads, *lengths), options, features)
        choices = features, work_is_long(*lengths, window), scattered, options.deterministic
        configs = kernels(gpu, dtype, dim, v_dim, separate_dq, *choices)
    sums_bias = isinstance(configs[0], TinyBackwardKernel) and configs[0].sums_bias
    dbias_apart = wants_dbias and not sums_bias
    key_tiles = batch * kv_heads * ceil_div(k_len, configs[0].tile.held)
    # A work tile has one list of blocks, so it cannot go through heads with different masks.
    is_apart = side or lists.mask_extent(shape, options, features)[1] > 1
    parts = 1 if scattered else group if is_apart else group_parts(gpu, key_tiles, group)

    def main(config: BackwardKernel) -> Pass:
        tile = config.tile.held, config.tile.passing
        pick = lists.prepare(gpu, shape, options, config.features, tile, config.holds_keys)
        if isinstance(config, TinyBackwardKernel) and sums_bias:
            return Pass(
                bias.prepare_tiny(gpu, config, batch, heads), pick, False, itemgetter(0, 1, 2, 4)
            )
        written = itemgetter(*[i if wanted else 3 for i, wanted in enumerate(config.writes)])
        return Pass(compiler.load(config, gpu.target), pick, config.holds_keys, written)

    def small(step: str, *names: str) -> Callable[..., None]:
        return compiler.load(
            PrePostKernel(step, dtype, gpu.arch, features.only(*names)), gpu.target
        )

    def strips(gap: int) -> int:
        """As `Sequence.in_workspace` places them."""
        if sequences is None:
            return ceil_div(q_len + gap, 16)
        return q_len // 16 + (sequences + 2) * (1 + gap // 16)

    def ties() -> Callable[..., None]:
        config = TiesKernel(gpu.arch, features.only(*BLOCK_SPARSE, *_TIES))
        kernel, pick = compiler.load(config, gpu.target), config.features.picker
        return lambda *arguments: kernel(*arguments[:3], pick(arguments[3]))

    def bias_gradient() -> Callable[..., None]:
        scores = sequences or batch, heads, *lengths
        sharers = scores[0] * heads // (options.bias.shape[0] * options.bias.shape[1])
        config = bias_gradient_kernel(gpu, dtype, max(dim, v_dim), features, sharers)
        return bias.prepare_gradient(gpu, config, scores)

    fused = configs[0].gradients == "qkv"
    sums = batch, heads, ceil_div(dim, 16) * fused, 256 * strips(0)
    query_tiles = batch * heads * ceil_div(q_len, configs[-1].tile.held)
    is_staged = any(config.bias_stages for config in configs)
    is_alone = isinstance(configs[0], TinyBackwardKernel) and not dbias_apart
    rows = configs[0].tile.held if is_alone else 16 * strips(STATISTICS_OVERRUN)
    return Kernels(
        planned=(tuple(window), gpu.sm_count, int(heads_first)),
        passes=list(map(main, configs)),
        preprocess=small("Preprocess", "cu_seqlens_q", "sinks", "floors"),
        postprocess=small("Postprocess", "cu_seqlens_q") if fused else None,
        sum_groups=small("SumGroups") if parts > 1 else None,
        parts=parts,
        claims=configs[0].tile.arch == 90
        and needs_counter(gpu, max(key_tiles * parts, query_tiles), features),
        turns=4 * math.prod(sums) // BYTES_PER_TURN * configs[0].ordered,
        aligns_bias=is_staged or dbias_apart or lists.reads_bias(features, k_len),
        statistics_shape=(batch, heads, rows, 2),
        sums=sums if fused else q.new_empty(sums, dtype=torch.float32),
        count_ties=ties() if "floors" in features else None,
        bias_gradient=bias_gradient() if dbias_apart else None,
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
