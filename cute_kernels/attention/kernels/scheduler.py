"""Which CTA computes which tile of queries, and when."""

from dataclasses import dataclass

from cute_kernels.device.integers import Divisor, Flag, Index, maximum, minimum, quotient, select


@dataclass(frozen=True)
class TileIndex:
    valid: Flag  # False once the CTA has no tile left
    batch: Index
    head: Index
    tile: Index


@dataclass(frozen=True)
class TileScheduler:
    """Deals the `tiles` of every head out to persistent `ctas`, one each per round.

    Tiles of equal cost go in order, head by head, so the K and V in use stay in L2.

    Under a causal mask the cost grows with the tile's number. For two rounds a CTA then takes a
    pair of constant cost: the i-th tile from the end of one head, and the i-th of the next. The
    last few rounds have no whole pair for everyone. They take the last heads' tiles by falling
    cost, dealt back and forth. This balances about as well as a shared counter would, and needs no
    memory.
    """

    ctas: Index
    count: Index
    tiles: Divisor
    heads: Divisor
    uneven: Flag
    paired_rounds: Index
    early_pairs: Index  # those that come from before the last heads
    first_last_head: Index
    last_heads: Divisor

    @staticmethod
    def of(
        batch: Index, heads: Index, tiles: Index, sm_count: Index, uneven: Flag
    ) -> "TileScheduler":
        count = batch * heads * tiles
        ctas = minimum(count, sm_count)
        paired_rounds = 2 * maximum(quotient(count, 2 * ctas) - 1, 0)
        first_last_head = 2 * quotient(paired_rounds * ctas, 2 * tiles)
        return TileScheduler(
            ctas=ctas,
            count=count,
            tiles=Divisor.of(tiles),
            heads=Divisor.of(heads),
            uneven=uneven,
            paired_rounds=paired_rounds,
            early_pairs=(first_last_head >> 1) * tiles,
            first_last_head=first_last_head,
            last_heads=Divisor.of(batch * heads - first_last_head),
        )

    def in_round(self, cta: Index, round: Index) -> TileIndex:
        """A CTA's rounds are valid up to some point, and the first always is."""
        second = round & 1
        paired = self.uneven & (round < self.paired_rounds)
        backwards = self.uneven & (second == 1)
        index = round * self.ctas + select(backwards, self.ctas - 1 - cta, cta)
        pair = (round >> 1) * self.ctas + cta

        head, rank = self.tiles.divmod(select(paired, pair, index))
        head = select(paired, 2 * head + second, head)
        tile = select(paired & (second == 1), rank, self.tiles.value - 1 - rank)

        # The last heads' tiles, by falling cost. Their two ends fill up the last paired rounds.
        outer = pair - self.early_pairs
        size = self.count - 2 * self.early_pairs
        place = index - (self.paired_rounds >> 1) * self.ctas - self.early_pairs
        place = select(paired, select(second == 1, size - 1 - outer, outer), place)
        late = self.uneven & ((round >= self.paired_rounds) | (outer >= 0))
        return self._choose(paired | (index < self.count), head, tile, late, place)

    def nth(self, index: Index) -> TileIndex:
        """For tiles that go to whoever is free. That balances them, if the cheap ones come last."""
        head, rank = self.tiles.divmod(index)
        late = self.uneven & (head >= self.first_last_head)
        place = index - 2 * self.early_pairs
        return self._choose(index < self.count, head, self.tiles.value - 1 - rank, late, place)

    def _choose(self, valid: Flag, head: Index, tile: Index, late: Flag, place: Index) -> TileIndex:
        """That tile of that head or, if `late`, the one at `place` among the last heads' tiles."""
        late_rank, late_head = self.last_heads.divmod(select(late, place, 0))
        head = select(late, self.first_last_head + late_head, head)
        tile = select(late, self.tiles.value - 1 - late_rank, tile)
        return TileIndex(valid, *self.heads.divmod(head), tile)


def in_step(round: Index, blocks: Index, i: Index) -> Index:
    """A work tile's `i`-th block, counted from the diagonal, such that all CTAs find theirs in L2.

    Causal tiles have their farthest block in common, and all pairs begin and end together. So a
    pair's first tile starts at that block, and its second ends there.
    """
    return select(round & 1 == 0, blocks - 1 - i, i)
