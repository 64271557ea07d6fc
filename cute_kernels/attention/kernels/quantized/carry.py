"""The leading bits of the output's sums, kept away from the fp8 tensor cores.

Those cut each term to about 14 bits below the sum's first, so a long sum shrinks, and in the end
stops growing. Every few blocks a thread therefore moves a bf16 share of its sums to shared memory.
The rest stays in the accumulator, so nothing is rounded.

The share is more than the whole. A sum that goes on growing then passes through 0, where it loses
least, and that allows twice the distance between moves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from cutlass import BFloat16, Constexpr, Float32, Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, remainder
from cute_kernels.gemm.blocks.fragments import Accumulator

SUMMED_KEYS = 1024  # between two moves
SHARE = 1.5


@dataclass(frozen=True)
class Carry:
    """Its methods take each row's `debts`: the factor by which the sums have shrunk since."""

    address: Int32  # of this thread's first 16 bytes
    period: Constexpr[int]  # in blocks; the first move comes after half of one

    @cute.jit
    def take_if_due(self, out: Accumulator, debts: cute.Tensor, blocks: Index) -> None:
        if remainder(blocks, self.period) == self.period // 2:
            if blocks < self.period:
                self._clear(out)
            self._take(out, debts)

    @cute.jit
    def give_back(self, out: Accumulator, debts: Any, blocks: Index) -> None:
        """After a work tile of so many."""
        if blocks > self.period // 2:
            self._add_to(out, debts)

    def wait_until_free(self) -> None:
        """For a kernel that has other uses for the buffer."""

    def _clear(self, out: Accumulator) -> None:
        self.wait_until_free()
        for address, _, _ in self._vectors(out):
            ptx.store(address, [0] * 4)

    def _add_to(self, out: Accumulator, debts: Any) -> None:
        for _, r, cols, kept in self._loaded(out):
            for c, x in zip(cols, kept, strict=True):
                out[r, c] = ptx.fma(x, debts[r], out[r, c])

    def _take(self, out: Accumulator, debts: cute.Tensor) -> None:
        for address, r, cols, kept in self._loaded(out):
            sums = [out[r, c] for c in cols]
            totals = [ptx.fma(x, debts[r], y) for x, y in zip(kept, sums, strict=True)]
            shares = [ptx.fma(x, Float32(SHARE - 1), y) for x, y in zip(sums, totals, strict=True)]
            words = [ptx.pack(BFloat16, *shares[i : i + 2]) for i in range(0, 8, 2)]
            ptx.store(address, words)
            for c, total, taken in zip(cols, totals, _floats(words), strict=True):
                out[r, c] = ptx.settled(total - taken)
            if cols.stop % 32 == 0:
                ptx.end_block()  # or ptxas starts on all vectors at once, and spills
        debts.fill(1.0)

    def _vectors(self, out: Accumulator) -> list[tuple[Int32, int, range]]:
        """The address, the row and the columns of each."""
        places = product(out.warp_tile.thread_rows, out.warp_tile.thread_cols[::8])
        return [(self.address + 512 * i, r, range(c, c + 8)) for i, (r, c) in enumerate(places)]

    def _loaded(self, out: Accumulator) -> Iterator[tuple[Int32, int, range, list[Float32]]]:
        """With their values. Loads run two vectors ahead."""
        vectors, words = self._vectors(out), list[Any]()
        for i, vector in enumerate(vectors):
            words += [ptx.load(ahead[0], Int32, 4) for ahead in vectors[len(words) : i + 3]]
            yield *vector, _floats(words[i])


def _floats(words: list[Int32]) -> list[Float32]:
    """The high half keeps the low one as its last bits. Any reading does, if it is always used."""
    return [x.bitcast(Float32) for word in words for x in (word << 16, word)]
