"""Between a whole sequence and the ranks' shards of it."""

import torch
import torch.distributed as dist
from torch import Tensor

from cute_kernels.integrations.distributed.agreement import Facts, agreed, check_member
from cute_kernels.integrations.distributed.call import refuse_dtensors
from cute_kernels.integrations.distributed.schedule import Layout, check_layout, chunks_of
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import refuse_gradients


def shard_sequence(
    x: Tensor, *, group: dist.ProcessGroup | None = None, dim: int = 1, layout: Layout = "zigzag"
) -> Tensor:
    """A copy of this rank's tokens of `x`, whose sequence lies along `dim`. Nothing is sent."""
    check_member(group)
    dim = _checked_dim("shard_sequence", x, dim, layout)
    return shard_of(x, dist.get_rank(group), dist.get_world_size(group), dim, layout)


@torch.compiler.disable
def unshard_sequence(
    x: Tensor, *, group: dist.ProcessGroup | None = None, dim: int = 1, layout: Layout = "zigzag"
) -> Tensor:
    """The whole sequence on every rank, from each one's shard. It has no gradient."""

    def check() -> tuple[int, Facts]:
        axis = _checked_dim("unshard_sequence", x, dim, layout)
        refuse_gradients("unshard_sequence", x=x)
        if layout == "zigzag" and x.shape[axis] % 2:
            raise ValueError(f'x has {x.shape[axis]} tokens; layout="zigzag" has two equal chunks')
        return axis, {"the function": "unshard_sequence", "x": x, "dim": axis, "layout": layout}

    axis = agreed(check, group, check_ranks=True)
    return gathered(x, group, axis, layout)


def shard_of(x: Tensor, rank: int, ranks: int, dim: int, layout: Layout) -> Tensor:
    own = chunks_of(rank, ranks, layout)
    count, length = len(own) * ranks, x.shape[dim]
    if length % count:
        raise ValueError(
            f"x has {length} tokens in dimension {dim}; for {ranks} ranks and layout={layout!r} "
            f"pad it to a multiple of {count}"
        )
    chunks = x.unflatten(dim, (count, length // count)).unbind(dim)
    return torch.cat([chunks[i] for i in own], dim)


def stacked(x: Tensor, ranks: int, dim: int, layout: Layout) -> Tensor:
    """Every rank's shard, along a new first dimension."""
    order = [i for rank in range(ranks) for i in chunks_of(rank, ranks, layout)]
    chunks = x.unflatten(dim, (len(order), x.shape[dim] // len(order))).unbind(dim)
    shards = torch.cat([chunks[i] for i in order], dim)
    return shards.unflatten(dim, (ranks, x.shape[dim] // ranks)).movedim(dim, 0)


def joined(shards: Tensor, dim: int, layout: Layout) -> Tensor:
    """The inverse of `stacked`."""
    chunks: dict[int, Tensor] = {}
    for rank, shard in enumerate(shards.unbind()):
        own = chunks_of(rank, len(shards), layout)
        pieces = shard.unflatten(dim, (len(own), shard.shape[dim] // len(own))).unbind(dim)
        chunks.update(zip(own, pieces, strict=True))
    return torch.cat([chunks[i] for i in sorted(chunks)], dim)


def gathered(x: Tensor, group: dist.ProcessGroup | None, dim: int, layout: Layout) -> Tensor:
    shards = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(shards.unbind()), x.resolve_neg().contiguous(), group)
    return joined(shards, dim, layout)


def _checked_dim(function: str, x: Tensor, dim: int, layout: Layout) -> int:
    check_tensors(x=x)
    refuse_dtensors(function, x=x)
    check_layout(layout)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim}, but x has shape {tuple(x.shape)}")
    return dim % x.ndim
