"""From a described GEMM call to its kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import COUNTER_BYTES
from cute_kernels.runtime import compiler, overrides
from cute_kernels.runtime.gpu import Gpu


def prepare(gpu: Gpu, call: GemmProblem) -> Callable[..., None]:
    """Gives `launch(a, b, out, alpha, beta, c, bias, **more)`.

    The operands and `out` are matrices or, if `batched`, have two equal batch dimensions in front.
    The addresses of `a` and `b` and all their strides but one are multiples of 16 bytes, and no
    size is 0. Two 8-bit operands are both K-major. `more` holds, at any strides:

    - What `call.quantization.extras` names, each with its operand's rank and order of dimensions.
      A dimension of size 1 broadcasts. Scales and zero points are fp32. Sums are int32, over K.
    - With `groups`, `offs`. The batch is then (1, groups), and a tensor that all groups share is
      expanded. `bias` is (groups or 1, N).

    An int4 `b` is its packed words, and not batched.
    """
    candidate = overrides.pick(search.choose(gpu, call), search.ranked(gpu, call))
    config, tile, launch_shape = candidate.kernel, candidate.kernel.tile, candidate.launch_shape
    kernel, names = compiler.load(config, gpu.target), config.aux
    piece_bytes = tile.warps * COUNTER_BYTES + candidate.parts * tile.m * tile.n * 4
    workspace_bytes = candidate.tails * launch_shape.down * launch_shape.across * piece_bytes
    numbers = [tuple(launch_shape)] * (tile.arch == 90)
    split = {"whole": candidate.whole, "parts": candidate.parts, "lead": candidate.lead}
    if config.swapped:
        names = tuple(_other_side(name) for name in names)

    def launch(
        a: Tensor, b: Tensor, out: Tensor, alpha: Any, beta: Any, c: Any, bias: Any, **more: Any
    ) -> None:
        if not names:
            return kernel(a, b, out, *numbers, None)
        given = {"alpha": alpha, "beta": beta, "c": c, "bias": bias, **more}
        if config.split:
            given.update(split, workspace=a.new_empty(workspace_bytes, dtype=torch.uint8))
        return kernel(a, b, out, *numbers, tuple([given[name] for name in names]))

    return launch


def _other_side(name: str) -> str:
    stem, _, side = name.partition("_")
    return f"{stem}_{'b' if side == 'a' else 'a'}" if side else name
