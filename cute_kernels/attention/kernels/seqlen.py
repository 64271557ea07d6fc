"""Where the sequences lie: one to a batch or packed end to end, and how much of a cache is full."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Constexpr, Int32, cute

from cute_kernels.attention.kernels.params import Options
from cute_kernels.device import gmem
from cute_kernels.device.integers import (
    Flag,
    Index,
    ceil_div,
    clamp,
    maximum,
    minimum,
    quotient,
    select,
)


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

    def place(self, token: Index, head: Index) -> tuple[Index, Index, Index, int]:
        """Of a row in a (batch, seq, heads, dim) tensor."""
        if self.start is None:
            return self.batch, token, head, 0
        return 0, self.start + token, head, 0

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
    uniform: Constexpr[bool] = True  # whether all lanes of a warp ask for the same sequence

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
        batch = self._search(lambda batch, start: first_slot(batch + 1, start, size, gap) <= slot)
        sequence = self.sequence(batch)
        first = first_slot(sequence.batch + 1, sequence.start, size, gap)
        return sequence, maximum(slot - first, 0) * size

    def owner(self, batch: Index, token: Index) -> tuple[Sequence, Index]:
        """The sequence that a tensor's token belongs to, and its position there."""
        if self.offsets is None:
            return self.sequence(batch), token
        sequence = self.sequence(self._search(lambda batch, start: start <= token))
        return sequence, token - sequence.start

    def is_real(self, batch: Index) -> Flag:
        return self.offsets is None or (batch >= 0) & (batch < self.count)

    @cute.jit
    def _search(self, is_reached: Callable[[Index, Index], Flag]) -> Index:
        """The last sequence that `is_reached`, which takes its number and its start."""
        low, high = Int32(-1), self.count + 0
        while low < high:
            middle = (low + high + 1) >> 1
            reached = is_reached(middle, self._start(middle))
            low, high = select(reached, middle, low), select(reached, high, middle - 1)
        return low

    def _start(self, batch: Index) -> Index:
        """Clamped, so that wrong offsets stay inside the tensors."""
        offset = gmem.read(self.offsets, [maximum(batch, 0)])
        offset = cute.arch.make_warp_uniform(offset) if self.uniform else offset
        inside = select(batch < 0, 0, clamp(offset, 0, self.tokens))
        return select(batch > self.count, self.tokens, inside)


@dataclass(frozen=True)
class Sequences:
    """Both sides of a call whose keys may be a cache's. Lanes may ask for different sequences."""

    queries: SeqlenInfo
    keys: SeqlenInfo  # of a cache, the capacity
    lengths: Any  # before the call
    added: Index  # to each length; a packed sequence gains no more than it has queries
    count: Index

    @staticmethod
    def of(
        shape: tuple[Index, ...], capacity: Index, lengths: Any, added: Index, options: Options
    ) -> "Sequences":
        """`shape` is that of the queries, (batch, seq, ...)."""
        queries = SeqlenInfo(shape[1], options.cu_seqlens_q, uniform=False)
        keys = SeqlenInfo(capacity, options.cu_seqlens_k, uniform=False)
        count = shape[0] if queries.offsets is None else queries.count
        return Sequences(queries, keys, lengths, added, count)

    @property
    def is_packed(self) -> bool:
        return self.queries.offsets is not None

    def cached(self, batch: Index) -> Index:
        batch = maximum(batch, 0) if self.is_packed else batch
        return clamp(gmem.read(self.lengths, [batch]), 0, self.keys.tokens)

    def keys_of(self, queries: Sequence) -> Sequence:
        """After the append."""
        keys = self.keys.sequence(queries.batch)
        length = keys.length
        if self.lengths is not None:
            added = minimum(self.added, queries.length) if self.is_packed else self.added
            cached = self.cached(queries.batch)
            length = cached + minimum(added, length - cached)
        return replace(keys, length=select(self.queries.is_real(queries.batch), length, 0))


def first_slot(number: Index, start: Index, size: int, gap: int) -> Index:
    """Of the `number`-th sequence. One spare slot each takes the place of a prefix sum."""
    return quotient(start, size) + number * (1 + gap // size)
