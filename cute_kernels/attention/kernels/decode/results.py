"""Where a worker's rows go: to the output, or to a workspace if a split's end cuts the sequence."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int64, cute

from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.decode.config import STATE
from cute_kernels.attention.kernels.partials import Sums, write_lse, write_state
from cute_kernels.attention.kernels.seqlen import Sequence
from cute_kernels.attention.kernels.softmax import Softmax, scale_rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class Results:
    out: cute.Tensor
    lse: cute.Tensor  # may be empty
    sinks: Any
    partials: cute.Tensor  # (slots, heads, tokens, the output, then row max, row sum, exponent)
    cut: cute.Tensor  # for each split, the sequence that begins in it and goes on; else anything
    owners: cute.Tensor  # each sequence's first and last split; then come the spares' flags
    width: Constexpr[int]  # of the output in a partial

    @staticmethod
    def of(
        out: cute.Tensor, lse: cute.Tensor, workspace: Any, sinks: Any, counts: tuple, width: int
    ) -> "Results":
        """`counts` are of splits, sequences and a sequence's queries. The tables hold integers."""
        (splits, batch, tokens), heads = counts, out.shape[2]
        row, shape = Int64(width + STATE), (splits + batch, heads, tokens, width + STATE)
        strides = row * tokens * heads, row * tokens, row, 1
        partials = cute.make_tensor(workspace.iterator, cute.make_layout(shape, stride=strides))
        rest = workspace.iterator + strides[0] * (splits + batch)
        cut = cute.make_tensor(rest, cute.make_layout((splits,), stride=(2,)))
        owners = cute.make_tensor(rest + 2 * splits, cute.make_layout((batch, 2), stride=(2, 1)))
        return Results(out, lse, sinks, partials, cut, owners, width)

    def note_owner(
        self, split: Index, sequence: Index, ends: tuple[Flag, Flag], when: Flag
    ) -> None:
        """`ends` says whether the split has the sequence's first block, and its last."""
        for side, wanted in enumerate(ends):
            ptx.store(gmem.address_of(self.owners, (sequence, side)), [split], when=when & wanted)
        is_cut = ends[0] & (ends[1] ^ True)
        ptx.store(gmem.address_of(self.cut, (split,)), [sequence], when=when & is_cut)

    def write_partial(self, rows: "Rows", slot: Index) -> None:
        """In whole sectors of 32 bytes, which L2 need not fetch first."""
        for r, (sums, token, head, exists) in enumerate(rows.each()):
            row = gmem.address_of(self.partials, (slot, head, token, 0))
            for col, values in rows.format.runs(rows.out, r):
                ptx.store(row + Int64(4 * col), values, when=exists)
            write_state(row + 4 * self.width, sums.row_max, sums.row_sum, sums.exponent, exists)

    def write_output(self, rows: "Rows") -> None:
        each = rows.each()
        factors, lses = zip(
            *(x.normaliser(self.sinks, head) for x, _, head, _ in each), strict=True
        )
        scale_rows(rows.out, list(factors))
        for r, (_, token, head, exists) in enumerate(each):
            place = rows.queries.place(token, head)
            address, room = gmem.address_of(self.out, place), select(exists, self.out.shape[3], 0)
            rows.format.write(rows.out, r, self.out.element_type, address, room)
            write_lse(self.lse, lses[r], place, exists & (ptx.lane() & 3 == 0))


@dataclass(frozen=True)
class Rows:
    """A worker's, after its last block of one sequence."""

    out: Accumulator
    softmax: Softmax
    format: Any
    queries: Sequence
    coords: Coords

    def each(self) -> list[tuple[Sums, Index, Index, Flag]]:
        """This thread's: the state, the token, the head, and whether the row exists."""
        softmax, rows = self.softmax, []
        for r, row_sum in enumerate(softmax.row_sums()):
            token, sums = (
                self.coords.row(r),
                Sums(softmax.row_max[r], row_sum, softmax.exponent(r), ()),
            )
            rows.append((sums, token, self.coords.head(r), token < self.queries.length))
        return rows
