"""One rank's work in a ring: the kernel calls, merges and sums of its schedule.

Keys come and sums go through a `Link`, so one process can run any rank's steps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cute_kernels.attention.backward import op as attend_backward
from cute_kernels.attention.forward import op as attend
from cute_kernels.attention.kernels.params import OP_FIELDS, Options
from cute_kernels.attention.options import MASKS
from cute_kernels.integrations.distributed.merging import Merger
from cute_kernels.integrations.distributed.schedule import ALL, Block, Schedule
from cute_kernels.runtime import plans


class Queries(NamedTuple):
    q: Tensor
    valid: Tensor | None = None  # bool


class Keys(NamedTuple):
    k: Tensor
    v: Tensor
    valid: Tensor | None = None  # bool

    def new_sums(self) -> list[Tensor]:
        """Zeros, to add the gradients of `k` and `v` to."""
        return [x.new_zeros(x.shape, dtype=_wide(x)) for x in (self.k, self.v)]


class Settings(NamedTuple):
    """The options that every block shares."""

    scale: float | None = None
    softcap: float | None = None
    deterministic: bool = False


class Results(NamedTuple):
    """Over all keys, with their gradients."""

    out: Tensor
    dout: Tensor
    lse: Tensor
    dlse: Tensor | None = None


class Link(Protocol):
    def visitors(self) -> Iterator[Keys]:
        """The keys of each step, this rank's own first."""

    def receive_sums(self) -> Sequence[Tensor]:
        """The gradients so far of this step's keys; after the last step, of this rank's own."""

    def send_sums(self, sums: Sequence[Tensor]) -> None:
        """They follow their keys to the next rank."""


def forward(
    schedule: Schedule, queries: Queries, link: Link, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of this rank's queries."""
    bands = [(band, Merger()) for band in schedule.bands]
    for block, keys in zip(schedule.blocks, link.visitors(), strict=True):
        if block is None:
            continue
        inputs, options = _call(block, queries, keys, settings)
        out, lse = attend(*inputs, *options[:OP_FIELDS])
        for band, merger in bands:
            if block.rows == ALL:
                merger.add(out[:, band], lse[:, :, band])
            elif block.rows == band:
                merger.add(out, lse)
    outs, lses = zip(*[merger.result() for _, merger in bands], strict=True)
    return (outs[0], lses[0]) if len(bands) == 1 else (torch.cat(outs, 1), torch.cat(lses, 2))


def backward(
    schedule: Schedule, queries: Queries, link: Link, settings: Settings, results: Results
) -> list[Tensor]:
    """The gradients of this rank's q, k and v, summed in fp32 and rounded once."""
    q, dq = queries.q, None
    for block, keys in zip(schedule.blocks, link.visitors(), strict=True):
        if block is None:
            link.send_sums(link.receive_sums())
            continue
        terms = _gradients(*_call(block, queries, keys, settings), _rows(results, block.rows))
        # Only now, so that the sums travel while the kernel runs.
        sums = link.receive_sums()
        for total, term in zip(sums, terms[1:], strict=True):
            total[:, block.cols].add_(term)
        link.send_sums(sums)
        if dq is None:
            dq = terms[0].to(_wide(q))
        else:
            dq[:, block.rows].add_(terms[0])
        del terms, sums
    assert dq is not None
    return [dq.to(q.dtype), *[total.to(q.dtype) for total in link.receive_sums()]]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _call(
    block: Block, queries: Queries, keys: Keys, settings: Settings
) -> tuple[list[Tensor], Options]:
    inputs = [queries.q[:, block.rows], keys.k[:, block.cols], keys.v[:, block.cols]]
    options = Options(
        MASKS[block.causal],
        settings.scale,
        settings.deterministic,
        q_valid=None if queries.valid is None else queries.valid[:, block.rows],
        kv_valid=None if keys.valid is None else keys.valid[:, block.cols],
        softcap=settings.softcap,
    )
    return inputs, options


def _rows(results: Results, rows: slice) -> Results:
    out, dout, lse, dlse = results
    dlse = None if dlse is None else dlse[:, :, rows]
    return Results(out[:, rows], dout[:, rows], lse[:, :, rows], dlse)


def _gradients(inputs: list[Tensor], options: Options, results: Results) -> Sequence[Tensor]:
    """One block's terms. Given the final LSE, the kernels rebuild its share of the weights."""
    if plans.gpu_for(inputs[0].device) is None:
        inputs = [x.to(_wide(x)) for x in inputs]
        results = _of_block(inputs, options, results)
    return attend_backward(*inputs, *results, False, *options[:OP_FIELDS])[:3]


def _of_block(inputs: list[Tensor], options: Options, results: Results) -> Results:
    """The reference reads no output or LSE, so it gets the gradients that reach the block's own."""
    out, lse = attend(*inputs, *options[:OP_FIELDS])
    share, dout = (lse - results.lse).exp(), results.dout.to(out.dtype)
    dlse = (dout * (out - results.out)).sum(3).mT + (0 if results.dlse is None else results.dlse)
    return Results(out, dout * share.mT[..., None], lse, (dlse * share).float())
