"""Which tokens a rank holds, and which blocks of scores it computes at each step of a ring."""

from typing import Literal, NamedTuple

Layout = Literal["zigzag", "contiguous"]
ALL = slice(None)


def check_layout(layout: object) -> None:
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f'layout is {layout!r}; it must be "zigzag" or "contiguous"')


def chunks_of(rank: int, ranks: int, layout: Layout) -> list[int]:
    """Its chunks, in order, of a sequence cut into equal ones.

    An early and a late chunk together see as many keys under a causal mask as any other such pair.
    """
    return [rank, 2 * ranks - 1 - rank] if layout == "zigzag" else [rank]


class Block(NamedTuple):
    """One kernel call: some of this rank's queries, and some of the keys that are visiting."""

    rows: slice = ALL
    cols: slice = ALL
    causal: bool = False


class Schedule(NamedTuple):
    """At step `s` the keys of rank `rank - s` visit. Each rank holds `length` queries."""

    rank: int
    ranks: int
    length: int
    causal: bool
    layout: Layout

    @property
    def sources(self) -> list[int]:
        return [(self.rank - step) % self.ranks for step in range(self.ranks)]

    @property
    def blocks(self) -> list[Block | None]:
        """One for each step, or None where no key is visible. The first has all rows."""
        return [self._block(source) for source in self.sources]

    @property
    def bands(self) -> list[slice]:
        """The rows, cut so that each block has either all or nothing of a band."""
        if any(block is not None and block.rows != ALL for block in self.blocks):
            return [self._early, self._late]
        return [ALL]

    @property
    def _early(self) -> slice:
        return slice(None, self.length // 2)

    @property
    def _late(self) -> slice:
        return slice(self.length // 2, None)

    def _block(self, source: int) -> Block | None:
        if not self.causal or source == self.rank:
            return Block(causal=self.causal)
        if self.layout == "contiguous":
            return Block() if source < self.rank else None
        # A lower rank's chunks enclose this rank's, and a higher rank's lie between them.
        return Block(cols=self._early) if source < self.rank else Block(rows=self._late)
