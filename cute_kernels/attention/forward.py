"""The op `flash_attention`: its checks, its gradient, and the kernels of one call.

It takes q, k and v, then the first fields of `Options`.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cute_kernels.attention import (
    backward,
    captured_backward,
    chunk,
    decode,
    guesses,
    to_reference,
)
from cute_kernels.attention.bias import with_aligned_bias
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.block_mask.evaluate import SharedBits
from cute_kernels.attention.heuristics.chunk import all_chunk_tiles, choose_tile
from cute_kernels.attention.heuristics.common import needs_counter, with_bias_stages
from cute_kernels.attention.heuristics.decode import decodes
from cute_kernels.attention.heuristics.forward import all_forward_tiles
from cute_kernels.attention.invariance import check_invariance, is_invariant
from cute_kernels.attention.kernels.chunk.config import ChunkTile
from cute_kernels.attention.kernels.config import MAX_DIM, WIDE, ForwardKernel, padded_dim
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import COMMON, FIRST_CAPTURED, Options
from cute_kernels.attention.options import (
    SCHEMA,
    check_counts,
    check_scale,
    default_scale,
    key_of,
    likeness_of,
)
from cute_kernels.attention.repack import (
    dense_result,
    for_kernels,
    roughly,
    staged,
    stand_ins,
    with_rounded_length,
)
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.pointwise.sums import wanted_of
from cute_kernels.runtime import compiler, overrides
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, shared, signature
from cute_kernels.runtime.staging import has_aligned_rows

_SEED = Options._fields.index("seed")
_BIAS, _SINKS = (3 + Options._fields.index(name) for name in to_reference.GRADIENTS)
_CAPTURED = 3 + FIRST_CAPTURED
_NO_GRADIENTS = [None] * len(Options._fields)


class Kernels(Protocol):
    """`lse` is empty if it is not wanted, and `options` is None if it has none of the table's."""

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        options: Any,
        /,
    ) -> None: ...


def check_qkv(q: Tensor, k: Tensor, v: Tensor, heads_first: bool = False) -> None:
    check_operands(q=q, k=k, v=v)
    check_shapes(q, k, v, heads_first)


def check_shapes(
    q: Tensor, k: Tensor, v: Tensor, heads_first: bool = False, most: int = MAX_DIM
) -> None:
    if problem := _shape_problem(q.shape, k.shape, v.shape, 2 - heads_first, most):
        dims = "heads, seq" if heads_first else "seq, heads"
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}, "
            f"read as (batch, {dims}, dim); {problem}"
        )


def _shape_problem(q: Any, k: Any, v: Any, heads_at: int, most: int) -> str | None:
    if not len(q) == len(k) == len(v) == 4:
        return "each must have 4 dimensions"
    if not q[0] == k[0] == v[0]:
        return "their batch sizes must be equal"
    if k[1] != v[1] or k[2] != v[2]:
        return "k and v must have the same length and heads"
    heads, kv_heads = q[heads_at], k[heads_at]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"the {kv_heads} heads of k and v must divide the {heads} heads of q"
    if q[3] != k[3]:
        return "q and k must have the same head dim"
    for dim in q[3], v[3]:
        if dim > most:
            return f"a head dim must be at most {most}, not {dim}"
    return None


def results_of(q: Tensor, v: Tensor, heads_first: bool = False) -> list[Result]:
    """The output, with batch, seq and heads in q's order in memory, and the LSE."""
    batch, x, y, _ = q.shape
    lse = Result((batch, x, y) if heads_first else (batch, y, x), torch.float32)
    return [dense_result((batch, x, y, v.shape[3]), q, heads_first), lse]


def _key(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> Hashable:
    return signature(q), signature(k), signature(v), key_of(*fields)


def _likeness(q: Tensor, k: Tensor, v: Tensor, *fields: Any, heads_first: bool = False) -> Hashable:
    tensors = roughly(q, heads_first), roughly(k, heads_first), roughly(v, heads_first)
    return tensors, likeness_of(*fields)


def _check(
    q: Tensor, k: Tensor, v: Tensor, *fields: Any, heads_first: bool = False
) -> list[Result]:
    check_qkv(q, k, v, heads_first)
    check_scale(fields[1])
    if len(fields) > len(COMMON):
        check_invariance(Options(*fields))
    return results_of(q, v, heads_first)


def _constant(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[float, float] | None:
    return (0, -math.inf) if backward.has_no_scores(q, k, Options(*fields)) else None


def _prepare(
    gpu: Gpu,
    out: Tensor,
    lse: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *fields: Any,
    heads_first: bool = False,
) -> Launch:
    options, default = Options(*fields), default_scale(q)
    convert, no_lse = for_kernels(options), q.new_empty((0, 0, 0), dtype=torch.float32)
    kernels = prepare_kernels(gpu, *stand_ins(q, k, v, heads_first), options, heads_first)

    def launch(out: Tensor, lse: Any, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> None:
        scale = default if fields[1] is None else fields[1]
        kernels(q, k, v, out, no_lse if lse is None else lse, scale, convert and convert(fields))

    return shared(staged(launch, outputs={0: out}, inputs={2: q, 3: k, 4: v}))


def prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options, heads_first: bool = False
) -> Kernels:
    """For addressable tensors of these shapes, or their transposes, and options of these kinds.

    They serve all lengths that have the same `rounded` one.
    """
    (batch, q_len, heads, dim), (_, k_len, _, v_dim) = q.shape, v.shape
    whole = _, _, q_len, k_len = batch, heads, rounded(q_len), rounded(k_len)
    check_counts(options, *whole)
    if is_invariant(gpu, options):
        q, k, v = map(with_rounded_length, (q, k, v))
        return chunk.prepare_kernels(gpu, q, k, v, Cache(), options, heads_first)
    if bits := SharedBits.of(gpu, q, k, options):
        inner = prepare_kernels(gpu, q, k, v, bits.like(options, q), heads_first)
        return lambda q, k, v, out, lse, scale, options: inner(
            q, k, v, out, lse, scale, bits.apply(options, q, k, heads_first)
        )
    if max(dim, v_dim) <= WIDE and decodes(q_len, k_len, heads // k.shape[2], options.names):
        q, k, v = map(with_rounded_length, (q, k, v))
        return decode.prepare_kernels(gpu, q, k, v, Cache(), options, heads_first)
    features = lists.features_of(options, k_len)
    if options.cu_seqlens_q is not None:
        batch = len(options.cu_seqlens_q) - 1
        q_len, k_len = ceil_div(q_len, batch), ceil_div(k_len, batch)
    window = options.window
    shape = batch, heads, q_len, k_len
    tile = choose_tile(gpu, (dim, v_dim), shape, heads // k.shape[2], window, features)
    dims = dim, v_dim = padded_dim(dim), padded_dim(v_dim)
    tiles = all_forward_tiles(gpu, *dims, features)
    tile = overrides.pick(tile, (*tiles, *all_chunk_tiles(gpu, *dims, features)))
    if isinstance(tile, ChunkTile):
        q, k, v = map(with_rounded_length, (q, k, v))
        return chunk.prepare_kernels(gpu, q, k, v, Cache(), options, heads_first, tile=tile)
    config = with_bias_stages(gpu, ForwardKernel(dtype_name(q.dtype), dim, v_dim, tile, features))
    kernel = compiler.load(config, gpu.target)
    pick = lists.prepare(gpu, whole, options, features, (tile.queries, tile.keys), forward=True)
    planned = tuple(window), gpu.sm_count * (1 + (tile.arch == 80)), int(heads_first)
    work_tiles = batch * heads * ceil_div(q_len, tile.queries)
    aligns_bias = config.bias_stages or lists.reads_bias(features, whole[3])
    claims = tile.arch == 90 and needs_counter(gpu, work_tiles, features)
    guesses.order(prepare_kernels, gpu, q, k, v, options)

    def launch(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, options: Any
    ) -> None:
        counter = lse.new_empty(2) if claims else None
        numbers = scale, 0 if counter is None else counter.data_ptr(), *planned
        options = with_aligned_bias(options) if aligns_bias else options
        aux = options and pick(options, q, q.shape[1 + heads_first], k.shape[1 + heads_first])
        kernel((q, k, v), out, lse, numbers, aux)

    return launch


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *fields = inputs
    fields[2] = fields[2] or torch.are_deterministic_algorithms_enabled()
    # The seed is kept, not saved: a selective checkpoint would draw a saved one again, perhaps from
    # another state of the generator, while it reuses the output.
    given = [i for i in range(len(COMMON), len(fields)) if fields[i] is not None and i != _SEED]
    places = given and [i for i in given if isinstance(fields[i], Tensor)]
    ctx.save_for_backward(q, k, v, *output, *[fields[i] for i in places])
    ctx.set_materialize_grads(False)
    for i in places:
        fields[i] = None
    ctx.call = fields, places


def differentiate(
    backward_op: Callable[..., Any], ctx: Any, dout: Any, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    (q, k, v, out, lse, *tensors), (fields, places) = ctx.saved_tensors, ctx.call
    if places:
        fields = list(fields)
        for i, tensor in zip(places, tensors, strict=True):
            fields[i] = tensor
    dout = torch.zeros_like(out) if is_zero(dout) else dout
    needed = ctx.needs_input_grad
    wants_dbias = len(needed) > _BIAS and needed[_BIAS]
    dlse = None if is_zero(dlse) else dlse
    *gradients, dbias, dsinks = backward_op(q, k, v, out, dout, lse, dlse, wants_dbias, *fields)
    gradients += _NO_GRADIENTS
    gradients[_BIAS], gradients[_SINKS] = dbias, dsinks
    if len(needed) > _CAPTURED and (wanted := wanted_of(needed[_CAPTURED:])):
        gradients[_CAPTURED:] = captured_backward.op(q, k, v, out, dout, lse, dlse, wanted, *fields)
    return tuple(gradients[: len(needed)])


# It always gives the LSE: a graph traced without gradients may be run with them.
op = define_op(
    "flash_attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    key=_key,
    likeness=_likeness,
    out_likeness=has_aligned_rows,
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=to_reference.results,
    save=save,
    backward=partial(differentiate, backward.op),
)
