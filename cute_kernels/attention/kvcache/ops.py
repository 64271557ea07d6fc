"""`flash_attention_kvcache` for tracers, modes and tensor subclasses.

A call that appends is another op than one that only reads, and passes the scales that it writes
apart from the static ones. So a tracer is told of no mutation but those that happen.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kvcache import plan
from cute_kernels.attention.kvcache.validation import FACTORS, Operands, validate, written_factors
from cute_kernels.attention.options import SCHEMA, Options
from cute_kernels.attention.plan import result_layouts

Results = tuple[Tensor, Tensor]

_CACHE = "Tensor lengths, " + ", ".join(f"Tensor? {name}" for name in Cache._fields[1:])
_WRITTEN = ", ".join(f"Tensor({x}!)? new_{name}" for x, name in zip("cdef", FACTORS, strict=True))


def attend(operands: Operands, cache: Cache, options: Options) -> Results:
    if operands.k is None:
        return read(*operands[:3], *cache, *options.flat())
    names = written_factors(operands, cache)
    written = [getattr(cache, name) if name in names else None for name in FACTORS]
    static = [None if name in names else getattr(cache, name) for name in FACTORS]
    return append(*operands, *cache[:2], *static, *written, *options.flat())


@torch.library.custom_op(
    "cute_kernels::flash_attention_kvcache",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k_cache, Tensor v_cache, {_CACHE}, {SCHEMA}) -> (Tensor, Tensor)",
)
def read(*inputs: Any) -> Results:
    return plan.run(*_read_call(inputs), return_lse=True)


@torch.library.custom_op(
    "cute_kernels::flash_attention_kvcache_append",
    mutates_args=("k_cache", "v_cache", *(f"new_{name}" for name in FACTORS)),
    schema="(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, "
    f"{_CACHE}, {_WRITTEN}, {SCHEMA}) -> (Tensor, Tensor)",
)
def append(*inputs: Any) -> Results:
    return plan.run(*_append_call(inputs), return_lse=True)


def _read_call(inputs: tuple[Any, ...]) -> tuple[Operands, Cache, Options]:
    operands = Operands._make((*inputs[:3], None, None))
    return operands, Cache(*inputs[3:9]), Options.from_flat(inputs[9:])


def _append_call(inputs: tuple[Any, ...]) -> tuple[Operands, Cache, Options]:
    factors = [x if y is None else y for x, y in zip(inputs[7:11], inputs[11:15], strict=True)]
    return Operands(*inputs[:5]), Cache(*inputs[5:7], *factors), Options.from_flat(inputs[15:])


def _fake_results(operands: Operands, cache: Cache, options: Options) -> Results:
    validate(operands, cache)
    q = operands.q
    out, lse = result_layouts(q, operands.v_cache)
    return q.new_empty_strided(*out), q.new_empty_strided(*lse, dtype=torch.float32)


read.register_fake(lambda *inputs: _fake_results(*_read_call(inputs)))
append.register_fake(lambda *inputs: _fake_results(*_append_call(inputs)))
