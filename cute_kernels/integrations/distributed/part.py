"""Attention on one rank's batches and heads."""

from torch import Tensor

from cute_kernels.attention import ops
from cute_kernels.attention.arguments import Given, to_extras
from cute_kernels.attention.options import Options


def attend_part(
    q: Tensor, k: Tensor, v: Tensor, options: Options, given: Given, index: int
) -> tuple[Tensor, Tensor]:
    """Ranks that are seeded alike drop the same weights only if their `index` is the same too."""
    extras = to_extras(q, k, given)
    if extras.seed is not None:
        extras = extras._replace(seed=extras.seed + index)
    return ops.flash_attention(q, k, v, *options._replace(extras=extras).flat())
