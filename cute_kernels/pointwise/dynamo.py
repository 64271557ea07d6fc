"""Functions under `torch.compile`.

Dynamo follows the user's function itself, guards what it reads, and puts its operators into the
graph between two nodes of ours. Whenever that graph runs, as when AOTAutograd traces it, the first
node gives stand-ins. So the operators are recorded and not run, and only the op is left.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.pointwise import api
from cute_kernels.pointwise.record import StandIn, Tape
from cute_kernels.runtime.op import OPS, Op
from cute_kernels.runtime.torch_internals import is_dynamo_trying_a_node


def call(op: Op, arguments: Sequence[Any], out: Tensor | None, functions: dict[str, Any]) -> Any:
    ends: list[Any] = []
    for name, function in functions.items():
        if function is None:
            ends.append(None)
        else:
            stand_ins = _begin(name, arguments[0])
            ends.append((stand_ins[0], function(*stand_ins)))
    return _end(op.name, tuple(arguments), out, ends)


@torch.compiler.allow_in_graph
def _begin(name: str, beside: Tensor) -> tuple[Any, ...]:
    if is_dynamo_trying_a_node():  # an index with no dimension would be read on the host
        return tuple([beside.new_empty(1, dtype=dtype) for dtype in api.DTYPES[name]])
    return tuple(Tape(name, beside).arguments(api.DTYPES[name]))


@torch.compiler.allow_in_graph
def _end(op_name: str, arguments: Sequence[Any], out: Any, ends: list[Any]) -> Any:
    pairs = [pair for pair in ends if pair is not None]
    if isinstance(pairs[0][0], StandIn):
        recorded = [pair and api.Recorded(pair[0].tape, pair[1]) for pair in ends]
        return api.finish(op_name, arguments, out, recorded)
    # Dynamo only wants to know what comes out, and whether that has a gradient.
    first, *rest = arguments
    if any(getattr(result, "requires_grad", False) for _, result in pairs):
        first = first.detach().requires_grad_()
    op = OPS[op_name]
    return op(first, *rest) if out is None else op.into(out, first, *rest)
