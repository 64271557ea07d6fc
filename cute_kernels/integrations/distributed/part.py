"""Attention on one rank's batches and heads."""

from torch import Tensor

from cute_kernels.attention import forward
from cute_kernels.attention.kernels.params import OP_FIELDS, Options


def attend_part(
    q: Tensor, k: Tensor, v: Tensor, options: Options, index: int
) -> tuple[Tensor, Tensor]:
    """Ranks that are seeded alike drop the same weights only if their `index` is the same too."""
    if options.seed is not None:
        options = options._replace(seed=options.seed + index)
    return forward.op(q, k, v, *options[:OP_FIELDS])
