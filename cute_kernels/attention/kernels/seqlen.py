"""Where the sequences of one side, queries or keys, lie: one to a batch, or packed end to end."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cute_kernels.device import gmem
from cute_kernels.device.integers import Index, ceil_div, clamp, maximum, quotient, select


@dataclass(frozen=True)
class Sequence:
    """One sequence. `start` is None unless it is packed."""

    batch: Index
    start: Index | None
    length: Index

    @property
    def end(self) -> Index | None:
        """The row at which stores must stop, where the tensor does not."""
        return None if self.start is None else self.start + self.length

    def origin(self, first: Index, head: Index) -> tuple[Index, ...]:
        """Of the tile from token `first` on, in a `per_head` view."""
        return (
            (first, 0, head, self.batch) if self.start is None else (self.start + first, 0, head, 0)
        )

    def in_workspace(self, first: Index, head: Index, gap: int) -> tuple[Index, ...]:
        """(batch, head, row) where each sequence has whole strips of 16 rows, and `gap` more."""
        if self.start is None:
            return self.batch, head, first
        return 0, head, 16 * first_slot(self.batch + 1, self.start, 16, gap) + first


@dataclass(frozen=True)
class SeqlenInfo:
    """The tokens before the first offset and after the last count as sequences -1 and `count`.

    Those meet no token of the other side, so their results are written like any that see nothing.
    """

    tokens: Index
    offsets: Any = None

    @property
    def count(self) -> Index:
        return self.offsets.shape[0] - 1

    def sequence(self, batch: Index) -> Sequence:
        if self.offsets is None:
            return Sequence(batch, None, self.tokens)
        start = self._start(batch)
        return Sequence(batch, start, maximum(self._start(batch + 1) - start, 0))

    def slots(self, size: int) -> Index:
        """Enough tiles of `size` for every sequence, wherever the offsets lie."""
        if self.offsets is None:
            return ceil_div(self.tokens, size)
        return first_slot(self.count + 2, self.tokens, size, 0)

    def locate(self, batch: Index, slot: Index, size: int, gap: int = 0) -> tuple[Sequence, Index]:
        """A slot's sequence and first token. That is past the end for a slot that is to spare."""
        if self.offsets is None:
            return self.sequence(batch), slot * size
        sequence = self.sequence(self._search(slot, size, gap))
        first = first_slot(sequence.batch + 1, sequence.start, size, gap)
        return sequence, maximum(slot - first, 0) * size

    @cute.jit
    def _search(self, slot: Index, size: int, gap: int) -> Index:
        low, high = Int32(-1), self.count + 0
        while low < high:
            middle = (low + high + 1) >> 1
            reached = first_slot(middle + 1, self._start(middle), size, gap) <= slot
            low, high = select(reached, middle, low), select(reached, high, middle - 1)
        return low

    def _start(self, batch: Index) -> Index:
        """Clamped, so that wrong offsets stay inside the tensors."""
        offset = cute.arch.make_warp_uniform(gmem.read(self.offsets, [maximum(batch, 0)]))
        inside = select(batch < 0, 0, clamp(offset, 0, self.tokens))
        return select(batch > self.count, self.tokens, inside)


def first_slot(number: Index, start: Index, size: int, gap: int) -> Index:
    """Of the `number`-th sequence. One spare slot each takes the place of a prefix sum."""
    return quotient(start, size) + number * (1 + gap // size)
