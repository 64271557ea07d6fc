"""The op for the gradients of the tensors that a score function captured.

It takes the arguments of `flash_attention_backward`, with `wanted` in the place of `wants_dbias`.
Its one pass recomputes the scores' gradients, as that for a bias does.
"""

import math
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import backward, to_reference
from cute_kernels.attention.kernels.params import FIRST_CAPTURED, Options
from cute_kernels.attention.options import SCHEMA, default_scale
from cute_kernels.attention.repack import for_kernels, staged, stand_ins
from cute_kernels.device.program import MAX_TENSORS, Scattered
from cute_kernels.pointwise import sums
from cute_kernels.runtime.autograd import no_second_derivative
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, shared

_FIELDS = 8  # the place of the first


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    results, arguments = values[:MAX_TENSORS], values[MAX_TENSORS:]
    options = Options(*arguments[_FIELDS:])._replace(sinks=None)  # the LSE holds them
    fixed_point = options.deterministic or torch.are_deterministic_algorithms_enabled()
    slots = tuple(slot for slot, result in enumerate(results) if result is not None)
    q, k, v = stand_ins(arguments[0], arguments[1], arguments[2], heads_first=False)
    scattered = Scattered(slots, fixed_point)
    kernels = backward.prepare_kernels(gpu, q, k, v, options, False, False, scattered)
    default, convert, text = default_scale(arguments[0]), for_kernels(options), options.score_mod
    no_dlse = q.new_empty((0, 0, 0), dtype=torch.float32)
    assert convert is not None

    def launch(*values: Any) -> None:
        q, k, v, out, dout, lse, dlse, _, *fields = values[MAX_TENSORS:]
        statistics = backward.packed(lse), no_dlse if dlse is None else backward.packed(dlse)
        inputs, options = (q, k, v, out, dout, *statistics), convert(fields)._replace(sinks=None)
        scale = default if options.scale is None else options.scale

        def kernel(targets: tuple[Tensor, ...]) -> None:
            kernels(inputs, (targets, None, None, None, None), scale, options)

        scores = math.prod(q.shape[:3]) * k.shape[1]
        sums.add_up(kernel, [values[slot] for slot in slots], fixed_point, text, scores)

    return shared(staged(launch, {}, dict(enumerate(arguments[:5], MAX_TENSORS))))


def _constant(q: Tensor, k: Tensor, *rest: Any) -> list[float] | None:
    has_none = backward.has_no_scores(q, k, Options(*rest[_FIELDS - 2 :]))
    return [0] * MAX_TENSORS if has_none else None


op = define_op(
    "flash_attention_captured_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor dout, Tensor lse, Tensor? dlse, "
    f"int wanted, {SCHEMA}) -> ({sums.RETURNS})",
    key=backward.op.key,
    likeness=backward.op.likeness,
    check=lambda *x: sums.results_of(x[_FIELDS - 1], x[_FIELDS + FIRST_CAPTURED :][:MAX_TENSORS]),
    constant=_constant,
    prepare=_prepare,
    reference=to_reference.captured_gradients,
    backward=no_second_derivative("flash_attention"),
)
