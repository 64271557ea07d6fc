"""Stand-ins for the kernels, so that the host layer is tested without a GPU.

The real kernels check nothing. These assert all that they rely on, then compute in PyTorch.
"""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cute_kernels.attention import backward, forward, kvcache_launch, packing
from cute_kernels.attention.block_mask.api import pack_mask, transpose_mask
from cute_kernels.attention.kernels.config import (
    AppendKernel,
    MergeKernel,
    RotateKernel,
    TurnKernel,
)
from cute_kernels.attention.kernels.params import COMMON, Options, Window
from cute_kernels.attention.quantized import op as quantized
from cute_kernels.attention.turn import turn
from cute_kernels.gemm import launch as gemm_launch
from cute_kernels.gemm import operands, quantize
from cute_kernels.gemm.blocks.quantize.config import BothWaysKernel
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import (
    PARTS,
    TF32,
    ActivationKernel,
    ApartKernel,
    RestageKernel,
)
from cute_kernels.reference.gemm import ACTIVATIONS
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.autograd import gradients_of
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.staging import has_aligned_rows, layout_of
from tests.support import harness, mock_attention, mock_copies, mock_gemm, mock_kvcache

# These run their reference. Their own tests check their launches.
_UNMOCKED = [pack_mask, transpose_mask, quantize.op, operands.row_sums, operands.dequantize]
_UNMOCKED += [packing.number_tokens, packing.gather_rows, packing.scatter_rows]


class Launch(NamedTuple):
    config: object
    shapes: list
    pointers: list


class Forward(NamedTuple):
    """The arguments of `forward.prepare_kernels`, whose kernels count as one launch."""

    dtype: torch.dtype
    shapes: list
    window: Window
    options: Options  # as `_kinds` describes them


class Backward(NamedTuple):
    """Likewise for `backward.prepare_kernels`."""

    dtype: torch.dtype
    shapes: list
    window: Window
    options: Options
    deterministic: bool
    wants_dbias: bool


@contextmanager
def installed(gpu=TARGETS["sm_90"]):
    """Plan CPU tensors as if they were on `gpu`. Yields the list of launches."""
    launches = []

    def launch(config, *arguments):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        shapes, pointers = [tuple(t.shape) for t in tensors], [t.data_ptr() for t in tensors]
        launches.append(Launch(config, shapes, pointers))
        # Like a real kernel, write through `.data`, behind the back of the version counter.
        raw = tree_map_only(torch.Tensor, lambda tensor: tensor.data, arguments)
        with torch.autocast("cpu", enabled=False):
            return _KERNELS[type(config)](config, *raw)

    def swapping(heads_first, launch):
        """As the kernels' launchers do."""

        def swap(x):
            return x.transpose(1, 2) if x.ndim == 4 and x.itemsize == 2 else x

        def swapped(*arguments):
            if len(arguments) == 4:  # a backward's, whose last two gradients keep their order
                inputs, gradients, *rest = arguments
                gradients = *map(swap, gradients[:3]), *gradients[3:]
                return launch(tuple(map(swap, inputs)), gradients, *rest)
            return launch(*map(swap, arguments[:4]), *arguments[4:])

        return swapped if heads_first else launch

    def prepare(kind, given_gpu, q, k, v, options, *flags):
        assert given_gpu.target == gpu.target and type(options) is Options
        *wants_dbias, heads_first = flags
        flags = wants_dbias and (options.deterministic, *wants_dbias)
        assert all(type(flag) is bool for flag in flags)
        shapes = mock_kvcache.rough_shapes(q, k, v)
        config = kind(q.dtype, shapes, options.window, _kinds(options), *flags)
        return swapping(heads_first, partial(launch, config))

    def prepare_cached(given_gpu, *arguments):
        assert given_gpu.target == gpu.target
        return partial(launch, mock_kvcache.describe(*arguments))

    def prepare_gemm(given_gpu, problem):
        return partial(launch, problem), mock_gemm.aux_of(problem)

    def prepare_reference(op, given_gpu, *values):
        return partial(op.run_reference, len(values) - len(op.names))

    with ExitStack() as stack:
        for patched in (
            patch.object(plans, "gpu_for", lambda device: gpu),
            patch.object(compiler, "load", lambda config, target: partial(launch, config)),
            patch.object(forward, "prepare_kernels", partial(prepare, Forward)),
            patch.object(backward, "prepare_kernels", partial(prepare, Backward)),
            patch.object(kvcache_launch, "prepare_kernels", prepare_cached),
            patch.object(gemm_launch, "prepare_kernel", prepare_gemm),
            *[patch.object(op, "prepare", partial(prepare_reference, op)) for op in _UNMOCKED],
            patch.object(
                quantized.op, "prepare", lambda *_: partial(quantized.op.run_reference, 2)
            ),
            patch.dict(plans.PLANS, clear=True),
        ):
            stack.enter_context(patched)
        yield launches


def _check_addressable(tensor, dtype, unit_dim):
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.data_ptr() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    for dim in range(-tensor.ndim, 0):
        size, stride = tensor.shape[dim], tensor.stride(dim)
        assert size >= 1
        assert size == 1 or (stride == 1 if dim == unit_dim else stride * tensor.itemsize % 16 == 0)


def _check_apart(out, *inputs):
    def ends(t):
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize

    start, end = ends(out)
    assert all(other_end <= start or end <= other for other, other_end in map(ends, inputs))


def _choice(call):
    return call.largest(search._size_class), call.out_layout, call.transposed.out_layout


def _gemm(call, a, b, out, aux):
    if call.dtypes[0] == PARTS:
        a = harness.place(mock_copies.joined(a, b.shape[-2]))
    if call.dtypes[1] == PARTS:
        b = harness.place(mock_copies.joined(b.mT, a.shape[-1])).mT
    sizes = {"m": out.shape[-2], "n": out.shape[-1], "k": a.shape[-1]}
    assert all(rounded(size) == rounded(getattr(call, name)) for name, size in sizes.items())
    planned, call = call, call._replace(**sizes)
    assert _choice(planned) == _choice(call)  # a launch may be shared
    more = dict(zip(mock_gemm.aux_of(call), aux or (), strict=True))
    alpha, beta, c, bias = map(more.pop, ("alpha", "beta", "c", "bias"), (1.0, 1.0, None, None))
    epilogue, batch = call.epilogue, out.shape[:-2]
    columns = call.n * (2 if epilogue.gated else 1)
    assert call.out_dtype in ("float16", "bfloat16", "float32")
    assert len(batch) == 2 * call.batched and math.prod(batch) == call.batches
    assert call.batched == (call.batches > 1 or bool(call.groups))
    assert (a.shape, b.shape) == ((*batch, call.m, call.k), (*batch, call.k, columns))
    assert out.shape[-2:] == (call.m, call.n)
    assert not epilogue.gated or (call.b_k_major and not call.batched and c is None)
    dtypes = ["float32" if x in (TF32, PARTS) else x for x in call.dtypes]
    _check_addressable(a, dtypes[0], -1 if call.a_k_major else -2)
    _check_addressable(b, dtypes[1], -2 if call.b_k_major else -1)
    _check_output(call, out)
    _check_apart(out, a, b, *more.values())
    mock_gemm.check_aux(call, a, b, more)

    assert type(alpha) is type(beta) is float and epilogue.alpha == (alpha != 1)
    for tensor, dtype in (c, epilogue.c), (bias, epilogue.bias):
        assert dtype in (("",) if tensor is None else ("float16", "bfloat16", "float32"))
        assert not dtype or (tensor.dtype == getattr(torch, dtype) and not tensor.is_neg())
    if bias is not None:
        shapes = [(call.batches, columns), (1, columns)] if call.groups else [(columns,)]
        assert bias.shape in shapes
        _check_apart(out, bias)
    if call.groups:
        assert alpha == 1 and c is None and not epilogue.activation
        return mock_gemm.write_groups(call, a, b, out, bias, more)
    result = mock_gemm.product(call, a, b, more) * alpha
    if c is not None:
        assert beta != 0 and c.ndim == out.ndim
        if not _same_elements(c.expand_as(out), out):
            _check_apart(out, c)
        result += beta * c.float()
    if bias is not None:
        result += bias.float()
    out.copy_(ACTIVATIONS[epilogue.activation](result) if epilogue.activation else result)


def _check_output(call, out):
    assert out.dtype == getattr(torch, call.out_dtype) and not out.is_neg()
    unit_dim = {"rows": -1, "cols": -2, "none": None}[call.out_order]
    assert unit_dim is None or out.shape[unit_dim] == 1 or out.stride(unit_dim) == 1
    if call.out_aligned:
        assert unit_dim is not None
        _check_addressable(out, call.out_dtype, unit_dim)


def _same_elements(x, y):
    same_start = (x.data_ptr(), x.dtype) == (y.data_ptr(), y.dtype)
    return same_start and layout_of(x).same_as(layout_of(y))


def _activation(config, x, y, dx=None):
    """In a backward launch, `y` is the incoming gradient."""
    assert config.backward == (dx is not None) and (dx is None or dx.shape == x.shape)
    for tensor in (x, y, dx) if config.backward else (x, y):
        assert tensor.dtype == getattr(torch, config.dtype) and not tensor.is_neg()
        assert tensor.ndim == 2 and tensor.numel() and tensor.is_contiguous()
        assert not config.vectors or tensor.data_ptr() % 16 == y.shape[1] * y.itemsize % 16 == 0
    function = ACTIVATIONS[config.activation]
    assert function(x).shape == y.shape
    if config.backward:
        dx.copy_(*gradients_of(lambda x: [function(x)], [x.float()], [y.float()]))
    else:
        y.copy_(function(x.float()))


def _gate(config, gate, inputs, outputs):
    assert len(inputs) == len(outputs) == 1 + config.backward
    for x in gate, *inputs, *outputs:
        assert x.dtype == getattr(torch, config.dtype) and x.shape == gate.shape and not x.is_neg()
        assert x.ndim == 2 and x.numel() and x.is_contiguous()
        assert not config.vectors or x.data_ptr() % 16 == x.shape[1] * x.itemsize % 16 == 0
    gate, up, *dy = (x.float() for x in (gate, *inputs))

    def function(gate, up):
        return [ACTIVATIONS[config.activation](gate) * up]

    found = gradients_of(function, [gate, up], dy) if dy else function(gate, up)
    for out, values in zip(outputs, found, strict=True):
        out.copy_(values)


def _turn(config, q, k, q_out, k_out, tables):
    for x in q, k, q_out, k_out, *tables:
        assert x.dtype == getattr(torch, config.dtype) and not x.is_neg()
        assert config.piece == 1 or (has_aligned_rows(x) and x.shape[-1] % 16 == 0)
    turned = turn.reference(q, k, *tables, config.backward)
    for out, values in zip((q_out, k_out), turned, strict=True):
        out.copy_(values)


def _kinds(options):
    """All that `prepare_kernels` may read of the table's options."""
    kinds = mock_kvcache.kinds(options[len(COMMON) :])
    rough = [(x[0][: 1 + (len(x[0]) > 2)], x[1]) if type(x) is tuple else x for x in kinds]
    return Options(*COMMON.values(), *rough)


def _check_attention(config, q, k, v, scale, options, *others):
    assert config.dtype in (torch.float16, torch.bfloat16)
    assert type(scale) is float and math.isfinite(scale)
    assert mock_kvcache.rough_shapes(q, k, v) == config.shapes and _kinds(options) == config.options
    for tensor in q, k, v, *others:
        assert tensor.ndim == 4 and tensor.shape[3] % 8 == 0 and tensor.shape[3] <= 512
        _check_addressable(tensor, plans.dtype_name(config.dtype), -1)
    mock_attention.check_options(q, k, config.window, options)


def _attention(config, q, k, v, out, lse, scale, options):
    options = options or Options()
    _check_attention(config, q, k, v, scale, options, out)
    _check_apart(out, q, k, v)
    batch, q_len, heads, _ = q.shape
    assert out.shape == (batch, q_len, heads, v.shape[3])
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    assert lse.shape in ((0, 0, 0), (batch, heads, q_len))
    mock_attention.forward(q, k, v, out, lse, scale, config.window, options)


def _attention_on_a_cache(config, q, k, v, out, *others):
    _check_apart(out, q, k, v)
    mock_kvcache.attend(config, q, k, v, out, *others)


def _attention_backward(config, *arguments):
    inputs, (*gradients, dbias, dsinks), scale, options = arguments
    tensors = [*inputs, *gradients]
    q, k, v, out, dout, lse, dlse, dq, dk, dv = tensors
    options = options or Options()
    _check_attention(config, q, k, v, scale, options, out, dout, dq, dk, dv)
    assert [dq.shape, dk.shape, dv.shape] == [q.shape, k.shape, v.shape]
    assert out.shape == dout.shape == (*q.shape[:3], v.shape[3])
    batch, q_len, heads, _ = q.shape
    assert lse.shape == (batch, heads, q_len) and dlse.shape in (lse.shape, (0, 0, 0))
    for tensor in lse, dlse:
        assert tensor.dtype == torch.float32 and tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    assert dlse.data_ptr() or not dlse.numel()
    assert (dbias is not None, dsinks is None) == (config.wants_dbias, options.sinks is None)
    dscores, sink_sums = mock_attention.backward(tensors, scale, config.window, options)
    if dbias is not None:
        dbias.copy_(dscores.sum_to_size(options.bias.shape))
    if dsinks is not None:
        dsinks.copy_(sink_sums)


def _merge(config, outs, lses, out, lse, douts=(), dlses=()):
    """In a backward launch, `out` and `lse` are the incoming gradients."""
    assert type(outs) is type(lses) is type(douts) is type(dlses) is tuple
    assert len(outs) == len(lses) == config.stacks
    assert len(douts) == len(dlses) == config.stacks * config.backward
    assert lse.shape == (out.shape[0], out.shape[2], out.shape[1]) and lse.numel()
    parts = len(outs[0])
    assert all(t.shape == (parts, *out.shape) for t in outs + douts)
    assert all(t.shape == (parts, *lse.shape) for t in lses + dlses)
    assert all(t.dtype == torch.float32 and not t.is_neg() for t in (*lses, lse, *dlses))
    for tensor in *outs, out, *douts:
        assert tensor.dtype == getattr(torch, config.dtype) and not tensor.is_neg()
        if config.vectors and tensor.numel():
            assert tensor.shape[-1] * tensor.itemsize % 16 == 0
            _check_addressable(tensor, config.dtype, -1)

    logits = torch.cat(lses)
    absent = logits == -math.inf
    weights = logits.softmax(0)

    def weighted(rows):
        return (weights.mT[..., None] * rows).masked_fill(absent.mT[..., None], 0)

    values = torch.cat(outs).float()
    if not config.backward:
        out.copy_(weighted(values).sum(0))
        lse.copy_(logits.logsumexp(0))
        return
    dots = (values * out.float()).sum(4, keepdim=True)
    slopes = weighted(dots - weighted(dots).sum(0) + lse.mT[..., None])[..., 0].mT
    for stacks, gradient in (douts, weighted(out.float())), (dlses, slopes):
        for i, stack in enumerate(stacks):
            stack.copy_(gradient[i * parts : (i + 1) * parts])


_KERNELS = {
    GemmProblem: _gemm,
    ActivationKernel: _activation,
    ApartKernel: _gate,
    TurnKernel: _turn,
    RestageKernel: mock_copies.restage,
    BothWaysKernel: mock_copies.both_ways,
    Forward: _attention,
    Backward: _attention_backward,
    MergeKernel: _merge,
    mock_kvcache.Attend: _attention_on_a_cache,
    RotateKernel: mock_kvcache.rotate_queries,
    AppendKernel: mock_kvcache.append,
}
