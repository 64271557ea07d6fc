"""What a function does throughout a box of arguments, by interval arithmetic in the kernel."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.device import gmem, ptx, scalars
from cute_kernels.device.integers import (
    Index,
    clamp,
    maximum,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.device.intervals import LIMITS, Interval, rule_of
from cute_kernels.device.lowering import Evaluator

MAX_SCAN = 1024  # elements of a tensor that a warp reads for their bounds


def bounds_of(
    evaluator: Evaluator,
    arguments: Sequence[Any],
    box: Mapping[int, Interval],
    outputs: Sequence[int],
) -> list[Interval]:
    """Of integer or bool nodes, where the arguments in `box` vary and the others are as given.

    If a load varies, the whole warp must have the same box.
    """
    program, found = evaluator.program, dict[int, Interval]()

    def bound(i: int) -> Interval:
        node, rule = program.nodes[i], rule_of(program, i)
        if program.reads[i].isdisjoint(box):
            (value,) = evaluator.values(arguments, [i])
            return Interval(*[select(value, 1, 0) if isinstance(value, Boolean) else value] * 2)
        if node.op == "argument":
            return box[node.value]
        if node.op == "load":
            return _scanned(evaluator, i, [get(x, evaluator.width(x)) for x in node.inputs])
        if rule is None or i in evaluator.overflows:
            return evaluator.ranges[i]
        return rule(*[get(x, evaluator.width(i, *node.inputs)) for x in node.inputs])

    def get(i: int, kind: Any) -> Interval:
        if i not in found:
            found[i] = bound(i)
        return Interval(*map(kind, found[i]))

    return [get(i, evaluator.width(i)) for i in outputs]


def _scanned(evaluator: Evaluator, load: int, indices: list[Interval]) -> Interval:
    node, limits = evaluator.program.nodes[load], evaluator.ranges[load]
    tensor, firsts, counts = evaluator.function.tensors[node.value], [], []
    for i, index, size in zip(node.inputs, indices, tensor.shape, strict=True):
        first, last = (scalars.position(x, size, evaluator.ranges[i]) for x in index)
        wraps = (index.low < 0) & (index.high >= 0)
        firsts.append(select(wraps, 0, first))
        counts.append(select(wraps, size, last + 1 - first))
    total = Int32(1)
    for count in counts:
        total = minimum(total * minimum(count, MAX_SCAN + 1), MAX_SCAN + 1)
    read = partial(_read, evaluator.program.tensors[node.value][0], tensor, firsts, counts)
    ends = _extremes(read, select(total > MAX_SCAN, 0, total))
    # The ends of 32 bits stand for all beyond them.
    kind, own = evaluator.width(load), []
    for end, saturated, limit in zip(ends, LIMITS["int32"], limits, strict=True):
        own.append(select((total > MAX_SCAN) | (end == saturated), kind(limit), kind(end)))
    return Interval(*own)


def _read(dtype: str, tensor: cute.Tensor, firsts: list, counts: list, n: Index) -> Int32:
    """The `n`-th element of a box."""
    at = [
        first + remainder(quotient(n, math.prod(counts[dim + 1 :])), counts[dim])
        for dim, first in enumerate(firsts)
    ]
    value = scalars.read(dtype, gmem.address_of(tensor, at))
    if isinstance(value, Int64):
        return Int32(clamp(value, *map(Int64, LIMITS["int32"])))
    return select(value, 1, 0) if isinstance(value, Boolean) else value


@cute.jit
def _extremes(read: Any, count: Index) -> tuple[Int32, Int32]:
    low, high = Int32(LIMITS["int32"].high), Int32(LIMITS["int32"].low)
    for first in cutlass.range(0, count, 32, unroll=1):
        value = read(minimum(first + ptx.lane(), count - 1))
        low, high = minimum(low, value), maximum(high, value)
    return ptx.over_warp("min", low), ptx.over_warp("max", high)
