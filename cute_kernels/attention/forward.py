"""The op `flash_attention`: its checks, its gradient, and the kernels of one call.

It takes q, k and v, then the first fields of `Options`.
"""

import math
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from cute_kernels.attention import backward, decode, guesses, heuristics, to_reference
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.kernels.config import MAX_DIM, ForwardKernel, padded_dim
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.options import SCHEMA, check_scale, default_scale, key_of
from cute_kernels.attention.repack import for_kernels, staged, stand_ins
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime import compiler, overrides
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense_like
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, signature

_SEED = Options._fields.index("seed")
_BIAS, _SINKS = (3 + Options._fields.index(name) for name in to_reference.GRADIENTS)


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


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_operands(q=q, k=k, v=v)
    if problem := _shape_problem(q, k, v):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}, "
            f"read as (batch, seq, heads, dim); {problem}"
        )


def _shape_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not q.ndim == k.ndim == v.ndim == 4:
        return "each must have 4 dimensions"
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        return "their batch sizes must be equal"
    if k.shape[1:3] != v.shape[1:3]:
        return "k and v must have the same length and heads"
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"the {kv_heads} heads of k and v must divide the {heads} heads of q"
    if q.shape[3] != k.shape[3]:
        return "q and k must have the same head dim"
    for dim in q.shape[3], v.shape[3]:
        if dim > MAX_DIM:
            return f"a head dim must be at most {MAX_DIM}, not {dim}"
    return None


def results_of(q: Tensor, v: Tensor) -> list[Result]:
    """The output, with batch, seq and heads in q's order in memory, and the LSE."""
    batch, q_len, heads, _ = q.shape
    out = dense_like(Layout((batch, q_len, heads, v.shape[3]), q.stride()))
    return [Result.of(out, q.dtype), Result((batch, heads, q_len), torch.float32)]


def _key(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> Hashable:
    return signature(q), signature(k), signature(v), key_of(*fields)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: str, scale: Any, *rest: Any) -> list[Result]:
    check_qkv(q, k, v)
    check_scale(scale)
    return results_of(q, v)


def _constant(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[float, float] | None:
    return (0, -math.inf) if backward.has_no_scores(q, k, Options(*fields)) else None


def _prepare(
    gpu: Gpu, out: Tensor, lse: Any, q: Tensor, k: Tensor, v: Tensor, *fields: Any
) -> Launch:
    options, default = Options(*fields), default_scale(q)
    convert, no_lse = for_kernels(options), q.new_empty((0, 0, 0), dtype=torch.float32)
    kernels = prepare_kernels(gpu, *stand_ins(q, k, v), options)

    def launch(out: Tensor, lse: Any, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> None:
        scale = default if fields[1] is None else fields[1]
        kernels(q, k, v, out, no_lse if lse is None else lse, scale, convert and convert(fields))

    return staged(launch, outputs={0: out}, inputs={2: q, 3: k, 4: v})


def prepare_kernels(gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Kernels:
    """For addressable tensors of these shapes, and options of these kinds."""
    (batch, q_len, heads, dim), (_, k_len, _, v_dim) = q.shape, v.shape
    if heuristics.decodes(q_len, k_len, options.names):
        cache = Cache()
        kernels = decode.prepare_kernels(gpu, q, k, v, cache, options)
        return lambda *arguments: kernels(*arguments, cache, 0)
    dim, v_dim, features = padded_dim(dim), padded_dim(v_dim), lists.features_of(gpu, options)
    if options.cu_seqlens_q is not None:
        batch = len(options.cu_seqlens_q) - 1
        q_len, k_len = ceil_div(q_len, batch), ceil_div(k_len, batch)
    window = options.window
    tile = heuristics.choose_forward_tile(
        gpu, dim, v_dim, q_len, k_len, heads * batch, window, features
    )
    tile = overrides.pick(tile, heuristics.all_forward_tiles(gpu, dim, v_dim, features))
    config = ForwardKernel(dtype_name(q.dtype), dim, v_dim, tile, features)
    kernel, sides, sm_count = compiler.load(config, gpu.target), tuple(window), gpu.sm_count
    complete = lists.prepare(gpu, q, k, options, (tile.queries, tile.keys), forward=True)
    guesses.order(prepare_kernels, gpu, q, k, v, options)

    def launch(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, options: Any
    ) -> None:
        aux = options and features.pick(complete(options))
        kernel((q, k, v), out, lse, scale, sides, sm_count, aux)

    return launch


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    fields = list(inputs[3:])
    fields[2] = fields[2] or torch.are_deterministic_algorithms_enabled()
    # The seed is kept, not saved: a selective checkpoint would draw a saved one again, perhaps from
    # another state of the generator, while it reuses the output.
    ctx.places = [i for i, x in enumerate(fields) if isinstance(x, Tensor) and i != _SEED]
    ctx.save_for_backward(*inputs[:3], *output, *[fields[i] for i in ctx.places])
    ctx.set_materialize_grads(False)
    for i in ctx.places:
        fields[i] = None
    ctx.fields = fields


def _backward(ctx: Any, dout: Any, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    (q, k, v, out, lse, *tensors), fields, needed = (
        ctx.saved_tensors,
        list(ctx.fields),
        ctx.needs_input_grad,
    )
    for i, tensor in zip(ctx.places, tensors, strict=True):
        fields[i] = tensor
    dout = torch.zeros_like(out) if is_zero(dout) else dout
    wants_dbias = len(needed) > _BIAS and needed[_BIAS]
    *gradients, dbias, dsinks = backward.op(
        q, k, v, out, dout, lse, None if is_zero(dlse) else dlse, wants_dbias, *fields
    )
    gradients += [None] * len(Options._fields)
    gradients[_BIAS], gradients[_SINKS] = dbias, dsinks
    return tuple(gradients[: len(needed)])


# It always gives the LSE: a graph traced without gradients may be run with them.
op = define_op(
    "flash_attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    key=_key,
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=to_reference.results,
    save=_save,
    backward=_backward,
)
