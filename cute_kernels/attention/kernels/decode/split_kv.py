"""How the keys of a batch are shared out, by the lengths that the device holds.

All sequences' blocks of keys are laid end to end and cut into equal *splits*, so uneven lengths
cost nothing and one captured graph serves every step. A split's piece of one sequence is a
*partial*. Both numbers only grow along the way, so their sum gives every partial a slot of its own.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from cute_kernels.attention.kernels.block_info import band_of
from cute_kernels.attention.kernels.mask import Band
from cute_kernels.attention.kernels.params import Window
from cute_kernels.device import gmem, search
from cute_kernels.device.integers import Divisor, Index, clamp, maximum, minimum

LEAD = 2  # blocks


@dataclass(frozen=True)
class Splits:
    lengths: cute.Tensor | None
    added: Index  # to every length
    capacity: Index
    batch: Index
    q_len: Index
    window: Window
    count: Divisor
    keys: Constexpr[int]  # in a block

    def length(self, sequence: Index) -> Index:
        if self.lengths is None:
            return self.capacity
        cached = clamp(gmem.read(self.lengths, [sequence]), 0, self.capacity)
        return cached + minimum(self.added, self.capacity - cached)

    def band(self, length: Index) -> Band:
        return band_of(self.window, self.q_len, length, False)

    def blocks(self, length: Index) -> tuple[Index, Index]:
        """The first, and how many.

        They begin with some that no query sees, which stand for the time to start a partial. So
        even an empty sequence has a partial, which writes its 0.
        """
        first, count = self.band(length).blocks(0, (self.q_len, self.keys))
        return first - LEAD, count + LEAD

    def size(self, sequence: Index) -> Index:
        return self.blocks(self.length(sequence))[1]

    @cute.jit
    def find(self, split: Index) -> tuple[Index, Index, Index, Index]:
        """By a whole warp: its `span_of`, its first sequence, and where that one starts."""
        position, end, sequence, start = Int32(0), Int32(0), Int32(0), Int32(0)
        if self.batch == 1:  # memory idles for as long as the search takes
            position, end = span_of(split, self.count, self.size(0))
        else:
            position, end = span_of(split, self.count, search.total(self.size, self.batch))
            sequence, start = search.locate(self.size, self.batch, position)
        return position, end, sequence, start


def span_of(split: Index, splits: Divisor, blocks: Index) -> tuple[Index, Index]:
    """Among all blocks. Only the last splits can be empty."""
    each, rest = splits.divmod(maximum(blocks, splits.value))
    start, end = (i * each + splits.divmod(i * rest)[0] for i in (split, split + 1))
    return minimum(start, blocks), minimum(end, blocks)
